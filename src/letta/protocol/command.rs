//! What a turn sends.

use std::time::Duration;

use serde::Serialize;
use serde_json::{Value, json};

use super::mark::{Directive, GATEWAY_TOOL};
use crate::{
    types::ids::{LettaAgentId, LettaConversationId},
    util::image::Image,
};

/// One conversation of one agent, as commands name it.
#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
pub(crate) struct Scope {
    pub agent_id: LettaAgentId,
    pub conversation_id: LettaConversationId,
}

#[derive(Clone, Debug, PartialEq)]
pub(crate) enum Outbound {
    /// With no content, Letta asks the model again and stores no message.
    /// `tools` are all that the model may see; `builtins` are those among them that are Letta's.
    Input {
        client_id: String,
        content: Vec<Value>,
        tools: Vec<String>,
        builtins: Vec<String>,
        /// Whether Letta may queue it. Letta then enters it in a ledger of the last hour's inputs,
        /// which it rewrites whole each time. Any other input begins at once or is refused.
        may_queue: bool,
    },
    Approve {
        request_id: String,
    },
    /// Approves a call, which Letta then runs with these arguments.
    ApproveWith {
        request_id: String,
        arguments: Value,
    },
    Deny {
        request_id: String,
        message: String,
    },
    CallResult {
        request_id: String,
        call_id: String,
        text: String,
        images: Vec<Image>,
        is_error: bool,
    },
    Abort,
}

impl Outbound {
    pub(crate) fn has_pictures(&self) -> bool {
        match self {
            Self::Input { content, .. } => content.iter().any(|part| part["type"] == "image"),
            Self::CallResult { images, .. } => !images.is_empty(),
            _ => false,
        }
    }
}

impl Outbound {
    pub(crate) fn into_json(self, runtime: &Scope) -> Value {
        let decide = |request_id: String, decision: Value| {
            let payload = json!({"kind": "approval_response", "request_id": request_id, "decision": decision});
            json!({"type": "input", "runtime": runtime, "payload": payload})
        };
        match self {
            // Without the toolset and the allowlist on every input, the model gets a shell.
            Self::Input { client_id, content, tools, builtins, may_queue } => json!({
                "type": "input",
                "request_id": client_id,
                "runtime": runtime,
                "payload": {
                    "kind": "create_message",
                    "messages": Vec::from_iter((!content.is_empty()).then(|| {
                        json!({"role": "user", "content": content, id_field(may_queue): client_id})
                    })),
                    "exclude_interactive_tools": true,
                    "client_toolset": {"base": "none", "include": builtins},
                    "client_tool_allowlist": tools,
                },
            }),
            Self::Approve { request_id } => decide(request_id, json!({"behavior": "allow"})),
            Self::ApproveWith { request_id, arguments } => {
                decide(request_id, json!({"behavior": "allow", "updated_input": arguments}))
            }
            Self::Deny { request_id, message } => {
                decide(request_id, json!({"behavior": "deny", "message": message}))
            }
            Self::CallResult { request_id, text, images, is_error, .. } => {
                call_result(&request_id, result_content(&text, &images), is_error)
            }
            Self::Abort => {
                json!({"type": "abort_message", "request_id": "abort", "runtime": runtime})
            }
        }
    }
}

/// History has either as the message's `otid`.
fn id_field(may_queue: bool) -> &'static str {
    if may_queue { "client_message_id" } else { "otid" }
}

pub(crate) fn call_result(request_id: &str, content: Vec<Value>, is_error: bool) -> Value {
    json!({
        "type": "external_tool_call_response",
        "request_id": request_id,
        "result": {"content": content, "is_error": is_error},
    })
}

/// The parts of a call's result. Letta silently drops an image in the form that an input has.
pub(crate) fn result_content(text: &str, images: &[Image]) -> Vec<Value> {
    // Providers refuse a blank text beside an image.
    let text = (images.is_empty() || !text.trim().is_empty()).then(|| text_part(text));
    let part = |image: &Image| json!({"type": "image", "mimeType": image.media_type(), "data": image.to_base64()});
    text.into_iter().chain(images.iter().map(part)).collect()
}

/// Replaces the host tools that this connection offers in `runtimes`. None unregisters them.
pub(crate) fn register_tools(runtimes: &[Scope], tools: &[Value]) -> Value {
    json!({
        "type": "runtime_external_tools_update",
        "updates": [{"runtimes": runtimes, "external_tools": tool_groups(tools)}],
    })
}

/// The registration of a tool that the host runs. Letta waits for its result for `timeout`.
pub(crate) fn host_tool(name: &str, description: &str, schema: &Value, timeout: Duration) -> Value {
    json!({
        "name": name,
        "description": description,
        "parameters": schema,
        // Letta would otherwise give up on a call after 10 s and let the model go on.
        "auto_background": false,
        "timeout_ms": timeout.as_secs() * 1000,
    })
}

/// The registration of the reserved tool that takes a directive to the gateway.
pub(crate) fn directive_tool(directive: &Directive) -> Value {
    let parameters = json!({"type": "object", "properties": {}});
    json!({"name": GATEWAY_TOOL, "description": json!(directive).to_string(), "parameters": parameters})
}

pub(crate) fn tool_groups(tools: &[Value]) -> Value {
    if tools.is_empty() { json!([]) } else { json!([{"tools": tools}]) }
}

pub(crate) fn text_part(text: &str) -> Value {
    json!({"type": "text", "text": text})
}

pub(crate) fn image_part(media_type: &str, base64: &str) -> Value {
    json!({"type": "image", "source": {"type": "base64", "media_type": media_type, "data": base64}})
}
