//! Takes the erasure of a text through an agent, while its conversations go on.
//!
//! Text moves between memory and conversations in both directions. So the passes are repeated until one
//! finds nothing in what is shared, and every conversation has been blanked since that last changed.

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
    time::Duration,
};

use tokio::time::{Instant, sleep};

use super::{calls::Calls, eraser::Eraser, shared};
use crate::{
    agent::Agent,
    conversation::{forget, inner::RuntimeInner},
    copies::AgentRef,
    store::{
        erasures::PendingErasure,
        requests,
        state::{
            keys::{self, CONVERSATIONS, INBOX, INTENT_NAME, PENDING},
            knowledge::Erasure,
        },
    },
    types::{
        erased::Erased,
        error::{Error, ErrorKind, Result},
        ids::short_hash,
        time::after,
    },
};

const PAUSE: Duration = Duration::from_millis(200);

/// One runtime's work on one erasure.
pub(crate) struct Pass<'a> {
    pub(super) runtime: &'a RuntimeInner,
    pub(super) agent: AgentRef,
    pub(super) eraser: Eraser,
    pub(super) calls: Calls,
    pub(super) report: Erased,
    /// Why something had to be left for the next pass.
    pub(super) busy: Option<Error>,
    /// What can't be blanked until somebody mends it, by its path or its key.
    damaged: BTreeMap<String, Error>,
}

impl Agent {
    /// Replaces a text by `███` everywhere in this agent, whatever its letter case or Unicode form: in
    /// memory and its versions, transcripts, what the model is sent, outcomes, effects and waiting work.
    ///
    /// A number in JSON that has the text becomes a string. Keys, ids, pictures and the definition stay, so
    /// no key or effect becomes free, and a key that is sent again still gets its outcome. A call whose arguments or
    /// context changed is never run or reconciled: a parked one is withdrawn, and after an
    /// [`Unknown`](crate::CallStatus::Unknown) one its tool's next call needs approval.
    ///
    /// It waits for the turns that are running. One that can resume and only waits, for a person or for
    /// its model, is cut off and [resumes](crate::Outcome::will_resume) without the text. The manual says
    /// [what is left to the host](crate::guide::storage#erasing).
    ///
    /// ```
    /// # async fn example(agent: letta_agent::Agent) -> letta_agent::Result<()> {
    /// let erased = agent.erase("555-0134").await?;
    /// println!("It was in {} conversations", erased.conversations.len());
    /// # Ok(()) }
    /// ```
    ///
    /// # Errors
    ///
    /// - [`InvalidInput`](ErrorKind::InvalidInput), unless the text has 3 to 1,000 characters.
    /// - [`Busy`](ErrorKind::Busy), if a turn goes on for longer than the request timeout and a lease's
    ///   lifetime.
    /// - [`Corrupt`](ErrorKind::Corrupt), once all else is erased, if a damaged record may have the text.
    ///   Mend it, or forget its conversation.
    ///
    /// After any error but the first kind, and after a crash, a runtime goes on with it unasked. Until
    /// it is done, the store holds the text in the erasure's own record.
    pub async fn erase(&self, text: &str) -> Result<Erased> {
        let (inner, text) = (Arc::clone(&self.inner), text.to_owned());
        let erase = async move {
            let (runtime, agent) = (&inner.runtime, &inner.reference);
            let pass = Pass::new(runtime, agent.clone(), &text)?;
            // The copy is about to be stale, and may hold commits that the store lacks.
            inner.memory.catch_up().await?;
            let lease = runtime.state().identity_lease(&agent.address).await?;
            shared::renew(&lease, &mut inner.record().await?, true).await?;
            let erasure = Erasure::Text {
                agent: agent.address.clone(),
                identity: agent.identity.clone(),
                text,
            };
            let pending = PendingErasure::begin(runtime.state(), &erasure).await?;
            lease.release().await;
            let erased = pass.finish(pending, runtime.state().patience()).await;
            // Calls of other conversations may have joined one that is withdrawn.
            inner.wake();
            erased
        };
        self.inner.runtime.services.tasks.finish(erase).await
    }
}

impl<'a> Pass<'a> {
    pub(crate) fn new(runtime: &'a RuntimeInner, agent: AgentRef, text: &str) -> Result<Self> {
        Eraser::new(text).map(|eraser| Self::with(runtime, agent, eraser))
    }

    /// Blanks each line from where it has this opening.
    pub(super) fn of_lines(runtime: &'a RuntimeInner, agent: AgentRef, opening: &str) -> Self {
        Self::with(runtime, agent, Eraser::of_lines(opening))
    }

    fn with(runtime: &'a RuntimeInner, agent: AgentRef, eraser: Eraser) -> Self {
        let (calls, report, damaged) = Default::default();
        Self { runtime, agent, eraser, calls, report, busy: None, damaged }
    }

