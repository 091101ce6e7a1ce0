//! A runtime's segments and embeddings in memory, within one bound for all its tenants.

use std::{
    collections::{BTreeMap, HashSet, VecDeque},
    fmt,
    sync::{Arc, Mutex},
    time::Duration,
};

use tokio::{sync::Notify, time::Instant};

use super::{Embedder, Vector, Vectors, segment::Segment};
use crate::{
    store::{memory::Owner, state::State, transcript::TranscriptTurn},
    types::{error::Result, time::after},
    util::{sync::lock, threads::blocking},
};

pub(crate) const DEFAULT_MAX_BYTES: usize = 256 << 20;
/// What a key and its place in the map take.
const OVERHEAD: usize = 512;
const QUERY_LIMIT: Duration = Duration::from_secs(2);
/// How long queries go without an embedder that has failed.
const REST: Duration = Duration::from_secs(10);
/// No file has these names.
const TALK: &str = "";
const VECTORS: &str = "/";

pub(crate) struct Index {
    cache: Mutex<Cache>,
    max_bytes: usize,
    pub embedder: Option<Embedder>,
    rests_until: Mutex<Option<Instant>>,
    /// The owners that may have texts with no embedding, in order and as a set.
    wanted: Mutex<(VecDeque<Owner>, HashSet<Owner>)>,
    has_wanted: Notify,
}

#[derive(Default)]
struct Cache {
    /// By the owner's path, and a file's path or one of the names above.
    items: BTreeMap<(String, String), Item>,
    bytes: usize,
    clock: u64,
}

struct Item {
    value: Value,
    /// Changes whenever what the value was made from does, unless that only gains turns.
    stamp: String,
    bytes: usize,
    used: u64,
}

enum Value {
    Segment {
        segment: Arc<Segment>,
        /// The turns that have ended since it was made, and the id of the last turn of all.
        later: Vec<TranscriptTurn>,
        last_turn: Option<String>,
    },
    Vectors(Arc<Vectors>),
}

fn key(path: &str, name: &str) -> (String, String) {
    (path.to_owned(), name.to_owned())
}

impl Cache {
    fn get(&mut self, path: &str, name: &str, stamp: &str) -> Option<&mut Item> {
        self.clock += 1;
        let item = self.items.get_mut(&key(path, name)).filter(|item| item.stamp == stamp)?;
        item.used = self.clock;
        Some(item)
    }

    fn remove(&mut self, key: &(String, String)) -> Option<Item> {
        self.items.remove(key).inspect(|item| self.bytes -= item.bytes)
    }

    /// Drops an eighth more than it must, so that it seldom has to sort.
    fn shrink(&mut self, max_bytes: usize) {
        if self.bytes <= max_bytes {
            return;
        }
        let mut keys =
            Vec::from_iter(self.items.iter().map(|(key, item)| (item.used, key.clone())));
        keys.sort_unstable();
        for (_, key) in keys {
            if self.bytes > max_bytes / 8 * 7 {
                self.remove(&key);
            }
        }
    }
}

impl Index {
    pub(crate) fn new(max_bytes: usize, embedder: Option<Embedder>) -> Arc<Self> {
        let (cache, rests_until, wanted, has_wanted) = Default::default();
        Arc::new(Self { cache, max_bytes, embedder, rests_until, wanted, has_wanted })
    }

    fn put(&self, path: &str, name: &str, stamp: &str, value: Value) {
        let bytes = OVERHEAD
            + match &value {
                Value::Segment { segment, .. } => segment.bytes,
                Value::Vectors(vectors) => vectors.bytes,
            };
        let mut cache = lock(&self.cache);
        cache.remove(&key(path, name));
        if bytes <= self.max_bytes {
            let item = Item { value, stamp: stamp.to_owned(), bytes, used: cache.clock };
            cache.items.insert(key(path, name), item);
            cache.bytes += bytes;
            cache.shrink(self.max_bytes);
        }
    }

    pub(crate) fn file(&self, owner: &str, path: &str, stamp: &str) -> Option<Arc<Segment>> {
        match &lock(&self.cache).get(owner, path, stamp)?.value {
            Value::Segment { segment, .. } => Some(Arc::clone(segment)),
            Value::Vectors(_) => None,
        }
    }

    pub(crate) fn keep_file(&self, owner: &str, path: &str, stamp: &str, segment: Arc<Segment>) {
        self.put(
            owner,
            path,
            stamp,
            Value::Segment { segment, later: Vec::new(), last_turn: None },
        );
    }

