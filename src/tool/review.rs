//! Decides whether a call may run: by its permission, or by asking a person.

use std::{path::PathBuf, sync::Arc, time::Duration};

use serde_json::Value;
use tokio::sync::mpsc::UnboundedSender;
use tokio_util::sync::CancellationToken;

use super::{
    Permission, ToolContext,
    context::Caller,
    effect_name::HeldName,
    effects::Claim,
    parking,
    pauses::Pauses,
    prompts::{Asked, Terms, ToolInteractions},
    question::Question,
    reach::{Bounds, Reach},
    run::{self, CallEnd},
    schema,
    set::{Action, RegisteredTool, Rule, Toolset},
};
use crate::{
    store::state::{
        State,
        records::{Grant, Parked},
    },
    types::{
        approval::Resolution,
        error::Result,
        event::Event,
        ids::{ConversationAddress, random_id},
        interaction::{InteractionKind, InteractionRequest, Origin, Reply},
        limits::{LETTA_TOOL_TIMEOUT, Limits},
        message::{CallStatus, ToolCall},
        sanitize::sanitize,
        time::{self, FOREVER},
    },
    util::{
        telemetry::{Timer, Wait},
        threads::blocking,
        turn_clock::Clock,
    },
};

/// A shorter wait isn't worth giving up the turn's slot for.
pub(super) const BRIEF_WAIT: Duration = Duration::from_millis(100);
const RENDERER_POLL: Duration = Duration::from_millis(100);

const SHUTDOWN_FOLLOWS_WITHIN: Duration = Duration::from_secs(10);

const REPEAT_WARNING: &str = "An identical call may have run earlier, and its effect is unknown \
                              or was not undone. Running it again may repeat that effect.";

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum ReviewStage {
    /// No timer of Letta's runs, so a person can be asked.
    Approval,
    /// The call skipped that step, and now nobody can be asked.
    Unapproved,
}

#[derive(Debug, PartialEq)]
pub(crate) enum Verdict {
    /// `warned` if whoever approved it knew of an identical call with an unknown effect.
    Run {
        warned: bool,
    },
    /// It succeeds without running: with a person's answer, or another call's result.
    Answer(CallEnd),
    /// Another call has its effect's name, and the review can't wait for that one to end.
    Follow,
    Reject(CallEnd),
    Parked {
        id: String,
    },
}

pub(crate) enum Ruling {
    Final(Verdict),
    /// A person has approved. The driver journals that before the review goes on, since it may
    /// then wait long for a slot or a name.
    Approved,
    /// The call is to be parked. The driver writes the record, because a review is dropped when the
    /// turn stops, which could cut the write short.
    Park {
        summary: Option<String>,
        warning: Option<String>,
        /// Another conversation's call with the same effect name.
        joins: Option<Box<Parked>>,
    },
}

/// A call under review, with what the review has found or changed.
pub(crate) struct Case {
    pub tool: Arc<RegisteredTool>,
    pub call: ToolCall,
    pub stage: ReviewStage,
    /// An identical call's effect is unknown.
    pub repeats_unknown: bool,
    /// For a built-in, where it works.
    pub directory: Option<PathBuf>,
    pub grant: Option<Grant>,
    pub held: Option<HeldName>,
    /// Whether it may wait for its effect's name. A turn that holds another name must not, or two
    /// turns could wait for each other.
    pub may_wait: bool,
    /// How long a prompt waits for a renderer. A turn that resumes may be ahead of the host's.
    pub renderer_patience: Duration,
    /// Whether the call is parked, and not denied, if no renderer comes.
    pub parks_unattended: bool,
}

#[derive(Clone)]
pub(crate) struct Reviewer {
    pub address: ConversationAddress,
    pub state: State,
    pub broker: ToolInteractions,
    pub reach: Arc<Bounds>,
    /// Cancelled when the runtime begins to shut down.
    pub closing: CancellationToken,
    /// A headless session can't park a call, since nothing would follow it up.
    pub can_park: bool,
    /// Takes events to the driver, which alone writes to the turn's feed.
    pub events: UnboundedSender<Box<Event>>,
    pub pauses: Pauses,
    pub clock: Arc<Clock>,
    pub origin: Arc<Origin>,
    pub tools: Toolset,
    pub limits: Limits,
    /// The call that this turn follows up.
    pub parked: Option<Arc<Parked>>,
    pub is_resumable: bool,
    /// Whether the scheduler started the turn, so that nobody may be there to ask.
    pub is_unattended: bool,
    /// Whether the agent's other conversations are other people's.
    pub has_strangers: bool,
    pub caller: Option<Caller>,
}

