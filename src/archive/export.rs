//! Writes agents into an archive, while they go on working.
//!
//! What the store holds at any one moment is a state that a crash could leave, and so one that can be
//! recovered from. A conversation is therefore read until two readings agree.

use std::{
    collections::{BTreeMap, BTreeSet},
    path::PathBuf,
    time::Duration,
};

use serde::de::DeserializeOwned;
use tokio::time::{Instant, sleep};

use super::{
    format::{self, AgentItem, Item, Listed, ListedConversation, MANIFEST, Manifest},
    readable,
};
use crate::{
    conversation::{inner::RuntimeInner, restore},
    copies::AgentRef,
    erasure::{calls::Calls, tenant},
    store::{
        context,
        memory::{Owner, Versions},
        state::{
            State,
            keys::{
                self, AGENTS, CONVERSATIONS, DREAMS, EFFECTS, INBOX, INTENT_NAME, Key, PENDING,
                PROGRESS, QUOTES, RUNS, SETTLED, SPECS, TASKS, UNFINISHED,
            },
            knowledge::{Dreamt, Erasure},
            records::{AgentRecord, Context},
        },
    },
    turn::{Exclusive, Mode},
    types::{
        error::{Error, ErrorKind, Result},
        ids::{AgentAddress, ConversationAddress, TenantKey, is_of_tenant, random_id},
        time::{self, after},
    },
    util::{fs::PrivateDir, threads::blocking},
    waiting::outbox,
};

const PAUSE: Duration = Duration::from_millis(100);
/// So many readings may differ before the conversation's turns are held back for one.
const FREE_READINGS: usize = 3;

pub(crate) async fn export(
    runtime: &RuntimeInner,
    of: Option<TenantKey>,
    dir: PathBuf,
) -> Result<()> {
    let mut addresses = Vec::new();
    for path in tenant::agent_paths(runtime.state()).await? {
        if of.as_ref().is_none_or(|tenant| is_of_tenant(&path, tenant)) {
            addresses.extend(address_at(runtime.state(), &path).await?);
        }
    }
    if addresses.is_empty() && of.is_some() {
        return Err(Error::new(
            ErrorKind::NotFound,
            "the tenant has no agent; take its key from `Runtime::agents`",
        ));
    }
    let dir =
        blocking(move || match dir.read_dir().is_ok_and(|mut entries| entries.next().is_some()) {
            true => Err(Error::new(
                ErrorKind::AlreadyExists,
                format!("{} is not empty; name a new folder", dir.display()),
            )),
            false => PrivateDir::open(&dir),
        })
        .await?;
    let mut manifest = Manifest {
        format: format::VERSION,
        id: random_id(),
        time: time::now(),
        agents: Vec::new(),
        libraries: BTreeMap::new(),
    };
    for id in if of.is_none() { Owner::libraries(runtime.state()).await? } else { Vec::new() } {
        let versions = Versions::of(runtime.state(), &Owner::Library(id.clone())).all().await?;
        let (dir, name, items) = (
            dir.clone(),
            format::library_file(&id),
            Vec::from_iter(versions.into_iter().map(AgentItem::Version)),
        );
        manifest
            .libraries
            .insert(id, blocking(move || format::write_lines(&dir, &name, &items)).await?);
    }
    for address in addresses {
        if runtime.services.tasks.closing.is_cancelled() {
            return Err(Error::shut_down());
        }
        let number = manifest.agents.len();
        match write_agent(runtime, &dir, number, &address).await {
            // It was deleted meanwhile, and must not live on in the archive.
            Err(_) if address_at(runtime.state(), &address.path()).await?.is_none() => {
                let dir = dir.clone();
                blocking(move || dir.remove_tree(&format::folder(number))).await?;
            }
            listed => manifest.agents.push(listed?),
        }
    }
    let json = serde_json::to_string_pretty(&manifest)
        .map_err(|why| Error::new(ErrorKind::Store, why.to_string()))?;
    blocking(move || dir.write(MANIFEST, json.as_bytes())).await
}

