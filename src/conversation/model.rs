//! Has a conversation use the model that its turn asks for.
//!
//! A conversation has its agent's model, unless a hook or a fallback gives it another, or the agent's
//! changes in the middle of a turn.

use serde_json::{Map, Value};

use super::inner::AgentInner;
use crate::{
    letta::{
        client::ConversationChange,
        connection::{Attachment, Connection},
    },
    store::state::{
        State,
        keys::{self, INTENT_NAME, PENDING},
        records::AgentRecord,
    },
    turn::ConversationLease,
    types::error::{ErrorKind, Result},
};

/// Gives the conversation the model `other`, or else its agent's.
pub(super) async fn choose(
    inner: &AgentInner,
    owner: &ConversationLease,
    connection: &Connection,
    agent: &AgentRecord,
    other: Option<&String>,
) -> Result<()> {
    let record = owner.record().await?;
    let attachment = connection.attachment(&inner.scope(&record.letta_id));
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

/// Has the turns that are running, on any replica, keep `model` when their agent gets another with
/// `new_settings`. `agent` is as it was. Each conversation's next turn takes that back.
pub(crate) async fn keep_in_running_turns(
    state: &State,
    connection: &Connection,
    agent: &AgentRecord,
    model: &str,
    new_settings: &Map<String, Value>,
) -> Result<()> {
    let journals = state.list(&PENDING.of_agent(&agent.address)).await?;
    let journals = journals.iter().filter(|key| key.name() != INTENT_NAME);
    let mut paths: Vec<_> = journals.filter_map(|key| key.conversation_path()).collect();
    paths.dedup();
    for path in paths {
        let record = state.get_unless_damaged(&keys::conversation_at(path)).await?;
        let Some(record) = record.filter(|record| record.applied == agent.applied) else {
            continue;
        };
        let found = match connection.retrieve_conversation(&agent.letta_id, &record.letta_id).await
        {
            Err(error) if error.kind() == ErrorKind::NotFound => continue,
            found => found?,
        };
        let is_own = found.agent_id.as_ref() == Some(&agent.letta_id)
            && record.letta_created.is_none_or(|created| found.created() == Some(created));
        if is_own && found.model.is_none() {
            let mut settings = hiding(agent.settings.clone(), new_settings);
            settings.extend(found.model_settings.as_object().cloned().unwrap_or_default());
            let change = ConversationChange::UseModel(model.to_owned(), settings);
            connection.update_conversation(&record.letta_id, &change).await?;
        }
    }
    Ok(())
}

/// Letta lays a conversation's settings over its agent's, so those of the agent's are unset.
fn hiding(mut settings: Map<String, Value>, agents: &Map<String, Value>) -> Map<String, Value> {
    for name in agents.keys() {
        settings.entry(name).or_insert(Value::Null);
    }
    settings
}
