//! Fuzzes memory paths and what is stored under them.

use std::path::{Component, Path};

use super::path::{Layout, MemoryPath, plain_text};
use crate::letta::protocol::dollars;

/// Takes a line with a path, and then the file's content.
pub fn memory(data: &[u8]) {
    let text = String::from_utf8_lossy(data);
    let (path, content) = text.split_once('\n').unwrap_or((&text, ""));
    for layout in [Layout::Indexed, Layout::System] {
        let Ok(path) = MemoryPath::new(path, layout) else { return };
        path.indexes().iter().chain([&path]).for_each(check_stays_inside);

        let Ok(stored) = path.complete(content) else { continue };
        let in_letta = dollars::escape(&stored);
        assert!(["$$", "$&", "$`", "$'"].iter().all(|pattern| !in_letta.contains(pattern)));
        let read = dollars::unescape(&in_letta);
        assert_eq!(path.complete(&read), Ok(stored));
        for line in plain_text(content).lines() {
            assert!(read.contains(line.trim()), "{line:?} is lost");
        }
    }
}

fn check_stays_inside(path: &MemoryPath) {
    let is_plain = |part| matches!(part, Component::Normal(name) if name != ".git");
    assert!(Path::new(path.as_str()).components().all(is_plain), "{path:?}");
    // These would lead out of the memory on Windows, or cut the path short.
    assert!(!path.as_str().contains(['\\', ':', '\0']), "{path:?}");
}
