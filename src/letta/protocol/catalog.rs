//! What Letta knows of the providers that the gateway can stand in front of.
//!
//! That is each of its providers but three. `openai-codex` is only a login, `amazon-bedrock` signs its
//! requests and has a binary format, and Letta takes the key of `radius` to a fixed address for its
//! list of models. Where Letta's versions differ, a provider has the names
//! and variables of both, and the newer one's address.

/// One provider, with the defaults that Letta has for it.
#[derive(Debug)]
pub(crate) struct KnownProvider {
    pub id: &'static str,
    /// Its other ids, and other prefixes of its models' names.
    aliases: &'static [&'static str],
    /// The names that Letta looks for its stored record under, in order, if that isn't just the id.
    records: &'static [&'static str],
    /// Empty if it has no default. A name in braces stands for that variable.
    pub url: &'static str,
    /// The variables that override the default URL, in the order that Letta tries them.
    pub url_variables: &'static [&'static str],
    /// The same for its key.
    pub key_variables: &'static [&'static str],
    /// For a provider that has its formats under different paths: how a request's path begins, and
    /// what comes between the provider's URL and that.
    pub roots: &'static [(&'static str, &'static str)],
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

type Names = &'static [&'static str];

const fn hosted(id: &'static str, url: &'static str, key_variables: Names) -> KnownProvider {
    let (aliases, records, url_variables, roots) = (&[], &[], &[], &[]);
    let listing = Listing::Catalogue;
    KnownProvider { id, aliases, records, url, url_variables, key_variables, roots, listing }
}

const fn own(id: &'static str, url: &'static str, key_variables: Names) -> KnownProvider {
    KnownProvider { listing: Listing::OwnServer, ..hosted(id, url, key_variables) }
}

impl KnownProvider {
    const fn aliases(self, aliases: Names) -> Self {
        Self { aliases, ..self }
    }

    const fn records(self, records: Names) -> Self {
        Self { records, ..self }
    }

    const fn url_from(self, url_variables: Names) -> Self {
        Self { url_variables, ..self }
    }

    const fn roots(self, roots: &'static [(&'static str, &'static str)]) -> Self {
        Self { roots, ..self }
    }
}

pub(crate) const AZURE: &str = "azure-openai-responses";
/// Stands for Azure's URL. Like the variable for that, it wins over a stored URL in Letta.
pub(crate) const AZURE_RESOURCE: &str = "AZURE_OPENAI_RESOURCE_NAME";
const OPENCODE_ROOTS: &[(&str, &str)] = &[
    ("v1/messages", "/anthropic"),
    ("models/", "/google/v1beta"),
    ("chat/", "/openai/v1"),
    ("responses", "/openai/v1"),
];
const QWEN: &str = "https://token-plan.maas.qwencloudapi.com/compatible-mode/v1";
const QWEN_CN: &str = "https://token-plan.maas.qianwenaiapi.com/compatible-mode/v1";
const ZAI_PLAN: &str = "https://api.z.ai/api/coding/paas/v4";
const ZAI: KnownProvider = hosted("zai", ZAI_PLAN, &["ZAI_API_KEY", "ZHIPU_API_KEY"])
    .records(&["zai", "lc-zai"])
    .url_from(&["ZAI_CODING_BASE_URL"]);
/// Letta takes a key of Z.ai's for one of its coding plan, unless the plan has a key of its own.
pub(crate) static ZAI_BESIDE_PLAN: KnownProvider =
    KnownProvider { url: "https://api.z.ai/api/paas/v4", ..ZAI.url_from(&["ZAI_BASE_URL"]) };

