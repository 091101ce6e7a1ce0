//! Makes one server's copy of an agent equal to the store.

use std::sync::Arc;

use super::{AgentCopy, AgentRef, Copies, Proven, key_of, only_copy_is_missing, running_turns};
use crate::{
    letta::{
        Link,
        client::{AgentSpec, LettaAgent, new_creation_tag},
        connection::Connection,
        protocol::command::Scope,
    },
    store::{
        memory::Versions,
        state::{LeaseGuard, keys::SPECS, knowledge::CopyRecord, records::AgentRecord},
    },
    types::{
        error::{Error, ErrorKind, Result},
        time,
    },
    util::{boxed, sync::lock},
};

/// The work on one copy, under its lease.
pub(super) struct Restoration<'a> {
    pub copies: &'a Copies,
    pub link: Arc<Link>,
    pub connection: Arc<Connection>,
    lease: LeaseGuard,
    pub agent: AgentRecord,
    pub copy: CopyRecord,
    /// What the shelf says of it.
    saved: Option<CopyRecord>,
    /// What Letta has said of it, unless it has been changed since.
    found: Option<LettaAgent>,
}

impl<'a> Restoration<'a> {
    /// `is_new` if the agent has just been created on this server.
    pub(super) async fn run(
        copies: &'a Copies,
        wanted: &AgentRef,
        link: Arc<Link>,
        connection: Arc<Connection>,
        is_new: bool,
    ) -> Result<AgentCopy> {
        let path = wanted.address.path();
        let lease = copies.lease(&link, &path).await?;
        let agent = wanted.record(&copies.state).await?;
        let mut saved = copies.load(&link, &path).await?;
        if let Some(of_deleted) = saved.take_if(|copy| copy.identity != agent.identity) {
            copies.drop_agent(&link, &lease, &path, &of_deleted.id).await?;
        }
        let copy =
            saved.clone().unwrap_or_else(|| CopyRecord::unknown(&agent, agent.identity.clone()));
        let mut this = Self { copies, link, connection, lease, agent, copy, saved, found: None };
        let has_memory = this.bring_up_to_date(wanted, is_new).await;
        let Self { link, connection, lease, agent, copy, .. } = this;
        let has_memory =
            has_memory.inspect_err(|_| drop(lock(&copies.proven).remove(&key_of(&link, &path))))?;
        let record = Arc::new(copy);
        let proven = Proven {
            connection: Arc::downgrade(&connection),
            record: Arc::clone(&record),
            has_memory,
            used: time::now(),
        };
        lock(&copies.proven).insert(key_of(&link, &path), proven);
        // A deletion doesn't wait for this lease, and so may have missed the copy.
        if let Err(error) = wanted.record(&copies.state).await {
            if error.kind() == ErrorKind::AgentMissing {
                copies.drop_agent(&link, &lease, &path, &record.id).await?;
            }
            return Err(error);
        }
        lease.release().await;
        Ok(AgentCopy { link, connection, agent, record })
    }

    /// Says whether the copy has a memory, which an adopted agent may lack.
    #[boxed]
    async fn bring_up_to_date(&mut self, wanted: &AgentRef, is_new: bool) -> Result<bool> {
        let proven = self.copies.proven(&self.link, wanted, &self.connection);
        let proven =
            proven.filter(|proven| self.saved.is_some() && proven.record.id == self.copy.id);
        let (has_memory, is_checked) = match proven {
            Some(proven) => (proven.has_memory, true),
            None if is_new && self.saved.is_none() && self.agent.erasure.is_empty() => {
                self.describe_new().await.map(|()| (true, true))?
            }
            None => (self.check_or_make().await?, false),
        };
        let has_old_spec = self.copy.spec != self.agent.spec;
        if has_old_spec {
            self.apply_spec().await?;
        }
        if has_old_spec || !is_checked || self.copy.fit.window.is_none() {
            self.copy.fit.window = Some(self.window().await?);
        }
        if has_memory {
            self.sync_memory(is_checked).await?;
        }
        if self.copy.erasure != self.agent.erasure {
            self.copies
                .drop_leftovers(&self.link, &self.connection, &self.agent, &self.copy.id)
                .await?;
            self.copy.erasure.clone_from(&self.agent.erasure);
        }
        self.save().await.map(|()| has_memory)
    }

    async fn window(&mut self) -> Result<usize> {
        let found = match self.found.take() {
            Some(found) => found,
            None => self.connection.retrieve_agent(&self.copy.id).await?,
        };
        let reported =
            self.connection.reported_window(found.model.as_deref().unwrap_or_default()).await;
        Ok(found.context_window().into_iter().chain(reported).min().unwrap_or(u32::MAX as usize))
    }

    /// A new agent has its first spec and its first version. The store may have gone on since.
    async fn describe_new(&mut self) -> Result<()> {
        self.copy.version = 1;
        self.copy.version_time = Some(self.versions().get(1).await?.time);
        self.copy.commit = self.head().await?;
        let found = self.connection.retrieve_agent(&self.copy.id).await?;
        let spec = self.spec().await?;
        if found.has_instructions_of(&spec)
            && found.model == spec.model
            && self.agent.settings == spec.model_settings
        {
            self.note_spec(spec);
        }
        self.found = Some(found);
        Ok(())
    }

