//! Keeps one page up to date: its conversation's feed and the list of conversations, on one socket.

use std::collections::HashMap;

use axum::extract::ws::{self, WebSocket};
use futures::{StreamExt, stream};
use letta_agent::{
    Agent, CallStatus, Conversation, Error, Event, Message, Part, ToolCall, Update,
    ai_sdk::Refusal, sanitize,
};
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
    let mut all = agent.conversations().await?;
    for info in all.iter_mut().filter(|info| info.title.is_none()) {
        // If this fails, the next list tries again.
        info.title = name(agent, &info.key).await.unwrap_or_default();
    }
    let entries = all.into_iter().map(|info| {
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

/// Names a conversation after its first message. The server does it, since a page can go at any moment.
async fn name(agent: &Agent, key: &str) -> letta_agent::Result<Option<String>> {
    let Some(chat) = agent.find_conversation(key).await? else { return Ok(None) };
    let queued = chat.active_turns().await?.first().and_then(|turn| turn.input().cloned());
    let recorded = chat.transcript().await?.unwrap_or_default().messages().next().cloned();
    let Some(first) = recorded.or(queued) else { return Ok(None) };
    if chat.info().await?.title.is_none() {
        let words: String = sanitize(&first.text()).trim().chars().take(60).collect();
        chat.rename(if words.is_empty() { "An image" } else { &words }).await?;
    }
    Ok(chat.info().await?.title)
}

/// Takes out what is meant for the host or the model: full errors, the turn's context, and why a call didn't run.
async fn for_page(chat: &Conversation, mut update: Update) -> letta_agent::Result<Value> {
    match &mut update {
        Update::Reload { active, .. } => {
            for turn in active.iter_mut() {
                hide_errors(&mut turn.reply);
                turn.prompt.iter_mut().for_each(|prompt| prompt.origin.context = Value::Null);
            }
            let mut recorded = chat.transcript().await?.unwrap_or_default().turns;
            for turn in &mut recorded {
                if let Some(key) = turn.error.take().and(turn.key.as_ref()) {
                    let error = chat.report(key).await?.and_then(|report| report.error);
                    turn.error = error.map(|error| Refusal::from(error).to_string());
                }
                turn.messages.iter_mut().for_each(hide_errors);
            }
            let mut rewound = chat.rewound_calls().await?;
            rewound.iter_mut().for_each(|(_, call)| for_customer(call));
            return Ok(
                json!({"type": "reload", "recorded": recorded, "active": active, "rewound": rewound}),
            );
        }
        Update::Event { event, .. } => match event {
            Event::ToolResult { call, .. } => for_customer(call),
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
            for_customer(call);
        }
    }
}

fn for_customer(call: &mut ToolCall) {
    let has_run =
        matches!(call.status, CallStatus::Succeeded | CallStatus::Failed) && !call.is_repeat;
    (call.error, call.output) = (None, call.output.take().filter(|_| has_run));
}
