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

/// A Letta server that runs elsewhere, and the `letta-agent-gateway` beside it.
#[allow(dead_code, reason = "one example chooses its server")]
pub struct Remote {
    pub server: Server,
    pub gateway_url: String,
    pub gateway_token: String,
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

    /// The same on a remote server, if one is given.
    pub async fn start_on(
        &self,
        remote: Option<Remote>,
        builder: RuntimeBuilder,
        script: impl Fn(&ModelRequest) -> Reply + Send + Sync + 'static,
    ) -> anyhow::Result<Setup> {
        let mut demo = None;
        let mut chosen = self.base_url.as_ref().map(|url| provider(self.model.as_deref(), url));
        if chosen.is_none() && self.model.is_none() {
            eprintln!(
                "No model is configured (see --help), so this is real Letta on a scripted demo model."
            );
            chosen = Some(demo.insert(ScriptedModel::start(script).await?).vision_provider());
        }
        let builder = match remote {
            // The gateway has the provider's key.
            Some(Remote { server, gateway_url, gateway_token }) => {
                let id = self.model.as_deref().and_then(|model| model.split('/').next());
                let chosen = chosen.unwrap_or_else(|| Provider::new(id.unwrap_or_default()));
                builder.server(server).provider(chosen.through_gateway(gateway_url, gateway_token))
            }
            None => {
                let server = Server::local().install_if_missing();
                let builder =
                    builder.server(server.on_install_progress(|step| eprintln!("{step}")));
                let key = std::env::var("LETTA_AGENT_API_KEY").ok();
                let chosen = chosen.map(|chosen| key.into_iter().fold(chosen, Provider::api_key));
                chosen.into_iter().fold(builder, RuntimeBuilder::provider)
            }
        };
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
    match model.and_then(|model| model.split_once('/')) {
        Some(("lmstudio", _)) => Provider::lm_studio(base_url),
        Some(("llama.cpp", _)) => Provider::llama_cpp(base_url),
        Some(("ollama", _)) => Provider::ollama(base_url),
        _ => Provider::openai_compatible(base_url),
    }
}
