//! Every provider that Letta can be made to send elsewhere is guarded, in each of its formats.

use letta_agent::{
    CallStatus::{Refused, Succeeded},
    Gateway, ModelFailureKind, ModelSettings, Permission, Provider, Runtime, Server,
    testing::{ModelRequest, Reply, ScriptedModel, TestRuntime, TestServer, local_server},
};
use serde_json::json;

use crate::{assert_unmarked, common::*, front::origin_of};

const CHAT: &str = "/chat/completions";
const MESSAGES: &str = "/v1/messages";
const RESPONSES: &str = "/responses";
const GEMINI: &str = ":streamGenerateContent";

/// A provider's id and the path of its URL. Then for each of its formats: a part of the name of a
/// model, and how the path of a request for it begins and ends.
type Row = (&'static str, &'static str, &'static [(&'static str, &'static str, &'static str)]);

const ONE_CHAT: &[(&str, &str, &str)] = &[("", "/v1/chat", CHAT)];
const ONE_MESSAGES: &[(&str, &str, &str)] = &[("", MESSAGES, MESSAGES)];
const ONE_RESPONSES: &[(&str, &str, &str)] = &[("", "/v1/responses", RESPONSES)];

#[rustfmt::skip]
const PROVIDERS: &[Row] = &[
    ("ant-ling", "/v1", ONE_CHAT),
    // Letta changes its requests if this is anywhere in the URL.
    ("anthropic", "/api.anthropic.com", &[("", "/api.anthropic.com/v1", MESSAGES)]),
    ("azure-openai-responses", "/openai/v1", &[("gpt-4.1", "/openai/v1/responses", RESPONSES)]),
    ("baseten", "/v1", ONE_CHAT),
    ("cerebras", "/v1", ONE_CHAT),
    ("cloudflare-ai-gateway", "/v1/{CLOUDFLARE_ACCOUNT_ID}/{CLOUDFLARE_GATEWAY_ID}", &[
        ("claude", "/v1/a1/g1/anthropic/v1", MESSAGES),
        ("workers-ai/@cf", "/v1/a1/g1/compat/chat", CHAT),
        ("gpt-4.1", "/v1/a1/g1/openai/responses", RESPONSES),
    ]),
    ("cloudflare-workers-ai", "/{CLOUDFLARE_ACCOUNT_ID}/ai/v1", &[("", "/a1/ai/v1/chat", CHAT)]),
    ("deepseek", "", &[("", CHAT, CHAT)]),
    ("fireworks", "/v1", &[("deepseek-v4p1-flash", MESSAGES, MESSAGES), ("models/glm-5p3", "/v1/chat", CHAT)]),
    ("github-copilot", "", &[("claude", MESSAGES, MESSAGES), ("gemini", CHAT, CHAT), ("gpt-5", RESPONSES, RESPONSES)]),
    ("google", "/v1beta", &[("gemini-2.5-flash", "/v1beta/models/gemini", GEMINI)]),
    ("google-vertex", "", &[("gemini-2.5-flash", "/v1/publishers/google/models/gemini", GEMINI)]),
    ("groq", "/v1", ONE_CHAT),
    ("huggingface", "/v1", ONE_CHAT),
    // Its format depends on Letta's version.
    ("kimi-coding", "/coding", &[("", "/coding/v1/", "")]),
    ("llama-cpp", "/v1", ONE_CHAT),
    ("lmstudio", "/v1", ONE_CHAT),
    ("meta", "/v1", ONE_RESPONSES),
    ("minimax", "", ONE_MESSAGES),
    ("minimax-cn", "", ONE_MESSAGES),
    ("mistral", "", ONE_CHAT),
    ("moonshotai", "/v1", ONE_CHAT),
    ("moonshotai-cn", "/v1", ONE_CHAT),
    ("nvidia", "/v1", ONE_CHAT),
    ("openai", "/v1", &[("gpt-4.1", "/v1/responses", RESPONSES)]),
    ("openai-compatible", "/v1", ONE_CHAT),
    ("opencode", "/inference", &[
        ("claude", "/inference/anthropic/v1", MESSAGES),
        ("gemini", "/inference/google/v1beta/models/gemini", GEMINI),
        ("kimi", "/inference/openai/v1/chat", CHAT),
        ("gpt-5", "/inference/openai/v1/responses", RESPONSES),
    ]),
    ("opencode-go", "/inference/go", &[
        ("minimax-m3", "/inference/go/anthropic/v1", MESSAGES),
        ("kimi", "/inference/go/openai/v1/chat", CHAT),
        ("gpt-5", "/inference/go/openai/v1/responses", RESPONSES),
    ]),
    ("openrouter", "/v1", &[("anthropic/claude-fable-5", MESSAGES, MESSAGES), ("openai/gpt-4.1", "/v1/chat", CHAT)]),
    ("qwen-token-plan", "/v1", ONE_CHAT),
    ("qwen-token-plan-cn", "/v1", ONE_CHAT),
    ("qwen-token-plan-individual", "/v1", ONE_CHAT),
    ("qwen-token-plan-individual-cn", "/v1", ONE_CHAT),
    ("together", "/v1", ONE_CHAT),
    ("vercel-ai-gateway", "", ONE_MESSAGES),
    ("xai", "/v1", ONE_RESPONSES),
    ("xiaomi", "/v1", ONE_CHAT),
    ("xiaomi-token-plan-ams", "/v1", ONE_CHAT),
    ("xiaomi-token-plan-cn", "/v1", ONE_CHAT),
    ("xiaomi-token-plan-sgp", "/v1", ONE_CHAT),
    ("zai", "/paas/v4", &[("", "/paas/v4/chat", CHAT)]),
    ("zai-coding-cn", "/paas/v4", &[("", "/paas/v4/chat", CHAT)]),
];

