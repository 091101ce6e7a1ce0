//! Decides whether a call may run: by its permission, or by asking a person.

use std::sync::Arc;

use tokio::sync::mpsc::UnboundedSender;
use tokio_util::sync::CancellationToken;

use super::{
    TurnQueue,
    clock::Clock,
    machine::{Review, ReviewStage, Verdict},
};
use crate::{
    approval::{broker::Asked, parking},
    store::state::records::Parked,
    tool::{
        Permission, ToolContext,
        question::Question,
        run::{self, CallEnd},
        schema,
        set::{Action, RegisteredTool, Rule},
    },
    types::{
        error::Result,
        event::Event,
        ids::random_id,
        interaction::{InteractionKind, InteractionRequest, Origin, Reply},
        limits::Limits,
        message::{CallStatus, ToolCall},
        sanitize::sanitize,
        time::FOREVER,
    },
};

const REPEAT_WARNING: &str = "An identical call was started earlier, and its effect is unknown \
                              or was not undone. Running it again may repeat that effect.";

pub(super) enum Ruling {
    Final(Verdict),
    /// The call is to be parked. The driver writes the record, because a review is dropped when the
    /// turn stops, which could cut the write short.
    Park {
        warning: Option<String>,
    },
}

#[derive(Clone)]
pub(super) struct Reviewer {
    pub queue: Arc<TurnQueue>,
    /// Takes the events of prompts to the driver, which alone writes to the turn's feed.
    pub prompts: UnboundedSender<Event>,
    pub clock: Arc<Clock>,
    pub origin: Arc<Origin>,
    pub limits: Limits,
    /// The call that this turn follows up.
    pub parked: Option<Arc<Parked>>,
}

impl Reviewer {
    pub(super) fn context(&self, call: &ToolCall) -> ToolContext {
        // An approved call gets the origin of the turn that parked it, which is what the approver
        // saw, and not that of the follow-up turn.
        let parked = self.parked.as_ref().filter(|parked| parked.call.key() == call.key());
        ToolContext {
            idempotency_key: call.key().to_owned(),
            origin: parked
                .map_or_else(|| Arc::clone(&self.origin), |parked| Arc::new(parked.origin.clone())),
            cancel: CancellationToken::new(),
        }
    }

    pub(super) async fn review(self, tool: Arc<RegisteredTool>, review: Review) -> Result<Ruling> {
        let Review { call, stage, repeats_unknown, .. } = review;
        let permission = match (&tool.action, self.permission(&tool, &call).await) {
            (Action::AskUser, _) => Permission::Ask,
            (_, Permission::Allow) if repeats_unknown => Permission::Ask,
            (_, permission) => permission,
        };
        if permission == Permission::Deny {
            return Ok(denied("denied", "The application does not permit this call."));
        }
        if stage == ReviewStage::Decided {
            let warned = self.parked.as_ref().is_some_and(|parked| parked.warning.is_some());
            return Ok(Ruling::Final(Verdict::Run { warned }));
        }
        let queue = &self.queue;
        if let Some(parked) =
            parking::find_identical(&queue.services.state, &queue.address, &call).await?
        {
            return Ok(Ruling::Final(Verdict::Parked { id: parked.id }));
        }
        let warning = repeats_unknown.then(|| REPEAT_WARNING.to_owned());
        Ok(match permission {
            Permission::Allow => Ruling::Final(Verdict::Run { warned: false }),
            Permission::Defer => Ruling::Park { warning },
            _ if stage == ReviewStage::Unapproved => refused(
                "unapproved",
                "The call needs a person, and Letta's settings skipped that step.",
            ),
            _ if matches!(tool.action, Action::AskUser) => self.ask_question(&call).await,
            _ => self.ask_approval(&tool, call, warning).await,
        })
    }

    async fn permission(&self, tool: &RegisteredTool, call: &ToolCall) -> Permission {
        match &tool.rule {
            Rule::Always(permission) => *permission,
            Rule::Check(check) => {
                let (arguments, cx) = (call.arguments.clone(), self.context(call));
                let checked =
                    run::call(Arc::clone(check), arguments, cx, self.limits.tool_timeout).await;
                checked.unwrap_or_else(|_| {
                    tracing::warn!(tool = tool.name, "a permission check failed; asking a person");
                    Permission::Ask
                })
            }
        }
    }

