//! Readying a conversation for turns, and taking part in them.

use std::path::Path;

use serde_json::{Value, json};

use crate::{
    letta::{
        connection::Connection,
        protocol::command::{self, Outbound, Scope},
    },
    types::error::Result,
};

const STARTS_BETWEEN_SAVES: u32 = 200;
/// Enough rounds of Letta's event loop to end one save and make another.
const ROUNDS_TO_SAVE: u32 = 100;

impl Connection {
    /// Loads the conversation with the host's tools. This sets off any input that Letta has queued
    /// for it.
    pub(crate) async fn start_conversation(
        &self,
        scope: &Scope,
        directory: Option<&Path>,
        tools: &[Value],
    ) -> Result<()> {
        self.let_starts_be_saved().await;
        let start = json!({
            "type": "runtime_start",
            "agent_id": scope.agent_id,
            "conversation_id": scope.conversation_id,
            "cwd": directory.map(Path::to_string_lossy),
            // Every call then stops at an approval, where the crate decides.
            "mode": "strict",
            "skill_sources": [],
            "recover_approvals": false,
            "force_device_status": false,
            "wait_for_replay": true,
            "external_tools": command::tool_groups(tools),
        });
        self.request_text(start).await.map(drop)
    }

    /// Letta saves each started conversation's mode in one file. It abandons a save if another start comes
    /// meanwhile, and the next one copies the whole list once for each start that is unsaved. In an
    /// unbroken burst no save would ever end, so now and then the starts wait for one.
    async fn let_starts_be_saved(&self) {
        let mut unsaved = self.unsaved_starts.lock().await;
        if *unsaved >= STARTS_BETWEEN_SAVES {
            // Each answer takes a round of the event loop, as each step of the save does.
            let rounds = async {
                for _ in 0..ROUNDS_TO_SAVE {
                    let _ = self.round_trip().await;
                }
            };
            let _ = tokio::time::timeout(self.request_timeout / 2, rounds).await;
            *unsaved = 0;
        }
        *unsaved += 1;
    }

    /// Replaces the host's tools in a conversation that is started.
    pub(crate) async fn register_tools(&self, scope: &Scope, tools: &[Value]) -> Result<()> {
        self.request(command::register_tools(std::slice::from_ref(scope), tools)).await.map(drop)
    }

    /// Has Letta report the conversation's status and queue, as frames on its route.
    pub(crate) async fn sync(&self, scope: &Scope) -> Result<()> {
        let sync = json!({"type": "sync", "runtime": scope, "recover_approvals": false, "force_device_status": false});
        self.request(sync).await.map(drop)
    }

    /// Takes an input out of Letta's queue. Even when it refuses, Letta then reports the queue.
    pub(crate) async fn remove_queued(&self, scope: &Scope, item: &str) -> Result<()> {
        let remove = json!({"type": "remove_queue_item", "runtime": scope, "item_id": item});
        self.request(remove).await.map(drop)
    }

    /// Sends a part of a turn. What Letta makes of it comes as frames on the conversation's route.
    pub(crate) fn send_in_turn(&self, scope: &Scope, mut outbound: Outbound) {
        if let Outbound::Input { may_queue, .. } = &mut outbound {
            *may_queue |= !self.peer.version.starts_inputs_directly();
        }
        self.send(&outbound.into_json(scope));
    }
}
