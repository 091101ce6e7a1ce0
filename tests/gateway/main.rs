//! What a model says and what it is sent, through the gateway and real Letta.

mod calls;
#[path = "../common/mod.rs"]
mod common;
mod failures;
mod gemini;
mod keys;
mod providers;
mod refusing;
mod remote;
mod requests;
mod routes;

use common::{assert_unmarked, define_on, front};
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
