//! What providers are known to mean by their errors.
//!
//! The words of an account's trouble and of a passing limit are here so that those are never taken
//! for a fault of the request. The words of an overflow only spare a trial.

use std::time::Duration;

use serde_json::Value;

use crate::{
    letta::protocol::mark::Nature,
    types::failure::{ModelFailure, ModelFailureKind as Kind},
};

/// A request that is over a rate limit all by itself, so that waiting doesn't help.
const TOO_LARGE: [&str; 2] = ["request too large", "request_too_large"];
/// A request that is more than the model's context holds.
const OVERFLOW: [&str; 19] = [
    "context length",
    "context_length",
    "context window",
    "context_window",
    "context size",
    "exceeds the context",
    "exceeded the context",
    "prompt is too long",
    "prompt too long",
    "prompt exceeds max length",
    "input is too long",
    "input token count",
    "maximum prompt length",
    "maximum allowed input length",
    "range of input length",
    "reduce the length",
    "model token limit",
    "token limit exceeded",
    "too many tokens",
];
const PASSING_LIMIT: [&str; 9] = [
    "rate limit",
    "rate_limit",
    "too many requests",
    "per minute",
    "per second",
    "please wait",
    "try again in",
    "throttl",
    "resource_exhausted",
];
const EMPTY_ACCOUNT: [&str; 12] = [
    "usage limit",
    "spend limit",
    "spending limit",
    "credit balance",
    "insufficient balance",
    "insufficient credit",
    "insufficient funds",
    "insufficient_quota",
    "current quota",
    "quota exceeded",
    "billing hard limit",
    "arrearage",
];
/// What llama.cpp and Ollama report as a fault of their own, though it is one of the request's.
const UNFIT_FOR_TEMPLATE: [&str; 5] = [
    "jinja",
    "roles must alternate",
    "message must be at the beginning",
    "image input",
    "failed to process inputs",
];

/// What an error says of the request that it answers.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Blame {
    /// It is no fault of the request's.
    Nothing,
    Size,
    /// It may be a fault of the request's, and only a trial can tell.
    Unknown,
}

pub(super) struct Meaning {
    pub message: String,
    pub kind: Kind,
    pub nature: Nature,
    pub blame: Blame,
    pub retry_after: Option<Duration>,
}

/// Reads an error that came as a body, or in the middle of a stream.
pub(super) fn read(status: Option<u16>, retry_after: Option<Duration>, body: &str) -> Meaning {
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
    let retry_after = retry_after.or_else(|| googles_delay(error));

    let code = format!("{} {} {}", error["code"], error["type"], error["status"]);
    // A validation error may go on to quote the request, whose words mean nothing here.
    let own =
        ["\"input\":", "'input':", "input_value="].iter().filter_map(|it| message.find(it)).min();
    let own = own.and_then(|end| message.get(..end)).unwrap_or(&message);
    let all = format!("{own} {code}");
    let status = status.or_else(|| error["code"].as_u64()?.try_into().ok());
    let is_filter = mentions(&code, &["content_filter", "content_policy", "moderation"])
        || status == Some(403) && error["metadata"]["reasons"].is_array();
    let is_bad_key = mentions(&code, &["authentication", "invalid_api_key"])
        || matches!(status, Some(400 | 403)) && mentions(own, &["api key", "api_key"]);
    let is_outage = match status {
        Some(500) => !mentions(own, &UNFIT_FOR_TEMPLATE),
        Some(status) => matches!(status, 408 | 500..600),
        None => mentions(&code, &["overloaded", "server_error", "api_error", "timeout"]),
    };
    let is_empty = mentions(&all, &EMPTY_ACCOUNT) || mentions(&code, &["quota", "billing"]);
    let passes = retry_after.is_some() || mentions(&all, &PASSING_LIMIT);
    let (kind, nature, blame) = match status {
        _ if is_filter => (Kind::ContentFilter, Nature::Lasting, Blame::Unknown),
        _ if is_bad_key || status == Some(401) => (Kind::BadKey, Nature::Lasting, Blame::Nothing),
        Some(402) => (Kind::RateLimit, Nature::Lasting, Blame::Nothing),
        _ if is_outage => (Kind::Other, Nature::Passing, Blame::Nothing),
        Some(429) if mentions(own, &TOO_LARGE) => (Kind::RateLimit, Nature::Lasting, Blame::Size),
        _ if mentions(&all, &TOO_LARGE) => (Kind::Other, Nature::Lasting, Blame::Size),
        _ if passes => (Kind::RateLimit, Nature::Passing, Blame::Nothing),
        _ if is_empty => (Kind::RateLimit, Nature::Lasting, Blame::Nothing),
        Some(429) => (Kind::RateLimit, Nature::Passing, Blame::Nothing),
        _ if is_overflow(&all) => (Kind::Other, Nature::Lasting, Blame::Size),
        _ => (Kind::Other, Nature::Lasting, Blame::Unknown),
    };
    Meaning { message, kind, nature, blame, retry_after }
}

