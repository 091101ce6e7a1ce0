//! Creating, changing and reading conversations.

use std::time::SystemTime;

use serde::Deserialize;
use serde_json::json;

use super::{
    Tagged, entries, field,
    refusal::{Subject, system_code},
};
use crate::{
    letta::{
        connection::Connection,
        protocol::{command::Scope, seal::Seal, summary},
    },
    types::{
        error::{Error, ErrorKind, Result},
        ids::{LettaAgentId, LettaConversationId},
        time,
    },
};

/// A conversation as Letta reports it.
#[derive(Deserialize)]
pub(crate) struct LettaConversation {
    pub id: LettaConversationId,
    pub agent_id: Option<LettaAgentId>,
    #[serde(rename = "summary")]
    pub title: Option<String>,
    /// A model of its own, which wins over the agent's.
    pub model: Option<String>,
    archived: Option<bool>,
    tags: Option<Vec<String>>,
    created_at: Option<String>,
    last_message_at: Option<String>,
}

pub(crate) enum ConversationChange {
    Title(String),
    Archived(bool),
    /// Drops a model of the conversation's own, which would win over the agent's.
    UseAgentsModel,
}

impl LettaConversation {
    pub(crate) fn has_tag(&self, tag: &str) -> bool {
        self.tags.iter().flatten().any(|known| known == tag)
    }

    pub(crate) fn is_archived(&self) -> bool {
        self.archived == Some(true)
    }

    /// Together with its agent, this tells it from any other that is later given its id.
    pub(crate) fn created(&self) -> Option<SystemTime> {
        self.created_at.as_deref().and_then(time::parse)
    }

    pub(crate) fn last_active(&self) -> Option<SystemTime> {
        self.last_message_at.as_deref().and_then(time::parse)
    }
}

impl Connection {
    /// All of an agent's conversations at once. Letta's paging is unreliable, and it has no cap.
    pub(crate) async fn list_conversations(
        &self,
        agent: &LettaAgentId,
    ) -> Result<Vec<LettaConversation>> {
        let query = json!({"agent_id": agent, "limit": 1_000_000});
        let listed = self.request(json!({"type": "conversation_list", "query": query})).await?;
        Ok(entries(listed, "conversations"))
    }

    pub(crate) async fn find_conversation(
        &self,
        agent: &LettaAgentId,
        tag: &str,
    ) -> Result<Option<Tagged<LettaConversation>>> {
        let mut found = self.list_conversations(agent).await?;
        found.retain(|conversation| conversation.has_tag(tag));
        found.sort_by(|a, b| a.created_at.cmp(&b.created_at));
        Ok(Tagged::of(found, |conversation| conversation.id.to_string()))
    }

    /// It is found whichever agent has it. `agent` is where to look for it if Letta refuses.
    pub(crate) async fn retrieve_conversation(
        &self,
        agent: &LettaAgentId,
        id: &LettaConversationId,
    ) -> Result<LettaConversation> {
        let retrieve = json!({"type": "conversation_retrieve", "conversation_id": id});
        let mut subject = Subject::of(&retrieve);
        subject.agent = Some(agent.to_string());
        field(self.explain(self.exchange(retrieve).await, subject).await?, "conversation")
    }

    pub(crate) async fn create_conversation(
        &self,
        agent: &LettaAgentId,
        tag: &str,
    ) -> Result<LettaConversation> {
        let body = json!({"agent_id": agent, "tags": [tag]});
        let create = json!({"type": "conversation_create", "body": body});
        field(self.request(create).await?, "conversation")
    }

    pub(crate) async fn fork_conversation(&self, from: &Scope) -> Result<LettaConversation> {
        self.fork(from, scoped("conversation_fork", from)).await
    }

    /// Copies the conversation up to and including the record `last`.
    pub(crate) async fn fork_conversation_at(
        &self,
        from: &Scope,
        last: &str,
    ) -> Result<LettaConversation> {
        let mut fork = scoped("conversation_fork", from);
        fork["body"]["message_id"] = last.into();
        self.fork(from, fork).await
    }

    async fn fork(&self, from: &Scope, command: serde_json::Value) -> Result<LettaConversation> {
        let forked = self.request(command).await?;
        // The answer holds only the id.
        let id = field::<LettaConversation>(forked, "conversation")?.id;
        self.retrieve_conversation(&from.agent_id, &id).await
    }

    pub(crate) async fn compact_conversation(
        &self,
        scope: &Scope,
        seal: Option<Seal>,
    ) -> Result<()> {
        let mut compact = scoped("conversation_compact", scope);
        if let Some(seal) = seal {
            let prompt = format!("{}{}", summary::PROMPT, seal.text());
            compact["body"]["compaction_settings"] = json!({"prompt": prompt});
        }
        self.request(compact).await.map(drop)
    }

    /// Builds the conversation's system prompt again, from the agent and its memory as they are.
    pub(crate) async fn recompile_conversation(&self, scope: &Scope) -> Result<()> {
        self.request(scoped("conversation_recompile", scope)).await.map(drop)
    }

    pub(crate) async fn update_conversation(
        &self,
        id: &LettaConversationId,
        change: &ConversationChange,
    ) -> Result<()> {
        let body = match change {
            ConversationChange::Title(title) => json!({"summary": title}),
            ConversationChange::Archived(archived) => json!({"archived": archived}),
            ConversationChange::UseAgentsModel => json!({"model": null, "model_settings": null}),
        };
        let update = json!({"type": "conversation_update", "conversation_id": id, "body": body});
        self.request(update).await.map(drop)
    }

    /// Whether the conversation has any record. Asking for the oldest makes Letta read them all, so
    /// the error is `Corrupt` if any of them is torn.
    pub(crate) async fn has_records(&self, id: &LettaConversationId) -> Result<bool> {
        let query = json!({"order": "asc", "limit": 1});
        let list =
            json!({"type": "conversation_messages_list", "conversation_id": id, "query": query});
        let listed = self.request(list).await.map_err(as_damage)?;
        Ok(!field::<Vec<serde::de::IgnoredAny>>(listed, "messages")?.is_empty())
    }

    /// The records before a cursor, newest first. They can be many, so they are left as text for
    /// [`RecordPage`](crate::letta::protocol::record::RecordPage) to parse off the async threads.
    pub(crate) async fn list_records(
        &self,
        id: &LettaConversationId,
        before: Option<&str>,
        limit: usize,
    ) -> Result<String> {
        let mut query = json!({"order": "desc", "limit": limit});
        if let Some(before) = before {
            query["before"] = before.into();
        }
        let list =
            json!({"type": "conversation_messages_list", "conversation_id": id, "query": query});
        self.request_text(list).await.map_err(as_damage)
    }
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

/// A command about one conversation. It names the agent too, since every agent has a `default`.
fn scoped(kind: &str, scope: &Scope) -> serde_json::Value {
    let body = json!({"agent_id": scope.agent_id});
    json!({"type": kind, "conversation_id": scope.conversation_id, "body": body})
}
