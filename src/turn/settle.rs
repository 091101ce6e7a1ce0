//! Makes a turn's end durable. A live turn and recovery take the same steps, each safe to repeat.

use std::{sync::Arc, time::Duration};

use futures::future::join_all;
use tracing::{Instrument, field::Empty};

use super::{
    ConversationLease, TurnQueue, queue::Admission, record::news_of, resume::RecoveryPlan,
};
use crate::{
    store::{
        memory::Owner,
        state::{
            cause::Cause,
            journal::{self, Entry, Mark, Queued, Recovery, TurnState},
            keys::{FAILED, INTENT_NAME, Key, PENDING, SETTLED, UNFINISHED},
            operating::HasFailed,
            records::{ConversationRecord, Settled},
        },
        transcript::TranscriptTurn,
    },
    types::{
        error::Result,
        event::Event,
        message::{CallStatus, Status, ToolCall},
        settings::Dreaming,
        time,
    },
    util::{boxed, sync::lock, telemetry},
    waiting::outbox,
};

/// How many journals are looked at side by side, so that their writes share the wait for the disk.
const RECOVERY_BATCH: usize = 16;

/// Who concludes a turn. Recovery may repeat steps that were taken before a crash.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Pass {
    First,
    Recovery,
}

impl TurnQueue {
    /// Settles or resumes the journals that no running turn looks after.
    #[boxed]
    pub(super) async fn recover<'a>(
        self: &'a Arc<Self>,
        owner: &'a ConversationLease,
        admission: &mut Admission,
    ) -> Result<()> {
        if !owner.has_orphans() {
            return Ok(());
        }
        let succeeded = owner.begin_recovery();
        let mut journals = self.orphans(owner).await?;
        journals.sort_by_key(|(queued, _)| queued.time);
        let (mut resumed, mut is_complete) = (Vec::new(), true);
        // Forgetting cancels the turns that are live, and so it does those that were cut off.
        let is_forgotten = owner.find_record().await.is_some_and(|record| record.forgetting);
        for (queued, mut entries) in journals {
            let unwritten = lock(&self.services.unwritten).get(&queued.id).cloned();
            if let Some(mark) = is_forgotten.then_some(Mark::Cancelled).or(unwritten) {
                let marks = vec![(0, mark)];
                entries.push(Entry::Progress { events: Vec::new(), starting: None, marks });
            }
            let has_outcome = self.settled(&queued.key).await?.is_some();
            match self.plan_recovery(owner, &queued, &entries).await? {
                RecoveryPlan::Resume(job) if !has_outcome => {
                    resumed.push(((queued, entries), *job))
                }
                RecoveryPlan::Leave if !has_outcome => is_complete = false,
                _ => self.recover_in_span(owner, &queued, &entries).await?,
            }
        }
        if is_complete {
            succeeded();
        }
        resumed.sort_by_key(|((queued, _), _)| queued.position);
        resumed.into_iter().for_each(|(journal, job)| self.resume(admission, owner, journal, job));
        Ok(())
    }

    async fn orphans(&self, owner: &ConversationLease) -> Result<Vec<(Queued, Vec<Entry>)>> {
        let mut keys = Vec::new();
        for key in self.services.state.list(&PENDING.of_conversation(&self.address)).await? {
            if key.name() != INTENT_NAME {
                keys.push(key);
            } else if owner.find_record().await.is_some() && !self.has_live_turns() {
                // The conversation has a record, so this intent is stale: either its creation
                // finished, or it is of a fork that was never recorded and is now abandoned.
                owner.lease().delete(&key).await?;
            }
        }
        if !keys.is_empty() {
            owner.expect_alarm();
        }
        let mut journals = Vec::new();
        for batch in keys.chunks(RECOVERY_BATCH) {
            // Wait for the whole batch before returning an error, so that no write lands later.
            for journal in
                join_all(batch.iter().map(|key| self.free_if_only_queued(owner, key))).await
            {
                journals.extend(journal?);
            }
        }
        Ok(journals)
    }

    async fn recover_in_span(
        &self,
        owner: &ConversationLease,
        queued: &Queued,
        entries: &[Entry],
    ) -> Result<()> {
        let record = owner.find_record().await;
        let span = tracing::info_span!(
            "recover_turn",
            otel.name = %format_args!("recover_turn {}", self.address.agent.id),
            gen_ai.agent.name = self.address.agent.id,
            gen_ai.agent.id = record.as_ref().map(|record| record.letta_agent.as_str()),
            gen_ai.conversation.id = record.as_ref().map(|record| record.letta_id.as_str()),
            "error.type" = Empty,
            otel.status_code = Empty,
        );
        let recovered = self.recover_turn(owner, queued, entries).instrument(span.clone()).await;
        recovered.inspect_err(|error| telemetry::record_error(&span, error.kind().code()))
    }

    /// Frees a turn that only waited in the queue. Any other is returned, to be settled in order.
    async fn free_if_only_queued(
        &self,
        owner: &ConversationLease,
        key: &Key<Entry>,
    ) -> Result<Option<(Queued, Vec<Entry>)>> {
        // Check for a live turn before reading its journal. A turn that is live now will either
        // settle itself or be noted as an orphan, so it is safe to skip.
        if self.is_live(key.name()) {
            return Ok(None);
        }
        let journal = journal::read(&self.services.state, key).await?;
        if let Some((queued, _)) =
            journal.as_ref().filter(|(queued, _)| queued.after_rewind.is_some())
            && owner.find_record().await.is_some_and(|record| queued.is_void(&record))
        {
            return owner.lease().delete(key).await.map(|()| None);
        }
        if let Some((queued, entries)) = &journal
            && entries.is_empty()
            && !queued.can_resume()
            && self.settled(&queued.key).await?.is_none()
        {
            return self.recover_in_span(owner, queued, entries).await.map(|()| None);
        }
        Ok(journal)
    }

    async fn recover_turn(
        &self,
        owner: &ConversationLease,
        queued: &Queued,
        entries: &[Entry],
    ) -> Result<()> {
        if let Some(settled) = self.settled(&queued.key).await? {
            return self.conclude(owner, queued, &settled, Pass::Recovery).await;
        }
        let mut entries = entries.to_vec();
        if let Some(job) = self.recovery_job.get() {
            let mut state = TurnState::of(queued, &entries);
            let ended = |call| Event::ToolResult { call: Box::new(call) };
            state.cut_off_calls().into_iter().for_each(|call| state.add(&ended(call)));
            let settled = self.ask_tools_about_unknown(&job, queued, &state).await;
            let events = settled.into_iter().map(ended).collect();
            entries.push(Entry::Progress { events, starting: None, marks: Vec::new() });
        }
        match journal::recover(queued, &entries, time::now()) {
            Recovery::NeverSent => self.free_key(owner, queued).await,
            Recovery::Interrupted { settled, cut_off } => {
                tracing::warn!(unknown_calls = cut_off.len(), "settling an interrupted turn");
                self.record_outcome(owner, queued, &settled).await?;
                let (agent, took) = (&self.address.agent.id, time::since(queued.time));
                telemetry::turn_ended(agent, settled.details.cause, &settled.outcome, took);
                for call in &cut_off {
                    self.services
                        .audit
                        .record(&self.address.agent.id, call, "crash", Duration::ZERO)
                        .await;
                }
                self.conclude(owner, queued, &settled, Pass::Recovery).await
            }
        }
    }

    pub(super) async fn mark_in_flight(
        &self,
        owner: &ConversationLease,
        queued: &Queued,
    ) -> Result<()> {
        let agent = owner.record().await?.letta_agent;
        let transcript = self.services.transcripts.of(self.address.path(), &agent);
        transcript.mark_in_flight(&queued.model, &in_flight(queued)).await
    }

    /// Stores the outcome under the turn's key. Once this has succeeded, recovery keeps that
    /// outcome and doesn't derive one from the journal.
    pub(super) async fn record_outcome(
        &self,
        owner: &ConversationLease,
        queued: &Queued,
        settled: &Settled,
    ) -> Result<()> {
        owner.lease().put(&SETTLED.of_turn(&self.address, &queued.key), settled).await
    }

    /// Carries a recorded outcome to everything that depends on it, and then drops the journal.
    #[boxed]
    pub(super) async fn conclude(
        &self,
        owner: &ConversationLease,
        queued: &Queued,
        settled: &Settled,
        pass: Pass,
    ) -> Result<()> {
        let (lease, outcome) = (owner.lease(), &settled.outcome);
        if let Some(record) = owner.find_record().await {
            let (mut turn, counts_steps) =
                (in_flight(queued), matches!(self.dreaming(), Dreaming::EverySteps(_)));
            let (index, is_shared) = (&self.services.index, self.services.state.is_shared());
            // The mark by which a failed turn is found comes before the record's word, and goes after it.
            let mark = FAILED.at(&self.address.path());
            let has_failed = outcome.error.is_some() && queued.cause != Cause::Dream;
            if has_failed && record.failed_turn.is_none() {
                lease.put(&mark, &HasFailed {}).await?;
            }
            let note = |record: &mut ConversationRecord| {
                record.failed_turn = has_failed.then(|| queued.key.clone());
                record.note_settled(queued, settled);
                if record.last_turn.as_ref() != Some(&turn.id) {
                    record.last_turn = (counts_steps || is_shared).then(|| turn.id.clone());
                    if counts_steps {
                        record.undreamt_steps =
                            record.undreamt_steps.saturating_add(outcome.usage.steps);
                    }
                }
            };
            owner.update_record(note).await?;
            if !has_failed && record.failed_turn.is_some() {
                lease.delete(&mark).await?;
            }
            turn.ended_call = news_of(&queued.cause).map(|call| super::rewound::brief(&call));
            turn.status = Some(outcome.status);
            turn.usage = Some(outcome.usage);
            turn.error = outcome.error.as_ref().map(ToString::to_string);
            turn.messages
                .extend(Some(outcome.message.clone()).filter(|reply| !reply.parts.is_empty()));
            let path = self.address.path();
            let previous = if is_shared { record.last_turn } else { index.last_turn(&path) };
            let transcript = self.services.transcripts.of(path.clone(), &record.letta_agent);
            let recorded = match pass {
                Pass::First => transcript.record(&queued.model, &turn).await,
                Pass::Recovery => transcript.record_once(&queued.model, &turn).await,
            };
            // A write that failed may have landed, and a recovered turn may have been there before.
            let is_appended = recorded.is_ok() && matches!(pass, Pass::First);
            index.add_turn(&path, previous.as_deref().filter(|_| is_appended), turn);
            recorded?;
            index.want_vectors(&Owner::Conversation(self.address.clone()));
            self.dream_after_steps(owner).await?;
        }
        let (services, tokens) = (&self.services, outcome.usage.total_tokens());
        services.charge(&settled.allowances, queued, tokens, true).await?;
        if !matches!(queued.cause, Cause::Task { .. } | Cause::Dream) {
            let (context, asked) = (&queued.context, || queued.asked());
            outbox::post(&services.backlog, &self.address, lease, context, asked, settled).await?;
        }
        // Nothing will run an approved call that its follow-up turn didn't, so the host must know.
        let approved_but_not_run = queued.cause.runs_approved_call()
            && outcome.tool_calls.first().is_none_or(|call| !call.status.may_take_effect());
        if outcome.status == Status::Interrupted && queued.cause != Cause::Dream
            || approved_but_not_run
        {
            lease
                .put(&UNFINISHED.of_turn(&self.address, &queued.key), &queued.unfinished(true))
                .await?;
        }
        if let Some(id) = queued.cause.approval() {
            self.services.backlog.unpark(lease, &self.address.agent, id).await?;
        }
        lock(&services.unwritten).remove(&queued.id);
        lease.delete(&PENDING.of_turn(&self.address, &queued.key)).await?;
        // A task that it waited for has an alarm, and can now be settled too.
        let is_cut_off = |call: &ToolCall| call.status == CallStatus::Unknown;
        if outcome.status == Status::Interrupted && outcome.tool_calls.iter().any(is_cut_off) {
            services.backlog.lanes.wake_all();
        }
        Ok(())
    }

    /// Ends a turn that never left the host.
    #[boxed]
    pub(super) async fn free_key(&self, owner: &ConversationLease, queued: &Queued) -> Result<()> {
        lock(&self.services.unwritten).remove(&queued.id);
        // The scheduler starts a follow-up turn again from its decision, which also gets it listed.
        // An inbox does the same.
        if queued.cause.approval().is_none()
            && !queued.cause.is_posted()
            && queued.cause != Cause::Dream
        {
            let key = UNFINISHED.of_turn(&self.address, &queued.key);
            owner.lease().put(&key, &queued.unfinished(false)).await?;
        }
        owner.lease().delete(&PENDING.of_turn(&self.address, &queued.key)).await
    }
}

/// The turn as a transcript has it before it ends.
fn in_flight(queued: &Queued) -> TranscriptTurn {
    TranscriptTurn {
        id: queued.id.as_str().to_owned(),
        ended_call: None,
        key: Some(queued.key.to_string()),
        status: None,
        error: None,
        usage: None,
        messages: Some(queued.message.clone())
            .filter(|said| !said.parts.is_empty())
            .into_iter()
            .collect(),
    }
}
