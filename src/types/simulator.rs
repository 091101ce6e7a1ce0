//! Lets a test stand in for the clock, for randomness and for the network, on one thread.

use std::{cell::RefCell, rc::Rc, time::SystemTime};

use tokio::io::DuplexStream;

thread_local! {
    static CURRENT: RefCell<Option<Rc<dyn Simulator>>> = const { RefCell::new(None) };
}

/// The world outside a runtime, as the crate's own simulation plays it. Not a stable API.
pub trait Simulator {
    /// The time of day.
    fn now(&self) -> SystemTime;

    /// The bits of a new id.
    fn random(&self) -> u128;

    /// A WebSocket to Letta that is past its handshake, or `None` if Letta is down.
    fn dial(&self) -> Option<DuplexStream>;
}

/// Has all code on this thread use `simulator`, or the real world again. Under a simulator, file
/// work runs on this thread too, so that it ends at the same point in every run.
pub fn simulate(simulator: Option<Rc<dyn Simulator>>) {
    CURRENT.set(simulator);
}

pub(crate) fn current() -> Option<Rc<dyn Simulator>> {
    CURRENT.try_with(|current| current.borrow().clone()).ok().flatten()
}
