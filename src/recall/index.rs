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
    max_bytes: usize,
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
    /// Stands in for a conversation's segment while that is made, with the number of its [`Reading`].
    Unread(u64),
}

/// What the index has of a conversation.
pub(crate) enum Talk {
    Known(Arc<Segment>),
    ToRead(Reading),
}

/// The right to keep a conversation's segment. It lapses when the conversation gains a turn or is
/// forgotten, since what was read may then be out of date.
pub(crate) struct Reading {
    path: String,
    stamp: String,
    number: u64,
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

    fn put(&mut self, path: &str, name: &str, stamp: &str, value: Value) {
        let bytes = OVERHEAD
            + match &value {
                Value::Segment { segment, .. } => segment.bytes,
                Value::Vectors(vectors) => vectors.bytes,
                Value::Unread(_) => 0,
            };
        self.remove(&key(path, name));
        if bytes <= self.max_bytes {
            let item = Item { value, stamp: stamp.to_owned(), bytes, used: self.clock };
            self.items.insert(key(path, name), item);
            self.bytes += bytes;
            self.shrink();
        }
    }

    /// Drops an eighth more than it must, so that it seldom has to sort.
    fn shrink(&mut self) {
        if self.bytes <= self.max_bytes {
            return;
        }
        let mut keys =
            Vec::from_iter(self.items.iter().map(|(key, item)| (item.used, key.clone())));
        keys.sort_unstable();
        for (_, key) in keys {
            if self.bytes > self.max_bytes / 8 * 7 {
                self.remove(&key);
            }
        }
    }
}

impl Index {
    pub(crate) fn new(max_bytes: usize, embedder: Option<Embedder>) -> Arc<Self> {
        let cache = Mutex::new(Cache { max_bytes, ..Cache::default() });
        let (rests_until, wanted, has_wanted) = Default::default();
        Arc::new(Self { cache, embedder, rests_until, wanted, has_wanted })
    }

    pub(crate) fn file(&self, owner: &str, path: &str, stamp: &str) -> Option<Arc<Segment>> {
        match &lock(&self.cache).get(owner, path, stamp)?.value {
            Value::Segment { segment, .. } => Some(Arc::clone(segment)),
            Value::Vectors(_) | Value::Unread(_) => None,
        }
    }

    pub(crate) fn keep_file(&self, owner: &str, path: &str, stamp: &str, segment: Arc<Segment>) {
        let value = Value::Segment { segment, later: Vec::new(), last_turn: None };
        lock(&self.cache).put(owner, path, stamp, value);
    }

    /// A conversation's segment. `last` is its last turn, if that may have run in another runtime.
    pub(crate) async fn talk(&self, path: &str, stamp: &str, last: Option<&str>) -> Result<Talk> {
        let reading = |number| Reading { path: path.to_owned(), stamp: stamp.to_owned(), number };
        let (behind, reading) = {
            let mut cache = lock(&self.cache);
            let is_behind = match cache.get(path, TALK, stamp).map(|item| &item.value) {
                Some(Value::Unread(number)) => return Ok(Talk::ToRead(reading(*number))),
                Some(Value::Segment { segment, later, last_turn })
                    if last.is_none() || last == last_turn.as_deref() =>
                {
                    if later.is_empty() {
                        return Ok(Talk::Known(Arc::clone(segment)));
                    }
                    true
                }
                _ => false,
            };
            let (old, number) = (cache.remove(&key(path, TALK)), cache.clock);
            cache.put(path, TALK, stamp, Value::Unread(number));
            (old.filter(|_| is_behind), reading(number))
        };
        let Some(Value::Segment { mut segment, later, last_turn }) = behind.map(|item| item.value)
        else {
            return Ok(Talk::ToRead(reading));
        };
        let segment = blocking(move || {
            later.iter().for_each(|turn| Arc::make_mut(&mut segment).add_turn(turn));
            Ok(segment)
        })
        .await?;
        self.keep_talk(reading, last_turn, Arc::clone(&segment));
        Ok(Talk::Known(segment))
    }

