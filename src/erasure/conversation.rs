//! Blanks a text in all that is stored of one conversation, and makes its copy stale.

use serde::{Serialize, de::DeserializeOwned};

use super::{blank::Blank, text::Pass};
use crate::{
    conversation::restore,
    recall::remove_vectors,
    store::{
        context,
        memory::Versions,
        state::{
            LeaseGuard,
            keys::{
                ERRANDS, INBOX, INTENT_NAME, Key, PENDING, PROGRESS, RUNS, SETTLED, UNFINISHED,
            },
            knowledge::ContextEntry,
            records::{Context, ConversationRecord, Parked},
        },
    },
    tool::parking,
    turn::{ConversationLease, Mode},
    types::{
        error::Result,
        ids::ConversationAddress,
        message::{CallStatus, ToolCall},
    },
    util::{boxed, threads::blocking},
    waiting::{mailbox::LockedInbox, outbox},
};

/// More erasures than this are never under way in one agent at once, or else some are done twice.
const MAX_MARKS: usize = 8;

impl Pass<'_> {
    /// It is `Busy` while a turn runs. `mark` goes into the record once the conversation is done.
    pub(super) async fn blank_conversation(
        &mut self,
        address: &ConversationAddress,
        mark: &str,
    ) -> Result<()> {
        let queue = self.runtime.services.queue(address);
        let is_changed = queue.exclusive(Mode::Still, |owner| async move {
            let record = owner
                .find_record()
                .await
                .filter(|it| !it.forgetting && !it.erasures.iter().any(|it| it == mark));
            match record {
                Some(record) => self.blank_locked(&owner, record, mark).await,
                None => Ok(false),
            }
        });
        if is_changed.await? {
            queue.hub.reload(None);
        }
        Ok(())
    }

    #[boxed]
    async fn blank_locked(
        &mut self,
        owner: &ConversationLease,
        record: ConversationRecord,
        mark: &str,
    ) -> Result<bool> {
        let (runtime, eraser, lease) = (self.runtime, self.eraser.clone(), owner.lease());
        let (state, address) = (runtime.state(), &record.address);
        restore::take_in(runtime, &self.agent, owner, false).await?;
        self.guard_tools(owner, &record).await?;
        let record = owner.record().await?;
        let (stored, blank) = (context::read(state, &record).await?, eraser.clone());
        let (had_text, stored) = blocking(move || {
            let mut stored = stored;
            Ok((stored.blank(&blank), stored))
        })
        .await?;
        // A remote copy is kept if it is known not to have the text, since all that could stand in for
        // it is a recap. This comes first, as the next steps take away the sign that it has.
        let is_remote =
            runtime.copies.server_of(&self.agent.record(state).await?)?.files().is_none();
        if had_text || stored.is_none() || !is_remote {
            owner.update_record(ConversationRecord::disown_copy).await?;
        }
        match record.context_key().zip(stored) {
            Some((key, messages)) if had_text => {
                lease.put(&key, &ContextEntry { messages }).await?
            }
            Some(_) => {}
            // One that is damaged can't be blanked, and goes.
            None => owner.update_record(|record| record.context = Context::InCopy).await?,
        }
        context::delete_others(state, lease, &owner.record().await?).await?;

        let mut is_changed = had_text | self.blank_calls(owner, address).await?;
        for journals in [PENDING.of_conversation(address), PENDING.of_conversation(address).held()]
        {
            for key in state.list(&journals).await?.iter().filter(|key| key.name() != INTENT_NAME) {
                let mut entries = state.entries(key).await?;
                if entries.as_mut_slice().blank(&eraser) {
                    lease.put_all(key, &entries).await?;
                    is_changed = true;
                }
            }
        }
        lease.delete_all(&ERRANDS.of_conversation(address)).await?;
        // The inbox copies a turn's outcome for each input that was merged into it.
        let inbox = LockedInbox::lock(&runtime.services.backlog, &address.path()).await?;
        let outcomes = self.blank_below(lease, &SETTLED.of_conversation(address)).await?;
        inbox.release().await;
        let changed = outcomes
            + self.blank_below(lease, &UNFINISHED.of_conversation(address)).await?
            + self.blank_below(lease, &RUNS.of_conversation(address)).await?;
        let blank = eraser.clone();
        is_changed |= runtime
            .transcript(&record)
            .rewrite(move |turn| turn.blank(&blank), || lease.check())
            .await?;
        self.blank_inbox(&address.path()).await?;
        self.blank_outbox(&address.path()).await?;
        let mut notes = Versions::of_conversation(state, &address.path()).lock().await?;
        for (number, version) in self.blank_versions(&notes).await? {
            notes.rewrite(number, &version).await?;
        }
        notes.release().await;
        // Until the record changes, embeddings could be made again from the index's old text.
        let vectors = remove_vectors(state, &address.path()).await?;
        owner
            .update_record(|record| {
                is_changed |= record.blank(&eraser) || changed > 0;
                record.erasures.push(mark.to_owned());
                record.erasures.drain(..record.erasures.len().saturating_sub(MAX_MARKS));
            })
            .await?;
        runtime.services.index.forget(&address.path());
        vectors.release().await;
        if is_changed
            && !address.is_for_dreams()
            && !self.report.conversations.iter().any(|key| key == address.key.as_str())
        {
            self.report.conversations.push(address.key.to_string());
        }
        runtime.copies.drop_stale(address, Some(&owner.record().await?)).await?;
        Ok(is_changed)
    }

    /// A repeat of an unknown call is known by its arguments. Where those are about to change, the
    /// tool's next call has to be approved whatever its arguments.
    async fn guard_tools(
        &self,
        owner: &ConversationLease,
        record: &ConversationRecord,
    ) -> Result<()> {
        if record.unknown.is_empty() {
            return Ok(());
        }
        let transcript = self.runtime.transcript(record).read().await?.unwrap_or_default();
        let outcomes =
            self.runtime.state().get_all(&SETTLED.of_conversation(&record.address)).await?;
        let calls = transcript.messages().flat_map(|message| message.tool_calls());
        let calls = calls.chain(outcomes.iter().flat_map(|settled| &settled.outcome.tool_calls));
        let is_in_doubt = |call: &&ToolCall| {
            let fingerprint = call.fingerprint();
            record.unknown.iter().any(|entry| entry.ends_with(&fingerprint))
                && call.arguments.clone().blank(&self.eraser)
        };
        let calls =
            calls.chain(&record.untold).chain(&record.dropped_calls).chain(&record.completed);
        let entries: Vec<_> = calls.filter(is_in_doubt).map(ToolCall::tool_guard_entry).collect();
        owner
            .update_record(|record| {
                for entry in entries {
                    if !record.unknown.contains(&entry) {
                        record.unknown.push(entry);
                    }
                }
            })
            .await
    }

    async fn blank_calls(
        &mut self,
        owner: &ConversationLease,
        address: &ConversationAddress,
    ) -> Result<bool> {
        let (state, lease, mut is_changed) = (self.runtime.state(), owner.lease(), false);
        let (parked, decided) = self.calls.of(state, address).await?;
        let is_decided = |parked: &Parked| decided.iter().any(|it| it.parked.id == parked.id);
        for mut parked in parked.into_iter() {
            if !parked.blank(&self.eraser) {
                continue;
            }
            is_changed = true;
            if !parked.call.is_erased || parked.joins.is_some() || is_decided(&parked) {
                lease.put(&parking::key(&address.agent, &parked.id), &parked).await?;
                continue;
            }
            let output = Some("It was withdrawn, since some of it was erased.".to_owned());
            let call = ToolCall { status: CallStatus::Denied, output, ..parked.call };
            owner.update_record(|record| record.tell_later(&call)).await?;
            self.runtime.services.backlog.unpark(lease, &address.agent, &parked.id).await?;
            self.report.withdrawn.push(parked.id);
        }
        for mut decided in decided {
            if decided.blank(&self.eraser) {
                lease.put(&decided.parked.decision_key(), &decided).await?;
                is_changed = true;
            }
        }
        Ok(is_changed)
    }

    /// The conversation need not exist yet.
    pub(super) async fn blank_inbox(&mut self, path: &str) -> Result<()> {
        let inbox = LockedInbox::lock(&self.runtime.services.backlog, path).await?;
        let requests = INBOX.at(&format!("{path}/"));
        self.report.waiting += self.blank_below(&inbox.lease, &requests).await?
            + self.blank_below(&inbox.lease, &requests.held()).await?;
        self.blank_all(&inbox.lease, &[PROGRESS.at(path), PROGRESS.at(path).held()]).await?;
        inbox.release().await;
        Ok(())
    }

    async fn blank_outbox(&mut self, path: &str) -> Result<()> {
        let lease = outbox::lease(self.runtime.state(), path).await?;
        self.report.waiting +=
            self.blank_all(&lease, &outbox::keys_of(self.runtime.state(), path).await?).await?;
        lease.release().await;
        Ok(())
    }

    /// Returns how many records had the text.
    async fn blank_below<T: Blank + Serialize + DeserializeOwned>(
        &self,
        lease: &LeaseGuard,
        prefix: &Key<T>,
    ) -> Result<usize> {
        self.blank_all(lease, &self.runtime.state().list(prefix).await?).await
    }

    async fn blank_all<T: Blank + Serialize + DeserializeOwned>(
        &self,
        lease: &LeaseGuard,
        keys: &[Key<T>],
    ) -> Result<usize> {
        let mut changed = 0;
        for key in keys {
            let mut entries = self.runtime.state().entries(key).await?;
            if entries.blank(&self.eraser) {
                lease.put_all(key, &entries).await?;
                changed += 1;
            }
        }
        Ok(changed)
    }
}
