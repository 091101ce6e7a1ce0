//! What a model says and what it is sent, through the gateway and real Letta.

mod calls;
#[path = "../common/mod.rs"]
mod common;
mod failures;
mod front;
mod gemini;
mod keys;
mod picky;
mod providers;
mod random_rules;
mod refusals;
mod refusing;
mod remote;
mod requests;
mod routes;
mod summaries;

use letta_agent::{
    RuntimeBuilder,
    testing::{ScriptedModel, TestRuntime},
};

/// One model for each of chat completions, Anthropic's messages and OpenAI's Responses.
const FORMATS: [&str; 3] =
    [ScriptedModel::MODEL, ScriptedModel::ANTHROPIC_MODEL, ScriptedModel::OPENAI_MODEL];

fn with_all_formats(builder: RuntimeBuilder, model: &ScriptedModel) -> RuntimeBuilder {
    builder.provider(model.anthropic_provider()).provider(model.openai_provider())
}

async fn start_all_formats() -> (ScriptedModel, TestRuntime) {
    let model = common::model().await;
    let runtime = TestRuntime::start_with(&model, |builder| with_all_formats(builder, &model));
    let runtime = runtime.await.unwrap();
    (model, runtime)
}

/// A definition whose id differs from model to model.
fn define_on(model: &str) -> letta_agent::AgentDefinitionBuilder {
    let id: String = model.chars().filter(char::is_ascii_lowercase).collect();
    common::define(&id).model(model)
}

/// Nothing that the gateway and the host tell each other may be in this text.
#[track_caller]
fn assert_unmarked(text: &str) {
    for mark in [
        "letta_agent_gateway",
        "lag_",
        "gateway report",
        "<system-reminder>usage",
        "<system-reminder>seal",
        "held-by-the",
    ] {
        assert!(!text.contains(mark), "{mark} in {text}");
    }
}
