//! The least that any client must do: start each conversation, send, and wait for the end.

use std::collections::HashMap;

use anyhow::{Context, Result, bail, ensure};
use serde_json::{Value, json};

use super::{
    job::{Conversations, Done, Job, Remote, Setup},
    worker::Jobs,
};
use crate::support::{measure, socket::Socket};

pub async fn serve(setup: Setup, jobs: &mut Jobs) -> Result<()> {
    let Setup::Remote(remote) = setup else { bail!("the floor starts no server") };
    let mut floor = Floor { remote, socket: None };
    while let Some(job) = jobs.next().await {
        jobs.answer(&floor.run(&job?).await?)?;
    }
    Ok(())
}

struct Floor {
    remote: Box<Remote>,
    socket: Option<Socket>,
}

impl Floor {
    async fn run(&mut self, job: &Job) -> Result<Done> {
        let mut ids = Vec::new();
        match &job.conversations {
            Conversations::New(count) => {
                for _ in 0..*count {
                    ids.push(self.create().await?);
                }
            }
            Conversations::Existing(id) => ids.push(id.clone()),
        }
        let ((), cost) = measure(self.talk(job, &ids)).await?;
        Done::new(cost, ids.swap_remove(0))
    }

    async fn socket(&mut self) -> Result<&mut Socket> {
        let socket = match self.socket.take() {
            Some(socket) => socket,
            None => Socket::connect(&self.remote.url, &self.remote.token).await?,
        };
        Ok(self.socket.insert(socket))
    }

    async fn create(&mut self) -> Result<String> {
        let body = json!({"agent_id": self.remote.agent_id});
        let create = json!({"type": "conversation_create", "body": body});
        let created: Value = serde_json::from_str(&self.socket().await?.request(create).await?)?;
        Ok(created["conversation"]["id"].as_str().context("no id")?.to_owned())
    }

    async fn talk(&mut self, job: &Job, ids: &[String]) -> Result<()> {
        let (mut start, mut payload) = (self.remote.start.clone(), self.remote.payload.clone());
        let id_field = self.remote.id_field.clone();
        let socket = self.socket().await?;
        for id in ids {
            start["type"] = "runtime_start".into();
            (start["request_id"], start["conversation_id"]) = (json!(id), json!(id));
            socket.send(&start).await?;
        }
        let mut turns_left: HashMap<_, _> = ids.iter().map(|id| (id.as_str(), job.turns)).collect();
        let content = json!([{"type": "text", "text": job.prompt}]);
        while !turns_left.is_empty() {
            let frame = socket.next_of(&["runtime_start_response", "turn_finished"]).await?;
            let frame: Value = serde_json::from_str(&frame)?;
            ensure!(frame["success"] == true || frame["stop_reason"] == "end_turn", "got {frame}");
            let id = frame["runtime"]["conversation_id"].as_str().context("no conversation")?;
            let left = turns_left.get_mut(id).context("another client's conversation")?;
            if *left == 0 {
                turns_left.remove(id);
                continue;
            }
            *left -= 1;
            let message_id = format!("{}-{id}-{left}", job.name);
            payload["messages"] =
                json!([{"role": "user", "content": content, &id_field: message_id}]);
            let runtime = &frame["runtime"];
            socket.send(&json!({"type": "input", "runtime": runtime, "payload": payload})).await?;
        }
        Ok(())
    }
}
