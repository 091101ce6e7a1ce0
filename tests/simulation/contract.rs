//! What the simulation takes Letta to do. The same checks run on the stand-in and on the real
//! server, as a client with none of the crate in it.

use std::{sync::Arc, time::Duration};

use futures::{SinkExt, StreamExt, future::Either};
use letta_agent::testing::{Reply, ScriptedModel, TestServer};
use serde_json::{Value, json};
use tokio::io::DuplexStream;
use tokio_tungstenite::{
    WebSocketStream,
    tungstenite::{Message, protocol::Role},
};

use crate::{
    common::{is_pinned_letta, other_client, within},
    letta::{Body, Request, StandIn, Step, Surroundings},
    machine::Machine,
};

const PACE: Duration = Duration::from_millis(100);

/// The model of these tests, which does as the last message says.
fn script(model: &str, system: &str, said: &str, results: &[String]) -> Step {
    let say = |text: String| Step { chunks: vec![text], ..Step::default() };
    let pay = |cents| ("pay".to_owned(), json!({"cents": cents}));
    match said {
        _ if !results.is_empty() => say(format!("got {}", results.join(" and "))),
        "pay" => Step { calls: vec![pay(1)], ..Step::default() },
        "pay twice" => Step { calls: vec![pay(1), pay(2)], ..Step::default() },
        "ramble" => Step { chunks: vec!["On. ".to_owned(); 600], pace: PACE, ..Step::default() },
        "fail" => Step { fails: true, ..Step::default() },
        "fail over" if model.ends_with("scripted") => Step { fails: true, ..Step::default() },
        "recall" => say(format!("knows: {}", system.contains("the secret"))),
        _ => say("ok".to_owned()),
    }
}

struct Scripted;

impl Surroundings for Scripted {
    fn model(&self, Request { model, system, messages }: &Request<'_>) -> Step {
        let results = messages.iter().rev().map_while(|message| match message {
            Body::Result { output, .. } => Some(output.clone()),
            _ => None,
        });
        let results = Vec::from_iter(Vec::from_iter(results).into_iter().rev());
        match messages.last() {
            Some(Body::User { parts, .. }) => script(model, system, &parts[0], &results),
            _ => script(model, system, "", &results),
        }
    }
}

enum Letta {
    Real(Box<TestServer>, ScriptedModel),
    StandIn(StandIn),
}

struct Client {
    socket: Either<WebSocketStream<tokio::net::TcpStream>, WebSocketStream<DuplexStream>>,
    /// What has come, and hasn't been asked for yet.
    unread: Vec<Value>,
    scope: Value,
}

impl Letta {
    async fn real() -> Self {
        let model = ScriptedModel::start(|request| {
            let model = request.json()["model"].as_str().unwrap();
            let step =
                script(model, &request.system(), &request.user_text(), &request.tool_results());
            let chunk = |reply: Reply, text| reply.and_text(text).and_delay(step.pace);
            let reply = step.chunks.iter().fold(Reply::new(), chunk);
            let reply = step.calls.into_iter().fold(reply, |reply, it| reply.and_call(it.0, it.1));
            if step.fails { Reply::error(400, "the provider refused") } else { reply }
        });
        Self::Real(TestServer::start().await.unwrap().into(), model.await.unwrap())
    }

    async fn dial(&self) -> Client {
        let socket = match self {
            Self::Real(server, _) => Either::Left(other_client::dial(server).await),
            Self::StandIn(letta) => {
                let stream = letta.dial(0).unwrap();
                Either::Right(WebSocketStream::from_raw_socket(stream, Role::Client, None).await)
            }
        };
        Client { socket, unread: Vec::new(), scope: Value::Null }
    }

    /// Restarts the server, and returns a client of the same conversation.
    async fn restart(&mut self, scope: &Value) -> Client {
        match self {
            Self::Real(server, _) => server.restart().await.unwrap(),
            Self::StandIn(letta) => letta.restart(),
        }
        let mut client = Client { scope: scope.clone(), ..self.dial().await };
        client.warm_up().await;
        client
    }

