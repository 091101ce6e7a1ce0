//! Notices when the disk under a started server is full.
//!
//! Letta then stalls a turn without a word, or reports the failure as the model's.

use std::{
    io::{self, Write},
    path::{Path, PathBuf},
    time::Duration,
};

use crate::{
    types::error::{Error, ErrorKind, Result},
    util::threads::blocking,
};

const INTERVAL: Duration = Duration::from_secs(1);
/// With less room than this, Letta can't be trusted to finish a turn.
const LEAST_ROOM: usize = 1 << 20;

/// An error if the disk that holds `dir` is full.
pub(crate) async fn check(dir: PathBuf) -> Result<()> {
    blocking(move || {
        if !is_full(&dir) {
            return Ok(());
        }
        let message = format!(
            "the disk that holds {} is full; free some space, and Letta starts again by itself",
            dir.display()
        );
        Err(Error::new(ErrorKind::Store, message))
    })
    .await
}

/// Resolves when the disk is found to be full.
pub(crate) async fn filled(dir: PathBuf) -> Error {
    loop {
        tokio::time::sleep(INTERVAL).await;
        if let Err(full) = check(dir.clone()).await {
            return full;
        }
    }
}

/// Some filesystems report no room though they have some, and root may use a reserve. So a low
/// figure is confirmed by writing.
fn is_full(dir: &Path) -> bool {
    let write = || tempfile::tempfile_in(dir)?.write_all(&vec![1; LEAST_ROOM]);
    fs2::available_space(dir).is_ok_and(|room| room < LEAST_ROOM as u64)
        && write().is_err_and(|error| {
            matches!(error.kind(), io::ErrorKind::StorageFull | io::ErrorKind::QuotaExceeded)
        })
}
