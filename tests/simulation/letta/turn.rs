//! The stand-in's turns, and what a restart forgets: subscribers, tools, queues and run locks.

use std::{
    collections::{BTreeMap, BTreeSet, VecDeque},
    time::Duration,
};

use serde_json::{Value, json};

use super::{
    Body, Request, Server, SocketId, Step, ToolUse,
    data::{Conversation, Input},
    list, text,
};

/// How long after its acceptance an input is stored.
const START_UP: Duration = Duration::from_millis(10);

/// A conversation that some command has named since the last start.
#[derive(Default)]
pub struct Loaded {
    scope: Value,
    subscribers: BTreeSet<SocketId>,
    /// Each connection's tools, with their timeouts.
    tools: BTreeMap<SocketId, BTreeMap<String, Duration>>,
    queue: Vec<(Input, Option<SocketId>)>,
    turn: Option<Turn>,
    /// A disconnect has left the run lock taken.
    is_stuck: bool,
}

struct Turn {
    sender: Option<SocketId>,
    inputs: Vec<Input>,
    stage: Stage,
    /// Only the latest timer counts.
    timer: u64,
    run: Option<String>,
    last_seq: u64,
    is_aborted: bool,
    /// The step's calls that have yet to be decided.
    undecided: VecDeque<ToolUse>,
    /// Those that have yet to run, each with the reason if it was denied.
    decided: VecDeque<(ToolUse, Option<String>)>,
    /// They are stored together, when the step's last call has ended.
    results: Vec<Body>,
}

enum Stage {
    Starting,
    Streaming { step: Step, sent: usize },
    Approving,
    Running { request: String, on: SocketId },
}

impl Server {
    /// Returns whether the command is one about turns.
    pub(super) fn command_for_turns(&mut self, from: SocketId, command: &Value) -> bool {
        let kind = text(&command["type"]);
        let scope = match kind {
            "runtime_start" => command,
            "input" | "sync" | "abort_message" | "remove_queue_item" => &command["runtime"],
            "runtime_external_tools_update" => {
                for update in list(&command["updates"]) {
                    for scope in list(&update["runtimes"]) {
                        self.register(text(&scope["conversation_id"]), from, update);
                    }
                }
                self.respond(from, command, Ok(json!({})));
                return true;
            }
            "external_tool_call_response" => {
                self.on_result(command);
                return true;
            }
            _ => return false,
        };
        let id = text(&scope["conversation_id"]);
        if let Err(error) = self.load(scope, from) {
            self.respond(from, command, Err(error));
            return true;
        }
        match kind {
            "input" if command["payload"]["kind"] == "approval_response" => {
                self.on_decision(id, &command["payload"]);
            }
            "input" => self.on_input(id, from, command),
            "abort_message" => self.on_abort(id, from, command),
            "remove_queue_item" => {
                let queue = &mut self.loaded(id).queue;
                let found = queue.iter().position(|(input, _)| command["item_id"] == input.id);
                let removed = found.map(|index| queue.remove(index).0);
                self.strike_off(id, removed.as_slice());
                self.respond(from, command, removed.map(|_| json!({})).ok_or_else(String::new));
                self.report_queue(id);
            }
            _ => {
                self.report_status(id);
                self.report_queue(id);
                self.respond(from, command, Ok(json!({})));
                if kind == "runtime_start" {
                    self.register(id, from, command);
                    self.start_queued(id);
                }
            }
        }
        true
    }

    /// A new connection sets off every replay that has been loaded.
    pub(super) fn on_connect(&mut self) {
        Vec::from_iter(self.loaded.keys().cloned()).iter().for_each(|id| self.start_queued(id));
    }

    pub(super) fn on_disconnect(&mut self, gone: SocketId) {
        for id in &Vec::from_iter(self.loaded.keys().cloned()) {
            let loaded = self.loaded(id);
            loaded.tools.remove(&gone);
            let was_last = loaded.subscribers.remove(&gone) && loaded.subscribers.is_empty();
            let Some(turn) = &mut loaded.turn else { continue };
            turn.is_aborted |= was_last;
            match turn.stage {
                Stage::Streaming { .. } => loaded.is_stuck |= was_last,
                Stage::Running { on, .. } if on == gone => {
                    self.end_call(id, false, "External tool connection closed".to_owned());
                }
                Stage::Approving if was_last => self.cancel(id),
                _ => {}
            }
        }
    }

    fn loaded(&mut self, id: &str) -> &mut Loaded {
        self.loaded.get_mut(id).unwrap()
    }

    fn turn(&mut self, id: &str) -> &mut Turn {
        self.loaded(id).turn.as_mut().unwrap()
    }

