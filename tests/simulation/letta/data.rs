//! What the stand-in keeps through a restart, and the commands that only read or change that.

use std::collections::BTreeMap;

use letta_agent::testing::ScriptedModel;
use serde_json::{Value, json};

use super::{list, text};
use crate::machine::{now, time_of_day};

#[derive(Default)]
pub struct Data {
    agents: BTreeMap<String, Agent>,
    pub conversations: BTreeMap<String, Conversation>,
    /// The URL of each connected provider.
    providers: BTreeMap<String, Value>,
    last_id: u64,
    last_conversation: u64,
}

struct Agent {
    fields: Value,
    memory: Files,
    /// Oldest first, each with its hash and the file that it changed.
    commits: Vec<(String, String, Files)>,
    dreaming: Value,
}

type Files = BTreeMap<String, String>;

impl Agent {
    /// Says whether that made a commit.
    fn change(&mut self, path: &str, content: Option<&str>) -> bool {
        let old = match content {
            Some(content) => self.memory.insert(path.to_owned(), content.to_owned()),
            None => self.memory.remove(path),
        };
        let hash = format!("{}-{}", text(&self.fields["id"]), self.commits.len());
        let commit =
            (old.as_deref() != content).then(|| (hash, path.to_owned(), self.memory.clone()));
        commit.map(|commit| self.commits.push(commit)).is_some()
    }

    fn commit(&self, name: &Value) -> Result<&(String, String, Files), String> {
        let found = self.commits.iter().rfind(|(hash, ..)| name == hash || name == "HEAD");
        found.ok_or_else(|| format!("bad revision {name}"))
    }
}

pub struct Conversation {
    fields: Value,
    /// The instructions and the memory, as they were when it was last compiled.
    pub prompt: String,
    pub records: Vec<Record>,
    /// The inputs that came with a `client_message_id`, each with whether it is done with.
    pub ledger: Vec<(Input, bool)>,
}

#[derive(Clone)]
pub struct Input {
    pub id: String,
    pub parts: Vec<String>,
}

#[derive(Clone)]
pub struct Record {
    date: String,
    pub body: Body,
}

#[derive(Clone, Debug)]
pub enum Body {
    User { otid: String, parts: Vec<String> },
    Assistant(String),
    Call(ToolUse),
    Result { call_id: String, output: String },
}

#[derive(Clone, Debug)]
pub struct ToolUse {
    pub id: String,
    pub name: String,
    pub arguments: Value,
}

impl Body {
    pub fn mentions(&self, words: &str) -> bool {
        match self {
            Self::User { parts, .. } => parts.iter().any(|part| part.contains(words)),
            Self::Assistant(text) | Self::Result { output: text, .. } => text.contains(words),
            Self::Call(call) => call.arguments.to_string().contains(words),
        }
    }

    pub fn to_json(&self) -> Value {
        let part = |text: &String| json!({"type": "text", "text": text});
        match self {
            Self::User { otid, parts } => {
                let content = Vec::from_iter(parts.iter().map(part));
                json!({"message_type": "user_message", "otid": otid, "content": content})
            }
            Self::Assistant(text) => {
                json!({"message_type": "assistant_message", "content": [part(text)]})
            }
            Self::Call(ToolUse { id, name, arguments }) => {
                let call =
                    json!({"tool_call_id": id, "name": name, "arguments": arguments.to_string()});
                json!({"message_type": "approval_request_message", "tool_call": call})
            }
            Self::Result { call_id, output } => json!({
                "message_type": "tool_return_message",
                "tool_call_id": call_id,
                "status": "success",
                "tool_return": output,
            }),
        }
    }
}

fn date() -> String {
    jiff::Timestamp::try_from(time_of_day(now())).unwrap().to_string()
}

fn record_id(index: usize) -> String {
    format!("ui-msg-{}", index + 1)
}

fn merge(fields: &mut Value, changes: &Value) {
    fields.as_object_mut().unwrap().extend(changes.as_object().unwrap().clone());
}

impl Conversation {
    pub fn agent_id(&self) -> &Value {
        &self.fields["agent_id"]
    }

    pub fn push(&mut self, body: Body) {
        let date = date();
        self.fields["last_message_at"] = date.as_str().into();
        self.records.push(Record { date, body });
    }

