//! The stored schemas. A field may be added with a default; any other change needs a new version.

use std::{collections::BTreeMap, path::PathBuf, time::SystemTime};

use serde::{Deserialize, Serialize};
use serde_json::{Map, Value};

use crate::types::{
    approval::Resolution,
    budget::{Allowance, Bounds},
    ids::{
        AgentAddress, ConversationAddress, LettaAgentId, LettaConversationId, TurnId, TurnKey,
        short_hash,
    },
    interaction::Origin,
    message::{CallStatus, ToolCall},
    outcome::{Outcome, RunEnd},
    time,
    work::TurnCause,
};

/// The agent of a definition and perhaps a tenant.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct AgentRecord {
    pub address: AgentAddress,
    /// The id of its first copy in Letta. Its conversations and transcripts go by this for good,
    /// whatever id a later copy has.
    #[serde(rename = "letta_id")]
    pub identity: LettaAgentId,
    /// The kind of backend that the first copy was made on.
    pub backend: String,
    /// The name of its stored spec. Without one, the agent is only in Letta: it was just adopted, or is
    /// of format version 1.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub spec: Option<String>,
    /// A digest of the definition that was last applied to the agent.
    pub applied: String,
    /// Its model. Format version 1 didn't note it.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub model: Option<String>,
    /// The model settings of that definition.
    pub settings: Map<String, Value>,
    pub revision: u64,
    /// Other agents with the same creation tag.
    pub duplicates: Vec<String>,
    pub deleting: bool,
    /// The server that its turns run on, unless that is the runtime's first.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub server: Option<String>,
    /// Whether its prompt for summaries is settled: the crate's, or an adopted agent's own.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub has_summary_prompt: bool,
    /// Changes with each erasure. A copy that was made under another value is stale.
    #[serde(default, skip_serializing_if = "String::is_empty")]
    pub erasure: String,
    /// Set while an erasure rewrites what its conversations share.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub is_erasing: bool,
}

/// Where a conversation's messages are kept as the model sees them.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(crate) enum Context {
    /// Only in its copy, which may hold more than the transcript: it is adopted, or of format version 1.
    #[default]
    OnlyInLetta,
    /// In its copy, as on a remote server. Without that, a recap of the transcript has to do.
    InCopy,
    /// In the store under this name, up to the last completed turn.
    Stored(String),
}

/// Written before Letta is asked to make something, and deleted once the result is stored.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(crate) enum Intent {
    Create {
        tag: String,
        /// For an agent: the server that is asked, unless that is the runtime's first.
        #[serde(default, skip_serializing_if = "Option::is_none")]
        server: Option<String>,
    },
    Fork {
        from: LettaConversationId,
    },
}

