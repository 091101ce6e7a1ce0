//! One agent as another's tool.
//!
//! The task is a keyed turn in a conversation of its own, both named after the call. So asking
//! again after a crash joins the same turn, and the tool is its own check.

use std::{
    sync::{Weak, atomic::Ordering},
    time::Duration,
};

use futures::{FutureExt, StreamExt};

use super::{binding::Create, registry};
use crate::{
    conversation::{Conversation, Source, inner::RuntimeInner, tasks},
    definition::{
        AgentDefinition,
        request::{Content, TurnRequest},
        runtime_tools::Task,
    },
    store::state::{cause::Cause, keys, records::HandedTask},
    tool::{ToolContext, ToolError, context::Caller, pauses::WaitingTask},
    turn::Turn,
    types::{
        budget::Bounds,
        error::{Error, ErrorKind, Result},
        event::Event,
        ids::{AgentAddress, ConversationAddress, ConversationKey},
        message::Status,
        outcome::Outcome,
    },
};

const RETRY_INTERVAL: Duration = Duration::from_millis(500);
/// How often a cancel tries to reach a task that is between two attempts.
const CANCEL_TRIES: u32 = 60;

pub(super) async fn hand_over(
    runtime: Weak<RuntimeInner>,
    definition: AgentDefinition,
    Task { task }: Task,
    cx: ToolContext,
) -> Result<String, ToolError> {
    let caller = cx.caller()?;
    let levels = caller.bounds.levels_left.unwrap_or(u32::MAX).min(caller.limits.agent_depth);
    let Some(levels_left) = levels.checked_sub(1) else {
        return Err(ToolError::for_model(
            "Too many agents are at work above this one. Do it yourself.",
        ));
    };
    let key = format!("{}{}", HandedTask::KEY_PREFIX, cx.call_key);
    let agent = AgentAddress::new(definition.id(), cx.tenant_key())?;
    let address = ConversationAddress { agent, key: ConversationKey::new(&key)? };
    // The caller's subset names its own tools, and not this agent's.
    let mut bounds =
        Bounds { only_tools: None, levels_left: Some(levels_left), ..caller.bounds.clone() };
    caller.hooks_allowance.iter().for_each(|allowance| bounds.draw_on(allowance.clone()));
    let request = TurnRequest {
        cause: Cause::Task {
            is_unattended: caller.is_unattended,
            is_background: caller.is_background,
            callers: caller.journals.clone(),
        },
        key: Some(key),
        context: cx.context().clone(),
        bounds,
        content: Content::text(task),
    };
    request.validate(&definition.0.limits).map_err(|why| ToolError::for_model(why.to_string()))?;
    // In a task of its own, it can still cancel a turn that begins after the call was stopped.
    let outcome = tokio::spawn(await_task(runtime, definition, address, request, cx)).await;
    let outcome = outcome.map_err(|error| ToolError::from(error).effect_unknown())??;
    if outcome.status == Status::Completed {
        return Ok(outcome.text);
    }
    let may_have_acted = outcome.tool_calls.iter().any(|call| call.status.may_take_effect());
    let cause = outcome.error.map_or_else(|| "it was cancelled".to_owned(), |it| it.to_string());
    let failed = ToolError::from(cause).tell_model("The agent did not finish the task.");
    Err(if may_have_acted { failed.effect_unknown() } else { failed })
}

async fn await_task(
    runtime: Weak<RuntimeInner>,
    definition: AgentDefinition,
    address: ConversationAddress,
    request: TurnRequest,
    cx: ToolContext,
) -> Result<Outcome, ToolError> {
    let caller = cx.caller()?;
    let is_closing = || runtime.upgrade().is_none_or(|it| it.services.tasks.closing.is_cancelled());
    let may_pass = |error: &Error| {
        error.is_retryable() || matches!(error.kind(), ErrorKind::ShutDown | ErrorKind::Store)
    };
    let mut cancel_tries = 0_u32;
    while !cx.is_cancelled() || cancel_tries > 0 && !caller.will_resume.load(Ordering::SeqCst) {
        cancel_tries =
            if cx.is_cancelled() { cancel_tries.saturating_sub(1) } else { CANCEL_TRIES };
        match submit(&runtime, &definition, &address, request.clone(), &caller).await {
            Ok(turn) => tokio::select! {
                outcome = follow(turn.clone(), &caller) => if !outcome.will_resume {
                    return Ok(outcome);
                },
                () = cx.cancelled() => if !caller.will_resume.load(Ordering::SeqCst) {
                    return Ok(turn.cancel().await);
                },
            },
            Err(busy)
                if busy.kind() == ErrorKind::Busy
                    && cx.is_cancelled()
                    && !caller.will_resume.load(Ordering::SeqCst) =>
            {
                // If this fails, the next try asks again.
                if let Some(runtime) = runtime.upgrade() {
                    let _ = tasks::cancel_elsewhere(&runtime, &address).await;
                }
            }
            Err(error) if may_pass(&error) => {}
            Err(error) => return Err(error.into()),
        }
        if cx.is_cancelled() && is_closing() {
            break;
        }
        tokio::time::sleep(RETRY_INTERVAL).await;
    }
    Err(ToolError::from("the call was stopped").effect_unknown())
}

/// Waits for the task's outcome, and has its caller rest whenever the task does.
async fn follow(mut task: Turn, caller: &Caller) -> Outcome {
    let mut is_resting = false;
    while let Some(event) = task.next().await.filter(|_| task.outcome().now_or_never().is_none()) {
        match event {
            Event::Waiting { reason } if caller.is_background => {
                let (ended, cancelled) = (task.outcome().map(drop).boxed(), task.clone());
                let cancel = Box::new(move || drop(cancelled.cancel()));
                caller.pauses.until_task_ends(WaitingTask { reason, ended, cancel });
                break;
            }
            Event::Waiting { .. } | Event::PromptOpened { .. } => {
                is_resting = true;
                // That also has the caller's own caller rest.
                let reason = "its task waits for a person, or for another call".to_owned();
                let _ = caller.events.send(Box::new(Event::Waiting { reason }));
                caller.pauses.begin().await;
            }
            _ if std::mem::take(&mut is_resting) => caller.pauses.end().await,
            _ => {}
        }
    }
    task.outcome().await
}

async fn submit(
    runtime: &Weak<RuntimeInner>,
    definition: &AgentDefinition,
    address: &ConversationAddress,
    request: TurnRequest,
    caller: &Caller,
) -> Result<Turn> {
    let runtime = runtime.upgrade().ok_or_else(Error::shut_down)?;
    // Many other agents may be waiting to be created.
    let is_new = !runtime.state().has(&keys::agent(&address.agent)).await?;
    if is_new {
        caller.pauses.begin().await;
    }
    let agent = registry::open(&runtime, &address.agent, definition, Create::ForTask).await;
    if is_new {
        caller.pauses.end().await;
    }
    let chat = Conversation::open(&agent?, address.key.as_str(), Source::New).await?;
    tasks::note(runtime.state(), &caller.address, HandedTask { address: address.clone() }).await?;
    chat.queue.submit(chat.job(request)).await
}