    fn position(&self, id: &Value) -> Option<usize> {
        (0..self.records.len()).find(|index| *id == record_id(*index))
    }

    fn page(&self, query: &Value) -> Value {
        let end = self.position(&query["before"]).unwrap_or(self.records.len());
        let limit = query["limit"].as_u64().unwrap_or(50) as usize;
        let (mut indices, has_more) = match query["order"] == "asc" {
            true => (Vec::from_iter(0..end.min(limit)), false),
            false => (Vec::from_iter(end.saturating_sub(limit)..end), end > limit),
        };
        let oldest = indices.first().copied().map(record_id);
        if query["order"] != "asc" {
            indices.reverse();
        }
        let row = |index: usize| {
            let Record { date, body } = &self.records[index];
            let mut row = body.to_json();
            (row["id"], row["date"]) = (record_id(index).into(), date.as_str().into());
            row
        };
        let messages = Vec::from_iter(indices.into_iter().map(row));
        json!({"messages": messages, "next_before": oldest, "has_more": has_more})
    }
}

impl Data {
    /// The ids of conversations are given out again, but those of agents are random in real Letta.
    pub fn lose_all(&mut self) {
        *self = Self { last_id: self.last_id, ..Self::default() };
    }

    pub fn mentions(&self, words: &str) -> bool {
        let mut files = self.agents.values().flat_map(|agent| agent.memory.values());
        let mut records = self.conversations.values().flat_map(|it| &it.records);
        files.any(|file| file.contains(words)) || records.any(|it| it.body.mentions(words))
    }

    /// The conversation's own model, or else its agent's.
    pub fn model_of<'a>(&'a self, conversation: &'a Conversation) -> &'a str {
        let agents = || text(&self.agents[text(conversation.agent_id())].fields["model"]);
        conversation.fields["model"].as_str().unwrap_or_else(agents)
    }

    fn agent(&mut self, id: &Value) -> Result<&mut Agent, String> {
        self.agents.get_mut(text(id)).ok_or_else(|| format!("Agent {id} not found"))
    }

    pub fn conversation(&mut self, id: &Value) -> Result<&mut Conversation, String> {
        self.conversations.get_mut(text(id)).ok_or_else(|| format!("Conversation {id} not found"))
    }

    fn compile(&mut self, agent: &Value) -> Result<String, String> {
        let Agent { fields, memory, .. } = self.agent(agent)?;
        let files = memory.iter().filter(|(path, _)| !path.contains('/'));
        Ok(files.fold(text(&fields["system"]).to_owned(), |prompt, (_, file)| prompt + "\n" + file))
    }

    fn create_conversation(&mut self, body: &Value, records: Vec<Record>) -> Result<Value, String> {
        let prompt = self.compile(&body["agent_id"])?;
        self.last_conversation += 1;
        let id = format!("local-conv-{}", self.last_conversation);
        let mut fields = json!({"id": id, "archived": false, "created_at": date()});
        merge(&mut fields, body);
        let answer = json!({"conversation": fields});
        self.conversations.insert(id, Conversation { fields, prompt, records, ledger: Vec::new() });
        Ok(answer)
    }

    fn create_agent(&mut self, body: &Value) -> Value {
        self.last_id += 1;
        let id = format!("agent-local-{}", self.last_id);
        let mut fields = body.clone();
        fields["tags"] = [list(&body["tags"]), &["git-memory-enabled".into()]].concat().into();
        let given = json!({"id": id, "last_run_completion": date(), "llm_config": {"context_window": 128_000}});
        merge(&mut fields, &given);
        let answer = json!({"agent": fields});
        let dreaming = json!({"trigger": "step-count", "step_count": 25});
        let mut agent = Agent { fields, memory: Files::new(), commits: Vec::new(), dreaming };
        agent.change("MEMORY.md", Some("# Memory\n"));
        self.agents.insert(id, agent);
        answer
    }

