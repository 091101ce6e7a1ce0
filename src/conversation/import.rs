//! Brings earlier talk from another system into a conversation.

use super::{Conversation, inner::RuntimeInner};
use crate::{
    store::{memory::Owner, transcript::TranscriptTurn},
    turn::{ConversationLease, Mode, archived},
    types::{
        error::{Error, Result},
        ids::short_hash,
        message::{Message, Part, Role},
    },
    util::threads::blocking,
};

const MAX_MESSAGES: usize = 1_000_000;
const MAX_TEXT_BYTES: usize = 256 << 20;

impl Conversation {
    /// Adds earlier talk from another system, oldest first, after whatever the conversation has.
    ///
    /// All of it goes into the transcript with its times, where a search finds it. The next turn tells
    /// the model the newest part, up to about a quarter of its window. No tool runs, no model is asked,
    /// and pictures are kept as references only. Importing the same messages again changes nothing, so
    /// it is safe to repeat after an error.
    ///
    /// ```
    /// # use letta_agent::{Conversation, Message, Part, Role};
    /// # async fn example(chat: Conversation, then: std::time::SystemTime) -> letta_agent::Result<()> {
    /// let mut asked = Message::new(Role::User);
    /// asked.parts.push(Part::text("Who fixed the boiler?"));
    /// asked.time = Some(then);
    /// chat.import(vec![asked]).await?;
    /// # Ok(()) }
    /// ```
    ///
    /// # Errors
    ///
    /// - [`InvalidInput`](crate::ErrorKind::InvalidInput), for over a million messages or 256 MiB of
    ///   text, or a time that can't be stored.
    /// - [`Busy`](crate::ErrorKind::Busy), while a turn is queued or running.
    /// - [`Archived`](crate::ErrorKind::Archived).
    pub async fn import(&self, messages: Vec<Message>) -> Result<()> {
        let bytes = |part: &Part| if let Part::Text { text } = part { text.len() } else { 0 };
        let bytes: usize = messages.iter().flat_map(|message| &message.parts).map(bytes).sum();
        if messages.len() > MAX_MESSAGES || bytes > MAX_TEXT_BYTES {
            let message = "an import has at most a million messages and 256 MiB of text; split it";
            return Err(Error::invalid_input(message));
        }
        self.exclusive(Mode::Idle, |this, owner| async move {
            if owner.record().await?.archived {
                return Err(archived(&this.queue.address));
            }
            add_to_transcript(&this.inner.runtime, &owner, messages).await?;
            this.queue.hub.reload(None);
            this.inner
                .runtime
                .services
                .index
                .want_vectors(&Owner::Conversation(this.queue.address.clone()));
            Ok(())
        })
        .await
    }
}

pub(super) async fn add_to_transcript(
    runtime: &RuntimeInner,
    owner: &ConversationLease,
    messages: Vec<Message>,
) -> Result<()> {
    let (record, turns) = (owner.record().await?, blocking(move || turns_of(messages)).await?);
    let mut transcript = runtime.transcript(&record).read().await?.unwrap_or_default();
    let has = |id: &String| transcript.turns.iter().any(|turn| turn.id == *id);
    let Some(first) = turns.first().map(|turn| turn.id.clone()).filter(|id| !has(id)) else {
        return Ok(());
    };
    // The record goes first, and names a turn in vain if the transcript isn't written.
    let untold_from = record.untold_from.clone().filter(has).or(Some(first));
    let newest = turns.iter().flat_map(|turn| &turn.messages).filter_map(|it| it.time).max();
    owner
        .update_record(|record| {
            (record.untold_from, record.last_active) =
                (untold_from, record.last_active.max(newest));
            record.last_turn = turns.last().map(|turn| turn.id.clone());
        })
        .await?;
    transcript.turns.extend(turns);
    runtime.replace_transcript(&record, transcript, owner.lease()).await
}

/// A turn is what the user says, and the replies up to when the user speaks again.
fn turns_of(mut messages: Vec<Message>) -> Result<Vec<TranscriptTurn>> {
    messages.retain(|message| !message.parts.is_empty());
    let json = serde_json::to_string(&messages).map_err(|why| {
        Error::invalid_input(format!("a message can't be stored ({why}); check its time"))
    })?;
    let digest = short_hash(&json);
    let turns = messages.chunk_by(|_, next| next.role != Role::User).enumerate();
    let turn = |(number, messages): (usize, &[Message])| {
        TranscriptTurn::imported(format!("{digest}-{number}"), messages.to_vec())
    };
    Ok(turns.map(turn).collect())
}