    pub(crate) fn keep_talk(
        &self,
        Reading { path, stamp, number }: Reading,
        last_turn: Option<String>,
        segment: Arc<Segment>,
    ) {
        let mut cache = lock(&self.cache);
        let item = cache.get(&path, TALK, &stamp);
        if item.is_some_and(|item| matches!(item.value, Value::Unread(own) if own == number)) {
            cache.put(
                &path,
                TALK,
                &stamp,
                Value::Segment { segment, later: Vec::new(), last_turn },
            );
        }
    }

    /// The turn with which a conversation's segment ends.
    pub(crate) fn last_turn(&self, path: &str) -> Option<String> {
        match &lock(&self.cache).items.get(&key(path, TALK))?.value {
            Value::Segment { last_turn, .. } => last_turn.clone(),
            Value::Vectors(_) | Value::Unread(_) => None,
        }
    }

    /// Notes a turn that has ended. A segment that ends with the turn `previous` gains it, which
    /// spares reading the transcript again. Any other is dropped.
    pub(crate) fn add_turn(&self, path: &str, previous: Option<&str>, turn: TranscriptTurn) {
        let cache = &mut *lock(&self.cache);
        match cache.items.get_mut(&key(path, TALK)) {
            Some(Item { value: Value::Segment { later, last_turn, .. }, bytes, .. })
                if previous.is_some_and(|id| id != turn.id) && previous == last_turn.as_deref() =>
            {
                let size = OVERHEAD + serde_json::to_vec(&turn).map_or(0, |json| json.len());
                (*last_turn, *bytes, cache.bytes) =
                    (Some(turn.id.clone()), *bytes + size, cache.bytes + size);
                later.push(turn);
                cache.shrink();
            }
            _ => drop(cache.remove(&key(path, TALK))),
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
        lock(&self.cache).put(path, VECTORS, "", Value::Vectors(vectors));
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
    let max_bytes = 10 * (segment.bytes + OVERHEAD);
    let index = Index::new(max_bytes, None);
    for tenant in 0..100 {
        index.keep_file(&tenant.to_string(), "a.md", "1", Arc::clone(&segment));
        assert!(index.file("0", "a.md", "1").is_some() && lock(&index.cache).bytes <= max_bytes);
    }
    assert!(index.file("1", "a.md", "1").is_none() && index.file("0", "a.md", "2").is_none());
    index.forget("");
    assert_eq!(lock(&index.cache).bytes, 0);
}

#[cfg(test)]
#[tokio::test]
async fn a_reading_that_a_turn_or_an_erasure_overtook_is_not_kept() {
    type Overtake = fn(&Index);
    let overtakers: [(Overtake, bool); 3] = [
        (|_| {}, true),
        (|it| it.add_turn("a/b", None, TranscriptTurn::imported("t".into(), Vec::new())), false),
        (|it| it.forget("a"), false),
    ];
    for (overtake, is_kept) in overtakers {
        let index = Index::new(DEFAULT_MAX_BYTES, None);
        let look = async || index.talk("a/b", "1", None).await.unwrap();
        let Talk::ToRead(reading) = look().await else { panic!("it is known already") };
        overtake(&index);
        assert!(matches!(look().await, Talk::ToRead(_)));
        index.keep_talk(reading, None, Arc::default());
        assert_eq!(matches!(look().await, Talk::Known(_)), is_kept);
    }
}

#[cfg(test)]
#[tokio::test]
async fn a_segment_gains_a_turn_only_if_it_ends_with_the_one_before() {
    for (last, previous, is_kept) in [
        (Some("t1"), Some("t1"), true),
        (Some("t1"), Some("t0"), false),
        (Some("t1"), None, false),
        (Some("t2"), Some("t2"), false),
        (None, None, false),
    ] {
        let index = Index::new(DEFAULT_MAX_BYTES, None);
        let look = async || index.talk("a/b", "1", None).await.unwrap();
        let Talk::ToRead(reading) = look().await else { panic!("it is known already") };
        index.keep_talk(reading, last.map(str::to_owned), Arc::default());
        index.add_turn("a/b", previous, TranscriptTurn::imported("t2".into(), Vec::new()));
        assert_eq!(matches!(look().await, Talk::Known(_)), is_kept, "{last:?} {previous:?}");
        assert_eq!(index.last_turn("a/b").as_deref(), is_kept.then_some("t2"));
    }
}
