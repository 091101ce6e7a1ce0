//! The client's side: a benchmark's executable, started again with a Rust client's name.

use std::{env, io};

use anyhow::{Context, Result};
use tokio::{runtime::Builder, sync::mpsc};

use super::{
    floor,
    job::{Done, Job, Setup},
    library,
};

/// The lines of standard input. A thread reads them, since the runtime has work between jobs.
pub struct Jobs(mpsc::UnboundedReceiver<io::Result<String>>);

impl Jobs {
    pub async fn next(&mut self) -> Option<Result<Job>> {
        let line = self.0.recv().await?;
        Some(line.map_err(Into::into).and_then(|line| Ok(serde_json::from_str(&line)?)))
    }

    pub fn answer(&self, done: &Done) -> Result<()> {
        println!("{}", serde_json::to_string(done)?);
        Ok(())
    }
}

/// Does jobs until the input ends, if this process was started as a client.
pub fn serve_if_asked() -> Option<Result<()>> {
    match env::args().nth(1)?.as_str() {
        "crate" => Some(serve(library::serve)),
        "floor" => Some(serve(floor::serve)),
        _ => None,
    }
}

/// Like Node, a client has one thread for its event loop unless told otherwise.
fn serve(client: impl AsyncFnOnce(Setup, &mut Jobs) -> Result<()>) -> Result<()> {
    let setup = serde_json::from_str(&io::stdin().lines().next().context("no setup")??)?;
    let (sender, lines) = mpsc::unbounded_channel();
    std::thread::spawn(move || io::stdin().lines().try_for_each(|line| sender.send(line)));
    let mut builder = match env::var_os("LETTA_BENCH_MULTI_THREAD") {
        Some(_) => Builder::new_multi_thread(),
        None => Builder::new_current_thread(),
    };
    builder.enable_all().build()?.block_on(client(setup, &mut Jobs(lines)))
}
