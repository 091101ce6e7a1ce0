//! Letta's rules for memory files.

use std::path::Path;

use super::frontmatter;
use crate::{
    letta::protocol::dollars,
    types::error::{Error, ErrorKind, Result},
};

pub(super) const INDEX: &str = "MEMORY.md";
pub(super) const SYSTEM_DIR: &str = "system/";
const MAX_FILE_CHARS: usize = 20_000;

/// A relative path to a Markdown file inside the memory.
#[derive(Clone, Debug, PartialEq)]
pub(super) struct MemoryPath(String, Layout);

/// How a memory repository is laid out, which depends on the Letta that created it.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Layout {
    /// Top-level files are in the prompt, and each directory has an index.
    Indexed,
    /// There is no top-level index, and only the files below [`SYSTEM_DIR`] are in the prompt.
    System,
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
        if path.len() <= 200 && path.ends_with(".md") && path.split('/').all(is_plain) {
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

    /// Whether the commit hook of Letta 0.34.12 splits it, as it does at a space in the older layout.
    pub(super) fn is_split_by_hook(&self) -> bool {
        self.1 == Layout::System && self.0.contains(' ')
    }

    /// The index that each directory above the file needs, outermost first.
    pub(super) fn indexes(&self) -> Vec<Self> {
        let directories = self.0.match_indices('/').filter_map(|(end, _)| self.0.get(..end));
        directories
            .map(|dir| Self(format!("{dir}/{INDEX}"), self.1))
            .filter(|index| index != self && self.1 == Layout::Indexed)
            .collect()
    }

    /// `content` as it is stored: with the frontmatter that Letta demands of all files but an index,
    /// and with dollar signs that survive the way into the prompt.
    pub(super) fn complete(&self, content: &str) -> Result<String> {
        let mut content = plain_text(content);
        let name = self.0.rsplit('/').next().unwrap_or_default();
        if name != INDEX || self.1 != Layout::Indexed {
            content = frontmatter::complete(&content, name.trim_end_matches(".md"), self.1);
        }
        let content = dollars::escape(&content);
        if content.encode_utf16().count() > MAX_FILE_CHARS {
            let message = format!(
                "{} would be over {MAX_FILE_CHARS} characters; shorten or split it",
                self.0
            );
            return Err(refusal(message));
        }
        Ok(content)
    }

    /// Letta follows links, so one could lead it out of the memory. This blocks.
    pub(super) fn refuse_links(&self, memory_dir: &Path) -> Result<()> {
        let mut path = memory_dir.to_owned();
        for part in self.0.split('/') {
            path.push(part);
            let Ok(metadata) = path.symlink_metadata() else { break };
            #[cfg(unix)]
            let is_hard_link =
                metadata.is_file() && std::os::unix::fs::MetadataExt::nlink(&metadata) > 1;
            #[cfg(not(unix))]
            let is_hard_link = false;
            if metadata.is_symlink() || is_hard_link {
                return Err(refusal(format!(
                    "{} is or lies behind a link; use another path",
                    self.0
                )));
            }
        }
        Ok(())
    }
}

#[test]
fn a_file_that_is_read_and_written_again_stays_the_same() {
    let path = MemoryPath::new("tea.md", Layout::Indexed).unwrap();
    let stored = path.complete("Green.\r\r\nBlack.\r\nA\rB\r").unwrap();
    assert!(stored.ends_with("---\nGreen.\nBlack.\nA\rB\r"), "{stored:?}");
    assert_eq!(path.complete(&stored), Ok(stored));
}
