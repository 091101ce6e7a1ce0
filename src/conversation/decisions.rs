//! Approvals that wait: listing them, deciding them, and seeing their follow-up turns through.

use std::{
    sync::Arc,
    time::{Duration, SystemTime},
};

use super::{Conversation, inner::AgentInner};
use crate::{
    approval::parking,
    store::state::{
        State,
        keys::{self, DECIDED, Key, PARKED},
        records::{Decided, Parked},
    },
    turn::{ConversationLease, Exclusive, Mode, Turn, archived, request::TurnRequest},
    types::{
        approval::{Approval, Decision, Resolution},
        budget::Budget,
        error::{Error, ErrorKind, Result},
        message::{CallStatus, ToolCall},
        time::until,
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
            && state.get(&parked.decision_key()).await?.is_none()
            && state
                .get(&keys::conversation(&parked.address))
                .await?
                .is_some_and(|record| !record.forgetting)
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
    Ok(decision.map(|Decided { parked, approved, by, reason, time }| {
        describe(parked, Some(Resolution { approved, by, reason, time }))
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
    let conversation = Conversation::new(inner, &parked.address);
    let decide = |conversation: Conversation, owner: Exclusive| async move {
        let inner = &conversation.inner;
        // Check now that the agent still exists. The follow-up runs the approved call before it
        // contacts Letta, so it would notice a deleted agent too late.
        inner.record().await?;
        let budget = decision.as_ref().and_then(|decision| decision.budget.clone());
        let decided = match inner.state().get(&parked.decision_key()).await? {
            Some(first) => first,
            None => match record_decision(inner, &owner, &parked.id, decision).await {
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
        request.caps.budget = budget;
        let turn = owner.submit(conversation.job(request)).await;
        // The decision is stored, so its follow-up must happen. The background tries again in case
        // the turn above was refused or is never sent.
        watch(inner, &parked, true);
        Ok(turn)
    };
    conversation.exclusive(Mode::Wait, decide).await?.map_err(|error| {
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
    decision: Option<Decision>,
) -> Result<Decided> {
    // Found again under the lease, since its conversation may have been forgotten meanwhile.
    let parked = find(inner, id).await?;
    if owner.record().await?.archived {
        return Err(archived(&parked.address));
    }
    let decision = decision.filter(|_| !parked.has_expired());
    decision.iter().flat_map(|decision| &decision.budget).try_for_each(Budget::check)?;
    let decided = Decided {
        approved: decision.as_ref().is_some_and(|decision| decision.approved),
        by: decision.as_ref().map(|decision| decision.by.clone()),
        reason: decision.and_then(|decision| decision.reason),
        time: SystemTime::now(),
        parked,
    };
    owner.lease().put(&decided.parked.decision_key(), &decided).await?;
    if !decided.approved {
        let call = ToolCall { status: CallStatus::Denied, ..decided.parked.call.clone() };
        let code = if decided.by.is_some() { "denied" } else { "expired" };
        inner.runtime.services.audit.record(&inner.address.id, &call, code, Duration::ZERO).await;
    }
    Ok(decided)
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
        watch(inner, &parked, inner.state().get(&parked.decision_key()).await?.is_some());
    }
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
    let Some(parked) = parking::find(inner.state(), &inner.address, id).await? else {
        return Ok(());
    };
    if !parked.has_expired() && !has_decision(inner, &parked).await? {
        return Ok(());
    }
    let outcome = resolve(inner, id, None).await?.outcome().await;
    outcome.error.filter(|_| !outcome.sent).map_or(Ok(()), Err)
}
