//! One Letta, one scripted model and one agent, and the clients' processes that use them.

use std::path::Path;

use anyhow::{Result, ensure};
use letta_agent::testing::{ScriptedModel, TestServer};
use tempfile::TempDir;
use tokio::process::Command;

use crate::{
    clients::{
        self, Client, Process,
        job::{Conversations, Done, Setup},
    },
    support,
};

const WARM_UP_TURNS: usize = 20;

pub struct Stage {
    server: TestServer,
    model: ScriptedModel,
    setup: Setup,
    _state_dir: TempDir,
}

impl Stage {
    pub async fn start() -> Result<Self> {
        let (model, server) = (clients::model().await?, TestServer::start().await?);
        let state_dir = support::dir_on_disk()?;
        let setup = clients::set_up(&server, &model, state_dir.path()).await?;
        Ok(Self { server, model, setup, _state_dir: state_dir })
    }

    /// Notes how Letta's home is now, for [`rewind`](Self::rewind).
    pub async fn mark(&mut self) -> Result<()> {
        self.server.kill().await;
        copy(&self.server.dir().join("letta"), &self.server.dir().join("mark")).await?;
        Ok(self.server.restart().await?)
    }

    /// Takes Letta back to the mark and warms it up, so that every client meets the same server.
    pub async fn rewind(&mut self) -> Result<()> {
        self.server.kill().await;
        let home = self.server.dir().join("letta");
        // Moved and not deleted: ext4 passes over recently deleted inodes to make a file, and
        // only the crate makes files, so it would pay for this tidying.
        let aside = TempDir::new_in(self.server.dir())?.keep();
        tokio::fs::rename(&home, aside.join("letta")).await?;
        copy(&self.server.dir().join("mark"), &home).await?;
        self.server.restart().await?;
        self.run(Client::Crate, Conversations::New(1), WARM_UP_TURNS, 1).await.map(drop)
    }

    /// Has a new process of `client` run `turns` turns in each of the conversations.
    pub async fn run(
        &mut self,
        client: Client,
        conversations: Conversations,
        turns: usize,
        deltas: usize,
    ) -> Result<Done> {
        let mut process = Process::start(client, &self.setup, &self.model).await?;
        let done = process.run(conversations, turns, deltas).await?;
        process.stop().await.map(|()| done)
    }
}

async fn copy(from: &Path, to: &Path) -> Result<()> {
    let copied = Command::new("cp").arg("-a").args([from, to]).status().await?;
    ensure!(copied.success(), "can't copy {}", from.display());
    Ok(())
}
