//! One `letta -p`, from its start-up to its end, in a task of its own.

use std::{
    io,
    process::Stdio,
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering},
    },
    time::Duration,
};

use serde_json::{Value, json};
use tokio::{
    io::{AsyncBufReadExt, AsyncReadExt, AsyncWriteExt, BufReader},
    process::{ChildStdin, ChildStdout, Command},
    sync::{
        mpsc::{self, UnboundedReceiver, UnboundedSender},
        watch,
    },
    time::{Instant, sleep_until, timeout},
};
use tokio_util::{
    sync::{CancellationToken, DropGuard},
    task::TaskTracker,
};

use super::{
    child::{Guarded, OutputTail},
    session_id::SessionId,
};
use crate::{
    letta::protocol::{
        Channel, LETTA_VERSION,
        command::Outbound,
        frame::Frame,
        mend_surrogates,
        stdio::{self, Effect, Wire},
    },
    types::{
        error::{Error, ErrorKind, Result},
        sanitize::sanitize,
        time::{FOREVER, after},
    },
    util::secret::{Secret, redact_all},
};

/// How long an interrupt may go unanswered before a signal follows. A cancel has 5 s in all.
const INTERRUPT_GRACE: Duration = Duration::from_secs(2);
/// How long an idle process gets to commit its memory once its input is closed.
const EXIT_GRACE: Duration = Duration::from_secs(3);
const MAX_LINE_BYTES: usize = 128 << 20;

/// All that it takes to start one.
pub(crate) struct Startup {
    pub command: Command,
    /// The host tools to register.
    pub tools: Vec<Value>,
    pub start_timeout: Duration,
    pub control_timeout: Duration,
    pub forbids_dreaming: bool,
    /// What its output might quote.
    pub secrets: Vec<Secret>,
}

/// Set from the moment that an input is handed over until Letta has reported its end.
type InTurn = Arc<AtomicBool>;

/// Dropping it stops the process.
#[derive(Debug)]
pub(crate) struct Process {
    requests: UnboundedSender<Request>,
    /// The sender is dropped once the process is gone.
    life: watch::Receiver<Life>,
    stop: CancellationToken,
    in_turn: InTurn,
    _stop_on_drop: DropGuard,
}

#[derive(Clone, Debug)]
enum Life {
    Starting,
    Ready(SessionId),
    /// It takes no more turns, for this reason.
    Spent(Error),
}

#[derive(Debug)]
enum Request {
    Attach(UnboundedSender<Box<Frame>>),
    Send(Outbound),
    Detach,
}

impl Process {
    pub(crate) fn spawn(startup: Startup, tasks: &TaskTracker, stop: CancellationToken) -> Self {
        let (requests, inbox) = mpsc::unbounded_channel();
        let (report, life) = watch::channel(Life::Starting);
        let in_turn = InTurn::default();
        tasks.spawn(live(startup, inbox, report, stop.clone(), Arc::clone(&in_turn)));
        Self { requests, life, in_turn, _stop_on_drop: stop.clone().drop_guard(), stop }
    }

    /// Whether it can take a turn. One that the last turn gave up on can't.
    pub(crate) fn is_usable(&self) -> bool {
        !self.in_turn.load(Ordering::SeqCst)
            && !self.stop.is_cancelled()
            && !matches!(*self.life.borrow(), Life::Spent(_))
    }

    /// Waits for its start-up, and says which session it serves.
    pub(crate) async fn ready(&self) -> Result<SessionId> {
        let mut life = self.life.clone();
        match life.wait_for(|life| !matches!(life, Life::Starting)).await.as_deref() {
            Ok(Life::Ready(id)) => Ok(id.clone()),
            Ok(Life::Spent(cause)) => Err(cause.clone()),
            _ => Err(Error::shut_down()),
        }
    }

