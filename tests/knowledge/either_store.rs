//! The checks of archives and of taking in that run on files and on the database.

use std::{fs, path::Path, time::Duration};

use letta_agent::{
    Author, Decision, ErrorKind, Runtime, RuntimeBuilder, WorkKind, testing::local_server,
};
use sha2::{Digest, Sha256};

use crate::{
    common::{files::*, *},
    planting::*,
};

/// Takes a tenant from files into the store that `configure` chooses.
pub async fn assert_round_trip(configure: impl FnOnce(RuntimeBuilder) -> RuntimeBuilder) {
    let (model, ledger, dir) = (model().await, Ledger::default(), tempfile::tempdir().unwrap());
    let (old, new) = tokio::join!(start_with(&model, |it| it), start_with(&model, configure));
    let original = old.open_for(shop(&ledger), "ann").await.unwrap();
    plant_in_memory(&original, "quokka").await;
    plant_in_conversation(&old, &model, &original, "../main", "quokka").await;
    run(
        &old.open_for(shop(&ledger), "bob").await.unwrap().conversation("c").await.unwrap(),
        "Bob's",
    )
    .await;
    let (archive, again) = (dir.path().join("ann"), dir.path().join("again"));
    old.export("ann", &archive).await.unwrap();
    assert_eq!(old.export("ann", &archive).await.unwrap_err().kind(), ErrorKind::AlreadyExists);
    assert_eq!(old.export("cy", &again).await.unwrap_err().kind(), ErrorKind::NotFound);
    assert!(mentions(&archive.join("agents/1/conversations/1.md"), "I am quokka."));
    assert!(
        mentions(&archive.join("agents/1/memory/people.md"), "QUOKKA")
            && !mentions(&archive, "Bob's")
    );
    assert_error(&old.import(&archive).await.unwrap_err(), ErrorKind::AlreadyExists, "\"ann\"");

    assert_damage_changes_nothing(&new, &archive).await;
    let imported = new.import(&archive).await.unwrap();
    assert_eq!((&*imported[0].id, imported[0].tenant.as_deref()), ("shop", Some("ann")));
    assert_eq!(new.import(&archive).await.unwrap_err().kind(), ErrorKind::AlreadyExists);
    new.export_all(&again).await.unwrap();
    let kinds = |dir: &Path| {
        let text = fs::read_to_string(dir.join("agents/1/conversations/1.jsonl")).unwrap();
        Vec::from_iter(text.lines().filter_map(|line| Some(line.split('"').nth(1)?.to_owned())))
    };
    assert_eq!(kinds(&again), kinds(&archive));
    let held = open_kinds(&new).await;
    assert!(held.iter().all(|kind| [WorkKind::Held, WorkKind::Parked].contains(kind)), "{held:?}");

    let copy = new.open_for(shop(&ledger), "ann").await.unwrap();
    assert_eq!(copy.memory().changes(99).await, original.memory().changes(99).await);
    let (paid, mut seen) = (ledger.cents(), Vec::new());
    for agent in [&original, &copy] {
        let chat = agent.conversation("../main").await.unwrap();
        let first = chat.turn("first").await.unwrap().unwrap().outcome().await;
        let turns = chat.transcript().await.unwrap().unwrap().turns;
        model.take_requests();
        model.push([order("refund", 1, "again"), order("wire", 5, "quokka")]);
        assert!(!run(&chat, "Again").await.rebuilt);
        let mut sent = model.requests().remove(0).json()["messages"].as_array().unwrap().clone();
        sent.pop();
        seen.push((first, turns, sent, chat.info().await.unwrap().title));
    }
    assert_eq!((&seen[0], ledger.cents()), (&seen[1], paid.clone()));

    let refuse = async |_| Err("the chat service is down".into());
    new.outbox("replies").unwrap().consume(refuse).await.unwrap();
    assert!(new.release_imported("shop", Some("ann")).await.unwrap() > 3);
    assert_eq!(new.release_imported("shop", Some("ann")).await, Ok(0));
    let open = open_kinds(&new).await;
    assert!(open.contains(&WorkKind::Scheduled) && open.contains(&WorkKind::Started), "{open:?}");
    let parked = copy.pending_approvals().await.unwrap().remove(0);
    assert!(parked.warning.unwrap().contains("imported"));
    copy.resolve(&parked.id, Decision::approved_by("Dana")).await.unwrap().text().await.unwrap();
    assert_eq!(ledger.cents(), [paid, vec![4]].concat());
    for runtime in [old, new] {
        runtime.shutdown().await.unwrap();
    }
}

