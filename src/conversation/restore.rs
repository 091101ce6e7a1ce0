//! Makes sure that Letta has a conversation whole, and restores it if it hasn't.
//!
//! A private server is given the stored context, so the model notices nothing. Where there is none, or
//! the server's files are out of reach, the conversation is rebuilt: its record is marked as
//! `restoring` until a turn completes, the first input that reaches Letta carries a recap of the
//! transcript, and each outcome says so.

use super::{creation, identity, import, inner::RuntimeInner, pager, recap};
use crate::{
    copies::{AgentCopy, AgentRef, only_copy_is_missing},
    history::project_text,
    letta::{
        client::ConversationChange,
        connection::Proof,
        process::files::Log,
        protocol::{message::LogMessage, record::RecordPage},
    },
    store::{
        context,
        state::{
            keys::SETTLED,
            knowledge::ContextEntry,
            records::{Context, ConversationRecord},
        },
        transcript::TranscriptTurn,
    },
    turn::ConversationLease,
    types::{
        error::{Error, ErrorKind, Result},
        ids::TurnId,
        message::Status,
    },
    util::{boxed, threads::blocking},
};

/// What a server has of a conversation.
enum Found {
    Whole,
    /// It lacks a copy that it can use, and is to be given these.
    Restorable(Vec<LogMessage>),
    Lost {
        is_own: bool,
    },
}

/// The conversation's record, once Letta is known to have the copy that it names, whole.
pub(super) async fn ensure_whole(
    runtime: &RuntimeInner,
    copy: &AgentCopy,
    owner: &ConversationLease,
) -> Result<ConversationRecord> {
    let record = owner.record().await?;
    if copy.connection.proof(&record.proof_key()) != Some(Proof::Content) {
        prove_or_replace(runtime, copy, owner).await?;
    }
    if !copy.is_private() {
        // The caller is about to change it, and a stored context would then be behind.
        let is_only_copy = record.adopted_from.is_some() && copy.is_original();
        let place = if is_only_copy { Context::OnlyInLetta } else { Context::InCopy };
        owner.update_record(|record| record.context = place).await?;
        if record.context_key().is_some() {
            context::delete_others(runtime.state(), owner.lease(), &owner.record().await?).await?;
        }
    }
    owner.record().await
}

#[boxed]
async fn prove_or_replace(
    runtime: &RuntimeInner,
    copy: &AgentCopy,
    owner: &ConversationLease,
) -> Result<()> {
    match inspect(runtime, copy, owner).await? {
        Found::Whole => {}
        Found::Restorable(messages) => restore(runtime, copy, owner, messages).await?,
        Found::Lost { is_own } => rebuild(runtime, copy, owner, is_own).await?,
    }
    let record = owner.record().await?;
    creation::note_new(copy, &record);
    drop_stale(runtime, &record).await;
    Ok(())
}

/// A failure is only logged, since the regular look at all copies drops them too.
pub(super) async fn drop_stale(runtime: &RuntimeInner, record: &ConversationRecord) {
    if let Err(error) = runtime.copies.drop_stale(&record.address, Some(record)).await {
        tracing::warn!(%error, "a stale copy of a conversation is not dropped yet");
    }
}

/// If a private server has a conversation whole that the store lacks, this takes it in.
async fn inspect(
    runtime: &RuntimeInner,
    copy: &AgentCopy,
    owner: &ConversationLease,
) -> Result<Found> {
    let record = owner.record().await?;
    let found = identity::find(runtime, copy, &record).await?;
    let is_only_copy = record.context == Context::OnlyInLetta;
    if is_only_copy {
        runtime.copies.note_former(copy, &record).await?;
    }
    // Even if Letta can't read the conversation's record, its log says when it was made.
    let log = match found.is_some()
        || is_only_copy && copy.is_original() && record.letta_created.is_some()
    {
        true => copy.read_log(&record.letta_id).await?,
        false => None,
    };
    let log = log.filter(|log| found.is_some() || log.created == record.letta_created);
    let is_usable = |log: &Log| found.is_some() && log.is_sound;
    if copy.is_private()
        && let Some(stored) = context::read(runtime.state(), &record).await?
    {
        return Ok(match log.filter(|log| log.has_all(&stored)) {
            Some(log) if is_usable(&log) => {
                runtime.copies.note_named(copy, &record).await.map(|()| Found::Whole)?
            }
            Some(Log { context: messages, .. }) => {
                // The new copy won't have what a compaction has replaced since the store was written.
                let entry = ContextEntry { messages };
                if let Some(key) = record.context_key().filter(|_| !entry.messages.is_empty()) {
                    owner.lease().put(&key, &entry).await?;
                }
                Found::Restorable(entry.messages)
            }
            None => Found::Restorable(stored),
        });
    }
    let turns = identity::turns_in_letta(runtime, &record).await?;
    let is_whole = match &log {
        Some(log) => {
            !log.has_gap
                && identity::has_turns(
                    &pager::history_of(log.context.clone()),
                    copy,
                    &record,
                    &turns,
                )
                .await?
        }
        None => found.is_some() && identity::is_whole(copy, &record, &turns).await?,
    };
    if !is_whole {
        let has_history = has_completed(&turns) || had_history(runtime, &record).await?;
        if is_only_copy && has_history && !copy.has_original().await? {
            let what = format!("the conversation {:?}", record.address.key.as_str());
            return Err(only_copy_is_missing(&what, "`Conversation::forget`"));
        }
        if let Some(found) = &found {
            runtime.copies.note_conversation(copy, &record.address, found).await?;
        }
        return Ok(Found::Lost { is_own: found.is_some() });
    }
    let was_active = found.as_ref().and_then(|found| found.last_active());
    let mut proven = record.clone();
    proven.has_history |=
        has_completed(&turns) || was_active.is_some() && record.letta_created.is_none();
    proven.letta_created = found.as_ref().map_or(record.letta_created, |found| found.created());
    proven.last_active = record.last_active.or(was_active);
    proven.former_ids.retain(|_| !is_only_copy);
    if let Some(log) = &log {
        runtime.copies.note_named(copy, &proven).await?;
        proven.context =
            context::create(owner.lease(), &record.address, log.context.clone()).await?;
    }
    owner
        .update_record(|now| {
            (now.has_history, now.letta_created, now.context) =
                (proven.has_history, proven.letta_created, proven.context);
            (now.last_active, now.former_ids) = (proven.last_active, proven.former_ids);
        })
        .await?;
    if log.is_some() {
        context::delete_others(runtime.state(), owner.lease(), &owner.record().await?).await?;
    }
    Ok(log.filter(|log| !is_usable(log)).map_or(Found::Whole, |log| Found::Restorable(log.context)))
}

