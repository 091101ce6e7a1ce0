//! Binds a definition to its Letta agent: created once, and found again ever after.

use std::sync::Arc;

use super::{deletion, durability, placement, registry};
use crate::{
    conversation::{
        inner::{AgentInner, RuntimeInner, missing_in_letta},
        model,
    },
    definition::{AgentDefinition, Definition},
    letta::{
        Link,
        client::{AgentSpec, LettaAgent, Tagged},
        protocol::command::Scope,
    },
    memory,
    store::state::{
        IdentityLease, keys,
        records::{AgentRecord, Intent},
    },
    types::{
        error::{Error, ErrorKind, Result},
        ids::{AgentAddress, LettaAgentId, random_id},
        settings::MemoryAccess,
    },
    util::sync::lock,
    waiting::{follow_ups, mailbox},
};

struct Binding<'a> {
    runtime: &'a Arc<RuntimeInner>,
    link: &'a Link,
    definition: &'a Definition,
    address: &'a AgentAddress,
    spec: AgentSpec,
}

/// Whether an agent that isn't there is created. Work that waited must not bring back one that was
/// deleted meanwhile.
#[derive(Clone, Debug)]
pub(crate) enum Create {
    /// The host opens it, and is told at once if its model isn't on offer.
    Always,
    ForTask,
    /// If the inbox at this path has anything in it.
    ForInbox(String),
    Never,
}

impl Create {
    async fn check(&self, runtime: &RuntimeInner) -> Result<()> {
        let is_wanted = match self {
            Self::Always | Self::ForTask => true,
            Self::ForInbox(path) => !mailbox::slots(runtime.state(), path).await?.is_empty(),
            Self::Never => false,
        };
        is_wanted
            .then_some(())
            .ok_or_else(|| Error::new(ErrorKind::AgentMissing, "the agent was deleted"))
    }
}

/// Opens the agent at `address`. If there is none, it is `adopted`, or else created.
pub(crate) async fn open(
    runtime: Arc<RuntimeInner>,
    definition: AgentDefinition,
    address: AgentAddress,
    adopted: Option<LettaAgentId>,
    create: Create,
) -> Result<Arc<AgentInner>> {
    // Any other open is for a turn, which finds that out itself, and may wait for its model.
    let needs_model = matches!(create, Create::Always);
    let link = match (placement::stored(&runtime, &address).await?, &adopted) {
        (Some(link), _) => link,
        (None, Some(id)) => placement::find(&runtime, id).await?,
        (None, None) => placement::choose(&runtime, &definition.0, needs_model).await?,
    };
    placement::check(link, &definition.0, needs_model).await?;
    let mut binding = Binding::new(&runtime, link, &definition.0, &address);
    let verified = match binding.stored().await? {
        Some(record) if binding.is_current(&record).await? => {
            Some(binding.verify(record, adopted.as_ref()).await?)
        }
        _ => None,
    };
    let record = match verified {
        Some(record) if !binding.needs_update(&record) => record,
        _ => {
            let lease = runtime.state().identity_lease(&address).await?;
            let record = binding.reconcile(&lease, adopted.as_ref(), &create).await;
            lease.release().await;
            record?
        }
    };
    let inner = registry::assemble(&runtime, &definition, &record)?;
    durability::secure(&inner).await?;
    inner.enforce_dreaming(&"default".into()).await?;
    if record.changing_file.is_some() {
        inner.memory.recover().await?;
    }
    inner.make_current();
    // Any other open is for work that is being answered already.
    if matches!(create, Create::Always | Create::ForTask) {
        inner.wake();
        // The host may drop the agent before a call expires, and then no poll would find that.
        let backlog = &runtime.services.backlog;
        if backlog.lanes.served(&address.id).is_none() {
            let parked = runtime.state().get_undamaged(&keys::PARKED.of_agent(&address)).await?;
            parked.iter().filter_map(follow_ups::undecided).for_each(|alarm| backlog.ring(alarm));
        }
    }
    Ok(inner)
}

impl<'a> Binding<'a> {
    fn new(
        runtime: &'a Arc<RuntimeInner>,
        link: &'a Link,
        definition: &'a Definition,
        address: &'a AgentAddress,
    ) -> Self {
        let Definition { name, model, instructions, memory, settings, .. } = definition;
        let system = format!("{instructions}{}", memory::tools::note(*memory));
        Self {
            runtime,
            link,
            definition,
            address,
            spec: AgentSpec::new(name, model, &system, settings),
        }
    }

    fn differs_from(&self, record: &AgentRecord) -> bool {
        record.applied != self.spec.digest()
            || !self.spec.thinks_as(&record.settings)
            || !record.has_summary_prompt
    }

