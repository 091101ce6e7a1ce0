//! The agent's memory within a system prompt, of which a provider may refuse a line or a paragraph.
//!
//! Those can be withheld like the pieces of a conversation. The instructions before them never are.

use std::collections::HashSet;

use super::{
    json::Json,
    list_name,
    messages::{SYSTEM_ROLES, edit_texts},
    pieces::name_of_text,
};
use crate::{gateway::format::Format, letta::protocol::note::MEMORY_IS_SHOWN};

const WITHHELD: &str = "(A passage is left out here, since the provider refuses it.)";
const PARAGRAPH_END: &str = "\n\n";
/// How memory begins in Letta's older layout, where it has only an index, and where it has changed.
const OPENINGS: [&str; 3] = ["Reminder: <projection>", "<memory>\n", "<memory_update>\n"];

/// The names of the memory's passages.
#[derive(Debug, Default)]
pub(crate) struct Passages {
    pub lines: Vec<String>,
    /// Of those with several lines.
    pub paragraphs: Vec<String>,
}

/// Puts the memory that Letta doesn't have at the end of the system prompt.
pub(super) fn add(request: &mut Json<'_>, format: Format, memory: &str) {
    if memory.is_empty() {
        return;
    }
    let longer = |prompt: &str| format!("{}{PARAGRAPH_END}{memory}", prompt.trim_end());
    if let Some(block) = request.items_mut("system").and_then(|blocks| blocks.last_mut()) {
        return block.edit("text", longer);
    }
    let first = request.items_mut(list_name(format)).and_then(|messages| messages.first_mut());
    let Some(prompt) = first.filter(|it| it.is("role", &SYSTEM_ROLES)) else {
        return request.edit("instructions", longer);
    };
    match prompt.items_mut("content").and_then(|parts| parts.last_mut()) {
        Some(part) => part.edit("text", longer),
        None => prompt.edit("content", longer),
    }
}

/// Puts a notice in place of each refused passage, and lists the others. With `only`, it also takes
/// out those that aren't named there.
pub(super) fn withhold(
    request: &mut Json<'_>,
    format: Format,
    refused: &HashSet<String>,
    only: Option<&HashSet<String>>,
) -> Passages {
    let mut passages = Passages::default();
    let mut edit = |prompt: &str| {
        let (instructions, memory) = prompt.split_at(start(prompt));
        let paragraphs = memory.split(PARAGRAPH_END).map(|it| passages.edit(it, refused, only));
        instructions.to_owned() + &paragraphs.collect::<Vec<_>>().join(PARAGRAPH_END)
    };
    request.items_mut("system").into_iter().flatten().for_each(|it| it.edit("text", &mut edit));
    let messages = request.items_mut(list_name(format)).into_iter().flatten();
    messages.filter(|it| it.is("role", &SYSTEM_ROLES)).for_each(|it| edit_texts(it, &mut edit));
    passages
}

impl Passages {
    fn edit(
        &mut self,
        paragraph: &str,
        refused: &HashSet<String>,
        only: Option<&HashSet<String>>,
    ) -> String {
        let name = name_of_text(paragraph);
        if refused.contains(&name) {
            return WITHHELD.to_owned();
        }
        let only = only.filter(|only| !only.contains(&name));
        self.paragraphs.extend(paragraph.contains('\n').then_some(name));
        let lines = paragraph.split('\n').filter_map(|line| {
            let name = name_of_text(line);
            if refused.contains(&name) {
                return Some(WITHHELD);
            }
            let is_shown = only.is_none_or(|only| only.contains(&name));
            self.lines.extend((!line.trim().is_empty()).then_some(name));
            is_shown.then_some(line)
        });
        lines.collect::<Vec<_>>().join("\n")
    }
}

/// Where the memory begins: after the crate's words about it, or else at the first paragraph that
/// opens as Letta's memory does. No text in the memory can move that to a later place.
fn start(prompt: &str) -> usize {
    let paragraphs = prompt.match_indices(PARAGRAPH_END).map(|(at, end)| at + end.len());
    let mut paragraphs = [0].into_iter().chain(paragraphs);
    let is_memory = |at: &usize| {
        let rest = prompt.get(*at..).unwrap_or_default();
        let (first_line, more) = rest.split_once('\n').unwrap_or_default();
        OPENINGS.iter().any(|opening| rest.starts_with(opening))
            || first_line.starts_with('<') && more.starts_with("<description>")
    };
    let found = match prompt.find(MEMORY_IS_SHOWN) {
        Some(words) => paragraphs.find(|at| *at > words),
        None => paragraphs.find(is_memory),
    };
    found.unwrap_or(prompt.len())
}

#[test]
fn memory_begins_after_the_instructions_whatever_either_looks_like() {
    let note = "<ann>\n<description>Ann</description>\nTea.\n</ann>\n\n<memory>\n</memory>";
    let told = format!("Be brief.\n\n{note}\n\n{MEMORY_IS_SHOWN}; read others.\n\n");
    for (instructions, memory) in [
        (told.as_str(), format!("{note}\n\n{MEMORY_IS_SHOWN}")),
        ("Be brief.\n\n<rules>\nNone.\n</rules>\n\n", note.to_owned()),
        ("Be brief.\n\n", "Reminder: <projection> contains".to_owned()),
        ("", format!("<memory_update>\nEdited.\n\n{note}")),
        ("Be brief.\n\nAnd kind.", String::new()),
    ] {
        assert_eq!(start(&format!("{instructions}{memory}")), instructions.len(), "{instructions}");
    }
}
