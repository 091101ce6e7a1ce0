//! The repairs of a request to a model.
//!
//! A request is always made anew from Letta's bytes, from what the gateway remembers, and from a
//! [`Variant`]. So a trial differs from the real request only in what it is meant to.

mod calls;
mod forms;
mod gemini;
mod json;
mod listed_tools;
mod messages;
mod notes;
mod pieces;
mod schemas;
mod settings;
mod signatures;
#[cfg(test)]
mod tests;
mod transcript;
mod unread;

use std::{collections::HashSet, sync::Arc};

use axum::body::Bytes;
use reqwest::header::{HeaderMap, HeaderValue};

pub(super) use self::{
    forms::{Options, Repair},
    notes::Passages,
    pieces::{Kind, Piece, Shown, up_to},
    transcript::{Part, Summary},
    unread::Loss,
};
use self::{json::Json, messages::SYSTEM_ROLES};
use super::{
    format::Format,
    memory::{Memory, Ticket},
    reply::Expected,
};
use crate::letta::protocol::{
    detour::BLIND_PROVIDER,
    mark::{Directive, GATEWAY_TOOL},
};

/// Down to a picture in a result of Anthropic's, which is the deepest thing that is repaired.
const LEVELS: u32 = 7;

/// One of Letta's requests, as it came.
#[derive(Clone, Debug)]
pub(super) struct Original {
    pub format: Format,
    pub body: Bytes,
    pub provider: &'static str,
    /// It names the model where the body doesn't.
    pub path: String,
    pub is_for_ollama: bool,
}

/// How a request is to differ from the usual one.
#[derive(Clone, Debug, Default)]
pub(super) struct Variant {
    /// Beside those that are known to be needed.
    pub repairs: Vec<Repair>,
    /// Pieces to withhold, beside those that the provider is known to refuse.
    pub refused: Vec<String>,
    pub span: Span,
    pub shown: Shown,
    /// Whether [`Shown::Only`] applies to the passages of memory too.
    pub varies_memory: bool,
    /// For a summary: how much of the transcript it takes in.
    pub part: Option<Part>,
    /// Whether to fill in [`Repaired::makeup`], which costs a digest of every piece.
    pub wants_makeup: bool,
}

/// Which of its messages a request has.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub(super) enum Span {
    #[default]
    All,
    /// What the model has yet to read, with the calls that it answers.
    LastStep,
    /// A greeting in their place.
    Greeting,
}

/// A request as the provider is to get it, and what its reply has to be read against.
#[derive(Debug)]
pub(super) struct Repaired {
    pub body: Bytes,
    /// Whether the reserved tool was the only one.
    lost_all_tools: bool,
    pub ticket: Arc<Ticket>,
    /// What the gateway's lessons about its model are kept under.
    pub model: String,
    /// What Letta has taken out of it that the model has yet to read.
    pub loss: Option<Loss>,
    /// Whether its older messages crowd the window that the server reported.
    pub is_crowded: bool,
    pub has_pictures: bool,
    pub follows_failure: bool,
    /// Whether the host sees to an outage itself.
    pub fails_fast: bool,
    pub summary: Option<Summary>,
    pub expected: Expected,
    pub makeup: Makeup,
}

/// What a request is made of, for a trial to vary.
#[derive(Debug, Default)]
pub(super) struct Makeup {
    pub pieces: Vec<Piece>,
    pub memory: Passages,
    /// The name of the last message's signatures that has any.
    pub last_signature: Option<String>,
    pub options: Options,
    /// An estimate of its prompt.
    pub tokens: u64,
    /// Whether a compaction would have any message to summarise.
    pub has_history: bool,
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

fn list_name(format: Format) -> &'static str {
    if format == Format::Responses { "input" } else { "messages" }
}

