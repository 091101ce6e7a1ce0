//! Gets the conversation ready, and sends Letta an input with the notes that go with it.

use std::time::{Duration, SystemTime};

use super::Driver;
use crate::{
    definition::notes::{self, Note},
    letta::protocol::{command::Outbound, seal::Seal},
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
        let has_input = what != Delivery::Nudge && self.prepare().await?;
        let record = self.recorder.owner.record().await.map_err(Ending::Failed)?;
        // Recorded again, since getting ready may have moved the conversation to a fork.
        tracing::Span::current().record("gen_ai.conversation.id", record.letta_id.as_str());
        if what != Delivery::Nudge {
            self.told = record.untold.iter().map(|call| call.key().to_owned()).collect();
            self.is_rebuilt |= record.restoring;
        }
        let recap = self.channel.as_mut().and_then(|channel| channel.take_recap());
        let notes = match what {
            Delivery::Nudge => vec![Note::ResultMissing],
            _ if has_input => self.notes_to_go_on(time::now()),
            _ => self.notes_to_begin(&record, recap),
        };
        let mut content = notes::render(&notes);
        if let Some(ticket) = self.channel.as_ref().and_then(|channel| channel.ticket()) {
            let seal = Seal {
                ticket,
                turn: self.recorder.queued.id.to_string(),
                follows_failure: record.has_failed,
                calls: notes::endings(&notes),
                left_out: [record.left_out.clone(), self.machine.left_out()].concat(),
                ..Seal::default()
            };
            seal.apply(&mut content);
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

    fn notes_to_begin<'a>(
        &'a self,
        record: &'a ConversationRecord,
        recap: Option<String>,
    ) -> Vec<Note<'a>> {
        let (cause, content) = (&self.job.request.cause, &self.job.request.content);
        let mut notes = Vec::from_iter(
            self.channel.iter().filter(|it| it.is_guarded()).map(|_| Note::SentAt(time::now())),
        );
        notes.extend(recap.iter().flat_map(|it| recap::parts(it)).map(Note::Recap));
        notes.push(Note::Untold(&record.untold));
        if let Some(decided) = cause.decided() {
            let parked = &decided.parked.call;
            let ran = self.recorder.state.calls().find(|call| call.key() == parked.key());
            notes.push(Note::Decision(decided, ran.unwrap_or(parked)));
        }
        if self.recorder.state.steps > 0 {
            notes.push(Note::BegunBefore);
            notes.extend(self.calls_with(|_| true).map(Note::Call));
        }
        // History would take the user's own images for a tool's too, and hide them.
        if content.pieces.is_empty() {
            notes.push(self.unsent_images());
        }
        notes.extend(content.result.as_ref().map(|_| Note::ResultWanted));
        match cause {
            Cause::Completion(call) => notes.push(Note::Completion(call)),
            _ if content.is_event => notes.push(Note::Event(content.joined_text())),
            _ => notes.extend(content.visible().map(Note::Said)),
        }
        notes
    }

    fn notes_to_go_on(&self, now: SystemTime) -> Vec<Note<'_>> {
        // Letta syncs nothing, so it may have lost even the calls that the model has seen.
        let seen = self.calls_with(|receipt| receipt == Receipt::Had).collect();
        let mut notes = vec![Note::Resumed(now), Note::MadeBefore(seen)];
        notes.extend(self.calls_with(|receipt| receipt != Receipt::Had).map(Note::Call));
        notes.push(self.unsent_images());
        notes
    }

    /// The images of the calls that ran before the input, and so have no result in Letta.
    fn unsent_images(&self) -> Note<'_> {
        Note::ToolImages(self.machine.unsent_images().collect())
    }

    fn calls_with(&self, is_wanted: fn(Receipt) -> bool) -> impl Iterator<Item = &ToolCall> {
        let state = &self.recorder.state;
        state.calls().filter(move |call| state.facts(call).is_some_and(|it| is_wanted(it.receipt)))
    }
}
