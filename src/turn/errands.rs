//! Lets any replica cancel a turn or answer its prompt, which only the replica that runs it can do.
//!
//! The one that asks stores an errand. A replica with live turns looks for errands four times a second,
//! and stores its answer in the errand. Both change it only under its own lease, so an errand that is
//! withdrawn with no answer is never run afterwards.

use std::time::Duration;

use tokio::time::{Instant, sleep};

use super::{Services, TurnQueue};
use crate::{
    store::state::{
        keys::{ERRANDS, Key},
        operating::{Errand, Wish, expiring_name},
    },
    tool::prompts::not_open,
    types::{
        error::Result,
        ids::random_id,
        interaction::{InteractionResponse, Reply},
        time::{self, after},
    },
};

const POLL: Duration = Duration::from_millis(250);
/// How long an errand waits for a replica to take it.
const PATIENCE: Duration = Duration::from_secs(3);
/// After this, whoever stored an errand is taken to be dead.
const LIFETIME: Duration = Duration::from_secs(60);

impl From<InteractionResponse> for Wish {
    fn from(response: InteractionResponse) -> Self {
        match response.reply {
            Reply::ApproveAs { by, reason, arguments } => {
                Self::Approve { prompt: response.id, by, reason, arguments }
            }
            _ => Self::Respond(response),
        }
    }
}

impl TurnQueue {
    /// The answer of the replica that runs the conversation's turns, or `None` if none gave one.
    pub(crate) async fn ask_elsewhere(&self, wish: Wish) -> Result<Option<Result<()>>> {
        let (state, address) = (&self.services.state, self.address.clone());
        if !state.is_shared() {
            return Ok(None);
        }
        let name = expiring_name(time::now() + LIFETIME, &random_id());
        let key = ERRANDS.at(&format!("{}/{name}", address.path()));
        let lease = state.lease(key.as_str(), "an errand").await?;
        lease.put(&key, &Errand { address, wish, answer: None }).await?;
        lease.release().await;

        let give_up = after(PATIENCE);
        let is_open =
            async || state.get(&key).await.is_ok_and(|it| it.is_some_and(|it| it.answer.is_none()));
        while Instant::now() < give_up && is_open().await {
            sleep(POLL / 5).await;
        }
        let lease = state.lease(key.as_str(), "an errand").await?;
        let answer = state.get(&key).await?.and_then(|errand| errand.answer);
        let withdrawn = lease.delete(&key).await;
        lease.release().await;
        if answer.is_some() { Ok(answer) } else { withdrawn.map(|()| None) }
    }

    fn grant(&self, wish: Wish) -> Result<()> {
        let response = match wish {
            Wish::Cancel(key) => {
                self.live_turn(&key).inspect(|turn| drop(turn.cancel()));
                return Ok(());
            }
            Wish::Respond(response) => response,
            Wish::Approve { prompt, by, reason, arguments } => InteractionResponse {
                id: prompt,
                reply: Reply::ApproveAs { by, reason, arguments },
            },
        };
        let broker = &self.services.broker;
        match broker.is_open_in(&response.id, &self.address) {
            true => broker.respond(response),
            false => Err(not_open()),
        }
    }
}

impl Services {
    /// Never returns, unless no other replica can use the store.
    pub(crate) async fn run_errands(&self) {
        while self.state.is_shared() {
            self.live.until_any().await;
            sleep(POLL).await;
            let keys = self.state.list(&ERRANDS.all()).await.unwrap_or_default();
            for key in &keys {
                if let Err(error) = self.run_errand(key).await {
                    tracing::warn!(%error, "can't do what another replica has asked for");
                }
            }
        }
    }

    async fn run_errand(&self, key: &Key<Errand>) -> Result<()> {
        let own = async || {
            let errand = self.state.get_unless_damaged(key).await?.filter(|it| it.answer.is_none());
            let queue = errand.as_ref().and_then(|errand| self.queues.get(&errand.address));
            Result::<_>::Ok(errand.zip(queue.filter(|queue| queue.has_live_turns())))
        };
        if !key.has_expired() && own().await?.is_none() {
            return Ok(());
        }
        let Some(lease) = self.state.try_lease(key.as_str().to_owned()).await? else {
            return Ok(());
        };
        if key.has_expired() {
            lease.delete(key).await?;
        } else if let Some((errand, queue)) = own().await? {
            lease.check()?;
            let answer = Some(queue.grant(errand.wish.clone()));
            lease.put(key, &Errand { answer, ..errand }).await?;
        }
        lease.release().await;
        Ok(())
    }
}
