//! The question that the model asks through `ask_user`.

use schemars::JsonSchema;
use serde::Deserialize;
use serde_json::Value;

use super::schema;
use crate::types::{
    interaction::{Choice, InteractionKind, all_distinct},
    limits::Limits,
    sanitize::sanitize,
};

/// The arguments of `ask_user`.
#[derive(Debug, Deserialize, JsonSchema)]
#[schemars(description = "")]
pub(crate) struct Question {
    /// The question to put to the user.
    #[schemars(length(min = 1))]
    question: String,
    /// Answers that the user can pick from.
    #[serde(default)]
    options: Vec<Choice>,
    /// Whether the user may type an answer. The default is yes only when there are no options.
    free_text: Option<bool>,
    /// Whether the user may pick several options.
    #[serde(default)]
    multi_select: bool,
}

impl Question {
    pub(super) fn schema(limits: &Limits) -> Value {
        let mut schema = schema::of_type::<Self>();
        schema["properties"]["question"]["maxLength"] = limits.question_chars.into();
        schema["properties"]["options"]["maxItems"] = limits.question_options.into();
        schema
    }

    /// The text and kind of its prompt, or what the model has to mend.
    pub(crate) fn into_prompt(self) -> Result<(String, InteractionKind), &'static str> {
        let text = sanitize(&self.question);
        let free_text = self.free_text.unwrap_or(self.options.is_empty());
        let options: Vec<_> = (self.options.iter())
            .map(|choice| Choice { id: sanitize(&choice.id), label: sanitize(&choice.label) })
            .collect();
        if text.trim().is_empty() {
            Err("The question is blank.")
        } else if options.is_empty() && !free_text {
            Err("Offer some way to answer: options, or free text.")
        } else if !all_distinct(options.iter().map(|choice| &choice.id)) {
            Err("Give each option an id of its own.")
        } else {
            Ok((
                text,
                InteractionKind::Question { options, free_text, multi_select: self.multi_select },
            ))
        }
    }
}