impl Reviewer {
    pub(crate) fn context(&self, call: &ToolCall, grant: Option<&Grant>) -> ToolContext {
        // An approved call gets the origin of the turn that parked it, which is what the approver
        // saw, and not that of the follow-up turn.
        let origin = self.parked_as(call).map(|parked| Arc::new(parked.origin.clone()));
        let was_parked = origin.is_some();
        let needs_caller = self.tools.get(&call.name).is_some_and(|tool| tool.effect.needs_caller);
        ToolContext {
            was_parked,
            caller: self.caller.clone().filter(|_| needs_caller).map(Arc::new),
            ..context(call, origin.unwrap_or_else(|| Arc::clone(&self.origin)), grant)
        }
    }

    /// Gives the turn's watchers an event that isn't journalled.
    pub(crate) fn show(&self, event: Event) {
        let _ = self.events.send(Box::new(event));
    }

    /// The call's parked record, if it is the one that this turn follows up.
    pub(crate) fn parked_as(&self, call: &ToolCall) -> Option<&Parked> {
        self.parked.as_deref().filter(|parked| parked.call.key() == call.key())
    }

    /// Arguments that a person changed go through the same steps as the model's.
    pub(crate) async fn after_approval(&self, case: &mut Case) -> Result<Ruling> {
        if let Some(grant) = case.grant.as_ref().filter(|grant| !grant.changed) {
            self.pauses.end().await;
            return Ok(Ruling::Final(Verdict::Run { warned: grant.warned }));
        }
        if let Some(held) = case.held.take() {
            held.lease.release().await;
        }
        self.pauses.end().await;
        self.review(case).await
    }

    pub(crate) async fn review(&self, case: &mut Case) -> Result<Ruling> {
        if case.grant.as_ref().is_some_and(|grant| grant.revision != case.tool.revision) {
            return Ok(refused("tool_changed", "The tool has changed since the call was made."));
        }
        let leaves = match self.reach(case).await? {
            Reach::Inside => None,
            Reach::Outside(warning) => Some(warning),
            Reach::Refused(why) => return Ok(refused("path_refused", &why)),
        };
        let name = match self.name_effect(&case.tool, &case.call).await {
            Ok(name) => name,
            Err(end) => return Ok(Ruling::Final(Verdict::Reject(end))),
        };
        name.iter().for_each(|name| case.call.share_key(name.idempotency_key()));
        let permission = match (&case.tool.action, self.permission(case).await) {
            (Action::AskUser, _) => Permission::Ask,
            (_, Permission::Allow) if case.repeats_unknown || leaves.is_some() => Permission::Ask,
            (_, permission) => permission,
        };
        if permission == Permission::Deny {
            return Ok(denied("denied", "The application does not permit this call."));
        }
        if let Some(name) = name {
            let wait_for_person = self.limits.prompt_expiry.unwrap_or(FOREVER);
            let patience = wait_for_person.saturating_add(LETTA_TOOL_TIMEOUT);
            let patience = if case.may_wait { patience } else { Duration::ZERO };
            let claim = self.off_the_clock(self.claim(&name, &case.call, patience)).await?;
            if let Some(ruling) = self.rule_by_claim(claim, case) {
                return Ok(ruling);
            }
        }
        let (state, address) = (&self.state, &self.address);
        if self.parked_as(&case.call).is_none()
            && let Some(parked) = parking::find_identical(state, address, &case.call).await?
        {
            return Ok(Ruling::Final(Verdict::Parked { id: parked.approval_id().to_owned() }));
        }
        if let Some(grant) = &case.grant {
            return Ok(Ruling::Final(Verdict::Run { warned: grant.warned }));
        }
        let warnings =
            leaves.into_iter().chain(case.repeats_unknown.then(|| REPEAT_WARNING.into()));
        let warning = warnings.reduce(|first, second| format!("{first} {second}"));
        Ok(match permission {
            Permission::Allow => Ruling::Final(Verdict::Run { warned: false }),
            Permission::Defer => {
                Ruling::Park { summary: self.summarise(case).await, warning, joins: None }
            }
            _ if case.stage == ReviewStage::Unapproved => refused(
                "unapproved",
                "The call needs a person, and Letta's settings skipped that step.",
            ),
            _ if matches!(case.tool.action, Action::AskUser) => self.ask_question(case).await,
            _ => self.ask_approval(case, warning).await,
        })
    }

    async fn reach(&self, case: &Case) -> Result<Reach> {
        if !case.tool.is_builtin() {
            return Ok(Reach::Inside);
        }
        let bounds = Arc::clone(&self.reach);
        let (call, directory) = (case.call.clone(), case.directory.clone());
        blocking(move || Ok(bounds.reach(&call, directory.as_deref()))).await
    }

