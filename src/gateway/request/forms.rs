//! Other ways to write the same request, for a provider that refuses the usual one.

use std::mem;

use super::{
    calls,
    json::Json,
    list_name,
    messages::{SYSTEM_ROLES, texts},
    pieces::{self, is_result},
    schemas, settings, signatures,
};
use crate::gateway::format::Format;

/// The fields that a request means nothing without.
const NEEDED: [&str; 11] = [
    "model",
    "messages",
    "input",
    "instructions",
    "system",
    "tools",
    "stream",
    "systemInstruction",
    "generationConfig",
    "toolConfig",
    "tool_choice",
];
/// Fields that a request can do without as soon as an error names one. The first goes first.
const MINOR: [&str; 9] = [
    "store",
    "stream_options",
    "prompt_cache_key",
    "prompt_cache_retention",
    "parallel_tool_calls",
    "tool_stream",
    "top_p",
    "temperature",
    "reasoning_effort",
];

/// One change to a request's form.
#[derive(Clone, Debug, PartialEq)]
pub(crate) enum Repair {
    /// Without a field. If it is a host's setting, only where it has this value.
    Without {
        field: String,
        value: Option<String>,
    },
    /// The output limit under the other of its two names in chat.
    OtherLimitName,
    /// No output limit, unless the host has set one.
    NoLimit,
    /// At most this output limit, for a prompt of so many tokens or more.
    Limit {
        from_tokens: u64,
        limit: u64,
    },
    /// No marks for a cache, no `strict` on tools, and no empty list of tools.
    NoExtras,
    /// The role `system` in place of `developer`.
    SystemRole,
    /// The system prompt at the start of the first message.
    NoSystemRole,
    /// For the set of tools with this name: only the commonest keywords.
    SimpleSchemas(String),
    /// For the set of tools with this name: each schema in its tool's description.
    NoSchemas(String),
    /// Content that is all text as one string.
    PlainContent,
    /// Some text in each of the model's messages.
    FilledContent,
    /// The user and the model take turns, and the model answers each run of results.
    AlternatingRoles,
    /// Call ids of nine letters and digits.
    ShortIds,
    /// None of the model's earlier reasoning that is plain text.
    NoReasoning,
    /// A field for reasoning beside each call, even if it is empty.
    EmptyReasoning,
    /// None of its signed reasoning. It is only tried, since one conversation's signatures say nothing
    /// of another's.
    NoSignatures,
    StandInSignatures,
}

/// The repairs that are worth trying on one request. Those that lose the least come first.
#[derive(Clone, Debug, Default)]
pub(crate) struct Options {
    /// Of its fields, prompt and tools.
    pub of_frame: Vec<Repair>,
    pub of_messages: Vec<Repair>,
}

impl Options {
    /// Those of the frame that some providers refuse in their turn, so that each is tried by itself.
    pub(crate) const FRAME_EXTRAS: [Repair; 2] = [Repair::OtherLimitName, Repair::NoLimit];
    /// The same for the messages.
    pub(crate) const MESSAGE_EXTRAS: [Repair; 3] =
        [Repair::StandInSignatures, Repair::EmptyReasoning, Repair::FilledContent];

    /// The repair that drops a minor field which the provider's error names.
    pub(crate) fn named_in(&self, error: &str) -> Option<Repair> {
        let words: Vec<_> = error.split(|c: char| !c.is_alphanumeric() && c != '_').collect();
        MINOR.iter().filter(|name| words.contains(name)).find_map(|name| {
            let is_it = |it: &&Repair| matches!(it, Repair::Without { field, .. } if field == name);
            self.of_frame.iter().find(is_it).cloned()
        })
    }
}

pub(super) fn apply(
    request: &mut Json<'_>,
    format: Format,
    repairs: &[&Repair],
    tokens: u64,
    host_set_limit: bool,
    wants_options: bool,
) -> Options {
    if repairs.is_empty() && !wants_options {
        return Options::default();
    }
    let has = |repair: Repair| repairs.contains(&&repair);
    let tools = request.get("tools").map(pieces::name_of).unwrap_or_default();
    for repair in repairs {
        match repair {
            Repair::Without { field, .. } if without(request, field).as_ref() == Some(repair) => {
                request.remove(field);
            }
            Repair::Limit { from_tokens, limit } if tokens >= *from_tokens => {
                settings::lower_output_limit(request, *limit);
            }
            _ => {}
        }
    }
    if let Some((field, limit)) = settings::output_limit(request) {
        if has(Repair::NoLimit) && !host_set_limit {
            request.remove(field);
        } else if has(Repair::OtherLimitName) && format == Format::Chat {
            request.remove(field);
            let other = if field == "max_tokens" { "max_completion_tokens" } else { "max_tokens" };
            request.set(other, limit);
        }
    }
    if has(Repair::SimpleSchemas(tools.clone())) {
        schemas::simplify(request);
    }
    if has(Repair::NoSchemas(tools.clone())) {
        schemas::move_to_description(request);
    }
    if has(Repair::NoExtras) {
        remove_extras(request, format);
    }
    if has(Repair::NoSystemRole) {
        move_system_prompt(request, format);
    }
    if let Some(history) = request.items_mut(list_name(format)) {
        apply_to_messages(history, format, has);
    }
    options(request, tools)
}

