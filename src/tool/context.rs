use std::sync::{
    Arc, Mutex,
    atomic::{AtomicBool, AtomicUsize, Ordering},
};

use serde::de::DeserializeOwned;
use serde_json::Value;
use tokio::sync::mpsc::UnboundedSender;
use tokio_util::sync::CancellationToken;

use super::{ToolError, pauses::Pauses};
use crate::{
    types::{
        approval::Resolution,
        budget::{Allowance, Bounds},
        error::{Error, Result},
        event::Event,
        ids::{ConversationAddress, agent_path, located_id, short_hash},
        interaction::Origin,
        limits::Limits,
    },
    util::{image::Image, sync::lock},
};

const MAX_REPORTS: usize = 1_000;
const MAX_REPORT_CHARS: usize = 1_000;

/// What the crate's own tools know of the turn that calls them. A turn that they start may do no
/// more than that one.
#[derive(Clone, Debug)]
pub(crate) struct Caller {
    pub address: ConversationAddress,
    pub bounds: Bounds,
    /// The budget that its hook chose. Its tasks draw on that, and its later turns ask the hook.
    pub hooks_allowance: Option<Allowance>,
    pub limits: Limits,
    pub is_unattended: bool,
    pub is_background: bool,
    /// The paths of the journals of the turns that wait for it, and then of its own.
    pub journals: Vec<String>,
    pub pauses: Pauses,
    pub events: UnboundedSender<Box<Event>>,
    /// Set when the turn stops its tools only because it is to resume.
    pub will_resume: Arc<AtomicBool>,
}

/// Takes a call's reports to its turn's watchers.
#[derive(Debug)]
pub(crate) struct Reporter {
    pub call_id: String,
    pub events: UnboundedSender<Box<Event>>,
    pub count: AtomicUsize,
}

impl Reporter {
    /// The tool may have left its context with a task that goes on.
    pub(crate) fn close(&self) {
        self.count.store(MAX_REPORTS, Ordering::Relaxed);
    }
}

/// Which call this is, and for whom. Nothing in it comes from the model.
///
/// ```
/// # use letta_agent::{Tool, ToolContext};
/// # async fn close_account(_: &str, _: &str) -> std::io::Result<()> { Ok(()) }
/// let close = Tool::new("close", "Close the user's account", |(), cx: ToolContext| async move {
///     let user: String = cx.context_as()?;
///     Ok(close_account(&user, cx.idempotency_key()).await?)
/// });
/// ```
#[derive(Clone, Debug)]
pub struct ToolContext {
    pub(crate) idempotency_key: String,
    /// What tells the call from others with the same named effect.
    pub(crate) call_key: String,
    pub(crate) caller: Option<Arc<Caller>>,
    pub(crate) reporter: Option<Arc<Reporter>>,
    pub(crate) origin: Arc<Origin>,
    pub(crate) cancel: CancellationToken,
    pub(crate) approval: Option<Resolution>,
    pub(crate) images: Arc<Mutex<Vec<Image>>>,
    /// Whether the call was parked, and so was approved for its tool as that was then.
    #[cfg_attr(not(feature = "mcp"), expect(dead_code, reason = "only MCP tools can change"))]
    pub(crate) was_parked: bool,
}

/// The last part of a call's completion id.
pub(crate) fn completion_name(call_key: &str) -> String {
    short_hash(&format!("completion {call_key}"))
}

impl ToolContext {
    pub(crate) fn new(idempotency_key: String, origin: Arc<Origin>) -> Self {
        Self {
            call_key: idempotency_key.clone(),
            caller: None,
            reporter: None,
            idempotency_key,
            origin,
            cancel: CancellationToken::new(),
            images: Arc::default(),
            was_parked: false,
            approval: None,
        }
    }

    /// Unique to this call or to its [named effect](crate::Tool::once_per), and in the turn's
    /// outcome even after a crash. Pass it to the system that the tool acts on, so that you can
    /// [ask later](crate::Tool::reconcile) whether the effect took place.
    pub fn idempotency_key(&self) -> &str {
        &self.idempotency_key
    }