    /// A client with a new agent, and whether the server has the pinned version's habits.
    async fn set_up(&self) -> (Client, bool) {
        let mut client = self.dial().await;
        let (url, is_pinned) = match self {
            Self::Real(_, model) => {
                (model.base_url(), is_pinned_letta(&client.ask("app_server_info", json!({})).await))
            }
            Self::StandIn(_) => ("http://127.0.0.1:1/v1".to_owned(), true),
        };
        let provider = json!({"target": "local", "provider_id": "openai-compatible", "fields": {"baseUrl": url}});
        client.must("connect_provider", provider).await;
        let listed = client.must("list_connect_providers", json!({"target": "local"})).await;
        let connected =
            listed["providers"].as_array().unwrap().iter().map(|it| &it["connected_providers"][0]);
        let urls = connected
            .filter(|it| it["provider_name"] == "openai-compatible")
            .map(|it| &it["base_url"]);
        assert_eq!(Vec::from_iter(urls), [&json!(url)]);
        client.warm_up().await;
        client.new_agent("first").await;
        (client, is_pinned)
    }

    /// A second connection, which has started the same conversation.
    async fn join(&self, scope: &Value) -> Client {
        let mut client = Client { scope: scope.clone(), ..self.dial().await };
        client.start().await;
        client
    }
}

impl Client {
    async fn tell(&mut self, command: Value) {
        self.socket.send(Message::text(command.to_string())).await.unwrap();
    }

    async fn next_where(&mut self, is_wanted: impl Fn(&Value) -> bool) -> Value {
        loop {
            if let Some(found) = self.unread.iter().position(&is_wanted) {
                return self.unread.remove(found);
            }
            let message = within(self.socket.next()).await.unwrap().unwrap();
            self.unread.extend(serde_json::from_slice(&message.into_data()));
        }
    }

    /// The next frame or delta of a kind about the conversation.
    async fn next(&mut self, kind: &str) -> Value {
        let id = self.scope["conversation_id"].clone();
        let is_of_kind = |it: &Value| it["type"] == kind || it["delta"]["message_type"] == kind;
        self.next_where(|it| is_of_kind(it) && it["runtime"]["conversation_id"] == id).await
    }

    async fn ask(&mut self, kind: &str, mut command: Value) -> Value {
        let id = json!(uuid::Uuid::new_v4().to_string());
        (command["type"], command["request_id"]) = (kind.into(), id.clone());
        self.tell(command).await;
        self.next_where(|frame| frame["request_id"] == id).await
    }

    async fn must(&mut self, kind: &str, command: Value) -> Value {
        let answer = self.ask(kind, command).await;
        assert_eq!(answer["success"], true, "{answer}");
        answer
    }

    /// `command`, with the ids of the agent and the conversation.
    fn about(&self, mut command: Value) -> Value {
        command.as_object_mut().unwrap().extend(self.scope.as_object().unwrap().clone());
        command
    }

    async fn warm_up(&mut self) {
        self.must("list_models", json!({})).await;
        let models = self.must("list_models", json!({})).await["available_handles"].take();
        assert!(models.as_array().unwrap().contains(&ScriptedModel::MODEL.into()), "{models}");
    }

    async fn new_agent(&mut self, tag: &str) -> Value {
        let body = json!({"name": "bare", "model": ScriptedModel::MODEL, "system": "Help.", "tags": [tag]});
        let agent = self.must("agent_create", json!({"body": body})).await["agent"].take();
        self.scope = json!({"agent_id": agent["id"]});
        agent
    }

    async fn new_conversation(&mut self) {
        let body = json!({"agent_id": self.scope["agent_id"], "tags": ["made"]});
        let made = self.must("conversation_create", json!({"body": body})).await;
        self.enter(&made).await;
    }

    async fn fork(&mut self, body: Value) {
        let made = self.must("conversation_fork", self.about(json!({"body": body}))).await;
        self.enter(&made).await;
    }

    async fn enter(&mut self, made: &Value) {
        self.scope["conversation_id"] = made["conversation"]["id"].clone();
        self.start().await;
    }

    async fn start(&mut self) {
        let pay = json!({"name": "pay", "description": "Pay", "parameters": {"type": "object"}, "auto_background": false});
        let start = json!({"mode": "strict", "recover_approvals": false, "skill_sources": [], "external_tools": [{"tools": [pay]}]});
        self.must("runtime_start", self.about(start)).await;
    }

