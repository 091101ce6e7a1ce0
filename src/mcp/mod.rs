//! Tools of [MCP](https://modelcontextprotocol.io) servers, under the same permissions, journal and
//! audit trail as any other. The [manual](crate::guide::tools#mcp-servers) has more.
//!
//! An [`McpServer`] says how to reach a server, an [`McpClient`] is connected to one, and
//! [`McpTools`] says which of its tools an agent gets.
//!
//! ```no_run
//! use letta_agent::{AgentDefinition, Permission, mcp::McpServer};
//!
//! # async fn example() -> letta_agent::Result<()> {
//! let git = McpServer::stdio("git", "uvx").args(["mcp-server-git"]).connect().await?;
//! let coder = AgentDefinition::builder("coder")
//!     .model("anthropic/claude-sonnet-4-6")
//!     .instructions("You look after a repository.")
//!     .mcp(git.tools(Permission::Ask).permission("git_status", Permission::Allow))
//!     .build()?;
//! # Ok(()) }
//! ```
//!
//! A call is sent once, on a connection that has just listed its tool. Only a listing is ever tried
//! again, and that is also what finds a dead server and replaces its connection.

mod call;
mod child;
mod client;
mod config;
mod connection;
mod filter;
mod listing;
mod name;
mod output;
mod server;
mod tools;

pub use client::McpClient;
pub use config::McpConfig;
/// The MCP SDK, whose types describe a server's tools and a host's own client.
#[doc(no_inline)]
pub use rmcp;
pub use server::McpServer;
pub use tools::McpTools;
