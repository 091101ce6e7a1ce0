//! Creating, changing and deleting agents.

use serde::Deserialize;
use serde_json::{Map, Value, json};

use super::{Tagged, entries, field};
use crate::{
    letta::{
        connection::Connection,
        process::repair::REMADE_NAME,
        protocol::{command::Scope, settings::THINKING, summary},
    },
    types::{
        error::{Error, ErrorKind, Result},
        ids::{LettaAgentId, json_hash},
        settings::{Dreaming, ModelSettings},
    },
};

pub(crate) const MEMFS_TAG: &str = "git-memory-enabled";

/// The fields of a Letta agent that a definition decides.
pub(crate) struct AgentSpec {
    body: Value,
    pub settings: Map<String, Value>,
    sets_summary_prompt: bool,
}

/// An agent as Letta reports it.
#[derive(Deserialize)]
pub(crate) struct LettaAgent {
    pub id: LettaAgentId,
    name: Option<String>,
    pub model: Option<String>,
    #[serde(default)]
    llm_config: Value,
    #[serde(default)]
    compaction_settings: Value,
    tags: Option<Vec<String>>,
    created_at: Option<String>,
    last_run_completion: Option<String>,
}

impl AgentSpec {
    pub(crate) fn new(name: &str, model: &str, system: &str, settings: &ModelSettings) -> Self {
        let settings = settings.to_json(model);
        let body =
            json!({"name": name, "model": model, "system": system, "model_settings": settings});
        Self { body, settings, sets_summary_prompt: true }
    }

    /// The digest is stored, so it must never change for the same definition: that would put the
    /// definition's prompt over an adopted agent's own. Thinking is left out, and compared apart.
    pub(crate) fn digest(&self) -> String {
        let mut body = self.body.clone();
        body["model_settings"].as_object_mut().map(|settings| settings.remove(THINKING));
        json_hash(body)
    }

    /// What Letta is sent.
    fn fields(&self) -> Value {
        let mut body = self.body.clone();
        if self.sets_summary_prompt {
            body["compaction_settings"] = json!({"prompt": summary::PROMPT});
        }
        body
    }

    pub(crate) fn thinks_as(&self, applied: &Map<String, Value>) -> bool {
        applied.get(THINKING) == self.settings.get(THINKING)
    }

    /// What an agent with this digest may still lack, leaving its name, model, instructions and
    /// own way of compacting as they are.
    pub(crate) fn beyond_digest(&self, agent: &LettaAgent, applied: &Map<String, Value>) -> Self {
        let body = match self.thinks_as(applied) {
            true => json!({}),
            false => json!({"model_settings": self.settings}),
        };
        let sets_summary_prompt = agent.compaction_settings.is_null();
        Self { body, settings: self.settings.clone(), sets_summary_prompt }
    }
}

impl LettaAgent {
    fn has_tag(&self, tag: &str) -> bool {
        self.tags.iter().flatten().any(|known| known == tag)
    }

    /// Whether healing had nothing to restore it from, and so made a blank one under its id.
    pub(crate) fn was_remade(&self) -> bool {
        self.name.as_deref() == Some(REMADE_NAME)
    }

    /// The tokens that Letta keeps its conversations within.
    pub(crate) fn context_window(&self) -> Option<usize> {
        self.llm_config["context_window"].as_u64()?.try_into().ok()
    }

    pub(crate) fn has_memfs(&self) -> bool {
        self.has_tag(MEMFS_TAG)
    }
}

impl Connection {
    pub(crate) async fn retrieve_agent(&self, id: &LettaAgentId) -> Result<LettaAgent> {
        field(self.request(json!({"type": "agent_retrieve", "agent_id": id})).await?, "agent")
    }

    /// Creates an agent that has none of Letta's own tools.
    pub(crate) async fn create_agent(&self, spec: &AgentSpec, tag: &str) -> Result<LettaAgent> {
        let mut body = spec.fields();
        (body["tags"], body["tools"], body["include_base_tools"]) =
            (json!([tag]), json!([]), json!(false));
        field(self.request(json!({"type": "agent_create", "body": body})).await?, "agent")
    }

    /// Applies `spec`. Letta merges settings, so those of `earlier` that it lacks are reset.
    pub(crate) async fn update_agent(
        &self,
        id: &LettaAgentId,
        spec: &AgentSpec,
        earlier: &Map<String, Value>,
    ) -> Result<()> {
        let mut body = spec.fields();
        for dropped in earlier.keys().filter(|name| !spec.settings.contains_key(*name)) {
            body["model_settings"][dropped] = Value::Null;
        }
        self.request(json!({"type": "agent_update", "agent_id": id, "body": body})).await.map(drop)
    }

    pub(crate) async fn delete_agent(&self, id: &LettaAgentId) -> Result<()> {
        self.request(json!({"type": "agent_delete", "agent_id": id})).await.map(drop)
    }

    pub(crate) async fn enable_memfs(&self, id: &LettaAgentId) -> Result<()> {
        self.request(json!({"type": "enable_memfs", "agent_id": id})).await.map(drop)
    }

    pub(crate) async fn find_agent(&self, tag: &str) -> Result<Option<Tagged<LettaAgentId>>> {
        let list = json!({"type": "agent_list", "query": {"tags": [tag], "limit": 1000}});
        let mut agents: Vec<LettaAgent> = entries(self.request(list).await?, "agents");
        agents.retain(|agent| agent.has_tag(tag));
        // A local agent has no creation time, but until it has run, the other field holds it.
        agents.sort_by_key(|agent| agent.created_at.clone().or(agent.last_run_completion.clone()));
        Ok(Tagged::of(agents.into_iter().map(|agent| agent.id).collect(), |id| id.to_string()))
    }

    async fn reflection_settings(&self, scope: &Scope) -> Result<Value> {
        let read = json!({"type": "get_reflection_settings", "runtime": scope});
        field(self.request(read).await?, "reflection_settings")
    }

    pub(crate) async fn dreams_as(&self, scope: &Scope, wanted: Dreaming) -> Result<bool> {
        Ok(wanted.matches(&self.reflection_settings(scope).await?))
    }

    /// Sets an agent's dreaming in the home's settings or the project's, and checks that it holds.
    /// This also changes the default of the agents that have no setting of their own.
    pub(crate) async fn set_dreaming(
        &self,
        scope: &Scope,
        wanted: Dreaming,
        in_home: bool,
    ) -> Result<()> {
        let (place, settings) =
            (if in_home { "global" } else { "local_project" }, wanted.to_json());
        let set = json!({"type": "set_reflection_settings", "runtime": scope, "scope": place, "settings": settings});
        self.request(set).await?;
        let reported = self.reflection_settings(scope).await?;
        if wanted.matches(&reported) {
            return Ok(());
        }
        let message = format!(
            "Letta's dreaming is {} and not {} as defined; remove the reflection settings from \
             .letta/settings.local.json in the working directory",
            reported["trigger"], settings["trigger"]
        );
        Err(Error::new(ErrorKind::InvalidConfig, message))
    }
}