    /// Sends an input whose id is its text. With `otid` it begins at once or is refused.
    async fn offer(&mut self, id_field: &str, text: &str) -> Value {
        let message =
            json!({"role": "user", "content": [{"type": "text", "text": text}], id_field: text});
        let payload = json!({"kind": "create_message", "messages": [message], "client_toolset": {"base": "none"}, "client_tool_allowlist": ["pay"]});
        self.ask("input", json!({"runtime": self.scope, "payload": payload})).await
    }

    async fn say(&mut self, text: &str) {
        assert_eq!(self.offer("client_message_id", text).await["accepted"], true);
    }

    async fn end(&mut self) -> Value {
        self.next("turn_finished").await["stop_reason"].take()
    }

    async fn turn(&mut self, text: &str) {
        self.say(text).await;
        assert_eq!(self.end().await, "end_turn");
    }

    async fn decide(&mut self, request: &Value, decision: Value) {
        let payload = json!({"kind": "approval_response", "request_id": request["request_id"], "decision": decision});
        self.tell(json!({"type": "input", "runtime": self.scope, "payload": payload})).await;
    }

    /// Begins a turn that stays at its call's request for a result.
    async fn begin_call(&mut self) -> Value {
        self.say("pay").await;
        let request = self.next("control_request").await;
        self.decide(&request, json!({"behavior": "allow"})).await;
        self.next("external_tool_call_request").await
    }

    async fn answer(&mut self, call: &Value, text: &str) {
        let result = json!({"content": [{"type": "text", "text": text}]});
        self.tell(json!({"type": "external_tool_call_response", "request_id": call["request_id"], "result": result})).await;
    }

    async fn abort(&mut self) -> Value {
        self.ask("abort_message", json!({"runtime": self.scope})).await["aborted"].take()
    }

    /// Whether the conversation looks idle, and what its queue holds.
    async fn sync(&mut self) -> (bool, Vec<Value>) {
        self.must("list_models", json!({})).await;
        self.unread.retain(|it| it["type"] != "update_loop_status" && it["type"] != "update_queue");
        self.must("sync", json!({"runtime": self.scope, "recover_approvals": false})).await;
        let is_idle =
            self.next("update_loop_status").await["loop_status"]["status"] == "WAITING_ON_INPUT";
        (is_idle, serde_json::from_value(self.next("update_queue").await["queue"].take()).unwrap())
    }

    async fn page(&mut self, query: Value) -> Value {
        let list = json!({"conversation_id": self.scope["conversation_id"], "query": query});
        self.must("conversation_messages_list", list).await
    }

    /// The gist of each record, oldest first. A record of only Letta's reminders has none.
    async fn history(&mut self) -> Vec<String> {
        let gist = |row: &Value| {
            let parts = row["content"].as_array().into_iter().flatten();
            let texts = parts
                .map(|part| &part["text"])
                .chain([&row["tool_call"]["name"], &row["tool_return"]]);
            texts
                .filter_map(Value::as_str)
                .find(|it| !it.starts_with("<system-reminder>"))
                .map(str::to_owned)
        };
        let page = self.page(json!({"order": "desc", "limit": 100})).await;
        page["messages"].as_array().unwrap().iter().rev().filter_map(gist).collect()
    }

    /// Returns when the server has closed its side too.
    async fn close(mut self) -> Value {
        self.socket.close().await.unwrap();
        while within(self.socket.next()).await.is_some_and(|read| read.is_ok()) {}
        self.scope
    }
}

