//! Gets the conversation ready, and sends Letta an input with the notes that go with it.

use std::time::Duration;

use serde_json::Value;

use super::Driver;
use crate::{
    definition::notes,
    letta::protocol::{
        command::{Outbound, text_part},
        note,
        seal::Seal,
    },
    store::state::{
        cause::Cause,
        journal::Receipt,
        records::{ConversationRecord, Health},
    },
    tool::set::RegisteredTool,
    turn::{machine::Delivery, recap},
    types::{
        error::{ErrorKind, Result},
        message::ToolCall,
        outcome::Ending,
        time,
    },
};

fn reminder(text: &str) -> Value {
    text_part(&note::reminder(text))
}

impl Driver {
    pub(super) async fn deliver(
        &mut self,
        client_id: String,
        what: Delivery,
    ) -> Result<(), Ending> {
        if let Some(ending) = self.machine.ending() {
            return Err(ending.clone());
        }
        self.recorder.publish();
        if what == Delivery::InputInFork {
            let stuck = self.recorder.owner.update_record(|record| record.health = Health::Stuck);
            stuck.await.map_err(Ending::Interrupted)?;
        }
        let mut content = match what {
            Delivery::Nudge => vec![reminder(note::RESULT_MISSING)],
            _ => {
                let has_input = self.prepare().await?;
                self.content(has_input).await.map_err(Ending::Failed)?
            }
        };
        if let Some(ticket) = self.channel.as_ref().and_then(|channel| channel.ticket()) {
            let record = self.recorder.owner.record().await.map_err(Ending::Failed)?;
            self.seal(ticket, &record).apply(&mut content);
        }
        self.channel.iter_mut().for_each(|channel| channel.want_statuses(true));
        let transcript = (what == Delivery::Input).then_some(&self.queue);
        self.recorder.mark_sending(transcript).await.map_err(Ending::Interrupted)?;
        let tools = &self.job.tools;
        let (tools, builtins) = (tools.names(|_| true), tools.names(RegisteredTool::is_builtin));
        let input = Outbound::Input { client_id, content, tools, builtins, may_queue: false };
        self.send(input.clone()).await.map_err(Ending::Interrupted)?;
        self.input = Some(input);
        if let Some(id) = self.recorder.queued.cause.approval().filter(|_| what == Delivery::Input)
        {
            // The follow-up is sent, so free the call's slot: the model may ask for the same call
            // again in this turn. If this fails, settling the turn does it.
            let (queue, lease) = (&self.queue, self.recorder.owner.lease());
            if let Err(error) = queue.services.backlog.unpark(lease, &queue.address.agent, id).await
            {
                tracing::warn!(%error, "can't retire a decided call yet");
            }
        }
        Ok(())
    }

    pub(super) async fn send_again(&mut self, pause: Duration, queues: bool) -> Result<()> {
        if !pause.is_zero() {
            tokio::time::sleep(pause).await;
        }
        let Some(mut input) = self.input.clone() else { return Ok(()) };
        if let Outbound::Input { may_queue, .. } = &mut input {
            *may_queue = queues;
        }
        self.send(input).await
    }

    /// Opens a channel to Letta. It tries again after each disconnect, until it succeeds or the
    /// turn is stopped. Returns whether Letta has the turn's input from an earlier attempt.
    async fn prepare(&mut self) -> Result<bool, Ending> {
        (self.channel, self.step_guard) = Default::default();
        let (job, owner) = (&self.job, &self.recorder.owner);
        let (id, state) = (&self.recorder.queued.id, &self.recorder.state);
        let is_resumed = state.resumes > 0;
        if is_resumed {
            // Letta may be away for longer than a turn may be silent.
            self.reviewer.clock.progress(true);
        }
        let once = async || {
            let channel = job.transport.prepare(owner, &job.tools, &job.limits).await?;
            let may_have_it = is_resumed && state.is_sent;
            let has_input =
                may_have_it && job.transport.has_input(owner, id, state.was_answered()).await?;
            Result::<_>::Ok((channel, has_input))
        };
        let prepare = async {
            loop {
                match once().await {
                    Err(error) if error.kind() == ErrorKind::Disconnected => {
                        tokio::task::yield_now().await
                    }
                    prepared => return prepared,
                }
            }
        };
        let prepared = tokio::select! {
            biased;
            ending = &mut self.stop => return Err(ending),
            prepared = prepare => prepared,
        };
        if is_resumed {
            self.reviewer.clock.progress(false);
        }
        match prepared {
            Ok((channel, has_input)) => {
                self.machine.follow(channel.last_run());
                self.machine.set_guarded(self.channel.insert(channel).is_guarded());
                Ok(has_input)
            }
            Err(error) if is_resumed && error.is_retryable() => {
                self.lost_letta = Some(error.clone());
                Err(Ending::Interrupted(error))
            }
            // As after any other failed write, the turn goes on once the store works.
            Err(error) if is_resumed && error.kind() == ErrorKind::Store => {
                Err(Ending::Interrupted(error))
            }
            Err(error) => Err(Ending::Failed(error)),
        }
    }

