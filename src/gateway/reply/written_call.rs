//! Recognises a call that a model wrote out as text, and that its server failed to parse.

/// How chat templates open a call, without white space.
const OPENINGS: [&str; 11] = [
    "<tool_call>",
    "<toolcall>",
    "<function=",
    "<function_call",
    "<|python_tag|>",
    "<|tool_call",
    "<｜tool▁call",
    "[TOOL_CALLS]",
    "{\"name\":",
    "[{\"name\":",
    "```json{\"name\":",
];
/// How those close that can also follow other text.
const CLOSINGS: [(&str, &str); 2] =
    [("<tool_call>", "</tool_call>"), ("<function=", "</function>")];
/// More than any opening has, with its white space.
const OPENING_CHARS: usize = 64;

fn squeezed_start(text: &str) -> String {
    text.trim_start().chars().take(OPENING_CHARS).filter(|c| !c.is_whitespace()).collect()
}

/// Whether a reply that begins with this text may turn out to be a call.
pub(super) fn may_begin(text: &str) -> bool {
    let start = squeezed_start(text);
    !start.is_empty() && OPENINGS.iter().any(|it| start.starts_with(it) || it.starts_with(&start))
}

/// The tool on offer that a whole reply calls, or ends by calling, with that call's text.
pub(super) fn find<'a>(text: &'a str, tools: &'a [String]) -> Option<(&'a str, &'a str)> {
    let (text, start) = (text.trim(), squeezed_start(text));
    let opening = OPENINGS.iter().find(|opening| start.starts_with(*opening));
    // Plain JSON with a name may be an answer.
    let has_arguments = text.contains("\"arguments\"") || text.contains("\"parameters\"");
    let call = match opening {
        Some(opening) => (!opening.contains('{') || has_arguments).then_some(text),
        None => CLOSINGS
            .iter()
            .find_map(|(opening, closing)| text.get(text.strip_suffix(closing)?.rfind(opening)?..)),
    }?;
    let mut words = call.split(|c: char| !c.is_ascii_alphanumeric() && !"_-".contains(c));
    Some((words.find(|word| tools.iter().any(|tool| tool == word))?, call))
}

#[test]
fn only_a_call_of_a_tool_on_offer_counts() {
    let tools = ["pay".to_owned()];
    for call in [
        "<tool_call>\n{\"name\": \"pay\", \"arguments\": {\"cents\": 1}}\n</tool_call>",
        "<tool_call>pay\n<arg_key>cents</arg_key>",
        "<function=pay><parameter=cents>1</parameter></function>",
        "[TOOL_CALLS]pay[ARGS]{\"cents\": 1}",
        "<|python_tag|>{\"type\": \"function\", \"name\": \"pay\"}",
        "```json\n{\n  \"name\": \"pay\",\n  \"parameters\": {}\n}\n```",
    ] {
        assert!(may_begin(&call[..3]) && find(call, &tools) == Some(("pay", call)), "{call}");
    }
    assert!(find("Paying. <tool_call>{\"name\": \"pay\"}</tool_call>\n", &tools).is_some());
    for answer in [
        "<tool_call>{\"name\": \"wipe\", \"arguments\": {}}</tool_call>",
        "{\"name\": \"pay\", \"kind\": \"verb\"}",
        "Write `<tool_call>pay</tool_call>` to call it.",
    ] {
        assert_eq!(find(answer, &tools), None, "{answer}");
    }
}
