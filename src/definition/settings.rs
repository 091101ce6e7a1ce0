use serde_json::{Map, Value, json};

use crate::protocol::mark::Directive;

/// The model setting that turns thinking off.
pub(crate) const THINKING: &str = "thinking";

/// What the model may do with the agent's memory. The host can always read and change it.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum MemoryAccess {
    /// It can list, read, write, edit and delete memory files.
    #[default]
    ReadWrite,
    /// It can list and read them.
    ReadOnly,
    /// It gets no memory tools. Files that the host writes still reach its prompt.
    Off,
}

/// When Letta reflects on conversations in the background and rewrites memory.
///
/// **Letta runs dreaming with an unrestricted shell and no approvals**, outside the crate's
/// permissions and journal. That is why it is off by default.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Dreaming {
    /// Never.
    #[default]
    Off,
    /// After this many model steps, from 1 to 10,000.
    EverySteps(u32),
    /// When a conversation is compacted.
    OnCompaction,
}

impl Dreaming {
    const DEFAULT_STEPS: u32 = 25;

    /// Every 25 steps, as Letta does by default.
    pub const fn periodic() -> Self {
        Self::EverySteps(Self::DEFAULT_STEPS)
    }

    pub(crate) fn to_json(self) -> Value {
        let (trigger, steps) = match self {
            Self::Off => ("off", Self::DEFAULT_STEPS),
            Self::EverySteps(steps) => ("step-count", steps),
            Self::OnCompaction => ("compaction-event", Self::DEFAULT_STEPS),
        };
        json!({"trigger": trigger, "step_count": steps})
    }

    pub(crate) fn matches(self, reported: &Value) -> bool {
        let wanted = self.to_json();
        wanted["trigger"] == reported["trigger"]
            && (!matches!(self, Self::EverySteps(_))
                || wanted["step_count"] == reported["step_count"])
    }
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
    max_output_tokens: Option<u32>,
    temperature: Option<f64>,
    top_p: Option<f64>,
    reasoning_effort: Option<ReasoningEffort>,
    context_window: Option<u32>,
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

    /// What the gateway has to know of them.
    pub(crate) fn directive(&self) -> Directive {
        Directive {
            output_limit: self.max_output_tokens,
            context_window: self.context_window,
            temperature: self.temperature,
            top_p: self.top_p,
            ..Directive::default()
        }
    }

    pub(crate) fn to_json(&self, model: &str) -> Map<String, Value> {
        let effort = self.reasoning_effort.map(|effort| match effort {
            ReasoningEffort::None => "none",
            ReasoningEffort::Minimal => "minimal",
            ReasoningEffort::Low => "low",
            ReasoningEffort::Medium => "medium",
            ReasoningEffort::High => "high",
        });
        // Letta drops the effort for models that it can't tell are reasoning ones, but it copies
        // sampling parameters into the request as they are.
        let is_opaque =
            ["openai-compatible/", "lmstudio/", "llama.cpp/"].iter().any(|p| model.starts_with(p));
        let sampling = set_fields([
            ("temperature", json!(self.temperature)),
            ("top_p", json!(self.top_p)),
            ("reasoning_effort", json!(effort.filter(|_| is_opaque))),
        ]);
        // In Anthropic's format, Letta takes any effort at all for a wish to think.
        let speaks_anthropic = model.contains("claude")
            || ["anthropic/", "minimax", "kimi-coding/", "vercel-ai-gateway/"]
                .iter()
                .any(|p| model.starts_with(p));
        let no_thinking = effort == Some("none") && speaks_anthropic && !is_opaque;
        set_fields([
            (THINKING, json!(no_thinking.then(|| json!({"type": "disabled"})))),
            ("max_tokens", json!(self.max_output_tokens)),
            ("context_window_limit", json!(self.context_window)),
            ("reasoning_effort", json!(effort)),
            ("sampling_params", json!(Some(sampling).filter(|sampling| !sampling.is_empty()))),
        ])
    }
}

fn set_fields<const N: usize>(fields: [(&str, Value); N]) -> Map<String, Value> {
    let set = fields.into_iter().filter(|(_, value)| !value.is_null());
    set.map(|(name, value)| (name.to_owned(), value)).collect()
}