    /// `None` if the effect is this call's to have.
    fn rule_by_claim(&self, claim: Claim, case: &mut Case) -> Option<Ruling> {
        Some(Ruling::Final(match claim {
            Claim::Free(held) => {
                case.held = Some(held);
                return None;
            }
            Claim::Ended(end) if end.status == CallStatus::Succeeded => Verdict::Answer(end),
            Claim::Ended(end) => Verdict::Reject(end),
            Claim::Parked(first, _) if first.address == self.address => {
                Verdict::Parked { id: first.id }
            }
            Claim::Parked(first, held) => {
                // Holding the name keeps the first call from running before this one has joined.
                case.held = Some(held);
                return Some(Ruling::Park { summary: None, warning: None, joins: Some(first) });
            }
            Claim::Taken => Verdict::Follow,
        }))
    }

    async fn permission(&self, Case { tool, call, grant, .. }: &Case) -> Permission {
        match &tool.rule {
            Rule::Always(permission) => *permission,
            Rule::Check(check) => {
                let (arguments, cx) = (call.arguments.clone(), self.context(call, grant.as_ref()));
                let checked =
                    run::call(Arc::clone(check), arguments, cx, self.limits.tool_timeout).await;
                checked.unwrap_or_else(|_| {
                    tracing::warn!(tool = tool.name, "a permission check failed; asking a person");
                    Permission::Ask
                })
            }
        }
    }

    /// The call in its tool's words for people.
    async fn summarise(&self, Case { tool, call, .. }: &Case) -> Option<String> {
        let (sentence, cx) = (tool.effect.summary.clone()?, self.context(call, None));
        let Ok(sentence) =
            run::call(sentence, call.arguments.clone(), cx, self.limits.tool_timeout).await
        else {
            tracing::warn!(tool = tool.name, "a call's summary failed; showing only its arguments");
            return None;
        };
        let sentence = run::cut(sanitize(&sentence), run::BRIEF);
        Some(sentence.split_whitespace().collect::<Vec<_>>().join(" ")).filter(|it| !it.is_empty())
    }

    async fn ask_approval(&self, case: &mut Case, warning: Option<String>) -> Ruling {
        let summary = self.summarise(case).await;
        let text = approval_text(&case.call, summary.as_deref(), warning.as_deref());
        let kind = InteractionKind::Approval {
            tool: case.call.name.clone(),
            arguments: case.call.arguments.clone(),
            summary: summary.clone(),
            warning: warning.clone(),
        };
        match self.ask(case, text, kind).await {
            Ok(Reply::Approve) => case.approve(None, None, None),
            Ok(Reply::ApproveAs { by, reason, arguments }) => {
                case.approve(Some(by), reason, arguments)
            }
            Ok(Reply::Defer) if !case.tool.is_builtin() && self.can_park => {
                Ruling::Park { summary, warning, joins: None }
            }
            Ok(Reply::Deny { reason }) => {
                denied("denied", format!("A person denied the call. {reason}").trim_end())
            }
            Ok(_) => denied("cancelled", "The request for approval was closed without a decision."),
            Err(unanswered) => unanswered,
        }
    }

    async fn ask_question(&self, case: &Case) -> Ruling {
        let question =
            schema::parse::<Question>(&case.call.arguments).map_err(|_| "The question is invalid.");
        let (text, kind) = match question.and_then(Question::into_prompt) {
            Ok(prompt) => prompt,
            Err(problem) => return refused("invalid_arguments", problem),
        };
        match self.ask(case, text, kind).await {
            Ok(Reply::Answer(answer)) => {
                Ruling::Final(Verdict::Answer(CallEnd::ok(serde_json::json!(answer).to_string())))
            }
            Ok(_) => denied("cancelled", "The user did not answer the question."),
            Err(unanswered) => unanswered,
        }
    }

    /// An approval leaves the turn resting, for [`after_approval`](Self::after_approval) to end.
    async fn ask(&self, case: &Case, text: String, kind: InteractionKind) -> Result<Reply, Ruling> {
        self.pauses.begin().await;
        let reply = self.await_reply(case, text, kind).await;
        if !matches!(reply, Ok(Reply::Approve | Reply::ApproveAs { .. })) {
            self.pauses.end().await;
        }
        reply
    }

