//! The names of effects that happen once in an agent.
//!
//! A call holds its name's lease from before anyone is asked until its result is stored. So whoever
//! gets the lease and finds a call that has no result knows that the call was cut off.

use std::time::Duration;

use crate::{
    store::state::{
        LeaseGuard, State,
        keys::{EFFECTS, Key},
        records::Effect,
    },
    types::{
        error::{Error, Result},
        ids::{AgentAddress, short_hash},
        message::ToolCall,
        time::after,
    },
};

const KEY_PREFIX: &str = "once-";
const FIRST_POLL: Duration = Duration::from_millis(10);
const LAST_POLL: Duration = Duration::from_millis(500);

#[derive(Clone, Debug)]
pub(crate) struct EffectName {
    agent: AgentAddress,
    hash: String,
}

/// The sole right to a name. Dropping it gives it back.
#[derive(Debug)]
pub(crate) struct HeldName {
    pub name: EffectName,
    pub lease: LeaseGuard,
}

impl EffectName {
    pub(crate) fn new(agent: &AgentAddress, name: &str) -> Self {
        Self { hash: short_hash(&format!("{}/{name}", agent.path())), agent: agent.clone() }
    }

    /// The name that a call was given, if any.
    pub(crate) fn of(agent: &AgentAddress, call: &ToolCall) -> Option<Self> {
        let hash = call.own_key.as_ref().and(call.tool_key().strip_prefix(KEY_PREFIX))?;
        Some(Self { hash: hash.to_owned(), agent: agent.clone() })
    }

    /// That of a stored record.
    pub(crate) fn at(agent: &AgentAddress, key: &Key<Effect>) -> Self {
        Self { hash: key.name().to_owned(), agent: agent.clone() }
    }

    /// It is given to outside systems, so it must never change for the same name.
    pub(crate) fn idempotency_key(&self) -> String {
        format!("{KEY_PREFIX}{}", self.hash)
    }

    pub(crate) fn key(&self) -> Key<Effect> {
        EFFECTS.named(&self.agent, &self.hash)
    }

    /// `None` if another call still has the name after `patience`. It may be dropped at any point.
    pub(crate) async fn hold(&self, state: &State, patience: Duration) -> Result<Option<HeldName>> {
        let (give_up, mut poll) = (after(patience), FIRST_POLL);
        loop {
            if let Some(lease) = state.try_lease(format!("effect/{}", self.hash)).await? {
                return Ok(Some(HeldName { name: self.clone(), lease }));
            }
            if tokio::time::Instant::now() >= give_up {
                return Ok(None);
            }
            tokio::time::sleep(poll).await;
            poll = LAST_POLL.min(poll * 2);
        }
    }

    /// Lets the effect happen again, and says whether any call had the name.
    pub(crate) async fn free(&self, state: &State) -> Result<bool> {
        let busy = || Error::busy("the effect's name", "a call that is running or awaits a person");
        let held = self.hold(state, LAST_POLL).await?.ok_or_else(busy)?;
        let was_taken = state.has(&self.key()).await?;
        if was_taken {
            held.lease.delete(&self.key()).await?;
        }
        held.lease.release().await;
        Ok(was_taken)
    }
}

impl HeldName {
    pub(crate) async fn store(&self, effect: &Effect) -> Result<()> {
        self.lease.put(&self.name.key(), effect).await
    }
}
