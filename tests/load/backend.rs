//! Letta, the scripted model and the tap, in a process of their own so that none of them counts
//! towards the crate's figures.

use std::{process::Stdio, time::Duration};

use letta_agent::testing::{ModelRequest, Reply, ScriptedModel, TestServer};
use serde::{Deserialize, Serialize};
use serde_json::json;
use tokio::{
    io::{AsyncBufReadExt, AsyncWriteExt, BufReader, Lines},
    process::{Child, ChildStdout, Command},
};

use crate::{Order, tap::Tap};

pub const ARGUMENT: &str = "backend";

#[derive(Serialize, Deserialize)]
pub struct Addresses {
    pub letta_url: String,
    pub letta_token: String,
    pub letta_pid: u32,
    pub model_url: String,
}

pub struct Backend {
    pub addresses: Addresses,
    child: Child,
    answers: Lines<BufReader<ChildStdout>>,
}

impl Backend {
    pub async fn start() -> Self {
        let mut command = Command::new(std::env::current_exe().unwrap());
        command.arg(ARGUMENT).stdin(Stdio::piped()).stdout(Stdio::piped());
        let mut child = command.spawn().unwrap();
        let mut answers = BufReader::new(child.stdout.take().unwrap()).lines();
        let first = answers.next_line().await.unwrap().expect("the backend should start");
        Self { addresses: serde_json::from_str(&first).unwrap(), child, answers }
    }

    /// How many conversations have tools registered in Letta.
    pub async fn registered(&mut self) -> usize {
        self.child.stdin.as_mut().unwrap().write_all(b"\n").await.unwrap();
        self.answers.next_line().await.unwrap().unwrap().parse().unwrap()
    }

    pub async fn stop(mut self) {
        // Waiting closes its input.
        assert!(self.child.wait().await.unwrap().success());
    }
}

/// Answers each line of input with the number of registrations, until the input ends.
pub async fn serve() {
    let model = ScriptedModel::start(script).await.unwrap();
    let mut server = TestServer::start().await.unwrap();
    let tap = Tap::start(&server).await;
    let addresses = Addresses {
        letta_url: tap.url.clone(),
        letta_token: server.token().to_owned(),
        letta_pid: server.pid().unwrap(),
        model_url: model.base_url(),
    };
    println!("{}", json!(addresses));
    let mut questions = BufReader::new(tokio::io::stdin()).lines();
    loop {
        match tokio::time::timeout(Duration::from_secs(1), questions.next_line()).await {
            Ok(Ok(Some(_))) => println!("{}", tap.registered()),
            Ok(_) => return server.kill().await,
            Err(_) => drop(model.take_requests()),
        }
    }
}

/// Looks the order up, refunds some, and then streams a reply that names the order in each piece.
fn script(request: &ModelRequest) -> Reply {
    let order = Order { number: request.user_texts().last().unwrap().parse().unwrap() };
    // A turn that resumes has its refund's result in a note, with no words of the user's.
    let is_resumed = request.user_text().is_empty();
    match request.tool_results().first() {
        None if !is_resumed => Reply::call("look_up", json!(order)),
        Some(result) if order.is_refunded() && result.starts_with("found") => {
            Reply::call("refund", json!(order))
        }
        _ => order.reply_pieces().fold(Reply::new(), Reply::and_text),
    }
}
