// The first definition of a link wins, so here the README's links lead to the guide's pages.
#![doc = "[Servers]: guide::servers"]
#![doc = "[Gateway]: guide::gateway"]
#![doc = "[Turns]: guide::turns"]
#![doc = "[Tools]: guide::tools"]
#![doc = "[Approvals]: guide::approvals"]
#![doc = "[Memory]: guide::memory"]
#![doc = "[Recovery]: guide::recovery"]
#![doc = "[History]: guide::history"]
#![doc = "[Transcripts]: guide::transcripts"]
#![doc = "[Workspaces]: guide::workspaces"]
#![doc = "[Headless]: guide::headless"]
#![doc = "[Deployment]: guide::deployment"]
#![doc = "[Testing]: guide::testing"]
#![doc = "[Performance]: guide::performance"]
#![doc = ""]
#![doc = include_str!("../README.md")]
#![cfg_attr(docsrs, feature(doc_cfg))]
#![cfg_attr(
    not(test),
    deny(clippy::unwrap_used, clippy::expect_used, clippy::print_stdout, clippy::print_stderr)
)]

mod agent;
mod approval;
mod bound;
mod budget;
mod conversation;
mod definition;
mod error;
mod event;
mod failure;
mod fs;
mod gateway;
#[cfg(any(doc, doctest))]
pub mod guide;
#[cfg(feature = "headless")]
pub mod headless;
pub mod history;
mod ids;
mod input;
mod interactions;
mod limits;
mod link;
mod memory;
mod message;
mod outcome;
#[cfg(feature = "postgres")]
pub mod postgres;
mod protocol;
mod provider;
mod request;
mod run;
mod runtime;
mod sanitize;
mod secret;
#[cfg(test)]
mod seeded;
mod server;
mod state;
mod sync;
#[cfg(feature = "testing")]
pub mod testing;
mod threads;
mod time;
mod tool;
mod transcript;
mod turn;
mod workspace;

pub use agent::Agent;
pub use approval::{Approval, Decision, Resolution};
/// The attribute that an implementation of a store trait needs.
#[doc(no_inline)]
pub use async_trait::async_trait;
pub use budget::Budget;
pub use conversation::{Conversation, manage::ConversationInfo};
pub use definition::{
    AgentDefinition, AgentDefinitionBuilder, Dreaming, MemoryAccess, ModelSettings, ReasoningEffort,
};
pub use error::{Error, ErrorKind, Result};
pub use event::{Event, Usage};
pub use failure::{ModelFailure, ModelFailureKind};
pub use gateway::Gateway;
pub use input::{
    Input,
    image::{Image, ImageLoader},
};
pub use interactions::{Prompt, Prompts, ToolInteractions};
pub use limits::Limits;
pub use memory::{Memory, MemoryChange, MemoryFile};
pub use message::{CallStatus, ImageRef, Message, Part, Role, Status, ToolCall};
pub use outcome::{Outcome, RunEnd, RunOutcome};
pub use protocol::LETTA_VERSION;
pub use provider::Provider;
pub use request::{
    Answer, Choice, InteractionKind, InteractionRequest, InteractionResponse, Origin,
};
pub use run::RunOptions;
pub use runtime::{Runtime, RuntimeBuilder, UnfinishedTurn};
pub use sanitize::sanitize;
pub use server::Server;
pub use state::{Acquired, FileStateStore, IdentityLease, Lease, StateStore};
pub use tool::{
    Permission, Tool, ToolContext, ToolError,
    audit::{Audit, AuditRecord},
};
pub use transcript::{
    FileTranscriptStore, InMemoryTranscriptStore, Retention, Transcript, TranscriptStore,
    TranscriptTurn, Transcripts,
};
pub use turn::Turn;