fn apply_to_messages(history: &mut Vec<Json<'_>>, format: Format, has: impl Fn(Repair) -> bool) {
    if has(Repair::NoSignatures) {
        signatures::remove(history, format, usize::MAX);
    }
    if has(Repair::StandInSignatures) {
        signatures::stand_in(history, format);
    }
    if has(Repair::ShortIds) {
        calls::shorten_ids(history);
    }
    if has(Repair::AlternatingRoles) && format != Format::Responses {
        alternate_roles(history, format);
    }
    for message in history {
        if has(Repair::SystemRole) && message.is("role", &["developer"]) {
            message.set("role", "system");
        }
        if format != Format::Chat {
            continue;
        }
        if has(Repair::NoReasoning) {
            ["reasoning", "reasoning_content"].iter().for_each(|field| drop(message.remove(field)));
        }
        let has_calls = message.get("tool_calls").is_some();
        if has(Repair::EmptyReasoning) && has_calls && message.get("reasoning_content").is_none() {
            message.set("reasoning_content", " ");
        }
        if has(Repair::PlainContent) && pieces::pictures_in(message) == 0 {
            message.set("content", texts(message).collect::<Vec<_>>().join("\n\n"));
        }
        if has(Repair::FilledContent) && has_calls && texts(message).all(|text| text.is_empty()) {
            message.set("content", "One moment.");
        }
    }
}

fn options(request: &Json<'_>, tools: String) -> Options {
    let names = request.names().filter(|name| !NEEDED.contains(name) && !settings::is_limit(name));
    let (minor, other): (Vec<_>, Vec<_>) = names.partition(|name| MINOR.contains(name));
    let mut of_frame = vec![Repair::NoExtras, Repair::SystemRole, Repair::PlainContent];
    of_frame.extend(minor.into_iter().chain(other).filter_map(|name| without(request, name)));
    of_frame.push(Repair::NoSystemRole);
    of_frame.extend([Repair::SimpleSchemas(tools.clone()), Repair::NoSchemas(tools)]);
    let of_messages = vec![
        Repair::NoExtras,
        Repair::PlainContent,
        Repair::AlternatingRoles,
        Repair::ShortIds,
        Repair::NoReasoning,
        Repair::NoSignatures,
    ];
    Options { of_frame, of_messages }
}

/// The repair that drops a field as the request has it.
fn without(request: &Json<'_>, field: &str) -> Option<Repair> {
    // Its value is the conversation's id, and so would never come again.
    let value =
        request.get(field).map(|it| (field != "prompt_cache_key").then(|| pieces::name_of(it)))?;
    Some(Repair::Without { field: field.to_owned(), value })
}

fn remove_extras(request: &mut Json<'_>, format: Format) {
    if request.items("tools").is_empty() {
        request.remove("tools");
    }
    for list in ["tools", "system", list_name(format)] {
        for item in request.items_mut(list).into_iter().flatten() {
            item.inner_or_self("function").remove("strict");
            item.remove("cache_control");
            let parts = item.items_mut("content").into_iter().flatten();
            parts.for_each(|part| drop(part.remove("cache_control")));
        }
    }
}

fn move_system_prompt(request: &mut Json<'_>, format: Format) {
    let mut prompt: Vec<_> =
        request.items("system").iter().filter_map(|it| it.text("text")).collect();
    ["system", "systemInstruction"].iter().for_each(|field| drop(request.remove(field)));
    let Some(history) = request.items_mut(list_name(format)) else { return };
    for message in history.extract_if(.., |message| message.is("role", &SYSTEM_ROLES)) {
        prompt.extend(texts(&message));
    }
    if let Some(first) = history.first_mut().filter(|_| !prompt.is_empty()) {
        let mut parts = vec![pieces::text_part(format, &prompt.join("\n\n"))];
        parts.extend(take_parts(first, format));
        first.put("content", Json::Array(parts));
    }
}

fn alternate_roles(history: &mut Vec<Json<'_>>, format: Format) {
    let has_results = |it: &Json<'_>| is_result(it) || it.items("content").iter().any(is_result);
    let is_said = |it: &Json<'_>| it.is("role", &["user"]) && !has_results(it);
    for mut message in mem::take(history) {
        if message.is("role", &SYSTEM_ROLES) && !history.is_empty() {
            message.set("role", "user");
        }
        match history.last_mut().filter(|_| is_said(&message)) {
            Some(last) if is_said(last) => {
                let mut parts = take_parts(last, format);
                parts.extend(take_parts(&mut message, format));
                last.put("content", Json::Array(parts));
            }
            Some(last) if has_results(last) => {
                history.extend([pieces::said("assistant", "I have the results."), message]);
            }
            _ => history.push(message),
        }
    }
}

fn take_parts<'a>(message: &mut Json<'a>, format: Format) -> Vec<Json<'a>> {
    match message.text("content") {
        Some(text) => vec![pieces::text_part(format, &text)],
        None => message.items_mut("content").map(mem::take).unwrap_or_default(),
    }
}
