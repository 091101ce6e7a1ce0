//! The model options that the examples share, with a scripted stand-in when there is no model.

use letta_agent::{
    Provider, Runtime, RuntimeBuilder, Server,
    testing::{ModelRequest, Reply, ScriptedModel},
};

#[derive(clap::Args, Debug)]
pub struct ModelOptions {
    /// The model, as provider/model. A hosted provider's API key comes from the environment.
    #[arg(long, global = true, env = "LETTA_AGENT_MODEL")]
    model: Option<String>,
    /// An OpenAI-compatible server, such as http://127.0.0.1:8000/v1. Its key, if it needs one, is
    /// read from LETTA_AGENT_API_KEY.
    #[arg(long, global = true, env = "LETTA_AGENT_BASE_URL")]
    base_url: Option<String>,
}

/// A running Letta, and the model to use on it.
pub struct Setup {
    pub runtime: Runtime,
    pub model: String,
    /// Set when no model was configured. It serves for as long as it is kept.
    #[allow(dead_code, reason = "not every example asks")]
    pub demo: Option<ScriptedModel>,
}

impl ModelOptions {
    /// Starts the runtime, and installs Letta first if need be. `script` plays a missing model.
    #[allow(dead_code, reason = "one example chooses its server")]
    pub async fn start(
        &self,
        builder: RuntimeBuilder,
        script: impl Fn(&ModelRequest) -> Reply + Send + Sync + 'static,
    ) -> anyhow::Result<Setup> {
        self.start_on(None, builder, script).await
    }

    /// The same on a server of the caller's, if one is given.
    pub async fn start_on(
        &self,
        server: Option<Server>,
        builder: RuntimeBuilder,
        script: impl Fn(&ModelRequest) -> Reply + Send + Sync + 'static,
    ) -> anyhow::Result<Setup> {
        let server = server.unwrap_or_else(|| {
            Server::local().install_if_missing().on_install_progress(|step| eprintln!("{step}"))
        });
        let mut builder = builder.server(server);
        let mut demo = None;
        if let Some(base_url) = &self.base_url {
            builder = builder.provider(provider(self.model.as_deref(), base_url));
        } else if self.model.is_none() {
            eprintln!(
                "No model is configured (see --help), so this is real Letta on a scripted demo model."
            );
            let scripted = demo.insert(ScriptedModel::start(script).await?);
            builder = builder.provider(scripted.vision_provider());
        }
        let runtime = builder.start().await?;
        let model = match (&self.model, &self.base_url) {
            (None, None) => ScriptedModel::VISION_MODEL.to_owned(),
            (Some(model), None) => model.clone(),
            (Some(model), Some(_)) if has_local_provider(model) => model.clone(),
            (Some(model), Some(_)) => format!("openai-compatible/{model}"),
            (None, Some(url)) => {
                let served = runtime
                    .models()
                    .await?
                    .into_iter()
                    .find(|model| model.starts_with("openai-compatible/"));
                served.ok_or_else(|| {
                    anyhow::anyhow!("{url} is unreachable or lists no models; check --base-url")
                })?
            }
        };
        Ok(Setup { runtime, model, demo })
    }
}

fn has_local_provider(model: &str) -> bool {
    let prefix = model.split_once('/').map(|(prefix, _)| prefix);
    matches!(prefix, Some("openai-compatible" | "lmstudio" | "llama.cpp" | "ollama"))
}

fn provider(model: Option<&str>, base_url: &str) -> Provider {
    let provider = match model.and_then(|model| model.split_once('/')) {
        Some(("lmstudio", _)) => Provider::lm_studio(base_url),
        Some(("llama.cpp", _)) => Provider::llama_cpp(base_url),
        Some(("ollama", _)) => Provider::ollama(base_url),
        _ => Provider::openai_compatible(base_url),
    };
    match std::env::var("LETTA_AGENT_API_KEY") {
        Ok(key) => provider.api_key(key),
        Err(_) => provider,
    }
}
