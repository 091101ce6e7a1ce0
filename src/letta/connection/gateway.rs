//! What a host has to tell a gateway directly, because it can't go through Letta.

use std::time::Duration;

use reqwest::Url;
use serde_json::{Value, json};

use super::{Connection, http_client, is_loopback};
use crate::letta::protocol::{
    command::{Outbound, Scope},
    detour::{BLIND_PROVIDER, CANCEL_PATH, Detour, PICTURES_PATH, picture_holder},
    seal::Seal,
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
            self.post(detour, &format!("{CANCEL_PATH}{}", directive.ticket), String::new());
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
        let Some(detour) = detour.filter(|detour| detour.provider == BLIND_PROVIDER) else {
            return;
        };
        let url = |kind: &str, base64: &str| format!("data:{kind};base64,{base64}");
        let (holder, runs): (_, Vec<Vec<_>>) = match sent {
            Outbound::Input { content, .. }
                if content.iter().any(|part| part["type"] == "image") =>
            {
                let seal = content.first().and_then(|part| Seal::read(part["text"].as_str()?));
                let of_part = |part: &Value| {
                    Some(url(
                        part["source"]["media_type"].as_str()?,
                        part["source"]["data"].as_str()?,
                    ))
                };
                // Letta leaves one placeholder for each run of pictures, and drops blank texts first.
                let is_said =
                    |part: &Value| part["text"].as_str().is_some_and(|it| !it.trim().is_empty());
                let runs =
                    content.split(is_said).map(|run| run.iter().filter_map(of_part).collect());
                let runs = runs.filter(|run: &Vec<_>| !run.is_empty());
                (seal.map(|(seal, _)| seal.digest).unwrap_or_default(), runs.collect())
            }
            Outbound::CallResult { call_id, images, .. } if !images.is_empty() => {
                let run = images.iter().map(|image| url(image.media_type(), &image.to_base64()));
                (call_id.clone(), vec![run.collect()])
            }
            _ => return,
        };
        let holder = picture_holder(&self.ticket(scope).unwrap_or_default(), &holder);
        self.post(detour, &format!("{PICTURES_PATH}{holder}"), json!(runs).to_string());
    }

    /// Returns at once.
    fn post(&self, detour: &Detour, path: &str, body: String) {
        let url = Url::parse(&format!("{}/{path}", detour.url()));
        // A loopback URL of a remote server means that server's machine. From here it would reach some
        // unrelated local port, so nothing is sent.
        let Some(url) = url.ok().filter(|url| self.peer.is_local || !is_loopback(url)) else {
            return;
        };
        tokio::spawn(async move {
            let Ok(client) = http_client(&url, LIMIT).await else { return };
            if let Err(error) = client.post(url).body(body).timeout(LIMIT).send().await {
                tracing::warn!(error = %error.without_url(), "can't reach the gateway");
            }
        });
    }
}
