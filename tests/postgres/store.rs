//! The store by itself.

use std::time::Duration;

use futures::future::{join_all, try_join_all};
use letta_agent::{
    Acquired, ErrorKind, Lease, StateStore, TranscriptStore,
    postgres::PostgresStore,
    testing::{check_state_store, check_transcript_store},
};

use crate::{
    common::{eventually, within},
    database::{Database, Relay},
};

pub const LONG: Duration = Duration::from_secs(600);

pub async fn grant(store: &PostgresStore, name: &str, ttl: Duration) -> Lease {
    match store.acquire(name, "test", ttl).await.unwrap() {
        Acquired::Granted(lease) => lease,
        held => panic!("{name} should be free, but is {held:?}"),
    }
}

#[tokio::test]
async fn passes_both_conformance_suites() {
    let database = Database::start().await;
    let store = database.store().await;
    check_state_store(&store).await;
    check_transcript_store(&store).await;
    for table in ["leases", "records", "later_lines"] {
        assert_eq!(database.count(table).await, 0, "{table} keeps nothing that was deleted");
    }

    let lease = grant(&store, "writer", Duration::MAX).await;
    store.put(&lease, "same", "state").await.unwrap();
    assert_eq!(store.load("same").await.unwrap(), None, "the two stores share no names");
    let refused = store.put(&lease, "same", "a\0b").await.unwrap_err();
    assert_eq!(refused.kind(), ErrorKind::InvalidInput);
    assert_eq!(store.save("same", &[]).await.unwrap_err().kind(), ErrorKind::InvalidInput);
    assert_eq!(store.get("same").await.unwrap().unwrap(), ["state"]);
}

#[tokio::test]
async fn leases_that_are_due_together_are_renewed_in_one_commit_and_a_lost_one_is_told() {
    let database = Database::start().await;
    let (store, mut leases) = (database.store().await, Vec::new());
    for number in 0..50 {
        leases.push(grant(&store, &format!("it's Zoë's \\ {number}"), LONG).await);
    }
    let renew_all = async |ttl| join_all(leases.iter().map(|lease| store.renew(lease, ttl))).await;
    let lasting_over = async |minutes: u32| {
        database
            .count(&format!("leases WHERE expires > now() + interval '{minutes} minutes'"))
            .await
    };
    assert!(renew_all(LONG * 2).await.iter().all(Result::is_ok));
    assert_eq!(lasting_over(10).await, 50);
    assert_eq!(database.count("(SELECT DISTINCT xmin::text FROM leases) AS commits").await, 1);

    store.release(&leases[0]).await.unwrap();
    grant(&store, leases[0].name(), LONG).await;
    let mut renewed = renew_all(LONG * 3).await;
    assert_eq!(renewed.remove(0).unwrap_err().kind(), ErrorKind::LeaseLost);
    assert!(renewed.iter().all(Result::is_ok));
    assert_eq!(lasting_over(20).await, 49);
}

#[tokio::test]
async fn a_write_waits_for_the_disk_whatever_the_default_is() {
    let database = Database::start().await;
    let lease = grant(&database.store().await, "writer", LONG).await;
    let client = database.client().await;
    let witness =
        "ALTER TABLE records ADD waited text DEFAULT current_setting('synchronous_commit')";
    client.batch_execute(witness).await.unwrap();
    for (default, used) in [("off", "on"), ("remote_apply", "remote_apply")] {
        let separator = if database.url.contains('?') { '&' } else { '?' };
        let url = format!("{}{separator}options=-c%20synchronous_commit%3D{default}", database.url);
        let store = PostgresStore::builder(url).schema(&database.schema).connect().await.unwrap();
        store.put(&lease, default, "entry").await.unwrap();
        let written = format!("records WHERE key = '{default}' AND waited = '{used}'");
        assert_eq!(database.count(&written).await, 1, "{default}");
    }
}

