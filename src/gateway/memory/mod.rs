//! What the gateway remembers between requests. Losing any of it between turns costs only requests.

mod lessons;
mod pictures;
mod tickets;

use tokio_util::sync::CancellationToken;

use self::{lessons::Lessons, tickets::Tickets};
pub(super) use self::{lessons::Reported, pictures::Pictures, tickets::Ticket};

#[derive(Debug)]
pub(super) struct Memory {
    pub tickets: Tickets,
    pub lessons: Lessons,
    pub pictures: Pictures,
}

impl Memory {
    /// `stop` cancels every request.
    pub(super) fn new(stop: CancellationToken) -> Self {
        Self {
            tickets: Tickets::new(stop),
            lessons: Lessons::default(),
            pictures: Pictures::default(),
        }
    }
}
