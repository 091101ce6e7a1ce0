//! Keeps a private server's ledger of inputs short.
//!
//! Letta enters each input that it queues in one file, keeps it there for an hour, and reads and
//! rewrites the whole file several times a turn. Since 0.34.98 it queues every input. The ledger
//! serves to drop repeated inputs and to replay unfinished ones, and the crate wants neither.
//!
//! Letta reads the file anew for each change, and goes on with a turn whose entry is gone. So the
//! file can be replaced by an empty one at any moment. At worst a change that was under way puts
//! the old entries back, or an input that was being entered is refused unread and is sent again.
//! Removing only the finished entries would be unsafe: that could undo an entry's end, and Letta
//! would run the input again.
//!
//! Letta's own journal (`LETTA_LISTENER_STATE_JOURNAL`) is flat too. But it keeps the text of
//! finished inputs, resumes turns by itself, and leaves files that 0.34.12 can't start on.

use std::{convert::Infallible, io::Read, time::Duration};

use crate::{
    types::error::Result,
    util::{fs::PrivateDir, threads::blocking},
};

const INTERVAL: Duration = Duration::from_secs(1);
/// About forty finished inputs.
const MAX_BYTES: u64 = 16 << 10;
const STATE: &str = ".letta/state";
const LEDGER: &str = "input-dispositions-v2.json";
/// A ledger that begins otherwise is of a format that isn't known, and is left alone.
const START: &str = r#"{"version":4,"#;
const REST_OF_EMPTY: &str = r#""nextGeneration":0,"entries":{},"reservations":{}}"#;

pub(super) async fn keep_short(home: PrivateDir) -> Infallible {
    loop {
        tokio::time::sleep(INTERVAL).await;
        let home = home.clone();
        if let Err(error) = blocking(move || empty_if_over(&home, MAX_BYTES)).await {
            tracing::debug!(%error, "can't empty Letta's ledger of inputs this time");
        }
    }
}

/// This blocks.
pub(super) fn empty_if_over(home: &PrivateDir, bytes: u64) -> Result<()> {
    for folder in home.path().join(STATE).read_dir().into_iter().flatten().flatten() {
        let name = format!("{STATE}/{}/{LEDGER}", folder.file_name().to_string_lossy());
        if !folder.path().join(LEDGER).metadata().is_ok_and(|file| file.len() > bytes) {
            continue;
        }
        let mut start = [0; START.len()];
        let is_read =
            home.open_to_read(&name)?.is_some_and(|mut it| it.read_exact(&mut start).is_ok());
        if is_read && start == START.as_bytes() {
            home.write(&name, [START, REST_OF_EMPTY].concat().as_bytes())?;
        }
    }
    Ok(())
}
