//! What an agent knows is in the store: it is shown, found, restored, erased, exported and imported
//! from there.
#![cfg(unix)]

mod archives;
#[path = "../common/mod.rs"]
mod common;
mod dreams;
mod earlier_talk;
mod either_store;
mod erasing;
mod finding;
mod kills;
mod library;
mod notes;
mod planting;
mod replicas;
mod restoring;
mod taking_in;
mod versions;

#[tokio::test]
#[ignore = "slow"]
async fn an_erasure_is_finished_after_a_kill_at_any_write() {
    kills::at_each_write("an_erasure_is_finished_after_a_kill_at_any_write", None).await;
}
