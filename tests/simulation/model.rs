//! The model of a life. It follows the plan, and heeds none of the crate's notes.

use std::time::Duration;

use serde_json::{Value, json};

use crate::{
    letta::{Body, Request, Step},
    plan::{Call, Job, Plan, Tool, fact, receipt},
};

/// The job that the latest input belongs to. The inputs of one turn have ids that differ only in
/// their last part.
pub fn current_job<'a>(plan: &'a Plan, request: &Request<'_>) -> Option<&'a Job> {
    let inputs = request.messages.iter().filter_map(|message| match message {
        Body::User { otid, parts } => Some((otid.rsplit_once('-')?.0, parts)),
        _ => None,
    });
    let (turn, _) = inputs.clone().next_back()?;
    let parts = inputs.filter(|(other, _)| *other == turn).flat_map(|(_, parts)| parts);
    // Any before the last are inputs that were replaced.
    parts.rev().find_map(|part| plan.job_in(part))
}

pub fn step(plan: &Plan, job: Option<&Job>, request: &Request<'_>) -> Step {
    let Some(job) = job else {
        let pace = Duration::from_millis(20);
        return Step { chunks: vec!["Noted.".to_owned()], pace, ..Step::default() };
    };
    for step in &job.steps {
        let calls = step.iter().map(|number| &plan.calls[*number]);
        let calls = calls.map(|call| (call, arguments(plan, call)));
        let due = calls.filter(|(call, arguments)| is_due(call, arguments, &request.messages));
        let calls =
            Vec::from_iter(due.map(|(call, arguments)| (call.name().to_owned(), arguments)));
        if !calls.is_empty() {
            return Step { calls, pace: job.pace, ..Step::default() };
        }
    }
    Step { chunks: job.answer().to_vec(), pace: job.pace, fails: job.fails, ..Step::default() }
}

fn arguments(plan: &Plan, call: &Call) -> Value {
    match call.tool {
        Tool::Research(job) => json!({"task": plan.jobs[job].text()}),
        Tool::Remember => {
            let number = call.arguments.call;
            json!({"path": format!("fact-{number}.md"), "content": fact(number)})
        }
        Tool::PayWrongly => json!({"call": call.arguments.call, "order": 0, "cents": "a few"}),
        _ => json!(call.arguments),
    }
}

/// Whether the model has yet to make the call, or makes it once more.
fn is_due(call: &Call, arguments: &Value, messages: &[&Body]) -> bool {
    let is_it =
        |at: &usize| matches!(messages[*at], Body::Call(made) if made.arguments == *arguments);
    match Vec::from_iter((0..messages.len()).filter(is_it))[..] {
        [] => true,
        [made] if call.is_repeated => {
            let (since, receipt) = (&messages[made..], receipt(call.arguments.call));
            let was_cut = since.iter().any(|message| matches!(message, Body::User { .. }));
            let is_receipt =
                |it: &&Body| matches!(it, Body::Result { .. }) && it.mentions(&receipt);
            was_cut && !since.iter().any(is_receipt)
        }
        _ => false,
    }
}
