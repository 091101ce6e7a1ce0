/// What the model may do with the agent's memory. The host can always read and change it.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum MemoryAccess {
    /// It can search its past, and list, read, write, edit and delete memory files.
    #[default]
    ReadWrite,
    /// It can search, list and read.
    ReadOnly,
    /// It gets no memory tools. Files that the host writes still reach its prompt.
    Off,
}

/// When the agent reads a conversation's new turns in the background, and merges, corrects and dates its
/// notes. It is off by default, since it costs tokens.
///
/// A dream is a background turn with the memory tools and no others, whatever the
/// [`MemoryAccess`]. It shows in no conversation and no outbox, and resumes after a crash. A
/// [hook](crate::AgentDefinitionBuilder::before_turn) gets it with
/// [`TurnCause::Dream`](crate::TurnCause::Dream), and can give it a cheaper model and a budget. See
/// [the manual](crate::guide::memory#dreaming).
///
/// # Corner cases
///
/// - It reads what the user and the agent said, and no tool's result. Turns that are too many for a
///   quarter of the window, or for 27,000 characters, make several dreams. A message can take half of that.
/// - The first dream of a conversation reads all of it, with what was imported.
/// - After a dream that fails or that the hook refuses, the next one reads the same turns. It reads
///   fewer each time that the model fails, and passes over a turn that fails three times.
/// - A runtime has at most four dreams in flight, apart from its other turns.
/// - Letta's own dreaming, which has an unrestricted shell, is always turned off. If that setting doesn't
///   hold, the agent doesn't open.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Dreaming {
    /// Never.
    #[default]
    Off,
    /// After this many model steps in a conversation, from 1 to 10,000.
    EverySteps(u32),
    /// When a conversation is compacted.
    OnCompaction,
}

/// How hard a reasoning model thinks. Not every model has every level.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum ReasoningEffort {
    /// No reasoning.
    None,
    /// As little as possible.
    Minimal,
    /// A little.
    Low,
    /// A moderate amount.
    Medium,
    /// A lot.
    High,
}

/// Settings of an agent's model. What isn't set keeps Letta's default.
#[derive(Clone, Debug, Default, PartialEq)]
#[must_use]
pub struct ModelSettings {
    pub(crate) max_output_tokens: Option<u32>,
    pub(crate) temperature: Option<f64>,
    pub(crate) top_p: Option<f64>,
    pub(crate) reasoning_effort: Option<ReasoningEffort>,
    pub(crate) context_window: Option<u32>,
}

impl ModelSettings {
    /// The most tokens that the model may write in one step. A reply that is cut fails its turn.
    pub fn max_output_tokens(self, tokens: u32) -> Self {
        Self { max_output_tokens: Some(tokens), ..self }
    }

    /// The sampling temperature, from 0 to 2.
    pub fn temperature(self, temperature: f64) -> Self {
        Self { temperature: Some(temperature), ..self }
    }

    /// The share of probability that is sampled from, from 0 to 1.
    pub fn top_p(self, top_p: f64) -> Self {
        Self { top_p: Some(top_p), ..self }
    }

    /// How hard the model thinks.
    pub fn reasoning_effort(self, effort: ReasoningEffort) -> Self {
        Self { reasoning_effort: Some(effort), ..self }
    }

    /// The tokens of context that Letta keeps a conversation within, by compacting it.
    pub fn context_window(self, tokens: u32) -> Self {
        Self { context_window: Some(tokens), ..self }
    }

    pub(crate) fn problem(&self) -> Option<&'static str> {
        if self.max_output_tokens == Some(0) || self.context_window == Some(0) {
            Some("an output limit or context window is zero; give it a positive value")
        } else if self.temperature.is_some_and(|value| !(0.0..=2.0).contains(&value)) {
            Some("the temperature is out of range; use 0 to 2")
        } else if self.top_p.is_some_and(|value| !(0.0..=1.0).contains(&value)) {
            Some("top_p is out of range; use 0 to 1")
        } else {
            None
        }
    }

    pub(crate) fn output_limit(&self) -> Option<u32> {
        self.max_output_tokens
    }
}
