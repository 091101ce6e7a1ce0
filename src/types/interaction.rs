//! What a person is asked, and what they may answer.

use std::collections::HashSet;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use serde_json::Value;

use super::{
    approval::Decision,
    error::{Error, ErrorKind, Result},
};

/// An approval or a question that waits for a person.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct InteractionRequest {
    /// Unique to this prompt, and not guessable.
    pub id: String,
    /// Which turn asks.
    #[serde(flatten)]
    pub origin: Origin,
    /// A line to show, safe for a terminal: the question, or the tool with its arguments.
    pub text: String,
    /// What kind of answer it needs.
    #[serde(flatten)]
    pub kind: InteractionKind,
}

/// The turn that something comes from.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Origin {
    /// The agent definition's id.
    pub agent: String,
    /// The tenant's key, if the agent was opened for one.
    pub tenant: Option<String>,
    /// The conversation's key.
    pub conversation: String,
    /// The turn's key.
    pub turn: String,
    /// The turn's [context](crate::Input::context), or `null`.
    pub context: Value,
}

/// The two things that a person can be asked.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(tag = "kind", rename_all = "snake_case")]
#[non_exhaustive]
pub enum InteractionKind {
    /// May this call run?
    #[non_exhaustive]
    Approval {
        /// The tool's name.
        tool: String,
        /// Exactly what the tool will get.
        arguments: Value,
        /// The same in the tool's own [words for people](crate::Tool::summary), if it has any.
        #[serde(default, skip_serializing_if = "Option::is_none")]
        summary: Option<String>,
        /// Set when an identical earlier call may already have had its effect, or when a built-in
        /// would leave its working directory.
        warning: Option<String>,
    },
    /// The model's own question, through `ask_user`.
    #[non_exhaustive]
    Question {
        /// The answers on offer.
        options: Vec<Choice>,
        /// Whether text may be typed.
        free_text: bool,
        /// Whether several options may be picked.
        multi_select: bool,
    },
}

/// One of the answers that a question offers.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[non_exhaustive]
pub struct Choice {
    /// Unique within the question.
    #[schemars(length(min = 1, max = 64))]
    pub id: String,
    /// What to show.
    #[schemars(length(min = 1, max = 200))]
    pub label: String,
}

/// A person's response to the request with the same id.
///
/// As JSON it is flat: `{"id": "…", "type": "deny", "reason": "too much"}`.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct InteractionResponse {
    /// The request's id.
    pub id: String,
    #[serde(flatten)]
    pub(crate) reply: Reply,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(tag = "type", rename_all = "snake_case")]
pub(crate) enum Reply {
    Approve,
    /// Never read from JSON, or a browser could name the approver and change the arguments.
    #[serde(skip_deserializing)]
    ApproveAs {
        by: String,
        reason: Option<String>,
        arguments: Option<Value>,
    },
    Deny {
        #[serde(default)]
        reason: String,
    },
    Defer,
    Answer(Answer),
    Cancel,
}

impl InteractionResponse {
    /// Lets the call run.
    pub fn approve(id: impl Into<String>) -> Self {
        Self { id: id.into(), reply: Reply::Approve }
    }

    /// Refuses the call. The model is told the reason.
    pub fn deny(id: impl Into<String>, reason: impl Into<String>) -> Self {
        Self { id: id.into(), reply: Reply::Deny { reason: reason.into() } }
    }

    /// Approves or denies in a person's name, perhaps with [other arguments](Decision::arguments).
    /// Only the host's code can make such an approval: it doesn't deserialise.
    pub fn decide(id: impl Into<String>, decision: Decision) -> Self {
        let Decision { approved, by, reason, arguments, .. } = decision;
        match approved {
            true => Self { id: id.into(), reply: Reply::ApproveAs { by, reason, arguments } },
            false => Self::deny(id, reason.unwrap_or_default()),
        }
    }

    /// Parks the call, to be [resolved](crate::Agent::resolve) later.
    pub fn defer(id: impl Into<String>) -> Self {
        Self { id: id.into(), reply: Reply::Defer }
    }

