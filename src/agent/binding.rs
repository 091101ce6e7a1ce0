//! Binds a definition to its agent: created once, and found again ever after.

use std::sync::Arc;

use super::{deletion, placement, registry};
use crate::{
    conversation::{
        inner::{AgentInner, RuntimeInner},
        memory,
    },
    copies::AgentRef,
    definition::{AgentDefinition, Definition},
    letta::{
        Link,
        client::{AgentSpec, LettaAgent, Tagged, new_creation_tag},
        protocol::{
            command::Scope,
            memory::{FIRST_INDEX, INDEX},
        },
    },
    store::{
        memory::Versions,
        state::{
            IdentityLease,
            keys::{self, SPECS},
            knowledge::Version,
            records::{AgentRecord, Intent},
        },
    },
    types::{
        error::{Error, ErrorKind, Result},
        ids::{AgentAddress, LettaAgentId},
        memory::Author,
        settings::MemoryAccess,
    },
    util::boxed,
    waiting::{follow_ups, mailbox},
};

struct Binding<'a> {
    runtime: &'a Arc<RuntimeInner>,
    definition: &'a Definition,
    address: &'a AgentAddress,
    spec: AgentSpec,
    /// Any open but the host's is for a turn, which finds that out itself, and may wait for its model.
    needs_model: bool,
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
#[boxed]
pub(crate) async fn open(
    runtime: Arc<RuntimeInner>,
    definition: AgentDefinition,
    address: AgentAddress,
    adopted: Option<LettaAgentId>,
    create: Create,
) -> Result<Arc<AgentInner>> {
    let binding = Binding::new(&runtime, &definition.0, &address, &create);
    let has_intent = runtime.state().has(&keys::agent_intent(&address)).await?;
    let mut record = match binding.stored().await? {
        Some(record) if !record.deleting && !has_intent => record,
        _ => binding.find_or_make(adopted.as_ref(), &create).await?,
    };
    if adopted.is_some_and(|adopted| adopted != record.identity) {
        let message = format!(
            "{:?} is already bound to the agent {}; delete that, or use another id",
            address.id, record.identity
        );
        return Err(Error::new(ErrorKind::AlreadyExists, message));
    }
    if record.spec.is_none() {
        record = runtime.copies.current(&AgentRef::of(&record)).await?.agent;
    }
    let server = runtime.copies.server_of(&record)?;
    placement::check_stored(server, &definition.0, &record, binding.needs_model).await?;
    if binding.needs_update(&record) {
        record = binding.update(&AgentRef::of(&record)).await?;
    }
    let inner = registry::assemble(&runtime, &definition, &record)?;
    // The store has all that reading needs, and a turn waits for its server itself.
    if server.is_up() {
        match binding.check_copy(&inner).await {
            // The host needs the agent to mend a memory file that its server refuses.
            Err(error)
                if matches!(error.kind(), ErrorKind::Disconnected | ErrorKind::MemoryRefused) => {}
            checked => checked?,
        }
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
        definition: &'a Definition,
        address: &'a AgentAddress,
        create: &Create,
    ) -> Self {
        let Definition { name, model, instructions, memory, settings, .. } = definition;
        let system = format!("{instructions}{}", memory::tools::note(*memory));
        let (spec, needs_model) =
            (AgentSpec::new(name, model, &system, settings), matches!(create, Create::Always));
        Self { runtime, definition, address, spec, needs_model }
    }

    async fn stored(&self) -> Result<Option<AgentRecord>> {
        self.runtime.state().get(&keys::agent(self.address)).await
    }

    fn needs_update(&self, record: &AgentRecord) -> bool {
        let differs = record.applied != self.spec.definition_digest()
            || !self.spec.thinks_as(&record.settings)
            || !record.has_summary_prompt;
        self.definition.revision > record.revision
            || self.definition.revision == record.revision && differs
    }

    async fn find_or_make(
        &self,
        adopted: Option<&LettaAgentId>,
        create: &Create,
    ) -> Result<AgentRecord> {
        let lease = self.runtime.state().identity_lease(self.address).await?;
        let made = self.make_unless_stored(&lease, adopted, create).await;
        lease.release().await;
        let (record, is_new) = made?;
        if is_new {
            let server = self.runtime.copies.server_of(&record)?;
            self.runtime.copies.note_created(&AgentRef::of(&record), server).await?;
        }
        Ok(record)
    }

    /// Also says whether Letta has just made the agent.
    #[boxed]
    async fn make_unless_stored(
        &self,
        lease: &IdentityLease,
        adopted: Option<&LettaAgentId>,
        create: &Create,
    ) -> Result<(AgentRecord, bool)> {
        let mut stored = self.stored().await?;
        if let Some(half_deleted) = stored.take_if(|record| record.deleting) {
            deletion::finish(self.runtime, lease, &half_deleted).await?;
        }
        let made = match (stored, adopted) {
            (Some(record), _) => (record, false),
            (None, Some(id)) => (self.adopt(lease, id).await?, false),
            (None, None) => {
                create.check(self.runtime).await?;
                self.create(lease).await?
            }
        };
        lease.0.delete(&keys::agent_intent(self.address)).await.map(|()| made)
    }

    /// Checks what only Letta can tell of the agent, and restores its copy if the server lacks one.
    async fn check_copy(&self, inner: &AgentInner) -> Result<()> {
        let mut copy = inner.copy().await?;
        let found = match copy.connection.retrieve_agent(copy.id()).await {
            Err(error) if error.kind() == ErrorKind::NotFound => {
                self.runtime.copies.doubt(&copy);
                copy = inner.copy().await?;
                copy.connection.retrieve_agent(copy.id()).await?
            }
            found => found?,
        };
        inner.opened_as.get_or_init(|| copy.id().clone());
        self.check_agent(&copy.link, &found).await?;
        copy.stop_dreaming(&"default".into()).await
    }

    async fn check_agent(&self, link: &Link, agent: &LettaAgent) -> Result<()> {
        if !agent.has_memfs() && self.definition.memory != MemoryAccess::Off {
            let message = "the agent's MemFS is off; send `enable_memfs` for it, or define it with `MemoryAccess::Off`";
            return Err(Error::new(ErrorKind::InvalidConfig, message));
        }
        // An agent that was adopted, or that has a newer revision, keeps a model of its own.
        match agent.model.as_ref().filter(|_| self.definition.runs_tools() && !agent.was_remade()) {
            Some(model) => link.require_guard(&*link.connection().await?, model).await,
            None => Ok(()),
        }
    }

    async fn adopt(&self, lease: &IdentityLease, id: &LettaAgentId) -> Result<AgentRecord> {
        let link = placement::find(self.runtime, id).await?;
        placement::check(link, self.definition, true).await?;
        let agent = link.connection().await?.retrieve_agent(id).await?;
        self.check_agent(link, &agent).await?;
        let records = self.runtime.state().get_all(&keys::AGENTS.all()).await?;
        if let Some(other) = records.iter().find(|record| record.identity == *id) {
            let message =
                format!("the agent {id} is already bound to {:?}; open that", other.address.id);
            return Err(Error::new(ErrorKind::AlreadyExists, message));
        }
        // The definition is recorded as applied although it wasn't, so that the adopted agent stays
        // as it is until the definition changes.
        let record = AgentRecord {
            spec: None,
            model: agent.model,
            ..self.new_record(link, id.clone()).await?
        };
        lease.0.put(&keys::agent(self.address), &record).await.map(|()| record)
    }

    async fn create(&self, lease: &IdentityLease) -> Result<(AgentRecord, bool)> {
        let (key, copies) = (keys::agent_intent(self.address), &self.runtime.copies);
        let (link, tag, earlier) = match self.runtime.state().get(&key).await? {
            Some(Intent::Create { tag, server })
                if copies.links.named(server.as_deref()).is_ok() =>
            {
                let link = copies.links.named(server.as_deref())?;
                placement::check(link, self.definition, self.needs_model).await?;
                let earlier = link.connection().await?.find_agent(&tag).await?;
                (link, tag, earlier)
            }
            _ => {
                let link =
                    placement::choose(self.runtime, self.definition, self.needs_model).await?;
                placement::check(link, self.definition, self.needs_model).await?;
                let (tag, server) = (new_creation_tag(), link.name().map(str::to_owned));
                lease.0.put(&key, &Intent::Create { tag: tag.clone(), server }).await?;
                (link, tag, None)
            }
        };
        let connection = link.connection().await?;
        // An earlier process made this agent and didn't record it. Nothing is known of its state, so the
        // first use writes its spec and its memory anew.
        if let Some(Tagged { oldest, duplicates }) = earlier {
            match connection.enable_memfs(&oldest).await {
                Err(error) if error.is_refusal() => copies.remove_from_letta(link, &oldest).await?,
                enabled => {
                    enabled?;
                    let record = AgentRecord { duplicates, ..self.new_record(link, oldest).await? };
                    return self.store_new(lease, &record).await.map(|()| (record, false));
                }
            }
        }
        let created = connection.create_agent(&self.spec, &tag).await?;
        let record = self.new_record(link, created.id).await?;
        self.store_new(lease, &record).await.map(|()| (record, true))
    }

    async fn new_record(&self, link: &Link, identity: LettaAgentId) -> Result<AgentRecord> {
        // Before the record is stored, since an agent with no setting of its own dreams by default.
        let scope = Scope { agent_id: identity.clone(), conversation_id: "default".into() };
        link.stop_dreaming(&scope).await?;
        Ok(AgentRecord {
            address: self.address.clone(),
            identity,
            backend: link.connection().await?.peer.backend.clone(),
            spec: Some(self.spec.digest()),
            applied: self.spec.definition_digest(),
            model: self.spec.model.clone(),
            settings: self.spec.model_settings.clone(),
            revision: self.definition.revision,
            duplicates: Vec::new(),
            deleting: false,
            server: link.name().map(str::to_owned),
            has_summary_prompt: true,
            erasure: String::new(),
            is_erasing: false,
            is_importing: false,
        })
    }

    async fn store_new(&self, lease: &IdentityLease, record: &AgentRecord) -> Result<()> {
        let versions = Versions::of_agent(self.runtime.state(), self.address);
        lease.0.put(&SPECS.named(self.address, &self.spec.digest()), &self.spec).await?;
        lease
            .0
            .put(&versions.key(1), &Version::new(INDEX, Some(FIRST_INDEX.into()), Author::Letta))
            .await?;
        lease.0.put(&keys::agent(self.address), record).await
    }

    /// Stores the definition as the agent's spec. Each copy gets that before its next use.
    async fn update(&self, agent: &AgentRef) -> Result<AgentRecord> {
        let state = self.runtime.state();
        let lease = state.identity_lease(self.address).await?;
        let mut record = agent.record(state).await?;
        if self.needs_update(&record) {
            let old = SPECS.named(self.address, record.spec.as_deref().unwrap_or("none"));
            let own = state
                .get_unless_damaged(&old)
                .await?
                .filter(|_| record.applied == self.spec.definition_digest());
            let spec = own
                .map_or_else(|| self.spec.clone(), |own| self.spec.complete(own, &record.settings));
            let is_changed = record.spec.replace(spec.digest()) != record.spec;
            lease.0.put(&SPECS.named(self.address, &spec.digest()), &spec).await?;
            (record.applied, record.revision) =
                (self.spec.definition_digest(), self.definition.revision);
            (record.model, record.settings) = (spec.model, self.spec.model_settings.clone());
            record.has_summary_prompt = true;
            lease.0.put(&keys::agent(self.address), &record).await?;
            if is_changed {
                lease.0.delete(&old).await?;
            }
        }
        lease.release().await;
        Ok(record)
    }
}
