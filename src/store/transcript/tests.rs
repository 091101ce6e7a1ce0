use std::{fs, path::PathBuf};

use tempfile::TempDir;

use super::*;
use crate::{ErrorKind, ImageRef, Message, Part, Role, testing::check_transcript_store};

const ID: &str = "agent/chat";
const OWNER: &str = "agent-1";
const MODEL: &str = "openai/gpt-5";

fn turn(id: &str, status: Option<Status>) -> TranscriptTurn {
    let text = format!("<system-reminder>İ {id}\r\n");
    let message = Message { role: Role::User, parts: vec![Part::text(text)], time: None };
    TranscriptTurn {
        id: id.into(),
        ended_call: None,
        key: None,
        status,
        error: None,
        usage: None,
        messages: vec![message],
    }
}

fn done(id: &str) -> TranscriptTurn {
    turn(id, Some(Status::Completed))
}

fn in_memory(retention: Retention) -> Transcripts {
    Transcripts::new(InMemoryTranscriptStore::new()).retention(retention)
}

/// A file store that holds the turn `a`, and that transcript's file.
async fn on_disk() -> (TempDir, Transcripts, PathBuf) {
    let dir = tempfile::tempdir().unwrap();
    let transcripts = Transcripts::new(FileTranscriptStore::open(dir.path()).await.unwrap());
    add(&transcripts, ID, &done("a")).await;
    let path = dir.path().join("agent/chat.jsonl");
    (dir, transcripts, path)
}

async fn add(transcripts: &Transcripts, id: &str, turn: &TranscriptTurn) {
    transcripts.mark_in_flight(id, OWNER, MODEL, turn).await.unwrap();
    if turn.status.is_some() {
        transcripts.record(id, OWNER, MODEL, turn).await.unwrap();
    }
}

async fn turns(transcripts: &Transcripts, id: &str) -> Vec<TranscriptTurn> {
    transcripts.read_own(id, OWNER).await.unwrap().unwrap_or_default().turns
}

#[tokio::test]
async fn both_stores_conform() {
    let dir = tempfile::tempdir().unwrap();
    check_transcript_store(&FileTranscriptStore::open(dir.path()).await.unwrap()).await;
    check_transcript_store(&InMemoryTranscriptStore::new()).await;
}

#[tokio::test]
async fn a_mark_shows_until_its_turn_ends_or_is_overtaken() {
    let transcripts = in_memory(Retention::Keep);
    transcripts.open(ID, OWNER).await.unwrap();
    assert_eq!(transcripts.read_own(ID, OWNER).await.unwrap(), None);
    add(&transcripts, ID, &turn("unsent", None)).await;
    add(&transcripts, ID, &done("a")).await;
    add(&transcripts, ID, &turn("b", None)).await;
    assert_eq!(turns(&transcripts, ID).await, [done("a"), turn("b", None)]);
}

#[tokio::test]
async fn recovery_records_a_turn_once() {
    let transcripts = in_memory(Retention::Keep);
    add(&transcripts, ID, &turn("a", None)).await;
    for _ in 0..2 {
        transcripts.record_once(ID, OWNER, MODEL, &done("a")).await.unwrap();
    }
    assert_eq!(transcripts.store.load(ID).await.unwrap().unwrap().len(), 3);
    add(&transcripts, ID, &turn("a", Some(Status::Interrupted))).await;
    assert_eq!(turns(&transcripts, ID).await, [done("a")]);
}

#[tokio::test]
async fn a_tear_at_any_byte_loses_nothing_older() {
    let (_dir, transcripts, path) = on_disk().await;
    let older = fs::read(&path).unwrap().len();
    transcripts.record(ID, OWNER, MODEL, &done("b")).await.unwrap();
    let whole = fs::read(&path).unwrap();
    for end in older..whole.len() - 1 {
        fs::write(&path, &whole[..end]).unwrap();
        assert_eq!(turns(&transcripts, ID).await, [done("a")]);
    }
    transcripts.record(ID, OWNER, MODEL, &done("c")).await.unwrap();
    assert_eq!(turns(&transcripts, ID).await, [done("a"), done("c")]);
}

