//! Follows a turn's requests to its model: gives each a span and its metrics, and keeps what was sent.
//!
//! Letta makes the requests, so a span runs from what sets one off to the event that ends it.

use std::time::Duration;

use futures::future::BoxFuture;
use tokio::time::{Instant, timeout};
use tracing::{Span, field::Empty};

use super::Driver;
use crate::{
    store::requests,
    types::{
        error::Result,
        event::{Event, Usage},
        operation::SentRequest,
        outcome::Ending,
    },
    util::{boxed, telemetry},
};

/// A turn waits no longer for what a gateway has kept.
const GATEWAY_LIMIT: Duration = Duration::from_secs(2);

#[derive(Default)]
pub(super) struct Requests {
    /// The model of the attempt that is under way.
    model: Option<String>,
    open: Option<(Span, Instant)>,
    /// Fetches what the gateway has kept of this attempt's requests.
    kept: Option<BoxFuture<'static, Vec<SentRequest>>>,
    erasure_mark: Option<String>,
}

impl Requests {
    pub(super) fn begin_attempt(&mut self, model: String) {
        self.model = Some(model);
        self.begin();
    }

    /// Notes that the model is being asked, unless that is known.
    pub(super) fn begin(&mut self) {
        let Some(model) = self.model.as_ref().filter(|_| self.open.is_none()) else { return };
        let (provider, name) = telemetry::provider_and_name(model);
        let span = tracing::info_span!(
            "chat",
            otel.name = %format_args!("chat {name}"),
            otel.kind = "client",
            otel.status_code = Empty,
            gen_ai.operation.name = "chat",
            gen_ai.provider.name = provider,
            gen_ai.request.model = name,
            gen_ai.usage.input_tokens = Empty,
            gen_ai.usage.cache_read.input_tokens = Empty,
            gen_ai.usage.output_tokens = Empty,
            "error.type" = Empty,
        );
        self.open = Some((span, Instant::now()));
    }

    pub(super) fn note(&mut self, event: &Event) {
        match event {
            // Nothing announces the request that follows a compaction.
            Event::Text { .. } | Event::Reasoning { .. } => self.begin(),
            Event::Usage { usage, .. } => {
                self.begin();
                self.end(Some(usage), None);
            }
            Event::ToolCall { .. } => self.end(None, None),
            Event::Retry { .. } => {
                self.end(None, Some("retried"));
                self.begin();
            }
            _ => {}
        }
    }

    fn end(&mut self, usage: Option<&Usage>, error: Option<&'static str>) {
        let Some(((span, began), model)) = self.open.take().zip(self.model.as_ref()) else {
            return;
        };
        if let Some(usage) = usage {
            span.record("gen_ai.usage.input_tokens", usage.all_input_tokens())
                .record("gen_ai.usage.cache_read.input_tokens", usage.cached_input_tokens)
                .record("gen_ai.usage.output_tokens", usage.output_tokens);
        }
        error.into_iter().for_each(|code| telemetry::record_error(&span, code));
        telemetry::request_ended(model, usage, error, began.elapsed());
    }
}

impl Driver {
    /// Ends the request that an attempt has left open, and stores those that the gateway has kept.
    pub(super) async fn end_requests(&mut self) {
        let error = match self.machine.ending() {
            Some(Ending::Failed(error) | Ending::Interrupted(error)) => Some(error.kind().code()),
            _ => None,
        };
        self.requests.end(None, error);
        self.requests.model = None;
        if let Err(error) = self.store_requests().await {
            tracing::warn!(%error, "can't keep what the model was sent");
        }
    }

    /// Before the conversation is made ready, since its prompt may have text that is erased from then on.
    pub(super) async fn note_erasures(&mut self) {
        let services = &self.queue.services;
        if services.request_retention.is_some() && self.requests.erasure_mark.is_none() {
            let mark = requests::erasure_mark(&services.state, &self.queue.address.agent);
            self.requests.erasure_mark = mark.await.unwrap_or_default();
        }
    }

    /// Has the requests of a channel that has just been made ready kept.
    pub(super) async fn keep_requests(&mut self) {
        let take = || self.channel.as_ref()?.take_requests();
        let Some(left) = self.requests.erasure_mark.as_ref().and_then(|_| take()) else { return };
        // What a crash has left with the gateway is an earlier turn's, and may have been erased since.
        let is_clear = self.requests.kept.is_some() || timeout(GATEWAY_LIMIT, left).await.is_ok();
        self.requests.kept = take().filter(|_| is_clear);
    }

    #[boxed]
    async fn store_requests(&mut self) -> Result<()> {
        let (services, turn) = (&self.queue.services, &self.recorder.queued);
        let wanted = (
            services.request_retention,
            self.requests.kept.take(),
            self.requests.erasure_mark.take(),
        );
        let (Some(retention), Some(kept), Some(mark)) = wanted else { return Ok(()) };
        let mut sent = timeout(GATEWAY_LIMIT, kept).await.unwrap_or_default();
        sent.iter_mut().flat_map(|it| &mut it.body).for_each(|body| services.redact(body));
        // The conversation can't be forgotten while its turn has the lease.
        self.recorder.owner.lease().check()?;
        requests::add(&services.state, (&turn.address, &turn.key), sent, mark, retention).await
    }
}
