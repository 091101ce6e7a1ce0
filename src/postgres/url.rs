//! Takes a database URL apart as libpq does, without ever quoting it.

use std::collections::BTreeMap;

use percent_encoding::percent_decode_str;

use crate::types::error::{Error, ErrorKind, Result};

/// By libpq's keywords. A later value replaces an earlier, so `?host=` overrides the URL's host.
pub(super) type Options = BTreeMap<String, Vec<u8>>;

pub(super) fn invalid(why: &str) -> Error {
    Error::new(ErrorKind::InvalidConfig, format!("the database URL {why}"))
}

pub(super) fn options(url: &str) -> Result<Options> {
    let url = url.trim();
    let Some(url) = url.strip_prefix("postgres://").or(url.strip_prefix("postgresql://")) else {
        return Err(invalid("is invalid; use one like postgres://user:password@host/database"));
    };
    let (credentials, rest) = split_credentials(url);
    let (server, query) = rest.split_once('?').unwrap_or((rest, ""));
    let (hosts, database) = server.split_once('/').unwrap_or((server, ""));
    // The rest of such a password would be taken for the host or the database, which errors name.
    let is_in_query = credentials.split_once('?').is_some_and(|(_, query)| query.contains('='));
    if server.contains('@') && !credentials.is_empty() || is_in_query {
        return Err(invalid("has a stray @; write %40 for one in a user or password"));
    }
    let (user, password) = credentials.split_once(':').unwrap_or((credentials, ""));
    let (hosts, ports): (Vec<_>, Vec<_>) = hosts.split(',').map(split_port).unzip();
    let parts = [
        ("user", user),
        ("password", password),
        ("host", &hosts.join(",")),
        ("port", &ports.join(",")),
        ("dbname", database),
    ];
    let parts = parts.into_iter().filter(|(_, value)| !value.is_empty());
    let mut options: Options = parts.map(|(name, value)| (name.into(), decoded(value))).collect();
    for option in query.split('&').filter(|option| !option.is_empty()) {
        let Some((name, value)) = option.split_once('=') else {
            return Err(invalid(
                "has an option with no value; correct it, and percent-encode its values",
            ));
        };
        let (name, value) = (String::from_utf8_lossy(&decoded(name)).into_owned(), decoded(value));
        match (name.as_str(), value.as_slice()) {
            ("ssl", b"true") | ("requiressl", b"1") => {
                options.insert("sslmode".into(), "require".into())
            }
            ("requiressl", _) => options.insert("sslmode".into(), "prefer".into()),
            _ => options.insert(name, value),
        };
    }
    Ok(options)
}

/// They end at an `@` that comes before the first `/`. People also leave a `/` in a password as it
/// is, and then what is before it is no host and port.
fn split_credentials(url: &str) -> (&str, &str) {
    let Some((before, after)) = url.split_once('@') else { return ("", url) };
    let Some((hosts, path)) = before.split_once('/') else { return (before, after) };
    let is_number = |port: &str| port.parse::<u16>().is_ok();
    let is_host =
        |host| split_port(host).0 == host || host.ends_with(']') || is_number(split_port(host).1);
    let is_in_query = path.split_once('?').is_some_and(|(_, query)| query.contains('='));
    match hosts.split(',').all(is_host) && (is_in_query || !hosts.contains(':')) {
        true => ("", url),
        false => (before, after),
    }
}

fn split_port(host: &str) -> (&str, &str) {
    match host.strip_prefix('[').and_then(|inner| inner.split_once(']')) {
        Some((address, port)) => (address, port.strip_prefix(':').unwrap_or(port)),
        None => host.split_once(':').unwrap_or((host, "")),
    }
}

/// Neither `+` nor `#` means anything.
fn decoded(text: &str) -> Vec<u8> {
    percent_decode_str(text).collect()
}
