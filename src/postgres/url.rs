//! Reads a database URL without ever quoting it.

use std::{error::Error as _, path::PathBuf};

use percent_encoding::percent_decode_str;
use tokio_postgres::{Config, config::SslMode};

use super::tls::{Check, Security};
use crate::{
    types::error::{Error, ErrorKind, Result},
    util::secret::Secret,
};

pub(super) struct Target {
    pub config: Config,
    pub security: Security,
}

fn invalid(why: &str) -> Error {
    Error::new(ErrorKind::InvalidConfig, format!("the database URL {why}"))
}

impl Target {
    pub(super) fn parse(url: &Secret) -> Result<Self> {
        let url = url.expose().trim();
        if !url.starts_with("postgres://") && !url.starts_with("postgresql://") {
            return Err(invalid("is invalid; use one like postgres://user:password@host/database"));
        }
        let (credentials, rest) = url.split_at(url.find('@').unwrap_or(0));
        // The driver would take the rest of such a password for the host, which errors name.
        let is_in_query = credentials.split_once('?').is_some_and(|(_, query)| query.contains('='));
        if rest.matches('@').count() > 1 || is_in_query || credentials.contains("password=") {
            return Err(invalid("has a stray @; write %40 for one in a user or password"));
        }
        let (server, query) = rest.split_once('?').unwrap_or((rest, ""));

        // The driver knows neither `sslrootcert` nor the modes that verify.
        let (mut mode, mut root_file, mut others) = ("prefer".to_owned(), None, Vec::new());
        let mut wants_system_roots = false;
        for option in query.split('&').filter(|option| !option.is_empty()) {
            match option.split_once('=').map(|(name, value)| (decoded(name), decoded(value))) {
                Some((name, value)) if name == "sslmode" => mode = value,
                Some((name, value)) if name == "sslrootcert" => match value.as_str() {
                    "system" => wants_system_roots = true,
                    path => root_file = Some(PathBuf::from(path)),
                },
                _ => others.push(option),
            }
        }
        let (ssl_mode, check) = match mode.as_str() {
            "disable" => (SslMode::Disable, Check::IssuerIfKnown),
            "verify-full" => (SslMode::Require, Check::IssuerAndName),
            "allow" | "prefer" | "require" | "verify-ca" if wants_system_roots => {
                (SslMode::Require, Check::IssuerAndName)
            }
            "allow" | "prefer" => (SslMode::Prefer, Check::IssuerIfKnown),
            "require" => (SslMode::Require, Check::IssuerIfKnown),
            "verify-ca" => (SslMode::Require, Check::Issuer),
            _ => {
                return Err(invalid(
                    "has an unknown sslmode; use disable, prefer, require, verify-ca or verify-full",
                ));
            }
        };
        let plain = format!("{credentials}{server}?{}", others.join("&"));
        let mut config: Config = plain.parse().map_err(|error: tokio_postgres::Error| {
            // An unescaped `&` turns the rest of a password into the name of an option.
            let cause = error.source().filter(|_| !query.contains("password="));
            let cause = cause.map_or("a bad option".to_owned(), ToString::to_string);
            invalid(&format!("is invalid ({cause}); correct it, and percent-encode its values"))
        })?;
        if config.get_hosts().is_empty() && config.get_hostaddrs().is_empty() {
            return Err(invalid("names no host; add one, or `?host=` and a socket's directory"));
        }
        config.ssl_mode(ssl_mode);
        if config.get_application_name().is_none() {
            config.application_name("letta-agent");
        }
        Ok(Self { config, security: Security { check, root_file } })
    }
}

/// As in libpq, names are encoded too, and neither `+` nor `#` means anything.
fn decoded(text: &str) -> String {
    percent_decode_str(text).decode_utf8_lossy().into_owned()
}

#[test]
fn the_tls_options_are_decoded_like_all_others() {
    let parse = |query| Target::parse(&Secret::new(format!("postgres://host?{query}"))).unwrap();
    for query in ["ssl%6dode=require", "sslmode=%72equire", "sslrootcer%74=%73ystem"] {
        assert_eq!(parse(query).config.get_ssl_mode(), SslMode::Require, "{query}");
    }
    let root_file = parse("sslrootcert=/a+b%20c\t#1.pem").security.root_file;
    assert_eq!(root_file, Some("/a+b c\t#1.pem".into()));
}
