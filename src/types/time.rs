//! Times are `SystemTime` in signatures and RFC 3339 text when serialised.

use std::time::{Duration, SystemTime};

use serde::{Deserialize, Deserializer, Serializer, de, ser};

/// Far enough away to mean "never", and near enough not to overflow a clock.
pub(crate) const FOREVER: Duration = Duration::from_secs(100 * 365 * 24 * 60 * 60);

/// The time of day. Read it only here, so that a simulation can move it.
pub(crate) fn now() -> SystemTime {
    #[cfg(feature = "testing")]
    if let Some(simulator) = super::simulator::current() {
        return simulator.now();
    }
    SystemTime::now()
}

/// How long ago `time` was; zero if it is still to come.
pub(crate) fn since(time: SystemTime) -> Duration {
    now().duration_since(time).unwrap_or_default()
}

pub(crate) fn parse(text: &str) -> Option<SystemTime> {
    text.parse::<jiff::Timestamp>().ok()?.try_into().ok()
}

/// RFC 3339, in UTC.
pub(crate) fn format(time: SystemTime) -> String {
    jiff::Timestamp::try_from(time).unwrap_or_default().to_string()
}

/// Microseconds since 1970, which sort in store keys.
pub(crate) fn to_micros(time: SystemTime) -> u64 {
    let since = time.duration_since(SystemTime::UNIX_EPOCH).unwrap_or_default();
    since.as_nanos().div_ceil(1_000).try_into().unwrap_or(u64::MAX)
}

pub(crate) fn from_micros(micros: u64) -> SystemTime {
    SystemTime::UNIX_EPOCH + Duration::from_micros(micros).min(FOREVER * 10)
}

/// The moment `span` from now, for a span that the host chose.
pub(crate) fn after(span: Duration) -> tokio::time::Instant {
    tokio::time::Instant::now() + span.min(FOREVER)
}

/// How long until `time`; zero if it has passed.
pub(crate) fn until(time: SystemTime) -> Duration {
    time.duration_since(now()).unwrap_or_default()
}

pub(crate) fn serialize<S: Serializer>(time: &SystemTime, to: S) -> Result<S::Ok, S::Error> {
    to.collect_str(&jiff::Timestamp::try_from(*time).map_err(ser::Error::custom)?)
}

pub(crate) fn deserialize<'de, D: Deserializer<'de>>(from: D) -> Result<SystemTime, D::Error> {
    parse(&String::deserialize(from)?).ok_or_else(|| de::Error::custom("not an RFC 3339 time"))
}

/// The same for an optional time.
pub(crate) mod option {
    use super::{Deserialize, Deserializer, Serializer, SystemTime};

    pub(crate) fn serialize<S: Serializer>(
        time: &Option<SystemTime>,
        to: S,
    ) -> Result<S::Ok, S::Error> {
        match time {
            Some(time) => super::serialize(time, to),
            None => to.serialize_none(),
        }
    }

    pub(crate) fn deserialize<'de, D: Deserializer<'de>>(
        from: D,
    ) -> Result<Option<SystemTime>, D::Error> {
        #[derive(Deserialize)]
        struct Time(#[serde(with = "super")] SystemTime);
        Ok(Option::<Time>::deserialize(from)?.map(|time| time.0))
    }
}
