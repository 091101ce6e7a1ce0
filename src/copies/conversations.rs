//! Makes copies of conversations, and keeps what their turns add in the store.

use std::sync::Arc;

use super::{
    AgentCopy, Copies,
    shelf::{Shelved, with_files},
};
use crate::{
    letta::{
        Link,
        client::{LettaConversation, new_creation_tag},
        process::files::{Files, Log},
        protocol::message::LogMessage,
    },
    store::{
        context,
        state::{
            LeaseGuard,
            knowledge::ContextEntry,
            records::{Context, ConversationRecord},
        },
    },
    types::{
        error::Result,
        ids::{ConversationAddress, LettaConversationId},
    },
    util::sync::lock,
};

impl AgentCopy {
    /// `None` unless its server is private.
    pub(crate) async fn read_log(&self, id: &LettaConversationId) -> Result<Option<Log>> {
        let (id, secrets) = (id.clone(), self.link.secrets().to_vec());
        with_files(&self.link, move |files| Ok(files.read_log(&id)?.redacted(&secrets))).await
    }
}

impl Copies {
    /// A new conversation in Letta that holds these messages. Only a private server can be given any.
    pub(crate) async fn make_conversation(
        &self,
        copy: &AgentCopy,
        address: &ConversationAddress,
        messages: Vec<LogMessage>,
    ) -> Result<LettaConversation> {
        let made = copy.connection.create_conversation(copy.id(), &new_creation_tag()).await?;
        // It is given no text until it is noted, so a crash leaves none unaccounted for.
        self.note_conversation(copy, address, &made).await?;
        if !messages.is_empty() {
            if let Some(model) = &copy.agent.model {
                copy.connection.fit_window(&made, model).await?;
            }
            let id = made.id.clone();
            with_files(&copy.link, move |files| files.fill(&id, &messages)).await?;
        }
        Ok(made)
    }

    /// Notes that the server has this copy of the conversation, so that it is dropped once it is stale.
    pub(crate) async fn note_conversation(
        &self,
        copy: &AgentCopy,
        address: &ConversationAddress,
        found: &LettaConversation,
    ) -> Result<()> {
        let Some(created) = found.created() else { return Ok(()) };
        self.shelve(&copy.link, &Shelved { path: address.path(), id: found.id.clone(), created })
            .await
    }

    /// The same for the copy that the record names.
    pub(crate) async fn note_named(
        &self,
        copy: &AgentCopy,
        record: &ConversationRecord,
    ) -> Result<()> {
        match Shelved::of(record) {
            Some(named) => self.shelve(&copy.link, &named).await,
            None => Ok(()),
        }
    }

    /// Whether the server's conversation with the id and the time that the record names is another key's.
    /// Two servers can give out the same id in the same millisecond.
    pub(crate) async fn is_anothers(
        &self,
        copy: &AgentCopy,
        record: &ConversationRecord,
    ) -> Result<bool> {
        let Some(named) = Shelved::of(record) else { return Ok(false) };
        if self.shelved_conversations(&copy.link, &named.path).await?.contains(&named) {
            return Ok(false);
        }
        let all = self.shelved_conversations(&copy.link, &record.address.agent.path()).await?;
        Ok(all.iter().any(|other| (&other.id, other.created) == (&named.id, named.created)))
    }

    /// The private server of this runtime that has the copy that the record names.
    pub(crate) async fn holder_of(&self, record: &ConversationRecord) -> Result<Option<Arc<Link>>> {
        let Some(named) = Shelved::of(record) else { return Ok(None) };
        for link in self.links.all() {
            if self.shelved_conversations(link, &named.path).await?.contains(&named) {
                return Ok(Some(Arc::clone(link)));
            }
        }
        Ok(None)
    }

    /// Adds to a stored context what its copy has gained. It needs the copy's files, and not its server.
    ///
    /// Returns `false` if the store is now behind, since the copy is missing or has lost something.
    pub(crate) async fn keep_context(
        &self,
        lease: &LeaseGuard,
        record: &ConversationRecord,
    ) -> Result<bool> {
        let (Some(key), Some(named)) = (record.context_key(), Shelved::of(record)) else {
            return Ok(false);
        };
        // If a write fails, the next one compares the whole.
        let known = lock(&self.positions).remove(&named.proof_key());
        let (link, position) = match known {
            Some((link, position)) => (link, Some(position)),
            None => match self.holder_of(record).await? {
                Some(link) => (link, None),
                None => return Ok(false),
            },
        };
        let id = named.id.clone();
        let read_on =
            move |files: &Files| position.map_or(Ok(None), |from| files.read_log_from(&id, &from));
        let (new, end) = match with_files(&link, read_on).await?.flatten() {
            Some((mut new, end)) => {
                new.iter_mut().for_each(|message| message.redact(link.secrets()));
                (new, end)
            }
            None => {
                let Shelved { id, created, .. } = named.clone();
                let secrets = link.secrets().to_vec();
                let read = move |files: &Files| match files.is_reused(&id, created)? {
                    true => Ok(None),
                    false => Ok(Some(files.read_log(&id)?.redacted(&secrets))),
                };
                let log = with_files(&link, read).await?.flatten();
                let stored = context::read(&self.state, record).await?;
                let is_ahead = |log: &Log| {
                    !log.context.is_empty() && log.has_all(stored.as_deref().unwrap_or_default())
                };
                let Some(Log { context: mut messages, end, .. }) = log.filter(is_ahead) else {
                    return Ok(false);
                };
                match stored.filter(|stored| !stored.is_empty() && messages.starts_with(stored)) {
                    Some(stored) => (messages.split_off(stored.len()), end),
                    None => lease
                        .put(&key, &ContextEntry { messages })
                        .await
                        .map(|()| (Vec::new(), end))?,
                }
            }
        };
        if !new.is_empty() {
            lease.append(&key, &ContextEntry { messages: new }).await?;
        }
        lock(&self.positions).insert(named.proof_key(), (link, end));
        Ok(true)
    }

    /// Where the context of a new copy with these messages is kept.
    pub(crate) async fn new_context(
        &self,
        copy: &AgentCopy,
        lease: &LeaseGuard,
        address: &ConversationAddress,
        messages: Vec<LogMessage>,
    ) -> Result<Context> {
        match copy.is_private() {
            true => context::create(lease, address, messages).await,
            false => Ok(Context::InCopy),
        }
    }
}
