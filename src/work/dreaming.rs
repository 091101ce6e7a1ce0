//! Answers the alarms that call for a dream.
//!
//! A dream is a keyed turn in a hidden conversation, which is removed once that has ended. Its record
//! names the turn first, so whoever answers the alarm after a crash joins the same one.

use std::sync::Arc;

use serde_json::json;

use super::continuing;
use crate::{
    conversation::{
        Conversation, Source, forget,
        inner::{AgentInner, RuntimeInner},
    },
    definition::request::{Content, Piece, TurnRequest},
    store::{
        memory::shown,
        state::{
            LeaseGuard,
            cause::Cause,
            keys::{self, DREAMS, ERASURES, SETTLED},
            knowledge::{Dream, Dreamt, Erasure},
            records::ConversationRecord,
        },
        transcript::TranscriptTurn,
    },
    tool::run::cut,
    turn::{Exclusive, Mode, Turn},
    types::{
        error::{Error, ErrorKind, Result},
        ids::{ConversationAddress, TurnKey, random_id},
        message::{Role, Status},
        settings::Dreaming,
        time,
    },
    waiting::alarm::Alarm,
};

const MAX_ENDS: usize = 32;
/// Each failure halves what the next dream reads. After so many, a turn that fails alone is passed over.
const FAILURES_BEFORE_SKIPPING: u32 = 3;

pub(super) async fn answer(runtime: &Arc<RuntimeInner>, alarm: &Alarm) -> Result<()> {
    let (state, key) = (runtime.state(), DREAMS.at(&alarm.path));
    let mut agent = None;
    if let Some(source) = source(runtime, &alarm.path).await? {
        let Some(found) = continuing::agent(runtime, &source.address.agent).await? else {
            return Ok(());
        };
        agent = Some((found, source.address));
    }
    let lease = state.try_lease(key.as_str().to_owned()).await?;
    let lease = lease.ok_or_else(|| Error::busy("the conversation", "a dream"))?;
    if let Some((agent, address)) = &agent {
        while dream(agent, address, &lease).await? {}
    }
    lease.delete(&alarm.key()).await?;
    lease.release().await;
    Ok(())
}

/// `None` if the conversation or its agent is going or gone.
async fn source(runtime: &RuntimeInner, path: &str) -> Result<Option<ConversationRecord>> {
    let Some(record) = runtime.state().get(&keys::conversation_at(path)).await? else {
        return Ok(None);
    };
    let agent = runtime.state().get(&keys::agent(&record.address.agent)).await?;
    Ok(agent.is_some_and(|it| !it.deleting && record.lives_in(&it.identity)).then_some(record))
}

/// Sees one dream through, and says whether there may be more to read.
async fn dream(
    agent: &Arc<AgentInner>,
    address: &ConversationAddress,
    lease: &LeaseGuard,
) -> Result<bool> {
    let (runtime, key) = (&agent.runtime, DREAMS.at(&address.path()));
    let mut dreamt = runtime.state().get(&key).await?.unwrap_or_default();
    let hidden = Conversation::new(agent, &address.of_dreams());
    let is_off = agent.definition.0.dreaming == Dreaming::Off;
    let begun = match &dreamt.open {
        Some(open)
            if !is_off
                && runtime.state().has(&keys::conversation(&hidden.queue.address)).await? =>
        {
            hidden.queue.look_up(TurnKey::new(&open.key)?).await?
        }
        _ => None,
    };
    let mut has_more = begun.is_some();
    let turn = match begun {
        Some(turn) => Some(turn),
        None => {
            forget::remove_dream(runtime, address).await?;
            if is_off || unread(agent, address, &dreamt).await?.is_none() {
                return Ok(false);
            }
            let (dreamt, has_more, hidden) = (&mut dreamt, &mut has_more, &hidden);
            let begin =
                |owner| async move { begin(hidden, owner, address, lease, dreamt, has_more).await };
            hidden.queue.exclusive(Mode::Wait, begin).await?
        }
    };
    let Some(turn) = turn else {
        return forget::remove_dream(runtime, address).await.map(|()| false);
    };
    let outcome = turn.outcome().await;
    let is_settled = runtime
        .state()
        .has(&SETTLED.of_turn(&hidden.queue.address, &TurnKey::new(&outcome.key)?))
        .await?;
    match &outcome.error {
        Some(error) if outcome.will_resume || !is_settled && error.is_retryable() => {
            return Err(error.clone().retryable(true));
        }
        Some(error) => {
            tracing::warn!(kind = %error.kind(), "a dream has failed, and the next reads its turns again")
        }
        None => {}
    }
    let mut goes_on = false;
    if let Some((source, open)) = source(runtime, &address.path()).await?.zip(dreamt.open.take()) {
        // A dream can change nothing once its conversation is rewound.
        let is_rewound = !open.still_reads(&source);
        let is_refused = outcome
            .error
            .as_ref()
            .is_some_and(|it| it.kind() == ErrorKind::Model && !it.is_outage());
        dreamt.failures = dreamt.failures.saturating_add(is_refused.into());
        let is_skipped =
            is_refused && open.turns.len() == 1 && dreamt.failures >= FAILURES_BEFORE_SKIPPING;
        let is_done = !is_rewound && (outcome.status == Status::Completed || is_skipped);
        if is_done {
            dreamt.ends.push(open.end);
            dreamt.ends.drain(..dreamt.ends.len().saturating_sub(MAX_ENDS));
            dreamt.failures = 0;
        }
        goes_on = is_done && has_more && !is_skipped;
        lease.put(&key, &dreamt).await?;
    }
    forget::remove_dream(runtime, address).await.map(|()| goes_on)
}

