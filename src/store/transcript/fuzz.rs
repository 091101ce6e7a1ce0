//! Fuzzes the lines of a transcript.

#![allow(clippy::unwrap_used)]

use std::collections::HashSet;

use super::format::{Transcript, decode, encode_header, encode_turn};
use crate::types::{
    message::Part,
    nesting::{MAX_DEPTH, depth},
};

/// Takes a transcript's lines.
pub fn transcript(data: &[u8]) {
    let lines: Vec<_> = String::from_utf8_lossy(data).lines().map(str::to_owned).collect();
    let Ok(read) = decode("transcript", &lines) else { return };
    let mut ids = HashSet::new();
    assert!(read.turns.iter().all(|turn| ids.insert(&turn.id)));
    assert!(read.turns.is_sorted_by_key(|turn| turn.status.is_none()));

    let written = rewrite(&read);
    assert_eq!(rewrite(&written), written);
    // Encoding leaves out an image's bytes, and keeps deep arguments as text.
    let is_kept = |part: &Part| match part {
        Part::Image { image } => image.data.is_none(),
        Part::ToolCall { call } => depth(&call.arguments) <= MAX_DEPTH,
        Part::Text { .. } => true,
    };
    if read.messages().flat_map(|message| &message.parts).all(is_kept) {
        assert_eq!((written.model, written.turns), (read.model, read.turns));
    }
}

fn rewrite(transcript: &Transcript) -> Transcript {
    let model = transcript.model.as_deref();
    let mut lines = vec![encode_header("owner", model).unwrap()];
    lines.extend(transcript.turns.iter().map(|turn| encode_turn(turn.clone(), model).unwrap()));
    assert!(lines.iter().all(|line| !line.contains(['\n', '\r', '\0'])));
    decode("transcript", &lines).unwrap()
}