#[tokio::test]
async fn replicas_migrate_together_and_refuse_a_newer_schema() {
    let database = Database::start().await;
    let stores = try_join_all((0..12).map(|_| database.builder().connect())).await.unwrap();
    assert_eq!(database.count("schema_versions").await, 2);
    let lease = grant(&stores[0], "writer", LONG).await;
    stores[1].put(&lease, "key", "kept").await.unwrap();
    assert_eq!(database.store().await.get("key").await.unwrap().unwrap(), ["kept"]);

    let client = database.client().await;
    client.batch_execute("INSERT INTO schema_versions VALUES (99)").await.unwrap();
    let error = database.builder().connect().await.unwrap_err();
    assert_eq!(error.kind(), ErrorKind::NewerFormat);
    assert!(error.to_string().contains(&database.schema) && error.to_string().contains("99"));
}

#[tokio::test]
async fn a_takeover_never_overtakes_a_write_that_passed_its_fence() {
    let database = Database::start().await;
    let (store, holder) =
        (database.builder().timeout(LONG).connect().await.unwrap(), database.client().await);
    let old = grant(&store, "lease", LONG).await;
    store.put(&old, "key", "first").await.unwrap();

    // The write is held up on the record's row, which is after its check of the lease.
    holder.batch_execute("BEGIN; SELECT FROM records FOR UPDATE").await.unwrap();
    let wait_for_blocked = async |call: &str| {
        let blocked = format!(
            "pg_stat_activity WHERE wait_event_type = 'Lock' AND query LIKE '%{}%{call}%'",
            database.schema
        );
        eventually(async || (database.count(&blocked).await == 1).then_some(())).await;
    };
    let takeover = async {
        wait_for_blocked("write_record").await;
        within(store.renew(&old, Duration::ZERO)).await.expect("a write doesn't block a renewal");
        let let_go = async {
            wait_for_blocked("acquire_lease").await;
            holder.batch_execute("COMMIT").await.unwrap();
        };
        tokio::join!(grant(&store, "lease", LONG), let_go);
        store.get("key").await.unwrap().unwrap()
    };
    let (written, seen) = tokio::join!(store.put(&old, "key", "last"), takeover);
    written.unwrap();
    assert_eq!(seen, ["last"]);
}

#[tokio::test]
async fn racing_writers_leave_whole_records() {
    let database = Database::start().await;
    let store = database.store().await;
    let lines = |writer: usize| vec![writer.to_string(); 5];
    for _ in 0..10 {
        let writes = (0..8).map(async |writer| store.save("id", &lines(writer)).await);
        try_join_all(writes).await.unwrap();
        let saved = store.load("id").await.unwrap().unwrap();
        assert_eq!(saved, lines(saved[0].parse().unwrap()));
    }
    let appends = (0..40).map(|_| TranscriptStore::append(&store, "new", "header", "line"));
    try_join_all(appends).await.unwrap();
    assert_eq!(store.load("new").await.unwrap().unwrap().len(), 41);
}

#[tokio::test]
async fn an_expired_lease_is_dead_even_untaken_and_its_row_goes() {
    let database = Database::start().await;
    let store = database.store().await;
    let kept = grant(&store, "kept", LONG).await;
    let abandon = (0..20).map(async |n| grant(&store, &format!("dead/{n}"), Duration::ZERO).await);
    let dead = join_all(abandon).await.remove(0);
    assert_eq!(store.renew(&dead, LONG).await.unwrap_err().kind(), ErrorKind::LeaseLost);
    assert_eq!(store.put(&dead, "key", "x").await.unwrap_err().kind(), ErrorKind::LeaseLost);

    for n in 0..64 {
        store.release(&grant(&store, &format!("brief/{n}"), LONG).await).await.unwrap();
    }
    assert_eq!(database.count("leases").await, 1);
    store.renew(&kept, LONG).await.unwrap();
}

#[tokio::test]
async fn listing_reads_only_the_keys_below_the_prefix() {
    let database = Database::start().await;
    let (store, client) = (database.store().await, database.client().await);
    let fill = "INSERT INTO records SELECT 'state', 'turns/' || n / 10 || '/' || n, '' \
                FROM generate_series(0, 19999) n; ANALYZE records";
    client.batch_execute(fill).await.unwrap();
    assert_eq!(StateStore::list(&store, "turns/77/").await.unwrap().len(), 10);

    // A connection reports its statistics when it closes, at the latest.
    drop(store);
    let read = "SELECT idx_tup_read FROM pg_stat_user_indexes \
                WHERE indexrelid = 'records_pkey'::regclass AND idx_scan > 0";
    let read = eventually(async || client.query_opt(read, &[]).await.unwrap()).await;
    assert!((10..20).contains(&read.get::<_, i64>(0)));
}

