use std::sync::Arc;

use serde_json::Value;

/// A request that Letta made of a [`ScriptedModel`](super::ScriptedModel).
#[derive(Clone, Debug)]
pub struct ModelRequest(pub(super) Arc<Value>);

impl ModelRequest {
    /// The whole body, in OpenAI's chat format.
    pub fn json(&self) -> &Value {
        &self.0
    }

    /// The system prompt, which holds the instructions and the memory.
    pub fn system(&self) -> String {
        self.with_roles(&["system", "developer"]).flat_map(texts).collect()
    }

    /// What the user has said, oldest first, without Letta's and the crate's reminders.
    pub fn user_texts(&self) -> Vec<String> {
        self.with_roles(&["user"]).map(said).filter(|text| !text.is_empty()).collect()
    }

    /// What the last user message says, without reminders. It is empty if it has only those.
    pub fn user_text(&self) -> String {
        self.with_roles(&["user"]).last().map(said).unwrap_or_default()
    }

    /// The reminders in the last user message, which is where the crate's own notes go.
    pub fn reminders(&self) -> String {
        let last = self.with_roles(&["user"]).last().into_iter();
        last.flat_map(texts).filter(|text| is_reminder(text)).collect()
    }

    /// The tool results that this request hands back, in order. There are none at a turn's start.
    pub fn tool_results(&self) -> Vec<String> {
        let last = self.messages().rev().take_while(|message| message["role"] == "tool");
        let mut results: Vec<_> = last.map(|message| texts(message).collect()).collect();
        results.reverse();
        results
    }

    /// The names of the tools that the model is shown.
    pub fn tool_names(&self) -> Vec<&str> {
        let tools = self.0["tools"].as_array().into_iter().flatten();
        tools.filter_map(|tool| tool["function"]["name"].as_str()).collect()
    }

    /// Whether the text occurs in any message, the system prompt included.
    pub fn mentions(&self, text: &str) -> bool {
        self.messages().flat_map(texts).any(|part| part.contains(text))
    }

    fn messages(&self) -> impl DoubleEndedIterator<Item = &Value> {
        self.0["messages"].as_array().into_iter().flatten()
    }

    fn with_roles(&self, roles: &[&str]) -> impl Iterator<Item = &Value> {
        self.messages().filter(move |message| roles.iter().any(|role| message["role"] == *role))
    }
}

fn texts(message: &Value) -> impl Iterator<Item = &str> {
    let parts = message["content"].as_array().into_iter().flatten();
    message["content"].as_str().into_iter().chain(parts.filter_map(|part| part["text"].as_str()))
}

fn said(message: &Value) -> String {
    texts(message).filter(|text| !is_reminder(text)).collect::<Vec<_>>().join("\n")
}

fn is_reminder(text: &str) -> bool {
    text.trim_start().starts_with("<system-reminder>")
}
