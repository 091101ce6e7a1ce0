//! A failed request to a provider: what kind of failure it is, and how Letta is told of it.

use std::time::{Duration, SystemTime};

use reqwest::header::{HeaderMap, RETRY_AFTER};
use serde_json::Value;

use super::request::Pictures;
use crate::{
    letta::protocol::mark::{Nature, Report},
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
/// Words of an error that isn't about a picture.
const OTHER_CAUSES: [&str; 8] =
    ["credit", "billing", "quota", "schema", "tool", "function", "temperature", "top_p"];
/// A request that is over a rate limit all by itself. Letta cures it by compacting.
const TOO_LARGE: [&str; 2] = ["request too large", "request_too_large"];
/// How providers say that a request is more than the model's context holds.
const OVERFLOW: [&str; 20] = [
    "context length",
    "context_length",
    "context window",
    "context_window",
    "context size",
    "exceeds the context",
    "exceeded the context",
    "prompt is too long",
    "prompt too long",
    "input is too long",
    "input token count",
    "maximum prompt length",
    "maximum allowed input length",
    "range of input length",
    "reduce the length",
    "model token limit",
    "token limit exceeded",
    "too many tokens",
    "request too large",
    "request_too_large",
];

#[derive(Clone, Debug, PartialEq)]
pub(crate) struct Fault {
    pub failure: ModelFailure,
    pub nature: Nature,
    /// What the provider had billed by then.
    pub usage: Option<Box<Usage>>,
    /// The provider's own words. Letta needs them to tell that the context is full.
    quote: String,
}

impl Fault {
    pub(super) fn new(kind: Kind, nature: Nature, message: impl Into<String>) -> Self {
        Self {
            failure: ModelFailure::new(kind, message),
            nature,
            usage: None,
            quote: String::new(),
        }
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
        let nature = if reason == "network_error" { Nature::Passing } else { Nature::Lasting };
        Self { quote: reason.to_owned(), ..Self::new(Kind::Other, nature, message) }
    }

    pub(super) fn of_transport(error: reqwest::Error, nature: Nature) -> Self {
        let cause = crate::letta::connection::root_cause(&error.without_url());
        Self::new(Kind::Other, nature, format!("Connection error: {cause}"))
    }

    /// A reply whose status is not a success.
    pub(super) fn of_status(
        status: u16,
        headers: &HeaderMap,
        body: &str,
        pictures: Pictures,
    ) -> Self {
        let mut fault = match status {
            300..400 => Self::lasting(
                "the provider redirects to another origin, or too often; use its final URL",
            ),
            _ => Self::of_error(Some(status), body),
        };
        fault.failure.status = Some(status);
        fault.failure.retry_after = retry_after(headers);
        if fault.failure.kind == Kind::Other && matches!(status, 400 | 413 | 415 | 422) {
            let blames_picture = mentions(body, &["image", "picture"]);
            // Providers word a picture's refusal in many ways, and one that is missed fails every
            // later turn. So a new picture is blamed unless the error names another cause.
            let is_suspect = pictures == Pictures::InThisTurn && !mentions(body, &OTHER_CAUSES);
            if is_suspect || pictures != Pictures::None && blames_picture {
                fault.failure.kind = Kind::ImageRefused;
                if blames_picture {
                    // Or Letta might take it for a full context, and summarise history for nothing.
                    fault.quote.clear();
                }
            }
        }
        fault
    }

    /// An error that a provider sent as a body, or in the middle of a stream.
    pub(super) fn of_error(status: Option<u16>, body: &str) -> Self {
        let json: Value = serde_json::from_str(body).unwrap_or_default();
        let mut error = json.get(0).unwrap_or(&json);
        while error["error"].is_object() {
            error = &error["error"];
        }
        let said = [&error["message"], &error["error"], &error["detail"]];
        let mut message = said.into_iter().find_map(Value::as_str).unwrap_or(body).to_owned();
        // OpenRouter keeps the message of the provider behind it here.
        if let Some(raw) = error["metadata"]["raw"].as_str() {
            message = format!("{message}: {raw}");
        }

        let code = format!("{} {}", error["code"], error["type"]);
        let status = status.or_else(|| error["code"].as_u64()?.try_into().ok());
        let is_filter = mentions(&code, &["content_filter", "content_policy", "moderation"])
            || status == Some(403) && error["metadata"]["reasons"].is_array();
        let is_bad_key = mentions(&code, &["authentication", "invalid_api_key"])
            || matches!(status, Some(400 | 403)) && mentions(&message, &["api key", "api_key"]);
        let is_too_large = mentions(&message, &TOO_LARGE);
        let (kind, nature) = match status {
            _ if is_filter => (Kind::ContentFilter, Nature::Lasting),
            _ if is_bad_key || status == Some(401) => (Kind::BadKey, Nature::Lasting),
            _ if mentions(&code, &["quota", "billing"]) => (Kind::RateLimit, Nature::Lasting),
            Some(402) => (Kind::RateLimit, Nature::Lasting),
            Some(429) if is_too_large => (Kind::RateLimit, Nature::Lasting),
            Some(429) => (Kind::RateLimit, Nature::Passing),
            Some(408 | 500..600) => (Kind::Other, Nature::Passing),
            Some(_) => (Kind::Other, Nature::Lasting),
            None if mentions(&code, &["rate_limit"]) => (Kind::RateLimit, Nature::Passing),
            None if mentions(&code, &["overloaded", "server_error", "api_error", "timeout"]) => {
                (Kind::Other, Nature::Passing)
            }
            None => (Kind::Other, Nature::Lasting),
        };
        let quote = if kind == Kind::Other || is_too_large {
            format!("{message} {code}")
        } else {
            String::new()
        };
        Self { quote, ..Self::new(kind, nature, message) }
    }

    pub(super) fn is_overflow(&self) -> bool {
        self.nature == Nature::Lasting && mentions(&self.quote, &OVERFLOW)
    }

    /// Blames an overflow on the turn's input. Without the provider's words, Letta doesn't compact.
    pub(super) fn blame_input(&mut self) {
        self.failure.kind = Kind::InputTooLong;
        self.quote.clear();
    }

    /// The text of the error that Letta gets. Letta tries again, or doesn't, by phrases in it.
    pub(super) fn into_text(self, letta_tries_again: bool, keys: &[Secret]) -> String {
        let Self { mut failure, nature, usage, quote } = self;
        let brief = |mut text: String| {
            redact_all(keys, &mut text);
            let mut text = sanitize(text.trim());
            text.truncate(floor_char_boundary(&text, MAX_MESSAGE_BYTES));
            text
        };
        failure.message = brief(failure.message);
        let mark =
            Report { id: random_id(), failure, nature, usage: usage.map(|usage| *usage) }.mark();
        match nature {
            _ if letta_tries_again => {
                format!("{mark} You can retry your request. {}", brief(quote))
            }
            Nature::Lasting => format!("{mark} invalid_request_error {}", brief(quote)),
            // The provider's words would make Letta try again after all.
            _ => format!("{mark} invalid_request_error"),
        }
    }
}

/// The longest length of at most `limit` bytes at which `text` can be cut.
pub(super) fn floor_char_boundary(text: &str, limit: usize) -> usize {
    (0..=limit.min(text.len())).rfind(|&at| text.is_char_boundary(at)).unwrap_or(0)
}

fn mentions(text: &str, words: &[&str]) -> bool {
    let text = text.to_lowercase();
    words.iter().any(|word| text.contains(word))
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

#[test]
fn an_error_keeps_its_own_cause() {
    let fault = |status, message: &str| {
        let body = serde_json::json!({"error": {"message": message}}).to_string();
        Fault::of_status(status, &HeaderMap::new(), &body, Pictures::InThisTurn)
    };
    assert_eq!(fault(400, "Your credit balance is too low").failure.kind, Kind::Other);
    assert_eq!(fault(400, "Invalid content type").failure.kind, Kind::ImageRefused);
    let too_large = fault(429, "Request too large for gpt-4o on tokens per min");
    assert_eq!((too_large.failure.kind, too_large.nature), (Kind::RateLimit, Nature::Lasting));
    assert!(too_large.into_text(false, &[]).contains("Request too large"));
}