    pub(crate) fn attach(&self) -> impl Channel + use<> {
        let (sender, frames) = mpsc::unbounded_channel();
        let _ = self.requests.send(Request::Attach(sender));
        Pipe {
            frames,
            requests: self.requests.clone(),
            life: self.life.clone(),
            in_turn: Arc::clone(&self.in_turn),
        }
    }

    /// Returns when it is gone.
    pub(crate) async fn stop(&self) {
        self.stop.cancel();
        let mut life = self.life.clone();
        while life.changed().await.is_ok() {}
    }
}

struct Pipe {
    frames: UnboundedReceiver<Box<Frame>>,
    requests: UnboundedSender<Request>,
    life: watch::Receiver<Life>,
    in_turn: InTurn,
}

impl Channel for Pipe {
    fn frames(&mut self) -> &mut UnboundedReceiver<Box<Frame>> {
        &mut self.frames
    }

    fn send(&self, outbound: Outbound) {
        self.in_turn.fetch_or(matches!(outbound, Outbound::Input { .. }), Ordering::SeqCst);
        let _ = self.requests.send(Request::Send(outbound));
    }

    fn cause(&self) -> Error {
        match &*self.life.borrow() {
            Life::Spent(cause) => cause.clone(),
            _ => Error::shut_down(),
        }
    }
}

impl Drop for Pipe {
    fn drop(&mut self) {
        let _ = self.requests.send(Request::Detach);
    }
}

/// Why a process ends.
enum End {
    /// It is between turns, and may finish by itself.
    Idle,
    /// It must not go on, for this reason.
    Broken(String),
    /// It ignored an interrupt.
    Deaf,
    /// It began a turn that nobody sent.
    Stray,
    NotStarted(String),
    Refused(Error),
}

struct Actor {
    guarded: Guarded,
    stdin: UnboundedSender<Value>,
    stdout: Lines,
    wire: Wire,
    frames: Option<UnboundedSender<Box<Frame>>>,
}

async fn live(
    startup: Startup,
    mut inbox: UnboundedReceiver<Request>,
    life: watch::Sender<Life>,
    stop: CancellationToken,
    in_turn: InTurn,
) {
    let Startup { mut command, tools, start_timeout, control_timeout, forbids_dreaming, secrets } =
        startup;
    command.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped());
    let (mut actor, stderr) = match Actor::spawn(command).await {
        Ok(spawned) => spawned,
        Err(error) => {
            life.send_replace(Life::Spent(not_started(&format!("won't run: {error}"), "")));
            return;
        }
    };
    let work = async {
        let id = actor.await_init(start_timeout, forbids_dreaming).await?;
        actor.register(tools, control_timeout).await?;
        life.send_replace(Life::Ready(id));
        Ok(actor.serve(&mut inbox, &stop, &in_turn).await)
    };
    let end = stop.run_until_cancelled(work).await.map(|ended| ended.unwrap_or_else(|end| end));
    let end = end.unwrap_or_else(|| match *life.borrow() {
        Life::Ready(_) if actor.wire.is_idle() => End::Idle,
        _ => End::Refused(Error::shut_down()),
    });
    stop.cancel();

    // An input that is waiting in it would be taken up next, so then there is no time to lose.
    if matches!(end, End::Stray) && actor.wire.is_idle() {
        let _ = timeout(INTERRUPT_GRACE, actor.dismiss()).await;
    }
    let Actor { mut guarded, stdin, frames, .. } = actor;
    if matches!(end, End::Idle) {
        drop(stdin);
        let _ = timeout(EXIT_GRACE, guarded.child.wait()).await;
    }
    guarded.stop().await;
    let mut said = stderr.finish().await;
    redact_all(&secrets, &mut said);
    life.send_replace(Life::Spent(match end {
        End::Idle => broken("was closed", &said),
        End::Broken(why) => broken(&why, &said),
        End::Stray => broken("began a turn by itself", &said),
        End::Deaf => {
            frames
                .iter()
                .for_each(|frames| drop(frames.send(stdio::finished("cancelled", None).into())));
            broken("ignored an interrupt", &said)
        }
        End::NotStarted(mut why) => {
            redact_all(&secrets, &mut why);
            not_started(&why, &said)
        }
        End::Refused(error) => error,
    }));
    // Only now do a turn's frames end, so that it finds the cause.
    drop((frames, inbox));
}

