//! Tokens and keys, kept out of `Debug` output and messages.

use std::fmt;

use crate::types::error::Error;

#[derive(Clone, PartialEq, Eq)]
pub(crate) struct Secret(String);

impl Secret {
    pub(crate) fn new(secret: impl Into<String>) -> Self {
        Self(secret.into())
    }

    pub(crate) fn expose(&self) -> &str {
        &self.0
    }

    /// Takes this secret out of someone else's text, such as a provider's error.
    fn redact(&self, text: &str) -> String {
        // A placeholder such as "x" is no secret, and replacing it would garble the text.
        if self.0.len() < 6 { text.to_owned() } else { text.replace(&self.0, "[redacted]") }
    }
}

pub(crate) fn redact_all(secrets: &[Secret], text: &mut String) {
    secrets.iter().for_each(|secret| *text = secret.redact(text));
}

impl Error {
    /// Takes the secrets out of an error that quotes a provider or a child process.
    pub(crate) fn redacted(mut self, secrets: &[Secret]) -> Self {
        redact_all(secrets, self.message_mut());
        self
    }
}

impl fmt::Debug for Secret {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("[redacted]")
    }
}

/// A URL as the host gave it. It is shown without its user, password and query.
#[derive(Clone, PartialEq, Eq)]
pub(crate) struct Address(pub String);

impl fmt::Display for Address {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (url, query) = self.0.split_once(['?', '#']).unwrap_or((&self.0, ""));
        if query.contains('@') {
            // That may be the end of a password with an unescaped `?` or `#`.
            return write!(f, "{}://…", url.split_once("://").map_or("", |(scheme, _)| scheme));
        }
        match (url.split_once("://"), url.rsplit_once('@')) {
            (Some((scheme, _)), Some((_, rest))) => write!(f, "{scheme}://{rest}"),
            (None, Some((_, rest))) => f.write_str(rest),
            (_, None) => f.write_str(url),
        }
    }
}

impl fmt::Debug for Address {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}

#[test]
fn an_address_shows_no_credential() {
    let shown = |url: &str| Address(url.to_owned()).to_string();
    assert_eq!(shown("wss://user:secret@host/ws?key=secret"), "wss://host/ws");
    assert_eq!(shown("user:secret@host"), "host");
    assert_eq!(shown("wss://user:secret#1@host"), "wss://…");
}
