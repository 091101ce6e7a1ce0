//! Runs tasks when they are due. It knows nothing of what they do.

use std::{
    collections::{HashMap, hash_map::Entry},
    hash::Hash,
    time::{Duration, SystemTime},
};

use tokio::{sync::mpsc::UnboundedReceiver, task::JoinSet, time::sleep};

use crate::types::time::until;

const RETRY_INTERVAL: Duration = Duration::from_secs(2);

pub(crate) trait Task: Send + Sync + 'static {
    type Key: Clone + Eq + Hash + Send;

    /// Only one task with a key is waiting or running at a time.
    fn key(&self) -> Self::Key;

    /// Whether it runs after another task with its key, and is not dropped for that one.
    fn is_news(&self) -> bool;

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
    // Each key that is in use, with the task that is to run next.
    let mut next = HashMap::<T::Key, Option<T>>::new();
    let (mut running, mut key_of) = (JoinSet::new(), HashMap::new());
    loop {
        let task = tokio::select! {
            // Requests come first, so that a task that asks for itself again is still counted as
            // running, and doesn't start over without a pause.
            biased;
            Some(request) = requests.recv() => Some(task_of(request)),
            Some(ended) = running.join_next_with_id() => {
                let id = ended.map_or_else(|error| error.id(), |(id, ())| id);
                key_of.remove(&id).and_then(|key| next.remove(&key)?)
            }
            else => return,
        };
        let Some(task) = task else { continue };
        match next.entry(task.key()) {
            Entry::Occupied(mut behind) if task.is_news() => drop(behind.insert(Some(task))),
            Entry::Occupied(_) => {}
            Entry::Vacant(free) => {
                key_of.insert(running.spawn(run_when_due(task)).id(), free.key().clone());
                free.insert(None);
            }
        }
    }
}

async fn run_when_due(task: impl Task) {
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

        fn is_news(&self) -> bool {
            self.0 == "news"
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
    ["a", "b", "a", "news", "news", "news"].into_iter().for_each(|key| sender.send(key).unwrap());
    drop(sender);
    run(requests, |key| Twice(key, Arc::clone(&attempts))).await;
    attempts.lock().unwrap().sort_unstable();
    assert_eq!(*attempts.lock().unwrap(), ["a", "a", "b", "b", "news", "news", "news"]);
}
