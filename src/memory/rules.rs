//! Letta's rules for a memory as a whole. A change that is stored has to be one that Letta takes.

use super::{
    frontmatter,
    path::{INDEX, Layout, MemoryPath, refusal},
};
use crate::{letta::protocol::dollars, store::state::knowledge::MemoryIndex, types::error::Result};

const MAX_DEPTH: usize = 2;
const MAX_TOP_LEVEL_CHARS: usize = 65_536;

/// `None` is no file.
pub(super) fn check(
    index: &MemoryIndex,
    path: &MemoryPath,
    old: Option<&str>,
    new: Option<&str>,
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
        (Layout::Indexed, None) => index_in_use(index, name),
        (Layout::Indexed, Some(new)) => {
            bad_frontmatter(name, new).or_else(|| too_large(index, name, new))
        }
        _ => None,
    };
    let is_new = old.is_none() && new.is_some();
    match problem.or_else(|| bad_name(index, name).filter(|_| is_new)) {
        Some(why) => Err(refusal(format!("{name} can't be changed like that: {why}"))),
        None => Ok(()),
    }
}

fn index_in_use(index: &MemoryIndex, name: &str) -> Option<String> {
    let folder = name.strip_suffix(INDEX).filter(|it| it.is_empty() || it.ends_with('/'))?;
    let is_needed =
        folder.is_empty() || index.files.keys().any(|it| it.starts_with(folder) && it != name);
    is_needed.then(|| "it must exist while its directory does; write to it instead".into())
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

fn too_large(index: &MemoryIndex, name: &str, content: &str) -> Option<String> {
    let top_level = index.files.iter().filter(|(path, _)| !path.contains('/'));
    let before: usize = top_level.map(|(_, file)| file.chars).sum();
    let own = index.files.get(name).map_or(0, |file| file.chars);
    let after = before.checked_sub(own)? + dollars::escape(content).chars().count();
    (!name.contains('/') && after > MAX_TOP_LEVEL_CHARS.max(before)).then(|| {
        format!(
            "the top-level files would have {after} characters in all, and can have \
             {MAX_TOP_LEVEL_CHARS}; shorten some, or move them into a directory"
        )
    })
}

/// The same rule holds on every disk, also on one that ignores letter case.
fn bad_name(index: &MemoryIndex, name: &str) -> Option<String> {
    if name.matches('/').count() > MAX_DEPTH {
        return Some(format!("directories go {MAX_DEPTH} deep"));
    }
    let file = name.rsplit('/').next().unwrap_or(name);
    if file != INDEX && file.eq_ignore_ascii_case(INDEX) {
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
