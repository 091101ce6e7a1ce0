//! Which files are always shown to the model, and how many of them fit.

use std::{
    collections::{BTreeSet, HashMap},
    sync::{Arc, Mutex},
};

use super::{Owner, Versions};
use crate::{
    letta::protocol::memory::{INDEX, SYSTEM_DIR},
    store::state::{State, knowledge::MemoryIndex},
    types::error::Result,
    util::sync::lock,
};

/// Letta's own limit.
const MAX_CHARS: usize = 65_536;
/// Stands in the prompt for the text of a file that doesn't fit.
pub(crate) const NOT_SHOWN: &str =
    "(There is no room to show this file. Read it with memory_read.)";

/// The characters that may always be shown: three fifths of the window, at four to a token.
pub(crate) fn limit(window: Option<usize>) -> usize {
    window.map_or(MAX_CHARS, |tokens| MAX_CHARS.min(tokens.saturating_mul(12) / 5))
}

impl MemoryIndex {
    /// Whether an older Letta made it, which shows the files below [`SYSTEM_DIR`] and has no indexes.
    pub(crate) fn has_system_dir(&self) -> bool {
        !self.is_plain && self.version > 0 && !self.files.contains_key(INDEX)
    }

    pub(crate) fn is_always_shown(&self, path: &str) -> bool {
        if self.has_system_dir() { path.starts_with(SYSTEM_DIR) } else { !path.contains('/') }
    }

    /// Whether this is an index that Letta demands.
    pub(crate) fn is_index_in_use(&self, path: &str) -> bool {
        let folder = path.strip_suffix(INDEX).filter(|it| it.is_empty() || it.ends_with('/'));
        folder.is_some_and(|folder| {
            folder.is_empty() || self.files.keys().any(|it| it.starts_with(folder) && it != path)
        })
    }

    /// The characters of the files that are always shown.
    pub(crate) fn shown_chars(&self) -> usize {
        self.files
            .iter()
            .filter(|(path, _)| self.is_always_shown(path))
            .map(|(_, it)| it.chars)
            .sum()
    }

    /// The characters of those that fit into `room`, and the paths of the rest.
    pub(crate) fn fit(&self, room: usize) -> (usize, BTreeSet<String>) {
        let (mut chars, mut cut) = (0, BTreeSet::new());
        for (path, file) in self.files.iter().filter(|(path, _)| self.is_always_shown(path)) {
            match chars + file.chars <= room {
                true => chars += file.chars,
                false => drop(cut.insert(path.clone())),
            }
        }
        (chars, cut)
    }
}

/// A memory's index, with the paths and the contents of its files that are always shown.
#[derive(Default)]
pub(crate) struct Shown {
    pub index: MemoryIndex,
    pub files: Vec<(String, String)>,
    pub chars: usize,
}

impl Shown {
    pub(crate) async fn read(versions: &Versions<'_>, index: MemoryIndex) -> Result<Self> {
        let mut files = Vec::new();
        for path in index.files.keys().filter(|path| index.is_always_shown(path)) {
            files.extend(versions.content(&index, path).await?.map(|it| (path.clone(), it)));
        }
        Ok(Self { chars: index.shown_chars(), index, files })
    }
}

/// The definitions' libraries as they were last read. Nothing rewrites a library's versions.
#[derive(Default)]
pub(crate) struct Libraries(Mutex<HashMap<String, Arc<Shown>>>);

impl Libraries {
    pub(crate) async fn get(&self, state: &State, id: &str) -> Result<Arc<Shown>> {
        let versions = Versions::of(state, &Owner::Library(id.to_owned()));
        let known = lock(&self.0).get(id).cloned().unwrap_or_default();
        let index = match known.index.version {
            version if !versions.has_later_than(version).await? => return Ok(known),
            0 => versions.index().await?,
            _ => versions.index_from(known.index.clone()).await?,
        };
        let library = Arc::new(Shown::read(&versions, index).await?);
        lock(&self.0).insert(id.to_owned(), Arc::clone(&library));
        Ok(library)
    }
}

impl std::fmt::Debug for Libraries {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str("Libraries")
    }
}