    /// `None` if its agent has been deleted.
    fn stored(&mut self, id: &str) -> Option<&mut Conversation> {
        self.data.conversations.get_mut(id)
    }

    fn store(&mut self, id: &str, body: Body) {
        if let Some(conversation) = self.stored(id) {
            conversation.push(body);
        }
    }

    fn load(&mut self, scope: &Value, by: SocketId) -> Result<(), String> {
        let id = &scope["conversation_id"];
        let unfinished = self.data.conversation(id)?.ledger.iter().filter(|(_, is_done)| !is_done);
        let loaded = self.loaded.entry(text(id).to_owned()).or_insert_with(|| Loaded {
            scope: json!({"agent_id": scope["agent_id"], "conversation_id": id}),
            queue: unfinished.map(|(input, _)| (input.clone(), None)).collect(),
            ..Loaded::default()
        });
        loaded.subscribers.insert(by);
        Ok(())
    }

    fn strike_off(&mut self, id: &str, inputs: &[Input]) {
        for (entry, is_done) in self.stored(id).into_iter().flat_map(|it| &mut it.ledger) {
            *is_done |= inputs.iter().any(|input| input.id == entry.id);
        }
    }

    fn register(&mut self, id: &str, by: SocketId, command: &Value) {
        let tool = |tool: &Value| {
            let timeout = Duration::from_millis(tool["timeout_ms"].as_u64().unwrap_or(300_000));
            (text(&tool["name"]).to_owned(), timeout)
        };
        let tools = list(&command["external_tools"]).iter().flat_map(|it| list(&it["tools"]));
        if let Some(loaded) = self.loaded.get_mut(id) {
            loaded.tools.insert(by, tools.map(tool).collect());
        }
    }

    fn publish(&self, id: &str, mut frame: Value) {
        let loaded = &self.loaded[id];
        frame["runtime"] = loaded.scope.clone();
        loaded.subscribers.iter().for_each(|to| self.send(*to, &frame));
    }

    fn stream(&mut self, id: &str, mut delta: Value) {
        let turn = self.turn(id);
        turn.last_seq += 1;
        (delta["run_id"], delta["seq_id"]) = (turn.run.clone().into(), turn.last_seq.into());
        self.publish(id, json!({"type": "stream_delta", "delta": delta}));
    }

    fn report_status(&self, id: &str) {
        let status = match self.loaded[id].turn.as_ref().filter(|turn| !turn.is_aborted) {
            None => "WAITING_ON_INPUT",
            Some(_) => "PROCESSING_API_RESPONSE",
        };
        self.publish(id, json!({"type": "update_loop_status", "loop_status": {"status": status}}));
    }

    fn report_queue(&self, id: &str) {
        let item = |(input, _): &(Input, _)| json!({"id": input.id, "client_message_id": input.id});
        let queue = Vec::from_iter(self.loaded[id].queue.iter().map(item));
        self.publish(id, json!({"type": "update_queue", "queue": queue}));
    }

    fn on_input(&mut self, id: &str, from: SocketId, command: &Value) {
        let message = &command["payload"]["messages"][0];
        let may_queue = message.get("client_message_id");
        let input = Input {
            id: text(may_queue.unwrap_or(&message["otid"])).to_owned(),
            parts: list(&message["content"]).iter().map(|it| text(&it["text"]).into()).collect(),
        };
        let is_free = self.loaded[id].turn.is_none() && self.loaded[id].queue.is_empty();
        let answer = json!({
            "type": "input_accepted",
            "request_id": command["request_id"],
            "runtime": command["runtime"],
            "accepted": is_free || may_queue.is_some(),
            "disposition": if is_free { "started" } else { "queued" },
        });
        self.send(from, &answer);
        if may_queue.is_some() {
            let ledger = &mut self.stored(id).unwrap().ledger;
            if ledger.iter().any(|(known, _)| known.id == input.id) {
                return;
            }
            ledger.push((input.clone(), false));
        }
        if is_free {
            self.start(id, Vec::from_iter((!message.is_null()).then_some(input)), Some(from));
        } else if may_queue.is_some() {
            self.loaded(id).queue.push((input, Some(from)));
            self.report_queue(id);
            self.start_queued(id);
        }
    }

    /// All that is queued becomes one turn.
    fn start_queued(&mut self, id: &str) {
        let loaded = self.loaded(id);
        let Some((_, sender)) = loaded.queue.first().filter(|_| loaded.turn.is_none()) else {
            return;
        };
        let sender = *sender;
        let inputs = Vec::from_iter(loaded.queue.drain(..).map(|(input, _)| input));
        for Input { id: otid, parts } in inputs.clone() {
            let echo = Body::User { otid, parts }.to_json();
            self.publish(id, json!({"type": "stream_delta", "delta": echo}));
        }
        self.start(id, inputs, sender);
    }

