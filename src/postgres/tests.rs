use std::fs;

use tokio_postgres::config::{Host, SslMode, TargetSessionAttrs};

use super::{
    certificate::may_limit_names,
    target::{Environment, Target},
    tls::Check,
};
use crate::util::secret::Secret;

fn target(url: &str, environment: &Environment) -> Target {
    Target::new(&Secret::new(url), environment).unwrap_or_else(|error| panic!("{url}: {error}"))
}

/// As `user:password@hosts:ports/database`.
fn parts(Target { config, .. }: &Target) -> String {
    let host = |host: &Host| match host {
        Host::Tcp(name) => name.clone(),
        #[cfg(unix)]
        Host::Unix(directory) => directory.display().to_string(),
    };
    let hosts: Vec<_> = config.get_hosts().iter().map(host).collect();
    let password = String::from_utf8_lossy(config.get_password().unwrap_or_default());
    let [user, database] = [config.get_user(), config.get_dbname()].map(Option::unwrap_or_default);
    format!("{user}:{password}@{}:{:?}/{database}", hosts.join(","), config.get_ports())
}

#[test]
fn a_url_is_taken_apart_as_libpq_does() {
    for (url, expected) in [
        ("postgresql://ada:p%40s+s#@db:6432/my%20app", "ada:p@s+s#@db:[6432]/my app"),
        ("postgres://ada:a/b?c@db/app", "ada:a/b?c@db:[]/app"),
        ("postgres://ada:12/b@db/app", "ada:12/b@db:[]/app"),
        ("postgres://[::1]:1,db/app", ":@::1,db:[1, 5432]/app"),
        ("postgres://old:1/x?host=a,b&port=2&dbname=it's%5C", ":@a,b:[2]/it's\\"),
        ("postgres://db:1/app?user=ada@corp&password=a@b", "ada@corp:a@b@db:[1]/app"),
        ("postgres://ada@db/app?application_name=a@b", "ada:@db:[]/app"),
        ("postgres://db/app@2", ":@db:[]/app@2"),
        ("postgres://%2Frun%2Fpg/app", ":@/run/pg:[]/app"),
        ("postgres://:6432/app?host=/run/pg", ":@/run/pg:[6432]/app"),
        ("postgres:///app?hostaddr=10.0.0.7&sslmode=", ":@10.0.0.7:[]/app"),
    ] {
        assert_eq!(parts(&target(url, &Environment::default())), expected, "{url}");
    }
}

#[test]
fn a_server_on_another_machine_is_checked_unless_the_url_says_otherwise() {
    for (url, is_checked) in [
        ("postgres://db/app", true),
        ("postgres://localhost,10.0.0.7/app", true),
        ("postgres://localhost/app?hostaddr=10.0.0.7", true),
        ("postgres://db/app?sslmode=", true),
        ("postgres://db/app?sslmode=prefer", false),
        ("postgres://LocalHost,127.0.0.2,[::1]/app", false),
        ("postgres://%2Frun%2Fpg/app", false),
        ("postgres:///app", false),
    ] {
        let security = target(url, &Environment::default()).security;
        let found = (security.mode == SslMode::Require, security.check == Check::IssuerAndName);
        assert_eq!(found, (is_checked, is_checked), "{url}");
    }
}

#[test]
fn libpqs_options_are_known() {
    let with = |query: &str| target(&format!("postgres://db?{query}"), &Environment::default());
    for query in [
        "ssl=true",
        "sslmode=disable&ssl=true",
        "requiressl=1",
        "ssl%6dode=require",
        "sslmode=%72equire",
        "sslrootcer%74=%73ystem",
    ] {
        assert_eq!(with(query).config.get_ssl_mode(), SslMode::Require, "{query}");
    }
    assert_eq!(
        with("sslrootcert=/a+b%20c\t#1.pem").security.roots.path,
        Some("/a+b c\t#1.pem".into())
    );
    let Target { config, security } = with(
        "gssencmode=disable&client_encoding=utf8&sslcompression=0&keepalives_count=3&sslsni=0&\
         fallback_application_name=desk&target_session_attrs=primary&ssl_min_protocol_version=tlsv1.3",
    );
    assert_eq!(
        (
            config.get_keepalives_retries(),
            config.get_application_name(),
            config.get_target_session_attrs()
        ),
        (Some(3), Some("desk"), TargetSessionAttrs::ReadWrite)
    );
    assert_eq!((security.names_host, security.versions), (false, vec![&rustls::version::TLS13]));
}

#[cfg(unix)]
#[test]
fn what_a_url_leaves_out_comes_from_the_environment() {
    use std::os::unix::fs::PermissionsExt;
    let home = tempfile::tempdir().unwrap();
    let variables = [("PGHOST", "db"), ("PGUSER", "ada"), ("PGSSLMODE", "require")];
    let environment = Environment {
        variables: variables.map(|(name, value)| (name, value.to_owned())).into(),
        home: Some(home.path().to_owned()),
    };
    let file = home.path().join(".pgpass");
    fs::write(&file, "# mine\ndb:1:*:*:other\ndb:5432:app:ada:a\\:b\r\n*:*:*:bob:bobs\n").unwrap();
    let parts_with = |mode, url| {
        fs::set_permissions(&file, fs::Permissions::from_mode(mode)).unwrap();
        parts(&target(url, &environment))
    };
    assert_eq!(parts_with(0o600, "postgres:///app"), "ada:a:b@db:[]/app");
    assert_eq!(parts_with(0o600, "postgres://bob@own"), "bob:bobs@own:[]/");
    assert_eq!(parts_with(0o600, "postgres://bob:given@own"), "bob:given@own:[]/");
    assert_eq!(parts_with(0o644, "postgres:///app"), "ada:@db:[]/app");

    let Target { config, security } = target("postgres://", &environment);
    assert_eq!(config.get_ssl_mode(), SslMode::Require);
    assert_eq!(security.roots.default, Some(home.path().join(".postgresql/root.crt")));
    assert_eq!(security.key.default, Some(home.path().join(".postgresql/postgresql.key")));
    let on_socket = target("postgres:///app?sslmode=require", &Environment::default()).config;
    assert!(matches!(on_socket.get_hosts(), [Host::Unix(_)]));
    assert_eq!(on_socket.get_ssl_mode(), SslMode::Disable);
}

#[test]
fn an_address_gets_tls_even_if_its_host_is_a_socket() {
    let variables = [("PGHOST", "/run/pg".to_owned())].into();
    let environment = Environment { variables, home: None };
    for (query, hosts) in [
        ("hostaddr=10.0.0.7", "10.0.0.7"),
        ("hostaddr=10.0.0.7&host=/tmp", "10.0.0.7"),
        ("hostaddr=10.0.0.7,10.0.0.8,::1&host=db,/tmp,", "db,10.0.0.8,::1"),
    ] {
        let target = target(&format!("postgres:///app?sslmode=verify-full&{query}"), &environment);
        assert_eq!(target.config.get_ssl_mode(), SslMode::Require, "{query}");
        assert_eq!(parts(&target), format!(":@{hosts}:[]/app"));
    }
}

#[test]
fn a_certificate_that_cannot_be_read_may_limit_names() {
    assert!(may_limit_names(&vec![0x30, 0x00].into()));
}