fn has_completed(turns: &[TranscriptTurn]) -> bool {
    turns.iter().any(|turn| turn.status == Some(Status::Completed))
}

/// Whether there was anything to lose. A record of the first release doesn't say, but a turn's
/// key that is still stored does.
async fn had_history(runtime: &RuntimeInner, record: &ConversationRecord) -> Result<bool> {
    Ok(record.has_history
        || record.adopted_from.is_some()
        || record.has_copy()
            && record.letta_created.is_none()
            && !runtime.state().list(&SETTLED.of_conversation(&record.address)).await?.is_empty())
}

/// A crash before the record is written leaves only a copy that nothing names.
async fn restore(
    runtime: &RuntimeInner,
    copy: &AgentCopy,
    owner: &ConversationLease,
    messages: Vec<LogMessage>,
) -> Result<()> {
    let (address, first) =
        (owner.record().await?.address, messages.first().map(|it| it.id.clone()));
    let made = runtime.copies.make_conversation(copy, &address, messages).await?;
    tracing::debug!(agent = address.agent.id, to = %made.id, "a conversation is restored from the store");
    owner
        .update_record(|record| {
            record.move_to(made.id.clone(), made.created());
            (record.prompt, record.restored_with) = (Some(copy.prompt()), first);
        })
        .await
}

async fn rebuild(
    runtime: &RuntimeInner,
    copy: &AgentCopy,
    owner: &ConversationLease,
    is_own: bool,
) -> Result<()> {
    let lost = owner.record().await?;
    let mut has_past = has_completed(&identity::recorded_turns(runtime, &lost).await?);
    if !has_past && had_history(runtime, &lost).await? {
        // An adopted conversation has no transcript until it has had a turn.
        let stored =
            context::read(runtime.state(), &lost).await?.ok_or_else(|| beyond_rebuilding(&lost))?;
        let messages = blocking(move || Ok(project_text(&pager::records_of(&stored)))).await?;
        import::add_to_transcript(runtime, owner, messages).await?;
        has_past = true;
    }
    let new = runtime.copies.make_conversation(copy, &lost.address, Vec::new()).await?;
    let place = runtime.copies.new_context(copy, owner.lease(), &lost.address, Vec::new()).await?;
    if has_past {
        tracing::warn!(
            agent = lost.address.agent.id, from = %lost.letta_id, to = %new.id,
            "Letta has lost or damaged a conversation, which is rebuilt from its transcript"
        );
    }
    owner
        .update_record(|record| {
            record.move_to(new.id.clone(), new.created());
            (record.context, record.restoring) = (place, true);
            if lost.context == Context::OnlyInLetta {
                record.former_ids = vec![lost.letta_id.clone()];
            }
        })
        .await?;
    context::delete_others(runtime.state(), owner.lease(), &owner.record().await?).await?;
    if is_own {
        let _ = copy
            .connection
            .update_conversation(&lost.letta_id, &ConversationChange::Archived(true))
            .await;
    }
    Ok(())
}

