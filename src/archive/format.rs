//! The files of an archive. [`Runtime::export`](crate::Runtime::export) documents them.

use std::{collections::BTreeMap, time::SystemTime};

use serde::{Deserialize, Serialize, de::DeserializeOwned};

use crate::{
    letta::{
        client::AgentSpec,
        protocol::{memory::is_note_path, message::LogMessage},
    },
    store::{
        state::{
            journal::Entry,
            knowledge::{Dreamt, Quotes, Version},
            records::{
                AgentRecord, ConversationRecord, Decided, Effect, HandedTask, Parked, RunEntry,
                Settled, Unfinished,
            },
            waiting::{Progress, Undelivered, Waiting},
        },
        transcript::TranscriptTurn,
    },
    tool::parking,
    types::{
        error::{Error, ErrorKind, Result},
        ids::{
            AgentAddress, ConversationAddress, ConversationKey, TenantKey, is_logical_id,
            is_segment, sha256_hex,
        },
    },
    util::{fs::PrivateDir, threads::blocking},
    waiting::slot::Slot,
};

pub(super) const VERSION: u64 = 1;
/// It is written last, so an archive that was cut short has none.
pub(super) const MANIFEST: &str = "manifest.json";

#[derive(Serialize, Deserialize)]
pub(super) struct Manifest {
    pub format: u64,
    pub id: String,
    #[serde(with = "crate::types::time")]
    pub time: SystemTime,
    pub agents: Vec<Listed>,
    /// The checksum of each library's file, by its definition's id.
    #[serde(default)]
    pub libraries: BTreeMap<String, String>,
}

/// An agent, whose folder is its position in the list.
#[derive(Serialize, Deserialize)]
pub(super) struct Listed {
    #[serde(flatten)]
    pub address: AgentAddress,
    pub sha256: String,
    pub conversations: Vec<ListedConversation>,
}

#[derive(Serialize, Deserialize)]
pub(super) struct ListedConversation {
    pub key: ConversationKey,
    pub sha256: String,
}

/// A line of an agent's file. One that so far has only waiting inputs has none.
#[derive(Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(super) enum AgentItem {
    Agent(Box<AgentRecord>),
    Spec(AgentSpec),
    Version(Version),
    Effect(String, Box<Effect>),
}

/// A line of a conversation's file. A string is the record's name, or a consumer's and then that.
#[derive(PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(super) enum Item {
    Conversation(Box<ConversationRecord>),
    Model(String),
    Turn(TranscriptTurn),
    Message(LogMessage),
    Note(Version),
    Quotes(Quotes),
    Dreamt(Dreamt),
    Task(HandedTask),
    Outcome(String, Box<Settled>),
    Unfinished(String, Unfinished),
    Run(String, Vec<RunEntry>),
    Journal(String, Vec<Entry>),
    Input(String, Waiting),
    Progress(Progress),
    Delivery(String, String, Box<Undelivered>),
    Parked(Box<Parked>),
    Decision(Box<Decided>),
}

pub(super) fn folder(agent: usize) -> String {
    format!("agents/{}", agent + 1)
}

pub(super) fn agent_file(agent: usize) -> String {
    format!("{}/agent.jsonl", folder(agent))
}

pub(super) fn library_file(id: &str) -> String {
    format!("libraries/{id}.jsonl")
}

/// Without its extension.
pub(super) fn conversation_file(agent: usize, conversation: usize) -> String {
    format!("{}/conversations/{}", folder(agent), conversation + 1)
}

/// Returns the file's checksum. This blocks.
pub(super) fn write_lines<T: Serialize>(
    dir: &PrivateDir,
    name: &str,
    items: &[T],
) -> Result<String> {
    let mut text = String::new();
    for item in items {
        let line = serde_json::to_string(item);
        text += &line
            .map_err(|why| Error::new(ErrorKind::Store, format!("can't encode a record: {why}")))?;
        text.push('\n');
    }
    dir.write(name, text.as_bytes()).map(|()| sha256_hex(&text))
}

/// The items of a file, once its checksum and each of them have been checked.
pub(super) async fn read_lines<T: DeserializeOwned + Send + 'static>(
    dir: &PrivateDir,
    name: String,
    sha256: &str,
    fits: impl Fn(&T) -> bool + Send + 'static,
) -> Result<Vec<T>> {
    let (dir, sha256) = (dir.clone(), sha256.to_owned());
    blocking(move || {
        let text = read_text(&dir, &name)?;
        if sha256_hex(&text) != sha256 {
            return Err(damaged(&dir, &name, "its checksum differs from the manifest's"));
        }
        let read = |(line, number): (&str, usize)| match serde_json::from_str(line) {
            Ok(item) if fits(&item) => Ok(item),
            Ok(_) => Err(damaged(
                &dir,
                &name,
                format!("line {number} has a name or an owner that doesn't belong there"),
            )),
            Err(why) => Err(damaged(&dir, &name, format!("line {number}: {why}"))),
        };
        text.lines().zip(1..).map(read).collect()
    })
    .await
}

