// `links.md` makes the README's links lead to the manual's modules: see `guide.rs`.
#![cfg_attr(not(doctest), doc = include_str!("links.md"), doc = "")]
#![doc = include_str!("../README.md")]
#![cfg_attr(docsrs, feature(doc_cfg))]
#![cfg_attr(
    not(test),
    deny(clippy::unwrap_used, clippy::expect_used, clippy::print_stdout, clippy::print_stderr)
)]

mod agent;
#[cfg(feature = "ai-sdk")]
pub mod ai_sdk;
mod archive;
#[cfg(feature = "console")]
pub mod console;
mod conversation;
mod copies;
mod definition;
mod erasure;
#[cfg(fuzzing)]
pub mod fuzzing;
mod gateway;
#[cfg(any(doc, doctest))]
pub mod guide;
#[cfg(feature = "headless")]
pub mod headless;
pub mod history;
mod letta;
#[cfg(feature = "mcp")]
pub mod mcp;
mod memory;
#[cfg(feature = "postgres")]
pub mod postgres;
mod recall;
mod runtime;
mod store;
#[cfg(feature = "testing")]
pub mod testing;
mod tool;
mod turn;
mod types;
mod util;
mod waiting;
mod work;

pub use agent::Agent;
/// The attribute that an implementation of a store trait needs.
#[doc(no_inline)]
pub use async_trait::async_trait;
pub use conversation::{Conversation, manage::ConversationInfo, rewind::Rewound, run::RunOptions};
pub use definition::{
    AgentDefinition, AgentDefinitionBuilder,
    hook::{NewTurn, Start},
    input::Input,
    tool::Tool,
};
pub use gateway::Gateway;
pub use letta::{Server, protocol::LETTA_VERSION, provider::Provider};
pub use memory::Memory;
pub use recall::Embedder;
pub use runtime::{Action, Inbox, Outbox, Runtime, RuntimeBuilder, UnfinishedTurn};
pub use store::{
    state::{Acquired, FileStateStore, IdentityLease, Lease, StateStore},
    transcript::{
        FileTranscriptStore, InMemoryTranscriptStore, Retention, Transcript, TranscriptStore,
        TranscriptTurn, Transcripts,
    },
};
pub use tool::{
    Permission, ToolContext, ToolError,
    audit::{Audit, AuditRecord},
    prompts::{Prompt, Prompts, ToolInteractions},
};
pub use turn::Turn;
pub use types::{
    approval::{Approval, Decision, Resolution},
    budget::Budget,
    erased::Erased,
    error::{Error, ErrorKind, Result},
    event::{Event, Usage},
    failure::{ModelFailure, ModelFailureKind},
    feed::{ActiveTurn, Activity, FeedItem, Update},
    interaction::{
        Answer, Choice, InteractionKind, InteractionRequest, InteractionResponse, Origin,
    },
    limits::Limits,
    memory::{Author, MemoryChange, MemoryFile, Reverted},
    message::{CallStatus, ImageRef, Message, Part, Role, Status, ToolCall},
    operation::{Health, SentRequest, TurnReport},
    outcome::{Outcome, RunEnd, RunOutcome},
    sanitize::sanitize,
    schedule::Schedule,
    settings::{Dreaming, MemoryAccess, ModelSettings, ReasoningEffort},
    work::{AgentInfo, Delivery, Listing, OpenWork, TurnCause, WorkKind},
};
pub use util::image::{Image, ImageLoader};
