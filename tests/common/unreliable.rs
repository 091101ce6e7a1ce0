//! A host's own store that misbehaves when a test says so.

use std::sync::{Arc, Mutex};

use letta_agent::{
    Error, ErrorKind, Result, RuntimeBuilder, StateStore,
    testing::{Gate, ScriptedModel, TestRuntime},
};
use tempfile::TempDir;

use super::{
    model,
    store::{Hook, Hooked, Write},
};

#[derive(Debug)]
pub enum Mishap {
    /// The write times out, and is kept to land later.
    Lag,
    /// The write is made, but its answer is lost.
    Unanswered,
    DiskFull,
    /// The disk is full once the gate opens.
    FailAfter(Gate),
    Panic,
    /// Any other makes a `get` go unanswered.
    Wait(Gate),
}

#[derive(Debug)]
pub struct Unreliable {
    next: Mutex<Vec<(&'static str, Mishap)>>,
    pub lagging: Mutex<Option<Write>>,
    _dir: Option<TempDir>,
}

impl Unreliable {
    pub async fn start(
        leases_expire: bool,
        configure: impl FnOnce(RuntimeBuilder) -> RuntimeBuilder,
    ) -> (ScriptedModel, TestRuntime, Arc<Hooked<Self>>) {
        let (model, dir) = (model().await, TempDir::new().unwrap());
        let (path, (next, lagging)) = (dir.path().to_owned(), Default::default());
        let store = Hooked::open(&path, Self { next, lagging, _dir: Some(dir) }).await.unwrap();
        let store = Arc::new(Hooked { leases_expire, ..store });
        let chosen: Arc<dyn StateStore> = store.clone();
        let runtime = TestRuntime::start_with(&model, |it| configure(it.state_store(chosen)));
        let runtime = runtime.await.unwrap();
        (model, runtime, store)
    }

    /// On the records of a state directory that exists.
    pub async fn open(dir: &std::path::Path) -> Arc<Hooked<Self>> {
        let (next, lagging) = Default::default();
        Arc::new(Hooked::open(dir, Self { next, lagging, _dir: None }).await.unwrap())
    }

    /// It befalls the next [`Write`] or `get KEY` with these words.
    pub fn plan(&self, words: &'static str, mishap: Mishap) {
        self.next.lock().unwrap().push((words, mishap));
    }

    pub fn has_plans(&self) -> bool {
        !self.next.lock().unwrap().is_empty()
    }

    fn take(&self, call: &str) -> Option<Mishap> {
        let mut next = self.next.lock().unwrap();
        let index = next.iter().position(|(words, _)| call.contains(words))?;
        Some(next.remove(index).1)
    }
}

impl Hook for Unreliable {
    async fn around(&self, write: Write, make: impl Future<Output = Result<()>>) -> Result<()> {
        let unanswered = Err(Error::new(ErrorKind::StoreUnavailable, "no answer"));
        match self.take(&write.to_string()) {
            None => make.await,
            Some(Mishap::Lag) => {
                *self.lagging.lock().unwrap() = Some(write);
                unanswered
            }
            Some(Mishap::Unanswered) => make.await.and(unanswered),
            Some(Mishap::DiskFull) => Err(Error::new(ErrorKind::Store, "the disk is full")),
            Some(Mishap::FailAfter(gate)) => {
                gate.pass().await;
                Err(Error::new(ErrorKind::Store, "the disk is full"))
            }
            Some(Mishap::Panic) => panic!("the store has a bug"),
            Some(Mishap::Wait(gate)) => {
                gate.pass().await;
                make.await
            }
        }
    }

    async fn before_get(&self, key: &str) -> Result<()> {
        match self.take(&format!("get {key}")) {
            Some(Mishap::Wait(gate)) => gate.pass().await,
            Some(_) => return Err(Error::new(ErrorKind::StoreUnavailable, "no answer")),
            None => {}
        }
        Ok(())
    }
}
