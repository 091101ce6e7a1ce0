//! Walks back through history in pages that fit what it finds.
//!
//! Each request costs Letta time in proportion to the whole conversation, so few large pages are
//! far faster than many small ones. But pages carry images, and too large a frame closes the link.

use std::collections::HashSet;

use super::{Cursor, History, MAX_PAGE, Record, page::check_new};
use crate::types::error::{ErrorKind, Result};

const FIRST_PAGE: usize = 100;
const TARGET_PAGE_BYTES: usize = 16 * 1024 * 1024;
const GROWTH_AMONG_IMAGES: usize = 2;
const SHRINK_AFTER_FAILURE: usize = 10;

/// How many times larger each light page is than the last.
#[derive(Clone, Copy)]
pub(super) enum Growth {
    /// The caller may stop at any record.
    Steady = 10,
    /// The caller wants everything up to its bound.
    Fastest = 100,
}

pub(super) struct Reader {
    history: History,
    cursor: Option<Cursor>,
    seen: HashSet<String>,
    size: usize,
    growth: usize,
    at_start: bool,
}

impl Reader {
    pub(super) fn new(history: History, growth: Growth) -> Self {
        let growth = growth as usize;
        Self {
            history,
            cursor: None,
            seen: HashSet::new(),
            size: FIRST_PAGE,
            growth,
            at_start: false,
        }
    }

    /// Whether the oldest record has been read.
    pub(super) fn at_start(&self) -> bool {
        self.at_start
    }

    /// The next older records, newest first: at least one unless at the start, and up to `wanted`.
    pub(super) async fn next(&mut self, wanted: usize) -> Result<Vec<Record>> {
        let mut limit = self.size.min(wanted);
        let (page, bytes) = loop {
            match self.history.fetch(self.cursor.clone(), limit).await {
                // The page's own size may be what closed the link.
                Err(error) if error.kind() == ErrorKind::Disconnected && limit > 1 => {
                    limit = limit.div_ceil(SHRINK_AFTER_FAILURE);
                    self.growth = GROWTH_AMONG_IMAGES;
                }
                result => break result?,
            }
        };
        let mut records = page.records;
        records.reverse();
        records.iter().try_for_each(|record| check_new(&mut self.seen, record))?;
        if records.iter().any(Record::has_image) {
            self.growth = GROWTH_AMONG_IMAGES;
        }
        let fitting = TARGET_PAGE_BYTES / (bytes / records.len().max(1)).max(1);
        self.size = fitting.min(limit * self.growth).clamp(1, MAX_PAGE);
        self.at_start = page.older.is_none();
        self.cursor = page.older;
        Ok(records)
    }
}