async fn agents_conversations_and_memory(letta: &Letta) {
    let (mut client, _) = letta.set_up().await;
    let agent = client.new_agent("second").await;
    assert_eq!(agent["tags"], json!(["second", "git-memory-enabled"]));
    let tagged =
        client.must("agent_list", json!({"query": {"tags": ["second"]}})).await["agents"].take();
    assert_eq!((&tagged[0]["id"], &tagged[1]), (&agent["id"], &Value::Null));
    client.must("enable_memfs", client.about(json!({}))).await;
    client.must("agent_update", client.about(json!({"body": {"name": "renamed"}}))).await;
    assert_eq!(
        client.must("agent_retrieve", client.about(json!({}))).await["agent"]["name"],
        "renamed"
    );

    let default = json!({"agent_id": agent["id"], "conversation_id": "default"});
    let off = json!({"runtime": default, "scope": "global", "settings": {"trigger": "off", "step_count": 25}});
    client.must("set_reflection_settings", off).await;
    let dreaming = client.must("get_reflection_settings", json!({"runtime": default})).await;
    assert_eq!(dreaming["reflection_settings"]["trigger"], "off");

    client.new_conversation().await;
    client.turn("one").await;
    let file = client.about(json!({"path": "note.md"}));
    let missing = client.ask("read_memory_file", file.clone()).await;
    assert!(missing["success"] == false && missing["error"].to_string().contains("ENOENT:"));
    client.must("read_memory_file", client.about(json!({"path": "MEMORY.md"}))).await;
    let content = "---\nname: note\ndescription: A note\n---\nthe secret\n";
    for is_new in [true, false] {
        let write = client.about(json!({"path": "note.md", "content": content}));
        assert_eq!(client.must("write_memory_file", write).await["committed"], is_new);
    }
    let at_head = client.about(json!({"file_path": "note.md", "ref": "HEAD"}));
    assert_eq!(client.must("memory_file_at_ref", at_head).await["content"], content);
    // The prompt has the change only once it is compiled again.
    client.turn("two").await;
    client.turn("recall").await;
    client
        .must("conversation_recompile", client.about(json!({"body": {"agent_id": agent["id"]}})))
        .await;
    let all = client.history().await;
    assert_eq!(all, ["one", "ok", "two", "ok", "recall", "knows: false"]);

    let newest = client.page(json!({"order": "desc", "limit": 4})).await;
    assert_eq!(
        (&newest["messages"][1]["otid"], &newest["has_more"]),
        (&json!("recall"), &json!(true))
    );
    let oldest =
        client.page(json!({"order": "desc", "limit": 4, "before": newest["next_before"]})).await;
    assert_eq!(
        (&oldest["messages"][1]["otid"], &oldest["has_more"]),
        (&json!("one"), &json!(false))
    );
    assert_eq!(
        client.page(json!({"order": "asc", "limit": 1})).await["messages"]
            .as_array()
            .unwrap()
            .len(),
        1
    );

    client.must("conversation_update", client.about(json!({"body": {"archived": true}}))).await;
    let source =
        client.must("conversation_retrieve", client.about(json!({}))).await["conversation"].take();
    assert_eq!((&source["archived"], &source["tags"]), (&json!(true), &json!(["made"])));
    client.fork(json!({"message_id": oldest["messages"][0]["id"]})).await;
    client.turn("recall").await;
    assert_eq!(client.history().await, ["one", "ok", "recall", "knows: true"]);
    let listed =
        client.must("conversation_list", json!({"query": {"agent_id": agent["id"]}})).await;
    let is_tagged = |it: &&Value| it["tags"] == json!(["made"]);
    let listed = listed["conversations"].as_array().unwrap();
    assert_eq!((listed.len(), listed.iter().filter(is_tagged).count()), (2, 1));

    let listed = client.must("list_memory", client.about(json!({}))).await["entries"].take();
    assert!(listed.as_array().unwrap().iter().any(|entry| entry["relative_path"] == "note.md"));
    assert_eq!(client.must("delete_memory_file", file).await["committed"], true);
    let commits =
        client.must("memory_history", client.about(json!({"limit": 2}))).await["commits"].take();
    assert_eq!(commits.as_array().unwrap().len(), 2);
    for (commit, is_deleted) in [(&commits[0]["sha"], true), (&commits[1]["sha"], false)] {
        let diff =
            client.must("memory_commit_diff", client.about(json!({"sha": commit}))).await["diff"]
                .to_string();
        assert!(diff.contains("diff --git a/note.md b/note.md"), "{diff}");
        let file = client.about(json!({"file_path": "note.md", "ref": commit}));
        let is_gone = client.ask("memory_file_at_ref", file).await["success"] == false;
        assert_eq!([diff.contains("deleted file mode"), is_gone], [is_deleted; 2]);
    }
    client.must("agent_delete", client.about(json!({}))).await;
    for kind in ["agent_retrieve", "conversation_retrieve"] {
        assert_eq!(client.ask(kind, client.about(json!({}))).await["success"], false, "{kind}");
    }
}