/// What else Letta lists: other names of the above, those of other tests, and those that no gateway
/// can serve.
const OTHERS: [&str; 7] =
    ["azure", "zai-coding", "ollama", "ollama-cloud", "amazon-bedrock", "radius", "typesafe"];

fn has_key(request: &ModelRequest, key: &str) -> bool {
    let headers =
        ["authorization", "x-api-key", "x-goog-api-key", "api-key", "cf-aig-authorization"];
    let sent: Vec<_> = headers.iter().filter_map(|name| request.header(name)).collect();
    sent.iter().for_each(|value| assert_unmarked(value));
    sent.iter().any(|value| value.ends_with(key))
}

/// The first model on offer from a provider that has `part` in its name.
fn pick<'a>(offered: &'a [String], id: &str, part: &str) -> Option<&'a str> {
    let prefixes = match id {
        "llama-cpp" => vec!["llama.cpp"],
        "azure-openai-responses" => vec![id, "azure"],
        _ => vec![id],
    };
    let is_it = |(prefix, name): (&str, &str)| prefixes.contains(&prefix) && name.contains(part);
    offered.iter().map(String::as_str).find(|model| model.split_once('/').is_some_and(is_it))
}

/// Has the model cut a call and then make it whole, and returns the last request.
async fn pays_only_in_full(runtime: &Runtime, model: &ScriptedModel, name: &str) -> ModelRequest {
    // Nothing is sent unless it goes to the gateway, which knows only addresses on loopback.
    assert!(runtime.is_guarded(name).await.unwrap(), "{name}");
    let ledger = Ledger::default();
    let desk = define("desk").model(name).tool(ledger.tool(), Permission::Allow);
    let agent = runtime.open(desk.build().unwrap()).await.unwrap();
    model.take_requests();
    model.push([Reply::new().and_raw_call("cut", "pay", r#"{"cents": 125"#), pay(12_500)]);
    let outcome = run(&agent.conversation(name).await.unwrap(), "pay").await;
    assert_eq!(statuses(&outcome), [Refused, Succeeded], "{name}: {outcome:?}");
    assert_eq!((ledger.cents(), outcome.text.as_str()), (vec![12_500], "ok"), "{name}");
    let request = last_request(model);
    assert_unmarked(&request.json().to_string());
    assert!(request.tool_names().contains(&"pay") && request.user_texts() == ["pay"], "{name}");
    assert!(request.json().get("thread").is_none(), "{name}");
    request
}

/// A server on which whatever would lead Letta past the gateway leads to `trap`.
async fn server_with(trap: &ScriptedModel) -> Server {
    let variables = ["AZURE_OPENAI_BASE_URL", "ZAI_BASE_URL", "ZAI_CODING_BASE_URL"];
    let server = local_server().await.unwrap();
    variables.iter().fold(server, |server, name| server.env(name, trap.base_url()))
}

#[tokio::test]
#[ignore = "slow"]
async fn a_cut_call_runs_nothing_and_a_whole_one_runs_on_every_provider() {
    let (model, trap) = (model().await, model().await);
    let server = server_with(&trap).await;
    let server = server.env("CLOUDFLARE_ACCOUNT_ID", "a1").env("CLOUDFLARE_GATEWAY_ID", "g1");
    let origin = origin_of(&model);
    let runtime = TestRuntime::start_with(&model, |builder| {
        PROVIDERS.iter().fold(builder.server(server), |builder, (id, path, _)| {
            let provider = Provider::new(*id).base_url(format!("{origin}/{id}{path}"));
            builder.provider(provider.api_key(format!("sk-{id}")))
        })
    });
    let runtime = runtime.await.unwrap();

    let listed = runtime.request(json!({"type": "list_connect_providers", "target": "local"}));
    let listed = listed.await.unwrap();
    let listed = listed["providers"].as_array().unwrap();
    for entry in listed.iter().filter(|entry| entry["is_oauth"] != true) {
        let id = entry["id"].as_str().unwrap();
        let is_known = OTHERS.contains(&id) || PROVIDERS.iter().any(|row| row.0 == id);
        assert!(is_known, "Letta has a new provider, {id}");
    }

    let offered = runtime.models().await.unwrap();
    let is_in_letta = |id: &str| {
        id != "qwen-token-plan-individual-cn" || listed.iter().any(|entry| entry["id"] == id)
    };
    for (id, _, formats) in PROVIDERS.iter().filter(|row| is_in_letta(row.0)) {
        for (part, start, end) in *formats {
            let name = pick(&offered, id, part).unwrap_or_else(|| panic!("no {part} from {id}"));
            let request = pays_only_in_full(&runtime, &model, name).await;
            let path = request.path();
            assert!(
                path.starts_with(&format!("/{id}{start}")) && path.ends_with(end),
                "{name}: {path}"
            );
            assert!(has_key(&request, &format!("sk-{id}")), "{name}: {request:?}");
        }
    }
    assert!(trap.requests().is_empty());
    runtime.shutdown().await.unwrap();
}

#[tokio::test]
#[ignore = "slow"]
async fn providers_that_only_the_environment_names_are_guarded_too() {
    let (model, dir) = (model().await, tempfile::tempdir().unwrap());
    let origin = origin_of(&model);
    let mut server = local_server().await.unwrap();
    for (name, path) in [
        ("AZURE_OPENAI_BASE_URL", "azure"),
        ("GOOGLE_GENERATIVE_AI_BASE_URL", "google"),
        ("ZAI_BASE_URL", "general"),
        ("ZAI_CODING_BASE_URL", "plan"),
    ] {
        server = server.env(name, format!("{origin}/{path}"));
    }
    let server = server.env("AZURE_OPENAI_API_KEY", "sk-azure").env("GEMINI_API_KEY", "sk-google");
    let plan = server.env("ZAI_CODING_API_KEY", "sk-plan");
    let both = plan.clone().env("ZHIPU_API_KEY", "sk-general");
    // One state directory, so that what a start leaves in Letta must not mislead the next.
    for (server, expected) in [
        (plan, &[("azure-openai-responses", "azure"), ("google", "google"), ("zai", "plan")][..]),
        (both, &[("zai", "general")]),
    ] {
        let builder = Runtime::builder("keys").state_dir(dir.path()).server(server);
        let runtime = builder.start().await.unwrap();
        let offered = runtime.models().await.unwrap();
        for (id, path) in expected {
            let name = offered.iter().filter_map(|it| pick(std::slice::from_ref(it), id, ""));
            let name = name.clone().nth(expected.len()).unwrap();
            let request = pays_only_in_full(&runtime, &model, name).await;
            assert!(request.path().starts_with(&format!("/{path}/")), "{}", request.path());
            assert!(has_key(&request, &format!("sk-{path}")), "{request:?}");
        }
        runtime.shutdown().await.unwrap();
    }
    assert!(
        ["sk-azure", "sk-google", "sk-plan"].iter().all(|key| !files::mentions(dir.path(), key))
    );
}

#[tokio::test]
async fn a_gateway_beside_a_remote_server_guards_azure_mistral_and_zai() {
    const TOKEN: &str = "a token of the test's own";
    let (model, server) = (model().await, TestServer::start().await.unwrap());
    let ids = ["azure-openai-responses", "mistral", "zai"];
    let providers = ids.map(|id| Provider::new(id).base_url(model.base_url()));
    let with_keys = providers.clone().map(|provider| provider.api_key("sk-beside"));
    let gateway = Gateway::start(([127, 0, 0, 1], 0).into(), TOKEN, with_keys).await.unwrap();
    let runtime = TestRuntime::start_with(&model, |builder| {
        providers.into_iter().fold(builder.server(server.remote()), |builder, provider| {
            builder.provider(provider.through_gateway(gateway.url(), TOKEN))
        })
    });
    let runtime = runtime.await.unwrap();
    let offered = runtime.models().await.unwrap();
    for id in ids {
        let request = pays_only_in_full(&runtime, &model, pick(&offered, id, "").unwrap()).await;
        assert!(has_key(&request, "sk-beside"), "{request:?}");
    }

    // Letta reads Mistral's stream with a client of its own.
    let desk = define("desk").model(pick(&offered, "mistral", "").unwrap());
    let chat = chat(&runtime, desk.model_settings(ModelSettings::default().temperature(0.2))).await;
    let thought = json!({"type": "thinking", "thinking": [{"type": "text", "text": "Hm."}]});
    let choice = json!({"delta": {"content": [thought, {"type": "text", "text": "Hi."}]}, "finish_reason": "stop"});
    model.push([Reply::raw(format!("data: {}\n\n", json!({"choices": [choice]})))]);
    assert_eq!(run(&chat, "think").await.text, "Hi.");
    model.push([Reply::new().and_raw_call("null", "memory_list", "{}").and_raw_call(
        "null",
        "memory_list",
        "{}",
    )]);
    run(&chat, "list").await;
    let request = last_request(&model);
    assert_eq!(
        (&request.json()["messages"][2]["content"][0], request.tool_results().len()),
        (&thought, 2)
    );
    assert!(request.json()["temperature"] == 0.2 && request.json()["stream_options"].is_null());

    let ends = |reason| {
        let choice = json!({"delta": {"content": "So"}, "finish_reason": reason});
        Reply::raw(format!("data: {}\n\ndata: [DONE]\n\n", json!({"choices": [choice]})))
    };
    for (reply, kind) in [
        (Reply::text("So").filtered(), ModelFailureKind::ContentFilter),
        (Reply::error(401, "Unauthorized"), ModelFailureKind::BadKey),
        (ends("model_length"), ModelFailureKind::OutputLimit),
    ] {
        model.push([reply]);
        let error = run(&chat, "hello").await.error.unwrap();
        assert_eq!(error.model_failure().map(|failure| failure.kind), Some(kind), "{error}");
    }
    runtime.shutdown().await.unwrap();
}