/// `None` if the body is not a JSON object.
pub(super) fn repair(original: &Original, memory: &Memory, variant: &Variant) -> Option<Repaired> {
    let format = original.format;
    let mut request = open(format, &original.body)?;
    let is_summary = request.get("tools").is_none()
        && transcript::is_asked_for(request.items(list_name(format)));
    let directive = take_directive(&mut request);
    let name = request.text("model").unwrap_or_else(|| original.path.clone());
    let mut repaired = Repaired {
        body: Bytes::new(),
        lost_all_tools: false,
        ticket: memory.tickets.get(directive.as_ref().map(|it| it.ticket.as_str())),
        model: format!("{} {name}", original.provider),
        loss: None,
        is_crowded: false,
        has_pictures: false,
        follows_failure: is_summary,
        fails_fast: directive.as_ref().is_some_and(|directive| directive.fails_fast),
        summary: None,
        expected: Expected::default(),
        makeup: Makeup::default(),
    };
    if directive.as_ref().is_some_and(|directive| directive.keeps_requests) {
        repaired.ticket.keep_requests();
    }
    let lessons = memory.lessons.of(&repaired.model);

    let (mut sizes, mut left_out) = (Sizes::default(), HashSet::new());
    if is_summary {
        repaired.summary = transcript::repair(&mut request, format, variant, &mut repaired.makeup);
        // It has no directive, so it goes by the conversation's last step.
        let ticket = repaired.summary.as_ref().and_then(|summary| summary.ticket.as_deref());
        repaired.fails_fast = memory.tickets.get(ticket).fails_fast();
    } else if let Some(history) = request.items_mut(list_name(format)) {
        (sizes, left_out) =
            repaired.repair_history(history, original, memory, directive.as_ref(), variant);
    }
    for block in request.items_mut("system").into_iter().flatten() {
        block.edit("text", |prompt| messages::plain_prompt(prompt, directive.as_ref()));
    }
    if let Some(directive) = &directive {
        notes::add(&mut request, format, &repaired.ticket.added_memory(&directive.memory));
    }
    left_out.extend(lessons.refused_memory);
    let only = match &variant.shown {
        Shown::Only(names) if variant.varies_memory => Some(names),
        _ => None,
    };
    if !is_summary && (variant.wants_makeup || only.is_some() || !left_out.is_empty()) {
        repaired.makeup.memory = notes::withhold(&mut request, format, &left_out, only);
    }
    if let Some(directive) = &directive {
        let has_no_calls = repaired.expected.used_ids.is_empty();
        repaired.lost_all_tools = settle_tools(&mut request, format, has_no_calls);
        schemas::restore_definitions(&mut request, directive);
        if format == Format::Gemini {
            gemini::add_sampling(&mut request, directive);
        }
        repaired.expected.arguments = directive.arguments;
    }
    repaired.expected.is_mistrals = original.provider == "mistral";
    settings::add_missing(&mut request, format, repaired.expected.is_mistrals, directive.as_ref());

    let tokens = pieces::tokens(&request);
    if directive.is_some() || is_summary {
        settings::mend_output_limit(
            &mut request,
            directive.as_ref(),
            tokens,
            original.is_for_ollama,
        );
    }
    if sizes.restored > 0 && format == Format::Chat {
        let window = directive.as_ref().and_then(|directive| directive.context_window);
        settings::make_room(&mut request, tokens, sizes.restored, window);
    }
    if let Some(least) = variant.part.as_ref().and_then(|part| part.least_output) {
        settings::raise_output_limit(&mut request, least);
    }
    settings::fit_reported(&mut request, lessons.reported, tokens);
    let hidden_window = directive.as_ref().and_then(|directive| directive.hidden_window);
    let counted = |estimate| repaired.ticket.as_counted(estimate);
    hidden_window
        .into_iter()
        .for_each(|it| settings::fit_window(&mut request, it, counted(tokens)));
    // As Letta does where it knows the window.
    repaired.is_crowded = (lessons.reported.window.into_iter().chain(hidden_window).min())
        .is_some_and(|window| {
            counted(tokens) > window / 5 * 4 && counted(sizes.history) > window / 5
        });

    let repairs: Vec<_> = lessons.repairs.iter().chain(&variant.repairs).collect();
    let host_set_limit = directive.is_some_and(|directive| directive.output_limit.is_some());
    repaired.makeup.options =
        forms::apply(&mut request, format, &repairs, tokens, host_set_limit, variant.wants_makeup);
    repaired.makeup.tokens = tokens;
    let names = request.items("tools").iter().filter_map(|tool| declaration(tool).text("name"));
    repaired.expected.tools = names.collect();
    repaired.expected.output_limit = settings::output_limit(&request).map(|(_, limit)| limit);
    repaired.expected.begins_in_thought = lessons.begins_in_thought;
    repaired.body = write(format, request)?;
    Some(repaired)
}

