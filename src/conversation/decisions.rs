//! Approvals that wait: listing them, deciding them, and seeing their follow-up turns through.

use std::{sync::Arc, time::Duration};

use super::{Conversation, inner::AgentInner};
use crate::{
    definition::request::TurnRequest,
    store::state::{
        State, journal,
        keys::{self, DECIDED, Key, PARKED, PENDING, SETTLED},
        records::{Decided, Parked},
    },
    tool::{effects::told_to_stranger, parking},
    turn::{ConversationLease, Exclusive, Mode, Turn, archived},
    types::{
        approval::{Approval, Decision, Resolution},
        budget::Budget,
        error::{Error, ErrorKind, Result},
        ids::{ConversationAddress, TurnKey},
        message::{CallStatus, ToolCall},
        outcome::Outcome,
        time::{self, until},
    },
    util::telemetry::Wait,
    waiting::{
        alarm::{AGENTS_LANE, Alarm},
        follow_ups,
    },
};

impl Parked {
    fn has_expired(&self) -> bool {
        self.expires.is_some_and(|expires| until(expires).is_zero())
    }

    pub(crate) async fn is_due(&self, state: &State) -> Result<bool> {
        Ok(self.has_expired() || state.has(&self.decision_key()).await?)
    }

    pub(crate) fn decision_key(&self) -> Key<Decided> {
        DECIDED.named(&self.address.agent, &self.id)
    }
}

pub(crate) fn describe(parked: Parked, resolution: Option<Resolution>) -> Approval {
    let Parked { id, origin, call, summary, warning, time, expires, .. } = parked;
    let ToolCall { name: tool, arguments, .. } = call;
    Approval { id, origin, tool, arguments, summary, warning, time, expires, resolution }
}

/// The undecided approvals below `prefix`, oldest first.
pub(crate) async fn pending(state: &State, prefix: &Key<Parked>) -> Result<Vec<Approval>> {
    let mut pending = Vec::new();
    for parked in state.get_undamaged(prefix).await? {
        if !parked.has_expired()
            && parked.joins.is_none()
            && !state.has(&parked.decision_key()).await?
            && state
                .get_unless_damaged(&keys::conversation(&parked.address))
                .await?
                .is_some_and(|record| !record.forgetting && !record.is_withdrawing(&parked.id))
        {
            pending.push(describe(parked, None));
        }
    }
    pending.sort_by_key(|approval| approval.time);
    Ok(pending)
}

/// The approval with this id, of whichever agent, decided or not.
pub(crate) async fn look_up(state: &State, id: &str) -> Result<Option<Approval>> {
    let mut decision = None;
    for key in state.list(&PARKED.all()).await?.iter().filter(|key| id.starts_with(key.name())) {
        if let Some(parked) = state.get(key).await?.filter(|parked| parked.id == id) {
            decision = state.get(&parked.decision_key()).await?;
            if decision.is_none() {
                return Ok(Some(describe(parked, None)));
            }
        }
    }
    if decision.is_none()
        && let Some(key) = state.list(&DECIDED.all()).await?.iter().find(|key| key.name() == id)
    {
        decision = state.get(key).await?;
    }
    Ok(decision.map(|decided| describe(decided.parked.clone(), Some(decided.resolution()))))
}

pub(crate) async fn look_up_in(inner: &AgentInner, id: &str) -> Result<Option<Approval>> {
    let parked = match find(inner, id).await {
        Err(error) if error.kind() == ErrorKind::NotFound => return Ok(None),
        found => found?,
    };
    Ok(Some(match inner.state().get(&parked.decision_key()).await? {
        Some(decided) => describe(decided.parked.clone(), Some(decided.resolution())),
        None => describe(parked, None),
    }))
}

/// Records the decision unless one is already stored, and returns the follow-up turn. The
/// background passes no decision, for an approval that has expired or is already decided.
pub(crate) async fn resolve(
    inner: &Arc<AgentInner>,
    id: &str,
    decision: Option<Decision>,
) -> Result<Turn> {
    let max_chars = inner.definition.0.limits.response_chars;
    decision.iter().try_for_each(|decision| decision.validate(max_chars))?;
    let parked = find(inner, id).await?;
    if parked.joins.is_some() {
        return Err(parking::not_found(id));
    }
    follow_up(inner, parked, Decider::Own(decision)).await
}

/// Where the decision on a parked call comes from, if none is stored.
#[derive(Clone)]
enum Decider {
    /// A person, or its expiry.
    Own(Option<Decision>),
    /// The call that it joined.
    Joined(Box<Decided>),
}

