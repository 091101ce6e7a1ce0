//! The broker between turns that need a person and the host's UI.

mod prompt;
#[cfg(test)]
mod tests;

use std::{
    fmt,
    sync::{Arc, Mutex},
    task::{Context, Poll, Waker},
};

pub use prompt::{Prompt, Prompts};
use tokio::sync::oneshot;
use tokio_util::sync::{CancellationToken, DropGuard};

use super::set::RegisteredTool;
use crate::{
    types::{
        error::{Error, ErrorKind, Result},
        ids::ConversationAddress,
        interaction::{InteractionRequest, InteractionResponse, Reply},
        nesting::ArgumentLimits,
    },
    util::sync::lock,
};

/// Hands a runtime's approvals and questions to the host.
///
/// Everything fails closed: with no renderer connected, or when a prompt is dropped or expires,
/// the tool doesn't run. A conversation has one open prompt at a time, and never waits for
/// another's.
///
/// A terminal reads [`Prompts`] as a stream. A web service connects, keeps the stream without
/// reading it, and uses [`open_requests`](Self::open_requests) and [`respond`](Self::respond).
///
/// ```
/// # use futures::StreamExt;
/// # use letta_agent::Runtime;
/// # async fn example(runtime: Runtime, person_agrees: fn(&str) -> bool) -> letta_agent::Result<()> {
/// let mut prompts = runtime.interactions().connect()?;
/// while let Some(prompt) = prompts.next().await {
///     if person_agrees(&prompt.request().text) { prompt.approve() } else { prompt.deny("No.") };
/// }
/// # Ok(()) }
/// ```
#[derive(Clone)]
pub struct ToolInteractions(Arc<Mutex<Admission>>);

#[derive(Default)]
struct Admission {
    connected: bool,
    closed: bool,
    renderer: Option<Waker>,
    /// Oldest first.
    open: Vec<OpenPrompt>,
}

/// What a response to a prompt has to keep to.
#[derive(Default)]
pub(crate) struct Terms {
    pub max_chars: usize,
    /// The tool and limits that changed arguments have to fit.
    pub arguments: Option<(Arc<RegisteredTool>, ArgumentLimits)>,
}

struct OpenPrompt {
    request: Arc<InteractionRequest>,
    terms: Terms,
    delivered: bool,
    reply: oneshot::Sender<Reply>,
    /// Tells the host's [`Prompt`] when this entry goes.
    gone: DropGuard,
}

/// A turn's side of an open prompt. Dropping it withdraws the prompt.
pub(crate) struct Asked {
    broker: ToolInteractions,
    id: String,
    reply: oneshot::Receiver<Reply>,
}

impl ToolInteractions {
    pub(crate) fn new() -> Self {
        Self(Arc::default())
    }

    /// Connects the renderer. There is one at a time; drop the stream to make room for another.
    ///
    /// # Errors
    ///
    /// - [`AlreadyExists`](ErrorKind::AlreadyExists), if a renderer is connected.
    /// - [`ShutDown`](ErrorKind::ShutDown), if the runtime is shut down.
    pub fn connect(&self) -> Result<Prompts> {
        let mut admission = lock(&self.0);
        if admission.closed {
            return Err(Error::shut_down());
        }
        if std::mem::replace(&mut admission.connected, true) {
            let message = "a renderer is already connected; drop its `Prompts` first";
            return Err(Error::new(ErrorKind::AlreadyExists, message));
        }
        Ok(Prompts::new(self.clone()))
    }

    /// The prompts that are open in this runtime, oldest first.
    pub fn open_requests(&self) -> Vec<InteractionRequest> {
        lock(&self.0).open.iter().map(|open| (*open.request).clone()).collect()
    }

    /// Responds to the open prompt with the response's id.
    ///
    /// ```
    /// # use letta_agent::{InteractionResponse, ToolInteractions};
    /// # async fn example(interactions: ToolInteractions) -> letta_agent::Result<()> {
    /// for request in interactions.open_requests() {
    ///     interactions.respond(InteractionResponse::cancel(&request.id))?;
    /// }
    /// # Ok(()) }
    /// ```
    ///
    /// # Errors
    ///
    /// - [`InvalidResponse`](ErrorKind::InvalidResponse), if the response doesn't fit. The prompt
    ///   stays open.
    /// - [`NotFound`](ErrorKind::NotFound), if the prompt has closed.
    pub fn respond(&self, response: InteractionResponse) -> Result<()> {
        self.check_arguments(&response)?;
        let mut admission = lock(&self.0);
        let found =
            admission.open.iter().enumerate().find(|(_, open)| open.request.id == response.id);
        let Some((index, open)) = found else { return Err(not_open()) };
        open.request.check(&response, open.terms.max_chars)?;
        admission.open.remove(index).reply.send(response.reply).map_err(|_| not_open())
    }

