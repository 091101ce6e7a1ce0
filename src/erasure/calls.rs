//! Finds a conversation's parked calls and decisions, which are stored by agent.

use std::collections::HashMap;

use crate::{
    store::state::{
        State,
        keys::{DECIDED, PARKED},
        records::{Decided, Parked},
    },
    types::{error::Result, ids::ConversationAddress},
};

/// Remembers whose each decision is, so that a pass over many conversations reads each once.
#[derive(Default)]
pub(crate) struct Calls(HashMap<String, ConversationAddress>);

impl Calls {
    pub(crate) async fn of(
        &mut self,
        state: &State,
        address: &ConversationAddress,
    ) -> Result<(Vec<Parked>, Vec<Decided>)> {
        let mut parked = state.get_all(&PARKED.of_agent(&address.agent)).await?;
        parked.retain(|parked| parked.address == *address);
        let mut own = Vec::new();
        for key in state.list(&DECIDED.of_agent(&address.agent)).await? {
            if self.0.get(key.name()).is_none_or(|known| known == address)
                && let Some(decided) = state.get(&key).await?
            {
                self.0.insert(key.name().to_owned(), decided.parked.address.clone());
                own.extend((decided.parked.address == *address).then_some(decided));
            }
        }
        Ok((parked, own))
    }
}
