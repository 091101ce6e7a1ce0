//! History, transcripts, search and images against real Letta.

#[path = "../common/mod.rs"]
mod common;
mod display;
mod images;
mod managing;
mod paging;
mod transcripts;

use std::fmt::Debug;

use letta_agent::{Conversation, ErrorKind, Message, history::project};

async fn from_history(chat: &Conversation) -> Vec<Message> {
    project(&chat.history().load().await.unwrap().records)
}

async fn from_transcript(chat: &Conversation) -> Vec<Message> {
    chat.transcript().await.unwrap().unwrap_or_default().messages().cloned().collect()
}

fn texts(messages: &[Message]) -> Vec<String> {
    messages.iter().map(Message::text).collect()
}

fn kind(result: letta_agent::Result<impl Debug>) -> ErrorKind {
    result.unwrap_err().kind()
}