#[tokio::test]
async fn a_file_saved_by_an_editor_reads_and_grows_the_same() {
    let (_dir, transcripts, path) = on_disk().await;
    let clean = fs::read_to_string(&path).unwrap();
    let windows = format!("\u{feff}{}", clean.replace('\n', "\r\n"));
    for saved in [&windows, windows.trim_end(), &format!("\n{clean}\n\n")] {
        fs::write(&path, saved).unwrap();
        transcripts.open(ID, OWNER).await.unwrap();
        assert_eq!(turns(&transcripts, ID).await, [done("a")]);
        add(&transcripts, ID, &done("b")).await;
        assert_eq!(turns(&transcripts, ID).await, [done("a"), done("b")]);
    }
}

#[tokio::test]
async fn damage_and_unknown_versions_come_before_identity_and_stay_untouched() {
    let (_dir, transcripts, path) = on_disk().await;
    let transcripts = transcripts.retention(Retention::Scratch);
    let cases: [(&[u8], _); 5] = [
        (b"", ErrorKind::Corrupt),
        (b"{\"vers", ErrorKind::Corrupt),
        (b"\xff\xfe{\0\n", ErrorKind::Corrupt),
        (b"{\"owner\":\"other\"}\n", ErrorKind::Corrupt),
        (b"{\"version\":2,\"owner\":{}}\n", ErrorKind::NewerFormat),
    ];
    for (content, kind) in cases {
        fs::write(&path, content).unwrap();
        let error = transcripts.open(ID, OWNER).await.unwrap_err();
        assert_eq!(error.kind(), kind);
        assert!(error.to_string().contains("chat.jsonl"), "{error}");
        assert_eq!(transcripts.read_own(ID, OWNER).await.unwrap_err().kind(), kind);
        assert_eq!(transcripts.close(ID).await.unwrap_err().kind(), kind);
        assert_eq!(fs::read(&path).unwrap(), content);
    }
}

#[tokio::test]
async fn opening_and_recording_read_no_older_turn() {
    let (_dir, transcripts, path) = on_disk().await;
    let mut damaged = fs::read(&path).unwrap();
    damaged.extend(b"\xff\n");
    fs::write(&path, &damaged).unwrap();
    transcripts.open(ID, OWNER).await.unwrap();
    add(&transcripts, ID, &done("b")).await;
    assert!(fs::read(&path).unwrap().starts_with(&damaged));
    assert_eq!(transcripts.read_own(ID, OWNER).await.unwrap_err().kind(), ErrorKind::Corrupt);
}

#[tokio::test]
async fn a_foreign_transcript_is_set_aside_and_purged_with_its_id() {
    for header in [r#"{"version":1,"owner":"agent-2"}"#, r#"{"version":1}"#] {
        let transcripts = in_memory(Retention::Keep);
        for id in [ID, "agent/chat_2"] {
            transcripts.store.save(id, &[header.into()]).await.unwrap();
            assert_eq!(transcripts.read_own(id, OWNER).await.unwrap(), None);
            assert!(transcripts.read(id).await.unwrap().is_some());
            transcripts.open(id, OWNER).await.unwrap();
        }
        add(&transcripts, ID, &done("a")).await;
        assert_eq!(turns(&transcripts, ID).await, [done("a")]);
        let ids = transcripts.ids().await.unwrap();
        assert_eq!(transcripts.store.load(&ids[0]).await.unwrap().unwrap(), [header]);

        transcripts.delete(ID).await.unwrap();
        let left = transcripts.ids().await.unwrap();
        assert!(left.len() == 1 && left[0].starts_with("_aside/agent/chat_2_"), "{left:?}");
    }
}

#[tokio::test]
async fn only_a_reader_that_names_a_model_minds_it() {
    let transcripts = in_memory(Retention::Keep);
    add(&transcripts, ID, &done("a")).await;
    let found =
        async |model| transcripts.clone().for_model(model).read(ID).await.unwrap().is_some();
    assert!(found("openai/gpt-5:high").await && found("openai/gpt-5-low").await);
    assert!(!found("openai/gpt-5-mini").await);
    transcripts.record(ID, OWNER, "other/model:max", &done("b")).await.unwrap();
    assert!(found("other/model").await && !found(MODEL).await);
    assert_eq!(turns(&transcripts, ID).await, [done("a"), done("b")]);
}