    /// Says whether the copy has a memory.
    async fn check_or_make(&mut self) -> Result<bool> {
        let found = match self.connection.retrieve_agent(&self.copy.id).await {
            Err(error) if error.kind() == ErrorKind::NotFound => None,
            found => Some(found?),
        };
        let is_only_copy = self.agent.spec.is_none();
        match found.filter(|_| !is_only_copy || self.connection.peer.backend == self.agent.backend)
        {
            Some(found) if is_only_copy => self.take_in(&found).await.map(|()| found.has_memfs()),
            Some(found) => {
                self.check_instructions(&found).await?;
                Ok(self.found.insert(found).has_memfs())
            }
            None if is_only_copy => {
                let what =
                    format!("the agent {} of {:?}", self.agent.identity, self.agent.address.id);
                Err(only_copy_is_missing(&what, "`Runtime::delete_agent`"))
            }
            None => self.make().await.map(|()| true),
        }
    }

    /// Letta's record may be older than the copy's note. An adopted agent is its owner's to change.
    async fn check_instructions(&mut self, found: &LettaAgent) -> Result<()> {
        if found.was_remade()
            || found.is_made_by_crate() && !found.has_instructions_of(&self.spec().await?)
        {
            self.copy.spec = None;
        }
        Ok(())
    }

    async fn make(&mut self) -> Result<()> {
        let (address, server) = (&self.agent.address, self.link.name());
        if self.link.files().is_none() || !self.copies.state.is_shared() {
            tracing::warn!(
                agent = address.id,
                server,
                "Letta lacks an agent, which is restored from the store"
            );
        }
        if self.saved.take().is_some() {
            self.copies.drop_agent(&self.link, &self.lease, &address.path(), &self.copy.id).await?;
        }
        let spec = self.spec().await?;
        let made = self.connection.create_agent(&spec, &new_creation_tag()).await?;
        // An agent with no setting of its own would dream as Letta's default says.
        let scope = Scope { agent_id: made.id.clone(), conversation_id: "default".into() };
        self.link.stop_dreaming(&scope).await?;
        self.copy = CopyRecord {
            erasure: self.agent.erasure.clone(),
            ..CopyRecord::unknown(&self.agent, made.id)
        };
        self.note_spec(spec);
        // It is given nothing of a user's until it is noted, so a crash leaves nothing unaccounted for.
        self.save().await
    }

    async fn apply_spec(&mut self) -> Result<()> {
        let (spec, before) = (self.spec().await?, self.copy.clone());
        // After a crash in between, no spec matches the note, so the next one is applied in full.
        (self.copy.spec, self.found) = (None, None);
        self.copy.settings.extend(spec.model_settings.clone());
        self.save().await?;
        let old = self.connection.retrieve_agent(&self.copy.id).await?.model;
        if let Some(old) = old.filter(|old| spec.model.as_ref() != Some(old)) {
            let (state, address) = (&self.copies.state, &self.agent.address);
            running_turns::keep_model(
                state,
                &self.connection,
                address,
                &before,
                &old,
                &spec.model_settings,
            )
            .await?;
        }
        self.connection.update_agent(&self.copy.id, &spec, &self.copy.settings).await?;
        self.note_spec(spec);
        Ok(())
    }

    fn note_spec(&mut self, spec: AgentSpec) {
        (self.copy.spec, self.copy.applied) = (self.agent.spec.clone(), self.agent.applied.clone());
        self.copy.settings = spec.model_settings;
    }

    async fn spec(&mut self) -> Result<AgentSpec> {
        let state = &self.copies.state;
        loop {
            let key =
                SPECS.named(&self.agent.address, self.agent.spec.as_deref().unwrap_or("none"));
            if let Some(spec) = state.get(&key).await? {
                return Ok(spec);
            }
            // Another definition has been applied since the record was read.
            let later = AgentRef::of(&self.agent).record(state).await?;
            if later.spec == self.agent.spec {
                let message = format!(
                    "{}; or open the agent with a higher revision",
                    state.corrupt(&key, "it is missing")
                );
                return Err(Error::new(ErrorKind::Corrupt, message));
            }
            self.agent = later;
        }
    }

    pub(super) fn versions(&self) -> Versions<'a> {
        Versions::of_agent(&self.copies.state, &self.agent.address)
    }

    pub(super) fn check_lease(&self) -> Result<()> {
        self.lease.check()
    }

    #[boxed]
    pub(super) async fn save(&mut self) -> Result<()> {
        if self.saved.as_ref() != Some(&self.copy) {
            self.copies
                .save(&self.link, &self.lease, &self.agent.address.path(), &self.copy)
                .await?;
            self.saved = Some(self.copy.clone());
        }
        Ok(())
    }
}
