//! Gives an outcome to an accepted request that can never be sent.

use crate::{
    definition::request::{self, TurnRequest},
    store::state::{journal::TurnState, keys::SETTLED, records::Settled, waiting::Refusal},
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
        let (time, message) = (time::now(), request.message());
        let outcome = TurnState::new(time).outcome(key, Ending::Failed(why));
        Self {
            settled: Settled::new(TurnId::of_refusal(key), request.digest(&message), time, outcome),
            asked: request::asked(&request.cause, &message, request.content.event()),
            context: request.context,
        }
    }
}

impl TurnQueue {
    /// Records a refusal as the turn's outcome. The turn has no journal, so the inbox keeps the refusal
    /// until this has succeeded.
    pub(crate) async fn refuse(
        &self,
        owner: &ConversationLease,
        key: &TurnKey,
        Refusal { context, asked, settled }: &Refusal,
    ) -> Result<()> {
        outbox::post(
            &self.services.backlog,
            &self.address,
            owner.lease(),
            context,
            || asked.clone(),
            settled,
        )
        .await?;
        owner.lease().put(&SETTLED.of_turn(&self.address, key), settled).await
    }
}