    pub fn command(&mut self, command: &Value) -> Result<Value, String> {
        let (agent, conversation) = (&command["agent_id"], &command["conversation_id"]);
        let (body, query, path) = (&command["body"], &command["query"], text(&command["path"]));
        Ok(match text(&command["type"]) {
            "list_models" => {
                json!({"available_handles": [ScriptedModel::MODEL, ScriptedModel::OTHER_MODEL]})
            }
            "connect_provider" => {
                let url = command["fields"]["baseUrl"].clone();
                self.providers.insert(text(&command["provider_id"]).to_owned(), url);
                json!({})
            }
            "list_connect_providers" => {
                let entry = |(name, url)| json!({"connected_providers": [{"provider_name": name, "auth_type": "api", "base_url": url}]});
                json!({"providers": Vec::from_iter(self.providers.iter().map(entry))})
            }
            "agent_create" => self.create_agent(body),
            "agent_retrieve" | "enable_memfs" => json!({"agent": self.agent(agent)?.fields}),
            "agent_update" => {
                merge(&mut self.agent(agent)?.fields, body);
                json!({})
            }
            "agent_list" => {
                let has_tags = |fields: &&Value| {
                    list(&query["tags"]).iter().all(|tag| list(&fields["tags"]).contains(tag))
                };
                let all = self.agents.values().map(|agent| &agent.fields);
                json!({"agents": Vec::from_iter(all.filter(has_tags))})
            }
            "agent_delete" => {
                self.agent(agent)?;
                self.agents.remove(text(agent));
                self.conversations.retain(|_, conversation| conversation.agent_id() != agent);
                json!({})
            }
            "get_reflection_settings" | "set_reflection_settings" => {
                let dreaming = &mut self.agent(&command["runtime"]["agent_id"])?.dreaming;
                command.get("settings").inspect(|settings| merge(dreaming, settings));
                json!({"reflection_settings": dreaming})
            }
            "read_memory_file" => {
                let missing = || format!("ENOENT: no such file or directory, open '{path}'");
                json!({"content": self.agent(agent)?.memory.get(path).ok_or_else(missing)?})
            }
            "memory_file_at_ref" => {
                let (_, _, files) = self.agent(agent)?.commit(&command["ref"])?;
                json!({"content": files.get(text(&command["file_path"])).ok_or("no such path")?})
            }
            "write_memory_file" | "delete_memory_file" => {
                json!({"committed": self.agent(agent)?.change(path, command["content"].as_str())})
            }
            "list_memory" => {
                let entry = |path| json!({"relative_path": path});
                json!({"entries": Vec::from_iter(self.agent(agent)?.memory.keys().map(entry))})
            }
            "memory_history" => {
                let commits = self.agent(agent)?.commits.iter().rev();
                let commits = commits.take(command["limit"].as_u64().unwrap() as usize);
                json!({"commits": Vec::from_iter(commits.map(|(hash, ..)| json!({"sha": hash})))})
            }
            "memory_commit_diff" => {
                let (_, path, files) = self.agent(agent)?.commit(&command["sha"])?;
                let deleted =
                    if files.contains_key(path) { "" } else { "deleted file mode 100644\n" };
                json!({"diff": format!("diff --git a/{path} b/{path}\n{deleted}")})
            }
            "conversation_create" => self.create_conversation(body, Vec::new())?,
            "conversation_retrieve" => {
                json!({"conversation": self.conversation(conversation)?.fields})
            }
            "conversation_update" => {
                merge(&mut self.conversation(conversation)?.fields, body);
                json!({})
            }
            "conversation_list" => {
                let all = self.conversations.values().map(|it| &it.fields);
                let wanted =
                    |it: &&Value| query.get("agent_id").is_none_or(|id| it["agent_id"] == *id);
                json!({"conversations": Vec::from_iter(all.filter(wanted))})
            }
            "conversation_recompile" => {
                let prompt = self.compile(&body["agent_id"])?;
                self.conversation(conversation)?.prompt = prompt;
                json!({})
            }
            "conversation_fork" => {
                let source = self.conversation(conversation)?;
                let end = match body.get("message_id") {
                    Some(id) => source.position(id).ok_or("Message not found")? + 1,
                    None => source.records.len(),
                };
                let (records, body) = (
                    source.records[..end].to_vec(),
                    json!({"agent_id": source.agent_id(), "model": source.fields["model"]}),
                );
                let made = self.create_conversation(&body, records)?;
                json!({"conversation": {"id": made["conversation"]["id"]}})
            }
            "conversation_messages_list" => self.conversation(conversation)?.page(query),
            other => panic!("the stand-in lacks `{other}`; add it, and a contract test of it"),
        })
    }
}
