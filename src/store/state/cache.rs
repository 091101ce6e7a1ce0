//! The file store's cache of records and listings. It is valid because no other process writes
//! those files.
//!
//! Every turn reads the same few records, and a hop to a file thread costs more than the read.

use std::{collections::HashMap, fmt};

/// The whole cache is cleared when it grows past this size.
const MAX_BYTES: usize = 512 << 10;
const MAX_VALUE_BYTES: usize = 8 << 10;
/// About what the map and the allocator add to an item.
const OVERHEAD: usize = 128;

/// Records by key, and listings by prefix. A missing record has no entries.
#[derive(Default)]
pub(super) struct Cache {
    records: HashMap<String, Slot>,
    listings: HashMap<String, Slot>,
    bytes: usize,
    last_read: u64,
}

enum Slot {
    /// A read is under way. A write removes this slot, so that the read can't cache an answer from
    /// before the write.
    Reading(ReadId),
    Known(Vec<String>),
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) struct ReadId(u64);

#[derive(Clone, Copy, Debug)]
pub(super) enum Query {
    Record,
    Listing,
}

impl Cache {
    fn slots(&mut self, query: Query) -> &mut HashMap<String, Slot> {
        match query {
            Query::Record => &mut self.records,
            Query::Listing => &mut self.listings,
        }
    }

    /// The cached answer, or else an id with which to [`fill`](Self::fill) it in after reading.
    pub(super) fn look_up(&mut self, query: Query, name: &str) -> Result<Vec<String>, ReadId> {
        if let Some(Slot::Known(known)) = self.slots(query).get(name) {
            return Ok(known.clone());
        }
        if self.bytes > MAX_BYTES {
            self.clear();
        }
        self.bytes += name.len() + OVERHEAD;
        self.last_read += 1;
        let read = ReadId(self.last_read);
        self.slots(query).insert(name.to_owned(), Slot::Reading(read));
        Err(read)
    }

    pub(super) fn fill(&mut self, query: Query, name: &str, read: ReadId, answer: &[String]) {
        if let Some(slot) = self.slots(query).get_mut(name)
            && matches!(slot, Slot::Reading(reading) if *reading == read)
            && size(answer) <= MAX_VALUE_BYTES
        {
            *slot = Slot::Known(answer.to_vec());
            self.bytes += size(answer);
        }
    }

    /// Updates the cache after a write. `exists` says whether the record exists now, or is `None`
    /// if that isn't certain.
    pub(super) fn note_write(&mut self, key: &str, exists: Option<bool>) {
        self.records.remove(key);
        let prefixes = key.split_inclusive('/').scan(0, |end, segment| {
            let prefix = key.get(..*end);
            *end += segment.len();
            prefix
        });
        for prefix in prefixes {
            match (self.listings.get_mut(prefix), exists) {
                (Some(Slot::Known(keys)), Some(exists)) if size(keys) <= MAX_VALUE_BYTES => {
                    match (keys.binary_search_by(|known| known.as_str().cmp(key)), exists) {
                        (Ok(at), false) => {
                            keys.remove(at);
                            self.bytes = self.bytes.saturating_sub(key.len() + OVERHEAD);
                        }
                        (Err(at), true) => {
                            keys.insert(at, key.to_owned());
                            self.bytes += key.len() + OVERHEAD;
                        }
                        _ => {}
                    }
                }
                _ => drop(self.listings.remove(prefix)),
            }
        }
    }

    pub(super) fn clear(&mut self) {
        *self = Self { last_read: self.last_read, ..Self::default() };
    }
}

// Records hold what users said, which has no place in a log.
impl fmt::Debug for Cache {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Cache").field("bytes", &self.bytes).finish_non_exhaustive()
    }
}

fn size(texts: &[String]) -> usize {
    texts.iter().map(|text| text.len() + OVERHEAD).sum()
}

#[cfg(test)]
mod tests {
    use super::*;

    fn know(cache: &mut Cache, query: Query, name: &str, answer: &[&str]) {
        let read = cache.look_up(query, name).unwrap_err();
        let answer: Vec<_> = answer.iter().map(|text| text.to_string()).collect();
        cache.fill(query, name, read, &answer);
    }

    #[test]
    fn a_read_that_a_write_overtook_is_not_remembered() {
        for (query, name) in [(Query::Record, "a/b"), (Query::Listing, "a/"), (Query::Listing, "")]
        {
            let mut cache = Cache::default();
            let stale = cache.look_up(query, name).unwrap_err();
            cache.note_write("a/b", Some(true));
            let _fresh = cache.look_up(query, name).unwrap_err();
            cache.fill(query, name, stale, &[]);
            assert!(cache.look_up(query, name).is_err());
        }
    }

    #[test]
    fn a_listing_follows_the_writes_whose_result_is_certain() {
        let mut cache = Cache::default();
        know(&mut cache, Query::Listing, "a/", &["a/m"]);
        for (key, exists) in [("a/z", true), ("a/b/c", true), ("a/m", false), ("ab/c", true)] {
            cache.note_write(key, Some(exists));
        }
        assert_eq!(cache.look_up(Query::Listing, "a/").unwrap(), ["a/b/c", "a/z"]);
        cache.note_write("a/z", None);
        assert!(cache.look_up(Query::Listing, "a/").is_err());
    }

    #[test]
    fn its_size_is_bounded() {
        let mut cache = Cache::default();
        know(&mut cache, Query::Record, "large", &[&"x".repeat(MAX_VALUE_BYTES)]);
        assert!(cache.look_up(Query::Record, "large").is_err());
        (0..100_000).for_each(|key| know(&mut cache, Query::Record, &key.to_string(), &[]));
        assert!(cache.records.len() <= MAX_BYTES / OVERHEAD);
    }
}
