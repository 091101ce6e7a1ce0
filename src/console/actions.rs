//! What an operator can do. Each action goes through [`Runtime::act`](crate::Runtime::act).

use std::{sync::Arc, time::Duration};

use axum::{
    Json,
    response::{IntoResponse, Response},
};
use serde::Deserialize;
use serde_json::json;
use tokio::time::{Instant, sleep};

use super::{Console, Operator, Place, export, gone};
use crate::{Action, Answer, Decision, Error, ErrorKind, InteractionResponse, Result, Status};

/// How long a decision waits for another replica to end a turn in its conversation.
const PATIENCE: Duration = Duration::from_secs(20);

#[derive(Deserialize)]
#[serde(tag = "name", rename_all = "snake_case")]
pub(super) enum Kind {
    DecideCall { id: String, approved: bool, reason: String },
    DecidePrompt { id: String, approved: bool, reason: String },
    AnswerPrompt { id: String, answer: Answer },
    CancelTurn { id: String },
    RetryDelivery { id: String, consumer: String },
    DropDelivery { id: String, consumer: String },
    UndoChange { version: u64 },
    RestoreVersion { version: u64 },
    ExportTenant,
    EraseTenant,
}

impl Kind {
    /// Its name and its subject in the audit trail.
    fn describe(&self, place: &Place) -> (&'static str, String) {
        let owner = |what: &dyn std::fmt::Display| {
            json!([place.tenant, place.conversation, what.to_string()]).to_string()
        };
        match self {
            Self::DecideCall { id, approved: true, .. } => ("approve_call", id.clone()),
            Self::DecideCall { id, .. } => ("deny_call", id.clone()),
            Self::DecidePrompt { id, approved: true, .. } => ("approve_prompt", id.clone()),
            Self::DecidePrompt { id, .. } => ("deny_prompt", id.clone()),
            Self::AnswerPrompt { id, .. } => ("answer_prompt", id.clone()),
            Self::CancelTurn { id } => ("cancel_turn", owner(id)),
            Self::RetryDelivery { id, .. } => ("retry_delivery", id.clone()),
            Self::DropDelivery { id, .. } => ("drop_delivery", id.clone()),
            Self::UndoChange { version } => ("undo_change", owner(version)),
            Self::RestoreVersion { version } => ("restore_version", owner(version)),
            Self::ExportTenant => ("export_tenant", place.tenant.clone().unwrap_or_default()),
            Self::EraseTenant => ("erase_tenant", place.tenant.clone().unwrap_or_default()),
        }
    }
}

pub(super) async fn take(
    console: Arc<Console>,
    operator: Operator,
    place: Place,
    key: String,
    kind: Kind,
) -> Result<Response> {
    let ((name, subject), runtime) = (kind.describe(&place), console.runtime.clone());
    // It goes into the trail, where no other text may.
    let agent = Some(place.agent.as_str()).filter(|id| console.definitions.contains_key(*id));
    let action =
        Action::new(&operator.name, name, key).agent(agent.unwrap_or_default()).subject(subject);
    let work = Box::pin(async move { run(&console, &operator.name, &place, kind).await });
    Ok(runtime.act(action, work).await?.unwrap_or_else(|| say("That was done already.")))
}

fn say(words: &str) -> Response {
    Json(json!({"done": words})).into_response()
}

