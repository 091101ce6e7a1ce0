//! The App Server's wire format.

pub(crate) mod account;
pub(crate) mod builtin;
pub(crate) mod catalog;
pub(crate) mod command;
pub(crate) mod detour;
pub(crate) mod dollars;
pub(crate) mod failure;
pub(crate) mod frame;
#[cfg(fuzzing)]
pub(crate) mod fuzz;
pub(crate) mod mark;
pub(crate) mod memory;
pub(crate) mod message;
pub(crate) mod note;
pub(crate) mod record;
pub(crate) mod result;
pub(crate) mod seal;
pub(crate) mod settings;
#[cfg(feature = "headless")]
pub(crate) mod stdio;
pub(crate) mod summary;
pub(crate) mod version;

use futures::future::BoxFuture;
use tokio::sync::mpsc::UnboundedReceiver;

pub use self::version::LETTA_VERSION;
use self::{command::Outbound, frame::Frame};
use crate::types::error::Error;

/// Whether the model that answers in a conversation is behind a gateway.
pub(crate) enum Guard {
    Holds,
    /// It isn't, or Letta refused to say.
    Unproven(Error),
    /// Letta is connected, but too slow to say.
    Unanswered(Error),
    LettaIsLost,
}

/// A conversation that is ready for an input.
pub(crate) trait Channel: Send + Sync {
    /// The conversation's frames. They end when Letta is lost.
    fn frames(&mut self) -> &mut UnboundedReceiver<Box<Frame>>;

    /// Lets the channel leave out status frames, or has it stop doing so.
    fn want_statuses(&mut self, _wanted: bool) {}

    /// Whether a gateway stands between Letta and the conversation's model.
    fn is_guarded(&self) -> bool {
        false
    }

    /// The model that will answer, if that is known.
    fn model(&self) -> Option<String> {
        None
    }

    /// Finds out whether that is still so, unless calls may run without a gateway.
    fn check_guard(&self) -> Option<BoxFuture<'static, Guard>> {
        None
    }

    /// Notes that the model has read all that it was sent so far, and begins to make calls.
    fn begin_calls(&self) {}

    /// What that gateway knows the conversation's requests by.
    fn ticket(&self) -> Option<String> {
        None
    }

    /// Takes the requests that the gateway has kept by the time that the future is awaited, if it keeps any.
    fn take_requests(
        &self,
    ) -> Option<BoxFuture<'static, Vec<crate::types::operation::SentRequest>>> {
        None
    }

    /// How the conversation's last turn ended, if this link saw it.
    fn last_run(&self) -> Option<frame::LastRun> {
        None
    }

    /// The recent conversation, if Letta has lost it and the input has to bring it back.
    fn take_recap(&mut self) -> Option<Vec<String>> {
        None
    }

    fn send(&self, outbound: Outbound);

    /// Why the frames ended.
    fn cause(&self) -> Error;
}

/// Replaces escapes of half a surrogate pair, which JavaScript writes and serde_json refuses.
/// Letta cuts long text by UTF-16 unit, and that must not cost a whole frame or page.
pub(crate) fn mend_surrogates(json: &str) -> String {
    replace_lone_surrogates(json, |_, _, _| None)
}

/// `replace` gets each such escape, whether it is a first half, and the text after it. Where it
/// returns `None`, the replacement character is used.
pub(crate) fn replace_lone_surrogates(
    json: &str,
    mut replace: impl FnMut(&str, bool, &str) -> Option<String>,
) -> String {
    let unit = |text: &str| u16::from_str_radix(text.strip_prefix("\\u")?.get(..4)?, 16).ok();
    let mut mended = String::with_capacity(json.len());
    let mut rest = json;
    while let Some((plain, escape)) = rest.find('\\').and_then(|at| rest.split_at_checked(at)) {
        mended.push_str(plain);
        let (length, lone) = match (unit(escape), escape.get(6..).and_then(unit)) {
            (Some(0xd800..=0xdbff), Some(0xdc00..=0xdfff)) => (12, false),
            (Some(0xd800..=0xdfff), _) => (6, true),
            _ => (2, false),
        };
        let (escape, after) = escape.split_at_checked(length).unwrap_or((escape, ""));
        if lone {
            let replacement = replace(escape, unit(escape) < Some(0xdc00), after);
            mended.push_str(replacement.as_deref().unwrap_or("\u{fffd}"));
        } else {
            mended.push_str(escape);
        }
        rest = after;
    }
    mended + rest
}
