//! What the gateway has learnt of each model, from its server's list and from its refusals.

use std::{collections::HashMap, sync::Mutex};

use serde_json::Value;

use crate::{gateway::request::Repair, util::sync::lock};

const MAX_MODELS: usize = 10_000;
const MAX_REPAIRS: usize = 256;
/// Where servers list a model's window. The first that is there counts.
const WINDOWS: [&str; 7] = [
    "/max_model_len",
    "/loaded_context_length",
    "/top_provider/context_length",
    "/context_length",
    "/context_window",
    "/max_context_length",
    "/meta/n_ctx",
];
const OUTPUT_LIMITS: [&str; 3] =
    ["/top_provider/max_completion_tokens", "/max_completion_tokens", "/max_output_tokens"];

/// By a provider's id, a space and a model's.
#[derive(Debug, Default)]
pub(crate) struct Lessons(Mutex<HashMap<String, Lesson>>);

#[derive(Clone, Debug, Default)]
pub(crate) struct Lesson {
    pub repairs: Vec<Repair>,
    /// The names of the passages of memory that it refuses, which every conversation would meet.
    pub refused_memory: Vec<String>,
    pub reported: Reported,
    /// Whether its template writes the opening `<think>`.
    pub begins_in_thought: bool,
}

/// A model's limits in tokens, as far as its server has listed them.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub(crate) struct Reported {
    pub window: Option<u64>,
    pub output: Option<u64>,
}

impl Lessons {
    pub(crate) fn of(&self, model: &str) -> Lesson {
        lock(&self.0).get(model).cloned().unwrap_or_default()
    }

    pub(crate) fn change(&self, model: &str, change: impl FnOnce(&mut Lesson)) {
        let mut all = lock(&self.0);
        if all.len() < MAX_MODELS || all.contains_key(model) {
            change(all.entry(model.to_owned()).or_default());
        }
    }

    pub(crate) fn learn(&self, model: &str, repairs: impl IntoIterator<Item = Repair>) {
        for repair in repairs {
            tracing::warn!(model, ?repair, "the provider refuses a request; repairing all like it");
            self.change(model, |lesson| {
                lesson.repairs.retain(|known| *known != repair);
                lesson.repairs.push(repair);
                lesson.repairs.drain(..lesson.repairs.len().saturating_sub(MAX_REPAIRS));
            });
        }
    }

    pub(crate) fn learn_refused_memory(&self, model: &str, names: &[String]) {
        self.change(model, |Lesson { refused_memory: known, .. }| {
            known.extend_from_slice(names);
            known.drain(..known.len().saturating_sub(MAX_REPAIRS));
        });
    }

    /// Takes the limits out of a list of models.
    pub(crate) fn read_list(&self, provider: &str, list: &[u8]) {
        let list: Value = serde_json::from_slice(list).unwrap_or_default();
        for model in list.get("data").unwrap_or(&list).as_array().into_iter().flatten() {
            let find = |places: &[&str]| {
                places.iter().find_map(|place| model.pointer(place)?.as_u64().filter(|it| *it > 0))
            };
            let reported = Reported { window: find(&WINDOWS), output: find(&OUTPUT_LIMITS) };
            if let Some(id) = model["id"].as_str().filter(|_| reported != Reported::default()) {
                self.change(&format!("{provider} {id}"), |lesson| lesson.reported = reported);
            }
        }
    }
}
