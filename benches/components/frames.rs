//! Decoding a reply's frames. The decoder is private, so its source file is compiled in here.

#[allow(dead_code)]
#[path = "../../src/letta/protocol/frame.rs"]
mod frame;

use criterion::{BenchmarkId, Criterion, Throughput};
use frame::Envelope;
use serde_json::json;

/// The decoder only names this type.
mod mark {
    pub type Report = ();
}

/// The decoder builds a `Usage` by its fields, which no other crate may do with the real one.
#[allow(dead_code)]
pub mod event {
    #[derive(Clone, Debug, PartialEq)]
    pub struct Usage {
        pub steps: u32,
        pub input_tokens: u64,
        pub cached_input_tokens: u64,
        pub cache_write_tokens: u64,
        pub output_tokens: u64,
        pub reasoning_tokens: u64,
    }
}

pub fn decoding(criterion: &mut Criterion) {
    let mut group = criterion.benchmark_group("frames");
    for deltas in [1_000, 10_000] {
        let frames: Vec<_> = (0..deltas).map(text_delta).collect();
        group.throughput(Throughput::Elements(deltas));
        group.bench_function(BenchmarkId::new("deltas", deltas), |bencher| {
            bencher.iter(|| frames.iter().for_each(|text| decode(text)));
        });
    }
}

fn decode(text: &str) {
    let frame = Envelope::parse(text).and_then(|envelope| envelope.to_frame(text));
    std::hint::black_box(frame.expect("the frame should be understood"));
}

/// With every field that Letta sends.
fn text_delta(seq: u64) -> String {
    let (agent, time) = (format!("agent-local-{:036}", 0), "2026-01-01T12:00:00.000Z");
    let frame = json!({
        "type": "stream_delta",
        "delta": {
            "id": "ui-msg-4",
            "date": time,
            "agent_id": agent,
            "conversation_id": "local-conv-1",
            "message_type": "assistant_message",
            "content": [{"type": "text", "text": "word "}],
            "run_id": "local-run-1",
            "seq_id": seq,
            "type": "message",
        },
        "runtime": {"agent_id": agent, "conversation_id": "local-conv-1"},
        "event_seq": seq,
        "emitted_at": time,
        "idempotency_key": format!("stream_delta:{seq}:{:036}", 0),
    });
    frame.to_string()
}
