//! Keeps Letta from dropping the older part of a conversation when it loads it.
//!
//! Since 0.34.98 Letta loads only the end of a conversation's file: eight bytes for each token of the
//! context window. It forgets the rest for good, with no summary. One picture, or some hundred short
//! turns, can be more than that. So each conversation gets a window that is never full, and the
//! gateway holds it to the real one.

use serde_json::json;

use super::LettaConversation;
use crate::{letta::connection::Connection, types::error::Result};

const SETTING: &str = "context_window_limit";
const WIDE: u64 = 100_000_000;

impl LettaConversation {
    /// The window of its own model, unless the wide one has taken its place.
    pub(crate) fn own_window(&self) -> Option<u64> {
        self.model_settings[SETTING].as_u64().filter(|window| *window != WIDE)
    }
}

impl Connection {
    pub(crate) fn needs_wide_window(&self, model: &str) -> bool {
        self.peer.version.loads_only_the_end() && self.detour_for(model).is_some()
    }

    /// Gives the conversation the wide window, or takes that away where it isn't needed any more.
    pub(crate) async fn fit_window(&self, found: &LettaConversation, model: &str) -> Result<()> {
        let is_needed = self.needs_wide_window(model);
        let current = found.context_window_limit.or(found.model_settings[SETTING].as_u64());
        if is_needed == (current == Some(WIDE)) {
            return Ok(());
        }
        let mut settings = found.model_settings.as_object().cloned().unwrap_or_default();
        settings.remove(SETTING);
        settings.extend(is_needed.then(|| (SETTING.to_owned(), WIDE.into())));
        let mut body = json!({"model_settings": (!settings.is_empty()).then_some(settings)});
        // An adopted conversation can have one beside its settings, which wins and can't be unset.
        if let (Some(_), Some(agent)) = (found.context_window_limit, &found.agent_id) {
            body[SETTING] = match is_needed {
                true => json!(WIDE),
                false => json!(self.retrieve_agent(agent).await?.context_window()),
            };
        }
        let update =
            json!({"type": "conversation_update", "conversation_id": found.id, "body": body});
        self.request(update).await.map(drop)
    }
}
