//! Work that waits: requests in inboxes, outcomes in the outbox, and the alarms that wake both.
//!
//! - An inbox changes only under its own lease, which is never held while Letta is asked anything.
//! - An inbox that isn't empty has an alarm no later than its next request is due. The alarm is
//!   stored first, and one that finds nothing to do is harmless.
//! - A request leaves its inbox only once its turn has an outcome. Until then its key makes it safe
//!   to start again.
//! - An outcome is put in the outbox before its journal is dropped.

pub(crate) mod alarm;
pub(super) mod caller;
mod delegation;
pub(crate) mod lanes;
pub(crate) mod long_calls;
pub(crate) mod mailbox;
pub(crate) mod outbox;
pub(crate) mod pick;
mod refusal;
mod reminders;
pub(crate) mod slot;