/// Parts of a request, in estimated tokens.
#[derive(Default)]
struct Sizes {
    /// An input that was put back after a summary.
    restored: u64,
    /// The messages before the last step.
    history: u64,
}

impl Repaired {
    /// Also returns the names of all that is left out.
    fn repair_history(
        &mut self,
        history: &mut Vec<Json<'_>>,
        original: &Original,
        memory: &Memory,
        directive: Option<&Directive>,
        variant: &Variant,
    ) -> (Sizes, HashSet<String>) {
        let (format, mut sizes) = (original.format, Sizes::default());
        match unread::restore_input(history, format, &self.ticket) {
            Ok(tokens) => sizes.restored = tokens,
            Err(loss) => self.loss = Some(loss),
        }
        let mut awaited = None;
        if let Some(directive) = directive.filter(|_| original.provider == BLIND_PROVIDER) {
            awaited = unread::restore_pictures(history, &directive.ticket, &memory.pictures);
        }
        signatures::restore(history);
        self.expected.used_ids = calls::unmark(history);

        let seals: Vec<_> = history.iter().filter_map(messages::seal_of).collect();
        self.follows_failure = seals.last().is_some_and(|seal| seal.follows_failure);
        let mut left_out: HashSet<_> = seals.into_iter().flat_map(|seal| seal.left_out).collect();
        left_out.extend(self.ticket.refused().into_iter().chain(variant.refused.iter().cloned()));
        messages::repair(history, directive, &left_out);
        self.expected.must_answer = messages::awaits_answer(history);

        let unread = unread::start(history);
        let step = unread::step_start(history, unread);
        self.loss = self.loss.take().or_else(|| unread::lost_picture(history, unread, awaited));
        pieces::withhold(history, format, unread, &left_out);
        if variant.wants_makeup {
            self.makeup.pieces = pieces::list(history, unread);
            self.makeup.last_signature = history.iter().rev().find_map(signatures::name);
        }
        pieces::show(history, format, &variant.shown);
        messages::remove_seals(history);
        self.has_pictures = history.iter().any(|message| pieces::pictures_in(message) > 0);

        let prompt = history.iter().take_while(|it| it.is("role", &SYSTEM_ROLES)).count();
        let step = step.max(prompt);
        sizes.history = history.iter().take(step).skip(prompt).map(pieces::tokens).sum();
        self.makeup.has_history = step > prompt;
        let greeting = || pieces::said("user", pieces::FILLER);
        match variant.span {
            Span::All => {}
            Span::LastStep => drop(history.splice(prompt..step, (step < unread).then(greeting))),
            Span::Greeting => drop(history.splice(prompt.., [greeting()])),
        }
        signatures::withhold(history, format, &left_out);
        (sizes, left_out)
    }

    /// Letta asks Anthropic for some features only in a request that has tools.
    pub(super) fn repair_headers(&self, headers: &mut HeaderMap) {
        const BETAS: &str = "anthropic-beta";
        let Some(betas) = self.lost_all_tools.then(|| headers.remove(BETAS)).flatten() else {
            return;
        };
        let betas = betas.to_str().unwrap_or_default().split(',');
        let kept: Vec<_> = betas.filter(|beta| !beta.contains("-tool")).collect();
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
