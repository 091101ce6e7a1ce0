//! Matches responses to requests, and routes each conversation's frames to its turn.

use std::{
    collections::{BTreeMap, HashMap},
    sync::{Arc, Mutex, OnceLock},
    time::Duration,
};

use serde::Deserialize;
use serde_json::Value;
use tokio::{
    io::{AsyncRead, AsyncWrite},
    sync::mpsc::{self, UnboundedReceiver, UnboundedSender},
    time::{Instant, timeout_at},
};
use tokio_tungstenite::{
    WebSocketStream,
    tungstenite::{Message, Utf8Bytes},
};
use tokio_util::sync::CancellationToken;

use super::{Peer, Proof, Timeouts, socket};
use crate::{
    letta::{
        guard::ProviderRecord,
        process::home::Home,
        protocol::{
            command::{self, Scope},
            frame::{Envelope, Frame, LastRun, StopReason},
            mark::Report,
            note, result,
        },
    },
    types::{
        error::{Error, ErrorKind, Result},
        message::CallStatus,
        time::after,
    },
    util::{boxed, secret::Secret, sync::lock},
};

/// An open socket. Once it closes it stays closed, and the supervisor makes another.
#[derive(Debug)]
pub(crate) struct Connection {
    board: Arc<Switchboard>,
    pub request_timeout: Duration,
    pub peer: Peer,
    /// The models in the last list.
    pub(in crate::letta) models: Mutex<Vec<String>>,
    /// Letta's records of its providers, as they were last read.
    pub(in crate::letta) providers: Mutex<Vec<ProviderRecord>>,
    /// The home of a private server, whose providers the runtime routes itself.
    pub(in crate::letta) own_home: OnceLock<Home>,
    /// Set once a gateway has answered this machine, which that of a remote server need never do.
    pub(super) has_reached_gateway: OnceLock<()>,
    /// Held while a list that may be large is asked for.
    pub(in crate::letta) large_lists: tokio::sync::Mutex<()>,
    /// How many conversations were started since Letta last had time to save its list of them.
    pub(in crate::letta) unsaved_starts: tokio::sync::Mutex<u32>,
    /// Lets Letta create one agent or conversation at a time.
    pub(in crate::letta) creations: Arc<crate::util::slots::Slots>,
    /// What is proven of each conversation that was used on this connection.
    proofs: Mutex<HashMap<String, Proof>>,
    /// API keys and tokens to redact, since Letta may quote them in a refusal.
    secrets: Vec<Secret>,
}

#[derive(Debug)]
pub(super) struct Switchboard {
    outbox: UnboundedSender<Message>,
    /// The routing tables while the socket is open, and afterwards the reason that it closed.
    lines: Mutex<Result<Lines>>,
    pub closed: CancellationToken,
    /// A clone is held by each route that wants status frames. With none, they are dropped unread.
    status_readers: Arc<()>,
}

#[derive(Debug, Default)]
struct Lines {
    next_id: u64,
    // These two are ordered so that a close wakes their waiters in the same order in every run.
    requests: BTreeMap<String, UnboundedSender<Utf8Bytes>>,
    routes: BTreeMap<String, (u64, UnboundedSender<Box<Frame>>)>,
    attached: HashMap<String, (Attachment, Instant)>,
    /// The run that each attached conversation last finished with.
    last_runs: HashMap<String, LastRun>,
}

/// What a conversation was started with on this connection.
#[derive(Clone, Debug, PartialEq)]
pub(crate) struct Attachment {
    pub scope: Scope,
    /// A digest of its tools. `None` if it has yet to be started.
    pub tools: Option<String>,
    pub directory: Option<std::path::PathBuf>,
    /// The model that it was given in place of its agent's.
    pub model: Option<String>,
    /// What the gateway is told with its requests, if its model is guarded.
    pub directive: Option<crate::letta::protocol::mark::Directive>,
    /// A digest of the text of its added memory, which `directive` lacks. `None` if the gateway has
    /// since been posted another.
    pub memory: Option<String>,
}

