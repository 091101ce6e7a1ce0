//! Runs host code under a deadline, and turns whatever happens into a result.

use std::{any::Any, panic::AssertUnwindSafe, time::Duration};

use futures::FutureExt;
use serde_json::Value;
use tracing::Instrument;

use super::{Callback, ToolContext, ToolError};
use crate::{
    types::{limits::Limits, message::CallStatus},
    util::image::Image,
};

/// How long a tool goes on after it is signalled.
pub(crate) const WIND_UP: Duration = Duration::from_secs(1);
/// How much of a call's arguments or output a passing mention has.
pub(crate) const BRIEF: usize = 2_000;

/// The code of a call that didn't run, since another has its effect's name.
pub(crate) const REPEAT: &str = "once_per";

/// How a call ended.
#[derive(Clone, Debug, PartialEq)]
pub(crate) struct CallEnd {
    pub status: CallStatus,
    /// Why, for the audit trail.
    pub code: &'static str,
    /// For the model.
    pub output: String,
    /// For the host.
    pub error: Option<String>,
    /// For the model, and never stored.
    pub images: Vec<Image>,
}

impl CallEnd {
    pub(crate) fn new(status: CallStatus, code: &'static str, output: impl Into<String>) -> Self {
        Self { status, code, output: output.into(), error: None, images: Vec::new() }
    }

    pub(crate) fn ok(output: impl Into<String>) -> Self {
        Self::new(CallStatus::Succeeded, "ok", output)
    }

    /// Takes the images that fit the limits. Only a success has any, since Anthropic refuses an
    /// error that holds one.
    pub(crate) fn with_images(mut self, attached: &[Image], limits: &Limits) -> Self {
        if self.status != CallStatus::Succeeded {
            return self;
        }
        for image in attached {
            if Image::check_turn(self.images.iter().chain([image]), limits).is_ok() {
                self.images.push(image.clone());
            }
        }
        if self.images.len() < attached.len() {
            let (shown, all) = (self.images.len(), attached.len());
            let note = format!("\n[images over the limit: {shown} of {all} shown]");
            let room = limits.tool_output_chars.saturating_sub(note.len());
            self.output = cut(self.output, room) + &note;
        }
        self
    }
}

#[derive(Debug)]
pub(crate) enum Failure {
    Error(ToolError),
    Panic(String),
    Timeout,
}

/// Runs the callback as a task of its own. If this future times out or is dropped, the callback is
/// signalled and gets a moment to wind up.
pub(crate) async fn call<T: Send + 'static>(
    callback: Callback<T>,
    arguments: Value,
    cx: ToolContext,
    deadline: Duration,
) -> Result<T, Failure> {
    let signal = cx.cancel.clone().drop_guard();
    let give_up = cx.cancelled().then(|()| tokio::time::sleep(WIND_UP));
    let work = AssertUnwindSafe(async move { callback(arguments, cx).await }).catch_unwind();
    let task = async move {
        tokio::select! {
            biased;
            result = work => Some(result),
            () = give_up => None,
        }
    };
    let Ok(Ok(Some(result))) =
        tokio::time::timeout(deadline, tokio::spawn(task.in_current_span())).await
    else {
        return Err(Failure::Timeout);
    };
    signal.disarm();
    result.map_err(|panic| Failure::Panic(panic_text(&*panic)))?.map_err(Failure::Error)
}

fn panic_text(panic: &(dyn Any + Send)) -> String {
    let text = panic.downcast_ref::<String>().map(String::as_str).or(panic.downcast_ref().copied());
    format!("the tool panicked: {}", text.unwrap_or("no message"))
}

impl From<Result<String, Failure>> for CallEnd {
    fn from(result: Result<String, Failure>) -> Self {
        let unknown = |what: &str| {
            format!(
                "{what} Its effect is unknown: it may or may not have happened. Don't repeat it without checking."
            )
        };
        let (status, code, output, error) = match result {
            Ok(output) => return Self::ok(output),
            Err(Failure::Error(ToolError { detail, for_model, effect_unknown })) => {
                let told = for_model.unwrap_or_else(|| "The tool failed.".to_owned());
                if effect_unknown {
                    (CallStatus::Unknown, "error", unknown(&told), detail)
                } else {
                    (CallStatus::Failed, "error", told, detail)
                }
            }
            Err(Failure::Panic(text)) => {
                (CallStatus::Unknown, "panic", unknown("The tool crashed."), text)
            }
            Err(Failure::Timeout) => {
                let error = "the tool passed its deadline".to_owned();
                (CallStatus::Unknown, "timeout", unknown("The tool timed out."), error)
            }
        };
        Self { error: Some(error), ..Self::new(status, code, output) }
    }
}

/// Cuts text to `limit` characters, marker included, counted in UTF-16 units as Letta counts.
pub(crate) fn cut(mut text: String, limit: usize) -> String {
    // Leaves room for the status mark that goes in front on the wire.
    const RESERVE: usize = 64;
    if text.len() <= limit || text.encode_utf16().count() <= limit {
        return text;
    }
    let mut units = RESERVE;
    let over = text.char_indices().find(|(_, c)| {
        units += c.len_utf16();
        units > limit
    });
    text.truncate(over.map_or(text.len(), |(index, _)| index));
    text + "\n[output truncated]"
}
