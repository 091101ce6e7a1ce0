//! The base URL that sends a provider's traffic through a gateway.
//!
//! It is `<gateway>/letta-agent-gateway/<pass>/<provider>/<given|default>/<upstream>`. The upstream
//! is in it because Letta picks a request's dialect by substrings of the base URL, and so that the
//! URL alone is enough to undo the detour. The gateway never forwards to what it says.

use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, percent_decode_str, utf8_percent_encode};

use crate::{types::ids::sha256_hex, util::secret::Secret};

const PREFIX: &str = "/letta-agent-gateway/";
const ESCAPED: &AsciiSet = &NON_ALPHANUMERIC.remove(b'.').remove(b'-').remove(b'_');
/// Letta is not to see this host in a detour. It would have the provider keep the conversation, and
/// send only what is new: no tools, and so no directive, and no history to check or repair.
const KEEPS_THREADS: &str = "api.anthropic.com";

/// What Letta holds in place of a key that the gateway has.
pub(crate) const STAND_IN_KEY: &str = "held-by-the-gateway";
/// The path below a detour that closes the requests of a ticket.
pub(crate) const CANCEL_PATH: &str = "cancel/";
/// The path below a detour that takes pictures, followed by their [holder](picture_holder). The
/// body is a list of data URLs for each run of pictures.
pub(crate) const PICTURES_PATH: &str = "pictures/";
/// The path below a detour that takes a ticket's [added memory](super::mark::AddedMemory).
pub(crate) const MEMORY_PATH: &str = "memory/";
/// The path below a detour that takes a model's name, and gives the window that its server reports.
pub(crate) const WINDOW_PATH: &str = "window";
/// The path below a detour that hands over a ticket's kept requests, and forgets them.
pub(crate) const REQUESTS_PATH: &str = "requests/";
/// The path below a detour that gives the reason why its provider is down, as a JSON string, or `null`.
pub(crate) const PROBE_PATH: &str = "probe";
/// The provider whose models Letta takes to be blind, so that their pictures go round it.
pub(crate) const BLIND_PROVIDER: &str = "openai-compatible";

#[derive(Clone, Debug, PartialEq)]
pub(crate) struct Detour {
    /// The gateway's own URL.
    pub gateway: String,
    pub pass: Secret,
    pub provider: String,
    pub upstream: String,
    /// Whether somebody gave Letta the upstream, which it would otherwise find by itself.
    pub is_given: bool,
}

/// What stands for a gateway's token in a URL, whatever characters the token has.
pub(crate) fn pass_of(token: &str) -> Secret {
    Secret::new(sha256_hex(token.trim()))
}

/// Names a conversation's input, by its digest, or the result of one of its calls, by Letta's id.
pub(crate) fn picture_holder(ticket: &str, within: &str) -> String {
    sha256_hex(format!("{ticket} {within}"))
}

impl Detour {
    pub(crate) fn is_blind(&self) -> bool {
        self.provider == BLIND_PROVIDER
    }

    pub(crate) fn url(&self) -> String {
        format!(
            "{}{PREFIX}{}/{}/{}/{}",
            self.gateway.trim_end_matches('/'),
            self.pass.expose(),
            self.provider,
            if self.is_given { "given" } else { "default" },
            utf8_percent_encode(&self.upstream, ESCAPED)
                .to_string()
                .replace(KEEPS_THREADS, &KEEPS_THREADS.replace('.', "%2E")),
        )
    }

    /// Reads a URL or a path, and also returns what follows the detour in it.
    pub(crate) fn parse(url: &str) -> Option<(Self, &str)> {
        let (gateway, rest) = url.split_once(PREFIX)?;
        let mut segments = rest.splitn(5, '/');
        let detour = Self {
            gateway: gateway.to_owned(),
            pass: Secret::new(segments.next()?),
            provider: segments.next()?.to_owned(),
            is_given: segments.next()? == "given",
            upstream: percent_decode_str(segments.next()?).decode_utf8().ok()?.into_owned(),
        };
        Some((detour, segments.next().unwrap_or_default()))
    }
}

#[test]
fn letta_sees_an_upstreams_host_unless_it_would_then_send_only_parts_of_requests() {
    for (host, is_seen) in [("api.deepseek.com", true), (KEEPS_THREADS, false)] {
        let detour = Detour {
            gateway: "http://127.0.0.1:1".to_owned(),
            pass: pass_of("secret"),
            provider: "anthropic".to_owned(),
            upstream: format!("https://{host}"),
            is_given: false,
        };
        assert_eq!(detour.url().contains(host), is_seen);
        assert_eq!(Detour::parse(&detour.url()), Some((detour, "")));
    }
}
