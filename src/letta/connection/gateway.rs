//! What a host has to tell a gateway directly, because it can't go through Letta.

use std::time::Duration;

use futures::{FutureExt, future::BoxFuture};
use reqwest::Url;
use serde_json::json;

use super::{Attachment, Connection, http_client, is_loopback};
use crate::letta::protocol::{
    command::{Outbound, Scope},
    detour::{
        CANCEL_PATH, Detour, MEMORY_PATH, PICTURES_PATH, PROBE_PATH, REQUESTS_PATH, WINDOW_PATH,
        picture_holder,
    },
    mark::AddedMemory,
    record::{self, Content, StoredImage},
    seal::Seal,
};
use crate::{
    types::{ids::short_hash, operation::SentRequest},
    util::threads::blocking,
};

const LIMIT: Duration = Duration::from_secs(30);

impl Connection {
    /// What the gateway knows the conversation's requests by.
    pub(crate) fn ticket(&self, scope: &Scope) -> Option<String> {
        Some(self.attachment(scope)?.directive?.ticket)
    }

    /// Has the gateway close the conversation's model requests, which Letta goes on reading after an
    /// abort. The ticket is forgotten, so the next turn registers a new one. If this fails, the turn
    /// still ends as it would with no gateway.
    pub(crate) fn cancel_requests(&self, scope: &Scope, detour: Option<&Detour>) {
        let Some(mut attachment) = self.attachment(scope) else { return };
        let Some(directive) = attachment.directive.take() else { return };
        self.set_attachment(attachment);
        if let Some(detour) = detour {
            tokio::spawn(self.post(detour, CANCEL_PATH, &directive.ticket, String::new()));
        }
    }

    /// Gives the gateway the pictures that Letta is about to take out of an input or a result. If
    /// this fails, so does the turn.
    pub(crate) fn hand_over_pictures(
        &self,
        scope: &Scope,
        detour: Option<&Detour>,
        sent: &Outbound,
    ) {
        let Some(detour) = detour.filter(|it| it.is_blind() && sent.has_pictures()) else { return };
        let (within, content) = match sent {
            Outbound::Input { content, .. } => {
                let seal = content.first().and_then(|part| Seal::read(part["text"].as_str()?));
                (seal.unwrap_or_default().0.digest, record::content(content.clone().into()))
            }
            Outbound::CallResult { call_id, images, .. } => {
                let stored = images.iter().map(|image| StoredImage {
                    media_type: image.media_type().to_owned(),
                    base64: image.to_base64(),
                });
                (call_id.clone(), stored.map(Content::Image).collect())
            }
            _ => return,
        };
        let holder = picture_holder(&self.ticket(scope).unwrap_or_default(), &within);
        tokio::spawn(self.post_pictures(detour, &holder, &content));
    }

    /// Gives the gateway the pictures of one input or result, and says whether it was reached.
    pub(crate) fn post_pictures(
        &self,
        detour: &Detour,
        holder: &str,
        content: &[Content],
    ) -> impl Future<Output = bool> + use<> {
        let url = |part: &Content| match part {
            Content::Image(it) => Some(format!("data:{};base64,{}", it.media_type, it.base64)),
            Content::Text(_) => None,
        };
        // Letta leaves one placeholder for each run of pictures, and drops blank texts first.
        let is_said = |part: &Content| matches!(part, Content::Text(it) if !it.trim().is_empty());
        let runs = content.split(is_said).map(|run| run.iter().filter_map(url).collect());
        let runs: Vec<Vec<_>> = runs.filter(|run: &Vec<_>| !run.is_empty()).collect();
        self.post(detour, PICTURES_PATH, holder, json!(runs).to_string())
            .map(|answer| answer.is_some())
    }

    /// Has the turn's later steps shown this added memory, and says whether they will be.
    pub(crate) async fn post_memory(&self, scope: &Scope, detour: &Detour, text: String) -> bool {
        let Some(attachment) = self.attachment(scope) else { return false };
        let is_known = attachment.memory == Some(short_hash(&text));
        let Some(directive) = attachment.directive.clone().filter(|_| !is_known) else {
            return is_known;
        };
        self.set_attachment(Attachment { memory: None, ..attachment });
        let memory = json!(AddedMemory { id: directive.memory.id, text });
        // Only a refusal has a text.
        self.post(detour, MEMORY_PATH, &directive.ticket, memory.to_string())
            .await
            .is_some_and(|it| it.is_empty())
    }

    /// The window that the model's server reports, which Letta doesn't read.
    pub(crate) async fn reported_window(&self, model: &str) -> Option<usize> {
        let (detour, (_, name)) = (self.detour_for(model)?, model.split_once('/')?);
        self.post(&detour, WINDOW_PATH, "", name.to_owned()).await?.parse().ok()
    }

    /// Whether the model's provider answers the gateway. `None` if no gateway says.
    pub(crate) async fn probe_provider(&self, model: &str) -> Option<Result<(), String>> {
        let Some(answer) = self.post(&self.detour_for(model)?, PROBE_PATH, "", String::new()).await
        else {
            return self
                .has_reached_gateway
                .get()
                .map(|()| Err("is behind a gateway that is unreachable".to_owned()));
        };
        self.has_reached_gateway.get_or_init(|| ());
        Some(serde_json::from_str::<Option<String>>(&answer).ok()?.map_or(Ok(()), Err))
    }

    /// Takes the requests that the gateway has kept under a ticket, when the future is awaited.
    pub(crate) fn take_requests(
        &self,
        detour: &Detour,
        ticket: &str,
    ) -> BoxFuture<'static, Vec<SentRequest>> {
        let answer = self.post(detour, REQUESTS_PATH, ticket, String::new());
        async move {
            let answer = answer.await.unwrap_or_default();
            let read = move || Ok(serde_json::from_str(&answer).unwrap_or_default());
            blocking(read).await.unwrap_or_default()
        }
        .boxed()
    }

    /// The gateway's answer, if it was reached.
    fn post(
        &self,
        detour: &Detour,
        path: &str,
        name: &str,
        body: String,
    ) -> BoxFuture<'static, Option<String>> {
        let url = Url::parse(&format!("{}/{path}{name}", detour.url()));
        // A loopback URL of a remote server means that server's machine. From here it would reach some
        // unrelated local port, so nothing is sent.
        let url = url.ok().filter(|url| self.peer.is_local || !is_loopback(url));
        async move {
            let url = url?;
            let client = http_client(&url, LIMIT).await.ok()?;
            let answer =
                async { client.post(url).body(body).timeout(LIMIT).send().await?.text().await };
            let warn = |error: reqwest::Error| tracing::warn!(error = %error.without_url(), "can't reach the gateway");
            answer.await.map_err(warn).ok() }.boxed()
    }
}
