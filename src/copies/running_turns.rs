//! Lets the turns that are running keep their model when their agent gets another.

use serde_json::{Map, Value};

use crate::{
    letta::{client::ConversationChange, connection::Connection},
    store::state::{
        State,
        keys::{self, INTENT_NAME, PENDING},
        knowledge::CopyRecord,
    },
    types::{
        error::{ErrorKind, Result},
        ids::AgentAddress,
    },
};

/// Has the turns that are running, on any replica, keep `model` when their agent gets another with
/// `new_settings`. `agent` is the copy as it was. Each conversation's next turn takes that back.
pub(super) async fn keep_model(
    state: &State,
    connection: &Connection,
    address: &AgentAddress,
    agent: &CopyRecord,
    model: &str,
    new_settings: &Map<String, Value>,
) -> Result<()> {
    let journals = state.list(&PENDING.of_agent(address)).await?;
    let journals = journals.iter().filter(|key| key.name() != INTENT_NAME);
    let mut paths: Vec<_> = journals.filter_map(|key| key.conversation_path()).collect();
    paths.dedup();
    for path in paths {
        let record = state.get_unless_damaged(&keys::conversation_at(path)).await?;
        let Some(record) =
            record.filter(|record| record.has_copy() && record.applied == agent.applied)
        else {
            continue;
        };
        let found = match connection.retrieve_conversation(&agent.id, &record.letta_id).await {
            Err(error) if error.kind() == ErrorKind::NotFound => continue,
            found => found?,
        };
        let is_own = found.agent_id.as_ref() == Some(&agent.id)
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
pub(crate) fn hiding(
    mut settings: Map<String, Value>,
    agents: &Map<String, Value>,
) -> Map<String, Value> {
    for name in agents.keys() {
        settings.entry(name).or_insert(Value::Null);
    }
    settings
}
