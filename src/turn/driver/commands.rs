//! Carries out the machine's commands.

use std::sync::atomic::Ordering;

use super::{Driver, unless};
use crate::{
    letta::protocol::command::Outbound,
    store::state::journal::Mark,
    turn::machine::Command,
    types::{error::Result, event::Event, outcome::Ending, time},
    util::boxed,
};

impl Driver {
    pub(super) async fn carry_out_commands(&mut self) {
        while let Some(command) = self.machine.next_command() {
            if let Err(error) = self.carry_out(command).await {
                self.stop_for(Ending::Interrupted(error));
            }
        }
        self.input.take_if(|_| !self.machine.may_send_again());
        self.recorder.publish();
        // On any other store, this runtime is the only one, and knows its own prompts.
        if self.queue.services.state.is_shared()
            && self.recorder.prompt != self.machine.state().prompt
        {
            self.machine.note(Mark::Prompt(self.recorder.prompt.clone()));
        }
        self.recorder.plan_checkpoint(&self.machine);
    }

    async fn carry_out(&mut self, command: Command) -> Result<()> {
        match command {
            Command::Deliver { client_id, what } => {
                if let Err(ending) = self.deliver(client_id, what).await {
                    self.machine.undelivered(ending);
                }
            }
            Command::SendAgain { pause, may_queue } => self.send_again(pause, may_queue).await?,
            Command::Send(outbound) => {
                if self.leads_to_next_step(&outbound) {
                    self.refresh_memory().await;
                }
                self.send(outbound).await?
            }
            Command::Emit(event) => {
                self.requests.note(&event);
                let is_compacted = matches!(event, Event::Compacted { .. });
                self.recorder.show(event);
                if is_compacted {
                    self.queue.dream_after_compaction(&self.recorder.owner).await;
                }
            }
            Command::Mark(_) => {}
            Command::Flush => self.flush(None).await?,
            Command::CheckBudgets => {
                self.check_budgets().await.unwrap_or_else(|ending| self.stop_for(ending));
            }
            Command::Review(review) => self.begin_review(review).await?,
            Command::DropReview => {
                // Another client answered the prompt, and the turn goes on.
                if self.review.take().is_some() && self.machine.ending().is_none() {
                    self.go_on().await.unwrap_or_else(|ending| self.stop_for(ending));
                }
            }
            Command::MarkStarted(call) => self.mark_started(call).await?,
            Command::Run(index, call) => self.run_tool(index, call),
            Command::Reconcile(index, call) => self.reconcile(index, call),
            Command::Follow(index, call) => self.follow(index, call),
            Command::Record { call, code } => self.record_call(call, code).await?,
            Command::SignalTools => {
                if let Some(caller) = &self.reviewer.caller {
                    caller
                        .will_resume
                        .store(self.machine.will_resume(time::now()), Ordering::SeqCst);
                }
                self.tools.clear();
            }
        }
        Ok(())
    }

    /// An approval does so only for a tool that Letta runs itself.
    fn leads_to_next_step(&self, outbound: &Outbound) -> bool {
        self.machine.ending().is_none()
            && match outbound {
                Outbound::CallResult { .. } | Outbound::Deny { .. } => true,
                Outbound::Approve { .. } | Outbound::ApproveWith { .. } => {
                    self.job.tools.iter().any(|tool| tool.is_builtin())
                }
                _ => false,
            }
    }

    /// The call has had its effect, so its result is sent whatever becomes of this.
    #[boxed]
    async fn refresh_memory(&mut self) {
        match unless(&mut self.stop, self.job.transport.refresh(&self.recorder.owner)).await {
            Ok(Ok(())) => {}
            Ok(Err(error)) => {
                tracing::warn!(kind = %error.kind(), "the model's next step may see an older memory")
            }
            Err(ending) => self.stop_for(ending),
        }
    }

    pub(super) async fn send(&mut self, outbound: Outbound) -> Result<()> {
        if outbound.has_pictures() {
            Box::pin(self.recorder.owner.update_record(|it| it.has_pictures = true)).await?;
        }
        // Everything but a call's result needs the lease, or it could disturb the next owner's
        // turn. A result only answers a request that Letta made to this connection.
        if !matches!(outbound, Outbound::CallResult { .. }) {
            self.recorder.owner.lease().check()?;
        }
        if let Some(channel) = &self.channel {
            channel.send(outbound);
        }
        Ok(())
    }

    pub(super) fn note_if_replaced(&mut self) {
        let is_replaced = self.recorder.guard.feed.feed().is_replaced.load(Ordering::SeqCst);
        if is_replaced && self.is_cancelled() && !self.machine.state().is_replaced {
            self.machine.note(Mark::Replaced);
        }
    }

    /// Makes the journal durable as far as it goes, with the key of a call that is about to start.
    pub(super) async fn flush(&mut self, starting: Option<String>) -> Result<()> {
        self.recorder.checkpoint_at = None;
        self.note_if_replaced();
        match self.machine.take_entry(starting) {
            Some(entry) => self.recorder.write(&mut self.machine, entry).await,
            None => Ok(()),
        }
    }
}
