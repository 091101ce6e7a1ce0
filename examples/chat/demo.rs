//! The scripted model that stands in when none is configured.

use std::time::Duration;

use letta_agent::testing::{ModelRequest, Reply};
use serde_json::json;

pub const SUGGESTIONS: &str = "Try: \"remember that I like tea\", \"what do you remember?\", \"what time is it?\", \
                               \"read Cargo.toml\", \"ask me something\", \"count\" or \"call TOOL {JSON}\".";

const FACT: &str = "- The user said: ";

pub fn reply(request: &ModelRequest) -> Reply {
    let said = request.user_text();
    let lower = said.to_lowercase();
    let rest = said.split_once(' ').map_or("", |(_, rest)| rest);
    let system = request.system();
    let mut facts: Vec<_> =
        system.lines().filter_map(|line| line.trim_start().strip_prefix(FACT)).collect();

    if let Some(result) = request.tool_results().pop() {
        let first_line = result.lines().next().unwrap_or_default();
        return if lower.starts_with("remember ") && result == "Saved." {
            stream("I'll remember that, in every conversation.")
        } else {
            stream(&format!("The tool said: {first_line}"))
        };
    }
    if lower.starts_with("call ") {
        let (tool, arguments) = rest.split_once(' ').unwrap_or((rest, "{}"));
        match serde_json::from_str(arguments) {
            Ok(arguments) => Reply::call(tool, arguments),
            Err(error) => stream(&format!("Those arguments are not JSON: {error}")),
        }
    } else if lower.starts_with("remember ") {
        facts.push(rest.trim_start_matches("that "));
        let content: String = facts.iter().map(|fact| format!("{FACT}{fact}\n")).collect();
        Reply::call("memory_write", json!({"path": "user.md", "content": content}))
    } else if lower.contains("remember") && facts.is_empty() {
        stream("Nothing yet.")
    } else if lower.contains("remember") {
        stream(&format!("You told me: {}.", facts.join("; ")))
    } else if lower.starts_with("read ") {
        Reply::call("read_text", json!({"path": rest}))
    } else if lower.contains("what time") {
        Reply::call("clock", json!({}))
    } else if lower.starts_with("ask") {
        let options = json!([{"id": "tea", "label": "Tea"}, {"id": "coffee", "label": "Coffee"}]);
        Reply::call(
            "ask_user",
            json!({"question": "Tea or coffee?", "options": options, "free_text": true}),
        )
    } else if lower == "count" {
        stream(&(1..=500).map(|number| format!("{number} ")).collect::<String>())
    } else {
        let count = request.user_texts().len();
        stream(&format!(
            "That is message {count} of this conversation. I only follow a script. {SUGGESTIONS}"
        ))
    }
}

fn stream(text: &str) -> Reply {
    let words = text.split_inclusive(' ');
    words
        .fold(Reply::new(), |reply, word| reply.and_text(word).and_delay(Duration::from_millis(15)))
}
