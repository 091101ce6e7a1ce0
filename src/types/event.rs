use std::ops::AddAssign;

use serde::{Deserialize, Serialize};

use super::{
    interaction::InteractionRequest,
    message::{Message, Part, ToolCall},
};

/// Something that happened in a [`Turn`](crate::Turn).
///
/// Before passing events on to a browser, mind that they hold what is meant for the host: a tool's
/// full [error](ToolCall::error), and the turn's [context](crate::Origin::context) in a prompt.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(tag = "type", rename_all = "snake_case")]
#[non_exhaustive]
pub enum Event {
    /// More of the reply. The pieces add up to [`Outcome::text`](crate::Outcome::text), less what a
    /// [`Retry`](Self::Retry) discards.
    #[non_exhaustive]
    Text {
        /// The next piece.
        text: String,
    },
    /// More of the model's reasoning, which is no part of the reply.
    #[non_exhaustive]
    Reasoning {
        /// The next piece.
        text: String,
    },
    /// The model asked for a tool. Nothing has run yet.
    #[non_exhaustive]
    ToolCall {
        /// The call.
        call: Box<ToolCall>,
    },
    /// A call has ended, whether or not it ran.
    #[non_exhaustive]
    ToolResult {
        /// The call, with its status and output.
        call: Box<ToolCall>,
    },
    /// The turn waits for a person. The same request goes to the connected renderer.
    #[non_exhaustive]
    PromptOpened {
        /// What is asked.
        request: Box<InteractionRequest>,
    },
    /// A prompt was answered, expired or was withdrawn.
    #[non_exhaustive]
    PromptClosed {
        /// The request's id.
        id: String,
    },
    /// The model failed and is asked again, another model takes over, or the turn was cut off and
    /// [resumes](crate::guide::recovery#turns-that-resume). Any turn also resumes if a
    /// prompt was open for so long that Letta forgot the turn's tools, or if Letta summarised
    /// something that the model had yet to read. And it takes back text that a late `</think>` shows
    /// to have been reasoning.
    #[non_exhaustive]
    Retry {
        /// Which retry or resumption this is, from 1.
        attempt: u32,
        /// What went wrong.
        reason: String,
        /// Text that the failed attempt streamed, and that is now taken off the end of the reply.
        discarded: String,
    },
    /// What one request to the model used: a step, a compaction, or a try that failed.
    #[non_exhaustive]
    Usage {
        /// The step's tokens.
        usage: Usage,
        /// The model that was asked, as `provider/model`. It is empty where that isn't known.
        #[serde(default, skip_serializing_if = "String::is_empty")]
        model: String,
    },
    /// A running tool has [reported](crate::ToolContext::report) how far it is. It isn't stored, and
    /// the model doesn't get it.
    #[non_exhaustive]
    Progress {
        /// The [id](ToolCall::id) of its call.
        call_id: String,
        /// What it said.
        text: String,
    },
    /// The turn waits: for its model, for its [task](crate::Tool::agent), for the definition's
    /// [hook](crate::AgentDefinitionBuilder::before_turn), or for another conversation's call with
    /// the same [named effect](crate::Tool::once_per). The wait is over at the next event.
    #[non_exhaustive]
    Waiting {
        /// Why. It can quote the provider's or the hook's error.
        reason: String,
    },
    /// Letta replaced the older part of what the model is sent by a summary. The transcript keeps
    /// every turn.
    #[non_exhaustive]
    Compacted {
        /// What the model now has in place of those messages.
        summary: String,
    },
    /// What an event of a newer release deserialises as. No turn yields it.
    #[serde(other)]
    Other,
}

/// Tokens and model steps.
///
/// Tokens are counted as the provider reports them. Those of a cancelled request and of
/// [`compact`](crate::Conversation::compact) are in no outcome.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
#[non_exhaustive]
pub struct Usage {
    /// Requests to the model.
    pub steps: u64,
    /// Input tokens, without the cached ones.
    pub input_tokens: u64,
    /// Input tokens read from the provider's cache.
    pub cached_input_tokens: u64,
    /// Input tokens written to the provider's cache.
    pub cache_write_tokens: u64,
    /// Output tokens, reasoning included.
    pub output_tokens: u64,
    /// The share of the output tokens that was reasoning.
    pub reasoning_tokens: u64,
}

impl Usage {
    /// All input, cached or not, and all output. Caps and budgets count this.
    pub fn total_tokens(&self) -> u64 {
        self.input_tokens
            .saturating_add(self.cached_input_tokens)
            .saturating_add(self.cache_write_tokens)
            .saturating_add(self.output_tokens)
    }

    /// Cached or not.
    pub(crate) fn all_input_tokens(&self) -> u64 {
        self.total_tokens().saturating_sub(self.output_tokens)
    }
}

impl AddAssign for Usage {
    fn add_assign(&mut self, other: Self) {
        for (sum, more) in [
            (&mut self.steps, other.steps),
            (&mut self.input_tokens, other.input_tokens),
            (&mut self.cached_input_tokens, other.cached_input_tokens),
            (&mut self.cache_write_tokens, other.cache_write_tokens),
            (&mut self.output_tokens, other.output_tokens),
            (&mut self.reasoning_tokens, other.reasoning_tokens),
        ] {
            *sum = sum.saturating_add(more);
        }
    }
}

impl Message {
    /// Folds a live event into an assistant's message, so that one renderer serves running turns,
    /// history and transcripts.
    pub fn apply(&mut self, event: &Event) {
        match event {
            Event::Text { text: more } => match self.parts.last_mut() {
                Some(Part::Text { text }) => text.push_str(more),
                _ if more.trim_start().is_empty() => {}
                _ => self.parts.push(Part::text(more.trim_start())),
            },
            Event::ToolCall { call } | Event::ToolResult { call } => {
                let known = self.parts.iter_mut().rev().find_map(|part| match part {
                    Part::ToolCall { call: known } if known.key() == call.key() => Some(known),
                    _ => None,
                });
                match known {
                    Some(known) => known.clone_from(call),
                    None => self.parts.push(Part::ToolCall { call: (**call).clone() }),
                }
            }
            Event::Retry { discarded, .. } => {
                if let Some(Part::Text { text }) = self.parts.last_mut() {
                    if text == discarded.trim_start() {
                        self.parts.pop();
                    } else if let Some(kept) = text.strip_suffix(discarded.as_str()) {
                        text.truncate(kept.len());
                    }
                }
            }
            _ => {}
        }
    }
}