/// A file's text as it was written, whatever a copy or an editor has done to its line ends.
fn read_text(dir: &PrivateDir, name: &str) -> Result<String> {
    let bytes = dir.read(name)?.ok_or_else(|| damaged(dir, name, "it is missing"))?;
    let text = str::from_utf8(&bytes).map_err(|_| damaged(dir, name, "it is not UTF-8"))?;
    let lines = text.trim_start_matches('\u{feff}').lines().filter(|line| !line.trim().is_empty());
    Ok(lines.flat_map(|line| [line.trim_end(), "\n"]).collect())
}

impl Manifest {
    /// This blocks.
    pub(super) fn read(dir: &PrivateDir) -> Result<Self> {
        Self::parse(dir, &read_text(dir, MANIFEST)?)
    }

    pub(super) fn parse(dir: &PrivateDir, text: &str) -> Result<Self> {
        #[derive(Deserialize)]
        struct Versioned {
            format: u64,
        }
        let unreadable = |why| damaged(dir, MANIFEST, why);
        let manifest: Self =
            match serde_json::from_str::<Versioned>(text).map_err(unreadable)?.format {
                VERSION => serde_json::from_str(text).map_err(unreadable)?,
                other => return Err(Error::newer_format(dir.path().display(), other)),
            };
        let mut seen = std::collections::HashSet::new();
        let mut is_valid = |Listed { address, conversations, .. }: &Listed| {
            AgentAddress::new(&address.id, address.tenant.as_ref().map(TenantKey::as_str)).is_ok()
                && seen.insert(address.path())
                && conversations.iter().all(|it| {
                    ConversationKey::new(it.key.as_str()).is_ok()
                        && seen.insert(format!("{}/{}", address.path(), it.key))
                })
        };
        match is_segment(&manifest.id)
            && manifest.libraries.keys().all(|id| is_logical_id(id))
            && manifest.agents.iter().all(&mut is_valid)
        {
            true => Ok(manifest),
            false => {
                Err(damaged(dir, MANIFEST, "it has an id or a key that is invalid, or there twice"))
            }
        }
    }
}

impl AgentItem {
    pub(super) fn fits(&self, address: &AgentAddress) -> bool {
        match self {
            Self::Agent(record) => record.address == *address,
            Self::Spec(_) => true,
            Self::Version(version) => is_note_path(&version.path),
            Self::Effect(name, _) => is_segment(name),
        }
    }
}

impl Item {
    pub(super) fn fits(&self, address: &ConversationAddress) -> bool {
        let is_own = |parked: &Parked| parked.address == *address && parking::is_id(&parked.id);
        match self {
            Self::Conversation(record) => record.address == *address,
            Self::Model(_) | Self::Turn(_) | Self::Dreamt(_) => true,
            Self::Note(version) => is_note_path(&version.path),
            Self::Task(HandedTask { address: task }) => {
                task.agent.tenant == address.agent.tenant
                    && is_logical_id(&task.agent.id)
                    && task.key.as_str().starts_with(HandedTask::KEY_PREFIX)
            }
            Self::Quotes(quotes) => quotes.key == address.key,
            Self::Message(message) => LogMessage::read(message.json()).as_ref() == Some(message),
            Self::Outcome(name, settled) => is_segment(name) && is_segment(settled.id.as_str()),
            Self::Unfinished(name, _) => is_segment(name),
            Self::Run(name, entries) => is_segment(name) && !entries.is_empty(),
            Self::Journal(name, entries) => matches!(entries.first(), Some(Entry::Queued(queued))
                if queued.address == *address && queued.key.file_name() == *name && is_segment(queued.id.as_str())
                    && queued.cause.decided().is_none_or(|decided| is_own(&decided.parked))),
            Self::Input(name, waiting) => {
                is_segment(name) && Slot::read(name).is_some() && waiting.address == *address
            }
            Self::Progress(progress) => {
                progress.taken.iter().all(|taken| taken.address == *address)
            }
            Self::Delivery(consumer, name, _) => is_logical_id(consumer) && is_segment(name),
            Self::Parked(parked) => is_own(parked),
            Self::Decision(decided) => is_own(&decided.parked),
        }
    }
}

pub(super) fn damaged(dir: &PrivateDir, name: &str, why: impl std::fmt::Display) -> Error {
    let message = format!(
        "the archive's file {} can't be used ({why}), so nothing was imported; copy or export it again",
        dir.path().join(name).display()
    );
    Error::new(ErrorKind::Corrupt, message)
}
