//! Fuzzes frames and marks.

use serde::de::IgnoredAny;
use serde_json::Value;

use super::{
    frame::{Envelope, Frame},
    mark::{self, BrokenCall, Nature, Report},
    mend_surrogates,
};
use crate::types::{
    event::Usage,
    failure::{ModelFailure, ModelFailureKind},
};

/// Takes one frame, which also serves as the text around each kind of mark.
pub fn frames(data: &[u8]) {
    let text = String::from_utf8_lossy(data);
    let mended = mend_surrogates(&text);
    check_mending(&text, &mended);
    match Envelope::parse(&mended).and_then(|envelope| envelope.to_frame(&mended)) {
        Some(Frame::Status { runs, .. }) => runs.serving("la-1").for_each(drop),
        Some(Frame::Call(call) | Frame::Approval(call)) => {
            let broken = BrokenCall::read(&call.name, &call.arguments);
            assert_eq!(broken.is_some(), call.name == mark::GATEWAY_TOOL);
        }
        Some(mut frame) => {
            if let Some((_, report)) = frame.take_report() {
                assert_eq!(Report::find(&report.mark()), Some(report));
            }
        }
        None => {}
    }
    check_marks(&text);
}

fn check_mending(text: &str, mended: &str) {
    if serde_json::from_str::<Value>(text).is_ok() {
        assert_eq!(mended, text);
    } else if serde_json::from_str::<IgnoredAny>(text).is_ok() {
        assert_eq!(mend_surrogates(mended), mended);
        // Skipping a value checks neither its surrogates, nor its depth, nor its numbers' range.
        if let Err(error) = serde_json::from_str::<Value>(mended) {
            let why = error.to_string();
            assert!(why.contains("recursion limit") || why.contains("out of range"), "{why}");
        }
    }
}

/// No text can forge a mark or spoil one.
fn check_marks(text: &str) {
    let _ = (Report::find(text), mark::SummaryMark::within(text), mark::provider_id(text));
    for (seal, rest) in super::seal::Seal::split(text).1 {
        let _ = seal.input_in(rest);
    }

    let id = mark::new_call_id(text);
    assert!(mark::unique_part(&id).is_some());
    assert_eq!(mark::provider_id(&id), text);

    let usage = Usage { steps: 1, output_tokens: 7, ..Usage::default() };
    let summary = format!("{text}{}", mark::SummaryMark { usage, last_input: None }.text());
    assert_eq!(mark::SummaryMark::ending(&summary).map(|mark| mark.usage), Some(usage));
    assert_eq!(mark::without_usage_marks(&summary), mark::without_usage_marks(text));

    let message: String = text.chars().take(40).collect();
    let failure = ModelFailure::new(ModelFailureKind::Other, message);
    let report = Report {
        id: "1".into(),
        failure,
        nature: Nature::Passing,
        usage: None,
        refused: Vec::new(),
        lost_unread: false,
        compaction: None,
    };
    assert_eq!(Report::find(&format!("{} {text}", report.mark())), Some(report));
}
