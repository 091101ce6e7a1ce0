//! A provider that refuses requests by rules, in words that nobody has listed.

use std::sync::{Arc, Mutex};

use letta_agent::{
    AgentDefinitionBuilder, Conversation, Image, Permission, Tool,
    testing::{ModelRequest, Reply, ScriptedModel},
};
use serde_json::{Value, json};

use crate::common::*;

pub const ALL_FORMATS: [&str; 4] = [
    ScriptedModel::MODEL,
    ScriptedModel::ANTHROPIC_MODEL,
    ScriptedModel::OPENAI_MODEL,
    ScriptedModel::GOOGLE_MODEL,
];
/// The word that [`Rule::Word`] refuses. The model and a tool write it for `do:say`, `do:muse`
/// and `do:look`.
pub const POISON: &str = "hemlock";

/// What the provider refuses.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Rule {
    Word,
    /// The same, by its model declining after it has begun.
    WordInReply,
    /// Two texts, if a request has both.
    Both(&'static str, &'static str),
    BytesOver(usize),
    /// A prompt and an output limit that are together over so many tokens.
    WindowOf(u64),
    LimitOver(u64),
    PicturesOver(usize),
    /// A field of this name, wherever it is.
    Field(&'static str),
    UserAfterTool,
    UserAfterUser,
    SystemRole,
    ListOfParts,
    LongCallId,
}

impl Rule {
    fn refuses(self, request: &ModelRequest) -> bool {
        let (body, text) = (request.json(), request.json().to_string());
        let roles: Vec<_> = messages(body).iter().filter_map(|it| it["role"].as_str()).collect();
        let has_order =
            |order: [&str; 2]| is_chat(request) && roles.windows(2).any(|it| it == order);
        let limit = output_limit(body).unwrap_or(0);
        match self {
            Self::Word | Self::WordInReply => text.contains(POISON),
            Self::Both(one, other) => text.contains(one) && text.contains(other),
            Self::BytesOver(bytes) => text.len() > bytes,
            Self::WindowOf(tokens) => text.len() as u64 / 4 + limit > tokens,
            Self::LimitOver(most) => limit > most,
            Self::PicturesOver(most) => pictures(request) > most,
            Self::Field(name) => text.contains(&format!("\"{name}\":")),
            Self::UserAfterTool => has_order(["tool", "user"]),
            Self::UserAfterUser => has_order(["user", "user"]),
            Self::SystemRole => roles.contains(&"system"),
            Self::ListOfParts => {
                let is_texts =
                    |it: &Value| it["content"].is_array() && !it.to_string().contains("image_url");
                is_chat(request) && messages(body).iter().any(is_texts)
            }
            Self::LongCallId => messages(body)
                .iter()
                .filter_map(|it| it["tool_call_id"].as_str())
                .any(|id| id.len() != 9),
        }
    }
}

fn is_chat(request: &ModelRequest) -> bool {
    request.path().ends_with("/chat/completions")
}

pub fn messages(body: &Value) -> &[Value] {
    ["messages", "input", "contents"].into_iter().find_map(|list| body[list].as_array()).unwrap()
}

pub fn output_limit(body: &Value) -> Option<u64> {
    let places = [
        "/max_tokens",
        "/max_completion_tokens",
        "/max_output_tokens",
        "/generationConfig/maxOutputTokens",
    ];
    places.into_iter().find_map(|place| body.pointer(place)?.as_u64())
}

pub fn pictures(request: &ModelRequest) -> usize {
    request.json().to_string().matches("iVBORw0KGgo").count()
}

pub fn picture() -> Image {
    Image::from_base64(PIXEL).unwrap()
}

pub fn is_summary(request: &ModelRequest) -> bool {
    request.json().to_string().contains("Generate the summary.")
}

pub fn is_trial(request: &ModelRequest) -> bool {
    request.header("x-letta-agent-trial").is_some()
}

/// Does what the last message says after `do:`. So a message that came twice would be done twice.
fn obey(request: &ModelRequest) -> Reply {
    let last = messages(request.json()).last().unwrap().to_string();
    let order = last.rsplit_once("do:").map_or("", |(_, order)| order);
    let number =
        |after: &str| after.split(|c: char| !c.is_ascii_digit()).next().unwrap().parse().unwrap();
    match order.split_at_checked(4) {
        _ if is_summary(request) => Reply::text("Summary."),
        Some(("pay ", after)) => pay(number(after)),
        Some(("look", _)) => Reply::call("look", json!({"bytes": 0})),
        Some(("read", after)) => Reply::call("look", json!({"bytes": number(&after[1..])})),
        Some(("say ", _)) => Reply::text(format!("Mind the {POISON}.")),
        Some(("muse", _)) => Reply::new().and_reasoning(format!("Not {POISON}.")).and_text("ok"),
        _ => Reply::text("ok"),
    }
}

#[derive(serde::Deserialize, schemars::JsonSchema)]
struct Look {
    bytes: u32,
}

/// A conversation with the provider, through a gateway that knows nothing of it yet.
pub struct Picky {
    pub model: ScriptedModel,
    pub runtime: pool::PooledRuntime,
    pub ledger: Ledger,
    rules: Arc<Mutex<Vec<Rule>>>,
}

impl Picky {
    pub async fn start(rules: &[Rule]) -> Self {
        let rules = Arc::new(Mutex::new(rules.to_vec()));
        let in_force = Arc::clone(&rules);
        let model = ScriptedModel::start(move |request| {
            assert!(!request.mentions("<system-reminder>seal"), "{}", request.json());
            match in_force.lock().unwrap().iter().find(|rule| rule.refuses(request)) {
                Some(Rule::WordInReply) => Reply::refusal("Das mache ich nicht."),
                Some(rule) => {
                    Reply::error(if *rule == Rule::Word { 403 } else { 400 }, "Fehler 7731")
                }
                None => obey(request),
            }
        });
        let model = model.await.unwrap();
        let runtime = pool::start_with(&model, |builder| builder).await;
        Self { model, runtime, ledger: Ledger::default(), rules }
    }

    pub fn refuse(&self, rules: &[Rule]) {
        *self.rules.lock().unwrap() = rules.to_vec();
    }

    pub fn define(&self, model: &str) -> AgentDefinitionBuilder {
        let look = Tool::new("look", "Look", |Look { bytes }, _| async move {
            Ok(match bytes {
                0 => format!("A jar of {POISON}."),
                _ => format!("{}The end.", "page ".repeat(bytes as usize / 5)),
            })
        });
        define_on(model).tool(self.ledger.tool(), Permission::Allow).tool(look, Permission::Allow)
    }

    pub async fn chat(&self, model: &str) -> Conversation {
        chat(&self.runtime, self.define(model)).await
    }

    /// Runs a plain turn, and returns its request if that was the only one.
    pub async fn costs_one_request(&self, chat: &Conversation) -> ModelRequest {
        self.model.take_requests();
        assert_eq!(run(chat, "And now?").await.into_result().unwrap().text, "ok");
        let mut requests = self.model.take_requests();
        assert_eq!(requests.len(), 1, "{:?}", self.rules);
        requests.remove(0)
    }

    pub async fn stop(self) {
        self.runtime.shutdown().await.unwrap();
    }
}
