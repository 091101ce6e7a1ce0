//! A conversation's turns as the SDK's UI messages.

use std::collections::{HashMap, HashSet};

use futures::StreamExt;
use serde_json::{Value, json};

use super::{
    ids,
    reply::{self, CallEnd, Piece, Reply},
};
use crate::{
    conversation::Conversation,
    letta::protocol::{
        note::ASK_USER,
        record::{Body, Content},
    },
    store::transcript::TranscriptTurn,
    types::{
        error::{ErrorKind, Result},
        message::{CallStatus, Message, Part, Role, Status, ToolCall},
    },
    util::threads::blocking,
};

/// A client posts its history back, and there has to be room for a new message's images too.
const MAX_IMAGE_BYTES: usize = 12 * 1024 * 1024;
const IMAGE_TYPES: [&str; 4] = ["image/png", "image/jpeg", "image/gif", "image/webp"];

pub(super) async fn messages(chat: &Conversation, may_approve: bool) -> Result<Vec<Value>> {
    // In this order, a turn that ends between the two reads is in both and not in neither.
    let active = match chat.active_turns().await {
        Err(elsewhere) if elsewhere.kind() == ErrorKind::Busy => Vec::new(),
        active => active?,
    };
    let recorded = chat.transcript().await?.unwrap_or_default().turns;
    let (mut images, mut rewound) = (images(chat, &recorded).await, chat.rewound_calls().await?);
    blocking(move || {
        let (mut messages, mut shown) = (Vec::new(), HashSet::new());
        let live = |key: &str| active.iter().find(|turn| turn.key() == key).cloned();
        let mut rewound_up_to = |place| {
            Vec::from_iter(
                rewound.extract_if(.., |(before, _)| *before <= place).map(|(_, call)| call),
            )
        };
        for (place, turn) in recorded.iter().enumerate() {
            let key = turn.key.as_deref().unwrap_or(&turn.id);
            let of = |role| turn.messages.iter().find(|message| message.role == role);
            let urls = images.remove(&turn.id).unwrap_or_default();
            messages.extend(of(Role::User).and_then(|said| from_user(key, said, urls)));
            let mut reply = match live(key).filter(|_| turn.status.is_none()) {
                Some(live) => Reply::so_far(live),
                None => of(Role::Assistant).map(Reply::recorded).unwrap_or_default(),
            };
            reply.usage = turn.usage.unwrap_or(reply.usage);
            reply.put_first(rewound_up_to(place));
            messages.push(from_assistant(key, &reply, turn.status, may_approve));
            shown.insert(key);
        }
        for turn in active.iter().filter(|turn| !shown.contains(turn.key())) {
            messages.extend(turn.input().and_then(|said| from_user(turn.key(), said, Vec::new())));
            let mut reply = Reply::so_far(turn.clone());
            reply.put_first(rewound_up_to(usize::MAX));
            messages.push(from_assistant(turn.key(), &reply, None, may_approve));
        }
        // No turn has taken the place of theirs.
        let mut rest = Reply::default();
        rest.put_first(rewound_up_to(usize::MAX));
        if !rest.pieces.is_empty() {
            messages.push(from_assistant("~rewound", &rest, Some(Status::Cancelled), may_approve));
        }
        Ok(messages)
    })
    .await
}

/// The calls that ran in the turns which this one replaced.
pub(super) async fn rewound_before(chat: &Conversation, key: &str) -> Result<Vec<ToolCall>> {
    let rewound = chat.rewound_calls().await?;
    if rewound.is_empty() {
        return Ok(Vec::new());
    }
    let active = chat.queue.live_turns();
    let recorded = chat.transcript().await?.unwrap_or_default().turns;
    let mut keys = Vec::from_iter(recorded.iter().map(TranscriptTurn::name));
    let unsent =
        Vec::from_iter(active.iter().map(|turn| turn.key()).filter(|key| !keys.contains(key)));
    keys.extend(unsent);
    let place = keys.iter().rposition(|known| *known == key);
    Ok(rewound
        .into_iter()
        .filter(|(before, _)| Some(*before) == place)
        .map(|(_, call)| call)
        .collect())
}

