//! One page of history, checked so that a fault is never a loop or a silent gap.

use std::{collections::HashSet, fmt::Display};

use serde_json::Value;

use super::{Cursor, Record, RecordKind};
use crate::{
    letta::protocol::record::RecordPage,
    types::error::{Error, ErrorKind, Result},
};

/// A run of records, and the way to the older ones.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Page {
    /// The records, oldest first, as [`project`](super::project) takes them.
    pub records: Vec<Record>,
    /// Where the page before this one ends; `None` at the start of history.
    pub older: Option<Cursor>,
}

impl Page {
    /// How many records to ask for, to fill a page of `limit`.
    pub(super) fn request_size(limit: usize) -> usize {
        limit + 1
    }

    pub(super) fn parse(
        frame: &str,
        agent_id: &str,
        cursor: Option<&Cursor>,
        limit: usize,
    ) -> Result<Self> {
        let frame =
            RecordPage::parse(frame).map_err(|error| fault("can't be read").with_source(error))?;
        if frame.messages.len() > Self::request_size(limit) {
            return Err(fault("has more records than were asked for"));
        }
        if frame.has_more && frame.messages.is_empty() {
            return Err(fault("is empty, yet says that there is more"));
        }
        let before = cursor.map(|cursor| cursor.before.as_str());
        let mut records = read_rows(frame.messages, agent_id)?;
        let stuck = frame.next_before.is_none() || frame.next_before.as_deref() == before;
        if (frame.has_more && stuck) || records.iter().any(|record| Some(record.id()) == before) {
            return Err(fault("has a cursor that doesn't advance"));
        }
        if let Some(next) = cursor.and_then(|cursor| cursor.next.as_deref()) {
            let follows =
                |first: &Record| first.id() == next || first.kind() == RecordKind::Summary;
            if !records.first().is_some_and(follows) {
                let message = "the history cursor no longer fits, as after a compaction or a fork; \
                               start again from the newest page";
                return Err(Error::new(ErrorKind::NotFound, message));
            }
        }
        let more = frame.has_more || records.len() > limit;
        let ahead = if more && records.len() > 1 { records.pop() } else { None };
        let older = records.last().filter(|_| more).map(|oldest| Cursor {
            before: oldest.id().to_owned(),
            next: ahead.map(|record| record.id().to_owned()),
        });
        records.reverse();
        Ok(Self { records, older })
    }
}

fn read_rows(rows: Vec<Value>, agent_id: &str) -> Result<Vec<Record>> {
    let mut seen = HashSet::with_capacity(rows.len());
    let read = |row: Value| {
        if row.get("agent_id").and_then(Value::as_str).is_some_and(|owner| owner != agent_id) {
            return Err(fault("holds another agent's records"));
        }
        let record = Record::from_wire(row).ok_or_else(|| fault("has a record without an id"))?;
        check_new(&mut seen, &record).map(|()| record)
    };
    rows.into_iter().map(read).collect()
}

pub(super) fn check_new(seen: &mut HashSet<String>, record: &Record) -> Result<()> {
    if seen.insert(record.id().to_owned()) {
        return Ok(());
    }
    Err(fault(format_args!("repeats the record {:?}", record.id())))
}

fn fault(what: impl Display) -> Error {
    let message =
        format!("a page of Letta's history {what}; try again, and check the server's version");
    Error::new(ErrorKind::Server, message)
}
