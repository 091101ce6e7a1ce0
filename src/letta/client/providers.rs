//! Providers, and the models that they offer.

use serde::Deserialize;
use serde_json::json;

use crate::{
    letta::{connection::Connection, provider::Provider},
    types::error::{Error, Result},
    util::sync::lock,
};

impl Connection {
    /// The handles of the models on offer. Without `force`, Letta may answer from its cache.
    pub(crate) async fn list_models(&self, force: bool) -> Result<Vec<String>> {
        #[derive(Deserialize)]
        struct Models {
            available_handles: Option<Vec<String>>,
        }
        let text = self.request_text(json!({"type": "list_models", "force": force})).await?;
        let models = serde_json::from_str::<Models>(&text).ok();
        let models = models.and_then(|models| models.available_handles).unwrap_or_default();
        lock(&self.models).clone_from(&models);
        Ok(models)
    }

    /// Whether the model was in the last list.
    pub(crate) fn has_listed(&self, model: &str) -> bool {
        lock(&self.models).iter().any(|listed| listed == model)
    }

    /// Whether any model of the same provider was.
    pub(crate) fn has_listed_provider_of(&self, model: &str) -> bool {
        lock(&self.models).iter().any(|listed| listed.split('/').next() == model.split('/').next())
    }

    /// Stores a provider in Letta, unless the runtime's own gateway has taken it. Says whether it did.
    pub(crate) async fn connect_provider(&self, provider: &Provider) -> Result<bool> {
        let Some(known) = provider.known() else {
            return self.request(provider.connect_command(provider.id())).await.map(|_| true);
        };
        let has_detour = self.record_of(known).is_some_and(|record| record.detour.is_some());
        if has_detour && provider.gateway.is_none() {
            if self.own_home.get().is_some() {
                return Ok(false);
            }
            // Connecting without a URL would keep that of a gateway which the host no longer names.
            if provider.base_url.is_none() && provider.api_key.is_some() {
                self.disconnect_provider(provider.id()).await?;
            }
        }
        // Letta's versions have different ids for some providers.
        let mut connected = self.request(provider.connect_command(provider.id())).await;
        for id in known.names().filter(|id| *id != provider.id()) {
            if connected.as_ref().is_err_and(Error::is_refusal) {
                connected = self.request(provider.connect_command(id)).await.or(connected);
            }
        }
        connected?;
        if let Some(twin) = known.twin() {
            let record = self.record_of(twin);
            let detour = record.as_ref().and_then(|record| record.detour.as_ref());
            let is_copy = detour.is_some_and(|detour| detour.provider == known.id);
            if provider.gateway.is_some() && (is_copy || record.is_none()) {
                self.request(provider.connect_command(twin.id)).await?;
            } else if is_copy {
                self.disconnect_provider(twin.id).await?;
            }
            self.read_providers().await?;
        }
        Ok(true)
    }

    async fn disconnect_provider(&self, id: &str) -> Result<()> {
        let remove = json!({"type": "disconnect_provider", "target": "local", "provider_id": id});
        self.request(remove).await.map(drop)
    }
}
