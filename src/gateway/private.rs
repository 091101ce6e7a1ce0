//! Puts a private server's providers behind the gateway, or takes them back out.
//!
//! It edits Letta's file of providers before each start. Letta's commands can't unset a base URL,
//! and can't change one without being given the key.

use std::{net::Ipv4Addr, sync::Arc};

use serde_json::{Map, Value, json};

use super::{
    Gateway,
    upstream::{Clients, Upstream, filled_in, found_key, found_url},
};
use crate::{
    letta::{
        Server,
        guard::PROVIDERS_FILE,
        process::local::Preparation,
        protocol::{
            catalog::{AZURE, AZURE_RESOURCE, KNOWN_PROVIDERS, KnownProvider, ZAI_BESIDE_PLAN},
            detour::{self, Detour, STAND_IN_KEY},
        },
        provider::Provider,
    },
    types::{error::Result, ids::random_id},
    util::{fs::PrivateDir, secret::Secret, sync::lock},
};

/// What Letta stores for a provider that has no key of its own.
const NO_KEY: &str = "not-needed";
/// With one of these, and no stored key, Letta logs in to Anthropic and ignores the API key.
const LOGIN_VARIABLES: [&str; 2] = ["ANTHROPIC_AUTH_TOKEN", "ANTHROPIC_OAUTH_TOKEN"];

/// The providers of one private server. The gateway runs for as long as this lives.
#[derive(Debug)]
pub(crate) struct Routes {
    /// `None` if the host has turned it off.
    gateway: Option<Gateway>,
    server: Server,
    providers: Vec<Provider>,
}

/// Where a provider's key is.
enum Key {
    InHost(Secret),
    /// Letta has stored it, and the host doesn't know it. It stays there, or it would be lost.
    InLetta(String),
    None,
}

impl Routes {
    pub(crate) async fn start(server: Server, providers: Vec<Provider>) -> Result<Self> {
        let gateway = match server.no_gateway {
            true => None,
            false => {
                let pass = detour::pass_of(&(random_id() + &random_id()));
                Some(Gateway::listen((Ipv4Addr::LOCALHOST, 0).into(), pass).await?)
            }
        };
        Ok(Self { gateway, server, providers })
    }

    /// Points one provider's record at the gateway, unless the provider is unused or has to go direct.
    fn route(
        &self,
        gateway: &Gateway,
        known: &'static KnownProvider,
        records: &mut Map<String, Value>,
        clients: &mut Clients<'_>,
    ) -> Option<Upstream> {
        let name = record_name(known, records);
        let record = records.get(name).unwrap_or(&Value::Null);
        let is_it = |provider: &&Provider| provider.known().is_some_and(|its| its.id == known.id);
        let mut given = self.providers.iter().filter(is_it);
        let last_given = given.clone().next_back();
        if last_given.is_some_and(|provider| provider.gateway.is_some()) {
            return None;
        }

        let stored_url = record["base_url"].as_str();
        let given_url = given.by_ref().rev().find_map(|provider| provider.base_url.as_ref());
        let chosen_url = given_url.map(|url| url.0.trim()).or(stored_url);
        let url = chosen_url.map_or_else(|| found_url(known, &self.server), str::to_owned);
        let stored_key = record["auth"]["key"].as_str().filter(|key| *key != NO_KEY);
        let given_key = last_given.and_then(|provider| provider.api_key.clone());
        let given_key = given_key.filter(|key| !key.expose().trim().is_empty());
        let logs_in = known.id == "anthropic"
            && LOGIN_VARIABLES.iter().any(|name| self.server.variable(name).is_some());
        let key = match (given_key, stored_key, found_key(known, &self.server)) {
            (Some(given), ..) => Key::InHost(given),
            _ if record["auth"]["type"] == "oauth" => return None,
            (_, Some(stored), Some(found)) if stored == found.expose() && !logs_in => {
                Key::InHost(found)
            }
            (_, Some(stored), _) if chosen_url == stored_url => Key::InLetta(stored.to_owned()),
            // A stored key is for the stored URL alone, and Letta will refuse this change.
            (_, Some(_), _) if known.needs_key() => return None,
            _ if logs_in => return None,
            (.., Some(found)) => Key::InHost(found),
            _ if known.needs_key() || url.is_empty() => return None,
            _ => Key::None,
        };

        // Letta has no use for the provider either, though it shares its key with one that it has.
        filled_in(&url, &self.server).ok()?;
        let (for_letta, for_gateway) = match key {
            Key::InLetta(key) if known.is_login(&url, &key) => return None,
            Key::InLetta(key) => (key, None),
            Key::InHost(key) => (STAND_IN_KEY.to_owned(), Some(key)),
            Key::None => (STAND_IN_KEY.to_owned(), None),
        };
        let upstream = Upstream::new(known, &url, for_gateway, clients)
            .inspect_err(|why| {
                tracing::warn!(provider = known.id, why, "a provider is not guarded")
            })
            .ok()?;
        let detour = Detour {
            gateway: gateway.url.clone(),
            pass: gateway.relay.pass.clone(),
            provider: known.id.to_owned(),
            is_given: chosen_url.is_some(),
            upstream: url,
        };
        let record = records.entry(name).or_insert_with(|| new_record(known)).as_object_mut()?;
        record.insert("base_url".to_owned(), detour.url().into());
        record.insert("auth".to_owned(), json!({"type": "api", "key": for_letta}));
        Some(upstream)
    }

