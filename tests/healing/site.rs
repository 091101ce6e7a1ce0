//! A state directory with two tenants, each of whom has told the agent things of their own.

use std::{
    fs,
    path::{Path, PathBuf},
};

use base64::{Engine, engine::general_purpose::URL_SAFE_NO_PAD};
use letta_agent::{
    Agent, Conversation, Input, Outcome, Runtime, RuntimeBuilder, Status,
    testing::{ScriptedModel, local_server},
};
use tempfile::TempDir;

use crate::common::{files::*, *};

/// The tenant whose files are damaged, and the one who must notice nothing.
pub const TENANTS: [&str; 2] = ["alpha", "beta"];

pub struct Site {
    pub model: ScriptedModel,
    pub dir: TempDir,
}

impl Site {
    pub async fn new() -> Self {
        Self { model: model().await, dir: tempfile::tempdir().unwrap() }
    }

    pub fn copy(&self) -> Self {
        let dir = tempfile::tempdir().unwrap();
        copy_tree(self.dir.path(), dir.path());
        Self { model: self.model.clone(), dir }
    }

    pub async fn builder(&self) -> RuntimeBuilder {
        let builder = Runtime::builder("healing").state_dir(self.dir.path());
        builder.provider(self.model.provider()).server(local_server().await.unwrap())
    }

    pub async fn start(&self) -> Runtime {
        self.builder().await.start().await.unwrap()
    }

    pub fn letta(&self) -> PathBuf {
        self.dir.path().join("letta")
    }

    /// Puts Letta's files back to what they were in `earlier`, and leaves the crate's as they are.
    pub fn roll_back_to(&self, earlier: &Self) {
        fs::remove_dir_all(self.letta()).unwrap();
        copy_tree(&earlier.letta(), &self.letta());
    }

    /// Takes fields that an earlier release didn't write out of the conversations' records.
    pub fn make_records_lack(&self, names: &[&str]) {
        for file in files_below(&self.dir.path().join("records/conversations")) {
            let mut record: serde_json::Value =
                serde_json::from_slice(&fs::read(&file).unwrap()).unwrap();
            let fields = record["data"].as_object_mut().unwrap();
            assert!(names.iter().filter_map(|name| fields.remove(*name)).count() > 0);
            fs::write(file, format!("{record}\n")).unwrap();
        }
    }

    pub fn quarantined(&self) -> Vec<PathBuf> {
        files_below(&self.letta().join("backend/quarantine"))
    }

    pub async fn folder_of(&self, chat: &Conversation) -> PathBuf {
        let name = encode(&format!("conversation:{}", chat.info().await.unwrap().letta_id));
        self.letta().join("backend/conversations").join(name)
    }

    /// Has both tenants say a fact and write one to memory, in a runtime of their own.
    pub async fn tell(&self, fact: &str) {
        let runtime = self.start().await;
        for tenant in TENANTS {
            let agent = open(&runtime, tenant).await;
            let memory = format!("{tenant} remembers {fact}");
            agent.memory().write("facts.md", &memory).await.unwrap();
            say(&agent.conversation("main").await.unwrap(), &format!("{tenant} says {fact}")).await;
        }
        runtime.shutdown().await.unwrap();
    }

    pub fn assert_no_request_mixes(&self, [one, other]: [&str; 2]) {
        for request in self.model.take_requests() {
            assert!(!(request.mentions(one) && request.mentions(other)), "{}", request.json());
        }
    }
}

pub fn encode(id: &str) -> String {
    URL_SAFE_NO_PAD.encode(id)
}

pub async fn try_open(runtime: &Runtime, tenant: &str) -> letta_agent::Result<Agent> {
    runtime.open_for(define("desk").build().unwrap(), tenant).await
}

pub async fn open(runtime: &Runtime, tenant: &str) -> Agent {
    try_open(runtime, tenant).await.unwrap()
}

pub async fn main_of(runtime: &Runtime, tenant: &str) -> Conversation {
    open(runtime, tenant).await.conversation("main").await.unwrap()
}

/// A turn that completes, with its text as its key.
pub async fn say(chat: &Conversation, text: &str) -> Outcome {
    let outcome = run(chat, Input::text(text).key(text)).await;
    assert_eq!(outcome.status, Status::Completed, "{outcome:?}");
    outcome
}

pub fn cut_in_the_middle(file: &Path) {
    let bytes = fs::read(file).unwrap();
    overwrite(file, &bytes[..bytes.len() / 2]);
}

/// Git's objects are read-only, so this replaces the file.
pub fn overwrite(file: &Path, bytes: &[u8]) {
    let _ = fs::remove_file(file);
    fs::write(file, bytes).unwrap();
}
