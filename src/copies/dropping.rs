//! Drops the copies that are stale, and those that nobody has used for a while.

use std::{collections::BTreeSet, sync::Arc, time::Duration};

use super::{
    AgentCopy, AgentRef, Copies, key_of,
    shelf::{Shelved, with_files},
};
use crate::{
    letta::{Link, connection::Connection, process::files::Files},
    store::state::{
        IdentityLease, LeaseGuard,
        keys::{self, AGENTS, CONVERSATIONS},
        knowledge::CopyRecord,
        records::{AgentRecord, Context, ConversationRecord},
    },
    types::{
        error::{Error, ErrorKind, Result},
        ids::{ConversationAddress, LettaAgentId},
        time,
    },
    util::{boxed, sync::lock},
};

/// How long Letta may go on writing under a conversation's id after that was dropped. A turn whose
/// model hangs ends only when that speaks again.
const LATE_WRITES: Duration = Duration::from_secs(60 * 60);

impl Copies {
    /// Drops the conversation's copies on this runtime's private servers, all but the one that `record`
    /// names. It needs the conversation's lease. Says whether there were any.
    pub(crate) async fn drop_stale(
        &self,
        address: &ConversationAddress,
        record: Option<&ConversationRecord>,
    ) -> Result<bool> {
        let mut has_dropped = false;
        for link in self.links.all() {
            let copies = self.shelved_conversations(link, &address.path()).await?;
            if copies.iter().all(|copy| record.and_then(Shelved::of).as_ref() == Some(copy)) {
                continue;
            }
            let Some(agent) = self.load(link, &address.agent.path()).await? else { continue };
            for copy in copies.iter().filter(|copy| is_stale(&agent, copy, record)) {
                self.drop_conversation(link, &agent.id, copy).await?;
                has_dropped = true;
            }
        }
        Ok(has_dropped)
    }

    /// Whether some copies may be out of this runtime's reach just now.
    pub(crate) fn has_others(&self) -> bool {
        self.state.is_shared() || self.links.all().any(|link| !link.is_up())
    }

    /// Removes what Letta has written late of dropped conversations, and the inputs in its ledger.
    pub(crate) async fn clear_traces(&self) -> Result<()> {
        for link in self.links.all() {
            with_files(link, |files| {
                files.remove_dropped_again(LATE_WRITES).and_then(|()| files.empty_ledger())
            })
            .await?;
        }
        Ok(())
    }

    /// The same without the ledger, for a regular look.
    pub(crate) async fn clear_late_writes(&self) -> Result<()> {
        for link in self.links.all() {
            with_files(link, |files| files.remove_dropped_again(LATE_WRITES)).await?;
        }
        Ok(())
    }

    /// Notes the earlier copies of a conversation of format version 1, so that they are dropped too.
    #[boxed]
    pub(crate) async fn note_former(
        &self,
        copy: &AgentCopy,
        record: &ConversationRecord,
    ) -> Result<()> {
        if !copy.is_private() || !copy.is_original() {
            return Ok(());
        }
        let ids = [record.former_ids.clone(), vec![record.letta_id.clone()]].concat();
        with_files(&copy.link, move |files| {
            ids.iter().try_for_each(|id| files.purge_quarantine_of(id))
        })
        .await?;
        if record.former_ids.is_empty() {
            return Ok(());
        }
        let others = self.state.get_all(&CONVERSATIONS.of_agent(&record.address.agent)).await?;
        for id in
            record.former_ids.iter().filter(|id| others.iter().all(|other| other.letta_id != **id))
        {
            match copy.connection.retrieve_conversation(copy.id(), id).await {
                Ok(found) if found.is_archived() && found.agent_id.as_ref() == Some(copy.id()) => {
                    self.note_conversation(copy, &record.address, &found).await?;
                }
                Err(error) if error.kind() != ErrorKind::NotFound => return Err(error),
                _ => {}
            }
        }
        Ok(())
    }

