//! A definition's library, which all its tenants share.

use std::{fs, path::Path};

use letta_agent::{ErrorKind, testing::Reply};
use serde_json::json;

use crate::common::{memory::*, *};

fn save(dir: &Path, path: &str, bytes: impl AsRef<[u8]>) {
    fs::create_dir_all(dir.join(path).parent().unwrap()).unwrap();
    fs::write(dir.join(path), bytes).unwrap();
}

#[tokio::test]
#[ignore = "slow"]
async fn every_tenants_model_reads_it_and_none_changes_it() {
    let (model, runtime) = pool::start().await;
    let (library, desk) = (runtime.knowledge("desk"), define("desk").build().unwrap());
    let rules = String::from_iter((0..2_000).map(|n| format!("## Rule {n}\nDo thing {n}.\n\n")));
    library.write("policy.md", "Refunds take 5 days.").await.unwrap();
    library
        .write("handbook/rules.md", &(rules + "## Parking\nGuests park on level 2."))
        .await
        .unwrap();
    library.write("faq/why?.md", "Because.").await.unwrap();
    for tenant in ["ann", "bob"] {
        let chat = runtime
            .open_for(desk.clone(), tenant)
            .await
            .unwrap()
            .conversation("main")
            .await
            .unwrap();
        let calls = [
            search("where to park"),
            read("library/handbook/rules.md"),
            write("library/policy.md", "Free."),
            Reply::call("memory_list", json!({})),
        ];
        let [found, start, refused, listed] = results_of(&model, &chat, calls).await;
        assert!(
            found.contains("[library/handbook/rules.md#2000] ") && found.contains("level 2"),
            "{found}"
        );
        assert!(
            start.starts_with("## Rule 0")
                && start.contains("(It goes on at library/handbook/rules.md#")
        );
        assert!(refused.contains("can't change it") && listed.contains("library/policy.md"));
        assert_eq!(
            results_of(
                &model,
                &chat,
                [read("library/handbook/rules.md#2000"), read("library/faq/why?.md")]
            )
            .await,
            ["## Parking\nGuests park on level 2.", "Because."]
        );
        let shown = last_request(&model).system();
        assert!(
            shown.contains(&library.read("policy.md").await.unwrap()) && !shown.contains("level 2")
        );
        library.write("policy.md", "Refunds take 3 days.").await.unwrap();
        run(&chat, "And now?").await;
        assert!(
            last_request(&model).system().contains("3 days")
                && !last_request(&model).system().contains("5 days")
        );
    }
    run(&chat(&runtime, define("other")).await, "Hello").await;
    assert!(!last_request(&model).mentions("Refunds"));
    assert_eq!(
        runtime.knowledge("../desk").list().await.unwrap_err().kind(),
        ErrorKind::InvalidInput
    );

    let (archive, (_, elsewhere)) = (tempfile::tempdir().unwrap(), pool::start().await);
    runtime.export_all(archive.path()).await.unwrap();
    elsewhere.import(archive.path()).await.unwrap();
    assert_eq!(elsewhere.knowledge("desk").changes(9).await, library.changes(9).await);
    elsewhere.shutdown().await.unwrap();
    runtime.shutdown().await.unwrap();
}

#[tokio::test]
async fn a_sync_writes_only_what_changed_and_nothing_of_a_folder_that_it_refuses() {
    let ((_model, runtime), dir) = (pool::start().await, tempfile::tempdir().unwrap());
    let (dir, library) = (dir.path(), runtime.knowledge("desk"));
    let sync = async || runtime.sync_knowledge("desk", dir).await;
    assert_eq!(sync().await.unwrap_err().kind(), ErrorKind::NotFound);
    for path in ["policy.md", "a/b/c/FAQ: why?.MD", "old.markdown", ".git/notes.md", "logo.png"] {
        save(dir, path, "---\ntitle: A\n---\nOne.\nTwo.\n");
    }
    assert_eq!(sync().await.unwrap(), ["a/b/c/FAQ: why?.md", "old.md", "policy.md"]);
    save(dir, "policy.md", "\u{feff}---\r\ntitle: A\r\n---\r\nOne.\r\nTwo.\r\n");
    assert_eq!(sync().await.unwrap(), [""; 0]);

    fs::remove_file(dir.join("old.markdown")).unwrap();
    let too_long = "a".repeat(70_000);
    for (bytes, kind, words) in [
        (&b"caf\xe9"[..], ErrorKind::InvalidInput, "new.md"),
        (too_long.as_bytes(), ErrorKind::MemoryRefused, "into a directory"),
    ] {
        save(dir, "new.md", bytes);
        assert_error(&sync().await.unwrap_err(), kind, words);
    }
    assert_eq!(library.changes(9).await.unwrap().len(), 3);
    save(dir, "new.md", "New.");
    assert_eq!(sync().await.unwrap(), ["old.md", "new.md"]);
    assert_eq!(library.read("policy.md").await.unwrap(), "---\ntitle: A\n---\nOne.\nTwo.\n");
    runtime.shutdown().await.unwrap();
}