impl Actor {
    async fn spawn(command: Command) -> io::Result<(Self, OutputTail)> {
        let mut guarded = Guarded::spawn(command).await?;
        let child = &mut guarded.child;
        let stderr = OutputTail::follow(child.stderr.take());
        let (pipe, stdout) =
            child.stdin.take().zip(child.stdout.take()).ok_or(io::ErrorKind::BrokenPipe)?;
        // A task of its own, so that a long input can't keep the child's output from being read.
        let (stdin, lines) = mpsc::unbounded_channel();
        tokio::spawn(write_lines(pipe, lines));
        let stdout = Lines { reader: BufReader::new(stdout), line: Vec::new() };
        Ok((Self { guarded, stdin, stdout, wire: Wire::default(), frames: None }, stderr))
    }

    /// `None` once the child has exited, even if something else keeps its output open.
    async fn next_line(&mut self) -> Option<String> {
        tokio::select! {
            biased;
            line = self.stdout.next() => line,
            _ = self.guarded.child.wait() => None,
        }
    }

    /// The first frame of this type, or why there was none.
    async fn expect(&mut self, kind: &str, limit: Duration, what: &str) -> Result<Value, End> {
        let mut last = String::new();
        let find = async {
            loop {
                last = self.next_line().await?;
                match serde_json::from_str::<Value>(&last) {
                    Ok(frame) if frame["type"] == kind => return Some(frame),
                    _ => {}
                }
            }
        };
        let why = match timeout(limit, find).await {
            Ok(Some(frame)) => return Ok(frame),
            Ok(None) => format!("exited before it could {what}"),
            Err(_) => format!("didn't {what} within {limit:?}"),
        };
        let last: String = sanitize(last.trim()).chars().take(500).collect();
        Err(End::NotStarted(if last.is_empty() { why } else { format!("{why}, after {last:?}") }))
    }

    async fn await_init(&mut self, limit: Duration, no_dreams: bool) -> Result<SessionId, End> {
        let init = self.expect("system", limit, "start up").await?;
        if no_dreams && init["reflection_trigger"].as_str().is_some_and(|when| when != "off") {
            let message = "Letta's dreaming, which has an unrestricted shell, is on in the private \
                           home; remove the reflection settings from its .letta/settings.json";
            return Err(End::Refused(Error::new(ErrorKind::InvalidConfig, message)));
        }
        let field = |name: &str| init[name].as_str().unwrap_or_default();
        SessionId::new(field("agent_id"), field("conversation_id"))
            .map_err(|_| End::NotStarted("named no agent and conversation".to_owned()))
    }

    async fn register(&mut self, tools: Vec<Value>, limit: Duration) -> Result<(), End> {
        if tools.is_empty() {
            return Ok(());
        }
        let request = json!({"subtype": "register_external_tools", "tools": tools});
        let _ = self.stdin.send(stdio::control_request("register", request));
        let answer = self.expect("control_response", limit, "take the host's tools").await?;
        match &answer["response"] {
            response if response["subtype"] == "success" => Ok(()),
            response => {
                Err(End::NotStarted(format!("refused the host's tools: {}", response["error"])))
            }
        }
    }

    /// Interrupts a turn that nobody sent, and waits until the child exits or begins another.
    ///
    /// Letta is about to rewrite the conversation's record in place. A signal could leave that file
    /// empty, and the conversation would be lost.
    async fn dismiss(&mut self) {
        if let Effect::Write(interrupt) = self.wire.send(Outbound::Abort) {
            let _ = self.stdin.send(interrupt);
        }
        // This closes its input once the interrupt is written.
        self.stdin = mpsc::unbounded_channel().0;
        while let Some(line) = self.next_line().await {
            if self.wire.receive(&line).contains(&Effect::Stray) {
                return;
            }
        }
    }