async fn run(console: &Console, operator: &str, place: &Place, kind: Kind) -> Result<Response> {
    let (runtime, tenant) = (&console.runtime, place.tenant.as_deref().unwrap_or_default());
    let decision = |approved, reason: String| {
        let decision =
            if approved { Decision::approved_by(operator) } else { Decision::denied_by(operator) };
        Some(reason).filter(|it| !it.trim().is_empty()).into_iter().fold(decision, Decision::reason)
    };
    let verdict = |approved| if approved { "Approved." } else { "Denied." };
    let words = match kind {
        Kind::DecideCall { id, approved, reason } => {
            decide(console, place, &id, decision(approved, reason), (operator, approved)).await?;
            verdict(approved)
        }
        Kind::DecidePrompt { id, approved, reason } => {
            let response = InteractionResponse::decide(id, decision(approved, reason));
            console.conversation(place).await?.respond(response).await?;
            verdict(approved)
        }
        Kind::AnswerPrompt { id, answer } => {
            console
                .conversation(place)
                .await?
                .respond(InteractionResponse::answer(id, answer))
                .await?;
            "Answered."
        }
        Kind::CancelTurn { id } => cancel(console, place, &id).await?,
        Kind::RetryDelivery { id, consumer } => runtime
            .outbox(&consumer)?
            .retry(&id)
            .await?
            .then_some("It is being delivered again.")
            .ok_or_else(|| gone("delivery"))?,
        Kind::DropDelivery { id, consumer } => runtime
            .outbox(&consumer)?
            .discard(&id)
            .await?
            .then_some("Dropped.")
            .ok_or_else(|| gone("delivery"))?,
        Kind::UndoChange { version } => {
            let reverted =
                console.memory(place).await?.revert(|change| change.version == version).await?;
            let message = "that change is undone already, or a later one rests on it; restore a version instead";
            (!reverted.undone.is_empty())
                .then_some("Undone.")
                .ok_or_else(|| Error::new(ErrorKind::AlreadyExists, message))?
        }
        Kind::RestoreVersion { version } => {
            console.memory(place).await?.go_back_to(version).await?;
            "Restored."
        }
        Kind::ExportTenant => return export::download(runtime, tenant).await,
        Kind::EraseTenant => {
            let unreached = runtime.erase_tenant(tenant).await?.unreached;
            let rest = unreached.iter().map(|place| format!(" Still to do: {place}."));
            return Ok(say(&rest.fold("Erased.".to_owned(), |words, more| words + &more)));
        }
    };
    Ok(say(words))
}

/// It succeeds if the decision that stands is this operator's. An error of `resolve` doesn't tell.
async fn decide(
    console: &Console,
    place: &Place,
    id: &str,
    decision: Decision,
    (operator, approved): (&str, bool),
) -> Result<()> {
    let (agent, give_up) = (console.agent(place).await?, Instant::now() + PATIENCE);
    loop {
        let resolved = agent.resolve(id, decision.clone()).await.map(drop);
        match (agent.approval(id).await?.and_then(|it| it.resolution), resolved) {
            (_, Err(error)) if error.kind() == ErrorKind::NotFound => return Err(error),
            (Some(it), _) if it.by.as_deref() == Some(operator) && it.approved == approved => {
                return Ok(());
            }
            (Some(first), _) => {
                let verdict = if first.approved { "approved" } else { "denied" };
                let message = first.by.map_or("it has expired".to_owned(), |by| {
                    format!("{by} has {verdict} it already")
                });
                return Err(Error::new(ErrorKind::AlreadyExists, message));
            }
            (None, Err(busy)) if busy.kind() == ErrorKind::Busy && Instant::now() < give_up => {
                sleep(Duration::from_millis(200)).await
            }
            (None, resolved) => return resolved,
        }
    }
}

/// The input may still wait in an inbox, whose agent need not exist yet.
async fn cancel(console: &Console, place: &Place, key: &str) -> Result<&'static str> {
    let conversation = place.conversation.as_deref().unwrap_or_default();
    if console
        .runtime
        .inbox(&place.agent, place.tenant.as_deref(), conversation)?
        .withdraw(key)
        .await?
    {
        return Ok("Withdrawn.");
    }
    let outcome =
        console.conversation(place).await?.cancel(key).await?.ok_or_else(|| gone("turn"))?;
    match outcome.status {
        Status::Cancelled => Ok("Cancelled."),
        _ if outcome.will_resume => {
            Err(Error::new(ErrorKind::Busy, "the turn was cut off meanwhile; try again"))
        }
        _ => Err(Error::new(ErrorKind::AlreadyExists, "the turn had ended already")),
    }
}
