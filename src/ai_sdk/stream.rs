//! One response: a turn's reply as server-sent events, up to its end or the next prompt.

use std::{
    fmt,
    pin::Pin,
    task::{Context, Poll},
    time::Duration,
};

use futures::{
    Stream, StreamExt,
    stream::{self, BoxStream},
};
use serde_json::json;

use super::{
    Access, ids, refusal,
    reply::{self, Reply},
    request::ClientPart,
    stored,
    writer::Writer,
};
use crate::{
    conversation::Conversation,
    tool::prompts::ToolInteractions,
    turn::Turn,
    types::{ids::ConversationAddress, message::Status, outcome::Outcome},
};

/// Proxies close a response that is silent for long.
const KEEP_ALIVE: Duration = Duration::from_secs(15);

/// The body of a response in the SDK's UI message stream protocol, as pieces of text.
///
/// Send it with the status 200 and [`HEADERS`](Self::HEADERS). It ends with its turn, or at a prompt
/// that the client is to answer. Dropping it doesn't stop the turn.
#[must_use = "the client waits for it"]
pub struct ChatStream(BoxStream<'static, String>);

struct Response {
    turn: Turn,
    reply: Reply,
    writer: Writer,
    broker: ToolInteractions,
    address: ConversationAddress,
    may_approve: bool,
    status: &'static str,
}

impl ChatStream {
    /// The response's headers.
    pub const HEADERS: &'static [(&'static str, &'static str)] = &[
        ("content-type", "text/event-stream"),
        ("cache-control", "no-cache"),
        ("x-accel-buffering", "no"),
        ("x-vercel-ai-ui-message-stream", "v1"),
    ];

    /// `had` are the parts of the reply that the client has already.
    pub(super) async fn new(
        access: &Access,
        chat: &Conversation,
        turn: Turn,
        had: &[ClientPart],
    ) -> Self {
        let (mut writer, mut reply) = (Writer::after(had), Reply::default());
        // The turn has been accepted, so its reply is streamed whatever becomes of this.
        reply.put_first(stored::rewound_before(chat, turn.key()).await.unwrap_or_default());
        writer.rewound.clone_from(&reply.rewound);
        writer.chunks.push(json!({"type": "start", "messageId": ids::reply(turn.key())}));
        let response = Response {
            turn,
            reply,
            writer,
            broker: chat.queue.services.broker.clone(),
            address: chat.queue.address.clone(),
            may_approve: access.may_approve,
            status: "",
        };
        let texts = stream::unfold(Some(response), |response| async move {
            let mut response = response?;
            let (text, is_last) = response.next().await;
            Some((text, (!is_last).then_some(response)))
        });
        Self(texts.fuse().boxed())
    }
}

impl Response {
    /// The next text, and whether it is the last.
    async fn next(&mut self) -> (String, bool) {
        loop {
            let is_last = self.write().await;
            let chunks = self.writer.chunks.drain(..);
            let text: String = chunks.map(|chunk| format!("data: {chunk}\n\n")).collect();
            if is_last {
                return (text + "data: [DONE]\n\n", true);
            }
            if !text.is_empty() {
                return (text, false);
            }
            match tokio::time::timeout(KEEP_ALIVE, self.turn.next()).await {
                Ok(event) => event.into_iter().for_each(|event| self.reply.apply(event)),
                Err(_) => return (":\n\n".to_owned(), false),
            }
        }
    }

    /// Writes all that has happened, and says whether the response is complete.
    async fn write(&mut self) -> bool {
        if self.reply.catch_up(&mut self.turn) {
            self.end(self.turn.outcome().await);
            return true;
        }
        // The event of a prompt's closing comes a moment after its answer.
        let open = self.reply.prompt.as_ref();
        let open = open.filter(|prompt| self.broker.is_open_in(&prompt.request.id, &self.address));
        let own = open.filter(|prompt| self.may_approve || prompt.is_question());
        self.writer.update(&self.reply, own, false);
        let status = if open.is_some() { "waiting" } else { "running" };
        if std::mem::replace(&mut self.status, status) != status {
            let metadata = reply::metadata(Err(status), self.reply.usage);
            self.writer
                .chunks
                .push(json!({"type": "message-metadata", "messageMetadata": metadata}));
        }
        // The client posts no answer while a response is open.
        if own.is_some() {
            self.writer.close_prose(&self.reply);
            self.writer.chunks.push(json!({"type": "finish", "finishReason": "tool-calls"}));
        }
        own.is_some()
    }

    fn end(&mut self, outcome: Outcome) {
        let will_resume = outcome.will_resume;
        outcome.tool_calls.into_iter().for_each(|call| self.reply.set_call(call));
        self.writer.update(&self.reply, None, !will_resume);
        self.writer.close_prose(&self.reply);
        if !will_resume {
            self.writer.end_strays();
        }
        let status = if will_resume { Err("running") } else { Ok(outcome.status) };
        let metadata = reply::metadata(status, outcome.usage);
        let chunks = &mut self.writer.chunks;
        chunks.push(json!({"type": "message-metadata", "messageMetadata": metadata}));
        let problem = match &outcome.error {
            _ if will_resume => Some("The reply was interrupted, and goes on shortly.".to_owned()),
            error => error.as_ref().map(|error| refusal::describe(error).1),
        };
        let reason = match outcome.status {
            Status::Completed => "stop",
            Status::Cancelled => "other",
            Status::Failed | Status::Interrupted => "error",
        };
        chunks.extend(problem.map(|text| json!({"type": "error", "errorText": text})));
        chunks.push(json!({"type": "finish", "finishReason": reason}));
    }
}

impl Stream for ChatStream {
    type Item = String;

    fn poll_next(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Option<String>> {
        self.0.poll_next_unpin(cx)
    }
}

impl fmt::Debug for ChatStream {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("ChatStream").finish_non_exhaustive()
    }
}
