//! Carries out the machine's commands.

use std::{
    sync::Arc,
    time::{Duration, SystemTime},
};

use futures::FutureExt;
use serde_json::Value;
use tokio::time::Instant;
use tracing::{Instrument, field::Empty};

use super::Driver;
use crate::{
    approval::parking,
    letta::protocol::{
        command::{Outbound, text_part},
        note,
    },
    store::state::records::{ConversationRecord, Health, Parked},
    tool::{
        run::{self, CallEnd},
        set::{Action, RegisteredTool},
    },
    turn::{
        machine::{CallIndex, Command, Delivery, Review, Verdict},
        notes,
        review::Ruling,
    },
    types::{
        error::{ErrorKind, Result},
        event::Event,
        message::{CallStatus, ToolCall},
        outcome::Ending,
        time::FOREVER,
    },
    util::sync::lock,
};

impl Driver {
    pub(super) async fn carry_out_commands(&mut self) {
        while let Some(command) = self.machine.next_command() {
            if let Err(error) = self.carry_out(command).await {
                self.stop_for(Ending::Interrupted(error));
            }
        }
        self.recorder.publish();
    }

    async fn carry_out(&mut self, command: Command) -> Result<()> {
        match command {
            Command::Deliver { client_id, what } => {
                if let Err(ending) = Box::pin(self.deliver(client_id, what)).await {
                    self.machine.undelivered(ending);
                }
            }
            Command::Send(outbound) => self.send(outbound)?,
            Command::Emit(event) => self.recorder.add(event),
            Command::Review(review) => {
                // A call that may wait for a person, or be parked, is journalled first.
                let is_allowed = self
                    .job
                    .tools
                    .get(&review.call.name)
                    .is_some_and(|tool| tool.is_always_allowed());
                if !is_allowed || review.repeats_unknown {
                    self.recorder.flush(None).await?;
                }
                self.begin_review(review);
            }
            Command::DropReview => {
                // Another client answered the prompt, and the turn goes on.
                if self.review.take().is_some() && self.machine.ending().is_none() {
                    self.resume_clock().await;
                }
            }
            Command::MarkStarted(call) => {
                // A memory tool has no effect outside Letta, and isn't among the turn's calls.
                if !note::is_hidden_tool(&call.name) {
                    self.recorder.flush(Some(call.key().to_owned())).await?;
                }
                // The store checked the lease for the write above, but the process may have been
                // paused since. Check it again before the tool starts.
                self.recorder.owner.lease().check()?;
                self.started_at.insert(call.key().to_owned(), Instant::now());
            }
            Command::Run(index, call) => self.run_tool(index, call),
            Command::Record { call, code } => Box::pin(self.record_call(call, code)).await?,
            Command::SignalTools => self.tools.clear(),
        }
        Ok(())
    }

    fn send(&self, outbound: Outbound) -> Result<()> {
        // Everything but a call's result needs the lease, or it could disturb the next owner's
        // turn. A result only answers a request that Letta made to this connection.
        if !matches!(outbound, Outbound::CallResult { .. }) {
            self.recorder.owner.lease().check()?;
        }
        self.channel.iter().for_each(|channel| channel.send(outbound.clone()));
        Ok(())
    }

    async fn resume_clock(&mut self) {
        // The wait for a slot can be long, and the watchers should know that the prompt is closed.
        self.recorder.publish();
        if self.reviewer.clock.is_paused() {
            tokio::select! {
                ending = &mut self.stop => self.stop_for(ending),
                () = self.reviewer.clock.run() => {}
            }
        }
    }

    pub(super) async fn checkpoint(&mut self) {
        if let Err(error) = self.recorder.flush(None).await {
            self.stop_for(Ending::Interrupted(error));
        }
    }

