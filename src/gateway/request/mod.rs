//! The repairs of a request to a model, as a pure function of that request.

mod calls;
mod gemini;
mod input;
mod json;
mod listed_tools;
mod messages;
mod settings;
#[cfg(test)]
mod tests;

use axum::body::Bytes;
use reqwest::header::{HeaderMap, HeaderValue};
use serde_json::Value;

pub(super) use self::input::{LongInput, without_history};
use self::json::Json;
use super::{format::Format, reply::Expected};
use crate::letta::protocol::{
    mark::{Directive, GATEWAY_TOOL},
    seal::Sealed,
};

/// Down to the function of a chat message's call, which is the deepest thing that is repaired.
const LEVELS: u32 = 6;

/// A request as the provider is to get it, and what its reply has to be read against.
#[derive(Debug)]
pub(crate) struct Repaired {
    body: Bytes,
    /// Fields that the gateway adds, and that a provider may not take.
    additions: Vec<(&'static str, Value)>,
    /// Whether the reserved tool was the only one.
    lost_all_tools: bool,
    pub ticket: Option<String>,
    /// What tells its turn from others, if it still holds the turn's input.
    pub turn: Option<String>,
    context_window: Option<u32>,
    pub pictures: Pictures,
    pub long_input: LongInput,
    /// For a compaction: the long input that it may summarise away.
    pub summarised: Option<Sealed>,
    pub expected: Expected,
}

/// Where a request has pictures.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Pictures {
    None,
    Earlier,
    InThisTurn,
}

/// A request in the shape that the repairs work on. For Gemini, that is Anthropic's.
fn open(format: Format, body: &[u8]) -> Option<Json<'_>> {
    let mut request = Json::open(serde_json::from_slice(body).ok()?, LEVELS);
    match format {
        Format::Gemini => gemini::open(&mut request),
        Format::Responses => listed_tools::open(&mut request),
        _ => {}
    }
    matches!(request, Json::Object(_)).then_some(request)
}

/// The body of a request from [`open`].
fn write(format: Format, mut request: Json<'_>) -> Option<Bytes> {
    match format {
        Format::Gemini => gemini::close(&mut request),
        Format::Responses => listed_tools::close(&mut request),
        _ => {}
    }
    serde_json::to_vec(&request).ok().map(Bytes::from)
}

/// `None` if the body is not a JSON object.
pub(crate) fn repair(format: Format, body: &[u8], is_ollama: bool) -> Option<Repaired> {
    let mut request = open(format, body)?;
    let list = input::list_name(format);
    let is_summary =
        request.get("tools").is_none() && messages::asks_for_summary(request.items(list));
    let directive = take_directive(&mut request);
    let long_input = input::find(request.items(list));
    let turn = request.items(list).iter().rev().find_map(messages::sent_at);
    let summarised =
        is_summary.then(|| input::in_transcript(&request, request.items(list))).flatten();

    let mut none = Vec::new();
    let history = request.items_mut(list).unwrap_or(&mut none);
    let used_ids = calls::unmark(history);
    messages::repair(history, directive.as_ref(), is_summary);
    let (pictures, must_answer) = (messages::pictures(history), messages::awaits_answer(history));
    for block in request.items_mut("system").into_iter().flatten() {
        block.edit("text", |prompt| messages::plain_prompt(prompt, directive.as_ref()));
    }

    let lost_all_tools =
        directive.is_some() && settle_tools(&mut request, format, used_ids.is_empty());
    if let Some(directive) = &directive {
        restore_definitions(&mut request, directive);
        if format == Format::Gemini {
            gemini::add_sampling(&mut request, directive);
        }
    }
    if directive.is_some() || is_summary {
        settings::mend_output_limit(&mut request, directive.as_ref(), body.len(), is_ollama);
    }
    let output_limit = settings::output_limit(&request).map(|(_, limit)| limit);
    let arguments = directive.as_ref().map(|directive| directive.arguments).unwrap_or_default();
    Some(Repaired {
        additions: settings::additions(&request, format, directive.as_ref()),
        body: write(format, request)?,
        lost_all_tools,
        turn: turn.as_deref().and_then(input::turn_of),
        context_window: directive.as_ref().and_then(|directive| directive.context_window),
        ticket: directive.map(|directive| directive.ticket),
        pictures,
        long_input,
        summarised,
        expected: Expected { used_ids, must_answer, is_summary, output_limit, arguments },
    })
}

