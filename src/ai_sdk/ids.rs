//! How the ids of messages and the keys of turns follow from each other.
//!
//! A user's message keeps its id through edits and regenerations, but each is a turn of its own.
//! The first has the id as its key, and later ones add their kind and a count: `id~e1`, `id~r2`.

use crate::types::{ids::short_hash, message::ToolCall};

const REPLY: &str = "~reply";
/// A client that took such a key would keep the turn that it is meant for from running.
const CRATES_OWN: [&str; 4] = ["approval:", "completion:", "reminder:", "schedule:"];
/// Leaves room for the suffix within a turn key.
const MAX_ID_BYTES: usize = 200;

/// One of the turns that a user's message has had.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) struct Version {
    pub count: u32,
    pub is_edit: bool,
}

impl Version {
    pub(super) const FIRST: Self = Self { count: 0, is_edit: false };

    pub(super) fn key(self, id: &str) -> String {
        match self {
            Self { count: 0, .. } => id.to_owned(),
            Self { count, is_edit } => format!("{id}~{}{count}", if is_edit { 'e' } else { 'r' }),
        }
    }
}

/// The id of a turn's user message, and which of its turns this is.
pub(super) fn split(key: &str) -> (&str, Version) {
    let later = key.rsplit_once('~').and_then(|(id, suffix)| {
        let (kind, count) = suffix.split_at_checked(1)?;
        let version = Version { count: count.parse().ok()?, is_edit: kind == "e" };
        (version.key(id) == key).then_some((id, version))
    });
    later.unwrap_or((key, Version::FIRST))
}

/// Whether a client may give its message this id, which no reply or later turn can then have.
pub(super) fn is_free_form(id: &str) -> bool {
    let is_crates = CRATES_OWN.iter().any(|prefix| id.starts_with(prefix));
    let is_derived = split(id).0 != id || turn_of_reply(id).is_some();
    (1..=MAX_ID_BYTES).contains(&id.len()) && !is_crates && !is_derived
}

pub(super) fn reply(key: &str) -> String {
    format!("{key}{REPLY}")
}

pub(super) fn turn_of_reply(id: &str) -> Option<&str> {
    id.strip_suffix(REPLY)
}

/// Providers reuse their ids, and a call's own key is also given to outside systems.
pub(super) fn call(call: &ToolCall) -> String {
    short_hash(call.key())
}

#[test]
fn a_key_gives_back_its_message_and_version() {
    for version in [Version::FIRST, Version { count: 12, is_edit: true }] {
        assert_eq!(split(&version.key("a~b")), ("a~b", version));
    }
    for id in ["a~", "a~e", "a~e0", "a~e01", "a~r+1", "a~x1", "a~é1", "a~e99999999999"] {
        assert!(is_free_form(id), "{id}");
    }
    for id in ["", "a~e1", "a~r2", "a~reply", "schedule:digest:2030", &"x".repeat(201)] {
        assert!(!is_free_form(id), "{id}");
    }
}
