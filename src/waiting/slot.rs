//! The names of an inbox's records. They give its order, so that finding the next reads no others.

use std::{fmt, time::SystemTime};

use crate::types::{
    ids::short_hash,
    time::{from_micros, to_micros},
};

/// The time of a long call with no deadline.
pub(crate) const NEVER: u64 = u64::MAX;

#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct Slot {
    /// In microseconds. It is zero for one that recurs, whose record has the time.
    pub time: u64,
    pub sort: Sort,
    /// Whether it cancels the turn that is running when it comes due.
    pub replaces: bool,
    /// Of its key or name.
    pub hash: String,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Sort {
    /// Due whatever any clock says. Its time only gives its place.
    Now,
    Timed,
    /// The follow-up of a long call, as it would be at the deadline.
    Awaited,
    /// The follow-up of a long call that has its result. It is due like [`Now`](Self::Now).
    Completed,
    Schedule,
    Reminder,
}

impl Sort {
    pub(crate) fn is_at_once(self) -> bool {
        matches!(self, Self::Now | Self::Completed)
    }
}

const SORTS: [(Sort, &str); 6] = [
    (Sort::Now, "now"),
    (Sort::Timed, "timed"),
    (Sort::Awaited, "awaited"),
    (Sort::Completed, "completed"),
    (Sort::Schedule, "schedule"),
    (Sort::Reminder, "reminder"),
];
const REPLACES: &str = "_replaces";

impl Slot {
    pub(crate) fn new(sort: Sort, key: &str, time: u64) -> Self {
        Self { time, sort, replaces: false, hash: short_hash(key) }
    }

    pub(crate) fn read(name: &str) -> Option<Self> {
        let [time, sort, hash] = name.splitn(3, '-').collect::<Vec<_>>()[..] else { return None };
        let (sort, replaces) =
            sort.strip_suffix(REPLACES).map_or((sort, false), |sort| (sort, true));
        let (sort, _) = SORTS.into_iter().find(|(_, word)| *word == sort)?;
        Some(Self {
            time: u64::from_str_radix(time, 16).ok()?,
            sort,
            replaces,
            hash: hash.to_owned(),
        })
    }

    pub(crate) fn recurs(&self) -> bool {
        matches!(self.sort, Sort::Schedule | Sort::Reminder)
    }

    /// For one that doesn't recur.
    pub(crate) fn is_due(&self, now: SystemTime) -> bool {
        self.sort.is_at_once() || !self.recurs() && self.time <= to_micros(now)
    }

    pub(crate) fn due(&self) -> Option<SystemTime> {
        (!self.recurs() && self.time != NEVER).then(|| from_micros(self.time))
    }
}

impl fmt::Display for Slot {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let sort = SORTS.iter().find(|(sort, _)| *sort == self.sort).map_or("", |(_, word)| word);
        let replaces = if self.replaces { REPLACES } else { "" };
        write!(f, "{:016x}-{sort}{replaces}-{}", self.time, self.hash)
    }
}
