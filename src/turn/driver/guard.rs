//! Holds each step's calls back from the machine until their model is known to be behind a gateway.

use futures::{FutureExt, future::BoxFuture};

use crate::letta::protocol::{
    Channel, Guard,
    frame::{Delta, Frame},
};

#[derive(Default)]
pub(super) struct StepGuard {
    is_checked: bool,
    /// The check, which gives back the step's first frame of a call. Later frames wait for it.
    pub check: Option<BoxFuture<'static, (Box<Frame>, Guard)>>,
}

impl StepGuard {
    /// The frame, unless it has to wait for a check.
    pub(super) fn admit(&mut self, frame: Box<Frame>, channel: &dyn Channel) -> Option<Box<Frame>> {
        match &*frame {
            Frame::Delta { delta: Delta::StepEnded { .. }, .. } => self.is_checked = false,
            Frame::Delta { delta: Delta::CallFragment { .. }, .. } if !self.is_checked => {
                self.is_checked = true;
                if let Some(check) = channel.check_guard() {
                    self.check = Some(check.map(|guard| (frame, guard)).boxed());
                    return None;
                }
            }
            _ => {}
        }
        Some(frame)
    }
}
