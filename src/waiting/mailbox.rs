//! One conversation's inbox, under its lease.

use std::{collections::BTreeSet, sync::Arc, time::SystemTime};

use super::{
    Backlog,
    alarm::Alarm,
    slot::{NEVER, Slot, SlotKind},
};
use crate::{
    definition::request::{TurnRequest, check_digest},
    store::state::{
        LeaseGuard, State, journal,
        keys::{INBOX, Key, PENDING, PROGRESS, SETTLED},
        records::Settled,
        waiting::{Progress, Recurrence, Taken, Waiting},
    },
    types::{
        error::{Error, ErrorKind, Result},
        ids::{AgentAddress, ConversationAddress, short_hash},
        schedule::Rule,
        time::{self, to_micros},
    },
    util::boxed,
};

/// Limited because all of an inbox's schedules are read to find its next turn.
pub(crate) const MAX_SCHEDULES: usize = 100;

pub(crate) struct LockedInbox {
    pub(super) backlog: Arc<Backlog>,
    path: String,
    pub(crate) lease: LeaseGuard,
    /// Ordered by their times.
    pub(crate) slots: Vec<Slot>,
    pub progress: Progress,
}

pub(crate) fn key_of(path: &str, slot: &Slot) -> Key<Waiting> {
    INBOX.at(&format!("{path}/{slot}"))
}

/// The names of an inbox's records, in order. Those that this release can't parse are skipped.
pub(crate) async fn slots(state: &State, path: &str) -> Result<Vec<Slot>> {
    let keys = state.list(&INBOX.at(&format!("{path}/"))).await?;
    Ok(keys.iter().filter_map(|key| Slot::read(key.name())).collect())
}

pub(crate) async fn lease(state: &State, path: &str) -> Result<LeaseGuard> {
    state.lease(&format!("inbox/{path}"), "the conversation's inbox").await
}

/// The input that waits under this key.
pub(crate) async fn find_waiting(state: &State, path: &str, key: &str) -> Result<Option<Waiting>> {
    find_in(state, &INBOX.at(&format!("{path}/")), key).await
}

/// The imported input with this key, while it awaits its release.
pub(crate) async fn find_held(state: &State, path: &str, key: &str) -> Result<Option<Waiting>> {
    find_in(state, &INBOX.at(&format!("{path}/")).held(), key).await
}

async fn find_in(state: &State, inbox: &Key<Waiting>, key: &str) -> Result<Option<Waiting>> {
    let (inputs, hash) = (state.list(inbox).await?, short_hash(key));
    let is_it = |slot: Slot| !slot.recurs() && slot.hash == hash;
    match inputs.iter().find(|key| Slot::read(key.name()).is_some_and(is_it)) {
        Some(key) => state.get(key).await,
        None => Ok(None),
    }
}

/// Empties every inbox of an agent.
pub(crate) async fn clear_agent(backlog: &Arc<Backlog>, agent: &AgentAddress) -> Result<()> {
    let keys = backlog.state.list(&INBOX.of_agent(agent)).await?;
    let paths: BTreeSet<_> =
        keys.iter().filter_map(|key| key.path().rsplit_once('/')).map(|(path, _)| path).collect();
    for path in paths {
        clear(backlog, path, |_| true).await?;
    }
    Ok(())
}

/// Removes these requests from an inbox, and those of the turn that has begun.
pub(crate) async fn clear(
    backlog: &Arc<Backlog>,
    path: &str,
    is_wanted: fn(&Slot) -> bool,
) -> Result<()> {
    let mut mailbox = LockedInbox::lock(backlog, path).await?;
    let taken = mailbox.progress.taken.clone().map(|taken| taken.slots).unwrap_or_default();
    mailbox.remove(|slot| is_wanted(slot) || taken.contains(&slot.to_string())).await?;
    mailbox.set_progress(Progress::default()).await?;
    mailbox.release().await;
    Ok(())
}

impl Waiting {
    pub(crate) fn new(
        address: &ConversationAddress,
        key: &str,
        request: &TurnRequest,
    ) -> Result<Self> {
        Ok(Self {
            address: address.clone(),
            key: key.to_owned(),
            digest: request.digest(&request.message()),
            request: request.to_stored()?,
            quiet: None,
            recurrence: None,
            is_erased: false,
        })
    }

    pub(crate) fn request(&self, state: &State, key: &Key<Self>) -> Result<TurnRequest> {
        TurnRequest::from_stored(&self.request).map_err(|why| state.corrupt(key, why))
    }
}

impl LockedInbox {
    #[boxed]
    pub(crate) async fn lock(backlog: &Arc<Backlog>, path: &str) -> Result<Self> {
        let state = &backlog.state;
        let lease = lease(state, path).await?;
        let slots = slots(state, path).await?;
        let progress = state.get(&PROGRESS.at(path)).await?.unwrap_or_default();
        Ok(Self { backlog: Arc::clone(backlog), path: path.to_owned(), lease, slots, progress })
    }