/// Binds a conversation key to its Letta conversation, with what one turn hands on to the next.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct ConversationRecord {
    pub address: ConversationAddress,
    /// Its agent's identity.
    pub letta_agent: LettaAgentId,
    /// The id of its one current copy, on whichever server. It is empty if there is none.
    pub letta_id: LettaConversationId,
    /// The id that the host adopted it by, which a fork doesn't change.
    pub adopted_from: Option<LettaConversationId>,
    #[serde(with = "crate::types::time")]
    pub created: SystemTime,
    pub title: Option<String>,
    pub archived: bool,
    pub directory: Option<PathBuf>,
    #[serde(default)]
    pub context: Context,
    /// What its copy's system prompt was last compiled from.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub prompt: Option<String>,
    /// The agent's `applied` at that time.
    pub applied: String,
    /// When its last turn ended, to within a few seconds.
    #[serde(default, with = "crate::types::time::option", skip_serializing_if = "Option::is_none")]
    pub last_active: Option<SystemTime>,
    /// The id of its transcript's last turn, which may have yet to be written.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub last_turn: Option<String>,
    /// The model's steps since a dream was last called for.
    #[serde(default)]
    pub undreamt_steps: u64,
    /// The digests of the latest notes that the model has read or written, and isn't always shown.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub notes_read: Vec<String>,
    /// The id of the first message that its copy was restored with.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub restored_with: Option<String>,
    /// The id of the first turn that only the transcript has, as after an import. The next input tells
    /// the model of it and the later ones.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub untold_from: Option<String>,
    /// The latest erasures that it has been through.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub erasures: Vec<String>,
    /// Whether turns or inputs were imported for it, which are held until their release.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub may_have_held_work: bool,
    /// The model that Letta may have for it in place of the agent's: a fallback, or a hook's choice.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub model: Option<String>,
    pub health: Health,
    /// The inputs that were replaced before the model answered them, oldest first. The inbox's next
    /// turn brings them along.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub replaced: Vec<Replaced>,
    /// Calls of turns that didn't complete, which the model has yet to be told of.
    pub untold: Vec<ToolCall>,
    /// Fingerprints of calls whose effect is unknown.
    pub unknown: Vec<String>,
    /// The provider's latest call ids, to notice when it reuses one.
    pub call_ids: Vec<String>,
    /// Other conversations with the same creation tag.
    pub duplicates: Vec<String>,
    /// Set until its records are purged, which the next open finishes if need be.
    #[serde(default)]
    pub forgetting: bool,
    /// When Letta made the conversation that `letta_id` stood for. An earlier release didn't note it.
    #[serde(default, with = "crate::types::time::option", skip_serializing_if = "Option::is_none")]
    pub letta_created: Option<SystemTime>,
    /// In format version 1, the ids that it had before a fork or a rebuild. Later, that of a damaged copy
    /// which the store could not take in, and which stays until an erasure.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub former_ids: Vec<LettaConversationId>,
    /// Whether a turn has completed in it, so that it can't rightly be empty in Letta.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub has_history: bool,
    /// Whether Letta may have a picture among its messages.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub has_pictures: bool,
    /// Set from a rebuild until a turn has completed after it.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub restoring: bool,
    /// Whether a turn has failed since the last one that completed.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub has_failed: bool,
    /// Whether one that could resume has been interrupted since then.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub has_given_up: bool,
    /// What the next input's seal has to keep from the model.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub left_out: Vec<String>,
    /// Set from the moment that a rewind counts until all that it drops is gone.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub rewinding: Option<Rewinding>,
    /// How many rewinds have finished, by which other replicas notice one.
    #[serde(default)]
    pub rewinds: u64,
    /// The latest calls that had an effect in turns that were rewound.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub dropped_calls: Vec<ToolCall>,
    /// By the key of each of those, how many of the transcript's turns came before it.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub dropped_after: BTreeMap<String, usize>,
    /// The key of its last turn, if that failed or was interrupted.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub failed_turn: Option<TurnKey>,
    /// The latest long calls with their results, for a rewind that drops the turn that told of one.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub completed: Vec<ToolCall>,
}

/// The input of a turn that a [replacing](crate::Inbox::replacing) input cancelled.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct Replaced {
    pub turn: TurnId,
    /// As its journal had it.
    pub content: String,
    /// Whether its turn brought along those before it.
    pub has_earlier: bool,
}

/// What a rewind drops.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct Rewinding {
    /// The id of the turn before which the transcript ends.
    pub first_turn: String,
    /// The keys of the turns, and the ids of their parked calls.
    pub turns: Vec<String>,
    pub parked: Vec<String>,
    /// When the first of them began. Without it, their changes of memory stay.
    #[serde(default, with = "crate::types::time::option")]
    pub since: Option<SystemTime>,
}

impl ConversationRecord {
    /// False for what is left of a forgotten conversation, and for another agent's.
    pub(crate) fn lives_in(&self, agent: &LettaAgentId) -> bool {
        self.letta_agent == *agent && !self.forgetting
    }

    /// Names what a connection has proven: that this id stands for this key's conversation.
    pub(crate) fn proof_key(&self) -> String {
        proof_key(&self.address.path(), &self.letta_id, self.letta_created)
    }

    /// Goes on in another of Letta's conversations.
    pub(crate) fn move_to(&mut self, id: LettaConversationId, created: Option<SystemTime>) {
        (self.letta_id, self.letta_created, self.health) = (id, created, Health::Ready);
        (self.prompt, self.restored_with) = (None, None);
    }

    /// Makes every copy stale, so that the next use restores one.
    pub(crate) fn disown_copy(&mut self) {
        self.move_to("".into(), None);
    }

    pub(crate) fn has_copy(&self) -> bool {
        !self.letta_id.as_str().is_empty()
    }

