//! Identifiers, and the digests that turn host keys into store names.

use std::fmt;

use serde::{Deserialize, Serialize};
use serde_json::Value;
use sha2::{Digest, Sha256};

use super::{
    error::{Error, Result},
    interaction::Origin,
};

const MAX_KEY_BYTES: usize = 256;

/// Stands for a definition's id in the records, prompts and audit trail of headless sessions.
pub(crate) const HEADLESS_AGENT: &str = "headless-letta-code";

/// The SHA-256 of `bytes` in lower-case hex.
pub(crate) fn sha256_hex(bytes: impl AsRef<[u8]>) -> String {
    hex(&Sha256::digest(bytes))
}

pub(crate) fn hex(bytes: &[u8]) -> String {
    let nibbles = bytes.iter().flat_map(|byte| [byte >> 4, byte & 0xf]);
    let mut hex = String::with_capacity(2 * bytes.len());
    hex.extend(nibbles.filter_map(|nibble| char::from_digit(nibble.into(), 16)));
    hex
}

/// 128 bits of SHA-256: a file name that is safe and distinct for any text.
pub(crate) fn short_hash(text: &str) -> String {
    let mut hex = sha256_hex(text);
    hex.truncate(32);
    hex
}

/// A digest that ignores the order of object keys, even under serde_json's `preserve_order`.
pub(crate) fn json_hash(mut value: Value) -> String {
    value.sort_all_objects();
    short_hash(&value.to_string())
}

pub(crate) fn random_id() -> String {
    #[cfg(feature = "testing")]
    if let Some(simulator) = super::simulator::current() {
        return format!("{:032x}", simulator.random());
    }
    uuid::Uuid::new_v4().simple().to_string()
}

/// Whether `id` is 1–64 of `a-z 0-9 -` with no `-` at either end.
pub(crate) fn is_logical_id(id: &str) -> bool {
    (1..=64).contains(&id.len())
        && id.bytes().all(|byte| matches!(byte, b'a'..=b'z' | b'0'..=b'9' | b'-'))
        && !id.starts_with('-')
        && !id.ends_with('-')
}

/// Whether every provider takes `name` for a tool: 1–64 of `A-Z a-z 0-9 _ -`.
pub(crate) fn is_tool_name(name: &str) -> bool {
    (1..=64).contains(&name.len())
        && name.bytes().all(|byte| byte.is_ascii_alphanumeric() || matches!(byte, b'_' | b'-'))
}

