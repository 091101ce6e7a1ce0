//! Proves that Letta's id still stands for this conversation, and that Letta still has all of it.
//!
//! Letta numbers its conversations, and after losing its newest files it gives the same numbers out
//! again. It can also lose or tear a conversation's messages and say nothing. Neither can happen to
//! a server while it runs, so each proof is made once for each connection.

use std::{collections::HashSet, sync::Arc, time::Duration};

use async_trait::async_trait;
use futures::{
    StreamExt, TryStreamExt,
    stream::{self, BoxStream},
};

use super::{inner::RuntimeInner, pager};
use crate::{
    copies::AgentCopy,
    history::{History, Pager},
    letta::{
        client::LettaConversation,
        connection::{Connection, Proof},
        protocol::{
            command::Scope,
            note,
            record::{Body, Record},
        },
    },
    store::{
        state::{keys::CONVERSATIONS, records::ConversationRecord},
        transcript::TranscriptTurn,
    },
    types::{
        error::{Error, ErrorKind, Result},
        ids::TurnId,
        message::{Part, Role, Status},
    },
    util::boxed,
};

/// How far the clock of another machine's server usually is from the host's, and how far it may be.
const USUAL_SKEW: Duration = Duration::from_secs(2);
const REMOTE_SKEW: Duration = Duration::from_secs(300);

/// What Letta's messages say about a turn that the transcript has as completed.
#[derive(PartialEq)]
enum Trace {
    Whole,
    /// Its input is there, but not the end of its reply.
    Cut,
    /// A summary may well have replaced it, or it may be an input that Letta won't send.
    Unknown,
    Missing,
}

/// Letta's conversation of this record, or `None` if the id is gone or is now another's.
#[boxed]
pub(super) async fn find(
    runtime: &RuntimeInner,
    copy: &AgentCopy,
    record: &ConversationRecord,
) -> Result<Option<LettaConversation>> {
    if !record.has_copy() {
        return Ok(None);
    }
    let found = match copy.connection.retrieve_conversation(copy.id(), &record.letta_id).await {
        Err(error) if error.kind() == ErrorKind::NotFound => return Ok(None),
        found => found?,
    };
    let is_own = found.agent_id.as_ref() == Some(copy.id())
        && match record.letta_created {
            Some(created) => {
                found.created() == Some(created)
                    && !runtime.copies.is_anothers(copy, record).await?
            }
            None => copy.is_original() && is_plausible(runtime, copy, record, &found).await?,
        };
    if is_own {
        if let Some(model) = &copy.agent.model {
            copy.connection.fit_window(&found, model).await?;
        }
        copy.connection.note_proof(record.proof_key(), Proof::Identity);
    }
    Ok(is_own.then_some(found))
}

/// Whether the record's id is safe to use on this connection.
pub(super) async fn is_own(
    runtime: &RuntimeInner,
    copy: &AgentCopy,
    record: &ConversationRecord,
) -> Result<bool> {
    Ok(copy.connection.proof(&record.proof_key()).is_some()
        || find(runtime, copy, record).await?.is_some())
}

/// For a record of an earlier release, which lacks Letta's time of creation. A conversation that
/// Letta made before the record can't have taken its id since. A later one is either a fork that
/// the key went on in, or another key's.
async fn is_plausible(
    runtime: &RuntimeInner,
    copy: &AgentCopy,
    record: &ConversationRecord,
    found: &LettaConversation,
) -> Result<bool> {
    let connection = &copy.connection;
    let is_as_old_as = |record: &ConversationRecord| {
        let slack = if connection.peer.is_local { Duration::ZERO } else { USUAL_SKEW };
        found.created().is_some_and(|made| made <= record.created + slack)
    };
    if is_as_old_as(record) && connection.peer.is_local {
        return Ok(true);
    }
    let newest = match newest_turn(&history_of(copy, record)).await {
        Err(error) if is_unreadable(&error) => None,
        newest => newest?,
    };
    let turns = recorded_turns(runtime, record).await?;
    let has_own_turn = turns.iter().any(|turn| Some(&turn.id) == newest.as_ref());
    if is_as_old_as(record) && (has_own_turn || newest.is_none()) {
        return Ok(true);
    }
    // A turn of this key's proves little now, since forks share turns. The id belongs to the key
    // that was given it last.
    let others = runtime.state().get_all(&CONVERSATIONS.of_agent(&record.address.agent)).await?;
    let is_taken = others.iter().any(|other| {
        let was_given_it = match other.letta_created {
            Some(created) => found.created() == Some(created),
            None => other.created > record.created && is_as_old_as(other),
        };
        other.letta_id == record.letta_id && other.address != record.address && was_given_it
    });
    // Forgetting archives a conversation and leaves no record of whose it was.
    let is_forgotten = found.is_archived() && !record.archived && record.adopted_from.is_none();
    Ok(!is_taken && (has_own_turn || !is_forgotten))
}

