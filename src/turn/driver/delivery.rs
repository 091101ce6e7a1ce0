//! Gets the conversation ready, and sends Letta an input with the notes that go with it.

use std::time::Duration;

use super::{Driver, unless};
use crate::{
    definition::request::Content,
    letta::protocol::command::Outbound,
    store::state::{journal::Entry, records::Health},
    tool::set::RegisteredTool,
    turn::{
        ModelChoice,
        machine::{Delivery, Prepared},
    },
    types::{
        error::{ErrorKind, Result},
        outcome::Ending,
        time,
    },
    util::boxed,
};

/// How many turns back a replaced input is looked for. Follow-ups can come between it and the next.
const REPLACED_DEPTH: usize = 10;

impl Driver {
    #[boxed]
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
        let choice = match what {
            Delivery::Nudge => None,
            _ => Some(self.choose_model().await?),
        };
        self.check_budgets().await?;
        let (has_input, replaced) = match choice {
            Some(choice) => {
                self.note_erasures().await;
                let prepared = self.prepare(&choice).await?;
                self.keep_requests().await;
                prepared
            }
            None => Default::default(),
        };
        let record = self.recorder.owner.record().await.map_err(Ending::Failed)?;
        // Recorded again, since getting ready may have moved the conversation to a fork.
        tracing::Span::current().record("gen_ai.conversation.id", record.letta_id.as_str());
        let recap = self.channel.as_mut().and_then(|channel| channel.take_recap());
        let ticket = self.channel.as_ref().and_then(|channel| channel.ticket());
        let (mut recalled, queued) = (None, &self.recorder.queued);
        let recalls = self.job.definition.iter().any(|it| it.0.recalls > 0);
        if recalls
            && !has_input
            && what != Delivery::Nudge
            && let Some(input) = queued.asked().input
        {
            let (owner, input) = (&self.recorder.owner, input.text());
            recalled = unless(&mut self.stop, self.job.transport.recall(owner, &input)).await?;
        }
        let prepared =
            Prepared { record, has_input, replaced, recap, recalled, ticket, now: time::now() };
        let content = self.machine.compose(&what, &prepared);
        self.channel.iter_mut().for_each(|channel| channel.want_statuses(true));
        self.recorder
            .write(&mut self.machine, Entry::Sending)
            .await
            .map_err(Ending::Interrupted)?;
        if what == Delivery::Input
            && !content.is_empty()
            && let Err(error) =
                self.queue.mark_in_flight(&self.recorder.owner, &self.recorder.queued).await
        {
            tracing::warn!(%error, "can't note a turn as in flight");
        }
        let tools = &self.job.tools;
        let (tools, builtins) = (tools.names(|_| true), tools.names(RegisteredTool::is_builtin));
        let input = Outbound::Input { client_id, content, tools, builtins, may_queue: false };
        self.send(input.clone()).await.map_err(Ending::Interrupted)?;
        let model = self.channel.as_ref().and_then(|channel| channel.model());
        self.requests.begin_attempt(model.unwrap_or_else(|| self.job.model.clone()));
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

    #[boxed]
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
    /// turn is stopped. Returns whether Letta has the turn's input from an earlier attempt, and the
    /// replaced inputs that it lacks.
    async fn prepare(&mut self, choice: &ModelChoice) -> Result<(bool, Vec<Content>), Ending> {
        let _kept_until_prepared = (self.channel.take(), self.last_channel.take());
        self.step_guard = Default::default();
        let (job, owner) = (&self.job, &self.recorder.owner);
        let (id, state) = (&self.recorder.queued.id, self.machine.state());
        let is_resumed = state.resumes > 0;
        let resumed = is_resumed.then_some(self.recorder.queued.time);
        if is_resumed {
            // Letta may be away for longer than a turn may be silent.
            self.reviewer.clock.progress(true);
        }
        let once = async || {
            let channel =
                job.transport.prepare(owner, &job.tools, &job.limits, choice, resumed).await?;
            let may_have_it = is_resumed && state.is_sent;
            let has_input =
                may_have_it && job.transport.has_input(owner, id, 1, state.was_answered()).await?;
            let mut replaced = Vec::new();
            if job.request.cause.brings_replaced() && !has_input {
                for input in owner.record().await?.replaced.iter().rev() {
                    match job.transport.has_input(owner, &input.turn, REPLACED_DEPTH, false).await?
                    {
                        true if input.has_earlier => break,
                        true => {}
                        false => {
                            drop(replaced.splice(..0, serde_json::from_str(&input.content).ok()))
                        }
                    }
                }
            }
            Result::<_>::Ok((channel, (has_input, replaced)))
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
        let prepared = unless(&mut self.stop, prepare).await?;
        if is_resumed {
            self.reviewer.clock.progress(false);
        }
        match prepared {
            Ok((channel, found)) => {
                self.machine.set_answering(channel.model());
                self.machine.note_last_run(channel.last_run());
                self.machine.set_guarded(self.channel.insert(channel).is_guarded());
                Ok(found)
            }
            Err(error) => Err(self.machine.not_prepared(error)),
        }
    }
}
