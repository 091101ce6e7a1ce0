//! Limits on queues, calls and inputs, and the upkeep of what is stored, on real Letta.

mod arguments;
#[path = "../common/mod.rs"]
mod common;
mod inputs;
mod queues;
mod sizes;
mod upkeep;

use letta_agent::{
    AgentDefinitionBuilder,
    testing::{ScriptedModel, TestRuntime},
};

/// One model for each of chat completions, Anthropic's messages and OpenAI's Responses.
const FORMATS: [&str; 3] =
    [ScriptedModel::MODEL, ScriptedModel::ANTHROPIC_MODEL, ScriptedModel::OPENAI_MODEL];

async fn start_all_formats(model: &ScriptedModel) -> TestRuntime {
    let runtime = TestRuntime::start_with(model, |builder| {
        builder
            .provider(model.anthropic_provider())
            .provider(model.openai_provider())
            .provider(model.google_provider())
    });
    runtime.await.unwrap()
}

/// A definition whose id differs from model to model.
fn define_on(prefix: &str, model: &str) -> AgentDefinitionBuilder {
    let id: String = model.chars().filter(char::is_ascii_lowercase).collect();
    common::define(&format!("{prefix}-{id}")).model(model)
}