/// Stores what the conversation's copy has gained. If that can't be read after the turn `completed`,
/// the copy is given up, and the next turn tells the model of that one from the transcript.
#[boxed]
pub(super) async fn keep(
    runtime: &RuntimeInner,
    owner: &ConversationLease,
    completed: Option<&TurnId>,
) -> Result<()> {
    let record =
        owner.find_record().await.filter(|it| it.context_key().is_some() && !it.forgetting);
    let Some(record) = record else { return Ok(()) };
    match (runtime.copies.keep_context(owner.lease(), &record).await, completed) {
        (Ok(false), Some(turn)) => {
            tracing::warn!(
                "Letta's files lack a turn that has completed, so the model will get a recap of it"
            );
            owner
                .update_record(|record| {
                    record.disown_copy();
                    record.untold_from = Some(turn.to_string());
                })
                .await
        }
        (kept, Some(_)) => kept.map(drop),
        // The copy stays ahead of the store, and the next turn brings that up to date.
        (_, None) => Ok(()),
    }
}

/// Has the store take in all that the conversation's copy holds. It makes no copy and changes none.
/// One that is only in Letta is waited for, and with `waits` so is any other.
#[boxed]
pub(crate) async fn take_in(
    runtime: &RuntimeInner,
    agent: &AgentRef,
    owner: &ConversationLease,
    waits: bool,
) -> Result<()> {
    let record = owner.record().await?;
    if record.context_key().is_some() || !record.has_copy() {
        return keep(runtime, owner, None).await;
    }
    let waits = waits || record.context == Context::OnlyInLetta;
    let Some(copy) = runtime.copies.existing(agent, waits).await? else { return Ok(()) };
    if matches!(inspect(runtime, &copy, owner).await?, Found::Whole) && !copy.is_private() {
        let records = read_all(&copy, &record).await?;
        let mut messages = blocking(move || Ok(LogMessage::of_records(&records))).await?;
        messages.iter_mut().for_each(|message| message.redact(copy.link.secrets()));
        let place = context::create(owner.lease(), &record.address, messages).await?;
        owner.update_record(|record| record.context = place).await?;
    } else if owner.record().await?.context == Context::OnlyInLetta {
        // Its own server has lost it, so the transcript is all that there is.
        runtime.copies.note_named(&copy, &record).await?;
        let ids = vec![record.letta_id];
        owner
            .update_record(|record| (record.context, record.former_ids) = (Context::InCopy, ids))
            .await?;
    }
    Ok(())
}

/// A remote conversation's records, oldest first.
async fn read_all(copy: &AgentCopy, record: &ConversationRecord) -> Result<Vec<serde_json::Value>> {
    const MAX_RECORDS: usize = 100_000;
    let (limit, mut all, mut before) =
        (if record.has_pictures { 8 } else { 1_000 }, Vec::new(), None);
    while all.len() < MAX_RECORDS {
        let records = copy.connection.records(&record.letta_id, record.has_pictures);
        let page = records.page(before.as_deref(), limit).await?;
        let page = blocking(move || {
            RecordPage::parse(&page).map_err(|why| {
                Error::new(ErrorKind::Server, "Letta's list of messages can't be read; try again")
                    .with_source(why)
            })
        })
        .await?;
        let is_last = !page.has_more || page.messages.is_empty() || page.next_before.is_none();
        all.extend(page.messages);
        if is_last {
            all.reverse();
            return Ok(all);
        }
        before = page.next_before;
    }
    let message = format!("a conversation has over {MAX_RECORDS} records in Letta; compact it");
    Err(Error::new(ErrorKind::Server, message))
}

/// What the model has to be told with the next input, if Letta has yet to get it.
pub(super) async fn recap(
    runtime: &RuntimeInner,
    copy: &AgentCopy,
    record: &ConversationRecord,
) -> Result<Option<Vec<String>>> {
    let is_empty = record.restoring
        && !copy.connection.records(&record.letta_id, record.has_pictures).any().await?;
    if !is_empty && record.untold_from.is_none() {
        return Ok(None);
    }
    let turns = identity::recorded_turns(runtime, record).await?;
    let first =
        turns.iter().position(|turn| is_empty || Some(&turn.id) == record.untold_from.as_ref());
    let turns = first.and_then(|first| turns.get(first..)).unwrap_or_default();
    match recap::of(turns, copy.connection.retrieve_agent(copy.id()).await?.context_window()) {
        // A scratch transcript may have been emptied since the rebuild.
        None if is_empty && record.has_history => Err(beyond_rebuilding(record)),
        recap => Ok(recap),
    }
}

/// For reading a conversation that is lost, which doesn't rebuild it.
pub(super) fn lost(record: &ConversationRecord) -> Error {
    let message = format!(
        "the conversation {:?} is gone from Letta; read its transcript, or send a turn to rebuild it",
        record.address.key.as_str()
    );
    Error::new(ErrorKind::NotFound, message)
}

fn beyond_rebuilding(record: &ConversationRecord) -> Error {
    let message = format!(
        "the conversation {:?} is gone from Letta or damaged there ({}), and there is no \
         transcript to rebuild it from; restore Letta's files, or forget it to start afresh",
        record.address.key.as_str(),
        record.letta_id
    );
    Error::new(ErrorKind::NotFound, message)
}
