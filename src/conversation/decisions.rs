//! Approvals that wait: listing them, deciding them, and seeing their follow-up turns through.

use std::{sync::Arc, time::Duration};

use super::{Conversation, inner::AgentInner};
use crate::{
    definition::{AgentDefinition, request::TurnRequest},
    store::state::{
        State,
        keys::{self, DECIDED, Key, PARKED, PENDING, SETTLED},
        records::{Decided, Parked},
    },
    tool::parking,
    turn::{ConversationLease, Exclusive, Mode, Services, Turn, archived},
    types::{
        approval::{Approval, Decision, Resolution},
        budget::Budget,
        error::{Error, ErrorKind, Result},
        ids::TurnKey,
        message::{CallStatus, ToolCall},
        outcome::Outcome,
        time::{self, until},
    },
};

impl Parked {
    fn has_expired(&self) -> bool {
        self.expires.is_some_and(|expires| until(expires).is_zero())
    }

    fn decision_key(&self) -> Key<Decided> {
        DECIDED.named(&self.address.agent, &self.id)
    }
}

fn describe(parked: Parked, resolution: Option<Resolution>) -> Approval {
    let Parked { id, origin, call, warning, time, expires, .. } = parked;
    let ToolCall { name: tool, arguments, .. } = call;
    Approval { id, origin, tool, arguments, warning, time, expires, resolution }
}

