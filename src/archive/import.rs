//! Brings the agents of an archive into the store, with their open work held.
//!
//! An agent is stored as one that is being deleted until all of it is there. So a crash leaves each
//! agent whole or has it removed, and importing again adds those that are missing.

use std::{path::PathBuf, sync::Arc};

use super::format::{self, AgentItem, Item, Listed, MANIFEST, Manifest};
use crate::{
    agent::deletion,
    conversation::inner::RuntimeInner,
    erasure::tenant,
    store::{
        context,
        erasures::PendingErasure,
        memory::{Owner, Versions},
        state::{
            IdentityLease, LeaseGuard,
            journal::{Entry, Mark, TurnState},
            keys::{
                self, DREAMS, EFFECTS, INBOX, OUTBOX, PENDING, PROGRESS, QUOTES, RUNS, SETTLED,
                SPECS, UNFINISHED,
            },
            knowledge::{Erasure, Version},
            records::{AgentRecord, Context, ConversationRecord, Decided},
        },
        transcript::Transcript,
    },
    tool::parking,
    types::{
        error::{Error, ErrorKind, Result},
        ids::{
            AgentAddress, ConversationAddress, LettaAgentId, is_of_tenant, random_id, short_hash,
        },
        message::{CallStatus, ToolCall},
        work::AgentInfo,
    },
    util::{fs::PrivateDir, threads::blocking},
};

const WARNING: &str =
    "This call was imported from an archive, and may have run since that was made.";

/// One agent of an archive.
struct Source<'a> {
    dir: &'a PrivateDir,
    number: usize,
    listed: &'a Listed,
    /// Never that of the original, whose copy in Letta may be on one of this runtime's servers.
    identity: LettaAgentId,
}

pub(crate) async fn import(runtime: &RuntimeInner, dir: PathBuf) -> Result<Vec<AgentInfo>> {
    let (dir, manifest) = blocking(move || {
        if !dir.is_dir() {
            let message =
                format!("{} is not a folder; name one that `Runtime::export` wrote", dir.display());
            return Err(Error::new(ErrorKind::NotFound, message));
        }
        let dir = PrivateDir::open(&dir)?;
        Manifest::read(&dir).map(|manifest| (dir, manifest))
    })
    .await?;
    let source = |(number, listed)| {
        let identity = format!("imported-{}-{number}", manifest.id).as_str().into();
        Source { dir: &dir, number, listed, identity }
    };
    let sources: Vec<_> = manifest.agents.iter().enumerate().map(source).collect();
    for source in &sources {
        source.check().await?;
    }
    let mut libraries = Vec::new();
    for (id, sha256) in &manifest.libraries {
        let address = AgentAddress::new(id, None)?;
        let items =
            format::read_lines(&dir, format::library_file(id), sha256, move |it: &AgentItem| {
                it.fits(&address)
            });
        let version = |item| if let AgentItem::Version(it) = item { Some(it) } else { None };
        libraries.push((id, Vec::from_iter(items.await?.into_iter().filter_map(version))));
    }
    let missing = missing(runtime, &sources).await?;
    for (id, versions) in libraries {
        import_library(runtime, id, versions).await?;
    }
    for source in missing {
        if runtime.services.tasks.closing.is_cancelled() {
            return Err(Error::shut_down());
        }
        source.import(runtime).await?;
    }
    let describe = |Source { listed, identity, .. }: &Source| AgentInfo {
        id: listed.address.id.clone(),
        tenant: listed.address.tenant_key(),
        letta_id: identity.to_string(),
    };
    Ok(sources.iter().map(describe).collect())
}

/// It adds the versions that the store lacks, unless that has a library with another past.
async fn import_library(runtime: &RuntimeInner, id: &str, versions: Vec<Version>) -> Result<()> {
    let mut locked = Versions::of(runtime.state(), &Owner::Library(id.to_owned())).lock().await?;
    let known = locked.versions.all().await?;
    for version in versions.strip_prefix(known.as_slice()).unwrap_or_default() {
        locked.add(version.clone()).await?;
    }
    locked.release().await;
    Ok(())
}

