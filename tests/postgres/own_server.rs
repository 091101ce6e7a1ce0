//! Tests that reconfigure or stop the server, and so can't use one at `DATABASE_URL`.

use std::{
    fs,
    io::{Write, stderr},
    net::TcpStream,
    process::Command,
};

use letta_agent::{ErrorKind, StateStore, postgres::PostgresStore, testing::check_state_store};

use crate::{
    cluster::{Cluster, PASSWORD, programs},
    common::{PATIENCE, assert_error, eventually},
    database::{connect, external_url},
    fleet::Process,
    replica::say,
    store::{LONG, grant},
};

/// With only `DATABASE_URL` to go on, says past the harness's capture that the test didn't run.
fn has_own_server() -> bool {
    let has_only_url = programs().is_none() && external_url().is_some();
    if has_only_url {
        let test = std::thread::current().name().unwrap_or_default().to_owned();
        let _ = writeln!(stderr(), "NOT RUN: {test} needs PostgreSQL's own binaries");
    }
    !has_only_url
}

pub async fn own_cluster() -> Option<Cluster> {
    if has_own_server() { Some(Cluster::start().await) } else { None }
}

/// Makes `NAME.crt` and `NAME.key` in the cluster's directory.
fn certify(cluster: &Cluster, name: &str, options: &str) -> Vec<u8> {
    let arguments = format!(
        "req -x509 -newkey ec -pkeyopt ec_paramgen_curve:prime256v1 -nodes -days 2 \
         -subj /CN={name} -keyout {name}.key -out {name}.crt {options}"
    );
    let mut openssl = Command::new("openssl");
    let made = openssl.args(arguments.split_whitespace()).current_dir(cluster.dir()).output();
    let made = made.expect("this test needs `openssl`; install it");
    assert!(made.status.success(), "{}", String::from_utf8_lossy(&made.stderr));
    fs::read(cluster.dir().join(format!("{name}.crt"))).unwrap()
}

#[tokio::test]
async fn sslmode_decides_what_is_encrypted_and_checked() {
    let Some(mut cluster) = own_cluster().await else { return };
    let plain_only = PostgresStore::connect(cluster.url() + "?sslmode=require").await.unwrap_err();
    assert_eq!(plain_only.kind(), ErrorKind::InvalidConfig);
    assert!(plain_only.to_string().contains("does not support TLS"), "{plain_only}");

    let (root, other_root) = (certify(&cluster, "root", ""), certify(&cluster, "other", ""));
    let leaf = "-CA root.crt -CAkey root.key -addext subjectAltName=DNS:localhost \
                -addext basicConstraints=CA:FALSE -addext extendedKeyUsage=serverAuth";
    cluster.write("data/server.crt", &certify(&cluster, "localhost", leaf));
    cluster.write("data/server.key", &fs::read(cluster.dir().join("localhost.key")).unwrap());
    cluster.configure("ssl = on");
    cluster.crash();
    cluster.resume().await;

    let client = connect(&cluster.url()).await;
    let from_file = format!("verify-full&sslrootcert={}", cluster.dir().join("root.crt").display());
    let (encrypted, plain) = (Ok(true), Ok(false));
    let cases = [
        ("127.0.0.1", "disable", None, plain),
        ("127.0.0.1", "prefer", None, encrypted),
        ("127.0.0.1", "require", None, encrypted),
        ("127.0.0.1", "require", Some(&other_root), Err("UnknownIssuer")),
        ("127.0.0.1", "verify-ca", Some(&root), encrypted),
        ("127.0.0.1", "verify-ca", Some(&other_root), Err("UnknownIssuer")),
        ("127.0.0.1", "verify-full", Some(&root), Err("not valid for name")),
        ("localhost", "verify-full", Some(&other_root), Err("UnknownIssuer")),
        ("localhost", "require&sslrootcert=system", None, Err("certificate")),
        ("localhost", "verify-full", Some(&root), encrypted),
        ("localhost", from_file.as_str(), None, encrypted),
    ];
    for (case, (host, mode, root, expected)) in cases.into_iter().enumerate() {
        let url = cluster.url().replace("127.0.0.1", host);
        let builder =
            PostgresStore::builder(format!("{url}?application_name={case}&sslmode={mode}"));
        let builder =
            root.into_iter().fold(builder, |with, root| with.root_certificate(root.clone()));
        match (builder.connect().await, expected) {
            (Ok(store), Ok(encrypted)) => {
                let ssl = "SELECT ssl FROM pg_stat_ssl JOIN pg_stat_activity USING (pid) \
                           WHERE application_name = $1";
                let ssl = client.query_one(ssl, &[&case.to_string()]).await.unwrap();
                assert_eq!(ssl.get::<_, bool>(0), encrypted, "{mode}");
                if mode == "verify-full" {
                    check_state_store(&store).await;
                }
            }
            (Err(error), Err(cause)) => {
                assert_eq!(error.kind(), ErrorKind::InvalidConfig, "{error}");
                assert!(error.to_string().contains(cause), "{error}");
            }
            (connected, _) => panic!("{mode} on {host} should be {expected:?}: {connected:?}"),
        }
    }
}

