//! Where each kind of record lives. A key's type says what its entries hold.

use std::{fmt, marker::PhantomData};

use super::{
    journal::Entry,
    knowledge::{
        ContextEntry, CopyRecord, Dreamt, Erasure, LastErasure, MemoryIndex, Quotes, VectorEntry,
        Version,
    },
    operating::{Acted, Errand, HasFailed},
    records::{
        AgentRecord, ConversationRecord, Decided, Effect, Format, HandedTask, Intent, Parked,
        RunEntry, Settled, Spending, Swept, Unfinished,
    },
    waiting::{AlarmRecord, Consumer, Progress, ProviderHealth, Undelivered, Waiting},
};
use crate::{
    letta::client::AgentSpec,
    types::{
        ids::{AgentAddress, ConversationAddress, TurnKey, short_hash},
        operation::SentRequest,
    },
};

/// The key of a record of `T`s or, if it ends with `/`, the prefix of many.
pub(crate) struct Key<T>(String, PhantomData<fn() -> T>);

impl<T> Key<T> {
    pub(super) fn new(key: String) -> Self {
        Self(key, PhantomData)
    }

    pub(crate) fn as_str(&self) -> &str {
        &self.0
    }

    /// All but its table.
    pub(crate) fn path(&self) -> &str {
        self.0.split_once('/').map_or("", |(_, path)| path)
    }

    /// Where the same record lies while it is held.
    pub(crate) fn held(&self) -> Self {
        Self::new(format!("{HELD}{}", self.0))
    }

    pub(crate) fn released(&self) -> Self {
        Self::new(self.0.strip_prefix(HELD).unwrap_or(&self.0).to_owned())
    }

    /// The last segment.
    pub(crate) fn name(&self) -> &str {
        self.0.rsplit('/').next().unwrap_or_default()
    }
}

impl<T> fmt::Debug for Key<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.0)
    }
}