    pub(crate) fn new(
        address: ConversationAddress,
        letta_agent: LettaAgentId,
        letta_id: LettaConversationId,
    ) -> Self {
        Self {
            address,
            letta_agent,
            letta_id,
            adopted_from: None,
            created: time::now(),
            title: None,
            archived: false,
            directory: None,
            context: Context::default(),
            prompt: None,
            applied: String::new(),
            last_active: None,
            last_turn: None,
            undreamt_steps: 0,
            notes_read: Vec::new(),
            restored_with: None,
            untold_from: None,
            erasures: Vec::new(),
            may_have_held_work: false,
            model: None,
            health: Health::Ready,
            replaced: Vec::new(),
            untold: Vec::new(),
            unknown: Vec::new(),
            call_ids: Vec::new(),
            duplicates: Vec::new(),
            forgetting: false,
            letta_created: None,
            former_ids: Vec::new(),
            has_history: false,
            has_pictures: false,
            restoring: false,
            has_failed: false,
            has_given_up: false,
            left_out: Vec::new(),
            rewinding: None,
            rewinds: 0,
            dropped_calls: Vec::new(),
            dropped_after: BTreeMap::new(),
            failed_turn: None,
            completed: Vec::new(),
        }
    }
}

pub(crate) fn proof_key(
    path: &str,
    id: &LettaConversationId,
    created: Option<SystemTime>,
) -> String {
    short_hash(&format!("{path} {id} {created:?}"))
}

/// What the last turn may have left behind in Letta.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(crate) enum Health {
    /// Nothing: Letta reported its end.
    Ready,
    /// The link or the host went away, so it may still be running, or queued for replay.
    Unconfirmed,
    /// Letta never confirmed an abort or a compaction, so only a fork is safe.
    Stuck,
}

/// The recorded end of a turn. While it exists, its key is used up.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct Settled {
    pub id: TurnId,
    pub digest: String,
    #[serde(with = "crate::types::time")]
    pub time: SystemTime,
    pub health: Health,
    /// The provider's ids of all its calls, hidden ones too.
    pub call_ids: Vec<String>,
    /// The keys of the earlier calls that it told the model of.
    #[serde(default)]
    pub told: Vec<String>,
    /// What it adds to the conversation's `left_out`.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub left_out: Vec<String>,
    /// Whether a replacing input cancelled it.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub is_replaced: bool,
    /// The budgets that its tokens are taken from.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub allowances: Vec<Allowance>,
    #[serde(default)]
    pub details: Details,
    pub outcome: Outcome,
}

/// What a turn's report has beyond its outcome.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub(crate) struct Details {
    pub cause: TurnCause,
    #[serde(skip_serializing_if = "BTreeMap::is_empty")]
    pub decisions: BTreeMap<String, Resolution>,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub retries: Vec<String>,
    pub compactions: u32,
}

impl Settled {
    /// For a turn that hands nothing on to the next.
    pub(crate) fn new(id: TurnId, digest: String, time: SystemTime, outcome: Outcome) -> Self {
        Self {
            id,
            digest,
            time,
            health: Health::Ready,
            call_ids: Vec::new(),
            told: Vec::new(),
            left_out: Vec::new(),
            is_replaced: false,
            allowances: Vec::new(),
            details: Details::default(),
            outcome,
        }
    }
}

/// The use of one budget.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct Spending {
    /// The day or month that `tokens` is of.
    pub period: String,
    pub tokens: u64,
    /// What has been counted of each turn that may still have a journal, by the turn's id.
    pub turns: BTreeMap<String, Charge>,
    #[serde(with = "crate::types::time")]
    pub time: SystemTime,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct Charge {
    pub tokens: u64,
    /// The path of the turn's journal.
    pub journal: String,
    /// From when it is worth looking whether that has gone.
    #[serde(with = "crate::types::time")]
    pub check_at: SystemTime,
}

/// A turn that was interrupted or never sent.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct Unfinished {
    pub origin: Origin,
    pub text: String,
    pub sent: bool,
    #[serde(with = "crate::types::time")]
    pub time: SystemTime,
    /// Only for a message of plain text, which can be sent again as it was.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub bounds: Option<Bounds>,
}