    async fn ask_approval(
        &self,
        tool: &RegisteredTool,
        call: ToolCall,
        warning: Option<String>,
    ) -> Ruling {
        let text = approval_text(&call, warning.as_deref());
        let kind = InteractionKind::Approval {
            tool: call.name,
            arguments: call.arguments,
            warning: warning.clone(),
        };
        match self.ask(text, kind).await {
            Ok(Reply::Approve) => Ruling::Final(Verdict::Run { warned: warning.is_some() }),
            Ok(Reply::Defer)
                if !tool.is_builtin() && self.queue.services.due_approvals.is_some() =>
            {
                Ruling::Park { warning }
            }
            Ok(Reply::Deny { reason }) => {
                denied("denied", format!("A person denied the call. {reason}").trim_end())
            }
            Ok(_) => denied("cancelled", "The request for approval was closed without a decision."),
            Err(unanswered) => unanswered,
        }
    }

    async fn ask_question(&self, call: &ToolCall) -> Ruling {
        let question =
            schema::parse::<Question>(&call.arguments).map_err(|_| "The question is invalid.");
        let (text, kind) = match question.and_then(Question::into_prompt) {
            Ok(prompt) => prompt,
            Err(problem) => return refused("invalid_arguments", problem),
        };
        match self.ask(text, kind).await {
            Ok(Reply::Answer(answer)) => {
                Ruling::Final(Verdict::Answer(serde_json::json!(answer).to_string()))
            }
            Ok(_) => denied("cancelled", "The user did not answer the question."),
            Err(unanswered) => unanswered,
        }
    }

    async fn ask(&self, text: String, kind: InteractionKind) -> Result<Reply, Ruling> {
        let request =
            InteractionRequest { id: random_id(), origin: (*self.origin).clone(), text, kind };
        let Some(asked) =
            self.queue.services.broker.ask(request.clone(), self.limits.response_chars)
        else {
            return Err(denied(
                "no_renderer",
                "The call needs a person, and nobody is there to ask.",
            ));
        };
        let mut shown = Shown { asked, prompts: &self.prompts };
        let _ = self.prompts.send(Event::PromptOpened { request: Box::new(request) });
        self.clock.pause();
        let expiry = self.limits.prompt_expiry.unwrap_or(FOREVER);
        let reply = tokio::time::timeout(expiry, shown.asked.reply()).await.ok();
        let reply = reply.or_else(|| shown.asked.expire());
        drop(shown);
        self.clock.run().await;
        reply.ok_or_else(|| denied("expired", "Nobody answered in time, and the request expired."))
    }
}

/// Tells the turn's watchers when its prompt closes, however it does.
struct Shown<'a> {
    asked: Asked,
    prompts: &'a UnboundedSender<Event>,
}

impl Drop for Shown<'_> {
    fn drop(&mut self) {
        let _ = self.prompts.send(Event::PromptClosed { id: self.asked.id().to_owned() });
    }
}

/// The one-line text of an approval prompt. Characters that the sanitiser would drop are written as
/// escapes, so that the person sees all of the arguments.
fn approval_text(call: &ToolCall, warning: Option<&str>) -> String {
    let spell = |c: char| {
        if c.is_ascii() && !c.is_ascii_control() || !sanitize(c.encode_utf8(&mut [0; 4])).is_empty()
        {
            c.to_string()
        } else {
            format!("\\u{:04x}", u32::from(c))
        }
    };
    let arguments: String = call.arguments.to_string().chars().map(spell).collect();
    let warning = warning.map(|warning| format!(" {warning}")).unwrap_or_default();
    format!("Run {} with {arguments}?{warning}", call.name)
}

fn denied(code: &'static str, output: &str) -> Ruling {
    Ruling::Final(Verdict::Reject(CallEnd::new(CallStatus::Denied, code, output)))
}

fn refused(code: &'static str, output: &str) -> Ruling {
    Ruling::Final(Verdict::Reject(CallEnd::new(CallStatus::Refused, code, output)))
}
