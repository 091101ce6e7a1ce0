//! Turns a client's POST into one turn, or into the answer to one prompt.

use serde_json::Value;

use super::{
    Access, ChatRequest, ChatStream, Refusal,
    ids::{self, Version},
    reply::{OpenPrompt, Reply},
    request::{Action, ClientPart, Said},
};
use crate::{
    conversation::Conversation,
    definition::input::Input,
    store::transcript::TranscriptTurn,
    turn::Turn,
    types::{
        error::{Error, ErrorKind, Result},
        interaction::{Answer, InteractionResponse},
        message::Role,
    },
};

/// How a client wants a message's turn replaced.
enum Revision {
    Edit,
    /// With the version whose reply is to go, if the client names one.
    Regenerate(Option<Version>),
}

pub(super) async fn act(access: &Access, request: ChatRequest) -> Result<ChatStream, Refusal> {
    let (said, revision, before) = match request.action {
        Action::Continue { turn, parts } => return go_on(access, &turn, &parts).await,
        Action::Say { said, before } => (said, None, before),
        Action::Edit(said) => (said, Some(Revision::Edit), Vec::new()),
        Action::Regenerate { said, reply_of } => {
            let named = reply_of.as_deref().map(ids::split);
            if named.is_some_and(|(id, _)| id != said.id) {
                return Err(Refusal::new(400, "That reply can't be written again."));
            }
            let revision = Revision::Regenerate(named.map(|(_, version)| version));
            (said, Some(revision), Vec::new())
        }
    };
    let Said { id, pieces } = said;
    let input = access.options.clone().with_pieces(pieces);
    // Checked first, so that a bad message creates no conversation and rewinds nothing.
    let inner = &access.agent.inner;
    let checked = input.clone().into_request(&inner.definition.0.limits)?;
    checked.tools(&inner.tools).map_err(|error| {
        Error::new(ErrorKind::InvalidConfig, format!("an `Access` can't be used: {error}"))
    })?;
    let is_affordable = checked.bounds.check(0, 0);
    let chat = match access.find().await? {
        Some(chat) => chat,
        None => {
            is_affordable.clone()?;
            access.agent.conversation(&access.conversation).await?
        }
    };
    let turn = match revision {
        None => {
            let turn = chat.send(input.key(&id)).await?;
            leave_prompt(access, &chat, &before, &turn).await;
            turn
        }
        Some(revision) => {
            // Two copies of a request must not both take the other's turn for the one to replace.
            let name = format!("revision/{}", chat.queue.address.path());
            let lease = inner.state().lease(&name, "the conversation").await?;
            let revised = revise(&chat, &id, input, revision, is_affordable).await;
            lease.release().await;
            revised?
        }
    };
    Ok(ChatStream::new(access, &chat, turn, &[]).await)
}

/// Replaces the message's turn, and all after it, unless this request has done so before.
async fn revise(
    chat: &Conversation,
    id: &str,
    input: Input,
    revision: Revision,
    is_affordable: Result<()>,
) -> Result<Turn> {
    let active = chat.active_turns().await?;
    let recorded = chat.transcript().await?.unwrap_or_default().turns;
    let mut keys: Vec<_> = recorded.iter().filter_map(|turn| turn.key.as_deref()).collect();
    keys.extend(active.iter().map(Turn::key));
    let current = keys.iter().copied().rfind(|key| ids::split(key).0 == id);

    let is_hosts = |turn: &TranscriptTurn| {
        turn.key.as_deref() == current && turn.messages.iter().all(|it| it.role != Role::User)
    };
    if current.is_some() && recorded.iter().any(is_hosts) {
        return Err(Error::new(ErrorKind::NotFound, "the conversation has no such message"));
    }

    let latest = latest(chat, id, current.map(|key| ids::split(key).1)).await?;
    if let Some(latest) = latest {
        let key = latest.key(id);
        let may_be_repeat = match revision {
            // An unchanged edit of an earlier message still drops the turns after it.
            Revision::Edit => {
                keys.last() == Some(&key.as_str()) || latest.is_edit && current != Some(&key)
            }
            Revision::Regenerate(Some(named)) => latest.count > named.count,
            Revision::Regenerate(None) => {
                latest.count > 0 && !latest.is_edit && active.iter().any(|turn| turn.key() == key)
            }
        };
        if may_be_repeat && let Some(turn) = chat.turn(&key).await? {
            // The key is used, so this sends nothing, and tells whether the input is the same.
            match chat.send(input.clone().key(&key)).await {
                Err(error) if error.kind() != ErrorKind::KeyConflict => return Err(error),
                Err(_) if matches!(revision, Revision::Edit) => {}
                _ => return Ok(turn),
            }
        }
    }
    is_affordable?;
    let is_edit = matches!(revision, Revision::Edit);
    let next = latest.map_or(Version::FIRST, |latest| Version {
        count: latest.count.saturating_add(1),
        is_edit,
    });
    let input = input.key(next.key(id));
    if let Some(current) = current {
        // The rewind would be refused, with the user's own reply cancelled for nothing.
        if !active.iter().all(super::is_users) {
            return Err(Error::new(ErrorKind::Busy, "a turn that no user wrote is running"));
        }
        super::cancel(&active).await;
        // A turn that has failed without being sent is in no transcript.
        let recorded = chat.transcript().await?.unwrap_or_default().turns;
        if recorded.iter().any(|turn| turn.key.as_deref() == Some(current)) {
            return chat.replace(current, input).await;
        }
    }
    chat.send(input).await
}

