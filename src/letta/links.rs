//! The servers of one runtime, and which of them gets a new agent.

use std::sync::{
    Arc,
    atomic::{AtomicUsize, Ordering},
};

use futures::future::join_all;

use super::{Link, LinkOptions};
use crate::types::error::{Error, ErrorKind, Result};

/// The first link has no name, and is where an agent lives whose record names none.
#[derive(Debug)]
pub(crate) struct Links {
    first: Arc<Link>,
    added: Vec<Arc<Link>>,
    placed: AtomicUsize,
}

impl Links {
    /// Connects to all at once. A server that is merely unreachable is left to its supervisor,
    /// provided that another is up.
    pub(crate) async fn start(first: LinkOptions, added: Vec<LinkOptions>) -> Result<Self> {
        let (first, added) =
            futures::join!(Link::start(first), join_all(added.into_iter().map(Link::start)));
        let (added, failures): (Vec<_>, Vec<_>) =
            added.into_iter().map(|(link, failure)| (Arc::new(link), failure)).unzip();
        // From a random start, so that processes that each make one agent spread them too.
        let placed = AtomicUsize::new(uuid::Uuid::new_v4().as_fields().0 as usize);
        let links = Self { first: Arc::new(first.0), added, placed };
        let failures: Vec<_> = first.1.into_iter().chain(failures.into_iter().flatten()).collect();
        let is_total = failures.len() > links.added.len();
        let may_pass =
            |error: &Error| matches!(error.kind(), ErrorKind::Disconnected | ErrorKind::Timeout);
        match failures.into_iter().find(|error| is_total || !may_pass(error)) {
            Some(error) => {
                links.close().await;
                Err(error)
            }
            None => Ok(links),
        }
    }

    pub(crate) fn first(&self) -> &Arc<Link> {
        &self.first
    }

    pub(crate) fn all(&self) -> impl Iterator<Item = &Arc<Link>> {
        std::iter::once(&self.first).chain(&self.added)
    }

    /// The link that a record names.
    pub(crate) fn named(&self, name: Option<&str>) -> Result<&Arc<Link>> {
        self.all().find(|link| link.name() == name).ok_or_else(|| {
            let message = format!(
                "the agent lives on the server {:?}, which this runtime doesn't have; name it in \
                 `RuntimeBuilder::add_server`",
                name.unwrap_or_default()
            );
            Error::new(ErrorKind::InvalidConfig, message)
        })
    }

    pub(crate) fn has_several(&self) -> bool {
        !self.added.is_empty()
    }

    /// The links that are up. If none is, the first stands in, to be waited for.
    pub(crate) fn reachable(&self) -> Vec<&Arc<Link>> {
        let up: Vec<_> = self.all().filter(|link| link.is_up()).collect();
        if up.is_empty() { vec![&self.first] } else { up }
    }

    /// The same, led by another one at each call.
    pub(crate) fn in_turn(&self) -> Vec<&Arc<Link>> {
        let mut links = self.reachable();
        let lead = self.placed.fetch_add(1, Ordering::Relaxed) % links.len();
        links.rotate_left(lead);
        links
    }

    pub(crate) async fn close(&self) {
        join_all(self.all().map(|link| link.close())).await;
    }
}
