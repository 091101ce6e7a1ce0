use std::sync::Arc;

use axum::http::HeaderMap;
use serde_json::{Value, json};

/// A request that Letta made of a [`ScriptedModel`](super::ScriptedModel).
#[derive(Clone, Debug)]
pub struct ModelRequest(Arc<Received>);

#[derive(Debug)]
struct Received {
    path: String,
    headers: Vec<(String, String)>,
    body: Value,
    /// For another format than chat: its messages as chat would have them.
    as_chat: Option<Vec<Value>>,
}

impl ModelRequest {
    pub(super) fn new(path: &str, headers: HeaderMap, body: Value) -> Self {
        let text = |value: &[u8]| String::from_utf8_lossy(value).into_owned();
        let headers =
            headers.iter().map(|(name, value)| (name.to_string(), text(value.as_bytes())));
        let as_chat = (!path.ends_with("/chat/completions")).then(|| as_chat(&body));
        Self(Arc::new(Received {
            path: path.to_owned(),
            headers: headers.collect(),
            body,
            as_chat,
        }))
    }

    /// The whole body, in the format that it came in. The other methods read any format.
    pub fn json(&self) -> &Value {
        &self.0.body
    }

    /// The path that it was sent to.
    pub fn path(&self) -> &str {
        &self.0.path
    }

    /// One of its headers, such as `authorization`.
    pub fn header(&self, name: &str) -> Option<&str> {
        let found = self.0.headers.iter().find(|(known, _)| known.eq_ignore_ascii_case(name));
        found.map(|(_, value)| value.as_str())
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
        // For some models of OpenAI's, they are the first item of the input.
        let tools = self.json().get("tools").unwrap_or(&self.json()["input"][0]["tools"]);
        let tools =
            tools[0].get("functionDeclarations").unwrap_or(tools).as_array().into_iter().flatten();
        tools.filter_map(|tool| tool.get("function").unwrap_or(tool)["name"].as_str()).collect()
    }

    /// Whether the text occurs in any message, the system prompt included.
    pub fn mentions(&self, text: &str) -> bool {
        self.messages().flat_map(texts).any(|part| part.contains(text))
    }

    fn messages(&self) -> impl DoubleEndedIterator<Item = &Value> {
        self.0.as_chat.as_ref().or(self.json()["messages"].as_array()).into_iter().flatten()
    }

    fn with_roles(&self, roles: &[&str]) -> impl Iterator<Item = &Value> {
        self.messages().filter(move |message| roles.iter().any(|role| message["role"] == *role))
    }
}

fn as_chat(body: &Value) -> Vec<Value> {
    let result = |content: &Value| json!({"role": "tool", "content": content});
    let system = body.pointer("/systemInstruction/parts").unwrap_or(&body["system"]);
    let mut messages = vec![json!({"role": "system", "content": system})];
    for content in body["contents"].as_array().into_iter().flatten() {
        let parts = content["parts"].as_array().into_iter().flatten();
        let (results, said): (Vec<_>, Vec<_>) =
            parts.partition(|part| part.get("functionResponse").is_some());
        let responses = results.iter().map(|part| &part["functionResponse"]["response"]);
        messages.extend(responses.map(|it| result(it.get("error").unwrap_or(&it["output"]))));
        if !said.is_empty() {
            messages.push(json!({"role": content["role"], "content": said}));
        }
    }
    for message in body["messages"].as_array().or(body["input"].as_array()).into_iter().flatten() {
        let parts = message["content"].as_array().into_iter().flatten();
        let mut results = parts.filter(|part| part["type"] == "tool_result").peekable();
        if message["type"] == "function_call_output" {
            messages.push(result(&message["output"]));
        } else if results.peek().is_some() {
            messages.extend(results.map(|part| result(&part["content"])));
        } else if message["content"] != json!([]) {
            messages.push(message.clone());
        }
    }
    messages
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