fn from_user(key: &str, said: &Message, urls: Vec<(String, String)>) -> Option<Value> {
    let mut urls = urls.into_iter();
    let part = |part: &Part| match part {
        Part::Text { text } => Some(json!({"type": "text", "text": text})),
        Part::Image { image } => Some(match urls.next() {
            Some((media_type, url)) => json!({"type": "file", "mediaType": media_type, "url": url}),
            None => json!({
                "type": "data-image",
                "data": {"mediaType": image.media_type, "sha256": image.sha256},
            }),
        }),
        Part::ToolCall { .. } => None,
    };
    let parts: Vec<_> = said.parts.iter().filter_map(part).collect();
    (!parts.is_empty()).then(|| json!({"id": ids::split(key).0, "role": "user", "parts": parts}))
}

/// It has the parts that the turn's stream would have left, so that a client can go on from it.
fn from_assistant(key: &str, reply: &Reply, status: Option<Status>, may_approve: bool) -> Value {
    let own = reply.prompt.as_ref().filter(|prompt| may_approve || prompt.is_question());
    let is_alone = reply.unfinished().count() == 1;
    let mut parts = Vec::new();
    for piece in &reply.pieces {
        let (id, call) = match piece {
            Piece::Prose(prose) if prose.text.is_empty() => continue,
            Piece::Prose(prose) => {
                parts.push(json!({"type": prose.kind, "text": prose.text, "state": "done"}));
                continue;
            }
            Piece::Call { id, call } => (id, call),
        };
        let state = match own.filter(|prompt| prompt.call == *id) {
            _ if status.is_some() || call.status != CallStatus::NotStarted => {
                match CallEnd::of(call) {
                    CallEnd::Output(output) => {
                        json!({"state": "output-available", "output": output})
                    }
                    CallEnd::Error(text) => json!({"state": "output-error", "errorText": text}),
                    CallEnd::Denied => {
                        json!({"state": "output-denied", "approval": {"id": id, "approved": false}})
                    }
                }
            }
            Some(prompt) if prompt.is_question() => {
                json!({"state": "input-available", "input": prompt.input(), "providerExecuted": false})
            }
            Some(prompt) => {
                let mut approval = json!({"id": prompt.request.id});
                if let Some(descriptor) = prompt.descriptor() {
                    approval["descriptor"] = descriptor;
                }
                json!({"state": "approval-requested", "input": prompt.input(), "approval": approval})
            }
            None if is_alone && call.name != ASK_USER => json!({"state": "input-available"}),
            None => continue,
        };
        let mut part = json!({
            "type": format!("tool-{}", call.name),
            "toolCallId": id,
            "input": call.arguments,
            "providerExecuted": true,
        });
        if reply.rewound.contains(id) {
            part["callProviderMetadata"] = reply::rewound_mark();
        }
        if let (Some(part), Value::Object(state)) = (part.as_object_mut(), state) {
            part.extend(state);
        }
        parts.extend([json!({"type": "step-start"}), part]);
    }
    if parts.is_empty() {
        parts.push(json!({"type": "step-start"}));
    }
    let unended = if reply.prompt.is_some() { "waiting" } else { "running" };
    let metadata = reply::metadata(status.ok_or(unended), reply.usage);
    json!({"id": ids::reply(key), "role": "assistant", "parts": parts, "metadata": metadata})
}

/// The newest images by their turns' ids, as media types and `data:` URLs. Only Letta has their
/// bytes, and the messages are worth having without them, so an error just ends the search.
async fn images(
    chat: &Conversation,
    turns: &[TranscriptTurn],
) -> HashMap<String, Vec<(String, String)>> {
    let has_image = |turn: &&TranscriptTurn| {
        turn.messages.iter().flat_map(|it| &it.parts).any(|part| matches!(part, Part::Image { .. }))
    };
    let mut wanted: HashSet<_> = turns.iter().filter(has_image).map(|turn| &*turn.id).collect();
    let (mut found, mut bytes, mut records) = (HashMap::new(), 0, chat.history().stream());
    while !wanted.is_empty()
        && let Some(Ok(record)) = records.next().await
    {
        let Body::User(user) = &record.body else { continue };
        let Some(id) = user.turn_id().filter(|id| record.has_image() && wanted.remove(*id)) else {
            continue;
        };
        let mut urls = Vec::new();
        for content in &user.content {
            if let Content::Image(image) = content
                && IMAGE_TYPES.contains(&image.media_type.as_str())
            {
                bytes += image.base64.len();
                let url = format!("data:{};base64,{}", image.media_type, image.base64);
                urls.push((image.media_type.clone(), url));
            }
        }
        if bytes > MAX_IMAGE_BYTES {
            break;
        }
        found.insert(id.to_owned(), urls);
    }
    found
}
