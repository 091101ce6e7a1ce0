//! The rules for a memory as a whole. A change that is stored has to be one that Letta takes, and has
//! to leave the prompt within its limit.

use super::{
    frontmatter,
    path::{INDEX, Layout, MemoryPath, refusal},
};
use crate::{letta::protocol::dollars, store::state::knowledge::MemoryIndex, types::error::Result};

const MAX_DEPTH: usize = 2;

/// The characters that may always be shown, and how many of those other memories take.
#[derive(Clone, Copy)]
pub(super) struct Room {
    pub limit: usize,
    pub taken: usize,
}

/// `None` is no file.
pub(super) fn check(
    index: &MemoryIndex,
    path: &MemoryPath,
    old: Option<&str>,
    new: Option<&str>,
    room: Room,
) -> Result<()> {
    let (name, layout) = (path.as_str(), Layout::of(index));
    let read_only = |content| frontmatter::values(content, "read_only");
    let problem = match (layout, new) {
        (Layout::System, _) if old.is_some_and(|old| read_only(old) == ["true"]) => {
            Some("it is read-only".into())
        }
        (Layout::System, Some(new)) if read_only(new) != read_only(old.unwrap_or_default()) => {
            Some("its frontmatter can't set or change `read_only`".into())
        }
        // The commit hook of Letta 0.34.12 splits a name there.
        (Layout::System, Some(_)) if old.is_none() && name.contains(' ') => {
            Some("this agent's memory can't have a space in a file's name".into())
        }
        (Layout::Indexed, None) if index.is_index_in_use(name) => {
            Some("it must exist while its directory does; write to it instead".into())
        }
        (Layout::Indexed, Some(new)) => bad_frontmatter(name, new),
        _ => None,
    };
    let problem = problem.or_else(|| too_large(index, name, new?, room));
    let is_new = old.is_none() && new.is_some();
    match problem.or_else(|| bad_name(index, name).filter(|_| is_new)) {
        Some(why) => Err(refusal(format!("{name} can't be changed like that: {why}"))),
        None => Ok(()),
    }
}

fn bad_frontmatter(name: &str, content: &str) -> Option<String> {
    if name.rsplit('/').next() == Some(INDEX) {
        return (content.lines().next() == Some("---"))
            .then(|| "an index has no frontmatter".into());
    }
    let is_repeated = |key: &&str| frontmatter::values(content, key).len() > 1;
    let repeated = ["name", "description"].into_iter().find(is_repeated)?;
    Some(format!("its frontmatter has `{repeated}` twice"))
}

fn too_large(
    index: &MemoryIndex,
    name: &str,
    content: &str,
    Room { limit, taken }: Room,
) -> Option<String> {
    let (before, own) =
        (taken + index.shown_chars(), index.files.get(name).map_or(0, |file| file.chars));
    let after = before.checked_sub(own)? + dollars::escape(content).chars().count();
    (index.is_always_shown(name) && after > limit.max(before)).then(|| {
        format!(
            "the top-level files, which are always shown, would have {after} characters in all, and can have \
             {limit}; shorten some, or move them into a directory, such as notes/"
        )
    })
}

/// The same rule holds on every disk, also on one that ignores letter case.
fn bad_name(index: &MemoryIndex, name: &str) -> Option<String> {
    if !index.is_plain && name.matches('/').count() > MAX_DEPTH {
        return Some(format!("directories go {MAX_DEPTH} deep"));
    }
    let file = name.rsplit('/').next().unwrap_or(name);
    if !index.is_plain && file != INDEX && file.eq_ignore_ascii_case(INDEX) {
        return Some(format!("its name differs from {INDEX} only in letter case; use another"));
    }
    let clashes = |other: &&String| {
        let differing = name.split('/').zip(other.split('/')).find(|(own, other)| own != other);
        differing.is_none_or(|(own, other)| own.to_lowercase() == other.to_lowercase())
    };
    let other = index.files.keys().find(clashes)?;
    Some(format!(
        "its path clashes with {other}, since letter case doesn't tell names apart; use another"
    ))
}
