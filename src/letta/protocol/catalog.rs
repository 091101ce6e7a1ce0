//! What Letta knows of the providers that the gateway can stand in front of.
//!
//! A provider is listed if all of its models speak one of the gateway's formats at one base URL.

/// One provider, with the defaults that Letta has for it.
#[derive(Debug)]
pub(crate) struct KnownProvider {
    pub id: &'static str,
    /// Empty if it has no default.
    pub url: &'static str,
    /// The variables that override the default URL, in the order that Letta tries them.
    pub url_variables: &'static [&'static str],
    pub key_variable: Option<&'static str>,
    pub listing: Listing,
}

/// Where Letta gets a provider's models from.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Listing {
    /// From its own catalogue, once it has a key.
    Catalogue,
    /// From the server, once it has a key.
    HostedServer,
    /// From the server, which needs no key.
    OwnServer,
}

const fn hosted(id: &'static str, url: &'static str, key: &'static str) -> KnownProvider {
    KnownProvider {
        id,
        url,
        url_variables: &[],
        key_variable: Some(key),
        listing: Listing::Catalogue,
    }
}

const fn own(
    id: &'static str,
    url: &'static str,
    key_variable: Option<&'static str>,
    url_variables: &'static [&'static str],
) -> KnownProvider {
    KnownProvider { id, url, url_variables, key_variable, listing: Listing::OwnServer }
}

pub(crate) static KNOWN_PROVIDERS: [KnownProvider; 25] = [
    own("openai-compatible", "", None, &[]),
    own("ollama", "http://localhost:11434/v1", Some("OLLAMA_LOCAL_API_KEY"), &["OLLAMA_BASE_URL"]),
    own("lmstudio", "http://127.0.0.1:1234/v1", Some("LMSTUDIO_API_KEY"), &["LMSTUDIO_BASE_URL"]),
    own(
        "llama-cpp",
        "http://localhost:8080/v1",
        Some("LLAMA_CPP_API_KEY"),
        &["LLAMA_CPP_BASE_URL", "LLAMACPP_BASE_URL"],
    ),
    KnownProvider {
        url_variables: &["OLLAMA_CLOUD_BASE_URL"],
        listing: Listing::HostedServer,
        ..hosted("ollama-cloud", "https://ollama.com/v1", "OLLAMA_API_KEY")
    },
    hosted("anthropic", "https://api.anthropic.com", "ANTHROPIC_API_KEY"),
    hosted("openai", "https://api.openai.com/v1", "OPENAI_API_KEY"),
    KnownProvider {
        url_variables: &["OPENROUTER_BASE_URL"],
        ..hosted("openrouter", "https://openrouter.ai/api/v1", "OPENROUTER_API_KEY")
    },
    hosted("ant-ling", "https://api.ant-ling.com/v1", "ANT_LING_API_KEY"),
    hosted("baseten", "https://inference.baseten.co/v1", "BASETEN_API_KEY"),
    hosted("cerebras", "https://api.cerebras.ai/v1", "CEREBRAS_API_KEY"),
    hosted("deepseek", "https://api.deepseek.com", "DEEPSEEK_API_KEY"),
    hosted("fireworks", "https://api.fireworks.ai/inference/v1", "FIREWORKS_API_KEY"),
    KnownProvider {
        url_variables: &["GOOGLE_GENERATIVE_AI_BASE_URL"],
        ..hosted("google", "https://generativelanguage.googleapis.com/v1beta", "GEMINI_API_KEY")
    },
    hosted("groq", "https://api.groq.com/openai/v1", "GROQ_API_KEY"),
    hosted("huggingface", "https://router.huggingface.co/v1", "HF_TOKEN"),
    hosted("meta", "https://api.meta.ai/v1", "META_API_KEY"),
    KnownProvider {
        url_variables: &["MINIMAX_BASE_URL"],
        ..hosted("minimax", "https://api.minimax.io/anthropic", "MINIMAX_API_KEY")
    },
    KnownProvider {
        url_variables: &["MOONSHOT_BASE_URL"],
        ..hosted("moonshotai", "https://api.moonshot.ai/v1", "MOONSHOT_API_KEY")
    },
    hosted("moonshotai-cn", "https://api.moonshot.cn/v1", "MOONSHOT_API_KEY"),
    hosted("nvidia", "https://integrate.api.nvidia.com/v1", "NVIDIA_API_KEY"),
    hosted("together", "https://api.together.ai/v1", "TOGETHER_API_KEY"),
    hosted("vercel-ai-gateway", "https://ai-gateway.vercel.sh", "AI_GATEWAY_API_KEY"),
    hosted("xai", "https://api.x.ai/v1", "XAI_API_KEY"),
    hosted("xiaomi", "https://api.xiaomimimo.com/v1", "XIAOMI_API_KEY"),
];

impl KnownProvider {
    pub(crate) fn find(id: &str) -> Option<&'static Self> {
        KNOWN_PROVIDERS.iter().find(|known| known.id == id)
    }

    pub(crate) fn needs_key(&self) -> bool {
        self.listing != Listing::OwnServer
    }

    /// The names that Letta looks for its stored record under, in order.
    pub(crate) fn record_names(&self) -> [String; 2] {
        let stem = if self.id == "moonshotai" { "moonshot" } else { self.id };
        [self.id.to_owned(), format!("lc-{stem}")]
    }

    /// The `provider_type` of that record.
    pub(crate) fn record_type(&self) -> &'static str {
        match self.id {
            "lmstudio" => "lmstudio_openai",
            "llama-cpp" => "llama_cpp",
            "ollama-cloud" => "ollama_cloud",
            id => id,
        }
    }

    /// Whether Letta takes this key for an OAuth login, for which it changes its requests.
    pub(crate) fn is_login(&self, url: &str, key: &str) -> bool {
        key.contains("sk-ant-oat")
            || self.id == "openai" && url == self.url && !key.starts_with("sk-")
    }
}

/// The id of the provider in a model's handle.
pub(crate) fn provider_of(model: &str) -> &str {
    match model.split('/').next().unwrap_or_default() {
        "llama.cpp" => "llama-cpp",
        "openai-responses" => "openai",
        "moonshot" => "moonshotai",
        id => id,
    }
}
