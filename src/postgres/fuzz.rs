//! Fuzzes the database URL. Nothing is ever connected to.

use percent_encoding::percent_decode_str;
use tokio_postgres::{Config, config::SslMode};

use super::url::Target;
use crate::util::secret::Secret;

const PASSWORD: &str = "hunter2";

/// Takes a URL, which also serves as part of a password and as a root certificate's path.
pub fn postgres_url(data: &[u8]) {
    let text = String::from_utf8_lossy(data);
    let parse = |url: &str| Target::parse(&Secret::new(url));

    // Where the driver can read the URL by itself, the two agree.
    if let (Ok(Target { config, .. }), Ok(drivers)) = (parse(&text), text.trim().parse::<Config>())
    {
        assert_eq!(config.get_hosts(), drivers.get_hosts());
        assert_eq!(config.get_password(), drivers.get_password());
        assert_eq!(config.get_dbname(), drivers.get_dbname());
        if drivers.get_ssl_mode() == SslMode::Require {
            assert_eq!(config.get_ssl_mode(), SslMode::Require);
        }
    }

    // Errors name the host and the database, so a password must end up in neither.
    let shown = match parse(&format!("postgres://user:{text}{PASSWORD}{text}@host/database")) {
        Ok(Target { config, .. }) => format!("{:?} {:?}", config.get_hosts(), config.get_dbname()),
        Err(error) => error.to_string(),
    };
    assert!(!shown.contains(PASSWORD), "{shown}");

    if let Ok(path) = percent_decode_str(&text).decode_utf8()
        && !text.contains('&')
        && let Ok(target) = parse(&format!("postgres://host?sslrootcert=/{text}.pem"))
    {
        assert_eq!(target.security.root_file, Some(format!("/{path}.pem").into()));
    }
}