/// Rewrites a file, and its checksum in the manifest.
fn forge(dir: &Path, name: &str, from: &str, to: &str) {
    let digest =
        |text: &str| String::from_iter(Sha256::digest(text).iter().map(|it| format!("{it:02x}")));
    let [old, manifest] =
        [name, "manifest.json"].map(|it| fs::read_to_string(dir.join(it)).unwrap());
    let new = old.replace(from, to);
    assert_ne!(old, new);
    fs::write(dir.join("manifest.json"), manifest.replace(&digest(&old), &digest(&new))).unwrap();
    fs::write(dir.join(name), new).unwrap();
}

async fn assert_damage_changes_nothing(runtime: &Runtime, archive: &Path) {
    const CHAT: &str = "agents/1/conversations/1.jsonl";
    fn cut(file: &Path) {
        let bytes = fs::read(file).unwrap();
        fs::write(file, &bytes[..bytes.len() / 2]).unwrap();
    }
    let damages: [(fn(&Path), _); 8] = [
        (|dir| cut(&dir.join(CHAT)), "checksum"),
        (|dir| cut(&dir.join("manifest.json")), "manifest.json"),
        (|dir| fs::remove_file(dir.join(CHAT)).unwrap(), "missing"),
        (|dir| fs::remove_file(dir.join("manifest.json")).unwrap(), "missing"),
        (|dir| forge(dir, "agents/1/agent.jsonl", "people.md", "../../people.md"), "belong"),
        (|dir| forge(dir, CHAT, r#"{"outcome":[""#, r#"{"outcome":["../"#), "belong"),
        (|dir| forge(dir, CHAT, r#""tenant":"ann""#, r#""tenant":"bob""#), "belong"),
        (|dir| forge(dir, "manifest.json", r#""shop""#, r#""../shop""#), "invalid"),
    ];
    for (damage, words) in damages {
        let dir = tempfile::tempdir().unwrap();
        copy_tree(archive, dir.path());
        damage(dir.path());
        assert_error(&runtime.import(dir.path()).await.unwrap_err(), ErrorKind::Corrupt, words);
    }
    assert_eq!(runtime.import(archive.join("none")).await.unwrap_err().kind(), ErrorKind::NotFound);
    assert!(runtime.agents(None, 1).await.unwrap().items.is_empty());
    assert_eq!(open_kinds(runtime).await, []);

    // A copy through Windows is no damage.
    for file in files_below(archive) {
        let text = fs::read_to_string(&file).unwrap().replace('\n', "\r\n");
        fs::write(file, format!("\u{feff}{text}\r\n")).unwrap();
    }
}

/// The fixture with every kind of record is whole without Letta's files, once it has been taken in.
pub async fn assert_outlives_letta(dir: &Path, builder: RuntimeBuilder) {
    let (model, server) = (model().await, local_server().await.unwrap());
    let builder = builder.state_dir(dir).provider(model.provider()).key_retention(Duration::MAX);
    let builder = builder.server(server.clone());
    let runtime = builder.clone().add_server("second", server).start().await.unwrap();
    runtime.take_in_agents().await.unwrap();
    runtime.shutdown().await.unwrap();
    ["letta", "servers"].iter().for_each(|home| fs::remove_dir_all(dir.join(home)).unwrap());

    let (runtime, ledger) = (builder.start().await.unwrap(), Ledger::default());
    let agent = runtime.open(every_record::desk(&ledger)).await.unwrap();
    let changes = agent.memory().changes(99).await.unwrap();
    assert!(changes.iter().any(|it| it.path == "people/zoë.md" && it.author == Author::Letta));
    assert!(agent.memory().read("people/zoë.md").await.unwrap().contains("Zoë owes $5."));
    for (key, known) in [("main", "paid 5"), ("long", "Ann of Lyon.")] {
        let outcome = run(&agent.conversation(key).await.unwrap(), "Go on").await;
        assert_eq!((outcome.text.as_str(), outcome.rebuilt), ("ok", false), "{key}");
        let request = model.requests().into_iter().rfind(|it| it.user_text() == "Go on").unwrap();
        assert!(request.mentions(known) && request.system().contains("Likes green tea."));
    }
    let tenant = runtime.open_for(every_record::clerk(&ledger), "ann").await.unwrap();
    assert!(!run(&tenant.conversation("edited").await.unwrap(), "Go on").await.rebuilt);
    assert!(model.requests().iter().any(|it| it.user_texts() == ["Hello", "Go on"]));
    runtime.shutdown().await.unwrap();
}

/// The store of release 0.2.0 has all that was planted in it, or gets that from its `archive`.
pub async fn assert_release_opens(dir: &Path, builder: RuntimeBuilder, archive: Option<&Path>) {
    let (model, ledger) = (model().await, Ledger::default());
    let builder =
        builder.state_dir(dir).provider(model.provider()).provider(model.vision_provider());
    let builder = builder.server(local_server().await.unwrap()).key_retention(Duration::MAX);
    let runtime = builder.start().await.unwrap();
    if let Some(archive) = archive {
        runtime.import(archive).await.unwrap();
        runtime.outbox("replies").unwrap().consume(async |_| Err("down".into())).await.unwrap();
        runtime.release_imported("shop", Some("ann")).await.unwrap();
    }
    let open = open_kinds(&runtime).await;
    for kind in [WorkKind::Scheduled, WorkKind::Parked, WorkKind::Undelivered] {
        assert!(open.contains(&kind) && !open.contains(&WorkKind::Damaged), "{open:?}");
    }
    assert!(runtime.knowledge("shop").read("hours.md").await.unwrap().contains("Nine to five."));
    let agent = runtime.open_for(shop(&ledger), "ann").await.unwrap();
    assert!(agent.memory().read("people.md").await.unwrap().contains("Knows QUOKKA."));
    assert!(agent.memory().changes(99).await.unwrap().iter().any(|it| it.path == "deleted.md"));
    let chat = agent.conversation("main").await.unwrap();
    assert_eq!(chat.turn("first").await.unwrap().unwrap().outcome().await.text, "Hi quokka");
    assert_eq!(chat.transcript().await.unwrap().unwrap().turns[0].key.as_deref(), Some("first"));

    model.push([order("refund", 1, "again")]);
    let again = run(&chat, "Again").await;
    assert!(!again.rebuilt && again.tool_calls[0].is_repeat, "{again:?}");
    let request = last_request(&model);
    assert!(request.mentions("The user is quokka.") && request.system().contains("Knows QUOKKA."));
    let parked = agent.pending_approvals().await.unwrap().remove(0);
    agent.resolve(&parked.id, Decision::approved_by("Dana")).await.unwrap().text().await.unwrap();
    assert_eq!(ledger.cents(), [4]);

    let clerk = runtime.open_for(define("clerk").build().unwrap(), "ann").await.unwrap();
    assert_eq!(clerk.conversations().await.unwrap().len(), 1);
    runtime.delete_agent("lead", Some("ann")).await.unwrap();
    assert!(clerk.conversations().await.unwrap().is_empty());
    runtime.shutdown().await.unwrap();
}