#[tokio::test]
async fn leases_and_records_outlast_a_crash_of_the_database() {
    let Some(mut cluster) = own_cluster().await else { return };
    let store = PostgresStore::connect(cluster.url()).await.unwrap();
    let lease = grant(&store, "writer", LONG).await;
    store.put(&lease, "key", "before").await.unwrap();

    cluster.crash();
    let down = store.append(&lease, "key", "during").await.unwrap_err();
    let refused = PostgresStore::connect(cluster.url()).await.unwrap_err();
    assert_eq!([down.kind(), refused.kind()], [ErrorKind::StoreUnavailable; 2]);
    let shown = format!("{store:?} {down:?} {refused:?} {}", store.locate("key"));
    assert!(shown.contains(&cluster.port.to_string()) && !shown.contains(PASSWORD), "{shown}");

    cluster.resume().await;
    store.append(&lease, "key", "after").await.unwrap();
    assert_eq!(store.get("key").await.unwrap().unwrap(), ["before", "after"]);
    store.release(&lease).await.unwrap();
    assert!(grant(&store, "writer", LONG).await.fence() > lease.fence());
}

#[tokio::test]
async fn a_commit_that_stopped_waiting_for_its_standby_is_in_doubt() {
    let Some(mut cluster) = own_cluster().await else { return };
    let lease = grant(&PostgresStore::connect(cluster.url()).await.unwrap(), "writer", LONG).await;
    // The second would keep the server's warning from a client that didn't ask for it.
    cluster.configure("synchronous_standby_names = 'away'\nclient_min_messages = error");
    cluster.crash();
    cluster.resume().await;
    let store = PostgresStore::builder(cluster.url()).timeout(PATIENCE).connect().await.unwrap();
    let admin = connect(&cluster.url()).await;
    // `statement_timeout` ends the wait by the same signal.
    let cancel = "SELECT pg_cancel_backend(pid) FROM pg_stat_activity WHERE wait_event = 'SyncRep'";
    let cancel = || eventually(async || admin.query(cancel, &[]).await.unwrap().pop());

    let (put, _) = tokio::join!(store.put(&lease, "key", "unconfirmed"), cancel());
    let (acquired, _) = tokio::join!(store.acquire("other", "a", LONG), cancel());
    let (added, _) =
        tokio::join!(letta_agent::TranscriptStore::append(&store, "a", "{}", "{}"), cancel());
    for error in [put.unwrap_err(), acquired.unwrap_err(), added.unwrap_err()] {
        assert_error(&error, ErrorKind::StoreUnavailable, "standby didn't confirm");
    }
    assert_eq!(store.get("key").await.unwrap().unwrap(), ["unconfirmed"]);

    admin.batch_execute("ALTER SYSTEM SET synchronous_standby_names = ''").await.unwrap();
    admin.batch_execute("SELECT pg_reload_conf()").await.unwrap();
    store.put(&lease, "key", "confirmed").await.unwrap();
}

#[tokio::test]
async fn a_wrong_login_or_database_is_named_and_few_rights_are_enough() {
    let Some(cluster) = own_cluster().await else { return };
    let admin = connect(&cluster.url()).await;
    for statement in [
        "CREATE DATABASE latin TEMPLATE template0 ENCODING LATIN1",
        &format!("CREATE USER limited PASSWORD '{PASSWORD}'"),
        "ALTER USER limited SET default_transaction_isolation = serializable",
        "CREATE SCHEMA granted AUTHORIZATION limited",
    ] {
        admin.batch_execute(statement).await.unwrap();
    }
    let with_database = |name| cluster.url().strip_suffix("postgres").unwrap().to_owned() + name;
    let limited = cluster.url().replace("service", "limited");
    for (url, cause) in [
        (cluster.url().replace(PASSWORD, &format!("{PASSWORD}-0")), "authentication failed"),
        (cluster.url().replace(&format!(":{PASSWORD}"), ""), "password missing"),
        (with_database("missing"), "does not exist"),
        (with_database("latin"), "UTF8"),
        (limited.clone(), "permission denied"),
    ] {
        let error = PostgresStore::connect(url).await.unwrap_err();
        assert_eq!(error.kind(), ErrorKind::InvalidConfig, "{error}");
        assert!(
            error.to_string().contains(cause) && !error.to_string().contains(PASSWORD),
            "{error}"
        );
    }
    let store = PostgresStore::builder(limited).schema("granted").connect().await.unwrap();
    check_state_store(&store).await;
}

#[tokio::test]
async fn a_killed_test_leaves_no_server() {
    const HOLD: &str = "LETTA_AGENT_TEST_HOLD_CLUSTER";
    if std::env::var_os(HOLD).is_some() {
        let cluster = Cluster::start().await;
        say(&(cluster.port, cluster.dir()));
        return drop(std::io::stdin().read_line(&mut String::new()));
    }
    if !has_own_server() {
        return;
    }
    let mut test = Process::spawn("own_server::a_killed_test_leaves_no_server", HOLD, "1");
    let (port, dir): (u16, std::path::PathBuf) = test.hear().await;
    assert!(TcpStream::connect(("127.0.0.1", port)).is_ok() && dir.exists());
    test.kill().await;
    // The directory goes only after the server has.
    eventually(async || (!dir.exists()).then_some(())).await;
}
