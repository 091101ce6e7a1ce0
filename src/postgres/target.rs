//! What a URL's options mean, with libpq's defaults for those that it leaves out.

use std::{
    collections::HashMap,
    env,
    error::Error as _,
    path::{Path, PathBuf},
};

use rustls::{SupportedProtocolVersion, version};
use tokio_postgres::{
    Config,
    config::{Host, SslMode},
};

use super::{
    passfile,
    tls::{Check, File, Security},
    url::{self, Options, invalid},
};
use crate::{types::error::Result, util::secret::Secret};

const VARIABLES: [(&str, &str); 30] = [
    ("host", "PGHOST"),
    ("hostaddr", "PGHOSTADDR"),
    ("port", "PGPORT"),
    ("dbname", "PGDATABASE"),
    ("user", "PGUSER"),
    ("password", "PGPASSWORD"),
    ("passfile", "PGPASSFILE"),
    ("options", "PGOPTIONS"),
    ("application_name", "PGAPPNAME"),
    ("connect_timeout", "PGCONNECT_TIMEOUT"),
    ("channel_binding", "PGCHANNELBINDING"),
    ("target_session_attrs", "PGTARGETSESSIONATTRS"),
    ("load_balance_hosts", "PGLOADBALANCEHOSTS"),
    ("sslmode", "PGSSLMODE"),
    ("sslnegotiation", "PGSSLNEGOTIATION"),
    ("sslrootcert", "PGSSLROOTCERT"),
    ("sslcert", "PGSSLCERT"),
    ("sslkey", "PGSSLKEY"),
    ("sslcertmode", "PGSSLCERTMODE"),
    ("sslcrl", "PGSSLCRL"),
    ("sslcrldir", "PGSSLCRLDIR"),
    ("sslsni", "PGSSLSNI"),
    ("ssl_min_protocol_version", "PGSSLMINPROTOCOLVERSION"),
    ("ssl_max_protocol_version", "PGSSLMAXPROTOCOLVERSION"),
    ("gssencmode", "PGGSSENCMODE"),
    ("require_auth", "PGREQUIREAUTH"),
    ("requirepeer", "PGREQUIREPEER"),
    ("min_protocol_version", "PGMINPROTOCOLVERSION"),
    ("max_protocol_version", "PGMAXPROTOCOLVERSION"),
    ("client_encoding", "PGCLIENTENCODING"),
];

/// These change nothing here: text is UTF-8, and there is no Kerberos and no encrypted key.
const NEEDLESS: [&str; 7] = [
    "client_encoding",
    "gssdelegation",
    "gsslib",
    "krbsrvname",
    "max_protocol_version",
    "sslcompression",
    "sslpassword",
];

/// Options that can't be obeyed, but for the values which ask for nothing.
const UNSUPPORTED: [(&str, &[&str]); 7] = [
    ("gssencmode", &["disable", "prefer"]),
    ("min_protocol_version", &["3.0"]),
    ("replication", &["0", "false", "no", "off"]),
    ("require_auth", &[]),
    ("requirepeer", &[]),
    ("service", &[]),
    ("sslcertmode", &["allow", "disable"]),
];

/// Where libpq's defaults come from.
#[derive(Default)]
pub(super) struct Environment {
    pub variables: HashMap<&'static str, String>,
    pub home: Option<PathBuf>,
}

pub(super) struct Target {
    pub config: Config,
    pub security: Security,
}

impl Environment {
    pub(super) fn of_host() -> Self {
        let set = VARIABLES.iter().filter_map(|(_, name)| Some((*name, env::var(name).ok()?)));
        Self { variables: set.collect(), home: env::home_dir() }
    }

    fn file(&self, name: &str) -> Option<PathBuf> {
        Some(self.home.as_ref()?.join(name))
    }
}

