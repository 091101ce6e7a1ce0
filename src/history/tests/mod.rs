//! Rows in the shapes that Letta stores, and pagers that serve them.

mod paging;
mod projection;
mod search;

use std::sync::{Arc, Mutex};

use async_trait::async_trait;
use base64::{Engine, engine::general_purpose::STANDARD};
use serde_json::{Value, json};

use super::{History, Pager};
use crate::{Error, ErrorKind, Result};

const AGENT: &str = "agent-1";

fn user_with(otid: &str, content: Value) -> Value {
    json!({ "message_type": "user_message", "otid": otid, "content": content })
}

/// A message that the crate sent.
fn user(text: &str) -> Value {
    user_with(&format!("la-{}", crate::types::ids::random_id()), json!([text_part(text)]))
}

/// A message from Letta itself, or from another client.
fn foreign(text: &str) -> Value {
    user_with(&crate::types::ids::random_id(), json!([text_part(text)]))
}

fn text_part(text: &str) -> Value {
    json!({ "type": "text", "text": text })
}

fn image_part(size: usize) -> Value {
    let mut bytes = b"GIF89a".to_vec();
    bytes.resize(size, 0);
    let source =
        json!({ "type": "base64", "media_type": "image/gif", "data": STANDARD.encode(bytes) });
    json!({ "type": "image", "source": source })
}

fn assistant(text: &str) -> Value {
    json!({ "message_type": "assistant_message", "content": [text_part(text)] })
}

fn summary() -> Value {
    json!({ "id": "summary", "message_type": "summary_message", "summary": "earlier" })
}

/// Gives each row the fields that all have, and an id unless it has one.
fn numbered(rows: impl IntoIterator<Item = Value>) -> Vec<Value> {
    let complete = |(number, mut row): (usize, Value)| {
        row.as_object_mut().unwrap().entry("id").or_insert(json!(format!("m{number}")));
        row["agent_id"] = json!(AGENT);
        row["date"] = json!("2026-01-02T03:04:05.678Z");
        row
    };
    rows.into_iter().enumerate().map(complete).collect()
}

/// `count` rows, whose texts are their numbers.
fn chat(count: usize) -> Vec<Value> {
    numbered((0..count).map(|n| if n % 2 == 0 { user } else { assistant }(&n.to_string())))
}

/// Pages as Letta does, where an unknown cursor means the newest page.
#[derive(Default)]
struct Rows {
    rows: Mutex<Vec<Value>>,
    limits: Mutex<Vec<usize>>,
    max_frame: Option<usize>,
}

#[async_trait]
impl Pager for Rows {
    fn agent_id(&self) -> String {
        AGENT.into()
    }

    async fn fetch(&self, before: Option<&str>, limit: usize) -> Result<String> {
        self.limits.lock().unwrap().push(limit);
        let rows = self.rows.lock().unwrap();
        let end = rows.iter().position(|row| row["id"].as_str() == before).unwrap_or(rows.len());
        let page: Vec<_> = rows[..end].iter().rev().take(limit).collect();
        let next_before = page.last().map(|row| &row["id"]);
        let frame =
            json!({ "messages": page, "next_before": next_before, "has_more": end > limit });
        let frame = frame.to_string();
        if self.max_frame.is_some_and(|max| frame.len() > max) {
            return Err(Error::new(ErrorKind::Disconnected, "the frame is too large"));
        }
        Ok(frame)
    }
}

fn serve(rows: Vec<Value>) -> (History, Arc<Rows>) {
    let pager = Arc::new(Rows { rows: Mutex::new(rows), ..Rows::default() });
    (History::new(pager.clone()), pager)
}

/// Gives these answers in order, and then hangs.
struct Script(Mutex<std::vec::IntoIter<Result<String>>>);

#[async_trait]
impl Pager for Script {
    fn agent_id(&self) -> String {
        AGENT.into()
    }

    async fn fetch(&self, _: Option<&str>, _: usize) -> Result<String> {
        let answer = self.0.lock().unwrap().next();
        match answer {
            Some(answer) => answer,
            None => std::future::pending().await,
        }
    }
}

fn script(answers: Vec<Result<String>>) -> History {
    History::new(Arc::new(Script(Mutex::new(answers.into_iter()))))
}
