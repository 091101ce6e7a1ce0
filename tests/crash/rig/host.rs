//! A host process, as the test that runs it sees it.

use std::{
    collections::HashMap,
    process::Stdio,
    sync::{Arc, Mutex},
};

use futures::{FutureExt, future::BoxFuture};
use letta_agent::{Outcome, Result};
use serde::de::DeserializeOwned;
use serde_json::{Value, json};
use tokio::{
    io::{AsyncBufReadExt, AsyncWriteExt, BufReader},
    process::{Child, Command},
    sync::{mpsc, oneshot},
};

use super::worker::{CONFIG_VARIABLE, Config, Job, Order};
use crate::common::{PATIENCE, within};

type Waiting = HashMap<u64, oneshot::Sender<Result<Value>>>;

pub struct Host {
    process: Child,
    orders: mpsc::UnboundedSender<String>,
    /// The last order's id, and who waits for answers.
    waiting: Arc<Mutex<(u64, Waiting)>>,
}

impl Host {
    /// Returns once its runtime has started, or has failed to.
    pub async fn start(config: &Config) -> Result<Self> {
        let mut process = Command::new(std::env::current_exe().unwrap())
            .args(["rig::worker::main", "--exact", "--ignored", "--nocapture"])
            .env(CONFIG_VARIABLE, json!(config).to_string())
            .stdin(Stdio::piped())
            .stdout(Stdio::piped())
            .kill_on_drop(true)
            .spawn()
            .unwrap();
        let (mut input, output) = (process.stdin.take().unwrap(), process.stdout.take().unwrap());
        let (orders, mut to_send) = mpsc::unbounded_channel::<String>();
        tokio::spawn(async move {
            while let Some(order) = to_send.recv().await {
                let _ = input.write_all(order.as_bytes()).await;
            }
        });
        let (started, start) = oneshot::channel();
        let waiting = Arc::new(Mutex::new((0, Waiting::from([(0, started)]))));
        let answered = Arc::clone(&waiting);
        tokio::spawn(async move {
            let mut lines = BufReader::new(output).lines();
            while let Ok(Some(line)) = lines.next_line().await {
                // The test harness prints lines of its own.
                let Ok((id, result)) = serde_json::from_str(&line) else { continue };
                let _ = answered.lock().unwrap().1.remove(&id).unwrap().send(result);
            }
            answered.lock().unwrap().1.clear();
        });
        within(start).await.expect("the host should say how its start went")?;
        Ok(Self { process, orders, waiting })
    }

    /// Gives the order now, whether or not the answer is awaited.
    pub fn order<T: DeserializeOwned + 'static>(
        &self,
        order: Order,
    ) -> BoxFuture<'static, Result<T>> {
        let stuck = format!("the host is stuck at {order:?}");
        let answer = self.order_unbounded(order);
        async move { tokio::time::timeout(PATIENCE, answer).await.expect(&stuck) }.boxed()
    }

    /// For work that the test itself holds up.
    pub fn order_unbounded<T: DeserializeOwned>(
        &self,
        order: Order,
    ) -> BoxFuture<'static, Result<T>> {
        let (answered, answer) = oneshot::channel();
        let (id, waiting) = &mut *self.waiting.lock().unwrap();
        *id += 1;
        waiting.insert(*id, answered);
        self.orders.send(format!("{}\n", json!((id, order)))).unwrap();
        async move {
            Ok(serde_json::from_value(answer.await.expect("the host should be alive")?).unwrap())
        }
        .boxed()
    }

    pub fn run(&self, job: &Job) -> BoxFuture<'static, Result<Outcome>> {
        self.order(Order::Run(job.clone()))
    }

    /// Runs a job as a careful host would: again under the same key, while nothing was sent.
    pub async fn finish(&self, job: &Job) -> Outcome {
        for _ in 0..3 {
            match self.run(job).await {
                Ok(outcome) if outcome.sent => return outcome,
                Ok(outcome) => assert!(outcome.retryable, "{job:?}: {outcome:?}"),
                Err(error) => assert!(error.is_retryable(), "{job:?}: {error:?}"),
            }
        }
        panic!("{job:?} should have been sent by now");
    }

    pub fn pid(&self) -> u32 {
        self.process.id().unwrap()
    }

    /// Sends SIGKILL, and returns when the process is gone.
    pub async fn kill(&mut self) {
        self.process.kill().await.unwrap();
    }
}
