//! Tools whose list can change while the agent is open.

use std::{fmt::Debug, sync::Arc};

use futures::future::BoxFuture;

use super::set::RegisteredTool;

/// Something that is asked for its tools at the start of each turn.
pub(crate) trait ToolSource: Debug + Send + Sync {
    /// Its tools as they are now, or as they last were if that can't be learned in a short time.
    fn tools(&self) -> BoxFuture<'_, Vec<Arc<RegisteredTool>>>;

    /// Whether it had a tool of this name when it was last asked.
    fn lists(&self, name: &str) -> bool;
}