    async fn serve(
        &mut self,
        inbox: &mut UnboundedReceiver<Request>,
        stop: &CancellationToken,
        in_turn: &AtomicBool,
    ) -> End {
        let mut signal_at: Instant = after(FOREVER);
        loop {
            let effects = tokio::select! {
                biased;
                Some(request) = inbox.recv() => match request {
                    Request::Attach(frames) => {
                        self.frames = Some(frames);
                        continue;
                    }
                    Request::Detach if self.wire.is_idle() => continue,
                    Request::Detach => return End::Broken("was given up on".to_owned()),
                    // The turn's end is already on its way to whoever asks.
                    Request::Send(Outbound::Abort) if self.wire.is_idle() => continue,
                    Request::Send(outbound) => {
                        if outbound == Outbound::Abort {
                            signal_at = signal_at.min(after(INTERRUPT_GRACE));
                        }
                        vec![self.wire.send(outbound)]
                    }
                },
                () = sleep_until(signal_at) => return End::Deaf,
                line = self.next_line() => match line {
                    Some(line) => self.wire.receive(&line),
                    None => return End::Broken("exited".to_owned()),
                },
            };
            for effect in effects {
                match effect {
                    Effect::Write(line) => drop(self.stdin.send(line)),
                    Effect::Frame(frame) => {
                        if matches!(frame, Frame::Finished { .. }) {
                            in_turn.store(false, Ordering::SeqCst);
                        }
                        drop(self.frames.as_ref().map(|to| to.send(frame.into())));
                    }
                    Effect::Retire => stop.cancel(),
                    Effect::Stray => return End::Stray,
                }
            }
            if stop.is_cancelled() {
                // Left to finish by itself, it would first take up a notice that is waiting.
                return End::Broken("was replaced".to_owned());
            }
        }
    }
}

struct Lines {
    reader: BufReader<ChildStdout>,
    /// Kept here, so that a read that is dropped loses nothing.
    line: Vec<u8>,
}

impl Lines {
    /// An endless line comes in pieces.
    async fn next(&mut self) -> Option<String> {
        let room = MAX_LINE_BYTES.saturating_sub(self.line.len()) as u64;
        (&mut self.reader).take(room).read_until(b'\n', &mut self.line).await.ok()?;
        let line = std::mem::take(&mut self.line);
        (!line.is_empty()).then(|| mend_surrogates(&String::from_utf8_lossy(&line)))
    }
}

async fn write_lines(mut pipe: ChildStdin, mut lines: UnboundedReceiver<Value>) -> io::Result<()> {
    while let Some(line) = lines.recv().await {
        // Node's `readline` also ends a line at these two, which JSON leaves unescaped.
        let line = line.to_string().replace('\u{2028}', "\\u2028").replace('\u{2029}', "\\u2029");
        pipe.write_all((line + "\n").as_bytes()).await?;
    }
    Ok(())
}

fn quote(stderr: &str) -> String {
    if stderr.is_empty() { String::new() } else { format!(" (it said {stderr:?})") }
}

fn broken(why: &str, stderr: &str) -> Error {
    let message = format!("Letta Code {why}{}; use a new key to go on", quote(stderr));
    Error::new(ErrorKind::Interrupted, message)
}

fn not_started(why: &str, stderr: &str) -> Error {
    let is_missing = |line: &str| {
        line.ends_with(" not found") && (line.contains("Conversation ") || line.contains("Agent "))
    };
    if let Some(line) = stderr.lines().find(|line| is_missing(line)) {
        let message = format!("Letta Code says {line:?}; check the id, and the backend");
        return Error::new(ErrorKind::NotFound, message);
    }
    let message = format!(
        "Letta Code {why}{}; check the options, and that it is a supported version, such as \
         {LETTA_VERSION}",
        quote(stderr)
    );
    Error::new(ErrorKind::StartFailed, message)
}