/// A call that awaits a decision. It is stored under its slot, which identical calls share.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct Parked {
    /// `<slot>-<random>`.
    pub id: String,
    pub address: ConversationAddress,
    pub origin: Origin,
    pub call: ToolCall,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub summary: Option<String>,
    pub warning: Option<String>,
    /// Its tool's revision at the time, if the tool is one that can change.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub revision: Option<String>,
    /// The bounds of the turn that parked it, which its follow-up keeps.
    #[serde(flatten)]
    pub bounds: Bounds,
    #[serde(with = "crate::types::time")]
    pub time: SystemTime,
    #[serde(with = "crate::types::time::option")]
    pub expires: Option<SystemTime>,
    /// The approval in another conversation whose effect has the same name. This call never runs
    /// and is in no list: it is only followed up with that one's result.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub joins: Option<String>,
}

impl Parked {
    /// The id by which a person decides it.
    pub(crate) fn approval_id(&self) -> &str {
        self.joins.as_deref().unwrap_or(&self.id)
    }
}

/// The first decision on a parked call.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct Decided {
    /// Its call has the arguments that were approved.
    pub parked: Parked,
    /// The model's arguments, if the approver changed them.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub asked: Option<Value>,
    pub approved: bool,
    /// `None` if it expired.
    pub by: Option<String>,
    pub reason: Option<String>,
    #[serde(with = "crate::types::time")]
    pub time: SystemTime,
}

impl Decided {
    pub(crate) fn resolution(&self) -> Resolution {
        let Self { approved, by, reason, time, .. } = self.clone();
        Resolution { approved, by, reason, time }
    }

    /// Its call, as the model is told of it if it was denied.
    pub(crate) fn denied_call(&self) -> ToolCall {
        let output = Some("It was denied.".to_owned());
        ToolCall { status: CallStatus::Denied, output, ..self.parked.call.clone() }
    }

    /// Whether its follow-up turn runs the call.
    pub(crate) fn runs_call(&self) -> bool {
        self.approved && self.parked.joins.is_none()
    }
}

/// A person's approval of exactly one call.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct Grant {
    pub resolution: Resolution,
    /// Whether they knew of an identical call with an unknown effect.
    pub warned: bool,
    /// Whether they changed its arguments on a live prompt, which its result has to say.
    pub changed: bool,
    /// The revision of the tool that they approved it for.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub revision: Option<String>,
}

/// The call that has a named effect. It is stored under a hash of the name, and changes only under
/// the name's lease.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct Effect {
    /// It is `Pending` while it is parked, and `Unknown` from just before it starts until it ends.
    pub call: ToolCall,
    pub origin: Origin,
    /// When a call that started has surely stopped.
    #[serde(with = "crate::types::time::option")]
    pub deadline: Option<SystemTime>,
}

/// The journal of a `run_until`.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(crate) enum RunEntry {
    Begun {
        key: TurnKey,
        /// Goes into its rounds' keys, so that no key of the host's can be one of them.
        salt: String,
        digest: String,
        max_rounds: Option<u32>,
        #[serde(with = "crate::types::time")]
        time: SystemTime,
        #[serde(with = "crate::types::time::option")]
        deadline: Option<SystemTime>,
    },
    /// The message of the next round after the first.
    Round {
        message: String,
        unmet: Vec<String>,
        #[serde(default, with = "crate::types::time::option")]
        time: Option<SystemTime>,
    },
    Ended {
        end: RunEnd,
        rounds: usize,
        unmet: Vec<String>,
        #[serde(default, with = "crate::types::time::option")]
        time: Option<SystemTime>,
    },
}

impl RunEntry {
    pub(crate) fn time(&self) -> Option<SystemTime> {
        match self {
            Self::Begun { time, .. } => Some(*time),
            Self::Round { time, .. } | Self::Ended { time, .. } => *time,
        }
    }

    /// For the first entry: the keys of its rounds are this, a hyphen and a number.
    pub(crate) fn round_stem(&self) -> Option<String> {
        let Self::Begun { key, salt, .. } = self else { return None };
        Some(format!("run-{}", short_hash(&format!("{salt}{key}"))))
    }
}

/// When expired records were last removed.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct Swept {
    #[serde(with = "crate::types::time")]
    pub time: SystemTime,
}

/// Says that the store has been migrated to the format version that this entry carries.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct Format {
    /// Tells it from other stores, whose copies the same server may hold.
    #[serde(default)]
    pub id: String,
}