    async fn deliver(&mut self, client_id: String, what: Delivery) -> Result<(), Ending> {
        if let Some(ending) = self.machine.ending() {
            return Err(ending.clone());
        }
        self.recorder.publish();
        if what == Delivery::InputInFork {
            let stuck = self.recorder.owner.update_record(|record| record.health = Health::Stuck);
            stuck.await.map_err(Ending::Interrupted)?;
        }
        if what != Delivery::Nudge {
            self.prepare().await?;
        }
        let content = self.content(&what).await.map_err(Ending::Failed)?;
        self.channel.iter_mut().for_each(|channel| channel.want_statuses(true));
        let transcript = (what == Delivery::Input).then_some(&self.reviewer.queue);
        self.recorder.mark_sending(transcript).await.map_err(Ending::Interrupted)?;
        let tools = &self.job.tools;
        let (tools, builtins) = (tools.names(|_| true), tools.names(RegisteredTool::is_builtin));
        self.send(Outbound::Input { client_id, content, tools, builtins })
            .map_err(Ending::Interrupted)?;
        if let Some(id) = self.recorder.queued.approval.as_ref().filter(|_| what == Delivery::Input)
        {
            // The follow-up is sent, so free the call's slot: the model may ask for the same call
            // again in this turn. If this fails, settling the turn does it.
            let (queue, lease) = (&self.reviewer.queue, self.recorder.owner.lease());
            if let Err(error) =
                parking::retire(&queue.services.state, lease, &queue.address.agent, id).await
            {
                tracing::warn!(%error, "can't retire a decided call yet");
            }
        }
        Ok(())
    }

    /// Opens a channel to Letta. It tries again after each disconnect, until it succeeds or the
    /// turn is stopped.
    async fn prepare(&mut self) -> Result<(), Ending> {
        self.channel = None;
        let (job, owner) = (&self.job, &self.recorder.owner);
        let prepare = async {
            loop {
                match job.transport.prepare(owner, &job.tools, &job.limits).await {
                    Err(error) if error.kind() == ErrorKind::Disconnected => {
                        tokio::task::yield_now().await
                    }
                    prepared => return prepared,
                }
            }
        };
        tokio::select! {
            biased;
            ending = &mut self.stop => Err(ending),
            channel = prepare => {
                let channel = self.channel.insert(channel.map_err(Ending::Failed)?);
                self.machine.set_guarded(channel.is_guarded());
                Ok(())
            }
        }
    }

    async fn content(&mut self, what: &Delivery) -> Result<Vec<Value>> {
        let reminder = |text: &str| text_part(&note::reminder(text));
        if *what == Delivery::Nudge {
            return Ok(vec![reminder(notes::RESULT_MISSING)]);
        }
        let mut content = Vec::new();
        let ConversationRecord {
            untold, letta_id, refused_pictures, refused_input, restoring, ..
        } = self.recorder.owner.record().await?;
        // Recorded again, since getting ready may have moved the conversation to a fork.
        tracing::Span::current().record("gen_ai.conversation.id", letta_id.as_str());
        self.told = untold.iter().map(|call| call.key().to_owned()).collect();
        if self.channel.as_ref().is_some_and(|channel| channel.is_guarded()) {
            content.push(reminder(&notes::time(SystemTime::now())));
            content.extend(refused_pictures.then(|| reminder(&notes::pictures_refused())));
            content.extend(refused_input.then(|| reminder(&notes::input_refused())));
        }
        self.is_rebuilt |= restoring;
        let recap = self.channel.as_mut().and_then(|channel| channel.take_recap());
        content.extend(recap.as_deref().map(reminder));
        if !untold.is_empty() {
            content.push(reminder(&notes::untold(&untold)));
        }
        if let Some(decided) = self.job.request.decided() {
            let call =
                self.recorder.tally.message.tool_calls().next().unwrap_or(&decided.parked.call);
            content.push(reminder(&notes::decision(decided, call)));
        }
        content.extend(notes::tool_images(self.machine.unsent_images()));
        content.extend(self.job.request.result.iter().map(|_| reminder(notes::RESULT_WANTED)));
        content.extend(self.job.request.content());
        Ok(content)
    }