impl Target {
    /// Reads the password file, so it belongs on a blocking thread.
    pub(super) fn new(url: &Secret, environment: &Environment) -> Result<Self> {
        let mut options = url::options(url.expose())?;
        for (name, variable) in VARIABLES {
            if let Some(value) = environment.variables.get(variable) {
                options.entry(name.to_owned()).or_insert_with(|| value.clone().into());
            }
        }
        options.retain(|name, value| !value.is_empty() && !NEEDLESS.contains(&name.as_str()));
        let sends_certificate = options.get("sslcertmode").is_none_or(|mode| mode != b"disable");
        for (name, harmless) in UNSUPPORTED {
            if take(&mut options, name).is_some_and(|value| !harmless.contains(&value.as_str())) {
                return Err(invalid(&format!(
                    "asks for a `{name}` that isn't supported; remove it, or the variable that sets it"
                )));
            }
        }
        if !options.contains_key("sslmode") && !is_on_this_machine(&options) {
            options.insert("sslmode".to_owned(), b"verify-full".to_vec());
        }
        let mut security = security(&mut options, environment)?;
        if !sends_certificate {
            security.certificate = File::default();
        }
        let passfile = take(&mut options, "passfile").map(PathBuf::from);
        let password = options.remove("password");

        // An unescaped `&` or `@` turns the rest of a password into the name of an option.
        let query = url.expose().split_once('?').map_or("", |(_, query)| query);
        let mut config = config(options, !query.contains("password=") && !query.contains('@'))?;
        let stored = || stored_password(&config, &passfile.or(environment.file(".pgpass"))?);
        if let Some(password) = password.or_else(stored) {
            config.password(password);
        }
        // There is no TLS on a socket, whatever the mode.
        let names_host = config.get_hosts().iter().any(|host| matches!(host, Host::Tcp(_)));
        if !names_host && config.get_hostaddrs().is_empty() {
            security.mode = SslMode::Disable;
        }
        config.ssl_mode(security.mode);
        Ok(Self { config, security })
    }
}

/// Whether every host is a socket or on loopback, where nobody can come in between.
fn is_on_this_machine(options: &Options) -> bool {
    let hosts = options.get("hostaddr").or(options.get("host")).map_or(&[][..], Vec::as_slice);
    String::from_utf8_lossy(hosts).split(',').all(|host| {
        host.is_empty()
            || host.starts_with('/')
            || host.eq_ignore_ascii_case("localhost")
            || host.parse::<std::net::IpAddr>().is_ok_and(|address| address.is_loopback())
    })
}

fn take(options: &mut Options, name: &str) -> Option<String> {
    options.remove(name).map(|value| String::from_utf8_lossy(&value).into_owned())
}

fn security(options: &mut Options, environment: &Environment) -> Result<Security> {
    let system_roots = options.get("sslrootcert").is_some_and(|root| root == b"system");
    let (mode, check) = match take(options, "sslmode").as_deref().unwrap_or("prefer") {
        "disable" => (SslMode::Disable, Check::IssuerIfKnown),
        "verify-full" => (SslMode::Require, Check::IssuerAndName),
        "allow" | "prefer" | "require" | "verify-ca" if system_roots => {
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
    let mut file = |option: &'static str, default: &str| File {
        option,
        path: take(options, option).map(PathBuf::from),
        default: environment.file(".postgresql").map(|dir| dir.join(default)),
    };
    let mut roots = file("sslrootcert", "root.crt");
    if system_roots {
        roots = File::default();
    } else if mode == SslMode::Prefer {
        // If that root refused the server, `psql` would go on in plain text.
        roots.default = None;
    }
    Ok(Security {
        mode,
        check,
        roots,
        revoked: file("sslcrl", "root.crl"),
        certificate: file("sslcert", "postgresql.crt"),
        key: file("sslkey", "postgresql.key"),
        revoked_dir: take(options, "sslcrldir").map(PathBuf::from),
        names_host: take(options, "sslsni").is_none_or(|sni| sni.starts_with('1')),
        versions: versions(options)?,
    })
}

fn versions(options: &mut Options) -> Result<Vec<&'static SupportedProtocolVersion>> {
    let unusable = || invalid("leaves no version of TLS to use; allow TLSv1.2 or TLSv1.3");
    let mut minor = |name: &str, default: usize| {
        let Some(given) = take(options, name) else { return Ok(default) };
        let all = ["TLSv1", "TLSv1.1", "TLSv1.2", "TLSv1.3"];
        all.iter().position(|known| known.eq_ignore_ascii_case(&given)).ok_or_else(unusable)
    };
    let allowed = minor("ssl_min_protocol_version", 2)?..=minor("ssl_max_protocol_version", 3)?;
    let known = [(2, &version::TLS12), (3, &version::TLS13)];
    let versions: Vec<_> =
        known.into_iter().filter(|(minor, _)| allowed.contains(minor)).map(|(_, it)| it).collect();
    if versions.is_empty() { Err(unusable()) } else { Ok(versions) }
}

