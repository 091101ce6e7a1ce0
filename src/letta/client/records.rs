//! Reading a conversation's records.

use serde_json::{Value, json};

use super::{large::SHRINK, refusal::system_code};
use crate::{
    letta::{
        connection::Connection,
        protocol::record::{RecordPage, TOO_LARGE},
    },
    types::{
        error::{Error, ErrorKind, Result},
        ids::LettaConversationId,
    },
    util::boxed,
};

/// The records that hold what a model wrote, and so no picture.
const OF_MODEL: [&str; 4] =
    ["assistant_message", "reasoning_message", "approval_request_message", "summary_message"];
/// So many records without pictures don't fill a frame.
const SHORT_LIST: u64 = 64;
/// More records than that never stand between two of the model's.
const MAX_BETWEEN: usize = 1_000;

/// The records of one conversation.
pub(crate) struct Records<'a> {
    connection: &'a Connection,
    id: &'a LettaConversationId,
    /// Whether even a few of them can fill a frame.
    has_pictures: bool,
}

impl Connection {
    pub(crate) fn records<'a>(
        &'a self,
        id: &'a LettaConversationId,
        has_pictures: bool,
    ) -> Records<'a> {
        Records { connection: self, id, has_pictures }
    }
}

impl Records<'_> {
    /// Whether there is any. Asking for the oldest makes Letta read them all, so the error is
    /// `Corrupt` if any of them is torn.
    pub(crate) async fn any(self) -> Result<bool> {
        let oldest = self.rows(json!({"order": "asc", "limit": 1})).await?;
        Ok(oldest.is_none_or(|rows| !rows.is_empty()))
    }

    /// Up to `limit` records before a cursor, newest first. They can be many, so they are left as
    /// text for [`RecordPage`] to parse off the async threads.
    ///
    /// A record that Letta won't send has a placeholder, which also stands for the inputs and results
    /// between it and the model's last record.
    pub(crate) async fn page(self, before: Option<&str>, mut limit: usize) -> Result<String> {
        if let Some(after_gap) = before.and_then(|cursor| cursor.strip_prefix(TOO_LARGE)) {
            let after_gap = Some(after_gap).filter(|cursor| !cursor.is_empty());
            return Ok(page_of(self.models_record_before(after_gap).await?));
        }
        loop {
            match self.list(json!({"order": "desc", "limit": limit, "before": before})).await? {
                Some(page) => return Ok(page),
                None if limit > 1 => limit = limit.div_ceil(SHRINK),
                None => break,
            }
        }
        let earlier = self.models_record_before(before).await?.unwrap_or_default();
        Ok(page_of(Some(placeholder(before, &earlier))))
    }

    #[boxed]
    async fn models_record_before(&self, cursor: Option<&str>) -> Result<Option<Value>> {
        // Letta knows a cursor only if its record is of a type that is asked for.
        let mut later = cursor.map(Value::from);
        for _ in 0..MAX_BETWEEN {
            let Some(after) = &later else { break };
            let next = self.rows(json!({"order": "asc", "limit": 1, "after": after})).await?;
            // The walk back has passed that one, which always leads to a record of the model's.
            let Some(next) = next else {
                later = cursor.map(Value::from);
                break;
            };
            later = next.first().map(|next| next["id"].clone());
            if next.iter().any(|next| OF_MODEL.iter().any(|kind| next["message_type"] == *kind)) {
                break;
            }
        }
        for _ in 0..2 {
            let query = json!({
                "order": "desc", "limit": 1, "before": later, "include_return_message_types": OF_MODEL,
            });
            match self.rows(query).await?.ok_or_else(unsendable)?.pop() {
                Some(row) if row["id"].as_str() == cursor => later = Some(row["id"].clone()),
                row => return Ok(row),
            }
        }
        Err(unsendable())
    }

    /// For a short list. `None` if Letta has dropped it for its size.
    async fn rows(&self, query: Value) -> Result<Option<Vec<Value>>> {
        let page = self.list(query).await?.map(|text| RecordPage::parse(&text)).transpose();
        let page = page.map_err(|error| {
            let message = "Letta's list of messages can't be read; check the server's version";
            Error::new(ErrorKind::Server, message).with_source(error)
        })?;
        Ok(page.map(|page| page.messages))
    }

    #[boxed]
    async fn list(&self, mut query: Value) -> Result<Option<String>> {
        query.as_object_mut().into_iter().for_each(|it| it.retain(|_, value| !value.is_null()));
        let may_be_large = self.has_pictures || query["limit"].as_u64() > Some(SHORT_LIST);
        let list = json!({"type": "conversation_messages_list", "conversation_id": self.id, "query": query});
        self.connection.request_list(list, may_be_large).await.map_err(as_damage)
    }
}

fn page_of(row: Option<Value>) -> String {
    let cursor = row.as_ref().map(|row| row["id"].clone());
    json!({"has_more": row.is_some(), "next_before": cursor, "messages": Vec::from_iter(row)})
        .to_string()
}

/// A result if the model's `earlier` record is a call, and otherwise an input.
fn placeholder(cursor: Option<&str>, earlier: &Value) -> Value {
    const TEXT: &str = "(This is too large for Letta to send back. The transcript has it.)";
    let id = format!("{TOO_LARGE}{}", cursor.unwrap_or_default());
    match earlier["tool_call"]["tool_call_id"].as_str() {
        Some(call) => json!({
            "id": id, "message_type": "tool_return_message", "tool_call_id": call, "tool_return": TEXT,
        }),
        None => json!({"id": id, "message_type": "user_message", "content": TEXT}),
    }
}

fn unsendable() -> Error {
    let message = "a reply in the history is too large for Letta to send; read the transcript";
    Error::new(ErrorKind::Server, message)
}

/// Letta refuses to list the messages of a conversation that it has only if it can't read their
/// file. That is `Corrupt`, unless the system failed it, as when it is out of descriptors.
fn as_damage(error: Error) -> Error {
    if error.kind() != ErrorKind::Server || system_code(&error).is_some() {
        return error;
    }
    let message = format!(
        "Letta can't read the conversation's messages ({error}); read its transcript, or send a \
         turn to rebuild it"
    );
    Error::new(ErrorKind::Corrupt, message)
}
