//! Creating, changing and reading conversations.

use std::{collections::HashSet, time::SystemTime};

use serde::Deserialize;
use serde_json::{Map, Value, json};

use super::{Tagged, entries, field, large::SHRINK, refusal::Subject};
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
    util::{boxed, threads::blocking},
};

const ALL: usize = 1_000_000;
const MAX_PAGE: usize = 4_096;
const MAX_PAGES: usize = 10_000;

/// A conversation as Letta reports it.
#[derive(Deserialize)]
pub(crate) struct LettaConversation {
    pub id: LettaConversationId,
    pub agent_id: Option<LettaAgentId>,
    #[serde(rename = "summary")]
    pub title: Option<String>,
    /// A model of its own, which wins over the agent's.
    pub model: Option<String>,
    #[serde(default)]
    pub model_settings: Value,
    pub(super) context_window_limit: Option<u64>,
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
    /// Gives it a model of its own. A setting that this leaves out is the model's default, or else
    /// the agent's.
    UseModel(String, Map<String, Value>),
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
    /// All of an agent's conversations, newest activity first. They come at once if Letta will send so
    /// many, since its order changes between pages.
    pub(crate) async fn list_conversations(
        &self,
        agent: &LettaAgentId,
    ) -> Result<Vec<LettaConversation>> {
        let mut limit = ALL;
        let mut page = self.conversations_after(agent, None, &mut limit).await?;
        if limit == ALL {
            return Ok(page);
        }
        let mut all = Vec::new();
        for _ in 0..MAX_PAGES {
            let Some(last) = page.last().map(|last| last.id.clone()) else {
                // Those that were active meanwhile have moved to the front.
                let front = self.conversations_after(agent, None, &mut limit).await?;
                let mut seen = HashSet::new();
                let all = front.into_iter().chain(all);
                return Ok(all.filter(|it| seen.insert(it.id.to_string())).collect());
            };
            all.append(&mut page);
            page = self.conversations_after(agent, Some(&last), &mut limit).await?;
        }
        Err(too_many())
    }

    /// Lowers `limit` until Letta sends the page.
    #[boxed]
    async fn conversations_after(
        &self,
        agent: &LettaAgentId,
        cursor: Option<&LettaConversationId>,
        limit: &mut usize,
    ) -> Result<Vec<LettaConversation>> {
        while *limit > 0 {
            let mut query = json!({"agent_id": agent, "limit": limit});
            cursor.into_iter().for_each(|cursor| query["after"] = json!(cursor));
            let list = json!({"type": "conversation_list", "query": query});
            if let Some(listed) = self.request_list(list, true).await? {
                return blocking(move || {
                    let listed = serde_json::from_str(&listed).map_err(|error| {
                        let message = "Letta's list of conversations can't be read; try again";
                        Error::new(ErrorKind::Server, message).with_source(error)
                    })?;
                    Ok(entries(listed, "conversations"))
                })
                .await;
            }
            *limit = MAX_PAGE.min(*limit / SHRINK);
        }
        Err(too_many())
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
        field(self.create(create).await?, "conversation")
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

    async fn fork(&self, from: &Scope, command: Value) -> Result<LettaConversation> {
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
            ConversationChange::UseModel(model, settings) => {
                json!({"model": model, "model_settings": settings})
            }
        };
        let update = json!({"type": "conversation_update", "conversation_id": id, "body": body});
        self.request(update).await.map(drop)
    }
}

fn too_many() -> Error {
    let message = "the agent's conversations are too many or too large for Letta to list";
    Error::new(ErrorKind::Server, message)
}

/// A command about one conversation. It names the agent too, since every agent has a `default`.
fn scoped(kind: &str, scope: &Scope) -> Value {
    let body = json!({"agent_id": scope.agent_id});
    json!({"type": kind, "conversation_id": scope.conversation_id, "body": body})
}