    /// Answers a question.
    pub fn answer(id: impl Into<String>, answer: impl Into<Answer>) -> Self {
        Self { id: id.into(), reply: Reply::Answer(answer.into()) }
    }

    /// Closes either kind of prompt without an answer.
    pub fn cancel(id: impl Into<String>) -> Self {
        Self { id: id.into(), reply: Reply::Cancel }
    }
}

/// An answer to a question: options, text or both. A plain string is text.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[must_use]
pub struct Answer {
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    options: Vec<String>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    text: Option<String>,
}

impl Answer {
    /// Typed text.
    pub fn text(text: impl Into<String>) -> Self {
        Self { options: Vec::new(), text: Some(text.into()) }
    }

    /// The options with these ids.
    pub fn options(ids: impl IntoIterator<Item = impl Into<String>>) -> Self {
        Self { options: ids.into_iter().map(Into::into).collect(), text: None }
    }

    /// Adds typed text to picked options.
    pub fn with_text(self, text: impl Into<String>) -> Self {
        Self { text: Some(text.into()), ..self }
    }
}

impl From<&str> for Answer {
    fn from(text: &str) -> Self {
        Self::text(text)
    }
}

impl From<String> for Answer {
    fn from(text: String) -> Self {
        Self::text(text)
    }
}

impl InteractionRequest {
    pub(crate) fn check(&self, response: &InteractionResponse, max_chars: usize) -> Result<()> {
        let problem = match (&self.kind, &response.reply) {
            _ if response.id != self.id => Some("it is for another prompt; use this prompt's id"),
            (InteractionKind::Approval { .. }, Reply::Answer(_)) => {
                Some("an approval needs a yes or a no; approve or deny it")
            }
            (InteractionKind::Approval { .. }, Reply::ApproveAs { by, .. })
                if by.trim().is_empty() || by.chars().count() > max_chars =>
            {
                Some("the approver's name is blank or too long; give their name")
            }
            (InteractionKind::Approval { .. }, _) | (_, Reply::Cancel) => None,
            (
                InteractionKind::Question { options, free_text, multi_select },
                Reply::Answer(answer),
            ) => answer.problem(options, *free_text, *multi_select),
            (InteractionKind::Question { .. }, _) => {
                Some("a question needs an answer; answer or cancel it")
            }
        };
        let invalid = |problem: &str| {
            Err(Error::new(ErrorKind::InvalidResponse, format!("invalid response: {problem}")))
        };
        match (problem, response.reply.text()) {
            (Some(problem), _) => invalid(problem),
            (None, Some(text)) if text.chars().count() > max_chars => {
                invalid(&format!("its text is over {max_chars} characters; shorten it"))
            }
            _ => Ok(()),
        }
    }
}

impl Reply {
    fn text(&self) -> Option<&str> {
        match self {
            Self::Deny { reason } => Some(reason),
            Self::ApproveAs { reason, .. } => reason.as_deref(),
            Self::Answer(answer) => answer.text.as_deref(),
            Self::Approve | Self::Defer | Self::Cancel => None,
        }
    }
}

impl Answer {
    fn problem(&self, offered: &[Choice], free_text: bool, multi: bool) -> Option<&'static str> {
        let text = self.text.as_deref().filter(|text| !text.trim().is_empty());
        if !self.options.iter().all(|id| offered.iter().any(|choice| choice.id == *id)) {
            Some("it picks an option that isn't on offer; use the request's option ids")
        } else if !all_distinct(self.options.iter()) {
            Some("it picks an option twice; name each once")
        } else if self.options.len() > 1 && !multi {
            Some("the question takes one option; pick just one")
        } else if text.is_some() && !free_text {
            Some("the question takes no free text; pick an option")
        } else if text.is_none() && self.options.is_empty() {
            Some("it is empty; give an answer")
        } else {
            None
        }
    }
}

pub(crate) fn all_distinct<'a>(mut ids: impl Iterator<Item = &'a String>) -> bool {
    let mut seen = HashSet::new();
    ids.all(|id| seen.insert(id))
}