/// A conversation's frames, for as long as this value lives. They end when the socket closes.
#[derive(Debug)]
pub(crate) struct Route {
    /// The frames are boxed because a channel allocates room for 32 items up front, and a frame is
    /// large.
    pub frames: UnboundedReceiver<Box<Frame>>,
    board: Arc<Switchboard>,
    conversation: String,
    id: u64,
    status_reader: Option<Arc<()>>,
}

struct Pending<'a> {
    connection: &'a Connection,
    id: String,
    kind: String,
    deadline: Instant,
    replies: UnboundedReceiver<Utf8Bytes>,
}

#[derive(Deserialize)]
struct Verdict {
    success: Option<bool>,
    error: Option<Value>,
}

impl Connection {
    pub(super) fn run(
        socket: WebSocketStream<impl AsyncRead + AsyncWrite + Send + Unpin + 'static>,
        peer: Peer,
        timeouts: Timeouts,
        secrets: Vec<Secret>,
    ) -> Arc<Self> {
        let (outbox, to_send) = mpsc::unbounded_channel();
        let lines = Mutex::new(Ok(Lines::default()));
        let board = Arc::new(Switchboard {
            outbox,
            lines,
            closed: CancellationToken::new(),
            status_readers: Arc::default(),
        });
        tokio::spawn(socket::run(socket, to_send, Arc::clone(&board), timeouts));
        Arc::new(Self {
            board,
            request_timeout: timeouts.request,
            peer,
            models: Mutex::default(),
            providers: Mutex::default(),
            own_home: OnceLock::new(),
            has_reached_gateway: OnceLock::new(),
            large_lists: tokio::sync::Mutex::default(),
            unsaved_starts: tokio::sync::Mutex::default(),
            creations: crate::util::slots::Slots::new(1),
            proofs: Mutex::default(),
            secrets,
        })
    }

    pub(crate) fn is_open(&self) -> bool {
        !self.board.closed.is_cancelled()
    }

    pub(crate) fn close(&self, cause: Error) {
        self.board.close(cause);
    }

    pub(crate) async fn closed(&self) -> Error {
        self.board.closed.cancelled().await;
        self.cause()
    }

    /// Why the connection closed.
    pub(crate) fn cause(&self) -> Error {
        self.board.with_lines(|_| ()).err().unwrap_or_else(Error::shut_down)
    }

    /// Sends a command that has no response of its own.
    pub(in crate::letta) fn send(&self, command: &Value) {
        self.board.send(command);
    }

    /// The response to a command. One that comes in several frames has their `entries` joined.
    #[boxed]
    pub(in crate::letta) async fn exchange(&self, command: Value) -> Result<Value> {
        let mut pending = self.begin(command)?;
        let mut entries = Vec::new();
        loop {
            let text = self.next_reply(&mut pending).await?;
            let mut response: Value =
                serde_json::from_str(&text).map_err(|e| pending.garbled(&e))?;
            pending.check(Verdict::deserialize(&response))?;
            let done = response["done"] != false;
            if let Some(Value::Array(more)) = response.get_mut("entries") {
                entries.append(more);
                if done {
                    std::mem::swap(more, &mut entries);
                }
            }
            if done {
                return Ok(response);
            }
        }
    }

    /// The unparsed response to a command, for one that may be large.
    pub(in crate::letta) async fn exchange_text(&self, command: Value) -> Result<String> {
        let mut pending = self.begin(command)?;
        let text = self.next_reply(&mut pending).await?;
        pending.check(serde_json::from_str(&text))?;
        Ok(text.as_str().to_owned())
    }

    pub(crate) fn proof(&self, key: &str) -> Option<Proof> {
        lock(&self.proofs).get(key).copied()
    }

    pub(crate) fn note_proof(&self, key: String, proof: Proof) {
        let mut proofs = lock(&self.proofs);
        let known = proofs.entry(key).or_insert(proof);
        *known = proof.max(*known);
    }

    pub(crate) fn forget_proof(&self, key: &str) {
        lock(&self.proofs).remove(key);
    }

    pub(crate) fn route(&self, scope: &Scope) -> Result<Route> {
        let (sender, frames) = mpsc::unbounded_channel();
        let conversation = scope.conversation_id.to_string();
        let id = self.board.with_lines(|lines| {
            lines.next_id += 1;
            lines.routes.insert(conversation.clone(), (lines.next_id, sender));
            lines.next_id
        })?;
        let status_reader = Some(Arc::clone(&self.board.status_readers));
        Ok(Route { frames, board: Arc::clone(&self.board), conversation, id, status_reader })
    }

