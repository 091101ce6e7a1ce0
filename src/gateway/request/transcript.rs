//! Repairs a compaction's request, which is a prompt and one text with the messages to summarise.
//!
//! That text has a tool's output and the model's words in it as they are. So whatever is taken out
//! of it by its look is bounded, and lookalike text can hide nothing but itself.

use std::{collections::HashSet, ops::Range};

use super::{
    Makeup, Span, Variant,
    json::Json,
    list_name,
    messages::{SYSTEM_ROLES, edit_texts, texts, unmark_summaries},
    pieces::{self, FILLER, Kind, Piece},
};
use crate::{
    gateway::{fault::floor_char_boundary, format::Format},
    letta::protocol::{
        mark::{self, GATEWAY_TOOL, SummaryMark},
        note::{self, Purpose, REMINDER_CLOSE},
        seal::Seal,
        summary::WANTED,
    },
    util::secret::Secret,
};

const USER: &str = "\n[user] ";
const ENTRIES: [&str; 3] = [USER, "\n[assistant] ", "\n[tool] "];
/// A longer entry is several pieces.
const PIECE_BYTES: usize = 2_000;

/// What a compaction is asked to take in.
#[derive(Debug)]
pub(crate) struct Summary {
    pub pieces: usize,
    /// That of its last seal.
    pub ticket: Option<String>,
    /// The turn of the input that the transcript ends with, which the model may not have read.
    pub last_input: Option<String>,
    /// That input with its seal, unless an earlier summary has taken its place already.
    pub input: Option<Secret>,
    /// The first piece of that input.
    pub input_start: usize,
}

/// A part of a transcript that is too long for one request.
#[derive(Clone, Debug, Default)]
pub(crate) struct Part {
    pub pieces: Range<usize>,
    /// The summary of the pieces before them.
    pub so_far: String,
    /// The output limit that the summary needs.
    pub least_output: Option<u64>,
}

