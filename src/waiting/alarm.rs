//! An index by time of the conversations that need a look.
//!
//! Its keys are folders of ever finer times, so finding what is due costs the same however much
//! waits for later.

use std::time::SystemTime;

use crate::{
    store::state::{
        State,
        keys::{ALARMS, Key},
        waiting::AlarmRecord,
    },
    types::{
        error::Result,
        ids::definition_in,
        time::{from_micros, to_micros},
    },
};

/// The lane of what any runtime with the agent's definition can do: recovering turns that were cut
/// off, and following up parked calls. No definition's id has an underscore.
pub(crate) const AGENTS_LANE: &str = "open_agents";
/// The folder of the alarms that are due whatever any clock says.
const AT_ONCE: &str = "0/";
/// The name of an alarm for a conversation as a whole.
pub(crate) const WHOLE: &str = "0";

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Alarm {
    /// Who answers it: a definition's id, a [consumer's lane](super::outbox::lane) or [`AGENTS_LANE`].
    pub lane: String,
    /// The conversation's.
    pub path: String,
    /// In microseconds. Zero is at once.
    pub time: u64,
    /// What in the conversation it is for, or [`WHOLE`]. It has no underscore.
    pub name: String,
}

impl Alarm {
    pub(crate) fn of_inbox(path: &str, time: u64) -> Self {
        Self {
            lane: definition_in(path).to_owned(),
            path: path.to_owned(),
            time,
            name: WHOLE.into(),
        }
    }

    /// The alarm that a conversation has while it has journals that somebody is waiting for.
    pub(crate) fn of_journals(path: &str) -> Self {
        Self { lane: AGENTS_LANE.to_owned(), ..Self::of_inbox(path, 0) }
    }

    /// The path of its conversation's agent.
    pub(crate) fn agent(&self) -> &str {
        self.path.split('/').next().unwrap_or_default()
    }

    pub(crate) fn due(&self) -> SystemTime {
        from_micros(self.time)
    }

    pub(crate) fn key(&self) -> Key<AlarmRecord> {
        let (agent, conversation) = self.path.split_once('/').unwrap_or_default();
        let (lane, time, name) = (&self.lane, time_path(self.time), &self.name);
        ALARMS.at(&format!("{lane}/{time}_{name}_{conversation}_{agent}"))
    }

    pub(crate) fn read(key: &Key<AlarmRecord>) -> Option<Self> {
        let (lane, rest) = key.path().split_once('/')?;
        let [time, name, conversation, agent] = rest.splitn(4, '_').collect::<Vec<_>>()[..] else {
            return None;
        };
        Some(Self {
            lane: lane.to_owned(),
            path: format!("{agent}/{conversation}"),
            time: u64::from_str_radix(&time.replace('/', ""), 16).ok()?,
            name: name.to_owned(),
        })
    }

    /// A lane's alarms that are due whatever any clock says.
    pub(crate) async fn at_once_in(state: &State, lane: &str) -> Result<Vec<Self>> {
        let keys = state.list(&ALARMS.at(&format!("{lane}/{AT_ONCE}"))).await?;
        Ok(keys.iter().filter_map(Self::read).collect())
    }

    /// What the keys of a lane's alarms before `time` sort before.
    pub(crate) fn bound(lane: &str, time: SystemTime) -> Key<AlarmRecord> {
        ALARMS.at(&format!("{lane}/{}", time_path(to_micros(time))))
    }
}

/// The folders span about 200 days, 19 hours, 4 minutes and a second.
fn time_path(micros: u64) -> String {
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
        .map(|time| Alarm { name: "7a-0b".into(), ..Alarm::of_inbox("desk_0a1b/2c3d", time) });
    let keys = alarms.each_ref().map(Alarm::key);
    assert!(keys.is_sorted_by_key(|key| key.as_str().to_owned()));
    assert_eq!(keys.each_ref().map(|key| Alarm::read(key).unwrap()), alarms);
    let bound = Alarm::bound("desk", from_micros(now));
    assert_eq!(keys.iter().filter(|key| key.as_str() < bound.as_str()).count(), 3);
}