macro_rules! text_id {
    ($(#[$doc:meta])* $name:ident) => {
        $(#[$doc])*
        #[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
        #[serde(transparent)]
        pub(crate) struct $name(String);

        impl $name {
            pub(crate) fn as_str(&self) -> &str {
                &self.0
            }
        }

        impl fmt::Display for $name {
            fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                f.write_str(&self.0)
            }
        }
    };
}

macro_rules! host_key {
    ($(#[$doc:meta])* $name:ident, $what:literal) => {
        text_id!($(#[$doc])* $name);

        impl $name {
            pub(crate) fn new(key: &str) -> Result<Self> {
                check_key($what, key).map(|()| Self(key.to_owned()))
            }
        }
    };
}

fn check_key(what: &str, key: &str) -> Result<()> {
    if key.starts_with(DREAM_PREFIX) {
        return Err(Error::invalid_input(format!(
            "a key can't begin with {DREAM_PREFIX:?}; choose another"
        )));
    }
    if (1..=MAX_KEY_BYTES).contains(&key.len()) {
        return Ok(());
    }
    Err(Error::invalid_input(format!(
        "the {what} key has {} bytes; use 1 to {MAX_KEY_BYTES}",
        key.len()
    )))
}

host_key!(/** The host's name for one of its users. */ TenantKey, "tenant");
host_key!(/** The host's name for a conversation. */ ConversationKey, "conversation");
host_key!(/** The host's name for one piece of work in a conversation. */ TurnKey, "turn");

/// Begins the key of the hidden conversation in which another's dreams run.
const DREAM_PREFIX: &str = "letta-agent:dream:";

impl ConversationAddress {
    /// The conversation in which this one's dreams run.
    pub(crate) fn of_dreams(&self) -> Self {
        let key = ConversationKey(format!("{DREAM_PREFIX}{}", short_hash(self.key.as_str())));
        Self { agent: self.agent.clone(), key }
    }

    /// If dreams run in it, the path of the conversation that they read.
    pub(crate) fn dreamt_path(&self) -> Option<String> {
        let hash = self.key.0.strip_prefix(DREAM_PREFIX).filter(|hash| is_segment(hash))?;
        Some(format!("{}/{hash}", self.agent.path()))
    }

    pub(crate) fn is_for_dreams(&self) -> bool {
        self.dreamt_path().is_some()
    }

    /// What stands for it in the places of a search's hits.
    pub(crate) fn mark(&self) -> String {
        short_hash(self.key.as_str()).chars().take(12).collect()
    }
}

impl TurnKey {
    pub(crate) fn file_name(&self) -> String {
        short_hash(&self.0)
    }
}

text_id!(/** Letta's id of an agent. */ LettaAgentId);
text_id!(/** Letta's id of a conversation, which changes when it is forked. */ LettaConversationId);
text_id!(/** One attempt at a turn key. A key that was freed gets a new one. */ TurnId);

impl From<&str> for LettaAgentId {
    fn from(id: &str) -> Self {
        Self(id.to_owned())
    }
}

impl From<&str> for LettaConversationId {
    fn from(id: &str) -> Self {
        Self(id.to_owned())
    }
}

impl TurnId {
    pub(crate) fn random() -> Self {
        Self(random_id())
    }

    /// The same each time that a request is refused, as it is again after a crash.
    pub(crate) fn of_refusal(key: &TurnKey) -> Self {
        Self(key.file_name())
    }
}

/// Which agent: a definition's id, and the tenant if each has an agent of their own.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub(crate) struct AgentAddress {
    pub id: String,
    pub tenant: Option<TenantKey>,
}

impl AgentAddress {
    pub(crate) fn new(id: &str, tenant: Option<&str>) -> Result<Self> {
        if !is_logical_id(id) {
            return Err(Error::invalid_input(format!("{id:?} is not an agent definition's id")));
        }
        Ok(Self { id: id.to_owned(), tenant: tenant.map(TenantKey::new).transpose()? })
    }

    /// One segment of a store key.
    pub(crate) fn path(&self) -> String {
        agent_path(&self.id, self.tenant.as_ref().map(TenantKey::as_str))
    }

    pub(crate) fn tenant_key(&self) -> Option<String> {
        self.tenant.as_ref().map(TenantKey::to_string)
    }
}

pub(crate) fn agent_path(id: &str, tenant: Option<&str>) -> String {
    match tenant {
        Some(tenant) => format!("{id}_{}", short_hash(tenant)),
        None => id.to_owned(),
    }
}

/// Which conversation of which agent.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub(crate) struct ConversationAddress {
    pub agent: AgentAddress,
    pub key: ConversationKey,
}

/// An id for hosts that also says where its record is: a conversation's path, and a name in it.
pub(crate) fn located_id(path: &str, name: &str) -> String {
    format!("{}.{name}", path.replace('/', "."))
}

/// Undoes [`located_id`]. `None` for text from outside that wouldn't be safe in a store key.
pub(crate) fn locate(id: &str) -> Option<(String, &str)> {
    let parts: Vec<_> = id.splitn(3, '.').filter(|part| is_segment(part)).collect();
    let [agent, conversation, name] = parts[..] else { return None };
    Some((format!("{agent}/{conversation}"), name))
}

/// Whether it can be one segment of a store key.
pub(crate) fn is_segment(part: &str) -> bool {
    (1..=100).contains(&part.len())
        && part.bytes().all(|byte| matches!(byte, b'a'..=b'z' | b'0'..=b'9' | b'-' | b'_'))
}

/// Whether the agent at this path is the tenant's.
pub(crate) fn is_of_tenant(agent_path: &str, tenant: &TenantKey) -> bool {
    agent_path.split_once('_').is_some_and(|(_, hash)| hash == short_hash(tenant.as_str()))
}

/// The definition's id in the path of an agent or of a conversation.
pub(crate) fn definition_in(path: &str) -> &str {
    path.split(['_', '/']).next().unwrap_or(path)
}

impl ConversationAddress {
    pub(crate) fn origin(&self, turn: &str, context: Value) -> Origin {
        let (agent, tenant) = (self.agent.id.clone(), self.agent.tenant_key());
        Origin { agent, tenant, conversation: self.key.to_string(), turn: turn.to_owned(), context }
    }

    /// Two segments of a store key, which also name the conversation's transcript.
    pub(crate) fn path(&self) -> String {
        format!("{}/{}", self.agent.path(), short_hash(self.key.as_str()))
    }
}