    #[boxed]
    async fn drop_conversation(
        &self,
        link: &Link,
        agent: &LettaAgentId,
        copy: &Shelved,
    ) -> Result<()> {
        lock(&self.positions).remove(&copy.proof_key());
        let connection = link.open_connection();
        connection.iter().for_each(|connection| connection.forget_proof(&copy.proof_key()));
        let Shelved { id, created, .. } = copy.clone();
        let blank = move |files: &Files| {
            let is_own =
                !files.is_reused(&id, created)? || !files.is_reused(&id, time::from_micros(0))?;
            is_own.then(|| files.blank_conversation(&id)).transpose()
        };
        if with_files(link, blank).await?.flatten().is_some() {
            if let Some(connection) = connection {
                // Letta has to read the blank record before that goes, or it would keep the old one.
                match connection.retrieve_conversation(agent, &copy.id).await {
                    Err(error) if error.kind() == ErrorKind::Timeout => return Err(error),
                    _ => {}
                }
            }
            let (agent, id) = (agent.clone(), copy.id.clone());
            with_files(link, move |files| files.remove_conversation(&agent, &id)).await?;
        }
        self.unshelve(link, copy).await
    }

    /// Deletes a copy of an agent with all that is in it.
    #[boxed]
    pub(super) async fn drop_agent(
        &self,
        link: &Link,
        lease: &LeaseGuard,
        path: &str,
        id: &LettaAgentId,
    ) -> Result<()> {
        lock(&self.proven).remove(&key_of(link, path));
        // Letta deletes only the conversations whose records it can read.
        for copy in self.shelved_conversations(link, path).await? {
            self.drop_conversation(link, id, &copy).await?;
        }
        self.remove_from_letta(link, id).await?;
        self.unshelve_agent(link, lease, path).await
    }

    #[boxed]
    pub(crate) async fn remove_from_letta(&self, link: &Link, id: &LettaAgentId) -> Result<()> {
        match link.connection().await?.delete_agent(id).await {
            Err(error) if error.kind() == ErrorKind::NotFound && link.home().is_none() => Ok(()),
            Err(error) if error.kind() != ErrorKind::NotFound => Err(error),
            _ => match link.home() {
                Some(home) => home.purge(id).await,
                None => Ok(()),
            },
        }
    }

    /// Deletes every copy of an agent that is being deleted, and says what may be left.
    pub(crate) async fn drop_all_of(
        &self,
        lease: &IdentityLease,
        record: &AgentRecord,
    ) -> Result<Vec<String>> {
        let (own, path, mut unreached) =
            (self.server_of(record)?, record.address.path(), Vec::new());
        for link in self.links.all() {
            let (copy, is_own) = (self.load(link, &path).await?, Arc::ptr_eq(link, own));
            let (server, agent) = (describe(link), &record.address.id);
            if copy.is_some() && !self.comes_back(link).await {
                unreached.push(format!(
                    "{server} is down, and drops its copy of {agent:?} once it is back"
                ));
                continue;
            }
            let mut ids = Vec::from_iter(
                record.duplicates.iter().filter(|_| is_own).map(|id| id.as_str().into()),
            );
            match &copy {
                Some(copy) => self.drop_agent(link, &lease.0, &path, &copy.id).await?,
                None if is_own && (record.spec.is_none() || link.is_up()) => {
                    if record.spec.is_none()
                        && link.connection().await?.retrieve_agent(&record.identity).await.is_err()
                    {
                        unreached.push(format!(
                            "the only copy of {agent:?}, {}, is not on {server}",
                            record.identity
                        ));
                    }
                    ids.push(record.identity.clone())
                }
                None => continue,
            }
            for id in ids {
                self.remove_from_letta(link, &id).await?;
            }
            if link.home().is_none() {
                unreached.push(format!(
                    "{server} keeps the memory repository and its own transcripts of {agent:?}"
                ));
            }
        }
        Ok(unreached)
    }

    /// After an erasure, removes what a private server's copy holds beside its memory and the
    /// conversations that the store names. Format version 1 archived those that it had no more use for.
    pub(super) async fn drop_leftovers(
        &self,
        link: &Link,
        connection: &Connection,
        agent: &AgentRecord,
        id: &LettaAgentId,
    ) -> Result<()> {
        let (own, kept) =
            (id.clone(), self.shelved_conversations(link, &agent.address.path()).await?);
        let remove = move |files: &Files| {
            kept.iter().try_for_each(|copy| files.remove_prompt(&copy.id))?;
            files.remove_echoes(&own)
        };
        if with_files(link, remove).await?.is_none()
            || !connection.retrieve_agent(id).await?.is_made_by_crate()
        {
            return Ok(());
        }
        let (listed, records) =
            (connection.list_conversations(id).await?, CONVERSATIONS.of_agent(&agent.address));
        let records = self.state.get_all(&records).await?;
        let named: BTreeSet<_> = records.iter().map(|record| record.letta_id.as_str()).collect();
        for found in
            listed.iter().filter(|found| found.is_archived() && !named.contains(found.id.as_str()))
        {
            let Some(created) = found.created() else { continue };
            let copy = Shelved {
                path: format!("{}/unnamed", agent.address.path()),
                id: found.id.clone(),
                created,
            };
            self.drop_conversation(link, id, &copy).await?;
        }
        Ok(())
    }