/// Those that the store lacks. It refuses a tenant that exists, unless an import of this very archive
/// made it and was cut short.
async fn missing<'a>(
    runtime: &RuntimeInner,
    sources: &'a [Source<'a>],
) -> Result<Vec<&'a Source<'a>>> {
    let (state, mut missing) = (runtime.state(), Vec::new());
    let mut others = tenant::agent_paths(state).await?;
    for source in sources {
        let address = &source.listed.address;
        match state.get(&keys::agent(address)).await? {
            Some(record) if record.deleting => missing.push(source),
            Some(record) if record.identity == source.identity => {}
            None if state.list(&INBOX.of_agent(address)).await?.is_empty() => missing.push(source),
            _ => return Err(source.exists()),
        }
        others.remove(&address.path());
    }
    let has_other = |source: &&Source| {
        source
            .listed
            .address
            .tenant
            .as_ref()
            .is_some_and(|tenant| others.iter().any(|path| is_of_tenant(path, tenant)))
    };
    match sources.iter().find(has_other).or(sources.first().filter(|_| missing.is_empty())) {
        Some(source) => Err(source.exists()),
        None => Ok(missing),
    }
}

impl Source<'_> {
    fn exists(&self) -> Error {
        let address = &self.listed.address;
        let who = address.tenant_key().map_or_else(
            || format!("the agent {:?}", address.id),
            |key| format!("the tenant {key:?}"),
        );
        Error::new(
            ErrorKind::AlreadyExists,
            format!("{who} exists already; erase it first, or import into another store"),
        )
    }

    async fn agent_items(&self) -> Result<Vec<AgentItem>> {
        let (name, address) = (format::agent_file(self.number), self.listed.address.clone());
        let items = format::read_lines(
            self.dir,
            name.clone(),
            &self.listed.sha256,
            move |it: &AgentItem| it.fits(&address),
        )
        .await?;
        match items.as_slice() {
            [] | [AgentItem::Agent(_), AgentItem::Spec(_), ..] => Ok(items),
            _ => Err(format::damaged(
                self.dir,
                &name,
                "it doesn't begin with the agent and its spec",
            )),
        }
    }

    async fn conversation(
        &self,
        number: usize,
    ) -> Result<Option<(ConversationAddress, Vec<Item>)>> {
        let Some(listed) = self.listed.conversations.get(number) else { return Ok(None) };
        let address =
            ConversationAddress { agent: self.listed.address.clone(), key: listed.key.clone() };
        let (name, own) =
            (format!("{}.jsonl", format::conversation_file(self.number, number)), address.clone());
        let items =
            format::read_lines(self.dir, name, &listed.sha256, move |it: &Item| it.fits(&own))
                .await?;
        Ok(Some((address, items)))
    }

    async fn check(&self) -> Result<()> {
        let has_agent = !self.agent_items().await?.is_empty();
        for number in 0.. {
            let Some((_, items)) = self.conversation(number).await? else { break };
            let has_record = matches!(items.first(), Some(Item::Conversation(_)));
            if !(has_agent && has_record
                || items.iter().all(|it| matches!(it, Item::Input(..) | Item::Progress(_))))
            {
                return Err(format::damaged(
                    self.dir,
                    MANIFEST,
                    "it lists a conversation that lacks its record or its agent",
                ));
            }
        }
        Ok(())
    }

    async fn import(&self, runtime: &RuntimeInner) -> Result<()> {
        let (state, address) = (runtime.state(), &self.listed.address);
        let lease = state.identity_lease(address).await?;
        match state.get(&keys::agent(address)).await? {
            Some(record) if record.deleting => {
                drop(deletion::finish(runtime, &lease, &record).await?)
            }
            Some(_) => return Err(self.exists()),
            None => {}
        }
        let undo = PendingErasure::begin(state, &Erasure::Import(address.clone())).await?;
        let record = self.import_agent(runtime, &lease).await?;
        for number in 0.. {
            let Some((address, items)) = self.conversation(number).await? else { break };
            self.import_conversation(runtime, &lease.0, &address, items).await?;
        }
        if let Some(record) = record {
            lease
                .0
                .put(
                    &keys::agent(address),
                    &AgentRecord { deleting: false, is_importing: false, ..record },
                )
                .await?;
        }
        lease.release().await;
        undo.end(false).await
    }

    async fn import_agent(
        &self,
        runtime: &RuntimeInner,
        lease: &IdentityLease,
    ) -> Result<Option<AgentRecord>> {
        let (address, mut items) = (&self.listed.address, self.agent_items().await?.into_iter());
        let (Some(AgentItem::Agent(record)), Some(AgentItem::Spec(spec))) =
            (items.next(), items.next())
        else {
            return Ok(None);
        };
        let record = AgentRecord {
            identity: self.identity.clone(),
            spec: Some(spec.digest()),
            server: runtime
                .copies
                .links
                .in_turn()
                .first()
                .and_then(|link| link.name())
                .map(str::to_owned),
            duplicates: Vec::new(),
            deleting: true,
            erasure: random_id(),
            is_erasing: false,
            is_importing: true,
            ..*record
        };
        lease.0.put(&keys::agent(address), &record).await?;
        lease.0.put(&SPECS.named(address, &spec.digest()), &spec).await?;
        let mut versions = Vec::new();
        for item in items {
            match item {
                AgentItem::Version(version) => versions.push(version),
                AgentItem::Effect(name, effect) => {
                    lease.0.put(&EFFECTS.named(address, &name), &effect).await?
                }
                AgentItem::Agent(_) | AgentItem::Spec(_) => {}
            }
        }
        Versions::of_agent(runtime.state(), address).replace(versions).await?;
        Ok(Some(record))
    }

    async fn import_conversation(
        &self,
        runtime: &RuntimeInner,
        lease: &LeaseGuard,
        address: &ConversationAddress,
        mut items: Vec<Item>,
    ) -> Result<()> {
        hold_back(&mut items);
        let (path, mut transcript, mut messages) =
            (address.path(), Transcript::default(), Vec::new());
        let (below, mut own, mut notes) = (|name: &str| format!("{path}/{name}"), None, Vec::new());
        let may_have_held_work =
            items.iter().any(|item| matches!(item, Item::Journal(..) | Item::Input(..)));
        for item in items {
            match item {
                // It goes first, since a deletion finds the rest by it.
                Item::Conversation(record) => {
                    let mut record = ConversationRecord {
                        letta_agent: self.identity.clone(),
                        former_ids: Vec::new(),
                        duplicates: Vec::new(),
                        erasures: Vec::new(),
                        may_have_held_work,
                        failed_turn: None,
                        ..*record
                    };
                    record.disown_copy();
                    let is_stored = matches!(
                        std::mem::replace(&mut record.context, Context::InCopy),
                        Context::Stored(_)
                    );
                    lease.put(&keys::conversation(address), &record).await?;
                    own = Some((record, is_stored));
                }
                Item::Model(model) => transcript.model = Some(model),
                Item::Turn(turn) => transcript.turns.push(turn),
                Item::Message(message) => messages.push(message),
                Item::Note(version) => notes.push(version),
                Item::Quotes(quotes) => lease.put(&QUOTES.at(&path), &quotes).await?,
                Item::Task(task) => lease.put(&keys::task(address, &task), &task).await?,
                Item::Dreamt(dreamt) => lease.put(&DREAMS.at(&path), &dreamt).await?,
                Item::Outcome(name, settled) => {
                    lease.put(&SETTLED.at(&below(&name)), &settled).await?
                }
                Item::Unfinished(name, turn) => {
                    lease.put(&UNFINISHED.at(&below(&name)), &turn).await?
                }
                Item::Run(name, entries) => {
                    lease.put_all(&RUNS.at(&below(&name)), &entries).await?
                }
                Item::Journal(name, entries) => {
                    lease.put_all(&PENDING.at(&below(&name)).held(), &entries).await?
                }
                Item::Input(name, waiting) => {
                    lease.put(&INBOX.at(&below(&name)).held(), &waiting).await?
                }
                Item::Progress(progress) => {
                    lease.put(&PROGRESS.at(&path).held(), &progress).await?
                }
                Item::Delivery(consumer, name, delivery) => {
                    lease
                        .put(&OUTBOX.at(&format!("{consumer}/{}", below(&name))).held(), &delivery)
                        .await?
                }
                // With no alarm, nothing happens to it unless a person decides it.
                Item::Parked(parked) => {
                    lease.put(&parking::key(&address.agent, &parked.id), &parked).await?
                }
                Item::Decision(decided) => {
                    lease.put(&decided.parked.decision_key(), &decided).await?
                }
            }
        }
        let Some((mut record, is_stored)) = own else { return Ok(()) };
        Versions::of_conversation(runtime.state(), &path).replace(notes).await?;
        if !transcript.turns.is_empty() {
            runtime.replace_transcript(&record, transcript, lease).await?;
            runtime.services.transcripts.keep(&path);
        }
        if is_stored {
            record.context = context::create(lease, address, messages).await?;
            lease.put(&keys::conversation(address), &record).await?;
        }
        Ok(())
    }
}