    async fn content(&mut self, has_input: bool) -> Result<Vec<Value>> {
        let mut content = Vec::new();
        let ConversationRecord { untold, letta_id, restoring, .. } =
            self.recorder.owner.record().await?;
        // Recorded again, since getting ready may have moved the conversation to a fork.
        tracing::Span::current().record("gen_ai.conversation.id", letta_id.as_str());
        self.told = untold.iter().map(|call| call.key().to_owned()).collect();
        self.is_rebuilt |= restoring;
        if has_input {
            let mut content = vec![reminder(&notes::resumed(time::now()))];
            // Letta syncs nothing, so it may have lost even the calls that the model has seen.
            let seen: Vec<_> = self.calls_with(|receipt| receipt == Receipt::Had).collect();
            content.extend((!seen.is_empty()).then(|| reminder(&notes::made_before(&seen))));
            content.extend(self.earlier_calls(|receipt| receipt != Receipt::Had));
            content.extend(notes::tool_images(self.machine.unsent_images()));
            return Ok(content);
        }
        if self.channel.as_ref().is_some_and(|channel| channel.is_guarded()) {
            content.push(reminder(&notes::time(time::now())));
        }
        let recap = self.channel.as_mut().and_then(|channel| channel.take_recap());
        content.extend(recap.iter().flat_map(|it| recap::notes(it)).map(|note| reminder(&note)));
        if !untold.is_empty() {
            content.push(reminder(&notes::untold(&untold)));
        }
        if let Some(decided) = self.job.request.cause.decided() {
            let mut calls = self.recorder.state.tally.message.tool_calls();
            let ran = calls.find(|call| call.key() == decided.parked.call.key());
            content.push(reminder(&notes::decision(decided, ran.unwrap_or(&decided.parked.call))));
        }
        if self.recorder.state.steps > 0 {
            content.push(reminder(note::BEGUN_BEFORE));
            content.extend(self.earlier_calls(|_| true));
        }
        // History would take the user's own images for a tool's too, and hide them.
        if self.job.request.content.pieces.is_empty() {
            content.extend(notes::tool_images(self.machine.unsent_images()));
        }
        content
            .extend(self.job.request.content.result.iter().map(|_| reminder(note::RESULT_WANTED)));
        content.extend(self.job.request.parts());
        Ok(content)
    }

    fn seal(&self, ticket: String, record: &ConversationRecord) -> Seal {
        let own: Vec<_> = self.recorder.state.tally.message.tool_calls().collect();
        let cause = match &self.job.request.cause {
            Cause::Completion(call) => Some(&**call),
            _ => self.job.request.cause.decided().map(|decided| &decided.parked.call),
        };
        let cause = cause.filter(|cause| own.iter().all(|call| call.key() != cause.key()));
        Seal {
            ticket,
            turn: self.recorder.queued.id.to_string(),
            follows_failure: record.has_failed,
            calls: notes::endings(record.untold.iter().chain(cause).chain(own)),
            left_out: [record.left_out.clone(), self.machine.left_out()].concat(),
            ..Seal::default()
        }
    }

    fn earlier_calls(&self, is_wanted: fn(Receipt) -> bool) -> impl Iterator<Item = Value> {
        self.calls_with(is_wanted).map(|call| reminder(&notes::call(call)))
    }

    fn calls_with(&self, is_wanted: fn(Receipt) -> bool) -> impl Iterator<Item = &ToolCall> {
        let state = &self.recorder.state;
        let is_wanted =
            move |call: &&ToolCall| state.facts(call).is_some_and(|facts| is_wanted(facts.receipt));
        state.tally.message.tool_calls().filter(is_wanted)
    }
}
