//! Fetches the pages of a conversation's history: from its current copy, or else from the store.

use std::sync::{Arc, Mutex};

use async_trait::async_trait;
use serde_json::json;

use super::{Conversation, identity, restore};
use crate::{
    copies::AgentCopy,
    history::{History, Pager, Record, project_text},
    letta::{
        connection::Proof,
        protocol::{message::LogMessage, record::RecordPage},
    },
    store::{context, state::records::ConversationRecord, transcript::TranscriptTurn},
    types::error::Result,
    util::{sync::lock, threads::blocking},
};

/// The id of the turn that stands for all that only Letta's history has.
pub(super) const HISTORY: &str = "history";

/// A page with no records is far shorter than this, so a longer one need not be parsed here.
const EMPTY_PAGE_BYTES: usize = 1024;

struct Pages {
    conversation: Conversation,
    /// The id of the agent's copy that the last page came from.
    agent: Mutex<String>,
}

/// The history that Letta would have for these messages.
struct OfMessages(Arc<Vec<LogMessage>>);

pub(super) fn history_of(messages: Vec<LogMessage>) -> History {
    History::new(Arc::new(OfMessages(Arc::new(messages))))
}

pub(super) fn records_of(messages: &[LogMessage]) -> Vec<Record> {
    messages.iter().flat_map(LogMessage::records).filter_map(Record::from_wire).collect()
}

impl Conversation {
    /// The model's own record of it, which compaction shortens.
    pub fn history(&self) -> History {
        let agent = Mutex::new(self.inner.identity.to_string());
        History::new(Arc::new(Pages { conversation: self.clone(), agent }))
    }

    /// What a search reads: the transcript, behind whatever only the history has. Also says whether
    /// that could be read.
    pub(crate) async fn searchable(self) -> Result<(Vec<TranscriptTurn>, bool)> {
        let (record, runtime) = (self.stored_record().await?, &self.inner.runtime);
        let mut turns = record
            .without_rewound(runtime.transcript(&record).read().await?)
            .unwrap_or_default()
            .turns;
        if !runtime.transcript_may_lack_turns(&record) {
            return Ok((turns, true));
        }
        if record.context_key().is_none() && !self.inner.server().is_up() {
            return Ok((turns, false));
        }
        let records = match self.history().load().await {
            Err(_) if !turns.is_empty() => return Ok((turns, false)),
            loaded => loaded?.records,
        };
        let mut earlier = blocking(move || Ok(project_text(&records))).await?;
        let first = turns.iter().find_map(TranscriptTurn::time);
        earlier.retain(|message| first.is_none() || message.time < first);
        turns.insert(0, TranscriptTurn::imported(HISTORY.to_owned(), earlier));
        Ok((turns, true))
    }
}

#[async_trait]
impl Pager for Pages {
    fn agent_id(&self) -> String {
        lock(&self.agent).clone()
    }

    async fn fetch(&self, before: Option<&str>, limit: usize) -> Result<String> {
        let (record, inner) = (self.conversation.stored_record().await?, &self.conversation.inner);
        let (runtime, waits) = (&inner.runtime, record.context_key().is_none());
        let copy = match runtime.copies.existing(&inner.reference, waits).await? {
            Some(copy) => identity::is_own(runtime, &copy, &record).await?.then_some(copy),
            None => None,
        };
        let is_proven =
            |copy: &AgentCopy| copy.connection.proof(&record.proof_key()) == Some(Proof::Content);
        let stored = match &copy {
            Some(copy) if is_proven(copy) => None,
            _ => context::read(runtime.state(), &record).await?,
        };
        let copy = match (copy, &stored) {
            (Some(copy), Some(stored)) => {
                let log = copy.read_log(&record.letta_id).await?;
                log.is_some_and(|log| log.is_sound && log.has_all(stored)).then_some(copy)
            }
            (copy, _) => copy,
        };
        match (copy, stored) {
            (Some(copy), _) => {
                *lock(&self.agent) = copy.id().to_string();
                page_in_letta(&copy, &record, before, limit).await
            }
            (None, Some(stored)) => OfMessages(Arc::new(stored)).fetch(before, limit).await,
            (None, None) => Err(restore::lost(&record)),
        }
    }
}

async fn page_in_letta(
    copy: &AgentCopy,
    record: &ConversationRecord,
    before: Option<&str>,
    limit: usize,
) -> Result<String> {
    let page =
        copy.connection.records(&record.letta_id, record.has_pictures).page(before, limit).await?;
    let is_empty = page.len() < EMPTY_PAGE_BYTES
        && RecordPage::parse(&page).is_ok_and(|page| page.messages.is_empty());
    if is_empty && before.is_none() && record.has_history && !record.restoring {
        return Err(restore::lost(record));
    }
    Ok(page)
}

#[async_trait]
impl Pager for OfMessages {
    fn agent_id(&self) -> String {
        String::new()
    }

    async fn fetch(&self, before: Option<&str>, limit: usize) -> Result<String> {
        let (messages, before) = (Arc::clone(&self.0), before.map(str::to_owned));
        blocking(move || {
            // As in Letta, a cursor that is unknown means the newest page.
            let holder =
                before.as_ref().and_then(|id| messages.iter().position(|it| it.has_record(id)));
            let older = messages.iter().take(holder.map_or(usize::MAX, |at| at + 1)).rev();
            let mut records = older.flat_map(|message| message.records().into_iter().rev());
            if holder.is_some() {
                records.find(|record| record["id"].as_str() == before.as_deref());
            }
            let page: Vec<_> = records.by_ref().take(limit).collect();
            let (next, has_more) =
                (page.last().map(|last| last["id"].clone()), records.next().is_some());
            Ok(json!({"messages": page, "next_before": next, "has_more": has_more}).to_string())
        })
        .await
    }
}
