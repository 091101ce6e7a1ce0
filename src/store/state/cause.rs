//! Why a turn runs. The rules of [`records`](super::records) hold.

use serde::{Deserialize, Serialize};

use super::records::Decided;
use crate::types::{message::ToolCall, work::TurnCause};

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(crate) enum Cause {
    /// The host sent it, and holds its handle.
    #[default]
    Send,
    /// It is a round of a `run_until`.
    Round,
    /// Another agent's turn handed it over, and waits for its answer.
    Task {
        /// Whether nobody may be there to ask.
        is_unattended: bool,
        /// Whether the outermost of the turns that wait for it is one that no caller holds.
        #[serde(default, skip_serializing_if = "std::ops::Not::not")]
        is_background: bool,
        /// The paths of those turns' journals, outermost first.
        #[serde(default, skip_serializing_if = "Vec::is_empty")]
        callers: Vec<String>,
    },
    /// The host put it in an inbox.
    Inbox {
        /// The keys of its inputs, if several were merged into it.
        #[serde(default, skip_serializing_if = "Vec::is_empty")]
        merged: Vec<String>,
    },
    /// The host put it on a schedule.
    Schedule,
    /// The model set a reminder.
    Reminder,
    /// A long call ended like this.
    Completion(Box<ToolCall>),
    /// A parked call was decided. The turn runs it if it was approved, and tells the model.
    Decision(Box<Decided>),
    /// The same in a journal of format 1 that doesn't hold the decision. Such a turn is only settled.
    DecisionV1 { approval: String, runs_call: bool },
    /// The agent reads another conversation's turns, and sees to its notes.
    Dream,
}

impl Cause {
    /// Whether an inbox keeps the request until its turn has an outcome.
    pub(crate) fn is_posted(&self) -> bool {
        matches!(self, Self::Inbox { .. } | Self::Schedule | Self::Reminder | Self::Completion(_))
    }

    /// Whether no caller holds the turn, so that nobody would send it again if it failed.
    pub(crate) fn is_background(&self) -> bool {
        self.is_posted()
            || matches!(
                self,
                Self::Decision(_) | Self::Dream | Self::Task { is_background: true, .. }
            )
    }

    /// Whether the turn brings the model the inputs that were replaced before it answered them. Any
    /// other turn would show them without the input that replaced them.
    pub(crate) fn brings_replaced(&self) -> bool {
        matches!(self, Self::Inbox { .. })
    }

    /// For a task, the paths of the journals of the turns that wait for it, outermost first.
    pub(crate) fn callers(&self) -> &[String] {
        match self {
            Self::Task { callers, .. } => callers,
            _ => &[],
        }
    }

    /// As a host is told of it.
    pub(crate) fn describe(&self, is_event: bool) -> TurnCause {
        match self {
            Self::Send | Self::Round => TurnCause::Send,
            Self::Task { .. } => TurnCause::Task,
            Self::Inbox { .. } if is_event => TurnCause::Event,
            Self::Inbox { .. } => TurnCause::Inbox,
            Self::Schedule => TurnCause::Schedule,
            Self::Reminder => TurnCause::Reminder,
            Self::Dream => TurnCause::Dream,
            Self::Completion(_) => TurnCause::Completion,
            Self::Decision(_) | Self::DecisionV1 { .. } => TurnCause::Decision,
        }
    }

    pub(crate) fn merged(&self) -> &[String] {
        match self {
            Self::Inbox { merged } => merged,
            _ => &[],
        }
    }

    pub(crate) fn decided(&self) -> Option<&Decided> {
        match self {
            Self::Decision(decided) => Some(decided),
            _ => None,
        }
    }

    /// The id of the parked call that the turn follows up.
    pub(crate) fn approval(&self) -> Option<&str> {
        match self {
            Self::DecisionV1 { approval, .. } => Some(approval),
            _ => self.decided().map(|decided| decided.parked.id.as_str()),
        }
    }

    /// Whether the turn is to run that call.
    pub(crate) fn runs_approved_call(&self) -> bool {
        match self {
            Self::DecisionV1 { runs_call, .. } => *runs_call,
            _ => self.decided().is_some_and(Decided::runs_call),
        }
    }
}