/// `None` if nothing is there but a creation or a deletion.
async fn address_at(state: &State, path: &str) -> Result<Option<AgentAddress>> {
    match state.get(&AGENTS.at(path)).await? {
        Some(record) => Ok((!record.deleting).then_some(record.address)),
        None => Ok(with_inputs(state, path).await?.pop().map(|address| address.agent)),
    }
}

/// The conversations of the agent at `path` that have waiting inputs.
pub(super) async fn with_inputs(state: &State, path: &str) -> Result<Vec<ConversationAddress>> {
    let (requests, mut found) = (INBOX.at(&format!("{path}/")), BTreeMap::new());
    for key in [state.list(&requests).await?, state.list(&requests.held()).await?].iter().flatten()
    {
        let conversation = key.path().rsplit_once('/').unwrap_or_default().0.to_owned();
        if !found.contains_key(&conversation)
            && let Some(waiting) = state.get(key).await?
        {
            found.insert(conversation, waiting.address);
        }
    }
    Ok(found.into_values().collect())
}

/// Has the store take in all that only Letta has of an agent. Unless the caller `needs_all`, a
/// conversation that is busy or out of reach is left out if its transcript can stand in for it.
pub(crate) async fn take_in(
    runtime: &RuntimeInner,
    record: &AgentRecord,
    needs_all: bool,
) -> Result<()> {
    let (state, agent) = (runtime.state(), &AgentRef::of(record));
    // This makes no copy where the server has none: an agent that is only in Letta is an error there.
    if record.spec.is_none() {
        runtime.copies.current(agent).await?;
    } else {
        runtime.copies.take_in_commits(agent).await?;
    }
    let records = state.get_all(&CONVERSATIONS.of_agent(&record.address)).await?;
    for record in records
        .iter()
        .filter(|it| it.context_key().is_none() && !it.forgetting && !it.address.is_for_dreams())
    {
        let (queue, give_up) = (runtime.services.queue(&record.address), after(state.patience()));
        let is_needed = needs_all || record.context == Context::OnlyInLetta;
        let take_in = |owner: Exclusive| async move {
            restore::take_in(runtime, agent, &owner, is_needed).await
        };
        loop {
            match queue.exclusive(Mode::Idle, take_in).await {
                Err(error)
                    if error.kind() == ErrorKind::Busy && is_needed && Instant::now() < give_up =>
                {
                    sleep(PAUSE).await
                }
                Err(error) if error.is_retryable() && !is_needed => break,
                // It was forgotten meanwhile.
                Err(error)
                    if error.kind() == ErrorKind::NotFound
                        && !state.has(&keys::conversation(&record.address)).await? =>
                {
                    break;
                }
                taken => break taken?,
            }
        }
    }
    Ok(())
}

async fn write_agent(
    runtime: &RuntimeInner,
    dir: &PrivateDir,
    number: usize,
    address: &AgentAddress,
) -> Result<Listed> {
    let (state, mut calls, mut conversations) = (runtime.state(), Calls::default(), Vec::new());
    await_erasures(state, address).await?;
    let record = state.get(&keys::agent(address)).await?;
    if let Some(record) = &record {
        take_in(runtime, record, false).await?;
    }
    // An input's conversation is recorded before the input leaves its inbox.
    let mut all = with_inputs(state, &address.path()).await?;
    all.extend(
        state.get_all(&CONVERSATIONS.of_agent(address)).await?.into_iter().map(|it| it.address),
    );
    let mut seen = BTreeSet::new();
    for address in
        all.into_iter().filter(|address| !address.is_for_dreams() && seen.insert(address.path()))
    {
        let items = snapshot(runtime, &address, &mut calls).await?;
        let (dir, name) = (dir.clone(), format::conversation_file(number, conversations.len()));
        if !items.is_empty() {
            conversations.push(
                blocking(move || {
                    dir.write(
                        &format!("{name}.md"),
                        readable::conversation(&address, &items).as_bytes(),
                    )?;
                    let sha256 = format::write_lines(&dir, &format!("{name}.jsonl"), &items)?;
                    Ok(ListedConversation { key: address.key, sha256 })
                })
                .await?,
            );
        }
    }
    // These come last, so that they have all that the exported turns did.
    let items = match record.or(state.get(&keys::agent(address)).await?) {
        Some(record) => agent_items(state, &AgentRef::of(&record)).await?,
        None => Vec::new(),
    };
    let dir = dir.clone();
    let sha256 = blocking(move || {
        let versions = items
            .iter()
            .filter_map(|item| if let AgentItem::Version(it) = item { Some(it) } else { None });
        let newest = BTreeMap::from_iter(
            versions.filter(|it| !it.is_superseded).map(|it| (&it.path, &it.content)),
        );
        for (path, content) in
            newest.into_iter().filter_map(|(path, content)| Some((path, content.as_ref()?)))
        {
            dir.write(&format!("{}/memory/{path}", format::folder(number)), content.as_bytes())?;
        }
        format::write_lines(&dir, &format::agent_file(number), &items)
    })
    .await?;
    Ok(Listed { address: address.clone(), sha256, conversations })
}