    pub(crate) async fn release(self) {
        self.lease.release().await;
    }

    pub(crate) async fn read(&self, slot: &Slot) -> Result<(Waiting, TurnRequest)> {
        let (state, key) = (&self.backlog.state, key_of(&self.path, slot));
        let waiting = state.get(&key).await?.ok_or_else(|| state.corrupt(&key, "it has gone"))?;
        waiting.request(state, &key).map(|request| (waiting, request))
    }

    /// The input with this key.
    pub(crate) fn find(&self, key: &str) -> Option<Slot> {
        let hash = short_hash(key);
        self.slots.iter().find(|slot| !slot.recurs() && slot.hash == hash).cloned()
    }

    pub(crate) fn is_taken(&self, slot: &Slot) -> bool {
        self.progress.taken.as_ref().is_some_and(|taken| taken.slots.contains(&slot.to_string()))
    }

    pub(crate) async fn settled(&self, key: &str) -> Result<Option<Settled>> {
        self.backlog.state.get(&self.settled_key(key)).await
    }

    fn settled_key(&self, key: &str) -> Key<Settled> {
        SETTLED.at(&format!("{}/{}", self.path, short_hash(key)))
    }

    /// Stores an input, unless its key is known.
    pub(crate) async fn accept(
        &mut self,
        slot: Slot,
        waiting: &Waiting,
        limit: usize,
    ) -> Result<()> {
        let (state, key) = (&self.backlog.state, &waiting.key);
        if let Some(slot) = self.find(key) {
            return check_digest(key, &self.read(&slot).await?.0.digest, &waiting.digest);
        }
        // `Conversation::send` may have the key. Its journal goes only after its outcome is stored.
        let sent = PENDING.at(&format!("{}/{}", self.path, short_hash(key)));
        if let Some((queued, _)) = journal::read(state, &sent).await? {
            // That turn may yet fail unsent, so the same input is stored all the same.
            check_digest(key, &queued.digest, &waiting.digest)?;
        }
        let known = match self.settled(key).await? {
            Some(settled) => Some(settled.digest),
            None => find_held(state, &self.path, key).await?.map(|held| held.digest),
        };
        if let Some(digest) = known {
            return check_digest(key, &digest, &waiting.digest);
        }
        if self.slots.iter().filter(|slot| !slot.recurs()).count() >= limit {
            let message = format!(
                "the conversation {:?} has reached its limit of {limit} waiting inputs; send again \
                 once some have run, or raise `Limits::max_waiting_inputs`",
                waiting.address.key.as_str()
            );
            return Err(Error::new(ErrorKind::Busy, message));
        }
        self.insert(slot, waiting).await
    }

    /// Puts an input behind those that were due no later.
    pub(crate) async fn insert(&mut self, mut slot: Slot, waiting: &Waiting) -> Result<()> {
        for other in &self.slots {
            // Another replica's clock may be ahead of this one's.
            let goes_first = slot.kind.is_at_once() && other.kind.is_at_once();
            if other.time == slot.time || goes_first && other.time > slot.time {
                slot.time = other.time.saturating_add(1);
            }
        }
        // Inputs that are due at once share one alarm, whose answer may be waiting for a turn. An input
        // that is to cancel that turn needs an alarm of its own.
        let is_timed = !slot.kind.is_at_once() || slot.replaces;
        if slot.time != NEVER {
            self.wake_at(if is_timed { slot.time } else { 0 }).await?;
        }
        self.put(slot, waiting).await
    }

    async fn put(&mut self, slot: Slot, waiting: &Waiting) -> Result<()> {
        self.lease.put(&key_of(&self.path, &slot), waiting).await?;
        if !self.slots.contains(&slot) {
            self.slots.insert(self.slots.partition_point(|other| other.time <= slot.time), slot);
        }
        Ok(())
    }

    async fn wake_at(&self, time: u64) -> Result<()> {
        self.backlog.set_alarm(&self.lease, Alarm::of_inbox(&self.path, time)).await
    }

    /// Stores a request under the very name that it had, unless the inbox has its key.
    pub(crate) async fn put_back(&mut self, slot: Slot, waiting: &Waiting) -> Result<()> {
        let is_known = self.slots.iter().any(|other| {
            other.hash == slot.hash
                && other.recurs() == slot.recurs()
                && (!slot.recurs() || other.kind == slot.kind)
        });
        if is_known {
            return Ok(());
        }
        let time = waiting.recurrence.as_ref().map_or(slot.time, |it| to_micros(it.next));
        if time != NEVER {
            self.wake_at(if slot.kind.is_at_once() { 0 } else { time }).await?;
        }
        self.put(slot, waiting).await
    }

