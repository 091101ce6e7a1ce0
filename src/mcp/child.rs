//! A server that runs as a child of the host.

use std::{env, io, path::Path, process::Stdio, time::Duration};

use futures::{
    FutureExt,
    future::{BoxFuture, Shared},
};
use tokio::{
    process::{ChildStdin, ChildStdout, Command},
    time::{sleep, timeout},
};
use tokio_util::sync::{CancellationToken, DropGuard};

use super::McpServer;
use crate::{
    letta::process::child::{Guarded, OutputTail},
    types::error::{ErrorKind, Result},
    util::threads::blocking,
};

/// How long a server gets to end by itself once its input is closed.
const GRACE: Duration = Duration::from_secs(1);

/// What a program needs to run, on Unix and then on Windows. None of these can hold a credential,
/// which a proxy's URL can.
const INHERITED: [&str; 30] = [
    "HOME",
    "LANG",
    "LC_ALL",
    "LC_CTYPE",
    "LOGNAME",
    "NODE_EXTRA_CA_CERTS",
    "PATH",
    "SHELL",
    "SSL_CERT_DIR",
    "SSL_CERT_FILE",
    "TERM",
    "TMPDIR",
    "TZ",
    "USER",
    "XDG_CACHE_HOME",
    "XDG_CONFIG_HOME",
    "XDG_DATA_HOME",
    "APPDATA",
    "COMSPEC",
    "HOMEDRIVE",
    "HOMEPATH",
    "LOCALAPPDATA",
    "PATHEXT",
    "PROCESSOR_ARCHITECTURE",
    "PROGRAMFILES",
    "SYSTEMDRIVE",
    "SYSTEMROOT",
    "TEMP",
    "USERNAME",
    "USERPROFILE",
];

/// The process and all that it started end when this is dropped.
pub(super) struct Child {
    stop: DropGuard,
    /// Resolves once they are gone, to how it ended and the end of its standard error.
    ended: Shared<BoxFuture<'static, String>>,
}

impl Child {
    pub(super) async fn start(
        server: &McpServer,
        program: &Path,
    ) -> Result<(Self, ChildStdout, ChildStdin)> {
        let failed =
            |why: String| server.error(ErrorKind::StartFailed, format!("can't start: {why}"));
        let mut command = Command::new(program);
        let inherited = INHERITED.iter().filter_map(|name| Some((name, env::var_os(name)?)));
        command.args(&server.args).env_clear().envs(inherited);
        command.envs(server.env.iter().map(|(name, value)| (name, value.expose())));
        command.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped());
        if let Some(directory) = &server.directory {
            // The system's error would be the same as for a missing program.
            let path = directory.clone();
            if !blocking(move || Ok(path.is_dir())).await? {
                return Err(failed(format!("{directory:?} is not a directory; correct it")));
            }
            command.current_dir(directory);
        }
        let mut process =
            Guarded::spawn(command).await.map_err(|error| failed(explain(program, &error)))?;
        let (Some(output), Some(input)) = (process.child.stdout.take(), process.child.stdin.take())
        else {
            return Err(failed("it has no pipes".to_owned()));
        };
        let stop = CancellationToken::new();
        let ended = tokio::spawn(supervise(process, stop.clone())).map(Result::unwrap_or_default);
        Ok((Self { stop: stop.drop_guard(), ended: ended.boxed().shared() }, output, input))
    }

    /// Ends it, and returns how it ended and its last words.
    pub(super) async fn end(&self) -> String {
        self.stop.token().cancel();
        self.ended.clone().await
    }

    /// The same for one that seems to have died, without ending one that hasn't.
    pub(super) async fn last_words(&self) -> String {
        timeout(GRACE * 2, self.ended.clone()).await.unwrap_or_default()
    }
}

/// Stops the whole group as soon as the server ends, since a process that it started could hold its
/// output open and hide its death.
async fn supervise(mut process: Guarded, stop: CancellationToken) -> String {
    let stderr = OutputTail::follow(process.child.stderr.take());
    let status = tokio::select! {
        status = process.child.wait() => status.ok(),
        () = stop.cancelled().then(|()| sleep(GRACE)) => None,
    };
    process.stop().await;
    let status = status.map(|status| format!("; it ended with {status}")).unwrap_or_default();
    match stderr.finish().await.as_str() {
        "" => status,
        tail => format!("{status}; its standard error ends:\n{tail}"),
    }
}

fn explain(program: &Path, error: &io::Error) -> String {
    let shown = program.to_string_lossy();
    match (error.kind(), shown.split_once(' ')) {
        // The rest may be arguments, and those may be secret.
        (io::ErrorKind::NotFound, Some((first, _))) => format!(
            "there is no program \"{first} …\"; give the program alone, and its arguments in `args`"
        ),
        (io::ErrorKind::NotFound, None) => {
            format!("there is no program {program:?}; install it, or give its whole path")
        }
        _ => format!("{program:?} won't run: {error}"),
    }
}