    async fn await_reply(
        &self,
        case: &Case,
        text: String,
        kind: InteractionKind,
    ) -> Result<Reply, Ruling> {
        let expiry = self.limits.prompt_expiry.unwrap_or(FOREVER);
        if !self.broker.has_renderer() {
            let connected = async {
                while !self.broker.has_renderer() {
                    tokio::time::sleep(RENDERER_POLL).await;
                }
            };
            let patience = case.renderer_patience.min(expiry);
            let _ = tokio::time::timeout(patience, connected).await;
        }
        let request =
            InteractionRequest { id: random_id(), origin: (*self.origin).clone(), text, kind };
        let terms = Terms {
            max_chars: self.limits.response_chars,
            arguments: Some((Arc::clone(&case.tool), self.limits.arguments)),
        };
        let Some(asked) = self.broker.ask(request.clone(), terms) else {
            if case.parks_unattended {
                return Ok(Reply::Defer);
            }
            self.outlast_shutdown().await;
            return Err(denied(
                "no_renderer",
                "The call needs a person, and nobody is there to ask.",
            ));
        };
        let mut shown = Shown { asked, reviewer: self, _wait: Wait::Prompt.begin() };
        self.show(Event::PromptOpened { request: Box::new(request) });
        let reply = tokio::time::timeout(expiry, shown.asked.reply()).await.ok();
        let reply = reply.or_else(|| shown.asked.expire());
        drop(shown);
        if reply == Some(Reply::Cancel) {
            if self.is_resumable {
                let _ =
                    tokio::time::timeout(SHUTDOWN_FOLLOWS_WITHIN, self.until_closing_or_rendered())
                        .await;
            }
            self.outlast_shutdown().await;
        }
        reply.ok_or_else(|| denied("expired", "Nobody answered in time, and the request expired."))
    }

    /// A host that is stopping often drops its renderer first, and the open prompts with it.
    async fn until_closing_or_rendered(&self) {
        loop {
            tokio::time::sleep(RENDERER_POLL).await;
            if self.closing.is_cancelled() || self.broker.has_renderer() {
                return;
            }
        }
    }

    /// A renderer that goes away in a shutdown hasn't said no. If the turn can resume, the review
    /// waits for the end of the grace period to stop it, and the prompt comes back later.
    async fn outlast_shutdown(&self) {
        if self.is_resumable && self.closing.is_cancelled() {
            std::future::pending().await
        }
    }

    /// Unless `wait` ends at once, the turn gives up its slot and its time limits stand still.
    pub(crate) async fn off_the_clock<T>(&self, wait: impl Future<Output = T>) -> T {
        let mut wait = Box::pin(wait);
        if let Ok(done) = tokio::time::timeout(BRIEF_WAIT, &mut wait).await {
            return done;
        }
        self.clock.pause();
        let done = wait.await;
        self.clock.run().await;
        done
    }
}

impl Case {
    fn approve(
        &mut self,
        by: Option<String>,
        reason: Option<String>,
        arguments: Option<Value>,
    ) -> Ruling {
        let changed = arguments.filter(|arguments| *arguments != self.call.arguments);
        // The warning was about the model's arguments.
        let warned = self.repeats_unknown && changed.is_none();
        let resolution = Resolution { approved: true, by, reason, time: time::now() };
        self.grant = Some(Grant {
            resolution,
            warned,
            changed: changed.is_some(),
            revision: self.tool.revision.clone(),
        });
        if let Some(arguments) = changed {
            self.call.arguments = arguments;
        }
        Ruling::Approved
    }
}

pub(crate) fn context(call: &ToolCall, origin: Arc<Origin>, grant: Option<&Grant>) -> ToolContext {
    ToolContext {
        approval: grant.map(|grant| grant.resolution.clone()),
        call_key: call.key().to_owned(),
        ..ToolContext::new(call.tool_key().to_owned(), origin)
    }
}

/// Tells the turn's watchers when its prompt closes, however it does.
struct Shown<'a> {
    asked: Asked,
    reviewer: &'a Reviewer,
    _wait: Timer,
}

impl Drop for Shown<'_> {
    fn drop(&mut self) {
        self.reviewer.show(Event::PromptClosed { id: self.asked.id().to_owned() });
    }
}

/// The one-line text of an approval prompt. Characters that the sanitiser would drop are written as
/// escapes, so that the person sees all of the arguments.
fn approval_text(call: &ToolCall, summary: Option<&str>, warning: Option<&str>) -> String {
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
    let summary = summary.map(|summary| format!("{summary} ")).unwrap_or_default();
    format!("{summary}Run {} with {arguments}?{warning}", call.name)
}

fn denied(code: &'static str, output: &str) -> Ruling {
    Ruling::Final(Verdict::Reject(CallEnd::new(CallStatus::Denied, code, output)))
}

fn refused(code: &'static str, output: &str) -> Ruling {
    Ruling::Final(Verdict::Reject(CallEnd::new(CallStatus::Refused, code, output)))
}
