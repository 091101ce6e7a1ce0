//! Lists and reads files for the model.

use super::{LIBRARY, View, finding::PAST};
use crate::{
    memory::{Memory, missing},
    recall::segment::passages,
    types::{error::Result, memory::MemoryFile},
};

/// A longer list of a library's files would crowd the window, and the model can search.
const MAX_LISTED: usize = 200;
/// A longer file is read in parts.
const PAGE_BYTES: usize = 24_000;
/// What a result needs beside a file's text.
const MARGIN: usize = 500;

impl View {
    pub(super) async fn list(&self) -> Result<Vec<MemoryFile>> {
        let mut files = self.notes.list().await?;
        if self.has_own_notes() {
            files.extend(self.agent.memory.list().await?);
        }
        let library = self.agent.runtime.copies.library(&self.agent.address).await?;
        files.extend(library.index.files.iter().take(MAX_LISTED).map(|(path, file)| MemoryFile {
            path: format!("{LIBRARY}{path}"),
            description: None,
            chars: file.chars as u64,
            version: file.version,
        }));
        Ok(files)
    }

    /// A place is a file's path, perhaps with `#` and a passage's number, or a place in the past.
    pub(super) async fn read(&self, place: &str) -> Result<String> {
        let place = place.trim_matches(['[', ']']);
        if let Some(place) = place.strip_prefix(PAST).filter(|_| !place.contains(".md")) {
            return self.read_around(place).await;
        }
        let numbered =
            place.rsplit_once('#').and_then(|(path, it)| Some((path, it.parse::<usize>().ok()?)));
        let (path, first) = numbered.unwrap_or((place, 0));
        // The library takes names that an agent's own files can't have.
        let in_library = match path.strip_prefix(LIBRARY) {
            Some(path) => {
                Some(self.library().find(path).await?).filter(|file| file.version.is_some())
            }
            None => None,
        };
        let mut file = match in_library {
            Some(file) => file,
            None => self.notes.find(path).await?,
        };
        if file.version.is_none() && self.has_own_notes() {
            file = self.agent.memory.find(path).await?;
        }
        let content = file.content().ok_or_else(|| missing(path))?.to_owned();
        if self.fits_result(&content) {
            return self.note_read(&file, false).await.map(|()| content);
        }
        let (room, all) = (PAGE_BYTES.min(self.result_room()), passages(&content));
        let start = all.get(first).map_or(content.len(), |passage| passage.start);
        let next =
            all.iter().zip(0..).skip(first.saturating_add(1)).find(|(it, _)| it.end - start > room);
        let page =
            content.get(start..next.map_or(content.len(), |(it, _)| it.start)).unwrap_or_default();
        Ok(next.map_or_else(
            || page.to_owned(),
            |(_, number)| format!("{page}\n(It goes on at {path}#{number}.)"),
        ))
    }

    fn result_room(&self) -> usize {
        self.agent.definition.0.limits.tool_output_chars.saturating_sub(MARGIN)
    }

    pub(super) fn fits_result(&self, content: &str) -> bool {
        content.encode_utf16().count() <= PAGE_BYTES.min(self.result_room())
    }

    fn library(&self) -> Memory {
        Memory::of_library(self.notes.shared.clone(), &self.agent.address.id)
    }
}
