//! Work that waits: requests in inboxes, outcomes in the outbox, and the alarms that wake both.
//!
//! - An inbox changes only under its own lease, which is never held while Letta is asked anything.
//! - An inbox that isn't empty has an alarm no later than its next request is due. The alarm is
//!   stored first, and one that finds nothing to do is harmless.
//! - A request leaves its inbox only once its turn has an outcome. Until then its key makes it safe
//!   to start again.
//! - An outcome is put in the outbox before its journal is dropped.

pub(crate) mod alarm;
pub(crate) mod lanes;
pub(crate) mod mailbox;
pub(crate) mod outbox;
pub(crate) mod pick;
pub(crate) mod slot;

use std::sync::Arc;

use tokio::sync::mpsc::UnboundedSender;
use tokio_util::sync::CancellationToken;

use self::{
    lanes::{Due, Lanes},
    outbox::Consumers,
};
use crate::store::state::State;

/// A runtime's way to the work that waits in its store.
#[derive(Debug)]
pub(crate) struct Backlog {
    pub state: State,
    pub lanes: Lanes,
    /// The way to the scheduler. A headless runtime has none.
    pub due: Option<UnboundedSender<Due>>,
    consumers: Consumers,
    closing: CancellationToken,
}

impl Backlog {
    pub(crate) fn new(
        state: State,
        closing: CancellationToken,
        due: Option<UnboundedSender<Due>>,
    ) -> Arc<Self> {
        Arc::new(Self {
            state,
            lanes: Lanes::default(),
            due,
            consumers: Consumers::default(),
            closing,
        })
    }
}
