//! Tells a gateway to close a turn's requests, which Letta goes on reading after an abort.

use std::time::Duration;

use reqwest::Url;

use super::{Connection, Peer, http_client, is_loopback};
use crate::letta::protocol::{
    command::Scope,
    detour::{CANCEL_PATH, Detour},
};

const LIMIT: Duration = Duration::from_secs(5);

impl Connection {
    /// Has the gateway close the conversation's model requests, which it knows by their ticket. The
    /// ticket is forgotten, so the next turn registers a new one.
    pub(crate) fn cancel_requests(&self, scope: &Scope, detour: Option<&Detour>) {
        if let Some((ticket, detour)) = self.drop_ticket(scope).zip(detour) {
            cancel_at_gateway(detour, &ticket, &self.peer);
        }
    }

    /// Takes the conversation's ticket away, and with it all that the gateway remembers of it.
    pub(crate) fn drop_ticket(&self, scope: &Scope) -> Option<String> {
        let mut attachment = self.attachment(scope)?;
        let directive = attachment.directive.take()?;
        self.set_attachment(attachment);
        Some(directive.ticket)
    }
}

/// Returns at once. If it fails, the turn still ends as it would with no gateway.
fn cancel_at_gateway(detour: &Detour, ticket: &str, server: &Peer) {
    let url = Url::parse(&format!("{}/{CANCEL_PATH}{ticket}", detour.url()));
    // A loopback URL of a remote server means that server's machine. From here it would reach some
    // unrelated local port, so nothing is sent.
    let Some(url) = url.ok().filter(|url| server.is_local || !is_loopback(url)) else { return };
    tokio::spawn(async move {
        let Ok(client) = http_client(&url, LIMIT).await else { return };
        if let Err(error) = client.post(url).timeout(LIMIT).send().await {
            tracing::warn!(error = %error.without_url(), "can't cancel a request at the gateway");
        }
    });
}
