//! The turns that a crash or shutdown left undone.

use std::{collections::HashSet, sync::Arc, time::SystemTime};

use serde::{Deserialize, Serialize};

use super::Runtime;
use crate::{
    store::state::{
        journal,
        keys::{INTENT_NAME, PENDING, UNFINISHED},
        records::Unfinished,
    },
    turn::{Mode, Services},
    types::{
        error::{ErrorKind, Result},
        ids::{AgentAddress, ConversationAddress, ConversationKey, TurnKey},
        interaction::Origin,
    },
};

/// A turn that was interrupted or never sent.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct UnfinishedTurn {
    /// Its agent, conversation, key and context.
    #[serde(flatten)]
    pub origin: Origin,
    /// The text of its input. Images are not stored.
    pub text: String,
    /// If set, it was interrupted: its key returns that outcome, and it is never sent again.
    /// Otherwise it never left the host, and its key is free to be sent.
    pub sent: bool,
    /// When the host sent it.
    #[serde(with = "crate::types::time")]
    pub time: SystemTime,
}

impl Runtime {
    /// The turns of all agents that were interrupted or never sent, oldest first.
    ///
    /// A turn stays on the list until it is [dismissed](Self::dismiss), its key expires or, if it
    /// was never sent, its key is sent again.
    ///
    /// ```
    /// # use letta_agent::Runtime;
    /// # async fn example(runtime: Runtime) -> letta_agent::Result<()> {
    /// for turn in runtime.unfinished_turns().await? {
    ///     println!("{} was left undone; sent: {}", turn.origin.turn, turn.sent);
    ///     runtime.dismiss(&turn).await?;
    /// }
    /// # Ok(()) }
    /// ```
    pub async fn unfinished_turns(&self) -> Result<Vec<UnfinishedTurn>> {
        list(&self.inner.services).await
    }

    /// Takes a turn that has been dealt with off that list. Its key and outcome stay as they are.
    ///
    /// # Errors
    ///
    /// [`Busy`](ErrorKind::Busy), if another replica is at work in the turn's conversation.
    pub async fn dismiss(&self, turn: &UnfinishedTurn) -> Result<()> {
        dismiss(&self.inner.services, turn).await
    }
}

pub(crate) async fn list(services: &Arc<Services>) -> Result<Vec<UnfinishedTurn>> {
    let owned = Arc::clone(services);
    services.tasks.finish(async move { settle_orphans(&owned).await }).await?;
    let stored = services.state.get_all(&UNFINISHED.all()).await?;
    let mut turns: Vec<_> = (stored.into_iter())
        .map(|Unfinished { origin, text, sent, time }| UnfinishedTurn { origin, text, sent, time })
        .collect();
    turns.sort_by_key(|turn| turn.time);
    Ok(turns)
}

pub(crate) async fn dismiss(services: &Arc<Services>, turn: &UnfinishedTurn) -> Result<()> {
    let Origin { agent, tenant, conversation, turn, .. } = &turn.origin;
    let agent = AgentAddress::new(agent, tenant.as_deref())?;
    let address = ConversationAddress { agent, key: ConversationKey::new(conversation)? };
    let (queue, key) =
        (services.queue(&address), UNFINISHED.of_turn(&address, &TurnKey::new(turn)?));
    let dismiss = async move {
        queue.exclusive(Mode::Wait, |owner| async move { owner.lease().delete(&key).await }).await
    };
    services.tasks.finish(dismiss).await
}

/// Recovers each conversation that has a journal, unless another replica is at work in it.
async fn settle_orphans(services: &Arc<Services>) -> Result<()> {
    let mut seen = HashSet::new();
    for key in &services.state.list(&PENDING.all()).await? {
        if key.name() == INTENT_NAME || seen.contains(&key.conversation_path()) {
            continue;
        }
        let Some((queued, _)) = journal::read(&services.state, key).await? else { continue };
        seen.insert(key.conversation_path());
        let queue = services.queue(&queued.address);
        match queue.exclusive(Mode::NoWait, |_| async { Ok(()) }).await {
            Err(error) if error.kind() == ErrorKind::Busy => {}
            settled => settled?,
        }
    }
    Ok(())
}
