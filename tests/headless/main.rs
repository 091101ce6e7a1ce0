//! Headless mode, against the real `letta -p`.
#![cfg(unix)]

#[path = "../common/mod.rs"]
mod common;
mod faults;
mod own_home;
#[path = "../workspace/processes.rs"]
mod processes;
mod turns;

use std::path::PathBuf;

use letta_agent::{
    Input, Outcome, Runtime, RuntimeBuilder, Server,
    headless::{Headless, Session, SessionOptions},
    testing::{ScriptedModel, local_server},
};
use tempfile::TempDir;

/// Letta Code in a private home, with a scripted model and an allowed project.
struct Rig {
    model: ScriptedModel,
    letta: Headless,
    project: PathBuf,
    _dir: TempDir,
}

impl Rig {
    async fn start() -> Self {
        Self::start_with(Server::without_gateway).await
    }

    async fn start_with(configure: impl FnOnce(Server) -> Server) -> Self {
        let (dir, model) = (TempDir::new().unwrap(), common::model().await);
        let base = dir.path().canonicalize().unwrap();
        let server = local_server().await.unwrap().env("LMSTUDIO_BASE_URL", model.base_url());
        let letta = Headless::start(builder(&base).server(configure(server))).await.unwrap();
        Self { model, letta, project: base.join("project"), _dir: dir }
    }

    async fn create(&self, options: SessionOptions) -> Session {
        self.letta.create(&self.project, options).await.unwrap()
    }
}

fn builder(base: &std::path::Path) -> RuntimeBuilder {
    Runtime::builder("test").state_dir(base.join("state")).allow_directory(base.join("project"))
}

fn options() -> SessionOptions {
    SessionOptions::new().model(ScriptedModel::VISION_MODEL)
}

async fn run(session: &Session, input: impl Into<Input>) -> Outcome {
    common::within(session.send(input).await.unwrap().outcome()).await
}