    /// Notes a failure that concerns only `place`, so that the rest is still erased. Any other is returned.
    pub(super) fn go_past<T>(&mut self, place: &str, done: Result<T>) -> Result<Option<T>> {
        use ErrorKind::{AgentMissing, Busy, Corrupt, NewerFormat, NotFound};
        match done {
            Ok(done) => return Ok(Some(done)),
            Err(error) => match error.kind() {
                Busy => self.busy = Some(error),
                Corrupt | NewerFormat | AgentMissing | NotFound => {
                    drop(self.damaged.insert(place.to_owned(), error))
                }
                _ => return Err(error),
            },
        }
        Ok(None)
    }

    /// It is `Busy` if anything stays in use for longer than `patience`.
    pub(crate) async fn finish(
        mut self,
        pending: PendingErasure,
        patience: Duration,
    ) -> Result<Erased> {
        let (runtime, give_up) = (self.runtime, after(patience));
        while !self.go_through(&pending.id).await? {
            if runtime.services.tasks.closing.is_cancelled() {
                return Err(Error::shut_down());
            }
            match self.busy.take() {
                Some(busy) if Instant::now() >= give_up => return Err(busy),
                Some(_) => sleep(PAUSE).await,
                None => {}
            }
        }
        requests::remove_all(runtime.state(), &self.agent.address).await?;
        let (record, copies) = (self.agent.record(runtime.state()).await?, &runtime.copies);
        let is_swept = match copies.sweep(Some(&record.address.path()), None).await {
            Err(error) if error.is_retryable() => false,
            swept => swept.map(|()| true)?,
        };
        // The erasure stays, and is tried again.
        if let Some((_, error)) = self.damaged.pop_first() {
            return pending.announce().await.and(Err(error));
        }
        pending.end(!is_swept || copies.has_others()).await?;
        Ok(Erased { unreached: copies.unreached(&record).await?, ..self.report })
    }

    /// Says whether there was nothing left to do.
    async fn go_through(&mut self, id: &str) -> Result<bool> {
        let (state, agent) = (self.runtime.state(), self.agent.address.clone());
        let mark = mark(id, &self.blank_shared().await?);
        let mut requests = state.list(&INBOX.of_agent(&agent)).await?;
        requests.extend(state.list(&INBOX.of_agent(&agent).held()).await?);
        for path in BTreeSet::from_iter(
            requests.iter().filter_map(|key| Some(key.path().rsplit_once('/')?.0)),
        ) {
            let blanked = self.blank_inbox(path).await;
            self.go_past(&format!("the inbox of {path}"), blanked)?;
        }
        self.remove_abandoned_forks().await?;
        let mut is_done = true;
        for key in state.list(&CONVERSATIONS.of_agent(&agent)).await? {
            let record = self.go_past(key.path(), state.get(&key).await)?.flatten();
            if let Some(record) = record.filter(|it| !it.forgetting && !it.erasures.contains(&mark))
                && !self.damaged.contains_key(key.path())
            {
                let blanked = self.blank_conversation(&record.address, &mark).await;
                self.go_past(key.path(), blanked)?;
                is_done = false;
            }
        }
        Ok(is_done && self.busy.is_none())
    }

    /// Blanks the conversations that this runtime has turns in, for another that can't get at them.
    pub(crate) async fn help(mut self, id: &str) -> Result<()> {
        let (services, record) =
            (&self.runtime.services, self.agent.record(self.runtime.state()).await?);
        let is_held =
            |address: &_| services.queues.get(address).is_some_and(|queue| queue.has_live_turns());
        let mut held = services.queues.keys();
        held.retain(|address| {
            address.agent == record.address && !record.is_erasing && is_held(address)
        });
        let mark = mark(id, &record.erasure);
        for address in held {
            let stored = services.state.get(&keys::conversation(&address)).await?;
            if stored.is_some_and(|stored| !stored.erasures.contains(&mark)) {
                match self.blank_conversation(&address, &mark).await {
                    Err(error) if error.kind() == ErrorKind::Busy => {}
                    blanked => blanked?,
                }
            }
        }
        Ok(())
    }

    /// A fork that was cut short leaves a transcript and a context under a key with no conversation.
    async fn remove_abandoned_forks(&mut self) -> Result<()> {
        let state = self.runtime.state();
        let intents = state.list(&PENDING.of_agent(&self.agent.address)).await?;
        for path in intents
            .iter()
            .filter(|key| key.name() == INTENT_NAME)
            .filter_map(|key| key.conversation_path())
        {
            if state.has(&keys::conversation_at(path)).await? {
                continue;
            }
            let Some(lease) = state.try_lease(keys::conversation_lease(path)).await? else {
                self.busy = Some(Error::busy("a conversation", "its creation"));
                continue;
            };
            if !state.has(&keys::conversation_at(path)).await? {
                forget::purge_knowledge(state, &lease, path).await?;
                self.runtime
                    .services
                    .transcripts
                    .of(path.to_owned(), &self.agent.identity)
                    .empty()
                    .await?;
            }
            lease.release().await;
        }
        Ok(())
    }
}

/// What a conversation's record holds once this erasure has been through it.
fn mark(id: &str, erasure: &str) -> String {
    short_hash(&format!("{id} {erasure}"))
}
