//! The parts whose cost depends on size, each at its usual size and at ten times that.
//!
//! Cost grows no faster than the work if the two sizes have the same throughput.

mod fake;
mod frames;

use std::time::Duration;

use criterion::{BenchmarkId, Criterion, Throughput};
#[allow(dead_code)]
#[path = "../../src/types/nesting.rs"]
mod nesting;

/// Where the decoder, which is compiled in here, looks for what it imports.
mod types {
    pub(crate) use crate::{frames::event, nesting};
}
use letta_agent::{
    Acquired, FileStateStore, FileTranscriptStore, StateStore, TranscriptStore, Transcripts,
    history::{Search, project},
};
use serde_json::json;
use tempfile::TempDir;
use tokio::runtime::{Builder, Runtime};

fn main() {
    let tokio = Builder::new_current_thread().enable_all().build().unwrap();
    let mut criterion = Criterion::default()
        .sample_size(20)
        .warm_up_time(Duration::from_millis(500))
        .measurement_time(Duration::from_secs(2))
        .configure_from_args();
    frames::decoding(&mut criterion);
    projection(&mut criterion, &tokio);
    search(&mut criterion, &tokio);
    journal(&mut criterion, &tokio);
    transcripts(&mut criterion, &tokio);
    criterion.final_summary();
}

fn answer() -> String {
    "It left the warehouse on Monday and should reach you within two days. ".repeat(4)
}

fn dir_on_disk() -> TempDir {
    TempDir::new_in(env!("CARGO_TARGET_TMPDIR")).unwrap()
}

fn projection(criterion: &mut Criterion, tokio: &Runtime) {
    let mut group = criterion.benchmark_group("projection");
    for count in [1_000, 10_000] {
        let records = tokio.block_on(async {
            let (agent, _dir) = fake::agent(count).await.unwrap();
            agent.conversation("main").await.unwrap().history().load().await.unwrap().records
        });
        let messages = project(&records);
        assert_eq!(messages.iter().flat_map(|message| message.tool_calls()).count(), count / 4);
        group.throughput(Throughput::Elements(count as u64));
        group.bench_function(BenchmarkId::new("records", count), |bencher| {
            bencher.iter(|| project(&records));
        });
    }
}

/// Fetches, parses and searches conversations of 500 records, each with one match.
fn search(criterion: &mut Criterion, tokio: &Runtime) {
    const EACH: usize = 500;
    let mut group = criterion.benchmark_group("search");
    for conversations in [1, 10] {
        let (agent, _dir) = tokio.block_on(fake::agent(EACH)).unwrap();
        for index in 0..conversations {
            tokio.block_on(agent.conversation(index.to_string())).unwrap();
        }
        group.throughput(Throughput::Elements((conversations * EACH) as u64));
        group.bench_function(BenchmarkId::new("records", conversations * EACH), |bencher| {
            bencher.to_async(tokio).iter(async || {
                let found = agent.search(Search::new("ORDER 17?")).await.unwrap();
                assert_eq!(found.matches.len(), conversations);
            });
        });
    }
}

/// A journal's life in the file store: begun, added to with an fsync each time, read and deleted.
fn journal(criterion: &mut Criterion, tokio: &Runtime) {
    const KEY: &str = "pending/agent/conversation/turn";
    let dir = dir_on_disk();
    let store = tokio.block_on(FileStateStore::open(dir.path())).unwrap();
    let acquired = tokio.block_on(store.acquire("journal", "bench", Duration::MAX));
    let Ok(Acquired::Granted(lease)) = acquired else { panic!("no lease: {acquired:?}") };
    let entry = json!({"text": answer()}).to_string();
    let mut group = criterion.benchmark_group("journal");
    for entries in [10, 100] {
        group.throughput(Throughput::Elements(entries as u64));
        group.bench_function(BenchmarkId::new("entries", entries), |bencher| {
            bencher.to_async(tokio).iter(async || {
                store.put(&lease, KEY, &entry).await.unwrap();
                for _ in 1..entries {
                    store.append(&lease, KEY, &entry).await.unwrap();
                }
                assert_eq!(store.get(KEY).await.unwrap().unwrap().len(), entries);
                store.delete(&lease, KEY).await.unwrap();
            });
        });
    }
}

fn transcripts(criterion: &mut Criterion, tokio: &Runtime) {
    let dir = dir_on_disk();
    let store = tokio.block_on(FileTranscriptStore::open(dir.path())).unwrap();
    let transcripts = Transcripts::new(store.clone());
    let header = json!({"version": 1, "owner": "agent-1"}).to_string();
    let mut group = criterion.benchmark_group("transcripts");
    for turns in [1_000, 10_000] {
        let lines: Vec<_> = [header.clone()].into_iter().chain((0..turns).map(turn_line)).collect();
        tokio.block_on(store.save("main", &lines)).unwrap();
        group.throughput(Throughput::Elements(turns as u64));
        group.bench_function(BenchmarkId::new("read", turns), |bencher| {
            bencher.to_async(tokio).iter(async || {
                let read = transcripts.read("main").await.unwrap().unwrap();
                assert_eq!(read.turns.len(), turns);
            });
        });
        let line = turn_line(turns);
        group.throughput(Throughput::Elements(1));
        group.bench_function(BenchmarkId::new("append", turns), |bencher| {
            bencher.to_async(tokio).iter_custom(async |appends| {
                // Cut back, so that every sample starts at the same length.
                store.save("main", &lines).await.unwrap();
                let start = std::time::Instant::now();
                for _ in 0..appends {
                    store.append("main", &header, &line).await.unwrap();
                }
                start.elapsed()
            });
        });
    }
}

fn turn_line(index: usize) -> String {
    let message = |role, text| json!({"role": role, "parts": [{"type": "text", "text": text}]});
    let messages = [message("user", "Where is my order?"), message("assistant", &answer())];
    json!({"turn": {"id": index.to_string(), "status": "completed", "messages": messages}})
        .to_string()
}
