//! A provider as the gateway reaches it: its URL, its key and an HTTP client.

use std::{env, time::Duration};

use reqwest::{
    Client, ClientBuilder, NoProxy, Proxy, Url,
    header::{self, HeaderMap, HeaderValue},
    redirect::Policy,
};

use crate::{
    letta::{
        Server,
        connection::is_loopback,
        protocol::{
            catalog::{AZURE, AZURE_RESOURCE, KnownProvider, Listing},
            detour::STAND_IN_KEY,
        },
    },
    util::secret::Secret,
};

const CONNECT_LIMIT: Duration = Duration::from_secs(30);
const MAX_REDIRECTS: usize = 5;
/// The headers that a provider's key can be in.
const KEY_HEADERS: [&str; 5] =
    ["api-key", "authorization", "cf-aig-authorization", "x-api-key", "x-goog-api-key"];
/// Headers that describe one hop. A reply has to come uncompressed to be read.
const HOP_HEADERS: [&str; 9] = [
    "accept-encoding",
    "connection",
    "content-length",
    "host",
    "keep-alive",
    "proxy-authorization",
    "te",
    "transfer-encoding",
    "upgrade",
];

#[derive(Debug)]
pub(super) struct Upstream {
    pub known: &'static KnownProvider,
    pub client: Client,
    /// Its URL as hosts and Letta name it.
    named: Url,
    /// The same with its variables filled in.
    base: Url,
    /// `None` if it needs no key, or if Letta has it.
    key: Option<Secret>,
}

impl Upstream {
    /// The error says why the gateway can't serve it. This blocks.
    pub(super) fn new(
        known: &'static KnownProvider,
        url: &str,
        key: Option<Secret>,
        clients: &mut Clients<'_>,
    ) -> Result<Self, String> {
        let parse = |url: &str| {
            let url = Url::parse(url).ok().filter(|url| matches!(url.scheme(), "http" | "https"));
            url.ok_or("it needs a URL such as http://127.0.0.1:8000/v1")
        };
        let (named, mut base) = (parse(url)?, parse(&filled_in(url, clients.server)?)?);
        if known.id == AZURE {
            complete_for_azure(&mut base);
        }
        let key = key.map(|key| Secret::new(key.expose().trim()));
        match key.as_ref().map(Secret::expose) {
            Some(key) if known.is_login(url, key) => Err("its key is an OAuth login's".to_owned()),
            Some(key) if HeaderValue::from_str(key).is_err() => {
                Err("its key has characters that a header can't hold".to_owned())
            }
            _ => Ok(Self { known, client: clients.for_url(&base)?, named, base, key }),
        }
    }

    /// Whether a host that names this URL means this upstream.
    pub(super) fn is_at(&self, url: &str) -> bool {
        let trimmed = |url: &Url| url.as_str().trim_end_matches('/').to_owned();
        Url::parse(url)
            .is_ok_and(|url| [&self.named, &self.base].map(trimmed).contains(&trimmed(&url)))
    }

    pub(super) fn is_ollama(&self) -> bool {
        self.known.id.starts_with("ollama") || self.base.port() == Some(11434)
    }

    /// Where a request goes that Letta made of `path` below the detour.
    pub(super) fn url(&self, path: &str, query: Option<&str>) -> Url {
        let given = self.base.path().trim_end_matches('/');
        let endpoint = given.strip_suffix("/chat/completions");
        let root = endpoint.unwrap_or(given);
        let full = match (self.known.listing, path.strip_prefix("v1/")) {
            (Listing::Catalogue, rest) => {
                let root = format!("{root}{}", self.root_of(path, root));
                // For some formats Letta leaves the `/v1` off a provider's URL, and adds it itself.
                format!("{root}/{}", rest.filter(|_| root.ends_with("/v1")).unwrap_or(path))
            }
            // Letta has put a `/v1` after the detour, whatever the upstream's URL ends in.
            (_, Some(rest)) if endpoint.is_some() || names_version(root) => {
                format!("{root}/{rest}")
            }
            _ => format!("{}/{path}", root.strip_suffix("/v1").unwrap_or(root)),
        };
        let mut url = self.base.clone();
        url.set_path(&full);
        let queries: Vec<_> = self.base.query().into_iter().chain(query).collect();
        url.set_query(Some(queries.join("&").as_str()).filter(|query| !query.is_empty()));
        url
    }

