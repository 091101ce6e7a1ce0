//! Keeps a conversation's earlier pictures before a model that Letta takes to be blind.
//!
//! Letta stores the pictures, but leaves them out of its requests. The gateway puts them back from
//! its memory, which a restart empties. So they are read from Letta's history before each turn.

use futures::{StreamExt, TryStreamExt};

use super::identity;
use crate::{
    copies::AgentCopy,
    letta::protocol::{
        detour::{Detour, picture_holder},
        record::{Body, Content, Record},
        seal::Seal,
    },
    store::state::records::ConversationRecord,
    types::error::Result,
};

/// More than any context holds.
const MAX_RECORDS: usize = 50_000;

/// Returns whether the history may have any. `ticket` is the conversation's at present.
pub(super) async fn hand_over_earlier(
    copy: &AgentCopy,
    record: &ConversationRecord,
    detour: &Detour,
    mut ticket: String,
) -> Result<bool> {
    let history = identity::history_of(copy, record);
    let records: Vec<_> = identity::newest_first(&history).take(MAX_RECORDS).try_collect().await?;
    let mut held: Vec<(String, &[Content])> = Vec::new();
    for record in records.iter().rev() {
        match &record.body {
            Body::User(user) => {
                if let Some((seal, _)) = user.own_texts().into_iter().find_map(Seal::read) {
                    ticket = seal.ticket;
                    held.push((picture_holder(&ticket, &seal.digest), &user.content));
                }
            }
            Body::Results(results) => held.extend(
                results.iter().map(|it| (picture_holder(&ticket, &it.call_id), &it.images[..])),
            ),
            _ => {}
        }
    }
    held.retain(|(_, content)| content.iter().any(Content::is_image));
    for (holder, content) in &held {
        if !copy.connection.post_pictures(detour, holder, content).await {
            break;
        }
    }
    Ok(!held.is_empty() || records.iter().any(Record::is_placeholder))
}
