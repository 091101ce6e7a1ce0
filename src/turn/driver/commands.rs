//! Carries out the machine's commands.

use std::sync::atomic::Ordering;

use super::Driver;
use crate::{
    letta::protocol::command::Outbound,
    turn::machine::Command,
    types::{error::Result, outcome::Ending},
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
    }

    async fn carry_out(&mut self, command: Command) -> Result<()> {
        match command {
            Command::Deliver { client_id, what } => {
                if let Err(ending) = Box::pin(self.deliver(client_id, what)).await {
                    self.machine.undelivered(ending);
                }
            }
            Command::SendAgain { pause, may_queue } => {
                Box::pin(self.send_again(pause, may_queue)).await?
            }
            Command::Send(outbound) => self.send(outbound).await?,
            Command::Emit(event) => self.recorder.add(event),
            Command::Mark(mark) => self.recorder.mark(mark),
            Command::Review(review) => Box::pin(self.begin_review(review)).await?,
            Command::DropReview => {
                // Another client answered the prompt, and the turn goes on.
                if self.review.take().is_some() && self.machine.ending().is_none() {
                    self.resume_clock().await;
                }
            }
            Command::MarkStarted(call) => Box::pin(self.mark_started(call)).await?,
            Command::Run(index, call) => self.run_tool(index, call),
            Command::Reconcile(index, call) => self.reconcile(index, call),
            Command::Follow(index, call) => self.follow(index, call),
            Command::Record { call, code } => Box::pin(self.record_call(call, code)).await?,
            Command::SignalTools => {
                if let Some(caller) = &self.reviewer.caller {
                    let is_cut_off = matches!(self.machine.ending(), Some(Ending::Interrupted(_)));
                    caller.will_resume.store(is_cut_off && self.may_resume(), Ordering::SeqCst);
                }
                self.tools.clear();
            }
        }
        Ok(())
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

    pub(super) async fn resume_clock(&mut self) {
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
}