    /// The path of a request's format, for a provider that has several. A URL that doesn't end as
    /// the provider's own does is taken to lead to the format already.
    fn root_of(&self, path: &str, base: &str) -> &'static str {
        let own: Vec<_> = self.known.url.split('/').skip(3).collect();
        let given: Vec<_> = base.split('/').collect();
        let matches = |(own, given): (&&str, &&str)| own == given || own.starts_with('{');
        let ends_alike =
            given.len() > own.len() && own.iter().rev().zip(given.iter().rev()).all(matches);
        let root = self.known.roots.iter().find(|(start, _)| ends_alike && path.starts_with(start));
        root.map_or("", |(_, root)| root)
    }

    /// Letta's headers, with the real key in place of the stand-in.
    pub(super) fn headers(&self, mut headers: HeaderMap) -> HeaderMap {
        for name in HOP_HEADERS {
            headers.remove(name);
        }
        for name in KEY_HEADERS {
            let sent = headers.get(name).and_then(|value| value.to_str().ok());
            let Some(scheme) = sent.and_then(|sent| sent.strip_suffix(STAND_IN_KEY)) else {
                continue;
            };
            let real = self.key.as_ref().map(|key| format!("{scheme}{}", key.expose()));
            match real.and_then(|real| HeaderValue::from_str(&real).ok()) {
                Some(mut real) => {
                    real.set_sensitive(true);
                    headers.insert(name, real)
                }
                None => headers.remove(name),
            };
        }
        headers.insert(header::ACCEPT_ENCODING, HeaderValue::from_static("identity"));
        headers
    }
}

/// The keys in a request's headers, which the provider may quote back.
pub(super) fn keys_in(headers: &HeaderMap) -> Vec<Secret> {
    let values = KEY_HEADERS.iter().filter_map(|name| headers.get(*name)?.to_str().ok());
    values.map(|value| Secret::new(value.trim_start_matches("Bearer "))).collect()
}

/// Whether a path is an API's root as it stands, as `/v1`, `/api/paas/v4` and `/v1beta/openai` are.
fn names_version(path: &str) -> bool {
    let last = path.strip_suffix("/openai").unwrap_or(path).rsplit('/').next().unwrap_or_default();
    let is_word = last.bytes().all(|byte| byte.is_ascii_alphanumeric());
    is_word && matches!(last.as_bytes(), [b'v', b'0'..=b'9', ..])
}

/// The key that Letta would find in its environment.
pub(super) fn found_key(known: &KnownProvider, server: &Server) -> Option<Secret> {
    known
        .key_variables
        .iter()
        .find_map(|name| server.variable(name))
        .map(|key| Secret::new(key.trim()))
}

/// The URL that Letta would use if it were given none.
pub(super) fn found_url(known: &KnownProvider, server: &Server) -> String {
    let overridden = known.url_variables.iter().find_map(|name| server.variable(name));
    let resource = server.variable(AZURE_RESOURCE).filter(|_| known.id == AZURE);
    let of_resource = resource.map(|name| format!("https://{}.openai.azure.com", name.trim()));
    overridden.or(of_resource).unwrap_or_else(|| known.url.to_owned())
}

/// A URL with the values of Cloudflare's variables in place of their names. The error names one
/// that isn't set.
pub(super) fn filled_in(url: &str, server: &Server) -> Result<String, String> {
    let mut url = url.to_owned();
    for name in ["CLOUDFLARE_ACCOUNT_ID", "CLOUDFLARE_GATEWAY_ID"] {
        let placeholder = format!("{{{name}}}");
        if url.contains(&placeholder) {
            let value = server.variable(name).ok_or(format!("its URL needs {name}; set that"))?;
            url = url.replace(&placeholder, value.trim());
        }
    }
    Ok(url)
}