    /// What the conversation was last started with. The entry doesn't expire while the conversation
    /// has a route.
    pub(crate) fn attachment(&self, scope: &Scope) -> Option<Attachment> {
        let attached = |lines: &mut Lines| {
            lines.attached.get(scope.conversation_id.as_str()).map(|(attached, _)| attached.clone())
        };
        self.board.with_lines(attached).ok().flatten()
    }

    pub(crate) fn set_attachment(&self, attachment: Attachment) {
        let conversation = attachment.scope.conversation_id.to_string();
        let _ = (self.board)
            .with_lines(|lines| lines.attached.insert(conversation, (attachment, Instant::now())));
    }

    fn begin(&self, mut command: Value) -> Result<Pending<'_>> {
        let (sender, replies) = mpsc::unbounded_channel();
        let id = self.board.with_lines(|lines| {
            lines.next_id += 1;
            let id = format!("request-{}", lines.next_id);
            lines.requests.insert(id.clone(), sender);
            id
        })?;
        if let Some(fields) = command.as_object_mut() {
            fields.insert("request_id".to_owned(), id.as_str().into());
        }
        self.send(&command);
        let kind = command["type"].as_str().unwrap_or_default().to_owned();
        Ok(Pending { connection: self, id, kind, deadline: after(self.request_timeout), replies })
    }

    async fn next_reply(&self, pending: &mut Pending<'_>) -> Result<Utf8Bytes> {
        let Ok(reply) = timeout_at(pending.deadline, pending.replies.recv()).await else {
            let message = format!(
                "Letta didn't answer `{}` within {:?}; it is overloaded, or doesn't know the command",
                pending.kind, self.request_timeout
            );
            return Err(Error::new(ErrorKind::Timeout, message));
        };
        reply.ok_or_else(|| self.cause())
    }
}

impl Drop for Connection {
    fn drop(&mut self) {
        self.close(Error::shut_down());
    }
}

impl Pending<'_> {
    fn check(&self, verdict: serde_json::Result<Verdict>) -> Result<()> {
        let verdict = verdict.map_err(|error| self.garbled(&error))?;
        if verdict.success != Some(false) {
            return Ok(());
        }
        let why = verdict.error.as_ref().and_then(Value::as_str).unwrap_or("no reason given");
        let reported = Report::find(why).map(|report| report.failure.summary());
        let message =
            format!("Letta refused `{}`: {}", self.kind, reported.as_deref().unwrap_or(why));
        Err(Error::new(ErrorKind::Server, message).redacted(&self.connection.secrets))
    }

    fn garbled(&self, error: &serde_json::Error) -> Error {
        Error::new(
            ErrorKind::Server,
            format!("Letta's answer to `{}` is garbled: {error}", self.kind),
        )
    }
}

impl Drop for Pending<'_> {
    fn drop(&mut self) {
        let _ = self.connection.board.with_lines(|lines| lines.requests.remove(&self.id));
    }
}

impl Attachment {
    /// The attachment of a conversation that is known to have no replay queued, but hasn't been
    /// started on this connection.
    pub(crate) fn unstarted(scope: Scope) -> Self {
        Self { scope, tools: None, directory: None, model: None, directive: None, memory: None }
    }
}

impl Route {
    pub(crate) fn want_statuses(&mut self, wanted: bool) {
        self.status_reader = wanted.then(|| Arc::clone(&self.board.status_readers));
    }

    pub(crate) fn last_run(&self) -> Option<LastRun> {
        let last_run = |lines: &mut Lines| lines.last_runs.get(&self.conversation).cloned();
        self.board.with_lines(last_run).ok().flatten()
    }

    pub(crate) fn discard_waiting(&mut self) {
        while self.waiting_between_turns().is_some() {}
    }

    /// Like [`next_between_turns`](Self::next_between_turns), if a frame has already come.
    pub(crate) fn waiting_between_turns(&mut self) -> Option<Frame> {
        self.frames.try_recv().ok().map(|frame| *frame).inspect(|frame| self.board.refuse(frame))
    }

