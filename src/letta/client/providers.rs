//! Providers, and the models that they offer.

use serde::Deserialize;
use serde_json::{Value, json};

use crate::{
    letta::{connection::Connection, protocol::detour::Detour, provider::Provider},
    types::error::Result,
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

    pub(crate) async fn connect_provider(&self, provider: &Provider) -> Result<()> {
        self.request(provider.connect_command()).await.map(drop)
    }

    pub(crate) async fn disconnect_provider(&self, id: &str) -> Result<()> {
        let remove = json!({"type": "disconnect_provider", "target": "local", "provider_id": id});
        self.request(remove).await.map(drop)
    }

    /// Asks Letta which providers are behind a gateway. Its answer holds whoever set them up.
    pub(crate) async fn find_detours(&self) -> Result<()> {
        #[derive(Default, Deserialize)]
        struct Listed {
            providers: Vec<Entry>,
        }
        #[derive(Deserialize)]
        struct Entry {
            #[serde(default)]
            connected: Value,
        }
        let list = json!({"type": "list_connect_providers", "target": "local"});
        let listed = match self.request_text(list).await {
            Err(error) if error.is_refusal() => Listed::default(),
            text => serde_json::from_str(&text?).unwrap_or_default(),
        };
        let urls = listed.providers.iter().filter_map(|entry| entry.connected["base_url"].as_str());
        *lock(&self.detours) = urls.filter_map(|url| Some(Detour::parse(url)?.0)).collect();
        Ok(())
    }

    pub(crate) fn detour_of(&self, provider: &str) -> Option<Detour> {
        lock(&self.detours).iter().find(|detour| detour.provider == provider).cloned()
    }
}