/// Letta takes the address of a resource, or of its endpoint, for that of its API.
fn complete_for_azure(url: &mut Url) {
    let hosts = [".openai.azure.com", ".cognitiveservices.azure.com", ".ai.azure.com"];
    let is_azures = url.host_str().is_some_and(|host| hosts.iter().any(|end| host.ends_with(end)));
    if is_azures
        && matches!(url.path().trim_end_matches('/'), "" | "/openai" | "/openai/v1/responses")
    {
        url.set_path("/openai/v1");
        url.set_query(None);
    }
}

/// A proxy variable, in either case. The gateway runs in the host, so the host's own count even
/// where the server gets none of them.
fn proxy_setting(name: &str, server: &Server) -> Option<String> {
    let names = [name.to_owned(), name.to_lowercase()];
    let given = names.iter().find_map(|name| server.given_variable(name));
    let value = given.or_else(|| names.iter().find_map(|name| env::var(name).ok()));
    value.filter(|value| !value.trim().is_empty())
}

/// Makes HTTP clients, and shares each among the upstreams that need the same.
pub(super) struct Clients<'a> {
    server: &'a Server,
    made: Vec<((bool, bool), Client)>,
}

impl<'a> Clients<'a> {
    pub(super) fn new(server: &'a Server) -> Self {
        Self { server, made: Vec::new() }
    }

    fn for_url(&mut self, url: &Url) -> Result<Client, String> {
        let needs @ (is_https, is_local) = (url.scheme() == "https", is_loopback(url));
        if let Some((_, client)) = self.made.iter().find(|(made_for, _)| *made_for == needs) {
            return Ok(client.clone());
        }
        let same_origin = Policy::custom(|attempt| {
            let first = attempt.previous().first().map(Url::origin);
            if first == Some(attempt.url().origin()) && attempt.previous().len() <= MAX_REDIRECTS {
                attempt.follow()
            } else {
                attempt.stop()
            }
        });
        let mut builder = Client::builder()
            .http1_only()
            .redirect(same_origin)
            .referer(false)
            .connect_timeout(CONNECT_LIMIT)
            .no_proxy();
        let setting = |name| proxy_setting(name, self.server);
        let proxy = setting(if is_https { "HTTPS_PROXY" } else { "HTTP_PROXY" });
        let proxy = proxy.or_else(|| setting("ALL_PROXY")).filter(|_| !is_local);
        let needs_tls = is_https || proxy.as_ref().is_some_and(|url| url.starts_with("https:"));
        if let Some(proxy) = proxy {
            let proxy = Proxy::all(proxy).map_err(|_| "its proxy variable holds no valid URL")?;
            let exempt = setting("NO_PROXY").and_then(|hosts| NoProxy::from_string(&hosts));
            builder = builder.proxy(proxy.no_proxy(exempt));
        }
        let client = self.trusting(builder, needs_tls)?.build();
        let client = client.map_err(|error| format!("HTTP can't be set up ({error:?})"))?;
        self.made.push((needs, client.clone()));
        Ok(client)
    }

    /// Trusts what Letta's Node would have been told to trust, beside the system's roots.
    #[cfg(feature = "tls")]
    fn trusting(&self, builder: ClientBuilder, needs_tls: bool) -> Result<ClientBuilder, String> {
        if !needs_tls {
            // Reading the system's certificates is slow, and fails in a container that has none.
            return Ok(builder.tls_certs_only([]));
        }
        if self.server.variable("NODE_TLS_REJECT_UNAUTHORIZED").as_deref() == Some("0") {
            return Err(
                "certificates are not to be checked, and the gateway always does".to_owned()
            );
        }
        let extra = self.server.variable("NODE_EXTRA_CA_CERTS");
        let extra = extra.and_then(|path| std::fs::read(path).ok()).unwrap_or_default();
        Ok(builder
            .tls_certs_merge(reqwest::Certificate::from_pem_bundle(&extra).unwrap_or_default()))
    }

