//! Fuzzes the database URL. Nothing is ever connected to.

use percent_encoding::percent_decode_str;

use super::{
    target::{Environment, Target},
    url,
};
use crate::util::secret::Secret;

const PASSWORD: &str = "hunter2";

/// Takes a URL, which also serves as part of a password and as a root certificate's path.
pub fn postgres_url(data: &[u8]) {
    let text = String::from_utf8_lossy(data);
    let parse = |url: &str| Target::new(&Secret::new(url), &Environment::default());
    let _ = url::options(&text);

    // Errors name the host and the database, so a password must end up in neither.
    let shown = match parse(&format!("postgres://user:{text}{PASSWORD}{text}@host/database")) {
        Ok(Target { config, .. }) => format!("{:?} {:?}", config.get_hosts(), config.get_dbname()),
        Err(error) => error.to_string(),
    };
    // With both of these, it can be a whole URL of its own.
    assert!(!shown.contains(PASSWORD) || ['?', '='].iter().all(|c| text.contains(*c)), "{shown}");

    if let Ok(path) = percent_decode_str(&text).decode_utf8()
        && !text.contains('&')
        && let Ok(target) = parse(&format!("postgres://host?sslrootcert=/{text}.pem"))
    {
        assert_eq!(target.security.roots.path, Some(format!("/{path}.pem").into()));
    }
}