    fn start(&mut self, id: &str, inputs: Vec<Input>, sender: Option<SocketId>) {
        self.loaded(id).turn = Some(Turn {
            sender,
            inputs,
            stage: Stage::Starting,
            timer: 0,
            run: None,
            last_seq: 0,
            is_aborted: false,
            undecided: VecDeque::new(),
            decided: VecDeque::new(),
            results: Vec::new(),
        });
        self.enter(id, Stage::Starting, Some(START_UP));
    }

    /// Moves the turn to a stage, which ends by itself after `span`.
    fn enter(&mut self, id: &str, stage: Stage, span: Option<Duration>) {
        let (timer, id) = (self.next_id(), id.to_owned());
        let turn = self.turn(&id);
        (turn.stage, turn.timer) = (stage, timer);
        let Some(span) = span else { return };
        self.after(span, move |server| {
            let turn = server.loaded.get(&id).and_then(|loaded| loaded.turn.as_ref());
            if turn.is_some_and(|turn| turn.timer == timer) {
                server.on_timer(&id);
            }
        });
    }

    fn on_timer(&mut self, id: &str) {
        let (is_stuck, is_aborted) = (self.loaded[id].is_stuck, self.turn(id).is_aborted);
        match std::mem::replace(&mut self.turn(id).stage, Stage::Starting) {
            Stage::Running { .. } => self.end_call(id, false, "External tool timed out".to_owned()),
            _ if is_aborted => self.cancel(id),
            Stage::Starting if is_stuck => {
                self.finish(id, "error", Some("The conversation already has an active run"));
            }
            Stage::Streaming { step, sent } => self.go_on_streaming(id, step, sent),
            _ => {
                for Input { id: otid, parts } in self.turn(id).inputs.clone() {
                    self.store(id, Body::User { otid, parts });
                }
                self.ask_model(id);
            }
        }
    }

    fn ask_model(&mut self, id: &str) {
        let Some(conversation @ Conversation { prompt, records, .. }) =
            self.data.conversations.get(id)
        else {
            return self.finish(id, "error", Some("Conversation not found"));
        };
        let messages = records.iter().map(|record| &record.body).collect();
        let model = self.data.model_of(conversation);
        let step = self.surroundings.model(&Request { model, system: prompt, messages });
        let run = format!("local-run-{}", self.next_id());
        let (turn, pace) = (self.turn(id), step.pace);
        (turn.run, turn.last_seq) = (Some(run), 0);
        self.enter(id, Stage::Streaming { step, sent: 0 }, Some(pace));
    }

    fn go_on_streaming(&mut self, id: &str, step: Step, sent: usize) {
        if step.is_down {
            return self.finish(id, "llm_api_error", Some("503 the provider is down"));
        }
        if step.fails {
            return self.finish(id, "error", Some("400 the provider refused"));
        }
        if let Some(chunk) = step.chunks.get(sent) {
            // A partial answer is in history like a whole one.
            let last = self.stored(id).and_then(|it| it.records.last_mut()).filter(|_| sent > 0);
            match last.map(|record| &mut record.body) {
                Some(Body::Assistant(text)) => text.push_str(chunk),
                _ => self.store(id, Body::Assistant(chunk.clone())),
            }
            self.stream(id, Body::Assistant(chunk.clone()).to_json());
            let pace = step.pace;
            return self.enter(id, Stage::Streaming { step, sent: sent + 1 }, Some(pace));
        }
        let reason = if step.calls.is_empty() { "end_turn" } else { "requires_approval" };
        for (name, arguments) in step.calls {
            let call = ToolUse { id: format!("call_{}", self.next_id()), name, arguments };
            self.store(id, Body::Call(call.clone()));
            self.stream(id, Body::Call(call.clone()).to_json());
            self.turn(id).undecided.push_back(call);
        }
        let usage = json!({"message_type": "usage_statistics", "prompt_tokens": 11, "completion_tokens": 7});
        self.stream(id, usage);
        self.stream(id, json!({"message_type": "stop_reason", "stop_reason": reason}));
        match reason {
            "end_turn" => self.finish(id, reason, None),
            _ => self.ask_approval(id),
        }
    }

    /// One call at a time, and all before the first runs.
    fn ask_approval(&mut self, id: &str) {
        let Some(call) = self.turn(id).undecided.front().cloned() else { return self.run_call(id) };
        let request = json!({"subtype": "can_use_tool", "tool_name": call.name, "input": call.arguments, "tool_call_id": call.id});
        let request_id = format!("perm-{}", call.id);
        self.publish(
            id,
            json!({"type": "control_request", "request_id": request_id, "request": request}),
        );
        self.enter(id, Stage::Approving, None);
    }