async fn turns_calls_and_aborts(letta: &Letta) {
    let (mut client, is_pinned) = letta.set_up().await;
    client.new_conversation().await;
    assert_eq!(client.abort().await, false);

    // Both calls are decided before either runs, and their results are stored together.
    assert_eq!(client.offer("otid", "pay twice").await["accepted"], is_pinned);
    if !is_pinned {
        client.say("pay twice").await;
    }
    assert_eq!(client.next("stop_reason").await["delta"]["stop_reason"], "requires_approval");
    for cents in [1, 2] {
        let request = client.next("control_request").await;
        assert_eq!(request["request"]["input"], json!({"cents": cents}));
        client.decide(&request, json!({"behavior": "allow"})).await;
    }
    for cents in [1, 2] {
        let call = client.next("external_tool_call_request").await;
        assert_eq!((&call["tool_name"], &call["input"]), (&json!("pay"), &json!({"cents": cents})));
        assert_eq!(client.history().await, ["pay twice", "pay", "pay"]);
        client.answer(&call, &cents.to_string()).await;
    }
    assert_eq!(client.end().await, "end_turn");
    assert_eq!(client.history().await[3..], ["1", "2", "got 1 and 2"]);

    // During a turn, an input is refused unless it may queue.
    client.new_conversation().await;
    client.say("pay").await;
    let request = client.next("control_request").await;
    assert_eq!(client.offer("otid", "now").await["accepted"], false);
    assert_eq!(client.sync().await, (false, Vec::new()));
    client.decide(&request, json!({"behavior": "deny", "message": "Not today."})).await;
    assert_eq!(client.next("tool_return_message").await["delta"]["status"], "error");
    assert_eq!(client.end().await, "end_turn");
    assert!(client.history().await[3].ends_with("Not today."));
    client.say("ramble").await;
    while client.next("assistant_message").await["delta"]["content"][0]["text"] != "On. " {}
    assert_eq!(client.offer("client_message_id", "later").await["disposition"], "queued");
    assert_eq!(client.abort().await, true);
    assert_eq!(client.end().await, "cancelled");

    client.new_conversation().await;
    client.say("pay").await;
    client.next("control_request").await;
    assert_eq!((client.abort().await, client.end().await), (json!(true), json!("cancelled")));
    client.turn("next").await;

    // An abort waits for a call's result, and then drops it.
    client.new_conversation().await;
    let call = client.begin_call().await;
    assert_eq!(client.abort().await, true);
    client.answer(&call, "paid").await;
    assert_eq!(client.end().await, "cancelled");
    client.turn("next").await;
    assert_eq!(client.history().await, ["pay", "pay", "Interrupted by user", "next", "ok"]);

    client.new_conversation().await;
    client.say("fail").await;
    assert!(["error", "llm_api_error"].contains(&client.end().await.as_str().unwrap()));
    assert_eq!(client.history().await, ["fail"]);

    // An id that has been used is accepted, and nothing comes of it.
    client.say("fail").await;
    client.turn("fresh").await;
    assert_eq!(client.history().await, ["fail", "fresh", "ok"]);

    let none = json!({"updates": [{"runtimes": [client.scope], "external_tools": []}]});
    client.must("runtime_external_tools_update", none).await;
}