/// The undecided approvals below `prefix`, oldest first.
pub(crate) async fn pending(state: &State, prefix: &Key<Parked>) -> Result<Vec<Approval>> {
    let mut pending = Vec::new();
    for parked in state.get_all(prefix).await? {
        if !parked.has_expired()
            && parked.joins.is_none()
            && state.get(&parked.decision_key()).await?.is_none()
            && state
                .get(&keys::conversation(&parked.address))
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
    follow_up(inner, parked, Verdict::Own(decision)).await
}

/// Where the decision on a parked call comes from, if none is stored.
enum Verdict {
    /// A person, or its expiry.
    Own(Option<Decision>),
    /// The call that it joined.
    Shared(Box<Decided>),
}

async fn follow_up(inner: &Arc<AgentInner>, parked: Parked, verdict: Verdict) -> Result<Turn> {
    let conversation = Conversation::new(inner, &parked.address);
    let record = |conversation: Conversation, owner: Exclusive| async move {
        let inner = &conversation.inner;
        // Check now that the agent still exists. The follow-up runs the approved call before it
        // contacts Letta, so it would notice a deleted agent too late.
        inner.record().await?;
        let budget = match &verdict {
            Verdict::Own(Some(decision)) => decision.budget.clone(),
            _ => None,
        };
        let decided = match inner.state().get(&parked.decision_key()).await? {
            Some(first) => first,
            None => match record_decision(inner, &owner, &parked.id, verdict).await {
                Ok(decided) => decided,
                Err(error) => {
                    if may_pass(&error) {
                        // The write may have landed despite the error, so have the background look
                        // for the decision and follow it up.
                        watch(inner, &parked, true);
                    }
                    return Err(error);
                }
            },
        };
        let mut request = TurnRequest::follow_up(decided);
        request.bounds.budget = budget;
        let turn = owner.submit(conversation.job(request)).await;
        // The decision is stored, so its follow-up must happen. The background tries again in case
        // the turn above was refused or is never sent.
        watch(inner, &parked, true);
        Ok(turn)
    };
    conversation.exclusive(Mode::Wait, record).await?.map_err(|error| {
        if error.kind() == ErrorKind::NotFound {
            return error;
        }
        let message = format!(
            "the decision is recorded and stands, but its follow-up turn has to wait: {error}"
        );
        Error::new(error.kind(), message)
    })
}

async fn record_decision(
    inner: &AgentInner,
    owner: &ConversationLease,
    id: &str,
    verdict: Verdict,
) -> Result<Decided> {
    // Found again under the lease, since its conversation may have been forgotten meanwhile.
    let parked = find(inner, id).await?;
    if owner.record().await?.archived {
        return Err(archived(&parked.address));
    }
    let decided = match verdict {
        Verdict::Own(decision) => decide(inner, parked, decision).await?,
        Verdict::Shared(shared) => *shared,
    };
    owner.lease().put(&decided.parked.decision_key(), &decided).await?;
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
        // The warning was about the model's arguments.
        parked.warning = None;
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

/// Schedules the follow-ups of the agent's parked calls: at once for those that are decided, and at
/// their expiry for the others.
pub(crate) async fn resume(inner: &Arc<AgentInner>) -> Result<()> {
    for parked in inner.state().get_all(&PARKED.of_agent(&inner.address)).await? {
        resume_one(&inner.runtime.services, &inner.definition, &parked).await?;
    }
    Ok(())
}

pub(crate) async fn resume_one(
    services: &Services,
    definition: &AgentDefinition,
    parked: &Parked,
) -> Result<()> {
    let decision = DECIDED.named(&parked.address.agent, parked.approval_id());
    services.schedule(definition, parked, services.state.get(&decision).await?.is_some());
    parked.joins.iter().for_each(|_| services.schedule(definition, parked, true));
    Ok(())
}

fn watch(inner: &AgentInner, parked: &Parked, is_decided: bool) {
    inner.runtime.services.schedule(&inner.definition, parked, is_decided);
}

/// Whether the background should try again. That includes a full disk, which isn't worth a
/// caller's retry, because nobody else would come back to the approval.
pub(crate) fn may_pass(error: &Error) -> bool {
    error.is_retryable() || error.kind() == ErrorKind::Store
}

/// Whether a decision is stored. It reads under the conversation's lease, and fails while an
/// unanswered write may still land, so `false` can't be overtaken by an earlier write.
async fn has_decision(inner: &Arc<AgentInner>, parked: &Parked) -> Result<bool> {
    let key = parked.decision_key();
    let look = |conversation: Conversation, owner: Exclusive| async move {
        owner.let_turns_in();
        owner.lease().check_no_doubt()?;
        Ok(conversation.inner.state().get(&key).await?.is_some())
    };
    Conversation::new(inner, &parked.address).exclusive(Mode::Wait, look).await
}

/// Runs the follow-up of an approval that is decided or expired. An error means that it wasn't sent.
pub(crate) async fn take_up(inner: &Arc<AgentInner>, id: &str) -> Result<()> {
    match parking::find(inner.state(), &inner.address, id).await? {
        Some(parked) if parked.joins.is_some() => {
            let Some(shared) = shared_decision(inner, &parked).await? else { return Ok(()) };
            let turn = follow_up(inner, parked, Verdict::Shared(Box::new(shared))).await?;
            return ended(turn).await.map(drop);
        }
        Some(parked) if !parked.has_expired() && !has_decision(inner, &parked).await? => {
            return Ok(());
        }
        Some(_) => drop(ended(resolve(inner, id, None).await?).await?),
        None => {}
    }
    watch_joiners(inner, id).await
}

async fn ended(turn: Turn) -> Result<Outcome> {
    let outcome = turn.outcome().await;
    match outcome.error.clone() {
        Some(error) if outcome.will_resume => Err(error.retryable(true)),
        Some(error) if !outcome.sent => Err(error),
        _ => Ok(outcome),
    }
}

async fn watch_joiners(inner: &AgentInner, id: &str) -> Result<()> {
    let decided = inner.state().get(&DECIDED.named(&inner.address, id)).await?;
    // Only a call with a named effect can be joined.
    if decided.is_some_and(|decided| decided.parked.call.own_key.is_some()) {
        let all = inner.state().get_all(&PARKED.of_agent(&inner.address)).await?;
        let joiners = all.iter().filter(|parked| parked.joins.as_deref() == Some(id));
        joiners.for_each(|joiner| watch(inner, joiner, true));
    }
    Ok(())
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
    if !first.has_expired() && !inner.state().has(&first.decision_key()).await? {
        return Ok(None);
    }
    let outcome = ended(resolve(inner, &first.id, None).await?).await?;
    let Some(decided) = inner.state().get(&first.decision_key()).await? else {
        return Ok(Some(lapsed));
    };
    let ran = outcome.tool_calls.into_iter().find(|call| call.key() == first.call.key());
    let call = ran.unwrap_or(decided.parked.call);
    Ok(Some(Decided { parked: Parked { call, ..lapsed.parked }, time, ..decided }))
}

/// The approved calls whose follow-up turn has yet to begin.
pub(crate) async fn approved_but_waiting(state: &State) -> Result<Vec<Decided>> {
    let mut waiting = Vec::new();
    for parked in state.get_all(&PARKED.all()).await? {
        let key = TurnKey::new(&parking::follow_up_key(&parked.id))?;
        if let Some(decided) = state.get(&parked.decision_key()).await?.filter(Decided::runs_call)
            && !state.has(&PENDING.of_turn(&parked.address, &key)).await?
            && !state.has(&SETTLED.of_turn(&parked.address, &key)).await?
        {
            waiting.push(decided);
        }
    }
    Ok(waiting)
}
