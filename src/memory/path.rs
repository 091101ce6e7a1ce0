//! Letta's rules for one memory file.

use super::frontmatter;
use crate::{
    letta::protocol::{
        dollars,
        memory::{SYSTEM_DIR, indexes_above, is_note_path},
    },
    store::state::knowledge::MemoryIndex,
    types::error::{Error, ErrorKind, Result},
};

pub(super) use crate::letta::protocol::memory::INDEX;

const MAX_FILE_CHARS: usize = 20_000;
pub(super) const MAX_LIBRARY_FILE_CHARS: usize = 1_000_000;

/// A relative path to a Markdown file inside the memory.
#[derive(Clone, Debug, PartialEq)]
pub(super) struct MemoryPath(String, Layout);

/// How a memory is laid out, which for an agent's depends on the Letta that created it.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Layout {
    /// Top-level files are in the prompt, and each directory has an index.
    Indexed,
    /// There is no top-level index, and only the files below [`SYSTEM_DIR`] are in the prompt.
    System,
    /// Letta has no copy, so a file is stored as it is. Top-level files are in the prompt.
    Plain,
}

impl Layout {
    pub(super) fn of(index: &MemoryIndex) -> Self {
        match index.is_plain {
            true => Self::Plain,
            false if index.has_system_dir() => Self::System,
            false => Self::Indexed,
        }
    }
}

pub(super) fn refusal(message: impl Into<String>) -> Error {
    Error::new(ErrorKind::MemoryRefused, message)
}

/// Text without a byte-order mark, and with the line ends that memory files have.
pub(super) fn plain_text(text: &str) -> String {
    let lines = text.trim_start_matches('\u{feff}').split_inclusive('\n');
    // Text that was converted twice has more than one carriage return in a line end.
    let pieces = lines.flat_map(|line| match line.strip_suffix('\n') {
        Some(line) => [line.trim_end_matches('\r'), "\n"],
        None => [line, ""],
    });
    pieces.collect()
}

impl MemoryPath {
    pub(super) fn new(path: &str, layout: Layout) -> Result<Self> {
        // git reads `:*?[` in a path as a pattern, and Letta trims white space.
        let is_plain = |part: &str| {
            !part.is_empty()
                && part.trim() == part
                && !part.starts_with(['.', '~', '-'])
                && !part.contains(|c: char| c.is_control() || "\\:*?[]<>|\"".contains(c))
        };
        if path.len() <= 200
            && is_note_path(path)
            && (layout == Layout::Plain || path.split('/').all(is_plain))
        {
            return Ok(Self(path.to_owned(), layout));
        }
        let shown: String = path.chars().take(200).collect();
        Err(refusal(format!(
            "{shown:?} is not a memory path; use a relative one that ends in .md, such as \
             \"people.md\", with no `..` or dot-files"
        )))
    }

    pub(super) fn as_str(&self) -> &str {
        &self.0
    }

    /// Where the file at `path` is kept. A top-level one goes where it will be in the prompt.
    pub(super) fn locate(path: &str, index: &MemoryIndex) -> Result<Self> {
        let layout = Layout::of(index);
        let as_given = Self::new(path, layout)?;
        match layout == Layout::System && !path.contains('/') && !index.files.contains_key(path) {
            true => Self::new(&format!("{SYSTEM_DIR}{path}"), layout),
            false => Ok(as_given),
        }
    }

    /// The index that each directory above the file needs, outermost first.
    pub(super) fn indexes(&self) -> Vec<Self> {
        let indexes = indexes_above(&self.0).filter(|_| self.1 == Layout::Indexed);
        indexes.map(|index| Self(index, self.1)).collect()
    }

    /// `content` as it is stored: with the frontmatter that Letta demands of all files but an index.
    pub(super) fn complete(&self, content: &str) -> Result<String> {
        self.complete_within(content, MAX_FILE_CHARS)
    }

    pub(super) fn complete_within(&self, content: &str, limit: usize) -> Result<String> {
        let mut content = plain_text(content);
        let name = self.0.rsplit('/').next().unwrap_or_default();
        if self.1 == Layout::System || self.1 == Layout::Indexed && name != INDEX {
            content = frontmatter::complete(&content, name.trim_end_matches(".md"), self.1);
        }
        if dollars::escape(&content).encode_utf16().count() > limit {
            let message =
                format!("{} would be over {limit} characters; shorten or split it", self.0);
            return Err(refusal(message));
        }
        Ok(content)
    }
}

#[test]
fn a_file_that_is_read_and_written_again_stays_the_same() {
    let path = MemoryPath::new("tea.md", Layout::Indexed).unwrap();
    let stored = path.complete("Green.\r\r\nBlack.\r\nA\rB\r").unwrap();
    assert!(stored.ends_with("---\nGreen.\nBlack.\nA\rB\r"), "{stored:?}");
    assert_eq!(path.complete(&stored), Ok(stored));
}
