//! A shop's agent with the console mounted beside it, and what a test does as its page would.

use std::{
    future::ready,
    sync::{Arc, Mutex},
};

use axum::{Router, http::StatusCode};
use letta_agent::{
    AgentDefinition, AgentDefinitionBuilder, Audit, AuditRecord, Permission, Runtime, Tool,
    console::{self, Operator},
};
use serde_json::{Value, json};
use tokio::net::TcpListener;

use crate::common::{Ledger, PATIENCE, Payment, define};

/// `pay` is parked, and `tip` asks at a prompt.
pub fn desk(ledger: &Ledger) -> AgentDefinitionBuilder {
    let tip =
        Tool::with_state("tip", "Tip", ledger.clone(), |ledger, tip: Payment, cx| async move {
            ledger.enter(tip.cents, cx);
            Ok("tipped")
        });
    let pay = ledger.tool().summary(|it: Payment| {
        format!("Refund ${}.{:02} to the customer's card", it.cents / 100, it.cents % 100)
    });
    define("desk").tool(pay, Permission::Defer).tool(tip, Permission::Ask).ask_user()
}

/// Dana may act, and Vic may only look. Each has a path of their own, in place of a login.
pub struct Site {
    pub url: String,
}

impl Site {
    pub async fn serve(runtime: &Runtime, definition: &AgentDefinition) -> Self {
        let mount = |caller: Result<Operator, StatusCode>| {
            console::router(runtime, [definition.clone()], move |_| ready(caller.clone()))
        };
        let router = Router::new()
            .nest("/ops/dana", mount(Ok(Operator::admin("Dana"))))
            .nest("/vic", mount(Ok(Operator::viewer("Vic"))))
            .nest("/stranger", mount(Err(StatusCode::UNAUTHORIZED)));
        let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
        let url = format!("http://{}", listener.local_addr().unwrap());
        tokio::spawn(axum::serve(listener, router).into_future());
        Self { url }
    }

    pub fn dana(&self, hash: &str) -> String {
        format!("{}/ops/dana#{hash}", self.url)
    }

    pub fn post(&self, path: &str, body: &Value) -> reqwest::RequestBuilder {
        let client = reqwest::Client::builder().no_proxy().timeout(PATIENCE).build().unwrap();
        client
            .post(format!("{}{path}", self.url))
            .header("content-type", "application/json")
            .body(body.to_string())
    }

    pub async fn ask(&self, body: Value) -> Value {
        let text = self.post("/ops/dana", &body).send().await.unwrap().text().await.unwrap();
        serde_json::from_str(&text).unwrap_or(text.into())
    }
}

/// The request for an action in a tenant's conversation `main`.
pub fn act(tenant: &str, key: &str, action: Value) -> Value {
    let place = json!({"agent": "desk", "tenant": tenant, "conversation": "main"});
    json!({"ask": "act", "place": place, "key": key, "action": action})
}

#[derive(Clone, Default)]
pub struct Trail(Arc<Mutex<Vec<AuditRecord>>>);

impl Trail {
    pub fn sink(&self) -> Audit {
        let records = Arc::clone(&self.0);
        Audit::sink(move |record| records.lock().unwrap().push(record))
    }

    /// The operators' actions that have ended, as `operator name code`.
    pub fn actions(&self) -> Vec<String> {
        let records = self.0.lock().unwrap();
        let actions = records
            .iter()
            .filter_map(|it| Some(format!("{} {} {}", it.operator.as_ref()?, it.tool, it.code)));
        let (begun, ended): (Vec<_>, Vec<_>) = actions.partition(|line| line.ends_with("begun"));
        assert_eq!(begun.len(), ended.len());
        ended
    }
}
