//! `examples/durable_worker.rs`, killed and restarted.

use std::fs;

use letta_agent::testing::{Gate, Reply};
use serde_json::json;

use crate::{
    common::{example, model, within},
    rig::processes::Launches,
};

#[tokio::test]
#[ignore = "slow"]
async fn the_durable_worker_books_each_job_once_however_often_it_is_killed() {
    let (dir, model) = (tempfile::tempdir().unwrap(), model().await);
    let launches = Launches::watch(dir.path(), None).await;
    let mut worker = example::command("durable_worker", dir.path()).await;
    worker.arg("jobs.txt").env("LETTA_AGENT_CLI", dir.path().join("letta"));
    let list = |jobs: &[u8]| fs::write(dir.path().join("jobs.txt"), jobs).unwrap();
    let book = |entry: &str| Reply::call("book", json!({"entry": entry}));
    let (after_booking, before_booking) = (Gate::new(), Gate::new());
    model.push([book("paper"), Reply::text("Booked.")]);
    model.push([book("coffee"), Reply::new().and_wait(&after_booking)]);
    model.push([Reply::text("Booked."), Reply::new().and_wait(&before_booking)]);

    list(b"a Buy paper\nb Buy coffee\nc Pay rent\nd Buy stamps\n");
    for gate in [after_booking, before_booking] {
        let mut worker = worker.env("LETTA_AGENT_BASE_URL", model.base_url()).spawn().unwrap();
        within(gate.reached()).await;
        worker.kill().await.unwrap();
    }
    model.push([book("rent"), Reply::text("Booked."), book("stamps"), Reply::text("Booked.")]);
    // The same jobs as another editor saves them.
    list(
        b"\xef\xbb\xbfa\tBuy  paper \r\n\r\n# Later\r\nb Buy coffee\r\nc Pay rent\r\nd Buy stamps",
    );
    let report = example::stdout(&mut worker, "").await;

    assert_eq!(
        report,
        "a: Completed\nb: Completed\nc: Completed\nd: Completed\n4 of 4 jobs completed.\n"
    );
    let ledger = fs::read_to_string(dir.path().join("worker/ledger.tsv")).unwrap();
    let booked: Vec<_> = ledger.lines().flat_map(|line| line.rsplit('\t').next()).collect();
    assert_eq!(booked, ["paper", "coffee", "rent", "stamps"]);
    list(b"e Buy ink");
    let with_own_model = example::stdout(worker.env_remove("LETTA_AGENT_BASE_URL"), "").await;
    assert_eq!(with_own_model, "e: Completed\n1 of 1 jobs completed.\n");
    launches.assert_all_end().await;

    for (jobs, problem) in [
        (&b"a One\n\na Two\n"[..], "lines 1 and 3 have the same id"),
        (b"a One\nb\n", "line 2 has only the id"),
        (b"\xff\xfea\0", "save it as UTF-8"),
        (b"\n", "it has no jobs"),
    ] {
        list(jobs);
        let refused = example::output(&mut worker, "").await;
        assert!(String::from_utf8_lossy(&refused.stderr).contains(problem), "{refused:?}");
    }
}