async fn follow_up(inner: &Arc<AgentInner>, parked: Parked, decider: Decider) -> Result<Turn> {
    let mut tried = try_follow_up(inner, parked.clone(), decider.clone()).await?;
    if tried.is_suspended {
        // A turn was cut off meanwhile. The next grant of the lease resumes it, and has room behind it.
        tried = try_follow_up(inner, parked, decider).await?;
    }
    tried.turn.map_err(|error| {
        if error.kind() == ErrorKind::NotFound {
            return error;
        }
        let message = format!(
            "the decision is recorded and stands, but its follow-up turn has to wait: {error}"
        );
        Error::new(error.kind(), message)
    })
}

/// What came of a decision that is recorded.
struct Tried {
    turn: Result<Turn>,
    /// Whether the turn was refused under a lease that is suspended.
    is_suspended: bool,
}

async fn try_follow_up(inner: &Arc<AgentInner>, parked: Parked, decider: Decider) -> Result<Tried> {
    let conversation = Conversation::new(inner, &parked.address);
    let record = |conversation: Conversation, owner: Exclusive| async move {
        let inner = &conversation.inner;
        // Check now that the agent still exists. The follow-up runs the approved call before it
        // contacts Letta, so it would notice a deleted agent too late.
        inner.record().await?;
        let is_from_host = matches!(decider, Decider::Own(Some(_)));
        let budget = match &decider {
            Decider::Own(Some(decision)) => decision.budget.clone(),
            _ => None,
        };
        let (backlog, alarm) = (&inner.runtime.services.backlog, follow_ups::at_once(&parked));
        let decided = match inner.state().get(&parked.decision_key()).await? {
            Some(first) => first,
            None => {
                // The write may have landed despite an error, and then the background follows it up.
                let look_later = |error: &Error| {
                    if is_worth_retrying(error) {
                        backlog.ring_after_pause(alarm.clone())
                    }
                };
                let decided = record_decision(inner, &owner, &parked.id, decider)
                    .await
                    .inspect_err(look_later)?;
                // Calls of other conversations can have joined one that has a named effect.
                if parked.call.own_key.is_some() && parked.joins.is_none() {
                    inner.wake();
                }
                decided
            }
        };
        let mut request = TurnRequest::follow_up(decided);
        request.bounds.budget = budget;
        let turn = owner.submit(conversation.job(request)).await;
        // The decision is stored, so its follow-up must happen. The background tries again in case
        // the turn above was refused or is never sent.
        backlog.schedule(time::now(), alarm, is_from_host);
        Ok(Tried { is_suspended: turn.is_err() && owner.is_suspended(), turn })
    };
    conversation.exclusive(Mode::Wait, record).await
}

async fn record_decision(
    inner: &AgentInner,
    owner: &ConversationLease,
    id: &str,
    decider: Decider,
) -> Result<Decided> {
    // Found again under the lease, since its conversation may have been forgotten meanwhile.
    let parked = find(inner, id).await?;
    if owner.record().await?.archived {
        return Err(archived(&parked.address));
    }
    let decided = match decider {
        Decider::Own(decision) => decide(inner, parked, decision).await?,
        Decider::Joined(shared) => *shared,
    };
    let alarm = follow_ups::at_once(&decided.parked);
    inner.runtime.services.backlog.store_alarm(owner.lease(), &alarm).await?;
    owner.lease().put(&decided.parked.decision_key(), &decided).await?;
    Wait::Decision.record(time::since(decided.parked.time));
    if !decided.approved && decided.parked.joins.is_none() {
        let call = ToolCall { status: CallStatus::Denied, ..decided.parked.call.clone() };
        let code = if decided.by.is_some() { "denied" } else { "expired" };
        inner.runtime.services.audit.record(&inner.address.id, &call, code, Duration::ZERO).await;
    }
    Ok(decided)
}

async fn decide(
    inner: &AgentInner,
    mut parked: Parked,
    decision: Option<Decision>,
) -> Result<Decided> {
    let mut decision = decision.filter(|_| !parked.has_expired());
    decision.iter().flat_map(|decision| &decision.budget).try_for_each(Budget::check)?;
    let changed = decision.as_mut().and_then(|decision| decision.arguments.take());
    let mut asked = None;
    if let Some(changed) = changed.filter(|changed| *changed != parked.call.arguments) {
        let tools = inner.tools.current().await;
        let tool = tools.get(&parked.call.name).ok_or_else(|| "the tool is gone".to_owned());
        let limits = inner.definition.0.limits.arguments;
        tool.and_then(|tool| tool.check_changed(&changed, limits)).map_err(|why| {
            Error::invalid_input(format!("the decision's arguments don't fit ({why}); mend them"))
        })?;
        asked = Some(std::mem::replace(&mut parked.call.arguments, changed));
        parked.summary = None;
        // The warning was about the model's arguments, unless it holds for all imported work.
        parked.warning.take_if(|_| !parked.bounds.is_in_doubt);
    }
    Ok(Decided {
        approved: decision.as_ref().is_some_and(|decision| decision.approved),
        by: decision.as_ref().map(|decision| decision.by.clone()),
        reason: decision.and_then(|decision| decision.reason),
        time: time::now(),
        parked,
        asked,
    })
}