/// Hands the driver the options that it knows, some of them under its own names.
fn config(mut options: Options, may_quote: bool) -> Result<Config> {
    let name = take(&mut options, "fallback_application_name").unwrap_or("letta-agent".to_owned());
    options.entry("application_name".to_owned()).or_insert(name.into());
    if let Some(count) = options.remove("keepalives_count") {
        options.insert("keepalives_retries".to_owned(), count);
    }
    if let Some(wanted) = options.get_mut("target_session_attrs").filter(|it| **it == b"primary") {
        *wanted = "read-write".into();
    }
    // An address is dialled in place of its host, and the driver has no TLS without a host's name.
    let addresses = options.get("hostaddr").map(|all| String::from_utf8_lossy(all).into_owned());
    let hosts = take(&mut options, "host").or(addresses.clone()).unwrap_or_default();
    let mut addresses = addresses.iter().flat_map(|all| all.split(','));
    let named = hosts.split(',').map(|host| match addresses.next() {
        Some(address) if host.is_empty() || host.starts_with('/') => address,
        None if host.is_empty() => default_host(),
        _ => host,
    });
    let hosts: Vec<_> = named.collect();
    options.insert("host".to_owned(), hosts.join(",").into());

    let fault = |cause: Option<String>| {
        let cause = cause.filter(|_| may_quote).unwrap_or("a bad option".to_owned());
        invalid(&format!("is invalid ({cause}); correct it, and percent-encode its values"))
    };
    let mut pairs = Vec::new();
    for (name, value) in options {
        let is_word =
            !name.is_empty() && name.chars().all(|c| c.is_ascii_alphanumeric() || c == '_');
        let value = String::from_utf8(value).ok().filter(|_| is_word).ok_or_else(|| fault(None))?;
        pairs.push(format!("{name}='{}'", value.replace('\\', "\\\\").replace('\'', "\\'")));
    }
    let parsed = pairs.join(" ").parse::<Config>();
    parsed.map_err(|error| fault(error.source().map(ToString::to_string)))
}

/// libpq's is compiled in. This is the socket's directory in Linux packages, or else in others.
fn default_host() -> &'static str {
    const PACKAGED: &str = "/var/run/postgresql";
    match Path::new(PACKAGED).is_dir() {
        _ if !cfg!(unix) => "localhost",
        true => PACKAGED,
        false => "/tmp",
    }
}

/// The driver has one password for all hosts, so it is the first one's.
fn stored_password(config: &Config, file: &Path) -> Option<Vec<u8>> {
    let host = match config.get_hosts().first()? {
        Host::Tcp(name) => name,
        #[cfg(unix)]
        Host::Unix(directory) if directory == Path::new(default_host()) => "localhost",
        #[cfg(unix)]
        Host::Unix(directory) => directory.to_str()?,
    };
    let port = config.get_ports().first().unwrap_or(&5432).to_string();
    let user = config.get_user().map(str::to_owned).or_else(|| env::var("USER").ok())?;
    let database = config.get_dbname().unwrap_or(&user);
    passfile::password(file, [host, &port, database, &user]).map(String::into_bytes)
}
