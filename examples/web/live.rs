//! Keeps one page up to date: its conversation's feed and the list of conversations, on one socket.

use std::collections::HashMap;

use axum::extract::ws::{self, WebSocket};
use futures::{StreamExt, stream};
use letta_agent::{Agent, Conversation, Error, Event, Message, Part, Update, ai_sdk::Refusal};
use serde_json::{Value, json};

/// Whenever this ends, the page connects again and starts afresh.
pub async fn serve(mut socket: WebSocket, agent: Agent, key: String) {
    if let Err(error) = relay(&mut socket, &agent, &key).await {
        let problem = json!({"type": "problem", "text": Refusal::from(error).to_string()});
        send(&mut socket, problem).await;
    }
}

async fn relay(socket: &mut WebSocket, agent: &Agent, key: &str) -> letta_agent::Result<()> {
    // It is opened before anything is read, so that no change falls between the two.
    let mut activities = agent.feed().await?.ready_chunks(256);
    let mut waiting = HashMap::new();
    let (mut chat, mut feed) = (None, stream::pending().boxed());
    let mut news = list(agent, &waiting).await?;
    let mut may_be_new = true;
    loop {
        // A conversation exists from its first message on, which any tab may send.
        if std::mem::take(&mut may_be_new) && chat.is_none() {
            chat = agent.find_conversation(key).await?;
            if let Some(chat) = &chat {
                feed = chat.feed(None).await?.boxed();
            }
        }
        if !send(socket, news).await {
            break;
        }
        news = tokio::select! {
            item = feed.next() => match item.zip(chat.as_ref()) {
                Some((item, chat)) => for_page(chat, item.update).await?,
                None => break,
            },
            Some(changed) = activities.next() => {
                may_be_new = changed.iter().any(|activity| activity.conversation == key);
                waiting.extend(changed.into_iter().map(|it| (it.conversation, it.waiting)));
                waiting.retain(|_, is_waiting| *is_waiting);
                list(agent, &waiting).await?
            }
            // The page sends nothing, so this is its goodbye.
            _ = socket.recv() => break,
        };
    }
    Ok(())
}

/// Says whether the page is still there.
async fn send(socket: &mut WebSocket, news: Value) -> bool {
    socket.send(ws::Message::text(news.to_string())).await.is_ok()
}

async fn list(agent: &Agent, waiting: &HashMap<String, bool>) -> letta_agent::Result<Value> {
    let entries = agent.conversations().await?.into_iter().map(|info| {
        let (waiting, info) = (waiting.contains_key(&info.key), json!(info));
        json!({
            "key": info["key"],
            "title": info["title"],
            "last_active": info["last_active"],
            "waiting": waiting,
        })
    });
    Ok(json!({"type": "list", "conversations": Vec::from_iter(entries)}))
}

/// Takes out what is meant for the host: full errors, and the turn's context.
async fn for_page(chat: &Conversation, mut update: Update) -> letta_agent::Result<Value> {
    match &mut update {
        Update::Reload { active, .. } => {
            for turn in active.iter_mut() {
                hide_errors(&mut turn.reply);
                turn.prompt.iter_mut().for_each(|prompt| prompt.origin.context = Value::Null);
            }
            let mut recorded = chat.transcript().await?.unwrap_or_default().turns;
            for turn in &mut recorded {
                turn.error = None;
                turn.messages.iter_mut().for_each(hide_errors);
            }
            return Ok(json!({"type": "reload", "recorded": recorded, "active": active}));
        }
        Update::Event { event, .. } => match event {
            Event::ToolResult { call, .. } => call.error = None,
            Event::PromptOpened { request, .. } => request.origin.context = Value::Null,
            Event::Retry { reason, .. } | Event::Waiting { reason, .. } => reason.clear(),
            _ => {}
        },
        Update::Ended { outcome, .. } => {
            hide_errors(&mut outcome.message);
            outcome.tool_calls.clear();
            outcome.error = (outcome.error.take())
                .map(|error| Error::new(error.kind(), Refusal::from(error).to_string()));
        }
        _ => {}
    }
    Ok(json!(update))
}

fn hide_errors(message: &mut Message) {
    for part in &mut message.parts {
        if let Part::ToolCall { call, .. } = part {
            call.error = None;
        }
    }
}
