//! What Letta itself does at a crash or a disconnect, seen by a client with none of the crate in it.
//!
//! Recovery rests on these facts. `replay.rs` has those of a replay that is set off.

use letta_agent::testing::{Gate, Reply, ScriptedModel, TestServer};
use serde_json::{Value, json};

use crate::{
    common::{other_client::OtherClient, *},
    rig::{Kind, Rig, job, on_link},
};

struct Bare {
    model: ScriptedModel,
    server: TestServer,
    client: OtherClient,
    agent: Value,
    is_pinned: bool,
}

impl Bare {
    async fn start() -> Self {
        let (model, server) = (model().await, TestServer::start().await.unwrap());
        let client = OtherClient::connect(&server).await;
        let mut bare = Self { model, server, client, agent: Value::Null, is_pinned: false };
        let fields = json!({"baseUrl": bare.model.base_url()});
        bare.ask(json!({"type": "connect_provider", "target": "local", "provider_id": "openai-compatible", "fields": fields})).await;
        bare.reconnect().await;
        bare.is_pinned = is_pinned_letta(&bare.ask(json!({"type": "app_server_info"})).await);
        bare.agent = bare.create_agent().await;
        bare
    }

    async fn ask(&mut self, command: Value) -> Value {
        self.client.request(command).await
    }

    /// Drops the socket, and dials again.
    async fn reconnect(&mut self) {
        self.client = OtherClient::connect(&self.server).await;
        for _ in 0..2 {
            self.ask(json!({"type": "list_models"})).await;
        }
    }

    async fn crash(&mut self) {
        self.server.restart().await.unwrap();
        self.reconnect().await;
    }

    async fn create_agent(&mut self) -> Value {
        let body = json!({"name": "bare", "model": ScriptedModel::MODEL, "system": "Help.", "tags": ["made"]});
        self.ask(json!({"type": "agent_create", "body": body})).await["agent"]["id"].take()
    }

    /// A new conversation, which is started.
    async fn conversation(&mut self) -> Value {
        let made = json!({"type": "conversation_create", "body": {"agent_id": self.agent}});
        let id = self.ask(made).await["conversation"]["id"].take();
        let scope = json!({"agent_id": self.agent, "conversation_id": id});
        self.load(&scope).await;
        scope
    }

    async fn load(&mut self, scope: &Value) {
        let pay = json!({"name": "pay", "description": "Pay", "parameters": {"type": "object"}});
        let start = json!({
            "type": "runtime_start", "mode": "strict", "recover_approvals": false, "skill_sources": [],
            "agent_id": scope["agent_id"], "conversation_id": scope["conversation_id"],
            "external_tools": [{"tools": [pay]}],
        });
        assert_eq!(self.ask(start).await["success"], true);
    }

    /// Whether Letta accepts the message.
    async fn offer(&mut self, scope: &Value, message: Value) -> bool {
        let payload = json!({"kind": "create_message", "messages": [message], "client_toolset": {"base": "none"}, "client_tool_allowlist": ["pay"]});
        let input = json!({"type": "input", "runtime": scope, "payload": payload});
        self.ask(input).await["accepted"] == true
    }

    /// Sends a message whose id is its text.
    async fn say(&mut self, scope: &Value, text: &str) {
        let message = json!({"role": "user", "content": [{"type": "text", "text": text}], "client_message_id": text});
        assert!(self.offer(scope, message).await, "{text}");
    }

    async fn turn(&mut self, scope: &Value, text: &str) -> Value {
        self.say(scope, text).await;
        self.client.next("turn_finished").await
    }

    /// Begins a turn that stays at the approval of a call.
    async fn begin_call(&mut self, scope: &Value, text: &str) -> Value {
        self.model.push([pay(1)]);
        self.say(scope, text).await;
        self.client.next("control_request").await
    }

    /// Begins a turn that stays in the middle of its reply until the gate opens.
    async fn begin_reply(&mut self, scope: &Value, text: &str) -> Gate {
        let gate = Gate::new();
        self.model.push([Reply::text("Half").and_wait(&gate).and_text(" and whole")]);
        self.say(scope, text).await;
        while self.client.next("stream_delta").await["delta"]["message_type"] != "assistant_message"
        {
        }
        gate
    }

    async fn queue(&mut self, scope: &Value) -> Vec<Value> {
        self.client
            .tell(json!({"type": "sync", "runtime": scope, "recover_approvals": false}))
            .await;
        loop {
            let mut update = self.client.next("update_queue").await;
            if update["runtime"]["conversation_id"] == scope["conversation_id"] {
                return serde_json::from_value(update["queue"].take()).unwrap();
            }
        }
    }
}

fn about(kind: &str, scope: &Value, body: Value) -> Value {
    json!({"type": kind, "conversation_id": scope["conversation_id"], "body": body})
}

