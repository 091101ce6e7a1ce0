//! What the crate's own tools know of the turn that calls them.

use std::{
    panic::AssertUnwindSafe,
    sync::{Arc, atomic::AtomicBool},
};

use crate::{
    tool::{ToolContext, ToolError, context::AnyCaller},
    turn::{Job, TurnQueue, request::TurnRequest},
    types::limits::Limits,
};

#[derive(Clone)]
pub(crate) struct Caller {
    pub queue: Arc<TurnQueue>,
    /// A request with no input, and the turn's context, tool subset and caps.
    pub bounds: TurnRequest,
    pub limits: Limits,
    pub is_unattended: bool,
    /// Set when the turn stops its tools only because it is to resume.
    pub will_resume: Arc<AtomicBool>,
}

impl Caller {
    /// `None` unless one of the job's tools needs it. `used` is the turn's tokens so far.
    pub(crate) fn of(
        queue: &Arc<TurnQueue>,
        job: &mut Job,
        used: u64,
        is_unattended: bool,
    ) -> Option<Self> {
        job.tools.iter().find(|tool| tool.effect.needs_caller)?;
        job.request.caps.share(used);
        Some(Self {
            queue: Arc::clone(queue),
            bounds: job.request.heir(),
            limits: job.limits.clone(),
            is_unattended,
            will_resume: Arc::default(),
        })
    }

    pub(crate) fn erased(&self) -> AnyCaller {
        Arc::new(AssertUnwindSafe(Box::new(self.clone())))
    }

    pub(super) fn from_context(cx: &ToolContext) -> Result<Self, ToolError> {
        let caller = cx.caller.as_ref().and_then(|caller| caller.0.downcast_ref::<Self>());
        caller.cloned().ok_or_else(|| "this tool works only in a running turn of a runtime".into())
    }
}
