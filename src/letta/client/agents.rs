//! Creating, changing and deleting agents.

use serde::{Deserialize, Serialize};
use serde_json::{Map, Value, json};

use super::{Tagged, entries, field};
use crate::{
    letta::{
        connection::Connection,
        process::files::REMADE_NAME,
        protocol::{command::Scope, note::MEMORY_IS_LASTING, settings::THINKING, summary},
    },
    types::{
        error::{Error, ErrorKind, Result},
        ids::{LettaAgentId, json_hash, random_id},
        settings::ModelSettings,
    },
};

pub(crate) const MEMFS_TAG: &str = "git-memory-enabled";

/// Begins the tag of each agent and conversation that the crate makes.
const CREATION_TAG: &str = "letta-agent:";

/// What stored digests have in place of [`MEMORY_IS_LASTING`].
const MEMORY_IN_DIGEST: &str =
    "\n\nYou have a lasting memory of Markdown files, shared by all your conversations. ";

pub(crate) fn new_creation_tag() -> String {
    format!("{CREATION_TAG}{}", random_id())
}

/// All that it takes to make a Letta agent, in the form that Letta is sent.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct AgentSpec {
    name: String,
    pub model: Option<String>,
    system: String,
    pub model_settings: Map<String, Value>,
    #[serde(default, skip_serializing_if = "Value::is_null")]
    compaction_settings: Value,
}

/// An agent as Letta reports it.
#[derive(Deserialize)]
pub(crate) struct LettaAgent {
    pub id: LettaAgentId,
    name: Option<String>,
    pub model: Option<String>,
    system: Option<String>,
    #[serde(default)]
    model_settings: Value,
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
        Self {
            name: name.to_owned(),
            model: Some(model.to_owned()),
            system: system.to_owned(),
            model_settings: settings.to_json(model),
            compaction_settings: json!({"prompt": summary::PROMPT}),
        }
    }

    /// Tells one definition from another. It is stored, so it must never change for the same one: that
    /// would put the definition's prompt over an adopted agent's own. Thinking is compared apart.
    pub(crate) fn definition_digest(&self) -> String {
        let (Self { name, model, system, .. }, mut settings) = (self, self.model_settings.clone());
        settings.remove(THINKING);
        let system = system.replace(MEMORY_IS_LASTING, MEMORY_IN_DIGEST);
        json_hash(
            json!({"name": name, "model": model, "system": system, "model_settings": settings}),
        )
    }

    /// A digest of every field.
    pub(crate) fn digest(&self) -> String {
        json_hash(json!(self))
    }

    pub(crate) fn thinks_as(&self, applied: &Map<String, Value>) -> bool {
        applied.get(THINKING) == self.model_settings.get(THINKING)
    }

    /// Adds to `own` what an agent with this definition's digest may still lack, and leaves its name,
    /// model, instructions and own way of compacting as they are.
    pub(crate) fn complete(&self, mut own: Self, applied: &Map<String, Value>) -> Self {
        if !self.thinks_as(applied) {
            own.model_settings.clone_from(&self.model_settings);
        }
        if own.compaction_settings.is_null() {
            own.compaction_settings.clone_from(&self.compaction_settings);
        }
        own
    }
}

impl LettaAgent {
    fn has_tag(&self, tag: &str) -> bool {
        self.tags.iter().flatten().any(|known| known == tag)
    }

    pub(crate) fn is_made_by_crate(&self) -> bool {
        self.tags.iter().flatten().any(|tag| tag.starts_with(CREATION_TAG))
    }

    pub(crate) fn spec(&self) -> AgentSpec {
        AgentSpec {
            name: self.name.clone().unwrap_or_default(),
            model: self.model.clone(),
            system: self.system.clone().unwrap_or_default(),
            model_settings: self.model_settings.as_object().cloned().unwrap_or_default(),
            compaction_settings: self.compaction_settings.clone(),
        }
    }

    pub(crate) fn has_instructions_of(&self, spec: &AgentSpec) -> bool {
        self.system.as_ref() == Some(&spec.system)
    }

    /// Whether its record was damaged, so that a blank one was made under its id.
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

    /// Sends a command that creates an agent or a conversation. Each starts many gits, for some of which
    /// Letta's one thread waits. Several at once would stall every turn.
    pub(super) async fn create(&self, command: Value) -> Result<Value> {
        const HOLD: std::time::Duration = std::time::Duration::from_secs(1);
        // Agents take turns, so that one with many new conversations holds up no other.
        let agent = command["body"]["agent_id"].as_str().unwrap_or_default().to_owned();
        self.creations.pace(agent, HOLD, self.request(command)).await
    }

    /// Creates an agent that has none of Letta's own tools.
    pub(crate) async fn create_agent(&self, spec: &AgentSpec, tag: &str) -> Result<LettaAgent> {
        let mut body = json!(spec);
        (body["tags"], body["tools"], body["include_base_tools"]) =
            (json!([tag]), json!([]), json!(false));
        field(self.create(json!({"type": "agent_create", "body": body})).await?, "agent")
    }

    /// Applies `spec`. Letta merges settings, so those of `earlier` that it lacks are reset.
    pub(crate) async fn update_agent(
        &self,
        id: &LettaAgentId,
        spec: &AgentSpec,
        earlier: &Map<String, Value>,
    ) -> Result<()> {
        let mut body = json!(spec);
        for dropped in earlier.keys().filter(|name| !spec.model_settings.contains_key(*name)) {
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

    /// Whether Letta's own dreaming is on.
    pub(crate) async fn dreams(&self, scope: &Scope) -> Result<bool> {
        let read = json!({"type": "get_reflection_settings", "runtime": scope});
        Ok(field::<Value>(self.request(read).await?, "reflection_settings")?["trigger"] != "off")
    }

    /// Turns that off in the home's settings or the project's, and checks that it holds. This also
    /// changes the default of the agents that have no setting of their own.
    pub(crate) async fn stop_dreaming(&self, scope: &Scope, in_home: bool) -> Result<()> {
        // Letta wants a number of steps even where they don't count.
        let settings = json!({"trigger": "off", "step_count": 25});
        let place = if in_home { "global" } else { "local_project" };
        let set = json!({"type": "set_reflection_settings", "runtime": scope, "scope": place, "settings": settings});
        self.request(set).await?;
        if !self.dreams(scope).await? {
            return Ok(());
        }
        let message = "Letta's own dreaming, which has an unrestricted shell, stays on; remove the \
                       reflection settings from .letta/settings.local.json in the working directory";
        Err(Error::new(ErrorKind::InvalidConfig, message))
    }
}
