//! Calls for a dream when a conversation has had enough steps, or has been compacted.

use super::{ConversationLease, TurnQueue};
use crate::{
    types::{error::Result, ids::random_id, settings::Dreaming},
    util::boxed,
    waiting::alarm::Alarm,
};

/// Begins the name of an alarm that calls for a dream.
pub(crate) const ALARM: &str = "dream-";

impl TurnQueue {
    pub(super) fn dreaming(&self) -> Dreaming {
        let definition = self.recovery_job.get().and_then(|job| job.definition);
        definition
            .filter(|_| !self.address.is_for_dreams())
            .map_or(Dreaming::Off, |it| it.0.dreaming)
    }

    /// Once the transcript has a turn that has ended. It is safe to repeat.
    pub(super) async fn dream_after_steps(&self, owner: &ConversationLease) -> Result<()> {
        let steps = owner.find_record().await.map_or(0, |record| record.undreamt_steps);
        if matches!(self.dreaming(), Dreaming::EverySteps(every) if steps >= every.into()) {
            self.call_for_dream(owner).await?;
            owner.update_record(|record| record.undreamt_steps = 0).await?;
        }
        Ok(())
    }

    /// A failure is only logged, since the next dream reads the same turns.
    #[boxed]
    pub(crate) async fn dream_after_compaction(&self, owner: &ConversationLease) {
        if self.dreaming() == Dreaming::OnCompaction
            && let Err(error) = self.call_for_dream(owner).await
        {
            tracing::warn!(%error, "no dream follows this compaction");
        }
    }

    /// Each alarm has a name of its own, so that removing one that is answered loses no later one.
    async fn call_for_dream(&self, owner: &ConversationLease) -> Result<()> {
        let alarm = Alarm {
            name: format!("{ALARM}{}", random_id()),
            ..Alarm::of_journals(&self.address.path())
        };
        self.services.backlog.set_alarm(owner.lease(), alarm).await
    }
}
