//! The turns that a crash or shutdown left undone.

use std::{collections::HashSet, sync::Arc, time::SystemTime};

use serde::{Deserialize, Serialize};

use super::Runtime;
use crate::{
    conversation::decisions,
    definition::input::Input,
    store::state::{
        journal,
        keys::{INTENT_NAME, PENDING, UNFINISHED},
        records::Unfinished,
    },
    tool::parking,
    turn::{Mode, Services},
    types::{
        budget::Bounds,
        error::{ErrorKind, Result},
        ids::{AgentAddress, ConversationAddress, ConversationKey, TurnKey},
        interaction::Origin,
    },
};

/// A turn that was interrupted or never sent, or that left an approved call unrun.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct UnfinishedTurn {
    /// Its agent, conversation, key and context.
    #[serde(flatten)]
    pub origin: Origin,
    /// The text of its input. Images are not stored.
    pub text: String,
    /// If set, it has ended: its key returns that outcome, and it is never sent again. Otherwise it
    /// never left the host.
    pub sent: bool,
    /// When the host sent it.
    #[serde(with = "crate::types::time")]
    pub time: SystemTime,
    /// The [approval](Runtime::approval) that it follows up. Such a turn that wasn't sent begins by
    /// itself once its agent is open and its conversation takes turns, and can't be dismissed.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub approval_id: Option<String>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    bounds: Option<Bounds>,
}

impl UnfinishedTurn {
    /// The input to send for a turn that never left the host, with its key, context, tool subset,
    /// caps and named budget.
    ///
    /// It is `None` for any other turn, and for one that can't be made again from what is stored:
    /// a follow-up, a round of a run, or an input with images or a typed result.
    pub fn input(&self) -> Option<Input> {
        let bounds = Bounds { levels_left: None, ..self.bounds.clone().filter(|_| !self.sent)? };
        let input = Input::text(&self.text).key(&self.origin.turn).context(&self.origin.context);
        Some(input.with_bounds(bounds))
    }

    fn new(Unfinished { origin, text, sent, time, bounds }: Unfinished) -> Self {
        let approval_id = parking::follows_up(&origin.turn).map(str::to_owned);
        Self { origin, text, sent, time, approval_id, bounds }
    }
}

impl Runtime {
    /// The turns of all agents that were interrupted or never sent, and the follow-ups whose
    /// approved call hasn't run, oldest first. No other turn that will resume is among them.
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
    /// [`Busy`](crate::ErrorKind::Busy), if another replica is at work in the turn's conversation.
    pub async fn dismiss(&self, turn: &UnfinishedTurn) -> Result<()> {
        dismiss(&self.inner.services, turn).await
    }
}

pub(crate) async fn list(services: &Arc<Services>) -> Result<Vec<UnfinishedTurn>> {
    let owned = Arc::clone(services);
    services.tasks.finish(async move { settle_orphans(&owned).await }).await?;
    let mut stored = services.state.get_all(&UNFINISHED.all()).await?;
    for decided in decisions::approved_but_waiting(&services.state).await? {
        let origin =
            Origin { turn: parking::follow_up_key(&decided.parked.id), ..decided.parked.origin };
        stored.push(Unfinished {
            origin,
            text: String::new(),
            sent: false,
            time: decided.time,
            bounds: None,
        });
    }
    let mut turns: Vec<_> = stored.into_iter().map(UnfinishedTurn::new).collect();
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

/// Recovers the conversations of all journals, unless another replica is at work in them.
async fn settle_orphans(services: &Arc<Services>) -> Result<()> {
    let mut seen = HashSet::new();
    let journals = services.state.list(&PENDING.all()).await?;
    for key in &journals {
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