    /// Sets a schedule or a reminder. One with the same rule keeps its next time.
    pub(crate) async fn schedule(
        &mut self,
        kind: SlotKind,
        rule: Rule,
        mut waiting: Waiting,
        limit: usize,
    ) -> Result<SystemTime> {
        let slot = Slot::new(kind, &waiting.key, 0);
        let old = match self.slots.contains(&slot) {
            true => Some(self.read(&slot).await?.0),
            false if self.slots.iter().filter(|other| other.kind == kind).count() < limit => None,
            false => {
                let message =
                    format!("the conversation has its limit of {limit} of these; remove one");
                return Err(Error::invalid_input(message));
            }
        };
        let kept =
            old.as_ref().and_then(|old| old.recurrence.as_ref()).filter(|old| old.rule == rule);
        let next = kept.map(|kept| kept.next).or(rule.next(time::now())?);
        let next =
            next.ok_or_else(|| Error::invalid_input("that time has passed; give a later one"))?;
        waiting.recurrence = Some(Recurrence { rule, next });
        if old.as_ref() != Some(&waiting) {
            self.wake_at(to_micros(next)).await?;
            self.put(slot, &waiting).await?;
        }
        Ok(next)
    }

    /// Removes an input whose turn hasn't begun, and says whether there was one.
    pub(crate) async fn withdraw(&mut self, key: &str) -> Result<bool> {
        let Some(slot) = self.find(key).filter(|slot| !self.is_taken(slot)) else {
            return Ok(false);
        };
        self.remove(|other| !other.recurs() && other.hash == slot.hash).await
    }

    pub(crate) async fn unschedule(&mut self, kind: SlotKind, name: &str) -> Result<bool> {
        let slot = Slot::new(kind, name, 0);
        self.remove(|other| *other == slot).await
    }

    /// Deletes the matching requests, and says whether there were any.
    pub(crate) async fn remove(&mut self, is_wanted: impl Fn(&Slot) -> bool) -> Result<bool> {
        let gone: Vec<_> = self.slots.iter().filter(|slot| is_wanted(slot)).cloned().collect();
        for slot in &gone {
            self.lease.delete(&key_of(&self.path, slot)).await?;
        }
        self.slots.retain(|slot| !is_wanted(slot));
        Ok(!gone.is_empty())
    }

    pub(crate) async fn set_progress(&mut self, progress: Progress) -> Result<()> {
        let key = PROGRESS.at(&self.path);
        match progress {
            _ if progress == self.progress => {}
            Progress { taken: None, backoff: None } => self.lease.delete(&key).await?,
            _ => self.lease.put(&key, &progress).await?,
        }
        self.progress = progress;
        Ok(())
    }

    /// If the turn that was taken has an outcome, takes its requests out of the inbox.
    #[boxed]
    pub(crate) async fn finish(&mut self) -> Result<()> {
        let Some(Taken { turn, slots, occurrence, .. }) = self.progress.taken.clone() else {
            return Ok(());
        };
        let Some(settled) = self.settled(turn.as_str()).await? else { return Ok(()) };
        for slot in slots.iter().filter_map(|name| Slot::read(name)) {
            if !self.slots.contains(&slot) {
                continue;
            }
            let (waiting, _) = self.read(&slot).await?;
            if let Some(occurrence) = occurrence {
                self.advance(slot, waiting, occurrence).await?;
                continue;
            }
            if waiting.key != turn.as_str() || waiting.is_erased {
                let shared = Settled { digest: waiting.digest, ..settled.clone() };
                self.lease.put(&self.settled_key(&waiting.key), &shared).await?;
            } else if waiting.digest != settled.digest {
                tracing::error!("a waiting input is dropped: its key was sent with other input");
            }
            self.remove(|other| !other.recurs() && other.hash == slot.hash).await?;
        }
        self.set_progress(Progress::default()).await
    }

    async fn advance(&mut self, slot: Slot, mut waiting: Waiting, ran: SystemTime) -> Result<()> {
        // The schedule may have been set anew while its turn ran.
        let Some(recurrence) = waiting.recurrence.as_mut().filter(|it| it.next <= ran) else {
            return Ok(());
        };
        match recurrence.rule.next(ran)? {
            Some(next) => {
                recurrence.next = next;
                // Only an occurrence from before its release can have run where it was imported from.
                let mut request =
                    waiting.request(&self.backlog.state, &key_of(&self.path, &slot))?;
                if std::mem::take(&mut request.bounds.is_in_doubt) {
                    waiting.request = request.to_stored()?;
                }
                self.put(slot, &waiting).await
            }
            None => self.remove(|other| *other == slot).await.map(drop),
        }
    }

    /// Replaces the alarm that was answered by one for `next`.
    pub(crate) async fn rearm(&self, answered: &Alarm, next: Option<SystemTime>) -> Result<()> {
        let next = next.map(to_micros);
        if next == Some(answered.time) {
            return Ok(());
        }
        if let Some(next) = next {
            self.wake_at(next).await?;
        }
        self.lease.delete(&answered.key()).await
    }
}
