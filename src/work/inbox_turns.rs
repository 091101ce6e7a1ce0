//! Turns the next request of a conversation's inbox into a turn.
//!
//! Requests are taken and given back only under the conversation's lease. Whoever has that, and
//! finds a taken request with no journal and no outcome, knows that nobody can still send it.

use std::sync::Arc;

use crate::{
    conversation::{Conversation, Source, inner::AgentInner},
    definition::request::TurnRequest,
    store::state::{
        cause::Cause,
        keys::{PENDING, SETTLED},
        waiting::{Progress, Refusal, Taken},
    },
    tool::run::cut,
    turn::{Exclusive, Job, Mode, Turn, archived},
    types::{
        error::{Error, ErrorKind, Result},
        ids::{ConversationAddress, TurnKey},
        outcome::Outcome,
    },
    waiting::{
        mailbox::{self, LockedInbox},
        pick::{Next, Pick},
        room::Seat,
    },
};

impl Conversation {
    /// Runs the inbox's next turn to its end, if one is due. An error means that it has no outcome.
    pub(crate) async fn run_from_inbox(
        inner: &Arc<AgentInner>,
        address: &ConversationAddress,
        seat: Seat,
    ) -> Result<()> {
        let this = Self::new(inner, address);
        let begin = |this: Self, owner| async move { this.begin_from_inbox(owner, seat).await };
        let unsent = match this.exclusive(Mode::Wait, begin).await? {
            None => return Ok(()),
            Some(Err(error)) => error,
            Some(Ok(turn)) => match turn.outcome().await {
                Outcome { error: Some(error), will_resume: true, .. } => {
                    return Err(error.retryable(true));
                }
                Outcome { error: Some(error), sent: false, key, .. }
                    if !inner
                        .state()
                        .has(&SETTLED.of_turn(address, &TurnKey::new(&key)?))
                        .await? =>
                {
                    error
                }
                _ => return Ok(()),
            },
        };
        // The turn was never sent, so its requests go back to waiting. Then they can be withdrawn or
        // merged, and a schedule can skip to a later occurrence.
        let give_back = |this: Self, owner: Exclusive| async move {
            let mut mailbox = this.mailbox().await?;
            this.finish_or_give_back(&owner, &mut mailbox).await.map(drop)
        };
        this.exclusive(Mode::Wait, give_back).await.and(Err(unsent))
    }

    async fn mailbox(&self) -> Result<LockedInbox> {
        LockedInbox::lock(&self.queue.services.backlog, &self.queue.address.path()).await
    }

    /// `None` if nothing is due. The inner error means that requests were taken, but no turn began.
    async fn begin_from_inbox(&self, owner: Exclusive, seat: Seat) -> Result<Option<Result<Turn>>> {
        // The conversation may have been forgotten meanwhile, and must not be created again for nothing.
        if mailbox::slots(self.inner.state(), &self.queue.address.path()).await?.is_empty() {
            let mut mailbox = self.mailbox().await?;
            // A schedule can be removed while one of its occurrences is being refused.
            if let Some(Taken { refusal: Some(_), .. }) = mailbox.progress.taken {
                self.finish_or_give_back(&owner, &mut mailbox).await?;
            }
            return mailbox.set_progress(Progress::default()).await.map(|()| None);
        }
        self.try_open(&owner, &Source::New).await?;
        let mut mailbox = self.mailbox().await?;
        if let Some(running) = self.finish_or_give_back(&owner, &mut mailbox).await? {
            return Ok(Some(Ok(running)));
        }
        let Next::Turn(pick) = mailbox.next(&self.inner.definition.0.limits).await? else {
            return Ok(None);
        };
        let Pick { taken, request } = *pick;
        let (key, backoff) = (taken.turn.clone(), mailbox.progress.backoff.clone());
        mailbox.set_progress(Progress { taken: Some(taken), backoff }).await?;
        // The key may also have been used with `Conversation::send`. Then that turn's outcome counts.
        let running = self.finish_taken(&mut mailbox).await?;
        let is_open = running.is_none() && mailbox.progress.taken.is_some();
        mailbox.release().await;
        if !is_open {
            return Ok(running.map(Ok));
        }
        Ok(self.submit_taken(owner, &key, request, seat).await.transpose())
    }

    async fn submit_taken(
        &self,
        owner: Exclusive,
        key: &TurnKey,
        mut request: TurnRequest,
        seat: Seat,
    ) -> Result<Option<Turn>> {
        if let Cause::Completion(call) = &mut request.cause {
            let limit = self.inner.definition.0.limits.tool_output_chars;
            call.output = call.output.take().map(|output| cut(output, limit));
            self.queue.note_result(&owner, call).await?;
        }
        let Some(why) = self.reason_to_refuse(&request, owner.record().await?.archived) else {
            let job = Job { seat: Some(Arc::new(seat)), ..self.job(request) };
            return owner.submit(job).await.map(Some);
        };
        let mut mailbox = self.mailbox().await?;
        let mut progress = mailbox.progress.clone();
        if let Some(taken) = &mut progress.taken {
            taken.refusal = Some(Box::new(Refusal::new(key, request, why)));
        }
        mailbox.set_progress(progress).await?;
        self.finish_or_give_back(&owner, &mut mailbox).await
    }

    /// Why the request can never be sent, if it can't.
    fn reason_to_refuse(&self, request: &TurnRequest, is_archived: bool) -> Option<Error> {
        let is_valid = request.validate(&self.inner.definition.0.limits);
        let refused = is_valid.and_then(|()| request.tools(&self.inner.tools)).err();
        refused.or_else(|| is_archived.then(|| archived(&self.queue.address)))
    }

    /// The turn that was taken, if it is running. If it was never sent, its requests are given back,
    /// unless it is being refused.
    async fn finish_or_give_back(
        &self,
        owner: &Exclusive,
        mailbox: &mut LockedInbox,
    ) -> Result<Option<Turn>> {
        if let Some(running) = self.finish_taken(mailbox).await? {
            return Ok(Some(running));
        }
        if let Some(Taken { turn, refusal: Some(refusal), .. }) = &mailbox.progress.taken {
            self.queue.refuse(owner, turn, refusal).await?;
            mailbox.finish().await?;
        } else {
            mailbox.set_progress(Progress { taken: None, ..mailbox.progress.clone() }).await?;
        }
        Ok(None)
    }

    /// The turn that was taken, if it is running. If it has ended, its requests leave the inbox.
    async fn finish_taken(&self, mailbox: &mut LockedInbox) -> Result<Option<Turn>> {
        let Some(key) = mailbox.progress.taken.as_ref().map(|taken| taken.turn.clone()) else {
            return Ok(None);
        };
        if let Some(turn) = self.queue.live_turn(&key) {
            return Ok(Some(turn));
        }
        // The journal is read first, since it goes only after the outcome is stored.
        if self.inner.state().has(&PENDING.of_turn(&self.queue.address, &key)).await? {
            return Err(Error::new(
                ErrorKind::Interrupted,
                "its turn was cut off, and awaits recovery",
            ));
        }
        mailbox.finish().await.map(|()| None)
    }
}
