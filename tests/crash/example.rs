//! `examples/durable_worker.rs`, killed and restarted.

use std::{fs, process::Stdio};

use letta_agent::testing::{Gate, Reply};
use serde_json::{Value, json};
use tokio::process::Command;

use crate::{
    common::{model, within},
    rig::processes::Launches,
};

async fn build_example() -> String {
    let mut build = Command::new(env!("CARGO"));
    build.args(["build", "--quiet", "--example", "durable_worker", "--message-format", "json"]);
    let built = build.current_dir(env!("CARGO_MANIFEST_DIR")).output().await.unwrap();
    assert!(built.status.success(), "{}", String::from_utf8_lossy(&built.stderr));
    let messages = serde_json::Deserializer::from_slice(&built.stdout).into_iter::<Value>();
    messages.flatten().find_map(|message| Some(message["executable"].as_str()?.to_owned())).unwrap()
}

#[tokio::test]
async fn the_durable_worker_books_nothing_twice_and_lists_what_was_interrupted() {
    let (example, dir, model) =
        (build_example().await, tempfile::tempdir().unwrap(), model().await);
    let launches = Launches::watch(dir.path(), None).await;
    let worker = |jobs: &[u8]| {
        fs::write(dir.path().join("jobs.txt"), jobs).unwrap();
        let mut worker = Command::new(&example);
        worker.arg("jobs.txt").current_dir(dir.path()).stdout(Stdio::null()).kill_on_drop(true);
        worker.env_clear().env("PATH", std::env::var_os("PATH").unwrap());
        worker.env("HOME", dir.path()).env("LETTA_AGENT_CLI", dir.path().join("letta"));
        worker
    };
    let book = |entry: &str| Reply::call("book", json!({"entry": entry}));
    let (after_booking, before_booking) = (Gate::new(), Gate::new());
    model.push([book("paper"), Reply::text("Booked.")]);
    model.push([book("coffee"), Reply::new().and_wait(&after_booking)]);
    model.push([Reply::new().and_wait(&before_booking)]);

    for gate in [after_booking, before_booking] {
        let mut worker = worker(b"a Buy paper\nb Buy coffee\nc Pay rent\nd Buy stamps\n");
        let mut worker = worker.args(["--base-url", &model.base_url()]).spawn().unwrap();
        within(gate.reached()).await;
        worker.kill().await.unwrap();
    }
    // The same jobs as another editor saves them, and this time with the example's own model.
    let saved =
        "\u{feff}a\tBuy  paper \r\n\r\n# Later\r\nb Buy coffee\r\nc Pay rent\r\nd Buy stamps";
    let last = within(worker(saved.as_bytes()).stdout(Stdio::piped()).output()).await.unwrap();

    assert!(last.status.success(), "{}", String::from_utf8_lossy(&last.stderr));
    assert_eq!(
        String::from_utf8(last.stdout).unwrap(),
        "a: Completed\nb: Interrupted\nc: Interrupted\nd: Completed\n2 of 4 jobs completed.\n\
         b was interrupted after it was booked; there is nothing left to do\n\
         c was interrupted before it was booked; list it again under a new id\n"
    );
    let ledger = fs::read_to_string(dir.path().join("worker/ledger.tsv")).unwrap();
    let booked: Vec<_> = ledger.lines().flat_map(|line| line.rsplit('\t').next()).collect();
    assert_eq!(booked, ["paper", "coffee", "Buy stamps"]);
    launches.assert_all_end().await;

    for (jobs, problem) in [
        (&b"a One\n\na Two\n"[..], "lines 1 and 3 have the same id"),
        (b"a One\nb\n", "line 2 has only the id"),
        (b"\xff\xfea\0", "save it as UTF-8"),
        (b"\n", "it has no jobs"),
    ] {
        let refused = within(worker(jobs).output()).await.unwrap();
        assert!(String::from_utf8_lossy(&refused.stderr).contains(problem), "{refused:?}");
    }
}
