//! Lists agents and open work from the store alone.

use std::collections::HashMap;

use serde_json::Value;

use super::Runtime;
use crate::{
    conversation::decisions,
    store::state::{
        State,
        journal::{self, Entry, TurnState},
        keys::{
            self, AGENTS, ALARMS, DREAMS, FAILED, INBOX, INTENT_NAME, Key, OUTBOX, PARKED, PENDING,
            PROGRESS, SETTLED,
        },
        records::{AgentRecord, Parked},
        waiting::{AlarmRecord, Backoff, Undelivered, Waiting},
    },
    turn::{dreams, long_calls},
    types::{
        error::{Error, ErrorKind, Result},
        ids::{AgentAddress, TurnKey, definition_in, located_id},
        interaction::Origin,
        time,
        work::{AgentInfo, Listing, OpenWork, WorkKind},
    },
    waiting::{
        alarm::{AGENTS_LANE, Alarm},
        outbox,
        slot::{Slot, SlotKind},
    },
};

const MAX_PAGE: usize = 1_000;
const MAX_PASSED_OVER: usize = 5_000;

impl Runtime {
    /// A page of up to `limit` agents, one for each definition and tenant. It needs no Letta.
    ///
    /// `after` is the last page's [`next`](Listing::next). A page has at most 1,000 items, and can be
    /// short, or even empty, without being the last.
    ///
    /// ```
    /// # use letta_agent::Runtime;
    /// # async fn example(runtime: Runtime) -> letta_agent::Result<()> {
    /// let mut after = None;
    /// loop {
    ///     let page = runtime.agents(after.as_deref(), 100).await?;
    ///     page.items.iter().for_each(|agent| println!("{} {:?}", agent.id, agent.tenant));
    ///     let Some(next) = page.next else { break };
    ///     after = Some(next);
    /// }
    /// # Ok(()) }
    /// ```
    ///
    /// # Errors
    ///
    /// [`InvalidInput`](crate::ErrorKind::InvalidInput), for a limit of zero or a damaged `after`.
    pub async fn agents(&self, after: Option<&str>, limit: usize) -> Result<Listing<AgentInfo>> {
        let mut page = Pager::new(self.inner.state(), after, limit)?;
        for key in page.keys_from(AGENTS.all(), "").await? {
            page.items.extend(page.state.get(&key).await?.and_then(describe_agent));
        }
        Ok(page.finish())
    }

    /// The agent of a definition's id and a tenant, if there is one. It creates none, and needs no
    /// Letta.
    ///
    /// # Errors
    ///
    /// [`InvalidInput`](crate::ErrorKind::InvalidInput), for the id or the tenant's key.
    pub async fn find_agent(
        &self,
        id: &str,
        tenant_key: Option<&str>,
    ) -> Result<Option<AgentInfo>> {
        let key = keys::agent(&AgentAddress::new(id, tenant_key)?);
        Ok(self.inner.state().get(&key).await?.and_then(describe_agent))
    }

    /// A page of all that is queued, scheduled, running, waiting, parked, started, undelivered or to be dreamt, on any
    /// replica. It is paged as [`agents`](Self::agents) is, and needs no Letta.
    ///
    /// It is no snapshot: work that moves on meanwhile can show twice, or not at all.
    ///
    /// # Errors
    ///
    /// [`InvalidInput`](crate::ErrorKind::InvalidInput), for a limit of zero or a damaged `after`.
    pub async fn open_work(&self, after: Option<&str>, limit: usize) -> Result<Listing<OpenWork>> {
        self.list_work(|kind| kind != WorkKind::Failed, after, limit).await
    }

    /// Like [`open_work`](Self::open_work), for these kinds only. It passes over the others unread, so a
    /// turn that is stuck is found quickly among many schedules. A [damaged](WorkKind::Damaged) record is
    /// listed if it may be of one of these kinds.
    ///
    /// # Errors
    ///
    /// Those of `open_work`.
    pub async fn open_work_of(
        &self,
        kinds: &[WorkKind],
        after: Option<&str>,
        limit: usize,
    ) -> Result<Listing<OpenWork>> {
        self.list_work(|kind| kinds.contains(&kind), after, limit).await
    }

