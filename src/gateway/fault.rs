//! A failed request to a provider: what kind of failure it is, and how Letta is told of it.

use std::time::{Duration, SystemTime};

use reqwest::header::{HeaderMap, RETRY_AFTER};

use super::wording::{self, Blame, Meaning};
use crate::{
    letta::protocol::mark::{Compaction, Nature, Report},
    types::{
        event::Usage,
        failure::{ModelFailure, ModelFailureKind as Kind},
        ids::random_id,
        sanitize::sanitize,
        time::until,
    },
    util::secret::{Secret, redact_all},
};

/// Letta cuts an error's text at 4,000 characters, and the report takes two for each byte.
const MAX_MESSAGE_BYTES: usize = 1_000;

#[derive(Clone, Debug, PartialEq)]
pub(crate) struct Fault {
    pub failure: ModelFailure,
    pub nature: Nature,
    pub blame: Blame,
    pub next: Next,
    /// What the provider had billed by then.
    pub usage: Option<Box<Usage>>,
    // These go into the report.
    pub refused: Vec<String>,
    pub lost_unread: bool,
    pub compaction: Option<Compaction>,
}

/// What Letta is to do after a failure.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Next {
    Fail,
    TryAgain,
    Compact,
}

impl Fault {
    pub(super) fn new(kind: Kind, nature: Nature, message: impl Into<String>) -> Self {
        let is_filter = matches!(kind, Kind::Refusal | Kind::ContentFilter);
        Self {
            failure: ModelFailure::new(kind, message),
            nature,
            blame: if is_filter { Blame::Unknown } else { Blame::Nothing },
            next: Next::Fail,
            usage: None,
            refused: Vec::new(),
            lost_unread: false,
            compaction: None,
        }
    }

    pub(super) fn cancelled() -> Self {
        Self::lasting("the request was cancelled")
    }

    pub(super) fn lasting(message: impl Into<String>) -> Self {
        Self::new(Kind::Other, Nature::Lasting, message)
    }

    pub(super) fn passing(message: impl Into<String>) -> Self {
        Self::new(Kind::Other, Nature::Passing, message)
    }

    pub(super) fn too_large(what: &str, limit: usize) -> Self {
        Self::lasting(format!("{what} is over the gateway's limit of {} MiB", limit >> 20))
    }

    /// A stop reason that neither the gateway nor Letta has a meaning for.
    pub(super) fn unknown_stop(reason: &str) -> Self {
        let message = format!("the provider stopped the reply with the reason {reason:?}");
        match reason {
            "network_error" | "insufficient_system_resource" => Self::passing(message),
            _ if wording::is_overflow(reason) => {
                Self { blame: Blame::Size, ..Self::lasting(message) }
            }
            _ => Self { blame: Blame::Unknown, ..Self::lasting(message) },
        }
    }

    pub(super) fn of_transport(error: reqwest::Error, nature: Nature) -> Self {
        let cause = crate::letta::connection::root_cause(&error.without_url());
        Self::new(Kind::Other, nature, format!("Connection error: {cause}"))
    }

    /// A reply whose status is not a success.
    pub(super) fn of_status(status: u16, headers: &HeaderMap, body: &str) -> Self {
        let mut fault = match status {
            300..400 => Self::lasting(
                "the provider redirects to another origin, or too often; use its final URL",
            ),
            _ => Self::of_meaning(wording::read(Some(status), retry_after(headers), body)),
        };
        fault.failure.status = Some(status);
        fault
    }

    /// An error that a provider sent in the middle of a stream.
    pub(super) fn of_error(status: Option<u16>, body: &str) -> Self {
        Self::of_meaning(wording::read(status, None, body))
    }

    fn of_meaning(Meaning { message, kind, nature, blame, retry_after }: Meaning) -> Self {
        let mut fault = Self { blame, ..Self::new(kind, nature, message) };
        fault.failure.retry_after = retry_after;
        fault
    }

    /// The text of the error that Letta gets. Letta decides what to do by phrases in it, so the
    /// provider's own words are only in the report.
    pub(super) fn into_text(self, keys: &[Secret]) -> String {
        let Self { mut failure, nature, next, usage, refused, lost_unread, compaction, .. } = self;
        // No wait would make it fit the limit.
        if failure.kind == Kind::RateLimit && self.blame == Blame::Size {
            failure.kind = Kind::InputTooLong;
        }
        redact_all(keys, &mut failure.message);
        failure.message = sanitize(failure.message.trim());
        failure.message.truncate(floor_char_boundary(&failure.message, MAX_MESSAGE_BYTES));
        let (id, usage) = (random_id(), usage.map(|usage| *usage));
        let mark = Report { id, failure, nature, usage, refused, lost_unread, compaction }.mark();
        match next {
            Next::Fail => format!("{mark} invalid_request_error"),
            Next::TryAgain => format!("{mark} You can retry your request."),
            Next::Compact => format!("{mark} invalid_request_error request_too_large"),
        }
    }
}

/// The longest length of at most `limit` bytes at which `text` can be cut.
pub(super) fn floor_char_boundary(text: &str, limit: usize) -> usize {
    (0..=limit.min(text.len())).rfind(|&at| text.is_char_boundary(at)).unwrap_or(0)
}

fn retry_after(headers: &HeaderMap) -> Option<Duration> {
    let value = |name: &str| Some(headers.get(name)?.to_str().ok()?.trim());
    let span = |number: &str, per_second: f64| {
        Duration::try_from_secs_f64(number.parse::<f64>().ok()? / per_second).ok()
    };
    let date = |date| {
        let time = jiff::fmt::rfc2822::DateTimeParser::new().parse_timestamp(date).ok()?;
        SystemTime::try_from(time).ok().map(until)
    };
    let in_milliseconds = value("retry-after-ms").and_then(|told| span(told, 1000.0));
    in_milliseconds.or_else(|| {
        value(RETRY_AFTER.as_str()).and_then(|told| span(told, 1.0).or_else(|| date(told)))
    })
}
