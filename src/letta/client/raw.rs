//! Commands that the host writes itself.

use serde_json::Value;

use crate::{
    letta::connection::Connection,
    types::error::{Error, Result},
};

/// Commands that would send or replay a turn, or get round approvals, behind the journal's back.
const REFUSED: [&str; 12] = [
    "execute_command",
    "launch_subagent",
    "update_toolset",
    "cron_add",
    "cron_update",
    "cron_trigger",
    "input",
    "sync",
    "runtime_start",
    "change_device_state",
    "runtime_external_tools_update",
    "external_tool_call_response",
];

/// A host's command that is known to leave turns alone.
pub(crate) struct RawCommand {
    command: Value,
    changes_provider: bool,
}

impl RawCommand {
    pub(crate) fn new(command: Value) -> Result<Self> {
        let Some(kind) = command["type"].as_str() else {
            return Err(Error::invalid_input("a command is a JSON object with a `type`; add one"));
        };
        if REFUSED.contains(&kind) || kind.contains("queue") || kind.starts_with("teleport") {
            let message =
                format!("`{kind}` could send a turn or run a tool twice; use `Conversation::send`");
            return Err(Error::invalid_input(message));
        }
        Ok(Self { changes_provider: kind.ends_with("_provider"), command })
    }
}

impl Connection {
    pub(crate) async fn send_raw(&self, raw: RawCommand) -> Result<Value> {
        let response = self.request(raw.command).await;
        if raw.changes_provider {
            self.read_providers().await?;
        }
        response
    }
}