/// The transcript's turns. A transcript that is damaged must not stop a conversation that Letta has
/// whole, so it counts as none.
pub(super) async fn recorded_turns(
    runtime: &RuntimeInner,
    record: &ConversationRecord,
) -> Result<Vec<TranscriptTurn>> {
    match runtime.transcript(record).read().await {
        Err(error) if error.kind() == ErrorKind::Corrupt => {
            tracing::warn!(%error, "a conversation can't be checked against its transcript");
            Ok(Vec::new())
        }
        read => Ok(read?.unwrap_or_default().turns),
    }
}

/// Those of them that were sent to Letta, and not imported.
pub(super) async fn turns_in_letta(
    runtime: &RuntimeInner,
    record: &ConversationRecord,
) -> Result<Vec<TranscriptTurn>> {
    let turns = recorded_turns(runtime, record).await?.into_iter();
    Ok(turns.filter(|turn| turn.key.is_some()).collect())
}

/// Whether Letta can read the conversation, and has it up to the transcript's last completed turn.
pub(super) async fn is_whole(
    copy: &AgentCopy,
    record: &ConversationRecord,
    turns: &[TranscriptTurn],
) -> Result<bool> {
    let (records, history) =
        (copy.connection.records(&record.letta_id, record.has_pictures), history_of(copy, record));
    match futures::join!(records.any(), has_turns(&history, copy, record, turns)) {
        (Err(error), _) if is_unreadable(&error) => Ok(false),
        (read, has_turns) => read.and(has_turns),
    }
}

/// Whether a history goes up to the transcript's last completed turn.
#[boxed]
pub(super) async fn has_turns(
    history: &History,
    copy: &AgentCopy,
    record: &ConversationRecord,
    turns: &[TranscriptTurn],
) -> Result<bool> {
    // The turns from before a rebuild are in Letta only as a recap.
    let last = turns.iter().rposition(|turn| turn.status == Some(Status::Completed));
    Ok(match last.filter(|_| !record.restoring).and_then(|last| turns.get(..=last)) {
        Some(completed) => matches!(
            trace(history, completed, skew(&copy.connection)).await?,
            Trace::Whole | Trace::Unknown
        ),
        None => {
            record.restoring
                || !record.has_history
                || !history.page(None, 1).await?.records.is_empty()
        }
    })
}

/// How far Letta's clock may be from the host's.
pub(super) fn skew(connection: &Connection) -> Duration {
    if connection.peer.is_local { Duration::ZERO } else { REMOTE_SKEW }
}

/// Reads back from the newest record until it can tell what became of the last of `turns`.
async fn trace(history: &History, turns: &[TranscriptTurn], skew: Duration) -> Result<Trace> {
    let Some((turn, earlier)) = turns.split_last() else { return Ok(Trace::Whole) };
    let (mut records, mut reply) = (newest_first(history), Vec::new());
    while let Some(record) = records.try_next().await? {
        match &record.body {
            _ if record.is_unknown_input() => return Ok(Trace::Unknown),
            Body::User(user) => match user.turn_id() {
                Some(id) if id == turn.id => return Ok(judge(turn, &reply)),
                Some(id) if earlier.iter().any(|turn| turn.id == id) => break,
                Some(_) => reply.clear(),
                None => {}
            },
            Body::Summary(_) => {
                let began = turn.messages.iter().find_map(|message| message.time);
                let is_older =
                    record.time().zip(began).is_some_and(|(at, began)| at + skew < began);
                return Ok(if is_older { Trace::Missing } else { Trace::Unknown });
            }
            _ => reply.push(record),
        }
    }
    Ok(Trace::Missing)
}