    /// The id by which a [long tool](crate::Tool::completes_later)'s call is
    /// [completed](crate::Runtime::complete). It is safe in a URL, and can't be guessed.
    pub fn completion_id(&self) -> String {
        let Origin { agent, tenant, conversation, .. } = &*self.origin;
        let path = format!("{}/{}", agent_path(agent, tenant.as_deref()), short_hash(conversation));
        located_id(&path, &completion_name(&self.call_key))
    }

    /// Who approved this call, and why. `None` if nobody had to.
    pub fn approval(&self) -> Option<&Resolution> {
        self.approval.as_ref()
    }

    pub(crate) fn caller(&self) -> Result<Arc<Caller>, ToolError> {
        self.caller.clone().ok_or_else(|| "this tool works only in a running turn".into())
    }

    /// The same call, with a signal and images of its own.
    pub(crate) fn afresh(&self) -> Self {
        Self { cancel: CancellationToken::new(), images: Arc::default(), ..self.clone() }
    }

    /// The agent definition's id.
    pub fn agent_id(&self) -> &str {
        &self.origin.agent
    }

    /// The key given to [`Runtime::open_for`](crate::Runtime::open_for).
    pub fn tenant_key(&self) -> Option<&str> {
        self.origin.tenant.as_deref()
    }

    /// The conversation's key.
    pub fn conversation_key(&self) -> &str {
        &self.origin.conversation
    }

    /// The turn's key.
    pub fn turn_key(&self) -> &str {
        &self.origin.turn
    }

    /// The turn's [context](crate::Input::context), or `null`.
    pub fn context(&self) -> &Value {
        &self.origin.context
    }

    /// The turn's context as a `T`.
    ///
    /// # Errors
    ///
    /// [`InvalidInput`](crate::ErrorKind::InvalidInput), if the context isn't a `T`.
    pub fn context_as<T: DeserializeOwned>(&self) -> Result<T> {
        T::deserialize(self.context()).map_err(|error| {
            Error::invalid_input(format!(
                "the turn's context doesn't fit ({error}); set it with `Input::context`"
            ))
        })
    }

    /// Adds an image to the call's result. The model gets it after the text, if the call succeeds.
    ///
    /// Each result may have as many images as [one input](crate::Limits::max_images). Those past
    /// the limits are left out, and the model is told so.
    ///
    /// They are kept only with what the model is sent, so an outcome, a transcript and a result that is told again after a
    /// crash have the text alone. If the model can't see or Letta can't decode the image, the turn
    /// fails, and the next one tells the model the call's text.
    ///
    /// ```
    /// # use letta_agent::{Image, Tool, ToolContext};
    /// let look = Tool::new("look", "Look at the front door", |(), cx: ToolContext| async move {
    ///     cx.attach_image(Image::from_file("door.jpg").await?);
    ///     Ok("The front door, just now.")
    /// });
    /// ```
    pub fn attach_image(&self, image: Image) {
        lock(&self.images).push(image);
    }

    /// Tells the turn's watchers how far the call is, as an [`Event::Progress`]. The model isn't told.
    ///
    /// It never waits. A report is cut at 1,000 characters. Those after a call's first 1,000 are
    /// dropped, and so are those after its end.
    ///
    /// ```
    /// # use letta_agent::{Tool, ToolContext};
    /// let export = Tool::new("export", "Export the orders", |(), cx: ToolContext| async move {
    ///     cx.report("Reading 4,000 orders");
    ///     Ok("Exported.")
    /// });
    /// ```
    pub fn report(&self, text: impl AsRef<str>) {
        if let Some(Reporter { call_id, events, count }) = self.reporter.as_deref()
            && !self.is_cancelled()
            && count.fetch_add(1, Ordering::Relaxed) < MAX_REPORTS
        {
            let text = text.as_ref().chars().take(MAX_REPORT_CHARS).collect();
            let _ = events.send(Box::new(Event::Progress { call_id: call_id.clone(), text }));
        }
    }

    /// Resolves when the call times out or its turn is stopped. The tool then has one second to
    /// wind up before its future is dropped, and its effect counts as unknown either way.
    pub fn cancelled(&self) -> impl Future<Output = ()> + Send + use<> {
        self.cancel.clone().cancelled_owned()
    }

    /// Whether [`cancelled`](Self::cancelled) has resolved.
    pub fn is_cancelled(&self) -> bool {
        self.cancel.is_cancelled()
    }
}