async fn disconnects(letta: &Letta) {
    let (mut client, is_pinned) = letta.set_up().await;
    // The turn of a lone client is cancelled.
    client.new_conversation().await;
    client.begin_call().await;
    let mut client = letta.join(&client.close().await).await;
    client.say("next").await;
    while client.end().await != "end_turn" {}
    assert!(!client.history().await.iter().any(|gist| gist.starts_with("got ")));

    // With a second subscriber, a call fails and the model goes on.
    client.new_conversation().await;
    let mut second = letta.join(&client.scope).await;
    client.begin_call().await;
    client.close().await;
    assert_eq!(second.end().await, "end_turn");
    assert!(second.history().await.last().unwrap().starts_with("got "));

    // An approval waits, and any subscriber may give it.
    second.new_conversation().await;
    let mut client = letta.join(&second.scope).await;
    second.say("pay").await;
    let request = client.next("control_request").await;
    second.close().await;
    assert_eq!(client.sync().await, (false, Vec::new()));
    client.decide(&request, json!({"behavior": "deny", "message": "No."})).await;
    assert_eq!(client.end().await, "end_turn");

    // A lone client that leaves during a reply leaves the conversation stuck, but not its fork.
    client.new_conversation().await;
    client.say("ramble").await;
    client.next("assistant_message").await;
    let mut client = letta.join(&client.close().await).await;
    client.say("next").await;
    let end = client
        .next_where(|it| it["type"] == "turn_finished" && it["stop_reason"] != "cancelled")
        .await;
    assert_eq!(end.to_string().contains("already has an active run"), is_pinned, "{end}");
    client.fork(json!({})).await;
    client.turn("in the fork").await;
}

async fn restarts(letta: &mut Letta) {
    let (mut client, is_pinned) = letta.set_up().await;
    let mut scopes = Vec::new();
    for id_field in ["client_message_id", "client_message_id", "otid"] {
        client.new_conversation().await;
        if client.offer(id_field, "pay").await["accepted"] == true {
            client.next("control_request").await;
        }
        scopes.push(client.scope.clone());
    }

    // An unfinished input that could queue is queued again, until it is removed.
    let mut client = letta.restart(&scopes[0]).await;
    let (is_idle, queue) = client.sync().await;
    assert_eq!((is_idle, queue.len(), &queue[0]["client_message_id"]), (true, 1, &json!("pay")));
    for is_there in [true, false] {
        let remove = json!({"runtime": client.scope, "item_id": queue[0]["id"]});
        assert_eq!(client.ask("remove_queue_item", remove).await["success"], is_there);
    }
    client.start().await;
    client.turn("next").await;
    let said = Vec::from_iter(client.history().await.into_iter().filter(|gist| gist == "pay"));
    assert_eq!(said.len(), 2, "the input and its call");

    // Starting the conversation runs it again.
    client.scope = scopes[1].clone();
    client.start().await;
    client.next("control_request").await;
    assert_eq!(client.history().await.iter().filter(|gist| *gist == "pay").count(), 4);

    // One that could not queue is forgotten.
    client.scope = scopes[2].clone();
    assert_eq!(client.sync().await, (true, Vec::new()));
    assert_eq!(client.history().await.is_empty(), !is_pinned);
}

/// After a failure, an input with no message has the model asked again, and that can be another.
async fn asking_again(letta: &Letta) {
    let (mut client, _) = letta.set_up().await;
    client.new_conversation().await;
    client.say("fail over").await;
    assert_ne!(client.end().await, "end_turn");
    let change = json!({"body": {"model": ScriptedModel::OTHER_MODEL}});
    client.must("conversation_update", client.about(change)).await;
    let payload =
        json!({"kind": "create_message", "messages": [], "client_toolset": {"base": "none"}});
    let accepted = client.ask("input", json!({"runtime": client.scope, "payload": payload})).await;
    assert_eq!(accepted["disposition"], "started");
    assert_eq!(client.end().await, "end_turn");
    assert_eq!(client.history().await, ["fail over", "ok"]);

    // A fork has its source's model.
    client.fork(json!({})).await;
    client.turn("fail over").await;
}

/// They share a server, since the real one takes seconds to start.
async fn contract(mut letta: Letta) {
    agents_conversations_and_memory(&letta).await;
    turns_calls_and_aborts(&letta).await;
    asking_again(&letta).await;
    disconnects(&letta).await;
    restarts(&mut letta).await;
}

#[test]
fn holds_on_the_stand_in() {
    let mut machine = Machine::new(Duration::ZERO, 0, || None);
    let letta = StandIn::start(machine.handle(), Arc::new(Scripted));
    machine.block_on(contract(Letta::StandIn(letta)));
}

#[tokio::test]
async fn holds_on_real_letta() {
    contract(Letta::real().await).await;
}
