//! An agent's feed: which conversations have changed, and which wait for a person.

use std::{
    collections::{BTreeSet, HashMap},
    sync::Arc,
};

use futures::{Stream, StreamExt, stream};
use tokio::time::{Instant, sleep_until};

use super::Agent;
use crate::{
    conversation::decisions,
    store::state::keys::{self, PARKED, PENDING},
    turn::{
        Services,
        watch::{Changes, pause_after},
    },
    types::{
        error::{Error, Result},
        feed::Activity,
        ids::AgentAddress,
    },
};

struct Watcher {
    services: Arc<Services>,
    agent: AgentAddress,
    changes: Arc<Changes>,
    /// What has changed and has yet to be told, which a failed read leaves for the next.
    untold: BTreeSet<String>,
    waiting: BTreeSet<String>,
    /// The names of each conversation's journals at the last look, by its path.
    journals: HashMap<String, Vec<String>>,
    /// When to look again without being woken.
    due: Option<Instant>,
}

impl Agent {
    /// Says which of its conversations have changed, for a list that keeps itself up to date.
    ///
    /// It begins with those that wait for a person. After that a conversation comes when it is
    /// created, renamed, archived, rewound or forgotten, when a turn starts or ends, and when it
    /// begins or ceases to wait. Changes that haven't been read yet merge into one. The stream ends
    /// when the runtime shuts down.
    ///
    /// Of other replicas' work it shows parked calls, and turns unless they ran between two of its
    /// looks at the store. It doesn't show their open prompts, new conversations, titles or
    /// archiving, and shows their rewinds only if those change `waiting`.
    ///
    /// ```
    /// # use futures::StreamExt;
    /// # use letta_agent::Agent;
    /// # async fn example(agent: Agent) -> letta_agent::Result<()> {
    /// let mut feed = agent.feed().await?;
    /// while let Some(activity) = feed.next().await {
    ///     if activity.waiting {
    ///         println!("{} needs you", activity.conversation);
    ///     }
    /// }
    /// # Ok(()) }
    /// ```
    pub async fn feed(&self) -> Result<impl Stream<Item = Activity> + Send + Unpin + use<>> {
        let services = Arc::clone(&self.inner.runtime.services);
        if services.tasks.closing.is_cancelled() {
            return Err(Error::shut_down());
        }
        let agent = self.inner.address.clone();
        let changes = services.activities.watch(&agent);
        let (untold, waiting, journals, due) = Default::default();
        let mut watcher = Watcher { services, agent, changes, untold, waiting, journals, due };
        let first = watcher.look().await?;
        let later = stream::unfold(watcher, |mut watcher| async move {
            let closing = watcher.services.tasks.closing.clone();
            let batch = closing.run_until_cancelled(watcher.next_batch()).await?;
            Some((stream::iter(batch), watcher))
        });
        Ok(Box::pin(stream::iter(first).chain(later.flatten())))
    }
}

impl Watcher {
    async fn next_batch(&mut self) -> Vec<Activity> {
        tokio::select! {
            () = self.changes.added() => {}
            () = sleep_until(self.due.unwrap_or_else(Instant::now)), if self.due.is_some() => {}
        }
        let began = Instant::now();
        self.look().await.unwrap_or_else(|error| {
            tracing::warn!(%error, "can't look at an agent's conversations this time");
            self.due = Some(Instant::now() + pause_after(began));
            Vec::new()
        })
    }

    async fn look(&mut self) -> Result<Vec<Activity>> {
        // Taken before the reads, so that a change during them comes again.
        self.untold.append(&mut self.changes.take());
        let began = Instant::now();
        if !self.services.state.is_shared() {
            self.due = None;
        } else if self.due.is_none_or(|due| due <= began) {
            self.look_elsewhere().await?;
            self.due = Some(Instant::now() + pause_after(began));
        }
        let Services { state, broker, .. } = &*self.services;
        let parked = decisions::pending(state, &PARKED.of_agent(&self.agent)).await?;
        let prompts = broker.open_requests().into_iter().map(|request| request.origin);
        let tenant = self.agent.tenant_key();
        let waiting: BTreeSet<_> = (parked.into_iter().map(|approval| approval.origin))
            .chain(prompts.filter(|from| from.agent == self.agent.id && from.tenant == tenant))
            .map(|origin| origin.conversation)
            .collect();
        self.untold.extend(waiting.symmetric_difference(&self.waiting).cloned());
        self.waiting = waiting;
        let describe = |key| Activity { waiting: self.waiting.contains(&key), conversation: key };
        Ok(std::mem::take(&mut self.untold).into_iter().map(describe).collect())
    }

    /// Other replicas' turns show as journals that come and go.
    async fn look_elsewhere(&mut self) -> Result<()> {
        let state = &self.services.state;
        let mut journals = HashMap::<_, Vec<_>>::new();
        for key in state.list(&PENDING.of_agent(&self.agent)).await? {
            if let Some(path) = key.conversation_path() {
                journals.entry(path.to_owned()).or_default().push(key.name().to_owned());
            }
        }
        let paths: BTreeSet<_> = journals.keys().chain(self.journals.keys()).collect();
        for path in paths {
            if journals.get(path) != self.journals.get(path) {
                let record = state.get(&keys::conversation_at(path)).await?;
                let record = record.filter(|record| !record.address.is_for_dreams());
                self.untold.extend(record.map(|record| record.address.key.to_string()));
            }
        }
        self.journals = journals;
        Ok(())
    }
}