/// `reply` is what Letta has after the turn's input, newest first.
fn judge(turn: &TranscriptTurn, reply: &[Record]) -> Trace {
    let said = turn.messages.last().filter(|message| message.role == Role::Assistant);
    let ends_in_text = matches!(
        said.and_then(|message| message.parts.last()),
        Some(Part::Text { text }) if !text.trim().is_empty()
    );
    // The transcript leaves out the crate's own tools, so one of those may follow the last text.
    let is_end = |record: &Record| match &record.body {
        Body::Assistant(_) => Some(true),
        Body::Calls(calls) => Some(calls.iter().any(|call| note::is_hidden_tool(&call.name))),
        _ => None,
    };
    if !ends_in_text || reply.iter().find_map(is_end) == Some(true) {
        Trace::Whole
    } else {
        Trace::Cut
    }
}

/// Whether this turn is among the newest `depth` whose inputs Letta has stored.
pub(super) async fn has_input(
    copy: &AgentCopy,
    record: &ConversationRecord,
    turn: &TurnId,
    depth: usize,
    was_answered: bool,
) -> Result<bool> {
    // Letta's history hides the turn of an input with large pictures, and its log doesn't.
    let log = match record.has_pictures {
        true => copy.read_log(&record.letta_id).await?,
        false => None,
    };
    let history =
        log.map_or_else(|| history_of(copy, record), |log| pager::history_of(log.context));
    let restored_with = record.restored_with.as_deref();
    let (mut records, mut others) = (newest_first(&history), HashSet::new());
    while let Some(record) = records.try_next().await? {
        match &record.body {
            _ if record.is_unknown_input() => return Ok(was_answered),
            Body::User(user) if user.sent_by_crate() => {
                let is_it = user.turn_id() == Some(turn.as_str());
                others.insert(user.turn_id().map(str::to_owned));
                if is_it || others.len() >= depth {
                    return Ok(is_it);
                }
            }
            // Compaction has erased the ids. An input that the model never answered is sent again,
            // since a summary can't stand in for it. Nor can one from the store, which may lack the turn.
            Body::Summary(_) => return Ok(was_answered && restored_with != Some(record.id())),
            _ => {}
        }
    }
    Ok(false)
}

fn is_unreadable(error: &Error) -> bool {
    error.kind() == ErrorKind::Corrupt
}

/// The id of the last turn that the crate sent into the conversation.
async fn newest_turn(history: &History) -> Result<Option<String>> {
    let mut records = newest_first(history);
    while let Some(record) = records.try_next().await? {
        if let Body::User(user) = &record.body
            && let Some(id) = user.turn_id()
        {
            return Ok(Some(id.to_owned()));
        }
    }
    Ok(None)
}

/// The records in small pages, since the last few usually decide and each can hold large pictures.
pub(super) fn newest_first(history: &History) -> BoxStream<'_, Result<Record>> {
    const MAX_PAGE: usize = 32;
    let pages = stream::try_unfold(Some((None, 4)), move |next| async move {
        let Some((cursor, size)) = next else { return Ok::<_, Error>(None) };
        let page = history.page(cursor, size).await?;
        let next = page.older.map(|older| (Some(older), MAX_PAGE.min(size * 2)));
        Ok(Some((stream::iter(page.records.into_iter().rev().map(Ok)), next)))
    });
    pages.try_flatten().boxed()
}

/// Letta's records under an id, on one connection, before anything is proven of them.
struct Unproven {
    connection: Arc<Connection>,
    scope: Scope,
    has_pictures: bool,
}

pub(super) fn history_of(copy: &AgentCopy, record: &ConversationRecord) -> History {
    let (connection, scope, has_pictures) =
        (Arc::clone(&copy.connection), copy.scope(&record.letta_id), record.has_pictures);
    History::new(Arc::new(Unproven { connection, scope, has_pictures }))
}

#[async_trait]
impl Pager for Unproven {
    fn agent_id(&self) -> String {
        self.scope.agent_id.to_string()
    }

    async fn fetch(&self, before: Option<&str>, limit: usize) -> Result<String> {
        let records = self.connection.records(&self.scope.conversation_id, self.has_pictures);
        records.page(before, limit).await
    }
}