/// The turns are read under the hidden conversation's lease, so that an erasure which begins later
/// reaches them there.
async fn begin(
    hidden: &Conversation,
    owner: Exclusive,
    address: &ConversationAddress,
    lease: &LeaseGuard,
    dreamt: &mut Dreamt,
    has_more: &mut bool,
) -> Result<Option<Turn>> {
    let (agent, state) = (&hidden.inner, hidden.inner.state());
    hidden.try_open(&owner, &Source::New).await?;
    let is_own =
        |it: &Erasure| matches!(it, Erasure::Text { agent, .. } if *agent == address.agent);
    if state.get_undamaged(&ERASURES.all()).await?.iter().any(is_own) {
        return Err(Error::busy("the agent", "an erasure"));
    }
    let Some((source, turns)) = unread(agent, address, dreamt).await? else { return Ok(None) };
    // A quarter of the window, where the files that are always shown can have three fifths.
    let room = shown::limit(agent.runtime.copies.window(&agent.address)) * 5 / 12;
    let (mut text, mut read) = (String::new(), Vec::new());
    for (turn, number) in turns.iter().zip(1..) {
        let lines = quote(turn, number, room / 2);
        if !read.is_empty() && text.len() + lines.len() > room >> dreamt.failures.min(16) {
            break;
        }
        text += &lines;
        read.push(turn);
    }
    let Some(last) = read.last() else { return Ok(None) };
    let key = format!("dream:{}", random_id());
    *has_more = read.len() < turns.len();
    dreamt.open = Some(Dream {
        key: key.clone(),
        conversation: address.key.clone(),
        created: source.created,
        rewinds: source.rewinds,
        turns: read.iter().map(|turn| turn.name().to_owned()).collect(),
        end: last.id.clone(),
    });
    lease.put(&DREAMS.at(&address.path()), dreamt).await?;
    let content = Content { pieces: vec![Piece::Text(text)], is_event: true, ..Content::default() };
    let request =
        TurnRequest { cause: Cause::Dream, key: Some(key), content, ..TurnRequest::default() };
    owner.submit(hidden.job(request)).await.map(Some)
}

/// The conversation's record with the turns that no dream has read, if there are any.
async fn unread(
    agent: &AgentInner,
    address: &ConversationAddress,
    dreamt: &Dreamt,
) -> Result<Option<(ConversationRecord, Vec<TranscriptTurn>)>> {
    let Some(record) = source(&agent.runtime, &address.path()).await? else { return Ok(None) };
    if record.rewinding.is_some() {
        return Err(Error::busy("the conversation", "a rewind"));
    }
    let mut turns = agent.runtime.transcript(&record).read().await?.unwrap_or_default().turns;
    let last = turns.iter().rposition(|turn| dreamt.ends.contains(&turn.id));
    turns.drain(..last.map_or(0, |last| last + 1));
    let has_words =
        |turn: &TranscriptTurn| turn.messages.iter().any(|it| !it.text().trim().is_empty());
    turns.retain(|turn| turn.status.is_some() && !turn.failed_unanswered() && has_words(turn));
    Ok((!turns.is_empty()).then_some((record, turns)))
}

/// A call's arguments and result are left out, so that nothing in them can pass for the user's word.
fn quote(turn: &TranscriptTurn, number: u32, chars: usize) -> String {
    let lines = turn.messages.iter().map(|message| {
        let from = if message.role == Role::User { "user" } else { "assistant" };
        let (date, text) =
            (json!(message.time.map(time::format)), json!(cut(message.text(), chars)));
        let calls =
            Vec::from_iter(message.tool_calls().map(|call| json!([call.name, call.status])));
        let calls =
            if calls.is_empty() { String::new() } else { format!(r#","calls":{}"#, json!(calls)) };
        format!(
            "{{\"turn\":{number},\"time\":{date},\"from\":\"{from}\",\"text\":{text}{calls}}}\n"
        )
    });
    lines.collect()
}