    /// A conversation's segment, if it is known up to the turn `last`.
    pub(crate) async fn talk(
        &self,
        path: &str,
        stamp: &str,
        last: Option<&str>,
    ) -> Result<Option<Arc<Segment>>> {
        let behind = {
            let mut cache = lock(&self.cache);
            match cache.get(path, TALK, stamp).map(|item| &item.value) {
                Some(Value::Segment { segment, later, last_turn })
                    if last.is_none() || last == last_turn.as_deref() =>
                {
                    if later.is_empty() {
                        return Ok(Some(Arc::clone(segment)));
                    }
                }
                _ => return Ok(None),
            }
            cache.remove(&key(path, TALK))
        };
        let Some(Value::Segment { mut segment, later, last_turn }) = behind.map(|item| item.value)
        else {
            return Ok(None);
        };
        let segment = blocking(move || {
            later.iter().for_each(|turn| Arc::make_mut(&mut segment).add_turn(turn));
            Ok(segment)
        })
        .await?;
        self.keep_talk(path, stamp, last_turn, Arc::clone(&segment));
        Ok(Some(segment))
    }

    pub(crate) fn keep_talk(
        &self,
        path: &str,
        stamp: &str,
        last_turn: Option<String>,
        segment: Arc<Segment>,
    ) {
        self.put(path, TALK, stamp, Value::Segment { segment, later: Vec::new(), last_turn });
    }

    /// Notes the turn that has ended after the turn `previous`, which spares reading the transcript again.
    pub(crate) fn add_turn(&self, path: &str, previous: Option<&str>, turn: TranscriptTurn) {
        let cache = &mut *lock(&self.cache);
        if let Some(Item { value: Value::Segment { later, last_turn, .. }, bytes, .. }) =
            cache.items.get_mut(&key(path, TALK))
            && last_turn.as_deref() == previous
            && previous != Some(&turn.id)
        {
            let size = OVERHEAD + serde_json::to_vec(&turn).map_or(0, |json| json.len());
            (*last_turn, *bytes, cache.bytes) =
                (Some(turn.id.clone()), *bytes + size, cache.bytes + size);
            later.push(turn);
            cache.shrink(self.max_bytes);
        }
    }

    /// Drops all that it has of the owners whose paths begin like this.
    pub(crate) fn forget(&self, path: &str) {
        let mut cache = lock(&self.cache);
        let keys = cache.items.range(key(path, "")..).map(|(key, _)| key);
        for key in Vec::from_iter(keys.take_while(|(own, _)| own.starts_with(path)).cloned()) {
            cache.remove(&key);
        }
    }

    /// `None` if the host has given no embedder.
    pub(crate) async fn vectors(&self, state: &State, path: &str) -> Result<Option<Arc<Vectors>>> {
        let Some(embedder) = &self.embedder else { return Ok(None) };
        if let Some(Item { value: Value::Vectors(known), .. }) =
            lock(&self.cache).get(path, VECTORS, "")
        {
            return Ok(Some(Arc::clone(known)));
        }
        let vectors = Arc::new(Vectors::read(state, path, &embedder.model).await?);
        self.keep_vectors(path, Arc::clone(&vectors));
        Ok(Some(vectors))
    }

    pub(crate) fn drop_vectors(&self, path: &str) {
        lock(&self.cache).remove(&key(path, VECTORS));
    }

    pub(crate) fn keep_vectors(&self, path: &str, vectors: Arc<Vectors>) {
        self.put(path, VECTORS, "", Value::Vectors(vectors));
    }

    pub(crate) async fn embed_query(&self, text: &str) -> Option<Vector> {
        let is_resting = lock(&self.rests_until).is_some_and(|until| Instant::now() < until);
        match self.embedder.as_ref().filter(|_| !is_resting)?.embed_one(text, QUERY_LIMIT).await {
            Ok(vector) => Some(vector),
            Err(error) => {
                tracing::warn!(%error, "words alone rank a search");
                *lock(&self.rests_until) = error.is_retryable().then(|| after(REST));
                None
            }
        }
    }

    /// Has the background make the embeddings that the owner lacks.
    pub(crate) fn want_vectors(&self, owner: &Owner) {
        let (queue, known) = &mut *lock(&self.wanted);
        if self.embedder.is_some() && known.insert(owner.clone()) {
            queue.push_back(owner.clone());
            self.has_wanted.notify_one();
        }
    }

    pub(crate) async fn next_wanted(&self) -> Owner {
        loop {
            {
                let (queue, known) = &mut *lock(&self.wanted);
                if let Some(owner) = queue.pop_front() {
                    known.remove(&owner);
                    return owner;
                }
            }
            self.has_wanted.notified().await;
        }
    }
}

impl fmt::Debug for Index {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Index").field("bytes", &lock(&self.cache).bytes).finish_non_exhaustive()
    }
}

#[test]
fn all_owners_together_stay_within_the_bound_and_the_least_used_goes_first() {
    let segment = Arc::new(Segment::of_file("a.md", "Level two.", std::time::UNIX_EPOCH));
    let index = Index::new(10 * (segment.bytes + OVERHEAD), None);
    for tenant in 0..100 {
        index.keep_file(&tenant.to_string(), "a.md", "1", Arc::clone(&segment));
        assert!(
            index.file("0", "a.md", "1").is_some() && lock(&index.cache).bytes <= index.max_bytes
        );
    }
    assert!(index.file("1", "a.md", "1").is_none() && index.file("0", "a.md", "2").is_none());
    index.forget("");
    assert_eq!(lock(&index.cache).bytes, 0);
}