    /// The variables that Letta is not to see: the keys that the gateway has, and what would lead
    /// Letta past it.
    fn withheld(&self, upstreams: &[Arc<Upstream>]) -> Vec<&'static str> {
        // Two providers can share a variable, and one that goes direct still needs it.
        let goes_direct = |known: &&'static KnownProvider| {
            !is_routed(upstreams, Some(known)) && filled_in(known.url, &self.server).is_ok()
        };
        let keys = |known: &'static KnownProvider| known.key_variables.iter().copied();
        let needed: Vec<_> = KNOWN_PROVIDERS.iter().filter(goes_direct).flat_map(keys).collect();
        let mut withheld: Vec<_> = upstreams.iter().flat_map(|it| keys(it.known)).collect();
        withheld.retain(|name| !needed.contains(name));
        if let Some(azure) = upstreams.iter().find(|upstream| upstream.known.id == AZURE) {
            withheld.extend(azure.known.url_variables.iter().chain([&AZURE_RESOURCE]));
        }
        withheld
    }
}

impl Preparation for Routes {
    fn prepare(&self, backend: &PrivateDir) -> Result<Vec<&'static str>> {
        let stored = match backend.read(PROVIDERS_FILE)? {
            Some(bytes) => serde_json::from_slice(&bytes).unwrap_or_default(),
            None => json!({"version": 1, "providers": {}}),
        };
        let mut file: Value = stored.clone();
        // A file that can't be read may still hold a key, so it is never written over.
        let Some(records) = file.get_mut("providers").and_then(Value::as_object_mut) else {
            return Ok(Vec::new());
        };
        records.retain(|_, record| undo_detour(record));

        let mut withheld = Vec::new();
        if let Some(gateway) = &self.gateway {
            let mut clients = Clients::new(&self.server);
            let mut upstreams: Vec<Arc<Upstream>> = Vec::new();
            for mut known in KNOWN_PROVIDERS {
                if known.id == ZAI_BESIDE_PLAN.id && is_routed(&upstreams, known.twin()) {
                    known = &ZAI_BESIDE_PLAN;
                }
                upstreams.extend(self.route(gateway, known, records, &mut clients).map(Arc::new));
            }
            upstreams.iter().for_each(|upstream| copy_to_twin(upstream.known, records));
            withheld = self.withheld(&upstreams);
            *lock(&gateway.relay.upstreams) = upstreams;
        }
        if file != stored {
            backend.write(PROVIDERS_FILE, file.to_string().as_bytes())?;
        }
        Ok(withheld)
    }

    fn close(&self) {
        self.gateway.iter().for_each(|gateway| gateway.stop.token().cancel());
    }
}

fn is_routed(upstreams: &[Arc<Upstream>], known: Option<&KnownProvider>) -> bool {
    known.is_some_and(|known| upstreams.iter().any(|upstream| upstream.known.id == known.id))
}

/// The name of the record that Letta uses for a provider, or that a new one is to have.
fn record_name(known: &KnownProvider, records: &Map<String, Value>) -> &'static str {
    let stored = known.record_names().iter().find(|name| records.contains_key(**name));
    stored.unwrap_or(&known.new_record().0)
}

/// Gives a provider's twin the same way to the gateway, unless it has a record of its own.
fn copy_to_twin(known: &KnownProvider, records: &mut Map<String, Value>) {
    let (Some(twin), Some(routed)) = (known.twin(), records.get(record_name(known, records)))
    else {
        return;
    };
    let mut copy = new_record(twin);
    (copy["base_url"], copy["auth"]) = (routed["base_url"].clone(), routed["auth"].clone());
    records.entry(record_name(twin, records)).or_insert(copy);
}

/// Makes a record what it would be with no gateway, and says whether there would be one at all.
fn undo_detour(record: &mut Value) -> bool {
    let Some((detour, _)) = record["base_url"].as_str().and_then(Detour::parse) else {
        return true;
    };
    let known = KnownProvider::find(&detour.provider);
    if known.and_then(KnownProvider::twin).is_some_and(|twin| record["name"] == twin.new_record().0)
    {
        return false;
    }
    let key_is_elsewhere = record["auth"]["key"] == STAND_IN_KEY;
    if key_is_elsewhere {
        record["auth"]["key"] = NO_KEY.into();
    }
    let needs_key = known.is_some_and(KnownProvider::needs_key);
    if detour.is_given {
        record["base_url"] = detour.upstream.into();
    } else if let Some(fields) = record.as_object_mut() {
        fields.remove("base_url");
    }
    // A URL goes when its key does, or it would be sent whatever key the environment has.
    !key_is_elsewhere || detour.is_given && !needs_key
}

fn new_record(known: &KnownProvider) -> Value {
    let now = jiff::Timestamp::now().to_string();
    let (name, kind) = known.new_record();
    json!({
        "id": format!("local-provider-{name}"),
        "name": name,
        "provider_type": kind,
        "provider_category": "byok",
        "created_at": now,
        "updated_at": now,
    })
}

#[test]
fn a_url_does_not_outlive_the_key_that_was_given_for_it() {
    let is_kept = |provider: &str, key: &str| {
        let detour = Detour {
            gateway: "http://127.0.0.1:1".to_owned(),
            pass: detour::pass_of("secret"),
            provider: provider.to_owned(),
            is_given: true,
            upstream: "https://proxy.example".to_owned(),
        };
        undo_detour(&mut json!({"base_url": detour.url(), "auth": {"key": key}}))
    };
    assert!(!is_kept("anthropic", STAND_IN_KEY));
    assert!(is_kept("anthropic", "a key that Letta stored") && is_kept("ollama", STAND_IN_KEY));
}