    pub(crate) fn is_open_in(&self, id: &str, conversation: &ConversationAddress) -> bool {
        lock(&self.0).open.iter().any(|OpenPrompt { request, .. }| {
            let origin = &request.origin;
            request.id == id
                && origin.agent == conversation.agent.id
                && origin.tenant == conversation.agent.tenant_key()
                && origin.conversation == conversation.key.as_str()
        })
    }

    /// Opens a prompt whose response may have `max_chars` of text. `None` if there is nobody to ask.
    pub(crate) fn ask(&self, request: InteractionRequest, terms: Terms) -> Option<Asked> {
        let (sender, reply) = oneshot::channel();
        let id = request.id.clone();
        let mut admission = lock(&self.0);
        if !admission.connected || admission.closed {
            return None;
        }
        admission.open.push(OpenPrompt {
            request: Arc::new(request),
            terms,
            delivered: false,
            reply: sender,
            gone: CancellationToken::new().drop_guard(),
        });
        let renderer = admission.renderer.take();
        drop(admission);
        renderer.into_iter().for_each(Waker::wake);
        Some(Asked { broker: self.clone(), id, reply })
    }

    pub(crate) fn close(&self) {
        let mut admission = lock(&self.0);
        admission.closed = true;
        admission.open.clear();
        let renderer = admission.renderer.take();
        drop(admission);
        renderer.into_iter().for_each(Waker::wake);
    }

    pub(crate) fn has_renderer(&self) -> bool {
        lock(&self.0).connected
    }

    /// This runs the host's `Deserialize`, so it is done outside the lock.
    fn check_arguments(&self, response: &InteractionResponse) -> Result<()> {
        let Reply::ApproveAs { arguments: Some(arguments), .. } = &response.reply else {
            return Ok(());
        };
        let terms = (lock(&self.0).open.iter())
            .find(|open| open.request.id == response.id)
            .and_then(|open| open.terms.arguments.clone());
        terms.map_or(Ok(()), |(tool, limits)| tool.check_changed(arguments, limits)).map_err(
            |why| {
                let message =
                    format!("invalid response: its arguments don't fit ({why}); mend them");
                Error::new(ErrorKind::InvalidResponse, message)
            },
        )
    }

    fn disconnect(&self) {
        let mut admission = lock(&self.0);
        admission.connected = false;
        admission.open.clear();
    }

    fn withdraw(&self, id: &str) {
        lock(&self.0).open.retain(|open| open.request.id != id);
    }

    fn poll_prompt(&self, cx: &Context<'_>) -> Poll<Option<Prompt>> {
        let mut admission = lock(&self.0);
        if admission.closed {
            return Poll::Ready(None);
        }
        let Some(open) = admission.open.iter_mut().find(|open| !open.delivered) else {
            admission.renderer = Some(cx.waker().clone());
            return Poll::Pending;
        };
        open.delivered = true;
        let (request, gone) = (Arc::clone(&open.request), open.gone.token().clone());
        Poll::Ready(Some(Prompt::new(self.clone(), request, open.terms.max_chars, gone)))
    }
}

pub(crate) fn not_open() -> Error {
    let message = "the prompt is no longer open; it was answered, expired or withdrawn";
    Error::new(ErrorKind::NotFound, message)
}

impl Asked {
    pub(crate) fn id(&self) -> &str {
        &self.id
    }

    /// The person's reply. No reply is a `Cancel`.
    pub(crate) async fn reply(&mut self) -> Reply {
        (&mut self.reply).await.unwrap_or(Reply::Cancel)
    }

    /// Closes the prompt. If a reply was accepted just before, it is returned, because its sender
    /// has been told that it counted.
    pub(crate) fn expire(&mut self) -> Option<Reply> {
        self.broker.withdraw(&self.id);
        self.reply.try_recv().ok()
    }
}

impl Drop for Asked {
    fn drop(&mut self) {
        self.broker.withdraw(&self.id);
    }
}

impl fmt::Debug for ToolInteractions {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let admission = lock(&self.0);
        f.debug_struct("ToolInteractions")
            .field("connected", &admission.connected)
            .field("open", &admission.open.len())
            .finish()
    }
}