    /// Any subscriber may decide.
    fn on_decision(&mut self, id: &str, payload: &Value) {
        let Some(turn) = &mut self.loaded(id).turn else { return };
        let is_asked = |call: &ToolUse| payload["request_id"] == format!("perm-{}", call.id);
        if turn.undecided.front().is_some_and(is_asked) {
            let denial = payload["decision"]["message"].as_str().map(str::to_owned);
            turn.decided.push_back((turn.undecided.pop_front().unwrap(), denial));
            self.ask_approval(id);
        }
    }

    fn run_call(&mut self, id: &str) {
        let turn = self.turn(id);
        let Some((call, denial)) = turn.decided.front().cloned() else {
            std::mem::take(&mut turn.results).into_iter().for_each(|it| self.store(id, it));
            return self.ask_model(id);
        };
        if let Some(reason) = denial {
            return self.end_call(
                id,
                false,
                format!("Error: request to call tool denied. User reason: {reason}"),
            );
        }
        // The request goes to the input's sender, or else to any connection that has the tool.
        let (sender, Loaded { tools, scope, .. }) = (turn.sender, &self.loaded[id]);
        let mut hosts = sender.iter().chain(tools.keys());
        let host = hosts.find_map(|host| Some((*host, *tools.get(host)?.get(&call.name)?)));
        let Some((on, timeout)) = host else {
            return self.end_call(id, false, format!("Tool not found: {}", call.name));
        };
        let request = format!("external-tool-{}", call.id);
        let frame = json!({
            "type": "external_tool_call_request",
            "request_id": request,
            "runtime": scope,
            "tool_call_id": call.id,
            "tool_name": call.name,
            "input": call.arguments,
        });
        self.stream(id, json!({"message_type": "client_tool_start", "tool_call_id": call.id}));
        self.send(on, &frame);
        self.enter(id, Stage::Running { request, on }, Some(timeout));
    }

    fn on_result(&mut self, command: &Value) {
        let awaits_it = |loaded: &Loaded| match loaded.turn.as_ref().map(|turn| &turn.stage) {
            Some(Stage::Running { request, .. }) => command["request_id"] == *request,
            _ => false,
        };
        if let Some(id) = self.loaded.iter().find(|it| awaits_it(it.1)).map(|it| it.0.clone()) {
            let result = &command["result"];
            let output = list(&result["content"]).iter().map(|it| text(&it["text"])).collect();
            self.end_call(&id, result["is_error"] != true, output);
        }
    }

    fn end_call(&mut self, id: &str, is_ok: bool, output: String) {
        let turn = self.turn(id);
        if turn.is_aborted {
            return self.cancel(id);
        }
        let result = Body::Result { call_id: turn.decided.pop_front().unwrap().0.id, output };
        let mut delta = result.to_json();
        delta["status"] = if is_ok { "success" } else { "error" }.into();
        turn.results.push(result);
        self.stream(id, delta);
        self.run_call(id);
    }

    /// A turn that waits for the model or for a tool ends only when that has spoken.
    fn on_abort(&mut self, id: &str, from: SocketId, command: &Value) {
        let turn = self.loaded(id).turn.as_mut();
        let is_approving = turn.as_ref().is_some_and(|turn| matches!(turn.stage, Stage::Approving));
        let is_hit = turn.map(|turn| turn.is_aborted = true).is_some();
        self.respond(from, command, Ok(json!({"runtime": command["runtime"], "aborted": is_hit})));
        if is_approving {
            self.cancel(id);
        }
    }

    fn cancel(&mut self, id: &str) {
        let Turn { undecided, decided, results, .. } = self.turn(id);
        let open = decided.drain(..).map(|(call, _)| call).chain(undecided.drain(..));
        let cut =
            |call: ToolUse| Body::Result { call_id: call.id, output: "Interrupted by user".into() };
        let results = Vec::from_iter(results.drain(..).chain(open.map(cut)));
        results.into_iter().for_each(|result| self.store(id, result));
        self.finish(id, "cancelled", None);
    }

    fn finish(&mut self, id: &str, reason: &str, error: Option<&str>) {
        let Turn { inputs, run, .. } = self.loaded(id).turn.take().unwrap();
        self.strike_off(id, &inputs);
        self.publish(
            id,
            json!({"type": "turn_finished", "stop_reason": reason, "run_id": run, "error": error}),
        );
        self.start_queued(id);
    }
}
