//! Forgets a conversation, and takes it out of the dreams and the quotations that others have of it.

use std::{
    collections::HashSet,
    time::{Duration, SystemTime},
};

use tokio::time::{Instant, sleep};

use super::{tasks, text::Pass, unlearning};
use crate::{
    conversation::{Conversation, forget, inner::RuntimeInner, memory::PAST},
    copies::AgentRef,
    store::{
        erasures::PendingErasure,
        requests,
        state::{
            keys::{self, DREAMS, QUOTES},
            knowledge::Erasure,
            records::ConversationRecord,
        },
    },
    turn::{Exclusive, Mode},
    types::{
        error::{Error, ErrorKind, Result},
        ids::{ConversationAddress, short_hash},
        time::after,
    },
    util::boxed,
    waiting::mailbox,
};

pub(super) const PAUSE: Duration = Duration::from_millis(200);

impl Conversation {
    /// Cancels its turns, and erases it: its transcript, messages, pictures, own notes, turn keys, parked
    /// calls, waiting inputs, schedules and undelivered outcomes, and the tasks that it gave to other agents.
    /// Opening the key again starts a new conversation.
    ///
    /// What dreams have learnt from it goes from the agent's memory and its versions, and what searches
    /// have quoted of it goes from other conversations. For that it waits for their running turns.
    ///
    /// The names of its [effects](crate::Tool::once_per) stay used, without their arguments and results.
    /// What its own turns wrote into the agent's memory stays, and so do its forks:
    /// see [erasing](crate::guide::storage#erasing). A remote server can't delete
    /// one conversation, and keeps its messages, archived, until the agent is deleted.
    ///
    /// If a crash or an error cuts this short once it has begun, a runtime finishes it unasked.
    pub async fn forget(&self) -> Result<()> {
        let forget = |this: Self| async move {
            let (this, runtime, address) = (&this, &this.inner.runtime, &this.queue.address);
            let remove = |owner: Exclusive| async move {
                let record = owner.find_record().await;
                if let Some(record) = &record {
                    this.check_agent(record).await?;
                }
                let created = record.map(|it| it.created);
                let erasure =
                    Erasure::Conversation { address: address.clone(), created, first_caller: None };
                let pending = PendingErasure::begin(runtime.state(), &erasure).await?;
                mailbox::clear(&runtime.services.backlog, &address.path(), |_| true).await?;
                forget::remove(runtime, &this.queue, &owner).await.map(|()| (pending, created))
            };
            let (pending, created) = this.queue.exclusive(Mode::Removal, remove).await?;
            // Calls of other conversations may have joined one that was parked here.
            this.inner.wake();
            finish(runtime, address, created, pending, runtime.state().patience()).await?;
            tasks::finish(runtime, |caller| caller == address).await
        };
        self.detached(forget).await
    }
}

/// Goes on with the erasure of the conversation that was made at `created`. It is `Busy` while others
/// that it has to change are in use.
#[boxed]
pub(crate) async fn take_up(
    runtime: &RuntimeInner,
    address: &ConversationAddress,
    created: Option<SystemTime>,
    pending: PendingErasure,
) -> Result<()> {
    let queue = &runtime.services.queue(address);
    // The key may name a new conversation by now.
    let is_meant = |record: &ConversationRecord| Some(record.created) == created;
    if runtime.state().get(&keys::conversation(address)).await?.as_ref().is_some_and(is_meant) {
        let remove = |owner: Exclusive| async move {
            let Some(record) = owner.find_record().await.filter(is_meant) else { return Ok(()) };
            if !record.forgetting {
                mailbox::clear(&runtime.services.backlog, &record.address.path(), |_| true).await?;
            }
            forget::remove(runtime, queue, &owner).await
        };
        queue.exclusive(Mode::Removal, remove).await?;
    }
    finish(runtime, address, created, pending, Duration::ZERO).await
}

/// Once the conversation itself has gone. It is `Busy` if others stay in use for longer than `patience`.
async fn finish(
    runtime: &RuntimeInner,
    address: &ConversationAddress,
    created: Option<SystemTime>,
    pending: PendingErasure,
    patience: Duration,
) -> Result<()> {
    let give_up = after(patience);
    loop {
        let cleared = async {
            clear_dreams(runtime, address, created).await?;
            clear_quotes(runtime, address, &pending.id).await
        };
        match cleared.await {
            Err(_) if runtime.services.tasks.closing.is_cancelled() => {
                return Err(Error::shut_down());
            }
            Err(error) if error.kind() == ErrorKind::Busy && Instant::now() < give_up => {
                sleep(PAUSE).await
            }
            cleared => break cleared?,
        }
    }
    requests::remove_all(runtime.state(), &address.agent).await?;
    pending.end(runtime.copies.has_others()).await?;
    runtime.state().tidy().await
}

async fn clear_dreams(
    runtime: &RuntimeInner,
    address: &ConversationAddress,
    created: Option<SystemTime>,
) -> Result<()> {
    let (state, key) = (runtime.state(), DREAMS.at(&address.path()));
    // The key may name a new conversation by now, whose dreams are its own.
    let successor = state.get(&keys::conversation(address)).await?;
    let open = state.get_unless_damaged(&key).await?.and_then(|dreamt| dreamt.open);
    if successor.zip(open).is_none_or(|(successor, open)| successor.created != open.created) {
        forget::remove_dream(runtime, address).await?;
        let lease = state.try_lease(key.as_str().to_owned()).await?;
        let lease = lease.ok_or_else(|| Error::busy("the conversation", "a dream"))?;
        forget::remove_dream(runtime, address).await?;
        if state.has(&key).await? {
            lease.delete(&key).await?;
        }
        lease.release().await;
    }
    unlearning::unlearn(runtime, address, created).await
}

async fn clear_quotes(
    runtime: &RuntimeInner,
    address: &ConversationAddress,
    id: &str,
) -> Result<()> {
    let (state, mark) = (runtime.state(), address.mark());
    let Some(agent) = state.get(&keys::agent(&address.agent)).await?.filter(|it| !it.deleting)
    else {
        return Ok(());
    };
    let mut pass = Pass::of_lines(runtime, AgentRef::of(&agent), &format!("[{PAST}{mark}/"));
    // A conversation can be forked while another is waited for.
    let mut done = HashSet::new();
    loop {
        let mut all = state.get_undamaged(&QUOTES.of_agent(&address.agent)).await?;
        all.retain(|quotes| quotes.marks.contains(&mark) && done.insert(quotes.key.clone()));
        if all.is_empty() {
            return Ok(());
        }
        for quotes in all {
            let other = ConversationAddress { agent: address.agent.clone(), key: quotes.key };
            pass.blank_conversation(&other, &short_hash(id)).await?;
        }
    }
}