    /// Says where an agent's text may be left after an erasure.
    pub(crate) async fn unreached(&self, agent: &AgentRecord) -> Result<Vec<String>> {
        let (path, mut unreached) = (agent.address.path(), Vec::new());
        for link in self.links.all() {
            let (Some(copy), server) = (self.load(link, &path).await?, describe(link)) else {
                continue;
            };
            let Some(connection) = link.open_connection() else {
                unreached.push(format!("{server} is down, and drops its copy once it is back"));
                continue;
            };
            if link.files().is_none() {
                unreached.push(format!(
                    "{server} keeps earlier conversations, the history of the memory and its own transcripts, under the agent {}",
                    copy.id
                ));
                continue;
            }
            let listed = connection.list_conversations(&copy.id).await?;
            let shelved = self.shelved_conversations(link, &path).await?;
            let foreign = listed.iter().filter(|it| shelved.iter().all(|copy| copy.id != it.id));
            unreached.extend(foreign.map(|it| {
                format!("{server} has the conversation {}, which the crate didn't make", it.id)
            }));
        }
        Ok(unreached)
    }

    /// Looks at the copies of all agents, or of the one at `only`. It drops those that are stale, and
    /// those of a private server that have been unused for `idle`. One failure spares no other copy.
    pub(crate) async fn sweep(
        self: &Arc<Self>,
        only: Option<&str>,
        idle: Option<Duration>,
    ) -> Result<()> {
        let mut all = Ok(());
        for link in self.links.all() {
            let paths = match only {
                Some(path) => vec![path.to_owned()],
                None => self.shelved_agents(link).await?,
            };
            for path in paths {
                let swept =
                    self.sweep_agent(link, &path, idle.filter(|_| link.files().is_some())).await;
                if swept.as_ref().is_err_and(|error| error.kind() == ErrorKind::StoreUnavailable) {
                    return swept;
                }
                all = all.and(swept);
            }
        }
        all.and(self.clear_traces().await)
    }

