//! Tells an operator how a turn went, from the store alone.

use super::Conversation;
use crate::{
    store::{
        requests,
        state::{
            journal::{self, TurnState},
            keys::{PENDING, SETTLED},
            records::Details,
        },
    },
    types::{
        error::Result,
        ids::TurnKey,
        operation::{SentRequest, TurnReport},
        outcome::Ending,
    },
};

impl Conversation {
    /// How the turn with this key went, or has gone so far on any replica. It is `None` if the key is free,
    /// as it is once it has [expired](crate::RuntimeBuilder::key_retention). It needs no Letta.
    ///
    /// ```
    /// # async fn example(chat: letta_agent::Conversation) -> letta_agent::Result<()> {
    /// if let Some(report) = chat.report("ticket-981").await? {
    ///     println!("{:?}, after {} retries", report.status, report.retries.len());
    /// }
    /// # Ok(()) }
    /// ```
    ///
    /// # Errors
    ///
    /// [`InvalidInput`](crate::ErrorKind::InvalidInput), for the key.
    pub async fn report(&self, key: impl AsRef<str>) -> Result<Option<TurnReport>> {
        let (state, address) = (self.inner.state(), &self.queue.address);
        let key = TurnKey::new(key.as_ref())?;
        // The journal is read first, since it goes only after the outcome is stored.
        let journal = journal::read(state, &PENDING.of_turn(address, &key)).await?;
        let (details, status, outcome) =
            match (state.get(&SETTLED.of_turn(address, &key)).await?, journal) {
                (Some(settled), _) => {
                    (settled.details, Some(settled.outcome.status), settled.outcome)
                }
                (None, Some((queued, entries))) => {
                    let so_far = TurnState::of(&queued, &entries);
                    (queued.details(&so_far), None, so_far.outcome(&key, Ending::Completed))
                }
                (None, None) => return Ok(None),
            };
        let Details { cause, decisions, retries, compactions } = details;
        let (error, reply, models) = (outcome.error, outcome.message, outcome.models);
        Ok(Some(TurnReport {
            cause,
            status,
            error,
            reply,
            decisions,
            retries,
            compactions,
            models,
        }))
    }

    /// What the model was sent in the turn with this key, oldest first. It is empty unless the runtime that
    /// ran the turn [kept its requests](crate::RuntimeBuilder::keep_requests).
    ///
    /// # Errors
    ///
    /// [`InvalidInput`](crate::ErrorKind::InvalidInput), for the key.
    pub async fn requests(&self, key: impl AsRef<str>) -> Result<Vec<SentRequest>> {
        requests::read(self.inner.state(), &self.queue.address, &TurnKey::new(key.as_ref())?).await
    }
}