/// Makes a conversation's open work safe to go on with in another store.
pub(super) fn hold_back(items: &mut Vec<Item>) {
    cast_doubt(items);
    drop_void_turns(items);
}

/// A turn that was to replace others is void without its rewind. A later rewind would pass for that one.
fn drop_void_turns(items: &mut Vec<Item>) {
    let record = items.iter().find_map(|item| match item {
        Item::Conversation(record) => Some(record.clone()),
        _ => None,
    });
    items.retain(|item| match (item, &record) {
        (Item::Journal(_, entries), Some(record)) => {
            !matches!(entries.first(), Some(Entry::Queued(queued)) if queued.is_void(record))
        }
        _ => true,
    });
}

/// The original may have gone on. So no approval counts any more for a call that hadn't started, and
/// every later call of the open work needs one.
fn cast_doubt(items: &mut Vec<Item>) {
    let follow_up = |decided: &Decided| short_hash(&parking::follow_up_key(&decided.parked.id));
    let has_started = |decided: &Decided| {
        items.iter().any(|item| match item {
            Item::Outcome(name, _) => *name == follow_up(decided),
            Item::Journal(name, entries) if *name == follow_up(decided) => match entries
                .split_first()
            {
                Some((Entry::Queued(queued), rest)) => TurnState::of(queued, rest).is_committed(),
                _ => false,
            },
            _ => false,
        })
    };
    let undone = items.iter().filter_map(|item| match item {
        Item::Decision(decided) if decided.runs_call() && !has_started(decided) => {
            Some(Decided::clone(decided))
        }
        _ => None,
    });
    let undone: Vec<_> = undone.collect();
    items.retain(|item| match item {
        Item::Decision(decided) => !undone.contains(decided),
        Item::Journal(name, _) => undone.iter().all(|decided| *name != follow_up(decided)),
        _ => true,
    });
    // A new turn can begin before the release, and must not repeat a held turn's calls unasked.
    let mut guards = Vec::new();
    for item in items.iter_mut() {
        match item {
            Item::Unfinished(_, turn) => {
                turn.bounds.iter_mut().for_each(|it| it.is_in_doubt = true)
            }
            Item::Parked(parked) => {
                parked.bounds.is_in_doubt = true;
                let earlier = parked.warning.take().filter(|warning| !warning.contains(WARNING));
                parked.warning =
                    Some(earlier.map_or_else(|| WARNING.into(), |it| format!("{it} {WARNING}")));
            }
            Item::Decision(decided) => decided.parked.bounds.is_in_doubt = true,
            Item::Journal(_, entries) => doubt_journal(entries, &mut guards),
            _ => {}
        }
    }
    if let Some(Item::Conversation(record)) = items.first_mut() {
        guards.retain(|entry| !record.unknown.contains(entry));
        record.unknown.extend(guards);
    }
}

fn doubt_journal(entries: &mut [Entry], guards: &mut Vec<String>) {
    let Some((Entry::Queued(queued), rest)) = entries.split_first_mut() else { return };
    let turn = TurnState::of(queued, rest);
    let cut_off = turn.cut_off_calls();
    let ended: Vec<_> = turn.calls().filter(|call| call.status != CallStatus::NotStarted).collect();
    let started = ended.into_iter().chain(&cut_off);
    for call in started
        .clone()
        .filter(|call| matches!(call.status, CallStatus::Succeeded | CallStatus::Unknown))
    {
        ToolCall { status: CallStatus::Unknown, ..ToolCall::clone(call) }.track_unknown(guards);
    }
    let started: Vec<_> = started.map(|call| call.key()).collect();
    Arc::make_mut(queued).bounds.is_in_doubt = true;
    for entry in rest {
        if let Entry::Progress { marks, .. } = entry {
            marks.retain(|(_, mark)| !matches!(mark, Mark::Approved { key, .. } if !started.contains(&key.as_str())));
        }
    }
}