#[rustfmt::skip]
pub(crate) static KNOWN_PROVIDERS: &[KnownProvider] = &[
    own("openai-compatible", "", &[]).records(&["openai-compatible", "lc-openai-compatible"]),
    own("ollama", "http://localhost:11434/v1", &["OLLAMA_LOCAL_API_KEY"])
        .records(&["ollama", "lc-ollama"]).url_from(&["OLLAMA_BASE_URL"]),
    own("lmstudio", "http://127.0.0.1:1234/v1", &["LMSTUDIO_API_KEY"])
        .records(&["lmstudio", "lc-lmstudio"]).url_from(&["LMSTUDIO_BASE_URL"]),
    own("llama-cpp", "http://localhost:8080/v1", &["LLAMA_CPP_API_KEY"])
        .aliases(&["llama.cpp"]).records(&["llama-cpp", "lc-llama-cpp"])
        .url_from(&["LLAMA_CPP_BASE_URL", "LLAMACPP_BASE_URL"]),
    KnownProvider {
        listing: Listing::HostedServer,
        ..hosted("ollama-cloud", "https://ollama.com/v1", &["OLLAMA_API_KEY"])
            .records(&["ollama-cloud", "lc-ollama-cloud"]).url_from(&["OLLAMA_CLOUD_BASE_URL"])
    },
    hosted("ant-ling", "https://api.ant-ling.com/v1", &["ANT_LING_API_KEY"]),
    hosted("anthropic", "https://api.anthropic.com", &["ANTHROPIC_API_KEY"])
        .records(&["anthropic", "lc-anthropic"]),
    hosted(AZURE, "", &["AZURE_OPENAI_API_KEY"])
        .aliases(&["azure"]).records(&["azure", AZURE]).url_from(&["AZURE_OPENAI_BASE_URL"]),
    hosted("baseten", "https://inference.baseten.co/v1", &["BASETEN_API_KEY"]),
    hosted("cerebras", "https://api.cerebras.ai/v1", &["CEREBRAS_API_KEY"]),
    hosted(
        "cloudflare-ai-gateway",
        "https://gateway.ai.cloudflare.com/v1/{CLOUDFLARE_ACCOUNT_ID}/{CLOUDFLARE_GATEWAY_ID}",
        &["CLOUDFLARE_API_KEY"],
    ).roots(&[("v1/messages", "/anthropic"), ("chat/", "/compat"), ("responses", "/openai")]),
    hosted(
        "cloudflare-workers-ai",
        "https://api.cloudflare.com/client/v4/accounts/{CLOUDFLARE_ACCOUNT_ID}/ai/v1",
        &["CLOUDFLARE_API_KEY"],
    ),
    hosted("deepseek", "https://api.deepseek.com", &["DEEPSEEK_API_KEY"]),
    hosted("fireworks", "https://api.fireworks.ai/inference/v1", &["FIREWORKS_API_KEY"]),
    hosted("github-copilot", "https://api.individual.githubcopilot.com", &["COPILOT_GITHUB_TOKEN"]),
    hosted(
        "google",
        "https://generativelanguage.googleapis.com/v1beta",
        &["GEMINI_API_KEY", "GOOGLE_GENERATIVE_AI_API_KEY"],
    ).aliases(&["google_ai"]).records(&["google", "lc-gemini"])
        .url_from(&["GOOGLE_GENERATIVE_AI_BASE_URL"]),
    hosted("google-vertex", "https://aiplatform.googleapis.com", &["GOOGLE_CLOUD_API_KEY"])
        .aliases(&["google_vertex"]).records(&["google-vertex", "google_vertex"]),
    hosted("groq", "https://api.groq.com/openai/v1", &["GROQ_API_KEY"]),
    hosted("huggingface", "https://router.huggingface.co/v1", &["HF_TOKEN"]),
    hosted("kimi-coding", "https://api.kimi.com/coding", &["KIMI_API_KEY"])
        .aliases(&["moonshot_coding"]).records(&["kimi-coding", "lc-kimi-code"])
        .roots(&[("chat/", "/v1")]),
    hosted("meta", "https://api.meta.ai/v1", &["META_API_KEY"]),
    hosted("minimax", "https://api.minimax.io/anthropic", &["MINIMAX_API_KEY"])
        .records(&["minimax", "lc-minimax"]).url_from(&["MINIMAX_BASE_URL"]),
    hosted("minimax-cn", "https://api.minimaxi.com/anthropic", &["MINIMAX_CN_API_KEY"]),
    hosted("mistral", "https://api.mistral.ai", &["MISTRAL_API_KEY"]),
    hosted("moonshotai", "https://api.moonshot.ai/v1", &["MOONSHOT_API_KEY"])
        .aliases(&["moonshot"]).records(&["moonshotai", "lc-moonshot"])
        .url_from(&["MOONSHOT_BASE_URL"]),
    hosted("moonshotai-cn", "https://api.moonshot.cn/v1", &["MOONSHOT_API_KEY"]),
    hosted("nvidia", "https://integrate.api.nvidia.com/v1", &["NVIDIA_API_KEY"]),
    hosted("openai", "https://api.openai.com/v1", &["OPENAI_API_KEY"])
        .aliases(&["openai-responses"]).records(&["openai", "lc-openai"]),
    hosted("opencode", "https://opencode.ai/inference", &["OPENCODE_API_KEY"]).roots(OPENCODE_ROOTS),
    hosted("opencode-go", "https://opencode.ai/inference/go", &["OPENCODE_API_KEY"])
        .roots(OPENCODE_ROOTS),
    hosted("openrouter", "https://openrouter.ai/api/v1", &["OPENROUTER_API_KEY"])
        .records(&["openrouter", "lc-openrouter"]).url_from(&["OPENROUTER_BASE_URL"]),
    hosted("qwen-token-plan", QWEN, &["QWEN_TOKEN_PLAN_TEAM_API_KEY", "QWEN_TOKEN_PLAN_API_KEY"]),
    hosted(
        "qwen-token-plan-cn",
        QWEN_CN,
        &["QWEN_TOKEN_PLAN_TEAM_CN_API_KEY", "QWEN_TOKEN_PLAN_CN_API_KEY"],
    ),
    hosted(
        "qwen-token-plan-individual",
        QWEN,
        &["QWEN_TOKEN_PLAN_INDIVIDUAL_API_KEY", "QWEN_TOKEN_PLAN_API_KEY"],
    ),
    hosted(
        "qwen-token-plan-individual-cn",
        QWEN_CN,
        &["QWEN_TOKEN_PLAN_INDIVIDUAL_CN_API_KEY", "QWEN_TOKEN_PLAN_CN_API_KEY"],
    ),
    hosted("together", "https://api.together.ai/v1", &["TOGETHER_API_KEY"]),
    hosted("vercel-ai-gateway", "https://ai-gateway.vercel.sh", &["AI_GATEWAY_API_KEY"]),
    hosted("xai", "https://api.x.ai/v1", &["XAI_API_KEY"]),
    hosted("xiaomi", "https://api.xiaomimimo.com/v1", &["XIAOMI_API_KEY"]),
    hosted(
        "xiaomi-token-plan-ams",
        "https://token-plan-ams.xiaomimimo.com/v1",
        &["XIAOMI_TOKEN_PLAN_AMS_API_KEY"],
    ),
    hosted(
        "xiaomi-token-plan-cn",
        "https://token-plan-cn.xiaomimimo.com/v1",
        &["XIAOMI_TOKEN_PLAN_CN_API_KEY"],
    ),
    hosted(
        "xiaomi-token-plan-sgp",
        "https://token-plan-sgp.xiaomimimo.com/v1",
        &["XIAOMI_TOKEN_PLAN_SGP_API_KEY"],
    ),
    // Ahead of `zai`, whose address depends on it.
    hosted("zai-coding", ZAI_PLAN, &["ZAI_CODING_API_KEY"])
        .records(&["zai_coding", "lc-zai-coding"]).url_from(&["ZAI_CODING_BASE_URL"]),
    ZAI,
    hosted("zai-coding-cn", "https://open.bigmodel.cn/api/coding/paas/v4", &["ZAI_CODING_CN_API_KEY"]),
];