/// One kind of record, kept per agent and, below that, per conversation.
pub(crate) struct Table<T>(&'static str, PhantomData<fn() -> T>);

pub(crate) const AGENTS: Table<AgentRecord> = Table("agents", PhantomData);
pub(crate) const CONVERSATIONS: Table<ConversationRecord> = Table("conversations", PhantomData);
/// The journals of unsettled turns. Beside each conversation's lies its creation or fork intent.
pub(crate) const PENDING: Table<Entry> = Table("pending", PhantomData);
pub(crate) const SETTLED: Table<Settled> = Table("turns", PhantomData);
pub(crate) const UNFINISHED: Table<Unfinished> = Table("unfinished", PhantomData);
pub(crate) const PARKED: Table<Parked> = Table("approvals", PhantomData);
pub(crate) const DECIDED: Table<Decided> = Table("decisions", PhantomData);
pub(crate) const RUNS: Table<RunEntry> = Table("runs", PhantomData);
pub(crate) const TASKS: Table<HandedTask> = Table("tasks", PhantomData);
pub(crate) const EFFECTS: Table<Effect> = Table("effects", PhantomData);
pub(crate) const INBOX: Table<Waiting> = Table("inbox", PhantomData);
pub(crate) const PROGRESS: Table<Progress> = Table("progress", PhantomData);
/// Kept per consumer, and below that as the others are.
pub(crate) const OUTBOX: Table<Undelivered> = Table("outbox", PhantomData);
pub(crate) const CONSUMERS: Table<Consumer> = Table("consumers", PhantomData);
/// Kept per definition or consumer, and below that by time.
pub(crate) const ALARMS: Table<AlarmRecord> = Table("due", PhantomData);
pub(crate) const BUDGETS: Table<Spending> = Table("budgets", PhantomData);
/// Kept per provider.
pub(crate) const OUTAGES: Table<ProviderHealth> = Table("outages", PhantomData);

pub(crate) const SPECS: Table<AgentSpec> = Table("specs", PhantomData);
pub(crate) const VERSIONS: Table<Version> = Table("versions", PhantomData);
pub(crate) const MEMORY_INDEXES: Table<MemoryIndex> = Table("memory", PhantomData);
pub(crate) const VECTORS: Table<VectorEntry> = Table("vectors", PhantomData);
pub(crate) const QUOTES: Table<Quotes> = Table("quotes", PhantomData);
pub(crate) const DREAMS: Table<Dreamt> = Table("dreams", PhantomData);
pub(crate) const CONTEXTS: Table<ContextEntry> = Table("contexts", PhantomData);
/// Kept per remote server. A started server has its own in its home.
pub(crate) const COPIES: Table<CopyRecord> = Table("copies", PhantomData);
/// Kept under random names.
pub(crate) const ERASURES: Table<Erasure> = Table("erasing", PhantomData);

pub(crate) const FAILED: Table<HasFailed> = Table("failed", PhantomData);
/// A record for each turn, under an expiring name that ends with the turn's.
pub(crate) const REQUESTS: Table<SentRequest> = Table("requests", PhantomData);
/// Kept under expiring names.
pub(crate) const ERRANDS: Table<Errand> = Table("errands", PhantomData);
pub(crate) const ACTIONS: Table<Acted> = Table("actions", PhantomData);

/// Begins the name of a table whose records were imported, and wait for the host to release them.
const HELD: &str = "held-";
pub(crate) const INTENT_NAME: &str = "intent";

impl<T> Table<T> {
    /// For records whose type belongs to a later module.
    pub(crate) const fn new(name: &'static str) -> Self {
        Self(name, PhantomData)
    }

    pub(crate) fn all(&self) -> Key<T> {
        Key::new(format!("{}/", self.0))
    }

    /// By a path below the table, whose segments are known to be valid.
    pub(crate) fn at(&self, path: &str) -> Key<T> {
        Key::new(format!("{}/{path}", self.0))
    }

    pub(crate) fn of_agent(&self, agent: &AgentAddress) -> Key<T> {
        self.named(agent, "")
    }

    pub(crate) fn named(&self, agent: &AgentAddress, name: &str) -> Key<T> {
        Key::new(format!("{}/{}/{name}", self.0, agent.path()))
    }

    pub(crate) fn of_conversation(&self, conversation: &ConversationAddress) -> Key<T> {
        Key::new(format!("{}/{}/", self.0, conversation.path()))
    }

    pub(crate) fn of_turn(&self, conversation: &ConversationAddress, turn: &TurnKey) -> Key<T> {
        Key::new(format!("{}/{}/{}", self.0, conversation.path(), turn.file_name()))
    }
}

impl Key<Entry> {
    /// The [path](ConversationAddress::path) of its conversation. An agent's own intent has none.
    pub(crate) fn conversation_path(&self) -> Option<&str> {
        let (path, _name) = self.0.split_once('/')?.1.rsplit_once('/')?;
        path.contains('/').then_some(path)
    }
}

pub(crate) fn agent(agent: &AgentAddress) -> Key<AgentRecord> {
    Key::new(AGENTS.all().0 + &agent.path())
}

pub(crate) fn agent_intent(agent: &AgentAddress) -> Key<Intent> {
    Key::new(PENDING.named(agent, INTENT_NAME).0)
}

pub(crate) fn conversation(conversation: &ConversationAddress) -> Key<ConversationRecord> {
    CONVERSATIONS.named(&conversation.agent, &short_hash(conversation.key.as_str()))
}

/// The same by the conversation's [path](ConversationAddress::path).
pub(crate) fn conversation_at(path: &str) -> Key<ConversationRecord> {
    Key::new(CONVERSATIONS.all().0 + path)
}

pub(crate) fn conversation_intent(conversation: &ConversationAddress) -> Key<Intent> {
    Key::new(PENDING.of_conversation(conversation).0 + INTENT_NAME)
}

/// The name of the lease of the conversation at this path.
pub(crate) fn conversation_lease(path: &str) -> String {
    format!("conversation/{path}")
}

pub(crate) fn task(caller: &ConversationAddress, task: &HandedTask) -> Key<HandedTask> {
    TASKS.at(&format!("{}/{}", caller.path(), short_hash(&task.address.path())))
}

pub(crate) fn swept() -> Key<Swept> {
    Key::new("swept".to_owned())
}

pub(crate) fn format() -> Key<Format> {
    Key::new("format".to_owned())
}

pub(crate) fn last_erasure() -> Key<LastErasure> {
    Key::new("erased".to_owned())
}