/// An archive has no erasures, so what one has yet to reach would stay in it for good.
async fn await_erasures(state: &State, address: &AgentAddress) -> Result<()> {
    let is_own = |erasure: &Erasure| match erasure {
        // A task's erasure can lead to those of its own tasks, in any agent of the tenant.
        Erasure::Conversation { address: own, first_caller, .. } => {
            own.agent == *address || first_caller.is_some() && own.agent.tenant == address.tenant
        }
        Erasure::Text { agent, .. } => agent == address,
        _ => false,
    };
    let give_up = after(state.patience());
    while state.get_undamaged(&keys::ERASURES.all()).await?.iter().any(is_own) {
        if Instant::now() >= give_up {
            return Err(Error::busy(&format!("the agent {:?}", address.id), "an erasure"));
        }
        sleep(PAUSE).await;
    }
    Ok(())
}

async fn agent_items(state: &State, agent: &AgentRef) -> Result<Vec<AgentItem>> {
    let lease = state.identity_lease(&agent.address).await?;
    let (record, versions) =
        (agent.record(state).await?, Versions::of_agent(state, &agent.address));
    let key = SPECS.named(&agent.address, record.spec.as_deref().unwrap_or("none"));
    let spec = state.get(&key).await?.ok_or_else(|| state.corrupt(&key, "it is missing"))?;
    lease.release().await;
    let mut items = vec![AgentItem::Agent(Box::new(record)), AgentItem::Spec(spec)];
    items.extend(versions.all().await?.into_iter().map(AgentItem::Version));
    let effects = named(state, &EFFECTS.of_agent(&agent.address)).await?;
    items.extend(
        effects.into_iter().map(|(name, effect)| AgentItem::Effect(name, Box::new(effect))),
    );
    agent.record(state).await.map(|_| items)
}

/// All that is stored of a conversation, as it was at one moment.
async fn snapshot(
    runtime: &RuntimeInner,
    address: &ConversationAddress,
    calls: &mut Calls,
) -> Result<Vec<Item>> {
    let (give_up, queue) = (after(runtime.state().patience()), runtime.services.queue(address));
    for reading in 0.. {
        let read = match reading < FREE_READINGS {
            true => read_twice(runtime, address, calls).await,
            false => {
                queue
                    .exclusive(Mode::Still, |_held| async {
                        let _held = _held;
                        read_twice(runtime, address, calls).await
                    })
                    .await
            }
        };
        match read {
            Ok(Some(items)) => return Ok(items),
            Err(error) if error.kind() != ErrorKind::Busy => return Err(error),
            _ if Instant::now() >= give_up => break,
            Err(_) => {
                if let Some(items) = read_twice(runtime, address, calls).await? {
                    return Ok(items);
                }
            }
            Ok(None) => {}
        }
    }
    Err(Error::busy(
        &format!("the conversation {:?}", address.key.as_str()),
        "turns that never pause",
    ))
}