impl KnownProvider {
    /// By any of its names.
    pub(crate) fn find(name: &str) -> Option<&'static Self> {
        KNOWN_PROVIDERS.iter().find(|known| known.names().any(|known| known == name))
    }

    /// The provider that Letta asks for a model.
    pub(crate) fn of_model(model: &str) -> Option<&'static Self> {
        let (prefix, rest) = model.split_once('/')?;
        // Letta reads `openai/lmstudio/x` as `lmstudio/x`.
        let nested = rest.split_once('/').filter(|_| prefix == "openai");
        let nested = nested.and_then(|(prefix, _)| Self::find(prefix));
        let is_served = |known: &&Self| known.listing != Listing::Catalogue && known.id != "ollama";
        nested.filter(is_served).or_else(|| Self::find(prefix))
    }

    pub(crate) fn names(&self) -> impl Iterator<Item = &'static str> {
        std::iter::once(self.id).chain(self.aliases.iter().copied())
    }

    /// The provider whose record Letta may take for this one's, depending on which have keys.
    pub(crate) fn twin(&self) -> Option<&'static Self> {
        match self.id {
            "zai" => Self::find("zai-coding"),
            "zai-coding" => Self::find("zai"),
            _ => None,
        }
    }

    pub(crate) fn needs_key(&self) -> bool {
        self.listing != Listing::OwnServer
    }

    /// The names that Letta looks for its stored record under, in order.
    pub(crate) fn record_names(&self) -> &[&'static str] {
        if self.records.is_empty() { std::slice::from_ref(&self.id) } else { self.records }
    }

    /// The name of a new record, and its `provider_type`.
    pub(crate) fn new_record(&self) -> (&'static str, &'static str) {
        match self.id {
            "lmstudio" => (self.id, "lmstudio_openai"),
            "llama-cpp" => (self.id, "llama_cpp"),
            "ollama-cloud" => (self.id, "ollama_cloud"),
            "zai-coding" => ("zai_coding", "zai_coding"),
            id => (id, id),
        }
    }

    /// Whether Letta takes this key for a login, for which it changes its requests.
    pub(crate) fn is_login(&self, url: &str, key: &str) -> bool {
        key.contains("sk-ant-oat")
            || self.id == "openai" && url == self.url && !key.starts_with("sk-")
            // These have Letta use Google's default credentials.
            || self.id == "google-vertex" && (key.starts_with('<') || key == "gcp-vertex-credentials")
    }
}