#[tokio::test]
async fn retention_decides_what_outlives_a_restart_and_a_close() {
    let cases =
        [(Retention::Keep, 1, 1), (Retention::ScratchResuming, 1, 0), (Retention::Scratch, 0, 0)];
    for (retention, after_open, after_close) in cases {
        let transcripts = in_memory(retention);
        add(&transcripts, ID, &turn("a", Some(Status::Failed))).await;
        transcripts.open(ID, OWNER).await.unwrap();
        assert_eq!(turns(&transcripts, ID).await.len(), after_open);
        add(&transcripts, ID, &done("b")).await;
        transcripts.close(ID).await.unwrap();
        assert_eq!(transcripts.ids().await.unwrap().len(), after_close);
    }
}

#[tokio::test]
async fn the_newest_fifty_failures_are_kept() {
    let transcripts = in_memory(Retention::Scratch);
    let failures = [Some(Status::Failed), Some(Status::Interrupted), None].into_iter().cycle();
    // Ids fall as time rises, so that sorting by name would prune the wrong ones.
    for (number, status) in (10..63).rev().zip(failures) {
        let id = format!("agent/{number}");
        add(&transcripts, &id, &turn(&id, status)).await;
        transcripts.close(&id).await.unwrap();
    }
    let ids = transcripts.ids().await.unwrap();
    assert_eq!(ids.len(), 50);
    assert!(ids[49].starts_with("_failed/agent/59_"));
    assert_eq!(turns(&transcripts, &ids[0]).await[0].id, "agent/10");
    transcripts.delete("agent/10").await.unwrap();
    assert_eq!(transcripts.ids().await.unwrap(), ids[1..]);
}

#[tokio::test]
async fn a_copy_replaces_its_target_with_the_finished_turns() {
    let (_dir, transcripts, _) = on_disk().await;
    add(&transcripts, ID, &turn("running", None)).await;
    add(&transcripts, "agent/fork", &done("stale")).await;
    transcripts.copy(ID, "agent/fork", OWNER).await.unwrap();
    assert_eq!(turns(&transcripts, "agent/fork").await, [done("a")]);
    transcripts.copy("agent/missing", "agent/fork", OWNER).await.unwrap();
    assert_eq!(transcripts.ids().await.unwrap(), [ID]);
}

#[tokio::test]
async fn image_bytes_are_never_stored() {
    let (_dir, transcripts, path) = on_disk().await;
    let data = Some("PIXELS".into());
    let image = ImageRef { media_type: "image/png".into(), sha256: "abc123".into(), size: 6, data };
    let mut pictured = done("b");
    pictured.messages[0].parts.push(Part::Image { image });
    add(&transcripts, ID, &pictured).await;
    let stored = fs::read_to_string(path).unwrap();
    assert!(stored.contains("abc123") && !stored.contains("PIXELS"));
}

#[tokio::test]
async fn an_id_cannot_leave_the_store() {
    let (_dir, transcripts, _) = on_disk().await;
    for id in ["", "../x", "/x", "a//b", "A"] {
        let error = transcripts.read(id).await.unwrap_err();
        assert_eq!(error.kind(), ErrorKind::InvalidInput);
    }
}

#[tokio::test]
async fn deeply_nested_arguments_leave_the_transcript_readable() {
    let transcripts = in_memory(Retention::Keep);
    let text = format!("{}{}", "[".repeat(125), "]".repeat(125));
    let call = crate::ToolCall::new("1".into(), "add".into(), text.parse().unwrap());
    let mut nested = done("a");
    nested.messages[0].parts.push(Part::ToolCall { call });
    add(&transcripts, ID, &nested).await;
    let read = turns(&transcripts, ID).await;
    assert_eq!(read[0].messages[0].tool_calls().next().unwrap().arguments, text);
}
