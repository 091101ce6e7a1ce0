//! Has a conversation use the model that its turn asks for.
//!
//! A conversation has its agent's model, unless a hook or a fallback gives it another, or the agent's
//! changes in the middle of a turn.

use super::inner::AgentInner;
use crate::{
    copies::{AgentCopy, hiding},
    letta::{client::ConversationChange, connection::Attachment},
    turn::ConversationLease,
    types::error::Result,
    util::boxed,
};

/// Gives the conversation the model `other`, or else its agent's.
#[boxed]
pub(super) async fn choose(
    inner: &AgentInner,
    owner: &ConversationLease,
    copy: &AgentCopy,
    other: Option<&String>,
) -> Result<()> {
    let (record, AgentCopy { connection, agent, .. }) = (owner.record().await?, copy);
    let attachment = connection.attachment(&copy.scope(&record.letta_id));
    let had_other =
        record.model.is_some() || attachment.as_ref().is_some_and(|it| it.model.is_some());
    // An adopted conversation keeps a model of its own until the definition changes.
    if other.is_none() && !had_other && record.applied == agent.applied {
        return Ok(());
    }
    // With no directive, the next attachment gives the conversation its window again.
    if let Some(attachment) = attachment {
        connection.set_attachment(Attachment { directive: None, ..attachment });
    }
    let change = match other {
        None => ConversationChange::UseAgentsModel,
        Some(model) => {
            // First, so that it is taken back even after a crash.
            owner.update_record(|record| record.model = Some(model.clone())).await?;
            let settings = inner.definition.0.settings.to_json(model);
            ConversationChange::UseModel(model.clone(), hiding(settings, &agent.settings))
        }
    };
    connection.update_conversation(&record.letta_id, &change).await?;
    owner.update_record(|record| record.model = other.cloned()).await
}