/// The message's last version whose key is used. A rewind may have dropped it since.
async fn latest(chat: &Conversation, id: &str, known: Option<Version>) -> Result<Option<Version>> {
    let mut latest = match known {
        None if chat.turn(id).await?.is_none() => return Ok(None),
        known => known.unwrap_or(Version::FIRST),
    };
    'later: while let Some(count) = latest.count.checked_add(1) {
        for next in [true, false].map(|is_edit| Version { count, is_edit }) {
            if chat.turn(next.key(id)).await?.is_some() {
                latest = next;
                continue 'later;
            }
        }
        break;
    }
    Ok(Some(latest))
}

/// Cancels a turn whose prompt the user saw and wrote past. The SDK posts no answer while it waits
/// for the new message's reply, so that would wait for ever.
async fn leave_prompt(access: &Access, chat: &Conversation, shown: &[ClientPart], new: &Turn) {
    let active = chat.queue.live_turns();
    let Some((running, queued)) = active.split_first() else { return };
    let reply = Reply::so_far(running.clone());
    let was_shown = reply.prompt.as_ref().is_some_and(|prompt| {
        // A page has no stream of a turn that no user wrote, so it would never answer.
        let is_passed = !super::is_users(running) || part_of(prompt, shown).is_some();
        (prompt.is_question() || access.may_approve) && is_passed
    });
    if was_shown && queued.iter().any(|turn| turn.key() == new.key()) {
        running.cancel().await;
    }
}

/// Passes on the client's answer to the turn's open prompt, if it has one, and streams the rest.
async fn go_on(access: &Access, key: &str, parts: &[ClientPart]) -> Result<ChatStream, Refusal> {
    let gone = || Error::new(ErrorKind::NotFound, "the conversation has no such turn");
    let chat = access.find().await?.ok_or_else(gone)?;
    let turn = chat.turn(key).await?.ok_or_else(gone)?;
    let is_decision = |part: &ClientPart| part.state.as_deref() == Some("approval-responded");
    if !access.may_approve && parts.iter().any(is_decision) {
        return Err(Refusal::new(403, "Someone else has to decide that."));
    }
    if let Some(prompt) = Reply::so_far(turn.clone()).prompt
        && let Some(response) = response(&prompt, parts)?
    {
        match chat.respond(response).await {
            // Another tab or a copy of this request was first.
            Err(error) if error.kind() == ErrorKind::NotFound => {}
            responded => responded?,
        }
    }
    Ok(ChatStream::new(access, &chat, turn, parts).await)
}

fn part_of<'a>(prompt: &OpenPrompt, parts: &'a [ClientPart]) -> Option<&'a ClientPart> {
    parts.iter().rfind(|part| match &part.approval {
        _ if prompt.is_question() => part.tool_call_id.as_ref() == Some(&prompt.call),
        approval => approval.as_ref().is_some_and(|approval| approval.id == prompt.request.id),
    })
}

fn response(prompt: &OpenPrompt, parts: &[ClientPart]) -> Result<Option<InteractionResponse>> {
    let (Some(part), id) = (part_of(prompt, parts), &prompt.request.id) else { return Ok(None) };
    Ok(match (prompt.is_question(), part.state.as_deref(), &part.approval) {
        (true, Some("output-available"), _) => Some(InteractionResponse::answer(id, answer(part)?)),
        (true, Some("output-error"), _) => Some(InteractionResponse::cancel(id)),
        (false, Some("approval-responded"), Some(approval)) => {
            approval.approved.map(|approved| match approved {
                true => InteractionResponse::approve(id),
                false => InteractionResponse::deny(id, approval.reason.clone().unwrap_or_default()),
            })
        }
        _ => None,
    })
}

fn answer(part: &ClientPart) -> Result<Answer> {
    let output = part.output.as_ref().and_then(|output| serde_json::from_str(output.get()).ok());
    let answer = match output {
        Some(Value::String(text)) => Some(Answer::text(text)),
        Some(fields @ Value::Object(_)) => serde_json::from_value(fields).ok(),
        _ => None,
    };
    answer.ok_or_else(|| {
        let message = "an answer is text, or an object with `options` and `text`";
        Error::new(ErrorKind::InvalidResponse, message)
    })
}
