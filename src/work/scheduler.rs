//! Runs tasks when they are due. It knows nothing of what they do.

use std::{
    collections::{HashMap, HashSet},
    hash::Hash,
    time::{Duration, SystemTime},
};

use tokio::{sync::mpsc::UnboundedReceiver, task::JoinSet, time::sleep};

use crate::types::time::until;

const RETRY_INTERVAL: Duration = Duration::from_secs(2);

pub(crate) trait Task: Send + Sync + 'static {
    type Key: Clone + Eq + Hash + Send;

    /// A task is dropped if another with the same key is waiting or running.
    fn key(&self) -> Self::Key;

    fn due(&self) -> SystemTime;

    /// Makes one attempt. After [`Attempt::Again`], it is called again in two seconds.
    fn attempt(&self) -> impl Future<Output = Attempt> + Send;
}

#[derive(PartialEq, Eq)]
pub(crate) enum Attempt {
    Done,
    Again,
}

/// Turns each request into a task, and runs it until it is done. Dropping this future drops the
/// tasks.
pub(crate) async fn run<R, T: Task>(mut requests: UnboundedReceiver<R>, task_of: impl Fn(R) -> T) {
    let (mut running, mut keys, mut key_of) = (JoinSet::new(), HashSet::new(), HashMap::new());
    loop {
        tokio::select! {
            // Requests come first, so that a task that asks for itself again is still counted as
            // running, and doesn't start over without a pause.
            biased;
            Some(request) = requests.recv() => {
                let task = task_of(request);
                let key = task.key();
                if keys.insert(key.clone()) {
                    key_of.insert(running.spawn(see_through(task)).id(), key);
                }
            }
            Some(ended) = running.join_next_with_id() => {
                let id = ended.map_or_else(|error| error.id(), |(id, ())| id);
                key_of.remove(&id).map(|key| keys.remove(&key));
            }
            else => return,
        }
    }
}

async fn see_through(task: impl Task) {
    // The wall clock may have been set back during the sleep, so it is read again.
    while !until(task.due()).is_zero() {
        sleep(until(task.due())).await;
    }
    while task.attempt().await == Attempt::Again {
        sleep(RETRY_INTERVAL).await;
    }
}

#[tokio::test(start_paused = true)]
async fn a_task_runs_until_it_is_done_and_once_for_each_key() {
    use std::sync::{Arc, Mutex};

    struct Twice(&'static str, Arc<Mutex<Vec<&'static str>>>);
    impl Task for Twice {
        type Key = &'static str;

        fn key(&self) -> &'static str {
            self.0
        }

        fn due(&self) -> SystemTime {
            SystemTime::UNIX_EPOCH
        }

        async fn attempt(&self) -> Attempt {
            let mut attempts = self.1.lock().unwrap();
            let is_first = !attempts.contains(&self.0);
            attempts.push(self.0);
            if is_first { Attempt::Again } else { Attempt::Done }
        }
    }

    let (attempts, (sender, requests)) = (Arc::default(), tokio::sync::mpsc::unbounded_channel());
    ["a", "b", "a"].into_iter().for_each(|key| sender.send(key).unwrap());
    drop(sender);
    run(requests, |key| Twice(key, Arc::clone(&attempts))).await;
    attempts.lock().unwrap().sort_unstable();
    assert_eq!(*attempts.lock().unwrap(), ["a", "a", "b", "b"]);
}