/// Whether the messages are those of a compaction.
pub(super) fn is_asked_for(history: &[Json<'_>]) -> bool {
    let mut said = history.iter().filter(|message| !message.is("role", &SYSTEM_ROLES));
    let asks = |message| texts(message).any(|text| text.ends_with(WANTED));
    said.next().is_some_and(asks) && said.next().is_none()
}

pub(super) fn repair(
    request: &mut Json<'_>,
    format: Format,
    variant: &Variant,
    makeup: &mut Makeup,
) -> Option<Summary> {
    let mut left_out = HashSet::new();
    let mut unseal = |prompt: &str| {
        let (prompt, sealed) = Seal::split(prompt);
        left_out.extend(sealed.into_iter().flat_map(|(seal, _)| seal.left_out));
        prompt.to_owned()
    };
    request.items_mut("system").into_iter().flatten().for_each(|it| it.edit("text", &mut unseal));
    let (prompts, said): (Vec<_>, Vec<_>) = (request.items_mut(list_name(format))?.iter_mut())
        .partition(|message| message.is("role", &SYSTEM_ROLES));
    prompts.into_iter().for_each(|prompt| edit_texts(prompt, &mut unseal));
    let message = said.into_iter().next()?;
    let transcript = texts(message).find(|text| text.ends_with(WANTED))?;
    let transcript = transcript.strip_suffix(WANTED)?.trim_end();

    let (before, sealed) = Seal::split(transcript);
    left_out.extend(sealed.iter().flat_map(|(seal, _)| seal.left_out.iter().cloned()));
    let is_last = |seal: &Seal, text| seal.input_in(text).is_some_and(|(_, rest)| rest.is_empty());
    let input = (sealed.last())
        .filter(|(seal, text)| is_last(seal, text) && !left_out.contains(&seal.turn));
    let kept = sealed.iter().map(|(seal, text)| {
        match left_out.contains(&seal.turn).then(|| seal.input_in(text)).flatten() {
            Some((input, rest)) => results_in(input) + rest,
            None => text.trim_start().to_owned(),
        }
    });
    let plain =
        plain(&unmark_summaries(&(before.to_owned() + &kept.collect::<String>()), &left_out));
    let all = split(&plain);
    let input_bytes = input.map_or(0, |(_, text)| text.trim().len());
    let mut from_end = all
        .iter()
        .rev()
        .scan(0, |bytes, piece| Some(std::mem::replace(bytes, *bytes + piece.len())));
    let input_pieces = from_end.by_ref().take_while(|after| *after < input_bytes).count();

    let whole = Part { pieces: 0..all.len(), ..Part::default() };
    let part = variant.part.as_ref().unwrap_or(&whole);
    let (mut text, mut has_gap) = (String::new(), false);
    if !part.so_far.is_empty() {
        text = format!("{USER}The summary of all before this:\n{}\n", part.so_far);
    }
    for piece in all.iter().take(part.pieces.end).skip(part.pieces.start) {
        let name = pieces::name_of_text(piece);
        if variant.refused.contains(&name) {
            text.push_str(&stand_in(piece));
            has_gap = true;
            continue;
        }
        if variant.shown.replacement(&name, String::new).is_none() {
            text.push_str(piece);
        }
        makeup.pieces.push(Piece { name, kind: Kind::Text, is_unread: false, bytes: piece.len() });
    }
    for (seal, _) in sealed.iter().filter(|(seal, _)| has_gap && !seal.calls.is_empty()) {
        text.extend(["\n", &pieces::of_calls(&seal.calls)]);
    }
    if variant.span != Span::All || text.trim().is_empty() {
        text = format!("{USER}{FILLER}");
    }
    edit_texts(message, |_| format!("{text}\n \n{WANTED}"));
    makeup.has_history = true;

    let carried = || SummaryMark::ending(transcript)?.last_input;
    Some(Summary {
        pieces: all.len(),
        ticket: sealed.last().map(|(seal, _)| seal.ticket.clone()),
        last_input: input.map(|(seal, _)| seal.turn.clone()).or_else(carried),
        input: input.map(|(seal, text)| Secret::new(seal.text() + text)),
        input_start: all.len() - input_pieces,
    })
}

/// What stays of an input that failed before the model answered: the notes that tell of calls.
fn results_in(input: &str) -> String {
    let (mut kept, mut rest) = (String::new(), input);
    while let Some(note) = note::in_reminder(rest)
        && let Some((reminder, after)) = rest.split_once(REMINDER_CLOSE)
    {
        if matches!(note::purpose(note), Some(Purpose::Result | Purpose::Past)) {
            kept.extend([reminder.trim_start(), REMINDER_CLOSE]);
        }
        rest = after;
    }
    kept
}

/// Without Letta's reminders and the gateway's marks.
fn plain(transcript: &str) -> String {
    let mut entries = transcript.split(USER);
    let mut plain = entries.next().unwrap_or_default().to_owned();
    for mut entry in entries {
        while let Some((reminder, rest)) = entry.split_once(REMINDER_CLOSE)
            && note::in_reminder(reminder).is_some_and(|note| note::purpose(note).is_none())
            && !ENTRIES.iter().any(|start| reminder.contains(start))
        {
            entry = rest.trim_start();
        }
        if !entry.trim().is_empty() {
            plain.extend([USER, entry]);
        }
    }
    plain.replace(&format!(" {GATEWAY_TOOL}("), " refused(").replace(mark::REASONING_ENDS, " ")
}

fn split(transcript: &str) -> Vec<&str> {
    let (mut pieces, mut rest) = (Vec::new(), transcript);
    while !rest.is_empty() {
        let (head, _) = rest.split_at(floor_char_boundary(rest, PIECE_BYTES));
        let starts_entry = |at: &usize| {
            *at > 0
                && ENTRIES.iter().any(|it| rest.get(*at..).is_some_and(|rest| rest.starts_with(it)))
        };
        let entry = head.match_indices('\n').map(|(at, _)| at).find(starts_entry);
        let word = head.rfind(' ').filter(|at| *at > 0 && head.len() < rest.len());
        let (piece, after) = rest.split_at(entry.or(word).unwrap_or(head.len()));
        pieces.push(piece);
        rest = after;
    }
    pieces
}

/// Keeps who spoke, and the names of the calls that were made.
fn stand_in(piece: &str) -> String {
    let speaker = ENTRIES.into_iter().find(|start| piece.starts_with(start)).unwrap_or(" ");
    let calls = piece.rsplit_once("-> ").filter(|_| speaker.contains("assistant"));
    let calls = calls.into_iter().flat_map(|(_, calls)| calls.split("), "));
    let names = calls.filter_map(|call| Some(call.split_once('(')?.0));
    let names = names.filter(|name| crate::types::ids::is_tool_name(name));
    let calls: String = names.map(|name| format!(" -> {name}(…)")).collect();
    format!("{speaker}(Left out, since the provider refuses it.){calls}")
}