#[tokio::test]
async fn a_silent_database_is_an_outage_that_ends_by_itself() {
    let database = Database::start().await;
    let (direct, relay) = (database.store().await, Relay::start(&database).await);
    direct.put(&grant(&direct, "writer", LONG).await, "key", "kept").await.unwrap();
    let builder = PostgresStore::builder(&relay.url).schema(&database.schema);
    let builder = builder.pool_size(1).timeout(Duration::from_secs(1));
    let store = eventually(async || builder.clone().connect().await.ok()).await;

    relay.hang();
    // On the pooled connection, then in the queue for it, and then on a new one.
    let mut results = within(join_all([store.get("key"), store.get("key")])).await;
    results.push(within(store.get("key")).await);
    for error in results.into_iter().map(Result::unwrap_err) {
        assert_eq!(error.kind(), ErrorKind::StoreUnavailable);
        assert!(error.is_retryable() && error.to_string().contains("no answer within 1s"));
    }
    relay.mend();
    assert_eq!(eventually(async || store.get("key").await.ok()).await.unwrap(), ["kept"]);
}

#[tokio::test]
async fn a_scratch_retention_is_refused_on_a_shared_store() {
    use letta_agent::{InMemoryTranscriptStore, Retention, Runtime};
    let (database, dir) = (Database::start().await, tempfile::tempdir().unwrap());
    let (store, state) = (database.store().await, dir.path().join("state"));
    let builder = Runtime::builder("test").state_dir(&state);
    for retention in [Retention::Scratch, Retention::ScratchResuming] {
        for shared in [
            builder.clone().state_store(store.clone()).transcript_store(store.clone()),
            builder.clone().transcript_store(std::sync::Arc::new(store.clone())),
            builder
                .clone()
                .state_store(store.clone())
                .transcript_store(InMemoryTranscriptStore::new()),
        ] {
            let error = shared.transcript_retention(retention).start().await.unwrap_err();
            crate::common::assert_error(&error, ErrorKind::InvalidConfig, "Retention::Keep");
        }
    }
    assert!(!state.exists(), "nothing was started");
}

#[tokio::test]
async fn bad_options_are_refused_without_quoting_the_password() {
    let url = |rest: &str| format!("postgres://service:hidden@127.0.0.1:1/app{rest}");
    let builder = |rest| PostgresStore::builder(url(rest));
    for (builder, expected) in [
        (PostgresStore::builder(""), "use one like"),
        (PostgresStore::builder("host=127.0.0.1 password=hidden"), "use one like"),
        (PostgresStore::builder("postgres://service:a@hidden@127.0.0.1/app"), "%40"),
        (PostgresStore::builder("postgres://service:a@b/hidden@127.0.0.1:1/app"), "%40"),
        (PostgresStore::builder("postgres://127.0.0.1:1?user=me@corp&password=hidden"), "%40"),
        (PostgresStore::builder("postgres://service:hidden"), "port"),
        (builder("?password=a&hidden=b"), "percent-encode"),
        (builder("?colour=red"), "colour"),
        (builder("?ssl=maybe"), "`ssl`"),
        (builder("?gssencmode=require"), "`gssencmode`"),
        (builder("?require_auth=scram-sha-256"), "`require_auth`"),
        (builder("?service=main"), "`service`"),
        (builder("?ssl_max_protocol_version=TLSv1.1"), "no version of TLS"),
        (builder("?sslmode=always"), "verify-full"),
        (builder("?sslmode=verify-ca"), "needs a root"),
        (builder("?sslrootcert=no%20such+file"), "no such+file"),
        (builder("").root_certificate("text"), "PEM"),
        (builder("").schema("a\"; --"), "a-z"),
        (builder("").pool_size(0), "pool"),
        (builder("").timeout(Duration::ZERO), "timeout"),
    ] {
        let shown = format!("{builder:?}");
        let error = builder.connect().await.unwrap_err();
        assert_eq!(error.kind(), ErrorKind::InvalidConfig, "{error}");
        assert!(error.to_string().contains(expected), "{error}");
        assert!(!format!("{shown} {error:?}").contains("hidden"), "{error}");
    }
}
