//! The names of an inbox's records. They sort by due time, so the next is found from a listing alone.

use std::{fmt, time::SystemTime};

use crate::types::{
    ids::short_hash,
    time::{from_micros, to_micros},
};

/// The time of a long call with no deadline.
pub(crate) const NEVER: u64 = u64::MAX;

#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct Slot {
    /// In microseconds. It is zero for a schedule or reminder, whose next time is in its record.
    pub time: u64,
    pub kind: SlotKind,
    /// Whether it cancels the turn that is running when it comes due.
    pub replaces: bool,
    /// The hash of its turn's key, or of its schedule's name.
    pub hash: String,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum SlotKind {
    /// Due at once, even if this machine's clock is behind its time, which only orders it.
    Now,
    Timed,
    /// The follow-up of a long call with no result yet. It is due at the deadline, and says so.
    Awaited,
    /// The follow-up of a long call that has its result. It is due like [`Now`](Self::Now).
    Completed,
    Schedule,
    Reminder,
}

impl SlotKind {
    pub(crate) fn is_at_once(self) -> bool {
        matches!(self, Self::Now | Self::Completed)
    }
}

const KINDS: [(SlotKind, &str); 6] = [
    (SlotKind::Now, "now"),
    (SlotKind::Timed, "timed"),
    (SlotKind::Awaited, "awaited"),
    (SlotKind::Completed, "completed"),
    (SlotKind::Schedule, "schedule"),
    (SlotKind::Reminder, "reminder"),
];
const REPLACES: &str = "_replaces";

impl Slot {
    pub(crate) fn new(kind: SlotKind, key: &str, time: u64) -> Self {
        Self { time, kind, replaces: false, hash: short_hash(key) }
    }

    pub(crate) fn read(name: &str) -> Option<Self> {
        let [time, kind, hash] = name.splitn(3, '-').collect::<Vec<_>>()[..] else { return None };
        let (kind, replaces) =
            kind.strip_suffix(REPLACES).map_or((kind, false), |kind| (kind, true));
        let (kind, _) = KINDS.into_iter().find(|(_, word)| *word == kind)?;
        Some(Self {
            time: u64::from_str_radix(time, 16).ok()?,
            kind,
            replaces,
            hash: hash.to_owned(),
        })
    }

    pub(crate) fn recurs(&self) -> bool {
        matches!(self.kind, SlotKind::Schedule | SlotKind::Reminder)
    }

    /// Always `false` for a schedule or reminder.
    pub(crate) fn is_due(&self, now: SystemTime) -> bool {
        self.kind.is_at_once() || !self.recurs() && self.time <= to_micros(now)
    }

    pub(crate) fn due(&self) -> Option<SystemTime> {
        (!self.recurs() && self.time != NEVER).then(|| from_micros(self.time))
    }
}

impl fmt::Display for Slot {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let kind = KINDS.iter().find(|(kind, _)| *kind == self.kind).map_or("", |(_, word)| word);
        let replaces = if self.replaces { REPLACES } else { "" };
        write!(f, "{:016x}-{kind}{replaces}-{}", self.time, self.hash)
    }
}
