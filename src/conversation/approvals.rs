//! Approvals that wait: listing them, deciding them, and seeing their follow-up turns through.

use std::{
    sync::Arc,
    time::{Duration, SystemTime},
};

use serde::{Deserialize, Serialize};
use serde_json::Value;

use super::Conversation;
use crate::{
    bound::Bound,
    error::{Error, ErrorKind, Result},
    input::Input,
    request::{MAX_RESPONSE_CHARS, Origin},
    state::{
        State,
        keys::{self, DECIDED, Key, PARKED},
        records::{Decided, Parked},
    },
    sync::lock,
    time::until,
    turn::{Turn, archived, parking},
};

const RETRY_INTERVAL: Duration = Duration::from_secs(2);

/// A parked call that awaits a decision.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct PendingApproval {
    /// The id to [resolve](crate::Agent::resolve) it by.
    pub id: String,
    /// The turn that asked, with its context.
    #[serde(flatten)]
    pub origin: Origin,
    /// The tool's name.
    pub tool: String,
    /// Exactly what the tool will get.
    pub arguments: Value,
    /// Set when an identical earlier call may already have had its effect.
    pub warning: Option<String>,
    /// When it was parked.
    #[serde(with = "crate::time")]
    pub time: SystemTime,
    /// When it will be denied, if it has an [expiry](crate::Limits::parked_expiry).
    #[serde(default, with = "crate::time::option")]
    pub expires: Option<SystemTime>,
}

/// A person's decision on a [`PendingApproval`]. The model is told their name and reason.
#[derive(Clone, Debug, PartialEq, Eq)]
#[must_use]
pub struct Decision {
    approved: bool,
    by: String,
    reason: Option<String>,
}

impl Decision {
    /// `by` lets the call run.
    pub fn approve(by: impl Into<String>) -> Self {
        Self { approved: true, by: by.into(), reason: None }
    }

    /// `by` refuses the call.
    pub fn deny(by: impl Into<String>) -> Self {
        Self { approved: false, by: by.into(), reason: None }
    }

    /// Why, in up to 2,000 characters.
    pub fn reason(self, reason: impl Into<String>) -> Self {
        Self { reason: Some(reason.into()), ..self }
    }

    fn validate(&self) -> Result<()> {
        let too_long = |text: &String| text.chars().count() > MAX_RESPONSE_CHARS;
        if self.by.trim().is_empty()
            || too_long(&self.by)
            || self.reason.as_ref().is_some_and(too_long)
        {
            let message =
                "a decision needs a name, and its name and reason can have up to 2,000 characters";
            return Err(Error::invalid_input(message));
        }
        Ok(())
    }
}

impl Parked {
    fn has_expired(&self) -> bool {
        self.expires.is_some_and(|expires| until(expires).is_zero())
    }

    fn decision_key(&self) -> Key<Decided> {
        DECIDED.named(&self.address.agent, &self.id)
    }
}

/// The undecided approvals below `prefix`, oldest first.
pub(crate) async fn pending(state: &State, prefix: &Key<Parked>) -> Result<Vec<PendingApproval>> {
    let mut pending = Vec::new();
    for parked in state.get_all(prefix).await? {
        if !parked.has_expired() && state.get(&parked.decision_key()).await?.is_none() {
            let Parked { id, origin, call, warning, time, expires, .. } = parked;
            pending.push(PendingApproval {
                id,
                origin,
                tool: call.name,
                arguments: call.arguments,
                warning,
                time,
                expires,
            });
        }
    }
    pending.sort_by_key(|approval| approval.time);
    Ok(pending)
}

/// The turn that parked the call with this id, of whichever agent, decided or not.
pub(crate) async fn origin(state: &State, id: &str) -> Result<Option<Origin>> {
    for key in state.list(&PARKED.all()).await?.iter().filter(|key| id.starts_with(key.name())) {
        if let Some(parked) = state.get(key).await?.filter(|parked| parked.id == id) {
            return Ok(Some(parked.origin));
        }
    }
    let Some(key) = state.list(&DECIDED.all()).await?.into_iter().find(|key| key.name() == id)
    else {
        return Ok(None);
    };
    Ok(state.get(&key).await?.map(|decided| decided.parked.origin))
}

