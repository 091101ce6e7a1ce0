//! The least that any client must do: start each conversation, send, and wait for the end.

use std::collections::HashMap;

use anyhow::{Context, Result, ensure};
use serde_json::{Value, json};

use crate::{
    job::{Conversations, Done, Job},
    support::{measure, socket::Socket},
};

pub async fn run(job: &Job) -> Result<Done> {
    let connect = Socket::connect(&job.url, &job.token);
    match &job.conversations {
        Conversations::New(count) => {
            let mut socket = connect.await?;
            let mut ids = Vec::new();
            for _ in 0..*count {
                let create =
                    json!({"type": "conversation_create", "body": {"agent_id": job.agent_id}});
                let created: Value = serde_json::from_str(&socket.request(create).await?)?;
                ids.push(created["conversation"]["id"].as_str().context("no id")?.to_owned());
            }
            let ((), cost) = measure(talk(job, &mut socket, &ids)).await?;
            Done::new(cost, ids.swap_remove(0))
        }
        Conversations::Existing(id) => {
            let work = async { talk(job, &mut connect.await?, std::slice::from_ref(id)).await };
            Done::new(measure(work).await?.1, id.clone())
        }
    }
}

async fn talk(job: &Job, socket: &mut Socket, ids: &[String]) -> Result<()> {
    for id in ids {
        let mut start = job.start.clone();
        start["type"] = "runtime_start".into();
        (start["request_id"], start["conversation_id"]) = (json!(id), json!(id));
        socket.send(&start).await?;
    }
    let mut turns_left: HashMap<_, _> = ids.iter().map(|id| (id.as_str(), job.turns)).collect();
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
        let client_id = format!("{}-{id}-{left}", job.name);
        let mut payload = job.payload.clone();
        payload["messages"][0]["client_message_id"] = json!(client_id);
        let runtime = &frame["runtime"];
        let input = json!({"type": "input", "request_id": client_id, "runtime": runtime, "payload": payload});
        socket.send(&input).await?;
    }
    Ok(())
}
