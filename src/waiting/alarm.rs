//! An index by time of the conversations that need a look.
//!
//! Its keys are folders of ever finer times, so finding what is due costs the same however much
//! waits for later.

use std::time::SystemTime;

use crate::{
    store::state::{
        keys::{ALARMS, Key},
        waiting::Bell,
    },
    types::{
        ids::definition_in,
        time::{from_micros, to_micros},
    },
};

/// The folder of the alarms that are due whatever any clock says.
const AT_ONCE: &str = "0/";

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Alarm {
    /// Who answers it: see [`Lanes`](super::lanes::Lanes).
    pub lane: String,
    /// The conversation's.
    pub path: String,
    /// In microseconds. Zero is at once.
    pub time: u64,
    /// Tells apart alarms that are otherwise the same.
    pub number: u64,
}

impl Alarm {
    pub(crate) fn of_inbox(path: &str, time: u64) -> Self {
        Self { lane: definition_in(path).to_owned(), path: path.to_owned(), time, number: 0 }
    }

    pub(crate) fn due(&self) -> SystemTime {
        from_micros(self.time)
    }

    pub(crate) fn key(&self) -> Key<Bell> {
        let (agent, conversation) = self.path.split_once('/').unwrap_or_default();
        let (lane, time, number) = (&self.lane, spell(self.time), self.number);
        ALARMS.at(&format!("{lane}/{time}_{number:x}_{conversation}_{agent}"))
    }

    pub(crate) fn read(key: &Key<Bell>) -> Option<Self> {
        let (lane, rest) = key.path().split_once('/')?;
        let [time, number, conversation, agent] = rest.splitn(4, '_').collect::<Vec<_>>()[..]
        else {
            return None;
        };
        Some(Self {
            lane: lane.to_owned(),
            path: format!("{agent}/{conversation}"),
            time: u64::from_str_radix(&time.replace('/', ""), 16).ok()?,
            number: u64::from_str_radix(number, 16).ok()?,
        })
    }

    /// What the keys of a lane's alarms before `time` sort before.
    pub(crate) fn bound(lane: &str, time: SystemTime) -> Key<Bell> {
        ALARMS.at(&format!("{lane}/{}", spell(to_micros(time))))
    }
}

/// The folders span about 200 days, 19 hours, 4 minutes and a second.
fn spell(micros: u64) -> String {
    if micros == 0 {
        return format!("{AT_ONCE}0");
    }
    let [hours, minutes, second] = [36, 28, 20].map(|shift| micros >> shift & 0xff);
    format!("{:05x}/{hours:02x}/{minutes:02x}/{second:02x}/{:05x}", micros >> 44, micros & 0xf_ffff)
}

#[test]
fn alarms_sort_by_time_and_are_read_back() {
    let now = to_micros(SystemTime::now());
    let alarms = [0, 1, now - 1, now, now + (1 << 28), now + (1 << 45), u64::MAX]
        .map(|time| Alarm { number: 7, ..Alarm::of_inbox("desk_0a1b/2c3d", time) });
    let keys = alarms.each_ref().map(Alarm::key);
    assert!(keys.is_sorted_by_key(|key| key.as_str().to_owned()));
    assert_eq!(keys.each_ref().map(|key| Alarm::read(key).unwrap()), alarms);
    let bound = Alarm::bound("desk", from_micros(now));
    assert_eq!(keys.iter().filter(|key| key.as_str() < bound.as_str()).count(), 3);
}