    /// The next frame, for use while no turn is running. If it is a tool call, it is refused here,
    /// since there is no turn to run it.
    pub(crate) async fn next_between_turns(&mut self) -> Option<Frame> {
        self.frames.recv().await.map(|frame| *frame).inspect(|frame| self.board.refuse(frame))
    }
}

impl Drop for Route {
    fn drop(&mut self) {
        let _ = self.board.with_lines(|lines| {
            if lines.routes.get(&self.conversation).is_some_and(|(id, _)| *id == self.id) {
                lines.routes.remove(&self.conversation);
            }
            if let Some((_, last_used)) = lines.attached.get_mut(&self.conversation) {
                *last_used = Instant::now();
            }
        });
        self.discard_waiting();
    }
}

impl Switchboard {
    fn with_lines<T>(&self, work: impl FnOnce(&mut Lines) -> T) -> Result<T> {
        lock(&self.lines).as_mut().map(work).map_err(|cause| cause.clone())
    }

    fn send(&self, command: &Value) {
        let _ = self.outbox.send(Message::text(command.to_string()));
    }

    pub(super) fn close(&self, cause: Error) {
        let mut lines = lock(&self.lines);
        if lines.is_ok() {
            self.closed.cancel();
            *lines = Err(cause);
        }
    }

    pub(super) fn dispatch(&self, text: Utf8Bytes) {
        if Envelope::is_noise(&text, Arc::strong_count(&self.status_readers) > 1) {
            return;
        }
        // Letta's JSON escapes a surrogate only if it is unpaired, and serde rejects those, so they
        // are mended before parsing.
        let text = if text.contains("\\ud") {
            crate::letta::protocol::mend_surrogates(&text).into()
        } else {
            text
        };
        let Some(envelope) = Envelope::parse(&text) else { return };
        let Ok(route) = self.with_lines(|lines| {
            let request = envelope.request_id.as_ref().and_then(|id| lines.requests.get(id));
            if let Some(request) = request {
                let _ = request.send(text.clone());
                return None;
            }
            lines.routes.get(envelope.conversation()?).map(|(_, route)| route.clone())
        }) else {
            return;
        };
        // No turn of this connection is listening. A request for approval is left for another
        // connection to answer, but a tool call is sent only to this one, so it has to be refused
        // below.
        if route.is_none() && !envelope.is_tool_call() {
            return;
        }
        let Some(frame) = envelope.to_frame(&text).map(Box::new) else { return };
        if let Frame::Finished { run: Some(run), stop_reason, .. } = &*frame
            && let Some(id) = envelope.conversation()
        {
            let last =
                LastRun { id: run.clone(), was_cancelled: *stop_reason == StopReason::Cancelled };
            let _ = self.with_lines(|lines| lines.last_runs.insert(id.to_owned(), last));
        }
        let undelivered = match route {
            Some(route) => route.send(frame).err().map(|returned| returned.0),
            None => Some(frame),
        };
        if let Some(frame) = undelivered {
            self.refuse(&frame);
        }
    }

    fn refuse(&self, frame: &Frame) {
        if let Frame::Call(call) = frame {
            let text = result::write(CallStatus::Refused, note::NO_TURN, false);
            self.send(&command::call_result(
                &call.request_id,
                vec![command::text_part(&text)],
                true,
            ));
        }
    }

    /// Pings the server, and unregisters the tools of idle conversations.
    pub(super) fn tick(&self, idle: Duration) {
        let _ = self.outbox.send(Message::Ping(Default::default()));
        // The command is sent while the lock is held. Otherwise a turn could register its tools in
        // between, and this command would then remove them.
        let _ = self.with_lines(|Lines { routes, attached, last_runs, .. }| {
            let scopes: Vec<_> = attached
                .extract_if(|id, (_, used)| used.elapsed() >= idle && !routes.contains_key(id))
                .filter_map(|(_, (attachment, _))| attachment.tools.map(|_| attachment.scope))
                .collect();
            last_runs.retain(|id, _| attached.contains_key(id));
            if !scopes.is_empty() {
                let mut command = command::register_tools(&scopes, &[]);
                command["request_id"] = "unregister".into();
                self.send(&command);
            }
        });
    }
}
