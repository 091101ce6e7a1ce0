//! The model's calls of the memory tools.

use letta_agent::{
    Conversation,
    testing::{Reply, ScriptedModel},
};
use serde_json::json;

use super::run;

/// Runs a turn in which the model makes these calls, one in each step, and returns their results.
pub async fn results_of<const N: usize>(
    model: &ScriptedModel,
    chat: &Conversation,
    calls: [Reply; N],
) -> [String; N] {
    let asked = model.requests().len();
    model.push(calls);
    assert_eq!(run(chat, "Go on").await.into_result().unwrap().text, "ok");
    let results = Vec::from_iter(model.requests()[asked..].iter().flat_map(|it| it.tool_results()));
    results.try_into().unwrap()
}

pub fn write(path: &str, content: &str) -> Reply {
    Reply::call("memory_write", json!({"path": path, "content": content}))
}

pub fn edit(path: &str, old: &str, new: &str) -> Reply {
    Reply::call("memory_edit", json!({"path": path, "old_text": old, "new_text": new}))
}

pub fn read(path: &str) -> Reply {
    Reply::call("memory_read", json!({"path": path}))
}

pub fn search(query: &str) -> Reply {
    Reply::call("memory_search", json!({"query": query}))
}
