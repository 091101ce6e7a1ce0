//! The file store's part in fuzzing journals.

#![allow(clippy::unwrap_used)]

use super::{Arc, Books, FileStateStore, Mutex, PrivateDir, Threads, entries};

/// A record's lines, which a torn append never changes.
pub(crate) fn lines(bytes: &[u8]) -> Option<Vec<String>> {
    let lines = entries(bytes);
    assert_eq!(entries(&[bytes, b"{\"v\":\"\xc3"].concat()), lines);
    lines.ok()
}

/// A store that only names records in errors, and so needs no lock and leaves no files.
pub(crate) fn closed_store() -> FileStateStore {
    let (held, writes, cache) = Default::default();
    let books = Books { os_lock: None, last_fence: 0, held, writes, cache };
    let records = PrivateDir::open(&std::env::temp_dir()).unwrap();
    FileStateStore {
        records,
        books: Arc::new(Mutex::new(books)),
        layout: Arc::default(),
        threads: Threads::default(),
    }
}