    async fn list_work(
        &self,
        is_wanted: impl Fn(WorkKind) -> bool,
        after: Option<&str>,
        limit: usize,
    ) -> Result<Listing<OpenWork>> {
        use WorkKind as Kind;
        let state = self.inner.state();
        // A record of any kind can be damaged.
        let wants =
            |kinds: &[Kind]| kinds.iter().any(|kind| is_wanted(*kind)) || is_wanted(Kind::Damaged);
        // The tables are in the order of their keys, so that one key is a place in them all.
        let mut page = Pager::new(state, after, limit)?;
        for key in page.keys_if(wants(&[Kind::Parked]), PARKED.all()).await? {
            page.items.extend(or_damaged(state, &key, parked(state, &key).await).await?);
        }
        if wants(&[Kind::Dream]) {
            let folder = format!("{AGENTS_LANE}/0/");
            let first = ALARMS.at(&format!("{folder}0_{}", dreams::ALARM));
            for key in page.keys_from(ALARMS.at(&folder), first.as_str()).await? {
                page.items.extend(or_damaged(state, &key, dream(state, &key).await).await?);
            }
        }
        for key in page.keys_if(is_wanted(Kind::Failed), FAILED.all()).await? {
            page.items.extend(or_damaged(state, &key, failed(state, key.path()).await).await?);
        }
        for key in page.keys_if(wants(&[Kind::Held]), INBOX.all().held()).await? {
            page.items.extend(or_damaged(state, &key, held_input(state, &key).await).await?);
        }
        for key in page.keys_if(wants(&[Kind::Held]), PENDING.all().held()).await? {
            let read =
                running(state, &key).await.map(|it| Some(OpenWork { kind: Kind::Held, ..it? }));
            page.items.extend(or_damaged(state, &key, read).await?);
        }
        if wants(&[Kind::Queued, Kind::Scheduled, Kind::Started]) {
            let is_wanted =
                |name: &str| Slot::read(name).is_some_and(|slot| wants(&[kind_of(&slot)]));
            for key in page.keys_named(|| INBOX.all(), is_wanted).await? {
                page.items.extend(or_damaged(state, &key, waiting(state, &key).await).await?);
            }
        }
        for key in page.keys_if(wants(&[Kind::Undelivered]), OUTBOX.all()).await? {
            let read = state.get(&key).await.map(|it| undelivered(&key, it?));
            page.items.extend(or_damaged(state, &key, read).await?);
        }
        let journals =
            page.keys_if(wants(&[Kind::Queued, Kind::Running, Kind::Waiting]), PENDING.all());
        for key in journals.await?.iter().filter(|key| key.name() != INTENT_NAME) {
            page.items.extend(or_damaged(state, key, running(state, key).await).await?);
        }
        page.items.retain(|work| work.kind == Kind::Damaged || is_wanted(work.kind));
        // A journal has its prompt a moment late, and only on a shared store.
        let prompts = self.interactions().open_requests().into_iter();
        let mut prompts: HashMap<_, _> = prompts.map(|it| (turn_of(&it.origin), it)).collect();
        for work in
            page.items.iter_mut().filter(|it| matches!(it.kind, Kind::Running | Kind::Waiting))
        {
            work.prompt =
                prompts.remove(&turn_of(&work.origin)).map(Box::new).or(work.prompt.take());
        }
        Ok(page.finish())
    }
}

fn turn_of(
    Origin { agent, tenant, conversation, turn, .. }: &Origin,
) -> (Option<String>, [String; 3]) {
    (tenant.clone(), [agent, conversation, turn].map(String::clone))
}

struct Pager<'a, T> {
    state: &'a State,
    after: String,
    room: usize,
    items: Vec<T>,
}

impl<'a, T> Pager<'a, T> {
    fn new(state: &'a State, after: Option<&str>, limit: usize) -> Result<Self> {
        let after = after.unwrap_or_default();
        let is_key =
            after.bytes().all(|b| matches!(b, b'a'..=b'z' | b'0'..=b'9' | b'-' | b'_' | b'/'));
        if limit == 0 || !is_key {
            let message =
                "a page needs a positive limit, and the last page's `next` as it was given";
            return Err(Error::invalid_input(message));
        }
        Ok(Self { state, after: after.to_owned(), room: limit.min(MAX_PAGE), items: Vec::new() })
    }

    async fn keys_if<R>(&mut self, is_wanted: bool, table: Key<R>) -> Result<Vec<Key<R>>> {
        if is_wanted { self.keys_from(table, "").await } else { Ok(Vec::new()) }
    }

