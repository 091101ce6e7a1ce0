//! Child processes that can't outlive the host.

use std::{
    collections::VecDeque,
    io,
    sync::{Arc, Mutex},
    time::Duration,
};

use tokio::{
    io::{AsyncBufReadExt, AsyncRead, AsyncReadExt, BufReader},
    process::{Child, Command},
    task::JoinHandle,
    time::timeout,
};

use crate::util::sync::lock;

const EXIT_GRACE: Duration = Duration::from_secs(3);

/// A child in a process group that ends when this value is dropped or the host dies.
///
/// The group's leader is a tiny shell that reads a pipe from the host. However the host ends, the
/// pipe closes, and the shell ends the group. Letta's own check of its parent fails under a
/// subreaper, and Linux's parent-death signal follows a thread, not the process.
///
/// Letta's shell commands leave the group. On Linux they are found by a mark in their environment.
#[derive(Debug)]
pub(crate) struct Guarded {
    pub child: Child,
    #[cfg(unix)]
    watchdog: Child,
}

/// It passes on each signal that it reads. TERM comes before KILL so that git removes its locks.
#[cfg(unix)]
const WATCHDOG: &str = r#"
    trap '' HUP INT TERM; echo
    while read -r signal && [ "$signal" != KILL ]; do kill -s "$signal" 0; done
    [ "$signal" = KILL ] || { kill -s TERM 0; sleep 1; }
    for file in $(grep -lsF "$1" /proc/[0-9]*/environ); do
        file=${file#/proc/}; marked="$marked ${file%/*}"
    done
    kill -s KILL $marked 0
"#;

impl Guarded {
    #[cfg(unix)]
    pub(crate) async fn spawn(mut command: Command) -> io::Result<Self> {
        use std::process::Stdio;

        let mark = format!("LETTA_AGENT_CHILD_{}", crate::types::ids::random_id());
        let mut watchdog = Command::new("/bin/sh")
            .args(["-c", WATCHDOG, "watchdog", &mark])
            .env_clear()
            .env("PATH", "/bin:/usr/bin")
            .stdin(Stdio::piped())
            .stdout(Stdio::piped())
            .stderr(Stdio::null())
            .process_group(0)
            .spawn()?;
        // Its first line says that its traps are set.
        if let Some(mut ready) = watchdog.stdout.take() {
            timeout(Duration::from_secs(30), ready.read_u8()).await??;
        }
        let group = watchdog.id().and_then(|id| i32::try_from(id).ok());
        let group = group.ok_or_else(|| io::Error::other("the watchdog has no process id"))?;
        match command.env(mark, "1").process_group(group).spawn() {
            Ok(child) => Ok(Self { child, watchdog }),
            Err(error) => {
                let _ = watchdog.kill().await;
                Err(error)
            }
        }
    }

    #[cfg(not(unix))]
    pub(crate) async fn spawn(mut command: Command) -> io::Result<Self> {
        Ok(Self { child: command.kill_on_drop(true).spawn()? })
    }

    /// Sends the signal with this name to the whole group.
    #[cfg(unix)]
    pub(crate) async fn signal(&mut self, name: &str) {
        use tokio::io::AsyncWriteExt;

        if let Some(pipe) = &mut self.watchdog.stdin {
            let _ = pipe.write_all(format!("{name}\n").as_bytes()).await;
        }
    }

    #[cfg(not(unix))]
    pub(crate) async fn signal(&mut self, _name: &str) {
        let _ = self.child.start_kill();
    }

    /// Ends the group, politely at first, and returns when it is gone.
    pub(crate) async fn stop(mut self) {
        self.signal("TERM").await;
        let _ = timeout(EXIT_GRACE, self.child.wait()).await;
        self.signal("KILL").await;
        let _ = timeout(EXIT_GRACE, self.child.kill()).await;
        #[cfg(unix)]
        let _ = timeout(EXIT_GRACE, self.watchdog.wait()).await;
    }
}

/// Drains a child's output, so that it never blocks, and keeps the last lines for error messages.
#[derive(Debug)]
pub(crate) struct OutputTail {
    lines: Arc<Mutex<VecDeque<String>>>,
    reader: JoinHandle<()>,
}

impl OutputTail {
    const LINES: usize = 12;

    pub(crate) fn follow(output: Option<impl AsyncRead + Send + Unpin + 'static>) -> Self {
        let lines = Arc::<Mutex<VecDeque<String>>>::default();
        let kept = Arc::clone(&lines);
        let reader = tokio::spawn(async move {
            let Some(mut output) = output.map(BufReader::new) else { return };
            while let Some(line) = short_line(&mut output).await {
                let mut kept = lock(&kept);
                if kept.len() == Self::LINES {
                    kept.pop_front();
                }
                kept.push_back(line);
            }
        });
        Self { lines, reader }
    }

    /// The last lines of a child that has ended.
    pub(crate) async fn finish(self) -> String {
        let _ = timeout(Duration::from_secs(1), self.reader).await;
        let text = lock(&self.lines).make_contiguous().concat();
        crate::types::sanitize::sanitize(text.trim())
    }
}

/// The next line, in pieces if it is long. `None` at the end.
pub(crate) async fn short_line(output: &mut BufReader<impl AsyncRead + Unpin>) -> Option<String> {
    let mut line = Vec::new();
    let read = output.take(500).read_until(b'\n', &mut line).await.ok()?;
    (read > 0).then(|| String::from_utf8_lossy(&line).into_owned())
}