    #[boxed]
    async fn sweep_agent<'a>(
        self: &'a Arc<Self>,
        link: &'a Arc<Link>,
        path: &str,
        idle: Option<Duration>,
    ) -> Result<()> {
        let Some(copy) = self.load(link, path).await? else { return Ok(()) };
        let connection = || {
            link.open_connection().ok_or_else(|| {
                Error::new(ErrorKind::Disconnected, format!("{} is down", describe(link)))
            })
        };
        let record = self.state.get(&AGENTS.at(path)).await?;
        let Some(record) =
            record.filter(|record| record.identity == copy.identity && !record.deleting)
        else {
            connection()?;
            return self.drop_unless_changed(link, path, &copy).await;
        };
        let (mut all, mut is_in_use) = (Ok(()), false);
        for conversation in self.shelved_conversations(link, path).await? {
            let is_kept = self.sweep_conversation(link, &copy, &conversation, idle).await;
            is_in_use |= is_kept != Ok(false);
            all = all.and(is_kept.map(drop));
        }
        let has_moved = !Arc::ptr_eq(self.server_of(&record)?, link);
        let is_unwanted = !is_in_use
            && record.spec.is_some()
            && self.is_idle(link, path, idle.or(has_moved.then_some(Duration::ZERO))).await?;
        if record.spec.is_some() && (is_unwanted || copy.erasure != record.erasure) {
            // This takes in the commits of others, or drops what an erasure has made stale.
            let copy = self
                .restore(&AgentRef::of(&record), Arc::clone(link), connection()?, false)
                .await?;
            if is_unwanted && self.is_disposable(&copy).await? {
                let record = CopyRecord::clone(&copy.record);
                drop(copy);
                self.drop_unless_changed(link, path, &record).await?;
            }
        }
        all
    }

    /// Says whether the copy stays.
    async fn sweep_conversation(
        &self,
        link: &Link,
        agent: &CopyRecord,
        copy: &Shelved,
        idle: Option<Duration>,
    ) -> Result<bool> {
        let id = copy.id.clone();
        let last_use = with_files(link, move |files| Ok(files.last_use(&id))).await?.flatten();
        let is_idle = idle.is_some_and(|idle| last_use.is_none_or(|at| time::since(at) >= idle));
        let may_go = |record: Option<ConversationRecord>| {
            let is_restorable = |it: &ConversationRecord| {
                it.context_key().is_some() && !is_adopted(agent, copy, it)
            };
            is_stale(agent, copy, record.as_ref())
                || is_idle && record.as_ref().is_some_and(is_restorable)
        };
        if !may_go(self.state.get(&keys::conversation_at(&copy.path)).await?) {
            return Ok(true);
        }
        // Whoever works in the conversation here may be about to name this copy in its record.
        let Some(_alone) = self.state.keep_runtime_off(&keys::conversation_lease(&copy.path))
        else {
            return Err(Error::busy(
                "a conversation whose copy is to be dropped",
                self.state.holder(),
            ));
        };
        match may_go(self.state.get(&keys::conversation_at(&copy.path)).await?) {
            true => self.drop_conversation(link, &agent.id, copy).await.map(|()| false),
            false => Ok(true),
        }
    }

    async fn is_idle(&self, link: &Link, path: &str, idle: Option<Duration>) -> Result<bool> {
        let Some(idle) = idle else { return Ok(false) };
        let used = lock(&self.proven).get(&key_of(link, path)).map(|proven| proven.used);
        let used = match used {
            Some(used) => Some(used),
            None => self.last_change(link, path).await?,
        };
        Ok(used.is_none_or(|used| time::since(used) >= idle))
    }

    /// Whether the store has all that is in it, and the crate made it.
    async fn is_disposable(&self, copy: &AgentCopy) -> Result<bool> {
        let listed = copy.connection.list_conversations(copy.id()).await?;
        let is_needed = |record: &ConversationRecord| match record.context {
            Context::OnlyInLetta => copy.is_original(),
            Context::InCopy => listed.iter().any(|it| it.id == record.letta_id),
            Context::Stored(_) => false,
        };
        let records = self.state.get_all(&CONVERSATIONS.of_agent(&copy.agent.address)).await?;
        let is_empty = listed.iter().all(|it| it.is_archived() || it.last_active().is_none());
        Ok(is_empty
            && !records.iter().any(is_needed)
            && copy.connection.retrieve_agent(copy.id()).await?.is_made_by_crate())
    }

    /// Drops the copy, unless its note has changed or this runtime has begun to use it.
    async fn drop_unless_changed(&self, link: &Link, path: &str, copy: &CopyRecord) -> Result<()> {
        let lease = self.lease(link, path).await?;
        // Whoever wants it from here on waits for the lease, and then makes a new one.
        let proven = lock(&self.proven).remove(&key_of(link, path));
        let is_deleted = self
            .state
            .get(&AGENTS.at(path))
            .await?
            .is_none_or(|it| it.identity != copy.identity || it.deleting);
        let is_in_use = proven.is_some_and(|proven| Arc::strong_count(&proven.record) > 1)
            || !self.shelved_conversations(link, path).await?.is_empty();
        if self.load(link, path).await?.is_some_and(|now| now.id == copy.id)
            && (is_deleted || !is_in_use)
        {
            self.drop_agent(link, &lease, path, &copy.id).await?;
        }
        lease.release().await;
        Ok(())
    }
}

/// Whether no record names it any more. One that the crate didn't make, or could not take in, goes only
/// with an erasure.
fn is_stale(agent: &CopyRecord, copy: &Shelved, record: Option<&ConversationRecord>) -> bool {
    record.filter(|record| record.lives_in(&agent.identity)).is_none_or(|record| {
        let is_named = Shelved::of(record).as_ref() == Some(copy)
            || record.context == Context::OnlyInLetta && record.letta_id == copy.id;
        let is_spared = is_adopted(agent, copy, record)
            || agent.id == agent.identity && record.former_ids.contains(&copy.id);
        !is_named && (!is_spared || !record.erasures.is_empty())
    })
}

fn is_adopted(agent: &CopyRecord, copy: &Shelved, record: &ConversationRecord) -> bool {
    agent.id == agent.identity && record.adopted_from.as_ref() == Some(&copy.id)
}

fn describe(link: &Link) -> String {
    link.name().map_or_else(|| "the first server".to_owned(), |name| format!("the server {name:?}"))
}