    /// The keys whose names are wanted. It passes over a few thousand others before it ends the page.
    async fn keys_named<R>(
        &mut self,
        table: impl Fn() -> Key<R>,
        is_wanted: impl Fn(&str) -> bool,
    ) -> Result<Vec<Key<R>>> {
        let (room, mut wanted) = (self.room, Vec::new());
        let mut keys = self.keys_from(table(), "").await?;
        if self.room == 0 && !keys.iter().all(|key| is_wanted(key.name())) {
            self.room = MAX_PASSED_OVER;
            keys.extend(self.keys_from(table(), "").await?);
        }
        let is_whole = self.room > 0;
        for key in keys.into_iter().filter(|key| is_wanted(key.name())) {
            if wanted.len() + 1 == room {
                key.as_str().clone_into(&mut self.after);
            }
            wanted.extend((wanted.len() < room).then_some(key));
        }
        self.room = if is_whole { room - wanted.len() } else { 0 };
        Ok(wanted)
    }

    /// Those of the table's keys that begin with `start`.
    async fn keys_from<R>(&mut self, table: Key<R>, start: &str) -> Result<Vec<Key<R>>> {
        if self.room == 0 {
            return Ok(Vec::new());
        }
        let end = (!start.is_empty()).then(|| format!("{start}z"));
        let keys = self
            .state
            .list_range(&table, start.max(&self.after), end.as_deref(), self.room)
            .await?;
        self.room = self.room.saturating_sub(keys.len());
        keys.last().inspect(|last| last.as_str().clone_into(&mut self.after));
        Ok(keys)
    }

    fn finish(self) -> Listing<T> {
        Listing { items: self.items, next: (self.room == 0).then_some(self.after) }
    }
}

fn describe_agent(record: AgentRecord) -> Option<AgentInfo> {
    let AgentRecord { address, identity: letta_id, deleting, .. } = record;
    let (tenant, letta_id) = (address.tenant_key(), letta_id.to_string());
    (!deleting).then_some(AgentInfo { id: address.id, tenant, letta_id })
}

fn work(kind: WorkKind, id: String, origin: Origin, backoff: Option<Backoff>) -> OpenWork {
    let (failures, due, since) =
        backoff.as_ref().map_or((0, None, None), |it| (it.failures, Some(it.retry_at), it.since));
    OpenWork {
        kind,
        id,
        origin,
        due,
        consumer: None,
        failures,
        error: backoff.map(|it| it.error),
        since,
        time: None,
        prompt: None,
        approval: None,
    }
}

/// Lists a record that can't be read, so that it hides no other.
async fn or_damaged<T>(
    state: &State,
    key: &Key<T>,
    read: Result<Option<OpenWork>>,
) -> Result<Option<OpenWork>> {
    let error = match read {
        Err(error) if error.kind() == ErrorKind::Corrupt => Some(error.to_string()),
        read => return read,
    };
    // A delivery's path begins with its consumer.
    let is_delivery = key.as_str().starts_with(OUTBOX.all().as_str());
    let path = key.path().split('/').nth(usize::from(is_delivery)).unwrap_or_default();
    let record = state.get_unless_damaged(&AGENTS.at(path)).await?;
    let origin = Origin {
        agent: definition_in(path).to_owned(),
        tenant: record.and_then(|record| record.address.tenant_key()),
        conversation: String::new(),
        turn: String::new(),
        context: Value::Null,
    };
    Ok(Some(OpenWork { error, ..work(WorkKind::Damaged, key.as_str().to_owned(), origin, None) }))
}

async fn parked(state: &State, key: &Key<Parked>) -> Result<Option<OpenWork>> {
    let Some(parked) = state.get(key).await? else { return Ok(None) };
    // A damaged decision holds its call up too.
    let is_open = state.get(&parked.decision_key()).await?.is_none() && parked.joins.is_none();
    let listed =
        work(WorkKind::Parked, parked.approval_id().to_owned(), parked.origin.clone(), None);
    let (due, time) = (parked.expires, Some(parked.time));
    let approval = is_open.then(|| Box::new(decisions::describe(parked, None)));
    Ok(Some(OpenWork { due, time, approval, ..listed }))
}

async fn failed(state: &State, path: &str) -> Result<Option<OpenWork>> {
    let record = state.get(&keys::conversation_at(path)).await?;
    let Some((address, Some(turn))) = record.map(|it| (it.address, it.failed_turn)) else {
        return Ok(None);
    };
    let Some(settled) = state.get(&SETTLED.of_turn(&address, &turn)).await? else {
        return Ok(None);
    };
    let listed =
        work(WorkKind::Failed, turn.to_string(), address.origin(turn.as_str(), Value::Null), None);
    let error = settled.outcome.error.map(|error| error.to_string());
    Ok(Some(OpenWork { error, time: Some(settled.time), ..listed }))
}

