//! Asks a tool whether a call had its effect.

use std::time::SystemTime;

use serde_json::Value;

use super::{ToolContext, run, set::RegisteredTool};
use crate::types::{limits::Limits, time::until};

pub(crate) const NO_EFFECT: &str = "The call was cut off, and a check found that it had no effect.";

#[derive(Debug, PartialEq)]
pub(crate) enum Finding {
    Happened(String),
    /// It didn't, and it no longer can.
    NoEffect,
    Unknown,
}

/// A call that started, and may have had its effect.
pub(crate) struct Doubt<'a> {
    pub tool: &'a RegisteredTool,
    pub limits: &'a Limits,
    pub arguments: &'a Value,
    pub cx: ToolContext,
    /// When it has surely stopped, if the journal says.
    pub deadline: Option<SystemTime>,
}

impl Doubt<'_> {
    /// Waits for the deadline if it has to, since a frozen replica may be running the call yet.
    pub(crate) async fn settle(&self) -> Finding {
        let has_stopped = self.has_stopped();
        match self.ask().await {
            Finding::NoEffect if !has_stopped => {
                tokio::time::sleep(self.deadline.map(until).unwrap_or_default()).await;
                self.ask().await
            }
            finding => finding,
        }
    }

    /// The same for a turn that is over, and so can't wait.
    pub(crate) async fn settle_now(&self) -> Finding {
        let has_stopped = self.has_stopped();
        match self.ask().await {
            Finding::NoEffect if !has_stopped => Finding::Unknown,
            finding => finding,
        }
    }

    fn has_stopped(&self) -> bool {
        self.deadline.is_some_and(|deadline| until(deadline).is_zero())
    }

    async fn ask(&self) -> Finding {
        let Some(check) = self.tool.effect.reconcile.clone() else { return Finding::Unknown };
        let timeout = self.tool.timeout(self.limits);
        match run::call(check, self.arguments.clone(), self.cx.afresh(), timeout).await {
            Ok(Some(output)) => Finding::Happened(output),
            Ok(None) if self.deadline.is_some() => Finding::NoEffect,
            Ok(None) => Finding::Unknown,
            Err(_) => {
                tracing::warn!(tool = self.tool.name, "a check of a call's effect failed");
                Finding::Unknown
            }
        }
    }
}