    async fn stored(&self) -> Result<Option<AgentRecord>> {
        self.runtime.state().get(&keys::agent(self.address)).await
    }

    fn needs_update(&self, record: &AgentRecord) -> bool {
        let revision = self.definition.revision;
        revision > record.revision || revision == record.revision && self.differs_from(record)
    }

    /// Whether the stored agent already matches the definition and has no half-finished change. If
    /// so, it can be opened without taking the identity lease.
    async fn is_current(&self, record: &AgentRecord) -> Result<bool> {
        Ok(!record.deleting
            && record.server.as_deref() == self.link.name()
            && !record.prompt_is_changing()
            && !self.needs_update(record)
            && self.runtime.state().get(&keys::agent_intent(self.address)).await?.is_none())
    }

    async fn reconcile(
        &mut self,
        lease: &IdentityLease,
        adopted: Option<&LettaAgentId>,
        create: &Create,
    ) -> Result<AgentRecord> {
        // Another open may have placed the agent while this one waited for the lease.
        if let Some(link) = placement::stored(self.runtime, self.address).await?
            && link.name() != self.link.name()
        {
            placement::check(link, self.definition, matches!(create, Create::Always)).await?;
            self.link = link;
        }
        let mut stored = self.stored().await?;
        if let Some(half_deleted) = stored.take_if(|record| record.deleting) {
            deletion::finish(self.runtime, lease, &half_deleted).await?;
        }
        let mut record = match (stored, adopted) {
            (Some(record), _) => self.verify(record, adopted).await?,
            (None, Some(id)) => self.adopt(lease, id).await?,
            (None, None) => {
                create.check(self.runtime).await?;
                self.create(lease).await?
            }
        };
        lease.0.delete(&keys::agent_intent(self.address)).await?;
        if self.needs_update(&record) {
            self.update(lease, &mut record).await?;
        }
        if record.prompt_is_changing() {
            record.end_prompt_change();
            lease.0.put(&keys::agent(self.address), &record).await?;
        }
        Ok(record)
    }

    /// Checks that this server has the stored agent. A missing agent is an error: creating it again
    /// or matching it by name would silently replace its memory.
    async fn verify(
        &self,
        mut record: AgentRecord,
        adopted: Option<&LettaAgentId>,
    ) -> Result<AgentRecord> {
        let (name, id) = (&self.address.id, &record.letta_id);
        if adopted.is_some_and(|adopted| adopted != id) {
            let message = format!(
                "{name:?} is already bound to the agent {id}; delete that, or use another id"
            );
            return Err(Error::new(ErrorKind::AlreadyExists, message));
        }
        let missing = || missing_in_letta(self.address, id);
        if self.link.connection().await?.peer.backend != record.backend {
            return Err(missing());
        }
        let agent = self
            .retrieve(id)
            .await
            .map_err(|error| if error.kind() == ErrorKind::NotFound { missing() } else { error })?;
        if !self.needs_update(&record) {
            self.check_own_model(&agent).await?;
        }
        if agent.was_remade() {
            // Nothing of any definition is in it, so this one is applied whatever its revision.
            (record.applied, record.revision) = (String::new(), self.definition.revision);
        }
        Ok(record)
    }

    async fn retrieve(&self, id: &LettaAgentId) -> Result<LettaAgent> {
        let agent = self.link.connection().await?.retrieve_agent(id).await?;
        self.check_memfs(&agent).map(|()| agent)
    }

    /// An agent that was adopted, or that has a newer revision, keeps a model of its own.
    async fn check_own_model(&self, agent: &LettaAgent) -> Result<()> {
        match agent.model.as_ref().filter(|_| self.definition.runs_tools() && !agent.was_remade()) {
            Some(model) => self.link.require_guard(&*self.link.connection().await?, model).await,
            None => Ok(()),
        }
    }

    fn check_memfs(&self, agent: &LettaAgent) -> Result<()> {
        if agent.has_memfs() || self.definition.memory == MemoryAccess::Off {
            return Ok(());
        }
        let message = "the agent's MemFS is off; send `enable_memfs` for it, or define it with `MemoryAccess::Off`";
        Err(Error::new(ErrorKind::InvalidConfig, message))
    }

    async fn adopt(&mut self, lease: &IdentityLease, id: &LettaAgentId) -> Result<AgentRecord> {
        // The store may have named the server of an earlier agent at this address.
        self.link = placement::find(self.runtime, id).await?;
        placement::check(self.link, self.definition, true).await?;
        let agent = self.retrieve(id).await?;
        self.check_own_model(&agent).await?;
        let records = self.runtime.state().get_all(&keys::AGENTS.all()).await?;
        if let Some(other) = records.iter().find(|record| record.letta_id == *id) {
            let message =
                format!("the agent {id} is already bound to {:?}; open that", other.address.id);
            return Err(Error::new(ErrorKind::AlreadyExists, message));
        }
        // The definition is recorded as applied although it wasn't, so that the adopted agent stays
        // as it is until the definition changes.
        self.record(lease, id.clone(), agent.model, self.spec.digest(), Vec::new()).await
    }

