//! Which server an agent's turns run on, and when they go on elsewhere.

use std::{sync::Arc, time::Duration};

use tokio::time::timeout;

use super::{AgentRef, Copies};
use crate::{
    letta::{Link, connection::Connection},
    store::state::{keys, records::AgentRecord},
    types::error::{Error, ErrorKind, Result},
    util::boxed,
};

type Connected = (Arc<Link>, Arc<Connection>);

impl Copies {
    /// The server that the record names. One that this runtime lacks is an error only while it has
    /// the only copy, and otherwise the first stands in for it.
    pub(crate) fn server_of(&self, record: &AgentRecord) -> Result<&Arc<Link>> {
        match self.links.named(record.server.as_deref()) {
            Err(_) if record.spec.is_some() => Ok(self.links.first()),
            named => named,
        }
    }

    pub(super) fn connected(&self, record: &AgentRecord) -> Option<Connected> {
        let link = self.server_of(record).ok()?;
        Some((Arc::clone(link), link.open_connection()?))
    }

    /// Fails at once if the agent would have to wait for one of several servers. Work that waited
    /// would take the room of the others' work.
    pub(crate) fn require_up(&self, record: &AgentRecord) -> Result<()> {
        let link = self.server_of(record)?;
        let may_move = record.spec.is_some() && self.grace_left(link).is_zero();
        match !self.links.has_several() || link.is_up() || may_move {
            true => Ok(()),
            false => Err(Error::new(ErrorKind::Disconnected, "the agent's server is unreachable")),
        }
    }

    /// A server gets as long to come back as a replica does, since a restart is cheaper than a move.
    fn grace_left(&self, link: &Link) -> Duration {
        self.state.lease_ttl().saturating_sub(link.downtime())
    }

    /// Whether the server is up, or is within that time.
    pub(super) async fn comes_back(&self, link: &Link) -> bool {
        link.is_up()
            || timeout(self.grace_left(link), link.connection()).await.is_ok_and(|it| it.is_ok())
    }

    #[boxed]
    pub(super) async fn await_server(&self, record: &AgentRecord) -> Result<Connected> {
        let link = self.server_of(record)?;
        let mut waiting = Box::pin(link.connection());
        while self.links.has_several() && record.spec.is_some() {
            let pause = self.grace_left(link).max(Duration::from_millis(100));
            if let Ok(connection) = timeout(pause, &mut waiting).await {
                return Ok((Arc::clone(link), connection?));
            }
            if self.grace_left(link).is_zero()
                && let Some(moved) = self.move_elsewhere(record).await?
            {
                return Ok(moved);
            }
        }
        Ok((Arc::clone(link), waiting.await?))
    }

    /// `None` if no other server is up.
    async fn move_elsewhere(&self, record: &AgentRecord) -> Result<Option<Connected>> {
        let up = self.links.in_turn().into_iter();
        let mut up: Vec<_> =
            up.filter_map(|link| Some((Arc::clone(link), link.open_connection()?))).collect();
        up.sort_by_key(|(_, connection)| {
            !record.model.iter().all(|model| connection.has_listed(model))
        });
        let Some((link, connection)) = up.into_iter().next() else { return Ok(None) };
        let lease = self.state.identity_lease(&record.address).await?;
        let mut record = AgentRef::of(record).record(&self.state).await?;
        // Another turn may have moved it meanwhile.
        let moved = self.connected(&record);
        if moved.is_none() {
            let (agent, from, to) = (&record.address.id, record.server.as_deref(), link.name());
            tracing::warn!(agent, from, to, "an agent's server is down, so it goes on elsewhere");
            record.server = link.name().map(str::to_owned);
            lease.0.put(&keys::agent(&record.address), &record).await?;
        }
        lease.release().await;
        Ok(moved.or(Some((link, connection))))
    }
}