fn kind_of(slot: &Slot) -> WorkKind {
    match slot.kind {
        _ if slot.is_due(time::now()) => WorkKind::Queued,
        SlotKind::Awaited => WorkKind::Started,
        _ => WorkKind::Scheduled,
    }
}

async fn waiting(state: &State, key: &Key<Waiting>) -> Result<Option<OpenWork>> {
    let Some((slot, waiting)) = Slot::read(key.name()).zip(state.get(key).await?) else {
        return Ok(None);
    };
    let path = waiting.address.path();
    let progress = state.get(&PROGRESS.at(&path)).await?.unwrap_or_default();
    let taken = progress.taken.filter(|taken| taken.slots.iter().any(|name| name == key.name()));
    if let Some(taken) = taken.filter(|_| !slot.recurs())
        && state.has(&PENDING.of_turn(&waiting.address, &taken.turn)).await?
    {
        return Ok(None);
    }
    let kind = kind_of(&slot);
    let id = match kind {
        WorkKind::Started => located_id(&path, long_calls::name_in(&waiting.key)),
        _ if slot.kind == SlotKind::Reminder => format!("reminder:{}", waiting.key),
        _ => waiting.key.clone(),
    };
    let origin = waiting.address.origin(&waiting.key, waiting.request(state, key)?.context);
    let due = waiting.recurrence.map(|recurrence| recurrence.next).or(slot.due());
    let time = due.filter(|_| kind == WorkKind::Queued);
    Ok(Some(OpenWork { due, time, ..work(kind, id, origin, progress.backoff) }))
}

/// One whose turn had begun is listed as that turn.
async fn held_input(state: &State, key: &Key<Waiting>) -> Result<Option<OpenWork>> {
    let Some(waiting) = state.get(key).await? else { return Ok(None) };
    let journal = PENDING.of_turn(&waiting.address, &TurnKey::new(&waiting.key)?).held();
    let origin = waiting.address.origin(&waiting.key, waiting.request(state, key)?.context);
    Ok((!state.has(&journal).await?).then(|| work(WorkKind::Held, waiting.key, origin, None)))
}

fn undelivered(key: &Key<Undelivered>, waiting: Undelivered) -> Option<OpenWork> {
    let (consumer, path) = outbox::consumer_and_path(key)?;
    let id = located_id(path, outbox::split_name(key.name()).1);
    let listed = work(WorkKind::Undelivered, id, waiting.origin, waiting.backoff);
    Some(OpenWork {
        consumer: Some(consumer.to_owned()),
        time: waiting.outcome.message.time,
        ..listed
    })
}

async fn dream(state: &State, key: &Key<AlarmRecord>) -> Result<Option<OpenWork>> {
    let Some(alarm) = Alarm::read(key) else { return Ok(None) };
    let Some(record) = state.get(&keys::conversation_at(&alarm.path)).await? else {
        return Ok(None);
    };
    let open = state.get(&DREAMS.at(&alarm.path)).await?.and_then(|dreamt| dreamt.open);
    let (id, mut setback) = (open.map(|open| open.key).unwrap_or_default(), None);
    if let Ok(turn) = TurnKey::new(&id) {
        let journal =
            journal::read(state, &PENDING.of_turn(&record.address.of_dreams(), &turn)).await?;
        setback = journal.and_then(|(queued, entries)| TurnState::of(&queued, &entries).setback);
    }
    Ok(Some(work(WorkKind::Dream, id.clone(), record.address.origin(&id, Value::Null), setback)))
}

async fn running(state: &State, key: &Key<Entry>) -> Result<Option<OpenWork>> {
    let journal =
        journal::read(state, key).await?.filter(|(queued, _)| !queued.address.is_for_dreams());
    Ok(journal.map(|(queued, entries)| {
        let TurnState { setback, prompt, .. } = TurnState::of(&queued, &entries);
        let kind = match setback {
            Some(_) => WorkKind::Waiting,
            None if entries.is_empty() => WorkKind::Queued,
            None => WorkKind::Running,
        };
        let listed = work(kind, queued.key.to_string(), queued.origin(), setback);
        OpenWork { time: Some(queued.time), prompt, ..listed }
    }))
}
