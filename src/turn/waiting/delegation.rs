//! One agent as another's tool.
//!
//! The task is a keyed turn in a conversation of its own, both named after the call. So asking
//! again after a crash joins the same turn, and the tool is its own check.

use std::{sync::atomic::Ordering, time::Duration};

use schemars::JsonSchema;
use serde::Deserialize;

use super::caller::Caller;
use crate::{
    tool::{Tool, ToolContext, ToolError},
    turn::{
        definition::AgentDefinition,
        request::{Piece, TurnRequest},
    },
    types::{
        error::{Error, ErrorKind, Result},
        ids::{AgentAddress, ConversationAddress, ConversationKey},
        limits::MAX_TOOL_TIMEOUT,
        message::Status,
        outcome::Outcome,
    },
};

const RETRY_INTERVAL: Duration = Duration::from_millis(500);
/// How often a cancel tries to reach a task that is between two attempts.
const CANCEL_TRIES: u32 = 60;

#[derive(Deserialize, JsonSchema)]
struct Task {
    /// What to do, with all that it needs to know. It can't see this conversation.
    task: String,
}

impl Tool {
    /// A tool that hands a task to another agent, and returns its answer.
    ///
    /// The task runs for the caller's tenant, with its context, in a new conversation. It draws on
    /// the caller's budget and token cap, and takes no place among the turns in flight. It is
    /// cancelled with the caller's turn, or after the tool's [timeout](Self::timeout) of 299 s. A
    /// turn that resumes after a crash gets the answer of the same task.
    ///
    /// ```
    /// # use letta_agent::{AgentDefinition, Permission, Tool};
    /// # fn example(researcher: AgentDefinition) {
    /// let research = Tool::agent("research", "Have a question looked into", researcher);
    /// let lead = AgentDefinition::builder("lead").tool(research, Permission::Allow);
    /// # }
    /// ```
    pub fn agent(
        name: impl Into<String>,
        description: impl Into<String>,
        definition: AgentDefinition,
    ) -> Self {
        let tool = Self::with_state(name, description, definition.clone(), hand_over);
        let check = move |task, cx| {
            let answer = hand_over(definition.clone(), task, cx);
            async { answer.await.map(Some) }
        };
        Self { needs_caller: true, ..tool.timeout(MAX_TOOL_TIMEOUT).reconcile(check) }
    }
}

async fn hand_over(
    definition: AgentDefinition,
    Task { task }: Task,
    cx: ToolContext,
) -> Result<String, ToolError> {
    let caller = Caller::from_context(&cx)?;
    let levels = caller.bounds.levels_left.unwrap_or(u32::MAX).min(caller.limits.agent_depth);
    let Some(levels_left) = levels.checked_sub(1) else {
        return Err(ToolError::for_model(
            "Too many agents are at work above this one. Do it yourself.",
        ));
    };
    let key = format!("task:{}", cx.call_key);
    let agent = AgentAddress::new(definition.id(), cx.tenant_key())?;
    let address = ConversationAddress { agent, key: ConversationKey::new(&key)? };
    let request = TurnRequest {
        key: Some(key),
        pieces: vec![Piece::Text(task)],
        context: cx.context().clone(),
        caps: caller.bounds.caps.clone(),
        levels_left: Some(levels_left),
        is_unattended: caller.is_unattended,
        ..TurnRequest::default()
    };
    request.validate(&definition.0.limits).map_err(|why| ToolError::for_model(why.to_string()))?;
    // In a task of its own, it can still cancel a turn that begins after the call was stopped.
    let outcome = tokio::spawn(see_through(caller, definition, address, request, cx)).await;
    let outcome = outcome.map_err(|error| ToolError::from(error).effect_unknown())??;
    if outcome.status == Status::Completed {
        return Ok(outcome.text);
    }
    let may_have_acted = outcome.tool_calls.iter().any(|call| call.status.may_take_effect());
    let cause = outcome.error.map_or_else(|| "it was cancelled".to_owned(), |it| it.to_string());
    let failed = ToolError::from(cause).tell_model("The agent did not finish the task.");
    Err(if may_have_acted { failed.effect_unknown() } else { failed })
}

async fn see_through(
    caller: Caller,
    definition: AgentDefinition,
    address: ConversationAddress,
    request: TurnRequest,
    cx: ToolContext,
) -> Result<Outcome, ToolError> {
    let opener = caller.queue.services.opener.get().ok_or("this tool needs a runtime")?;
    let may_pass = |error: &Error| {
        error.is_retryable() || matches!(error.kind(), ErrorKind::ShutDown | ErrorKind::Store)
    };
    let mut cancel_tries = 0_u32;
    while !cx.is_cancelled() || cancel_tries > 0 && !caller.will_resume.load(Ordering::SeqCst) {
        cancel_tries =
            if cx.is_cancelled() { cancel_tries.saturating_sub(1) } else { CANCEL_TRIES };
        match opener.submit(&definition, &address, request.clone()).await {
            Ok(turn) => tokio::select! {
                outcome = turn.outcome() => if !outcome.will_resume {
                    return Ok(outcome);
                },
                () = cx.cancelled() => if !caller.will_resume.load(Ordering::SeqCst) {
                    return Ok(turn.cancel().await);
                },
            },
            Err(error) if may_pass(&error) => {}
            Err(error) => return Err(error.into()),
        }
        if cx.is_cancelled() && caller.queue.services.tasks.closing.is_cancelled() {
            break;
        }
        tokio::time::sleep(RETRY_INTERVAL).await;
    }
    Err(ToolError::from("the call was stopped").effect_unknown())
}
