//! Puts turns that were cut off back in their conversation's queue.

use std::sync::Arc;

use futures::{FutureExt, future::BoxFuture};
use tracing::Instrument;

use super::{
    ConversationLease, Job, TurnQueue,
    driver::{self, Ticket},
    queue::Admission,
};
use crate::{
    definition::request::TurnRequest,
    store::state::journal::{Entry, Queued, TurnState},
    types::time,
    util::sync::lock,
};

/// What recovery does about a journal with no outcome.
pub(super) enum Prospect {
    Settle,
    /// It could resume, but no definition is at hand.
    Leave,
    Resume(Box<(Job, TurnState)>),
}

impl TurnQueue {
    pub(super) fn template(&self) -> Option<Job> {
        lock(&self.template).clone()
    }

    pub(super) async fn prospect(
        &self,
        owner: &ConversationLease,
        queued: &Queued,
        entries: &[Entry],
    ) -> Prospect {
        let state = TurnState::of(queued, entries);
        if !queued.may_resume(&state, time::now()) || owner.record().await.is_err() {
            return Prospect::Settle;
        }
        let Some(template) = self.template() else { return Prospect::Leave };
        match TurnRequest::from_journal(queued) {
            Ok(mut request) if template.max_resumes() > 0 => {
                request.bounds.max_tokens =
                    request.bounds.max_tokens.into_iter().chain(state.token_cap).min();
                let tools = request.remaining_tools(&template.tools);
                Prospect::Resume(Box::new((Job { request, tools, ..template }, state)))
            }
            _ => Prospect::Settle,
        }
    }

    pub(super) fn resume(
        self: &Arc<Self>,
        admission: &mut Admission,
        owner: &ConversationLease,
        (queued, entries): (Queued, Vec<Entry>),
        (job, state): (Job, TurnState),
    ) {
        admission.position = admission.position.max(queued.position);
        if let Some((definition, decided)) =
            job.definition.as_ref().zip(job.request.cause.decided())
        {
            // Calls of other conversations may have joined the one that it follows up.
            self.services.schedule(definition, &decided.parked, true);
        }
        let (span, place) =
            (self.span(&job), Arc::clone(&self.services.places).try_acquire_owned());
        let mut ticket = self.enqueue(admission, owner.clone(), job, Arc::new(queued), place.ok());
        ticket.recovered = Some(state);
        // A handle that joins gets the turn's events from its start.
        ticket.feed.push(entries.into_iter().flat_map(|entry| match entry {
            Entry::Progress { events, .. } => events,
            Entry::Queued(_) | Entry::Sending => Vec::new(),
        }));
        self.services.tasks.spawn_while_closing(run(ticket).instrument(span));
    }
}

/// Boxed, since a turn that runs can set off a recovery that resumes others.
fn run(ticket: Box<Ticket>) -> BoxFuture<'static, ()> {
    driver::run(ticket).boxed()
}