#[tokio::test]
#[ignore = "slow"]
async fn an_unfinished_input_outlives_restarts_until_it_is_removed() {
    let mut bare = Bare::start().await;
    let (finished, cut) = (bare.conversation().await, bare.conversation().await);
    bare.turn(&finished, "finished").await;
    bare.begin_call(&cut, "pay").await;
    bare.crash().await;

    // None of these sets the replay off, or drops it.
    for (kind, body) in [
        ("conversation_messages_list", json!({})),
        ("conversation_recompile", json!({"agent_id": bare.agent})),
        ("conversation_fork", json!({})),
        ("conversation_update", json!({"archived": true})),
    ] {
        assert_eq!(bare.ask(about(kind, &cut, body)).await["success"], true, "{kind}");
    }
    bare.crash().await;
    assert_eq!(bare.queue(&finished).await, [] as [Value; 0]);
    let queue = bare.queue(&cut).await;
    assert_eq!(Vec::from_iter(queue.iter().map(|item| &item["client_message_id"])), ["pay"]);
    let remove = json!({"type": "remove_queue_item", "runtime": cut, "item_id": queue[0]["id"]});
    assert_eq!(bare.ask(remove).await["success"], true);
    bare.load(&cut).await;

    // A result can't be supplied, but a hidden note makes the model go on.
    assert!(!bare.offer(&cut, json!({"type": "approval", "approvals": []})).await);
    let end = bare.turn(&cut, "<system-reminder>Go on.</system-reminder>").await;
    let request = last_request(&bare.model);
    assert_eq!((&end["stop_reason"], bare.model.requests().len()), (&json!("end_turn"), 3));
    assert_eq!(request.user_texts(), ["pay"]);
    assert!(request.mentions("Turn did not complete"));

    // An id that was used before the restarts is accepted, and nothing comes of it.
    bare.load(&finished).await;
    bare.say(&finished, "finished").await;
    bare.turn(&finished, "fresh").await;
    assert_eq!(last_request(&bare.model).user_texts(), ["finished", "fresh"]);
    assert_eq!(bare.model.requests().len(), 4);
}

#[tokio::test]
async fn a_disconnect_cancels_a_turn_and_leaves_only_the_pinned_version_stuck() {
    let mut bare = Bare::start().await;
    for is_approved in [false, true] {
        let scope = bare.conversation().await;
        let request = bare.begin_call(&scope, "pay").await;
        if is_approved {
            let payload = json!({"kind": "approval_response", "request_id": request["request_id"], "decision": {"behavior": "allow"}});
            bare.client.tell(json!({"type": "input", "runtime": scope, "payload": payload})).await;
            bare.client.next("external_tool_call_request").await;
        }
        bare.client.close().await;
        bare.reconnect().await;
        bare.load(&scope).await;
        bare.say(&scope, "next").await;
        while bare.client.next("turn_finished").await["stop_reason"] != "end_turn" {}
        assert!(last_request(&bare.model).mentions("interrupted"), "{is_approved}");
        assert_eq!(last_request(&bare.model).user_texts(), ["pay", "next"]);
    }

    let scope = bare.conversation().await;
    let chunk =
        |reply: Reply, _| reply.and_text("On. ").and_delay(std::time::Duration::from_millis(50));
    bare.model.push([(0..10_000).fold(Reply::new(), chunk)]);
    bare.say(&scope, "stream").await;
    while bare.client.next("stream_delta").await["delta"]["message_type"] != "assistant_message" {}
    bare.client.close().await;
    bare.reconnect().await;
    bare.load(&scope).await;
    let mut end = bare.turn(&scope, "next").await;
    if end["stop_reason"] == "cancelled" {
        end = bare.client.next("turn_finished").await;
    }
    assert_eq!(end.to_string().contains("already has an active run"), bare.is_pinned, "{end}");
    let fork = bare.ask(about("conversation_fork", &scope, json!({}))).await;
    let fork = json!({"agent_id": bare.agent, "conversation_id": fork["conversation"]["id"]});
    bare.load(&fork).await;
    assert_eq!(bare.turn(&fork, "in the fork").await["stop_reason"], "end_turn");
}

#[tokio::test]
async fn ids_protect_nothing() {
    let mut bare = Bare::start().await;
    let (first, twin) = (bare.agent.clone(), bare.create_agent().await);
    let tagged = bare.ask(json!({"type": "agent_list", "query": {"tags": ["made"]}})).await;
    assert_eq!(tagged["agents"].as_array().unwrap().len(), 2, "a repeated create duplicates");

    let scope = bare.conversation().await;
    bare.turn(&scope, "a secret").await;
    let foreign = json!({"agent_id": twin, "conversation_id": scope["conversation_id"]});
    bare.turn(&foreign, "another agent's").await;
    assert!(last_request(&bare.model).mentions("a secret"));

    // Only the pinned version takes an input that stays out of its ledger.
    let scope = bare.conversation().await;
    let is_taken = bare.offer(&scope, json!({"role": "user", "content": "Hi", "otid": "1"})).await;
    assert_eq!(is_taken, bare.is_pinned);
    if is_taken {
        bare.client.next("turn_finished").await;
    }

    // And only there do all agents' `default` conversations share one run lock.
    let [one, other] =
        [first, twin].map(|id| json!({"agent_id": id, "conversation_id": "default"}));
    bare.load(&one).await;
    bare.load(&other).await;
    let _held = bare.begin_reply(&one, "slow").await;
    let end = bare.turn(&other, "meanwhile").await;
    assert_eq!(end["stop_reason"] == "error", bare.is_pinned, "{end}");
}

#[tokio::test]
async fn one_turn_after_another_is_never_refused_and_so_never_waits() {
    let rig = Rig::start(Kind::Remote).await;
    let refused = rig.watch(on_link(&["to-host", "\"accepted\":false"]));
    let turns = async {
        for text in ["one", "two", "three"] {
            assert_eq!(rig.host.finish(&job("main", text)).await.text, "ok");
        }
    };
    tokio::select! {
        () = turns => {}
        () = refused => panic!("Letta refused an input"),
    }
    rig.finish().await;
}
