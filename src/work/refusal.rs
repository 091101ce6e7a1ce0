//! Gives an outcome to an accepted request that can never be sent.

use crate::{
    definition::request::TurnRequest,
    store::state::{
        journal::TurnState,
        keys::SETTLED,
        records::{Health, Settled},
        waiting::Refusal,
    },
    turn::{ConversationLease, TurnQueue},
    types::{
        error::{Error, Result},
        ids::{TurnId, TurnKey},
        outcome::Ending,
        time,
    },
    waiting::outbox,
};

impl Refusal {
    pub(crate) fn new(key: &TurnKey, request: TurnRequest, why: Error) -> Self {
        let time = time::now();
        let settled = Settled {
            left_out: Vec::new(),
            id: TurnId::of_refusal(key),
            digest: request.digest(&request.message()),
            time,
            health: Health::Ready,
            call_ids: Vec::new(),
            told: Vec::new(),
            outcome: TurnState::new(time).outcome(key, Ending::Failed(why)),
        };
        Self { merged: request.cause.merged().to_vec(), context: request.context, settled }
    }
}

impl TurnQueue {
    /// Records a refusal as the turn's outcome. The turn has no journal, so the inbox keeps the refusal
    /// until this has succeeded.
    pub(crate) async fn refuse(
        &self,
        owner: &ConversationLease,
        key: &TurnKey,
        Refusal { context, merged, settled }: &Refusal,
    ) -> Result<()> {
        outbox::post(
            &self.services.backlog,
            &self.address,
            owner.lease(),
            context,
            merged,
            settled,
        )
        .await?;
        owner.lease().put(&SETTLED.of_turn(&self.address, key), settled).await
    }
}