    async fn create(&self, lease: &IdentityLease) -> Result<AgentRecord> {
        let (link, key) = (self.link, keys::agent_intent(self.address));
        let tag = match self.runtime.state().get(&key).await? {
            Some(Intent::Create { tag, .. }) => {
                let connection = link.connection().await?;
                if let Some(Tagged { oldest: id, duplicates }) = connection.find_agent(&tag).await?
                {
                    // An earlier process created this agent but didn't record it. It may have
                    // stopped before MemFS was enabled, or used another definition, so the empty
                    // digest forces a full update.
                    connection.enable_memfs(&id).await?;
                    return self.record(lease, id, None, String::new(), duplicates).await;
                }
                tag
            }
            _ => {
                let tag = format!("letta-agent:{}", random_id());
                let server = link.name().map(str::to_owned);
                lease.0.put(&key, &Intent::Create { tag: tag.clone(), server }).await?;
                tag
            }
        };
        let created = link.connection().await?.create_agent(&self.spec, &tag).await?;
        let model = Some(self.definition.model.clone());
        let record =
            self.record(lease, created.id.clone(), model, self.spec.digest(), Vec::new()).await?;
        lock(&self.runtime.checked_memories).insert(created.id.clone());
        self.check_memfs(&created).map(|()| record)
    }

    async fn record(
        &self,
        lease: &IdentityLease,
        letta_id: LettaAgentId,
        model: Option<String>,
        applied: String,
        duplicates: Vec<String>,
    ) -> Result<AgentRecord> {
        // Dreaming is set before the record is stored. An agent with no setting of its own inherits
        // Letta's default, which setting another agent's dreaming changes.
        let scope = Scope { agent_id: letta_id.clone(), conversation_id: "default".into() };
        self.link.set_dreaming(&scope, self.definition.dreaming).await?;
        durability::keep_new(self.link, &letta_id).await?;
        let record = AgentRecord {
            address: self.address.clone(),
            letta_id,
            backend: self.link.connection().await?.peer.backend.clone(),
            applied,
            model,
            settings: self.spec.settings.clone(),
            revision: self.definition.revision,
            prompt_version: 0,
            duplicates,
            deleting: false,
            changing_file: None,
            server: self.link.name().map(str::to_owned),
            has_summary_prompt: true,
        };
        lease.0.put(&keys::agent(self.address), &record).await.map(|()| record)
    }

    async fn update(&self, lease: &IdentityLease, record: &mut AgentRecord) -> Result<()> {
        let key = keys::agent(self.address);
        record.revision = self.definition.revision;
        let mut partial = None;
        if self.differs_from(record) && record.applied == self.spec.digest() {
            let agent = self.retrieve(&record.letta_id).await?;
            partial = Some(self.spec.beyond_digest(&agent, &record.settings));
        }
        if let Some(partial) = partial.as_ref().filter(|_| self.spec.thinks_as(&record.settings)) {
            // Only the prompt for summaries is missing. The digest stays, or a crash would have the
            // definition put over an adopted agent's own instructions.
            let connection = self.link.connection().await?;
            connection.update_agent(&record.letta_id, partial, &record.settings).await?;
            durability::keep_record(self.link, &record.letta_id).await?;
            record.has_summary_prompt = true;
        } else if self.differs_from(record) {
            // The digest is cleared before Letta is changed. After a crash in between, no
            // definition matches the record, so the next one to be opened is applied in full.
            let before = record.clone();
            record.applied.clear();
            record.settings.extend(self.spec.settings.clone());
            record.begin_prompt_change();
            lease.0.put(&key, record).await?;
            let (connection, spec) =
                (self.link.connection().await?, partial.as_ref().unwrap_or(&self.spec));
            if partial.is_none() {
                let old = connection.retrieve_agent(&record.letta_id).await?.model;
                if let Some(old) = old.filter(|old| *old != self.definition.model) {
                    let state = self.runtime.state();
                    model::keep_in_running_turns(state, &connection, &before, &old, &spec.settings)
                        .await?;
                }
                record.model = Some(self.definition.model.clone());
            }
            connection.update_agent(&record.letta_id, spec, &record.settings).await?;
            durability::keep_record(self.link, &record.letta_id).await?;
            (record.applied, record.settings) = (self.spec.digest(), self.spec.settings.clone());
            record.has_summary_prompt = true;
            record.end_prompt_change();
        }
        lease.0.put(&key, record).await
    }
}