pub(crate) fn is_overflow(text: &str) -> bool {
    mentions(text, &OVERFLOW) || mentions(text, &TOO_LARGE)
}

/// Only a word of its own counts, since a model's name may have it too.
pub(super) fn blames_picture(failure: &ModelFailure) -> bool {
    let message = failure.message.to_lowercase();
    let mut words = message.split(|c: char| !c.is_alphanumeric() && c != '-');
    matches!(failure.status, Some(400 | 413 | 415 | 422))
        && words.any(|word| matches!(word, "image" | "images" | "picture" | "pictures"))
}

/// Google names the wait in the error, as `"retryDelay": "12s"`.
fn googles_delay(error: &Value) -> Option<Duration> {
    let delay = error["details"].as_array()?.iter().find_map(|it| it["retryDelay"].as_str())?;
    Duration::try_from_secs_f64(delay.strip_suffix('s')?.parse().ok()?).ok()
}

fn mentions(text: &str, words: &[&str]) -> bool {
    let text = text.to_lowercase();
    words.iter().any(|word| text.contains(word))
}

#[test]
fn an_accounts_trouble_and_an_outage_are_never_blamed_on_the_request() {
    use {Blame::*, Kind::*, Nature::*};
    for (status, code, message, expected) in [
        (
            400,
            "",
            "You have reached your specified API usage limits.",
            (RateLimit, Lasting, Nothing),
        ),
        (400, "", "Your credit balance is too low", (RateLimit, Lasting, Nothing)),
        (400, "Arrearage", "Access denied", (RateLimit, Lasting, Nothing)),
        (
            429,
            "insufficient_quota",
            "You exceeded your current quota",
            (RateLimit, Lasting, Nothing),
        ),
        (
            429,
            "token_quota_exceeded",
            "Tokens per minute limit exceeded - too many tokens processed.",
            (RateLimit, Passing, Nothing),
        ),
        (
            400,
            "",
            "Too many tokens, please wait before trying again.",
            (RateLimit, Passing, Nothing),
        ),
        (429, "", "Zu viele Anfragen", (RateLimit, Passing, Nothing)),
        (400, "", "API key not valid. Please pass a valid API key.", (BadKey, Lasting, Nothing)),
        (500, "", "Context size has been exceeded.", (Other, Passing, Nothing)),
        (529, "", "Overloaded", (Other, Passing, Nothing)),
        (
            429,
            "rate_limit_exceeded",
            "Request too large for gpt-4.1 on tokens per min (TPM): Limit 3000",
            (RateLimit, Lasting, Size),
        ),
        (
            413,
            "rate_limit_exceeded",
            "Request too large for model on tokens per minute (TPM)",
            (Other, Lasting, Size),
        ),
        (400, "1261", "Prompt exceeds max length", (Other, Lasting, Size)),
        (400, "", "Your text and image input exceeds the context window", (Other, Lasting, Size)),
        (500, "", "Jinja Exception: Conversation roles must alternate", (Other, Lasting, Unknown)),
        (400, "content_filter", "The response was filtered", (ContentFilter, Lasting, Unknown)),
        (
            400,
            "",
            "[{'type': 'extra_forbidden', 'input': 'Please wait for my API key'}]",
            (Other, Lasting, Unknown),
        ),
        (403, "", "Blocked", (Other, Lasting, Unknown)),
    ] {
        let body = serde_json::json!({"error": {"code": code, "message": message}}).to_string();
        let Meaning { kind, nature, blame, .. } = read(Some(status), None, &body);
        assert_eq!((kind, nature, blame), expected, "{message}");
    }
    let quota =
        r#"{"error": {"code": "token_quota_exceeded", "details": [{"retryDelay": "1.5s"}]}}"#;
    let told = read(Some(429), None, quota);
    assert_eq!((told.nature, told.retry_after), (Passing, Some(Duration::from_millis(1_500))));
}