async fn find(inner: &AgentInner, id: &str) -> Result<Parked> {
    if parking::is_id(id) {
        // Look for the parked record first and the decision second. The decision is stored before
        // the parked record is deleted, so this order can't miss both.
        if let Some(parked) = parking::find(inner.state(), &inner.address, id).await? {
            return Ok(parked);
        }
        if let Some(decided) = inner.state().get(&DECIDED.named(&inner.address, id)).await? {
            return Ok(decided.parked);
        }
    }
    Err(parking::not_found(id))
}

/// Whether the background should try again soon. Unlike a caller, it also does so on a full disk.
pub(crate) fn is_worth_retrying(error: &Error) -> bool {
    error.is_retryable() || error.kind() == ErrorKind::Store
}

/// Runs the follow-up of a call that is decided or expired. An error means that it wasn't sent.
pub(crate) async fn follow_up_if_due(inner: &Arc<AgentInner>, parked: Parked) -> Result<()> {
    let decider = match parked.joins {
        Some(_) => shared_decision(inner, &parked).await?.map(|it| Decider::Joined(Box::new(it))),
        None => parked.is_due(inner.state()).await?.then_some(Decider::Own(None)),
    };
    let Some(decider) = decider else { return Ok(()) };
    let address = parked.address.clone();
    ended(inner.state(), &address, follow_up(inner, parked, decider).await?).await.map(drop)
}

/// The turn's outcome, if that is recorded.
async fn ended(state: &State, address: &ConversationAddress, turn: Turn) -> Result<Outcome> {
    let outcome = turn.outcome().await;
    let recorded = SETTLED.of_turn(address, &TurnKey::new(&outcome.key)?);
    match outcome.error.clone() {
        Some(error) if outcome.will_resume => Err(error.retryable(true)),
        Some(error) if !outcome.sent && !state.has(&recorded).await? => Err(error),
        _ => Ok(outcome),
    }
}

/// The decision on the call that `joiner` joined, with what became of that call. `None` while it
/// is undecided.
async fn shared_decision(inner: &Arc<AgentInner>, joiner: &Parked) -> Result<Option<Decided>> {
    let (parked, time) = (joiner.clone(), time::now());
    let lapsed = Decided { parked, asked: None, approved: false, by: None, reason: None, time };
    let first = match find(inner, joiner.approval_id()).await {
        // Its conversation was forgotten, and the approval with it.
        Err(gone) if gone.kind() == ErrorKind::NotFound => return Ok(Some(lapsed)),
        first => first?,
    };
    if !first.is_due(inner.state()).await? {
        return Ok(None);
    }
    let outcome =
        ended(inner.state(), &first.address, resolve(inner, &first.id, None).await?).await?;
    let Some(decided) = inner.state().get(&first.decision_key()).await? else {
        return Ok(Some(lapsed));
    };
    let ran = outcome.tool_calls.into_iter().find(|call| call.key() == first.call.key());
    let (mut call, mut decided) = (ran.unwrap_or_else(|| decided.parked.call.clone()), decided);
    if inner.has_strangers() {
        let (status, output) = (call.status, Some(told_to_stranger(call.status)));
        call = ToolCall { status, output, ..joiner.call.clone() };
        (decided.asked, decided.reason) = (None, None);
        decided.by = decided.by.map(|_| "somebody".to_owned());
    }
    Ok(Some(Decided { parked: Parked { call, ..lapsed.parked }, time, ..decided }))
}

/// The approved calls whose follow-up turn has yet to begin.
pub(crate) async fn approved_but_waiting(state: &State) -> Result<Vec<Decided>> {
    let mut waiting = Vec::new();
    for alarm in Alarm::at_once_in(state, AGENTS_LANE).await? {
        let parked = match follow_ups::parked_call(state, &alarm).await {
            Err(error) if error.kind() == ErrorKind::Corrupt => None,
            read => read?,
        };
        let Some(parked) = parked else { continue };
        let key = TurnKey::new(&parking::follow_up_key(&parked.id))?;
        let journal = PENDING.of_turn(&parked.address, &key);
        if let Some(decided) =
            state.get_unless_damaged(&parked.decision_key()).await?.filter(Decided::runs_call)
            && !journal::has_begun(state, &journal).await?
            && !state.has(&SETTLED.of_turn(&parked.address, &key)).await?
        {
            waiting.push(decided);
        }
    }
    Ok(waiting)
}
