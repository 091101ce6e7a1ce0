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
            // After each of these Letta makes a new request, perhaps to another model.
            Frame::Delta {
                delta: Delta::StepEnded { .. } | Delta::Retry { .. } | Delta::Overflow,
                ..
            } => self.is_checked = false,
            Frame::Delta { delta: Delta::CallFragment { .. }, .. } if !self.is_checked => {
                self.is_checked = true;
                channel.begin_calls();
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

#[cfg(test)]
mod tests {
    use tokio::sync::mpsc::{UnboundedReceiver, unbounded_channel};

    use super::*;
    use crate::{letta::protocol::command::Outbound, types::error::Error};

    struct Guarded(UnboundedReceiver<Box<Frame>>);

    impl Channel for Guarded {
        fn frames(&mut self) -> &mut UnboundedReceiver<Box<Frame>> {
            &mut self.0
        }

        fn check_guard(&self) -> Option<BoxFuture<'static, Guard>> {
            Some(async { Guard::Holds }.boxed())
        }

        fn send(&self, _: Outbound) {}

        fn cause(&self) -> Error {
            Error::shut_down()
        }
    }

    #[test]
    fn a_request_that_begins_again_is_checked_again() {
        let (channel, mut guard) = (Guarded(unbounded_channel().1), StepGuard::default());
        let mut waits = |delta| {
            let frame = Frame::Delta { run: Default::default(), seq: None, delta };
            guard.admit(Box::new(frame), &channel).is_none()
        };
        let call = || Delta::CallFragment {
            call_id: "a".into(),
            name: "pay".into(),
            arguments: "".into(),
        };
        assert!(waits(call()));
        for restart in
            [Delta::Retry { id: "r".into(), attempt: 1, reason: "".into() }, Delta::Overflow]
        {
            assert!(!waits(call()) && !waits(restart));
            assert!(waits(call()));
        }
    }
}
