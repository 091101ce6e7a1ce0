//! The newest items of a conversation's feed.

use std::{
    collections::{HashSet, VecDeque},
    io,
};

use crate::types::feed::{FeedItem, Update};

const MAX_ITEMS: usize = 4096;
const MAX_BYTES: usize = 4 * 1024 * 1024;

#[derive(Debug)]
pub(super) struct Log {
    items: VecDeque<(Update, usize)>,
    bytes: usize,
    newest: u64,
    /// The record's count of rewinds, as the watchers last heard it.
    pub rewinds: Option<u64>,
    /// With a shared store, the keys of this replica's turns that have ended since the last look.
    pub ended_here: Option<HashSet<String>>,
}

impl Log {
    pub(super) fn new(is_shared: bool) -> Self {
        // A random start, so that a number from another replica or an earlier run fits no item.
        let newest = uuid::Uuid::new_v4().as_u64_pair().1 & ((1 << 52) - 1);
        let ended_here = is_shared.then(HashSet::new);
        Self { items: VecDeque::new(), bytes: 0, newest, rewinds: Some(0), ended_here }
    }

    pub(super) fn newest(&self) -> u64 {
        self.newest
    }

    pub(super) fn push(&mut self, update: Update) {
        let mut size = Size(0);
        let _ = serde_json::to_writer(&mut size, &update);
        self.items.push_back((update, size.0));
        self.bytes += size.0;
        self.newest += 1;
        while self.items.len() > MAX_ITEMS || self.bytes > MAX_BYTES && self.items.len() > 1 {
            self.bytes -= self.items.pop_front().map_or(0, |(_, size)| size);
        }
    }

    /// `None` if that item isn't kept.
    pub(super) fn following(&self, after: u64) -> Option<FeedItem> {
        let behind = usize::try_from(self.newest.checked_sub(after)?).ok()?;
        let (update, _) = self.items.get(self.items.len().checked_sub(behind)?)?;
        Some(FeedItem { number: after + 1, update: update.clone() })
    }

    /// Leaves a gap, at which every watcher is told to reload.
    pub(super) fn cut(&mut self) {
        self.items.clear();
        self.bytes = 0;
        self.newest += 1;
    }

    pub(super) fn note_rewinds(&mut self, rewinds: Option<u64>) {
        self.rewinds = rewinds;
        self.cut();
    }

    pub(super) fn note_end(&mut self, key: &str) {
        self.ended_here.iter_mut().for_each(|ended| _ = ended.insert(key.to_owned()));
    }
}

/// Counts what is written to it.
struct Size(usize);

impl io::Write for Size {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.0 += bytes.len();
        Ok(bytes.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

#[test]
fn a_log_keeps_its_newest_items_within_both_bounds() {
    use crate::types::event::Event;
    let text = |text: String| Update::Event { turn: "k".into(), event: Event::Text { text } };
    let mut log = Log::new(false);
    let start = log.newest();
    (0..=MAX_ITEMS).for_each(|n| log.push(text(n.to_string())));
    assert_eq!(log.following(start), None);
    let oldest = FeedItem { number: start + 2, update: text("1".into()) };
    assert_eq!(log.following(start + 1), Some(oldest));
    for foreign in [0, log.newest(), log.newest() + 1, u64::MAX] {
        assert_eq!(log.following(foreign), None);
    }

    (0..3).for_each(|_| log.push(text("x".repeat(MAX_BYTES / 2))));
    assert!(log.items.len() == 1 && log.bytes <= MAX_BYTES);
    let before = log.newest();
    log.cut();
    log.push(text("after".into()));
    assert!(log.following(before).is_none() && log.following(before + 1).is_some());
}
