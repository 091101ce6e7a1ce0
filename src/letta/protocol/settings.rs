//! A host's settings in the form that Letta takes.

use serde_json::{Map, Value, json};

use super::mark::Directive;
use crate::types::settings::{ModelSettings, ReasoningEffort};

/// The model setting that turns thinking off.
pub(crate) const THINKING: &str = "thinking";

impl ModelSettings {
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