impl Repaired {
    pub(crate) fn body(&self) -> Bytes {
        let open = self.body.strip_suffix(b"}").filter(|open| open.len() > 1);
        let Some(open) = open.filter(|_| !self.additions.is_empty()) else {
            return self.body.clone();
        };
        let added = self.additions.iter().map(|(name, value)| format!(",\"{name}\":{value}"));
        [open, added.collect::<String>().as_bytes(), b"}"].concat().into()
    }

    /// Takes back a field that the provider's error names, and says whether there was one. Some
    /// models take no sampling parameter, or only one, and would work without the gateway.
    pub(crate) fn drop_addition_named_in(&mut self, error: &str) -> bool {
        let Some(at) = self.additions.iter().rposition(|(name, _)| error.contains(name)) else {
            return false;
        };
        let (field, _) = self.additions.remove(at);
        tracing::warn!(field, "the provider refuses a setting; asking again without it");
        true
    }

    /// Letta asks Anthropic for some features only in a request that has tools.
    pub(crate) fn repair_headers(&self, headers: &mut HeaderMap) {
        const BETAS: &str = "anthropic-beta";
        let Some(betas) = self.lost_all_tools.then(|| headers.remove(BETAS)).flatten() else {
            return;
        };
        let betas = betas.to_str().unwrap_or_default().split(',');
        let kept: Vec<_> = betas.filter(|beta| !beta.contains("-tool-")).collect();
        if let Some(kept) =
            HeaderValue::from_str(&kept.join(",")).ok().filter(|kept| !kept.is_empty())
        {
            headers.insert(BETAS, kept);
        }
    }
}

/// Takes the reserved tool out of the request, and reads its description.
fn take_directive(request: &mut Json<'_>) -> Option<Directive> {
    let tools = request.items_mut("tools")?;
    let at = tools.iter().position(|tool| declaration(tool).is("name", &[GATEWAY_TOOL]))?;
    let mut reserved = tools.remove(at);
    // The last tool marks the end of what the provider is to cache.
    if let (Some(mark), Some(last)) =
        (reserved.remove("cache_control"), tools.iter_mut().take(at).next_back())
    {
        last.put("cache_control", mark);
    }
    serde_json::from_str(&declaration(&reserved).text("description")?).ok()
}

fn declaration<'a, 'b>(tool: &'b Json<'a>) -> &'b Json<'a> {
    tool.get("function").unwrap_or(tool)
}

/// If no real tool is left, makes the request what Letta sends for none, and says so.
fn settle_tools(request: &mut Json<'_>, format: Format, has_no_calls: bool) -> bool {
    // For some models Letta adds a placeholder, which is never loaded, to any list of tools.
    if !request.items("tools").iter().all(|tool| tool.get("defer_loading").is_some()) {
        return false;
    }
    request.remove("tool_stream");
    if has_no_calls || format != Format::Chat {
        request.remove("tools");
    }
    true
}

/// For Anthropic's format Letta keeps only a schema's properties, which leaves its `$ref`s dangling.
fn restore_definitions(request: &mut Json<'_>, directive: &Directive) {
    for tool in request.items_mut("tools").into_iter().flatten() {
        let definitions = tool.text("name").and_then(|name| directive.definitions.get(&name));
        if let (Some(definitions), Some(schema)) = (definitions, tool.get_mut("input_schema")) {
            definitions.iter().for_each(|(keyword, value)| schema.set(keyword, value.clone()));
        }
    }
}
