//! Tells whether a model is behind a gateway, and refuses tools where it isn't.
//!
//! It goes by Letta's records of its providers, whoever wrote them. A connection keeps the last that
//! it saw, which is enough to open an agent or begin a turn. For a step with calls they are read again,
//! with the model that Letta has for the conversation, since another client can change either.

use serde::Deserialize;
use serde_json::{Value, json};

use super::{
    Link,
    connection::Connection,
    protocol::{Guard, catalog::KnownProvider, command::Scope, detour::Detour},
};
use crate::{
    types::error::{Error, ErrorKind, Result},
    util::{boxed, sync::lock, threads::blocking},
};

/// Where Letta keeps its providers, below its backend's directory.
pub(crate) const PROVIDERS_FILE: &str = "providers/auth.json";

/// How often a step's check is made, while Letta doesn't answer it in time.
const CHECK_ATTEMPTS: u32 = 3;

/// What Letta has stored for a provider.
#[derive(Clone, Debug)]
pub(super) struct ProviderRecord {
    name: String,
    /// `None` if Letta goes direct.
    pub detour: Option<Detour>,
}

impl ProviderRecord {
    fn new(name: &str, auth_type: &Value, url: &Value) -> Self {
        // A login keeps the URL of the key before it, and may bring one of its own that wins.
        let url = url.as_str().filter(|_| auth_type != "oauth");
        Self {
            name: name.to_owned(),
            detour: url.and_then(Detour::parse).map(|(detour, _)| detour),
        }
    }
}

impl Connection {
    /// Reads Letta's records of its providers again.
    #[boxed]
    pub(super) async fn read_providers(&self) -> Result<()> {
        let records = match self.own_home.get().cloned() {
            // Letta's list leaves out the key of a provider that it also has a login for, as xAI.
            Some(home) => {
                let file = blocking(move || home.backend()?.read(PROVIDERS_FILE)).await?;
                let file: Value =
                    serde_json::from_slice(&file.unwrap_or_default()).unwrap_or_default();
                let stored = file["providers"].as_object().into_iter().flatten();
                stored
                    .map(|(name, it)| {
                        ProviderRecord::new(name, &it["auth"]["type"], &it["base_url"])
                    })
                    .collect()
            }
            None => self.list_providers().await?,
        };
        *lock(&self.providers) = records;
        Ok(())
    }

    async fn list_providers(&self) -> Result<Vec<ProviderRecord>> {
        #[derive(Default, Deserialize)]
        struct Listed {
            providers: Vec<Entry>,
        }
        #[derive(Deserialize)]
        struct Entry {
            #[serde(default)]
            connected_providers: Vec<Value>,
        }
        let list = json!({"type": "list_connect_providers", "target": "local"});
        let listed = match self.request_text(list).await {
            Err(error) if error.is_refusal() => Listed::default(),
            text => serde_json::from_str(&text?).unwrap_or_default(),
        };
        let connected = listed.providers.iter().flat_map(|entry| &entry.connected_providers);
        let record = |it: &Value| {
            Some(ProviderRecord::new(
                it["provider_name"].as_str()?,
                &it["auth_type"],
                &it["base_url"],
            ))
        };
        Ok(connected.filter_map(record).collect())
    }

    /// The record that Letta uses for a provider.
    pub(super) fn record_of(&self, known: &KnownProvider) -> Option<ProviderRecord> {
        let records = lock(&self.providers);
        let named = |name: &&str| records.iter().find(|record| record.name == *name);
        known.record_names().iter().find_map(named).cloned()
    }

    /// The way to the gateway that a model is behind.
    pub(crate) fn detour_for(&self, model: &str) -> Option<Detour> {
        let known = KnownProvider::of_model(model)?;
        if let Some(twin) = known.twin() {
            self.record_of(twin)?.detour?;
        }
        self.record_of(known)?.detour
    }

    /// The same as it is now.
    pub(crate) async fn is_guarded(&self, model: &str) -> Result<bool> {
        self.read_providers().await?;
        Ok(self.detour_for(model).is_some())
    }

    /// Whether the model that answers in a conversation now is behind a gateway.
    pub(crate) async fn check_guard(&self, scope: &Scope) -> Guard {
        match check(|| self.confirm_guard(scope)).await {
            Guard::Unproven(_) | Guard::Unanswered(_) if !self.is_open() => Guard::LettaIsLost,
            guard => guard,
        }
    }

    async fn confirm_guard(&self, scope: &Scope) -> Result<()> {
        let (agent, conversation, ()) = futures::try_join!(
            self.retrieve_agent(&scope.agent_id),
            self.retrieve_conversation(&scope.agent_id, &scope.conversation_id),
            self.read_providers(),
        )?;
        let model = conversation.model.or(agent.model).unwrap_or_default();
        self.detour_for(&model).map(drop).ok_or_else(|| self.unguarded(&model))
    }

    fn unguarded(&self, model: &str) -> Error {
        let way_out = match (KnownProvider::of_model(model), self.own_home.get()) {
            (None, _) => "The gateway doesn't know its provider, so choose a model of another",
            (_, Some(_)) => {
                "Give its provider an API key, not a login, through `RuntimeBuilder::provider` or the \
                 environment, and start again (the log says if the gateway can't reach it)"
            }
            (_, None) => {
                "Use a private server, or run `letta-agent-gateway` beside this one and connect the \
                 provider with `Provider::through_gateway`"
            }
        };
        let message = format!(
            "the model {model:?} is not behind the gateway, so a tool could get arguments that it \
             never finished. {way_out}; or accept that with `Server::without_gateway`; or give the \
             agent no tools, no dreaming and `MemoryAccess::Off`"
        );
        Error::new(ErrorKind::InvalidConfig, message)
    }
}

impl Link {
    /// Fails unless tools may run on what this model says.
    pub(crate) async fn require_guard(&self, connection: &Connection, model: &str) -> Result<()> {
        let may_run = self.accepts_unguarded()
            || connection.detour_for(model).is_some()
            || connection.is_guarded(model).await?;
        if may_run { Ok(()) } else { Err(connection.unguarded(model)) }
    }
}

async fn check<F: Future<Output = Result<()>>>(mut confirm: impl FnMut() -> F) -> Guard {
    let mut attempts = 1;
    loop {
        match confirm().await {
            Ok(()) => return Guard::Holds,
            Err(error) if error.kind() != ErrorKind::Timeout => return Guard::Unproven(error),
            Err(error) if attempts == CHECK_ATTEMPTS => return Guard::Unanswered(error),
            Err(_) => attempts += 1,
        }
    }
}

#[cfg(test)]
mod tests {
    use std::future::ready;

    use super::*;

    #[tokio::test]
    async fn a_check_is_made_again_only_after_a_timeout_and_not_for_ever() {
        use ErrorKind::{InvalidConfig, Timeout};
        let after = async |failures: &[ErrorKind]| {
            let mut errors = failures.iter().map(|kind| Error::new(*kind, "no"));
            check(|| ready(errors.next().map_or(Ok(()), Err))).await
        };
        assert!(matches!(after(&[Timeout; 2]).await, Guard::Holds));
        assert!(matches!(after(&[Timeout; 3]).await, Guard::Unanswered(_)));
        assert!(matches!(after(&[Timeout, InvalidConfig]).await, Guard::Unproven(_)));
    }
}
