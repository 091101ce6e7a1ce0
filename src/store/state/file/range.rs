//! Lists a range of keys, and opens no directory that lies outside it.

use super::{EXTENSION, FileStateStore};
use crate::types::error::Result;

pub(super) struct Range {
    pub after: String,
    pub before: Option<String>,
    pub limit: usize,
}

impl Range {
    pub(super) fn below(&self, store: &FileStateStore, prefix: &str) -> Result<Vec<String>> {
        let mut keys = Vec::new();
        self.visit(store, prefix, &mut keys).map(|_| keys)
    }

    /// Says whether the directory is empty.
    fn visit(&self, store: &FileStateStore, dir: &str, keys: &mut Vec<String>) -> Result<bool> {
        let children = store.records.children(dir)?;
        let is_empty = children.is_empty();
        let is_in_range = |name: &&str| {
            let holds_start = name.ends_with('/') && self.after.starts_with(name);
            (*name > self.after.as_str() || holds_start)
                && self.before.as_deref().is_none_or(|before| *name < before)
        };
        // A directory's name ends with `/`, so it sorts where its keys do.
        let names = children.iter().filter_map(|name| match name.ends_with('/') {
            true => Some(name.as_str()),
            false => name.strip_suffix(EXTENSION),
        });
        let mut names: Vec<_> = names.filter(is_in_range).collect();
        names.sort_unstable();
        for name in names {
            if keys.len() >= self.limit {
                break;
            } else if !name.ends_with('/') {
                keys.push(name.to_owned());
            } else if self.visit(store, name, keys)? {
                // Otherwise each look at what is due would wade through all that ever was.
                store.remove_if_unused(name);
            }
        }
        Ok(is_empty)
    }
}
