//! Tests an agent against real Letta, with a scripted model and no API key.
//!
//! ```
//! use letta_agent::testing::{Reply, ScriptedModel, TestRuntime};
//! use letta_agent::{AgentDefinition, Permission, Tool};
//!
//! # #[tokio::main] async fn main() -> letta_agent::Result<()> {
//! let model = ScriptedModel::with_replies([
//!     Reply::call("time", serde_json::json!({})),
//!     Reply::text("It is noon."),
//! ])
//! .await?;
//! let runtime = TestRuntime::start(&model).await?;
//! let clock = AgentDefinition::builder("clock")
//!     .model(ScriptedModel::MODEL)
//!     .instructions("Tell the time.")
//!     .tool(Tool::new("time", "The time", |(), _| async { Ok("12:00") }), Permission::Allow)
//!     .build()?;
//!
//! let chat = runtime.open(clock).await?.conversation("test").await?;
//! assert_eq!(chat.send("What time is it?").await?.text().await?, "It is noon.");
//! assert_eq!(model.requests()[1].tool_results(), ["12:00"]);
//! runtime.shutdown().await
//! # }
//! ```
//!
//! The same replies work in Anthropic's, OpenAI's and Gemini's own formats. Add the model's
//! `anthropic_provider`, `openai_provider` or `google_provider` to the runtime, and name its
//! `ANTHROPIC_MODEL`, `OPENAI_MODEL` or `GOOGLE_MODEL` in the definition.
//!
//! Letta is `LETTA_AGENT_CLI` if that is set. Otherwise the pinned version is installed into the
//! user's cache on first use. It never sees the user's own Letta home or API keys.

mod call;
mod letta;
mod model;
mod reply;
mod request;
mod state_suite;
mod stream;
mod transcript_suite;

pub use call::call_tool;
pub use letta::{TestRuntime, TestServer, letta_executable, local_server};
pub use model::ScriptedModel;
pub use reply::{Gate, Reply};
pub use request::ModelRequest;
pub use state_suite::check_state_store;
pub use transcript_suite::check_transcript_store;

#[doc(hidden)]
pub use crate::types::simulator::{Simulator, simulate};
