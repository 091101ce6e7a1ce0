//! Kills a private server while it is busy writing, and fills its disk. `SOAK_KILLS` sets how often.

use std::{io::Write, path::Path, time::Duration};

use futures::{StreamExt, future::join_all};
use letta_agent::{Conversation, ErrorKind, Event, Runtime, Status, testing::Reply};

use crate::{common::*, site::*};

fn rounds(default: u32) -> u32 {
    std::env::var("SOAK_KILLS").map_or(default, |value| value.parse().expect("a whole number"))
}

async fn open_all(runtime: &Runtime) -> Vec<(String, Conversation)> {
    let mut chats = Vec::new();
    for tenant in TENANTS {
        let agent = open(runtime, tenant).await;
        for key in ["a", "b", "c"] {
            chats.push((format!("{tenant} {key}"), agent.conversation(key).await.unwrap()));
        }
    }
    chats
}

/// Each conversation takes a turn, and its model knows the last one that completed.
async fn assert_all_go_on(site: &Site, chats: &[(String, Conversation)], round: u32) -> usize {
    let mut rebuilt = 0;
    for (name, chat) in chats {
        rebuilt += usize::from(say(chat, &format!("{name} round {round}.")).await.rebuilt);
        let before = round.checked_sub(1).map(|before| format!("{name} round {before}."));
        assert!(before.is_none_or(|before| last_request(&site.model).mentions(&before)));
    }
    site.assert_no_request_mixes(["alpha ", "beta "]);
    rebuilt
}

#[tokio::test]
#[ignore = "slow"]
async fn kills_during_busy_writing_lose_no_conversation() {
    let (site, mut rng) = (Site::new().await, fastrand::Rng::with_seed(7));
    let runtime = site.start().await;
    let chats = open_all(&runtime).await;
    let mut rebuilt = assert_all_go_on(&site, &chats, 0).await;
    for round in 1..=rounds(2) {
        // Letta rewrites a conversation's record for each piece of a reply.
        site.model.push(
            chats.iter().map(|_| (0..300).fold(Reply::new(), |reply, _| reply.and_text("more "))),
        );
        let mut turns = join_all(chats.iter().map(|(name, chat)| chat.send(name))).await;
        let watched = turns[0].as_mut().unwrap();
        let texts = watched.filter(|event| std::future::ready(matches!(event, Event::Text { .. })));
        within(texts.take(rng.usize(1..20)).count()).await;
        assert!(files::kill_letta_in(site.dir.path()));
        within(join_all(turns.iter().flatten().map(|turn| turn.outcome()))).await;
        rebuilt += assert_all_go_on(&site, &chats, round).await;
    }
    assert_eq!(rebuilt, 0);
    runtime.shutdown().await.unwrap();
}

fn fill(disk: &Path) -> tempfile::NamedTempFile {
    let mut ballast = tempfile::NamedTempFile::new_in(disk).unwrap();
    let full = (0..1 << 16).find_map(|_| ballast.write_all(&[1; 4096]).err());
    assert_eq!(full.expect("the disk should be small").kind(), std::io::ErrorKind::StorageFull);
    ballast
}

#[tokio::test]
#[ignore = "needs a small filesystem of its own; run scripts/full-disk"]
async fn a_full_disk_fails_a_turn_promptly_and_all_goes_on_once_there_is_room() {
    let disk = std::env::var("SMALL_DISK").expect("SMALL_DISK should name a small filesystem");
    let site = Site { model: model().await, dir: tempfile::tempdir_in(&disk).unwrap() };
    // The crate's records are elsewhere, as with PostgreSQL, so that it is Letta that runs out.
    let records = tempfile::tempdir().unwrap();
    let store = letta_agent::FileStateStore::open(records.path()).await.unwrap();
    let builder = site.builder().await.state_store(store);
    let builder = builder.transcript_store(letta_agent::InMemoryTranscriptStore::new());
    let runtime = builder.start().await.unwrap();
    let chats = open_all(&runtime).await;
    assert_all_go_on(&site, &chats, 0).await;
    for round in 1..=rounds(2) {
        let ballast = fill(disk.as_ref());
        for (name, chat) in &chats {
            let turn = chat.send(format!("{name} {}", "long ".repeat(1_500))).await.unwrap();
            // A stall would take ten minutes.
            let outcome = tokio::time::timeout(Duration::from_secs(30), turn.outcome()).await;
            let outcome = outcome.expect("the turn should not stall");
            assert_ne!(outcome.status, Status::Completed);
            assert_error(&outcome.error.unwrap(), ErrorKind::Store, "is full");
        }
        drop(ballast);
        assert_all_go_on(&site, &chats, round).await;
    }
    runtime.shutdown().await.unwrap();
}