    #[cfg(not(feature = "tls"))]
    fn trusting(&self, builder: ClientBuilder, needs_tls: bool) -> Result<ClientBuilder, String> {
        if needs_tls { Err("`https` needs the `tls` feature".to_owned()) } else { Ok(builder) }
    }
}

#[test]
fn a_request_goes_where_the_base_url_means() {
    let server = Server::local().env_clear();
    let mut clients = Clients::new(&server);
    let mut path_at = |id, base: &str, path| {
        let (known, base) = (KnownProvider::find(id).unwrap(), format!("http://127.0.0.1:1{base}"));
        let url = Upstream::new(known, &base, None, &mut clients).unwrap().url(path, None);
        url.as_str().trim_start_matches("http://127.0.0.1:1").to_owned()
    };
    for (base, expected) in [
        ("", "/v1/models"),
        ("/v1/", "/v1/models"),
        ("/openai", "/openai/v1/models"),
        ("/v2.example.com", "/v2.example.com/v1/models"),
        ("/v1beta/openai/", "/v1beta/openai/models"),
        ("/api/paas/v4", "/api/paas/v4/models"),
        ("/v1/chat/completions", "/v1/models"),
        ("/chat/completions?api-version=1", "/models?api-version=1"),
    ] {
        assert_eq!(path_at("openai-compatible", base, "v1/models"), expected);
    }
    assert_eq!(path_at("ollama", "/v1", "api/tags"), "/api/tags");
    assert_eq!(path_at("anthropic", "/relay", "v1/messages"), "/relay/v1/messages");
    assert_eq!(path_at("openai", "/v1", "responses"), "/v1/responses");
}

#[cfg(feature = "tls")]
#[test]
fn a_hosted_providers_request_goes_where_letta_would_send_it() {
    let server = Server::local().env_clear().env(AZURE_RESOURCE, "shop");
    let server = server.env("CLOUDFLARE_ACCOUNT_ID", "a1").env("CLOUDFLARE_GATEWAY_ID", "g1");
    let mut clients = Clients::new(&server);
    let cloudflare = "gateway.ai.cloudflare.com/v1/a1/g1";
    for (id, given, path, expected) in [
        ("azure", "", "responses", "shop.openai.azure.com/openai/v1/responses"),
        (
            "azure",
            "a.ai.azure.com/openai/v1/responses?x",
            "responses",
            "a.ai.azure.com/openai/v1/responses",
        ),
        ("mistral", "", "v1/chat/completions", "api.mistral.ai/v1/chat/completions"),
        ("openrouter", "", "v1/messages", "openrouter.ai/api/v1/messages"),
        ("kimi-coding", "", "v1/messages", "api.kimi.com/coding/v1/messages"),
        ("kimi-coding", "", "chat/completions", "api.kimi.com/coding/v1/chat/completions"),
        ("opencode", "", "responses", "opencode.ai/inference/openai/v1/responses"),
        ("opencode", "opencode.ai/zen/v1", "responses", "opencode.ai/zen/v1/responses"),
        (
            "cloudflare-ai-gateway",
            "",
            "v1/messages",
            &format!("{cloudflare}/anthropic/v1/messages"),
        ),
        (
            "cloudflare-ai-gateway",
            &format!("{cloudflare}/openai"),
            "responses",
            &format!("{cloudflare}/openai/responses"),
        ),
    ] {
        let known = KnownProvider::find(id).unwrap();
        let url =
            if given.is_empty() { found_url(known, &server) } else { format!("https://{given}") };
        let upstream = Upstream::new(known, &url, None, &mut clients).unwrap();
        assert!(upstream.is_at(&url));
        assert_eq!(upstream.url(path, None).as_str(), format!("https://{expected}"));
    }
}