/// Records the decision unless there is one, and returns the follow-up turn. `None` is for an
/// approval that has expired or is decided already.
pub(crate) async fn resolve(
    bound: &Arc<Bound>,
    id: &str,
    decision: Option<Decision>,
) -> Result<Turn> {
    decision.as_ref().map(Decision::validate).transpose()?;
    let (bound, parked) = (Arc::clone(bound), find(bound, id).await?);
    let tasks = bound.core.services.tasks.clone();
    let decide = async move {
        let conversation = Conversation::new(&bound, &parked.address);
        let lane = &conversation.lane;
        let mut desk = lane.desk().await;
        let owner = lane.claim(&mut desk).await?;
        let decided = match bound.state().get(&parked.decision_key()).await? {
            Some(first) => first,
            None if owner.head().await?.archived => return Err(archived(&parked.address)),
            None => {
                let decision = decision.filter(|_| !parked.has_expired());
                let decided = Decided {
                    approved: decision.as_ref().is_some_and(|decision| decision.approved),
                    by: decision.as_ref().map(|decision| decision.by.clone()),
                    reason: decision.and_then(|decision| decision.reason),
                    time: SystemTime::now(),
                    parked,
                };
                owner.lease().put(&decided.parked.decision_key(), &decided).await?;
                decided
            }
        };
        let parked = decided.parked.clone();
        let input =
            Input::default().key(format!("approval:{}", parked.id)).context(&parked.origin.context);
        let turn = lane.submit_at(desk, conversation.job(input, Some(decided))).await;
        owner.release().await;
        // The decision stands, so its follow-up must happen even if this try comes to nothing.
        watch(&bound, &parked, true);
        turn
    };
    tasks.finish(decide).await
}

async fn find(bound: &Bound, id: &str) -> Result<Parked> {
    if parking::is_id(id) {
        // In this order, since the decision is stored before the parked record goes.
        if let Some(parked) = parking::find(bound.state(), &bound.address, id).await? {
            return Ok(parked);
        }
        if let Some(decided) = bound.state().get(&DECIDED.named(&bound.address, id)).await? {
            return Ok(decided.parked);
        }
    }
    let message = format!(
        "this agent has no approval {id:?}; take the id and the tenant from `pending_approvals`"
    );
    Err(Error::new(ErrorKind::NotFound, message))
}

/// Takes up the agent's approvals that are decided but not followed up, or that will expire.
pub(crate) async fn resume(bound: &Arc<Bound>) -> Result<()> {
    for parked in bound.state().get_all(&PARKED.of_agent(&bound.address)).await? {
        watch(bound, &parked, bound.state().get(&parked.decision_key()).await?.is_some());
    }
    Ok(())
}

/// Resolves the approval in the background once it is due, until its follow-up is under way.
pub(super) fn watch(bound: &Bound, parked: &Parked, is_decided: bool) {
    let Some(due) = (if is_decided { Some(SystemTime::now()) } else { parked.expires }) else {
        return;
    };
    let (id, timer) = (parked.id.clone(), format!("{} {is_decided}", parked.id));
    if !lock(&bound.core.watched).insert(timer.clone()) {
        return;
    }
    // Weak, so that a timer keeps no runtime alive.
    let (core, definition, agent) =
        (Arc::downgrade(&bound.core), bound.definition.clone(), bound.address.clone());
    let closing = bound.core.services.tasks.closing.clone();
    tokio::spawn(closing.run_until_cancelled_owned(async move {
        while !until(due).is_zero() {
            tokio::time::sleep(until(due)).await;
        }
        while let Some(core) = core.upgrade() {
            let attempt = async {
                let is_parked = parking::find(core.state(), &agent, &id).await?.is_some();
                let Some(record) =
                    core.state().get(&keys::agent(&agent)).await?.filter(|_| is_parked)
                else {
                    return Ok(true);
                };
                let bound = Bound::new(Arc::clone(&core), definition.clone(), &record)?;
                let outcome = resolve_boxed(bound, id.clone()).await?.outcome().await;
                Ok::<_, Error>(!outcome.retryable || outcome.sent)
            };
            if attempt.await.unwrap_or_else(|error| !error.is_retryable()) {
                lock(&core.watched).remove(&timer);
                return;
            }
            drop(core);
            tokio::time::sleep(RETRY_INTERVAL).await;
        }
    }));
}

// `resolve` and `watch` call each other, so one of their futures needs a type with a name.
fn resolve_boxed(
    bound: Arc<Bound>,
    id: String,
) -> futures::future::BoxFuture<'static, Result<Turn>> {
    Box::pin(async move { resolve(&bound, &id, None).await })
}
