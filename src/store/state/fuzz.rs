//! Fuzzes the way from a journal's file to its turn's outcome.

#![allow(clippy::unwrap_used)]

use std::{
    fmt::Debug,
    sync::{Arc, LazyLock},
    time::{Duration, SystemTime},
};

use serde::{Serialize, de::DeserializeOwned};

use super::{
    State, encode,
    file::fuzz::{closed_store, lines},
    journal::{Entry, Recovery, recover},
    keys::Key,
};
use crate::types::{
    message::CallStatus,
    nesting::{MAX_DEPTH, depth},
};

static STATE: LazyLock<State> = LazyLock::new(|| {
    State::new(Arc::new(closed_store()), String::new(), Duration::MAX, Duration::MAX)
});

/// Takes the content of a journal's file.
pub fn journal(data: &[u8]) {
    let Some(lines) = lines(data) else { return };
    // One bad line fails a real read, but skipping it lets more inputs reach recovery.
    let entries: Vec<Entry> = lines.iter().filter_map(|line| decode(line)).collect();
    entries.iter().for_each(check_round_trip);
    let [Entry::Queued(queued), rest @ ..] = &entries[..] else { return };

    let started: Vec<_> = (rest.iter())
        .filter_map(|entry| match entry {
            Entry::Progress { starting, .. } => starting.as_deref(),
            _ => None,
        })
        .collect();
    let Recovery::Interrupted { settled, cut_off } = recover(queued, rest, SystemTime::UNIX_EPOCH)
    else {
        assert!(started.is_empty() && !rest.contains(&Entry::Sending));
        return;
    };
    let calls = &settled.outcome.tool_calls;
    assert!(cut_off.iter().all(|call| call.status == CallStatus::Unknown && calls.contains(call)));
    for call in calls {
        assert!(call.status != CallStatus::NotStarted || !started.contains(&call.key()));
        assert!(!call.status.started() || !settled.outcome.retryable);
    }
    // A turn never journals deeper arguments.
    if calls.iter().all(|call| depth(&call.arguments) <= MAX_DEPTH) {
        check_round_trip(&*settled);
    }
}

fn decode<T: DeserializeOwned>(line: &str) -> Option<T> {
    STATE.decode(&Key::new("journal".to_owned()), line).ok()?.pop()
}

fn check_round_trip<T: Serialize + DeserializeOwned + PartialEq + Debug>(record: &T) {
    let file = encode(&[record]).unwrap() + "\n";
    let [line] = &lines(file.as_bytes()).unwrap()[..] else { panic!("not one line: {file}") };
    assert_eq!(decode(line).as_ref(), Some(record));
}