    fn begin_review(&mut self, review: Review) {
        let Some(tool) = self.job.tools.get(&review.call.name).cloned() else { return };
        let (reviewer, index, call) = (self.reviewer.clone(), review.index, review.call.clone());
        self.review =
            Some(async move { (index, call, reviewer.review(tool, review).await) }.boxed());
    }

    pub(super) async fn apply_ruling(
        &mut self,
        index: CallIndex,
        call: ToolCall,
        ruling: Result<Ruling>,
    ) {
        let verdict = match ruling {
            Ok(Ruling::Final(verdict)) => Ok(verdict),
            Ok(Ruling::Park { warning }) => self.park(call, warning).await,
            Err(error) => Err(error),
        };
        match verdict {
            Ok(verdict) => self.machine.reviewed(index, verdict),
            Err(error) => self.stop_for(Ending::Interrupted(error)),
        }
    }

    async fn park(&mut self, call: ToolCall, warning: Option<String>) -> Result<Verdict> {
        let (address, now) = (&self.reviewer.queue.address, SystemTime::now());
        let parked = Parked {
            id: parking::new_id(address, &call),
            address: address.clone(),
            origin: (*self.reviewer.origin).clone(),
            revision: self.job.tools.get(&call.name).and_then(|tool| tool.revision.clone()),
            call,
            warning,
            only_tools: self.job.request.allowed_tools().map(<[_]>::to_vec),
            max_steps: self.job.request.caps.steps,
            max_tokens: self.job.request.caps.tokens,
            time: now,
            expires: self.job.limits.parked_expiry.map(|expiry| now + expiry.min(FOREVER)),
        };
        self.recorder.owner.lease().put(&parking::key(&address.agent, &parked.id), &parked).await?;
        if let Some(definition) = &self.job.definition {
            self.reviewer.queue.services.schedule(definition, &parked, false);
        }
        Ok(Verdict::Parked { id: parked.id })
    }

    fn run_tool(&mut self, index: CallIndex, call: ToolCall) {
        let action = self.job.tools.get(&call.name).map(|tool| &tool.action);
        let Some(Action::Host { handler, timeout }) = action else {
            let end = CallEnd::new(
                CallStatus::Refused,
                "not_a_host_tool",
                "The application can't run this tool.",
            );
            return self.machine.ran(index, end);
        };
        let span = tracing::info_span!(
            "execute_tool",
            otel.name = %format_args!("execute_tool {}", call.name),
            gen_ai.operation.name = "execute_tool",
            gen_ai.tool.name = call.name,
            gen_ai.tool.call.id = call.id,
            "error.type" = Empty,
        );
        let (cx, deadline) =
            (self.reviewer.context(&call), timeout.unwrap_or(self.job.limits.tool_timeout));
        let (images, limits) = (Arc::clone(&cx.images), self.job.limits.clone());
        let running = run::call(Arc::clone(handler), call.arguments, cx, deadline);
        let ended = running.map(move |result| {
            let end = CallEnd::from(result).with_images(&lock(&images), &limits);
            if end.status != CallStatus::Succeeded {
                tracing::Span::current().record("error.type", end.code);
            }
            (index, end)
        });
        self.tools.push(ended.instrument(span).boxed());
    }

    /// Journals and audits a call's result. The result is durable before the model or a watcher
    /// hears of it.
    async fn record_call(&mut self, call: ToolCall, code: &'static str) -> Result<()> {
        let took =
            self.started_at.remove(call.key()).map_or(Duration::ZERO, |start| start.elapsed());
        let mut journalled = Ok(());
        if !note::is_hidden_tool(&call.name) {
            self.recorder.add(Event::ToolResult { call: Box::new(call.clone()) });
            journalled = self.recorder.flush(None).await;
        }
        let queue = &self.reviewer.queue;
        queue.services.audit.record(&queue.address.agent.id, &call, code, took).await;
        journalled
    }
}