/// A journal grows while its turn streams, so it is read once, between two readings of all the rest.
async fn read_twice(
    runtime: &RuntimeInner,
    address: &ConversationAddress,
    calls: &mut Calls,
) -> Result<Option<Vec<Item>>> {
    let (state, journals) = (runtime.state(), PENDING.of_conversation(address));
    let list = async || {
        let mut keys = state.list(&journals).await?;
        keys.extend(state.list(&journals.held()).await?);
        keys.retain(|key| key.name() != INTENT_NAME);
        Result::<_>::Ok(keys)
    };
    let (keys, mut items, mut open) =
        (list().await?, read(runtime, address, calls).await?, Vec::new());
    for key in &keys {
        open.push(Item::Journal(key.name().to_owned(), state.entries(key).await?));
    }
    let is_same = items == read(runtime, address, calls).await?
        && list().await?.iter().map(Key::as_str).eq(keys.iter().map(Key::as_str))
        && open.iter().all(|journal| journal.fits(address));
    if items.iter().any(|item| matches!(item, Item::Conversation(record) if record.forgetting)) {
        return Ok(Some(Vec::new()));
    }
    items.extend(open);
    Ok(is_same.then_some(items))
}

async fn read(
    runtime: &RuntimeInner,
    address: &ConversationAddress,
    calls: &mut Calls,
) -> Result<Vec<Item>> {
    let (state, path, mut items) = (runtime.state(), address.path(), Vec::new());
    if let Some(mut record) = state.get(&keys::conversation(address)).await? {
        let transcript = runtime.transcript(&record).read().await?.unwrap_or_default();
        let messages = context::read(state, &record).await?;
        if messages.is_none() {
            record.context = Context::InCopy;
        }
        items.push(Item::Conversation(Box::new(record)));
        items.extend(transcript.model.map(Item::Model));
        items.extend(transcript.turns.into_iter().map(Item::Turn));
        items.extend(messages.into_iter().flatten().map(Item::Message));
        items.extend(
            Versions::of_conversation(state, &path).all().await?.into_iter().map(Item::Note),
        );
        items.extend(state.get(&QUOTES.at(&path)).await?.map(Item::Quotes));
        items.extend(
            state.get_all(&TASKS.of_conversation(address)).await?.into_iter().map(Item::Task),
        );
        items.extend(
            state.get(&DREAMS.at(&path)).await?.map(|it| Item::Dreamt(Dreamt { open: None, ..it })),
        );
    }
    let outcomes = named(state, &SETTLED.of_conversation(address)).await?;
    items
        .extend(outcomes.into_iter().map(|(name, settled)| Item::Outcome(name, Box::new(settled))));
    let unfinished = named(state, &UNFINISHED.of_conversation(address)).await?;
    items.extend(unfinished.into_iter().map(|(name, turn)| Item::Unfinished(name, turn)));
    for key in state.list(&RUNS.of_conversation(address)).await? {
        let entries = state.entries(&key).await?;
        items.extend((!entries.is_empty()).then(|| Item::Run(key.name().to_owned(), entries)));
    }
    for requests in [INBOX.of_conversation(address).held(), INBOX.of_conversation(address)] {
        items.extend(
            named(state, &requests).await?.into_iter().map(|(name, it)| Item::Input(name, it)),
        );
    }
    let progress =
        state.get(&PROGRESS.at(&path).held()).await?.or(state.get(&PROGRESS.at(&path)).await?);
    items.extend(progress.map(Item::Progress));
    for key in outbox::keys_of(state, &path).await? {
        if let Some(((consumer, _), delivery)) =
            outbox::consumer_and_path(&key).zip(state.get(&key).await?)
        {
            items.push(Item::Delivery(
                consumer.to_owned(),
                key.name().to_owned(),
                Box::new(delivery),
            ));
        }
    }
    let (parked, decided) = calls.of(state, address).await?;
    items.extend(parked.into_iter().map(|parked| Item::Parked(Box::new(parked))));
    items.extend(decided.into_iter().map(|decided| Item::Decision(Box::new(decided))));
    Ok(items)
}

/// The records below a prefix, each with its name.
async fn named<T: DeserializeOwned>(state: &State, prefix: &Key<T>) -> Result<Vec<(String, T)>> {
    let mut records = Vec::new();
    for key in state.list(prefix).await? {
        records.extend(state.get(&key).await?.map(|record| (key.name().to_owned(), record)));
    }
    Ok(records)
}
