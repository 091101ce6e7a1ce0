//! Relays one step of a turn: sees that the request is whole, gets it accepted, and streams the reply.

use std::{sync::Arc, time::Duration};

use tokio::time::{Instant, timeout};

use super::{
    exchange::{Exchange, MAX_ERROR_BYTES, SILENCE_LIMIT, read_up_to, silent},
    fault::{Fault, Next},
    memory::Ticket,
    reply::{self, HEARTBEAT, HEARTBEAT_EVERY, Reply},
    request::{Loss, Repaired, Variant},
    trial::{self, Finding},
    upstream::keys_in,
};
use crate::{letta::protocol::mark::Nature, types::failure::ModelFailureKind};

/// How long a host's pictures may take to follow its input.
const HANDOVER_LIMIT: Duration = Duration::from_secs(20);
/// How often one request is repaired and sent again.
const MAX_REPAIRS: u32 = 5;
const EMPTY_REPLY_RETRIES: u32 = 2;

/// Asks until the provider begins a reply.
pub(super) async fn begin(exchange: Exchange, mut request: Repaired) -> Result<Stream, Fault> {
    request.ticket.set_fails_fast(request.fails_fast);
    let usual = Variant::default();
    let mut handed_over = None;
    while let Some(Loss::Picture { awaited: Some(holder) }) = &request.loss
        && handed_over.replace(holder.clone()).as_ref() != Some(holder)
        && timeout(HANDOVER_LIMIT, exchange.memory.pictures.arrived(holder)).await.is_ok()
    {
        request = exchange.build(&usual).await?;
    }
    if let Some(loss) = &request.loss {
        return Err(lost(loss));
    }
    if request.is_crowded && !request.ticket.has_asked_compaction() {
        return Err(Fault { next: Next::Compact, ..Fault::lasting("the model's context is full") });
    }

    let mut repairs = 0;
    loop {
        let mut fault = match exchange.ask(&usual, &mut request).await {
            Ok(response) => {
                let reply = Reply::new(exchange.original.format, request.expected);
                let (ticket, model, written) = (request.ticket, request.model, Instant::now());
                let estimate = request.makeup.tokens;
                return Ok(Stream { exchange, response, reply, ticket, model, estimate, written });
            }
            Err(fault) if fault.nature != Nature::Lasting => return Err(fault),
            Err(fault) => fault,
        };
        match trial::examine(&exchange, &usual, &mut fault, false).await {
            Finding::Mended if repairs < MAX_REPAIRS => request = exchange.build(&usual).await?,
            Finding::Mended => return Err(fault),
            finding => return Err(with_finding(fault, finding, &request.ticket)),
        }
        repairs += 1;
    }
}

fn lost(loss: &Loss) -> Fault {
    let (kind, message) = match loss {
        Loss::Dropped => (
            ModelFailureKind::InputTooLong,
            "the input or a result leaves no room in the context, so Letta would summarise it unread",
        ),
        Loss::Picture { awaited: None } => {
            (ModelFailureKind::ImageRefused, "Letta lists the model as one that takes no pictures")
        }
        Loss::Picture { .. } => (
            ModelFailureKind::ImageRefused,
            "Letta passes no picture to this provider, and the host could hand the gateway none",
        ),
    };
    Fault { lost_unread: *loss == Loss::Dropped, ..Fault::new(kind, Nature::Lasting, message) }
}

/// Has Letta ask again where that will help. That way the host hears of what is withheld.
fn with_finding(mut fault: Fault, finding: Finding, ticket: &Ticket) -> Fault {
    let again = if ticket.failures() < MAX_REPAIRS { Next::TryAgain } else { Next::Fail };
    fault.next = match finding {
        Finding::Mended => again,
        Finding::Refused(names) => {
            tracing::warn!(
                pieces = names.len(),
                "the provider refuses part of a history; leaving it out"
            );
            fault.refused = names;
            again
        }
        Finding::TooMuchHistory => Next::Compact,
        // The trial met a passing failure.
        Finding::Nothing
            if fault.nature != Nature::Lasting
                && fault.failure.retry_after.is_none()
                && !ticket.fails_fast() =>
        {
            again
        }
        Finding::Nothing => Next::Fail,
    };
    ticket.note_refused(&fault.refused);
    fault
}

/// A reply on its way to Letta. Dropping it closes the provider's request.
pub(super) struct Stream {
    exchange: Exchange,
    response: reqwest::Response,
    reply: Reply,
    ticket: Arc<Ticket>,
    model: String,
    /// Of the prompt's tokens.
    estimate: u64,
    written: Instant,
}

impl Stream {
    /// The next bytes for Letta, and the stream itself unless those were its last.
    pub(super) async fn next(mut self) -> (Vec<u8>, Option<Self>) {
        loop {
            let chunk = timeout(SILENCE_LIMIT, self.response.chunk());
            let ended = match self.ticket.cancelled.run_until_cancelled(chunk).await {
                Some(Ok(Ok(Some(chunk)))) => self.reply.push(chunk),
                // Whether the connection ended well or not, it is the reply that says if it is whole.
                Some(Ok(_)) => Some(self.reply.finish()),
                Some(Err(_)) => Some(Err(silent())),
                None => Some(Err(Fault::cancelled())),
            };
            let mut bytes = self.reply.take_output();
            match ended {
                Some(Ok(())) => {
                    self.finish();
                    return (bytes, None);
                }
                Some(Err(fault)) => {
                    bytes.extend(self.error_event(fault).await);
                    return (bytes, None);
                }
                None if !bytes.is_empty() => {}
                None if self.written.elapsed() >= HEARTBEAT_EVERY => bytes.extend(HEARTBEAT),
                None => continue,
            }
            self.written = Instant::now();
            return (bytes, Some(self));
        }
    }

    fn finish(mut self) {
        self.ticket.settle(None);
        if let Some(usage) = self.reply.usage() {
            self.ticket.note_count(self.estimate, usage.all_input_tokens());
        }
        if self.reply.is_whole() && !self.reply.has_calls() {
            self.ticket.note_answer();
        }
        if let Some(begins) = self.reply.began_in_thought() {
            self.exchange.memory.lessons.change(&self.model, |it| it.begins_in_thought = begins);
        }
        // Reading a reply to its end is what lets its connection be used again.
        tokio::spawn(timeout(Duration::from_secs(1), async move {
            read_up_to(&mut self.response, MAX_ERROR_BYTES).await
        }));
    }

    async fn error_event(self, mut fault: Fault) -> Vec<u8> {
        let Self { exchange, response, reply, ticket, .. } = self;
        drop(response);
        if fault.nature == Nature::Lasting {
            let usual = Variant::default();
            let examined = trial::examine(&exchange, &usual, &mut fault, reply.has_begun());
            let finding = ticket.cancelled.run_until_cancelled(examined).await;
            fault = with_finding(fault, finding.unwrap_or(Finding::Nothing), &ticket);
        } else if match fault.failure.kind {
            ModelFailureKind::EmptyReply => ticket.failures() < EMPTY_REPLY_RETRIES,
            ModelFailureKind::RateLimit => !ticket.fails_fast(),
            // A reply that broke off is no sign yet that the provider is down.
            _ => !ticket.fails_fast() || reply.has_begun(),
        } {
            fault.next = Next::TryAgain;
        }
        ticket.settle(Some(fault.next));
        fault.usage = reply.usage().map(Box::new);
        let keys = keys_in(&exchange.target.headers);
        reply::error_event(exchange.original.format, &fault.into_text(&keys))
    }
}
