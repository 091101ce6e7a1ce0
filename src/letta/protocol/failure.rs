//! The error of a turn whose model failed.

use super::mark::{Nature, Report};
use crate::types::{
    error::{Error, ErrorKind},
    failure::{ModelFailure, ModelFailureKind as Kind},
};

/// From the gateway's account of it.
pub(crate) fn reported(Report { failure, nature, .. }: Report) -> Error {
    match nature {
        Nature::Unreachable => unreachable(&failure.message),
        _ => of_failure(failure, nature == Nature::Passing),
    }
}

/// From Letta's words, which are all there is without a gateway.
pub(crate) fn unreported(cause: &str, transient: bool) -> Error {
    let mentions = |words: &[&str]| words.iter().any(|word| cause.contains(word));
    if mentions(&["ENOSPC: ", "EDQUOT: "]) {
        let message = format!("the disk under Letta is full ({cause}); free some space");
        Error::new(ErrorKind::Store, message)
    } else if mentions(&["Connection error", "ECONNREFUSED", "ENOTFOUND", "fetch failed"]) {
        unreachable(cause)
    } else if mentions(&["Failed to prepare image for model"]) {
        let message =
            format!("Letta can't read one of the images ({cause}); send another, or none");
        Error::new(ErrorKind::ImageInvalid, message)
    } else if mentions(&["Unknown model"]) {
        let message = format!("Letta doesn't offer the model ({cause}); check its provider");
        Error::new(ErrorKind::UnknownModel, message)
    } else {
        failed(cause, Kind::Other, transient)
    }
}

pub(crate) fn output_limit() -> Error {
    of_failure(ModelFailure::new(Kind::OutputLimit, "its reply was cut at the output limit"), false)
}

pub(crate) fn of_failure(failure: ModelFailure, transient: bool) -> Error {
    failed(&failure.summary(), failure.kind, transient).with_model_failure(failure)
}

fn unreachable(cause: &str) -> Error {
    let message = format!("the model's server is unreachable ({cause}); check that it is running");
    Error::new(ErrorKind::ModelUnreachable, message)
}

fn failed(cause: &str, kind: Kind, transient: bool) -> Error {
    let next = match kind {
        _ if transient => "try again under a new key",
        Kind::Refusal | Kind::ContentFilter => "change what is asked",
        Kind::BadKey => "check the provider's API key",
        Kind::RateLimit => "check the account's quota",
        Kind::OutputLimit => "raise `ModelSettings::max_output_tokens`",
        Kind::ImageRefused => "send a smaller picture, or use a model that takes them",
        Kind::InputTooLong => {
            "the input is too long for it, or a tool's result is, so shorten or split that"
        }
        Kind::EmptyReply | Kind::Other => "check the model and its settings",
    };
    Error::new(ErrorKind::Model, format!("the model failed ({cause}); {next}")).retryable(transient)
}
