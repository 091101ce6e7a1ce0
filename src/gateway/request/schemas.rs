//! The schemas of a request's tools.
//!
//! The host checks a call against its tool's own schema. So a provider can be shown a looser one, and
//! the model then hears of its mistake from the host.

use serde_json::{Map, Value, json};

use super::json::Json;
use crate::letta::protocol::mark::Directive;

/// For Anthropic's format Letta keeps only a schema's properties, which leaves its `$ref`s dangling.
pub(super) fn restore_definitions(request: &mut Json<'_>, directive: &Directive) {
    for tool in request.items_mut("tools").into_iter().flatten() {
        let definitions = tool.text("name").and_then(|name| directive.definitions.get(&name));
        if let (Some(definitions), Some(schema)) = (definitions, tool.get_mut("input_schema")) {
            definitions.iter().for_each(|(keyword, value)| schema.set(keyword, value.clone()));
        }
    }
}

/// Leaves each schema only the keywords that every provider takes.
pub(super) fn simplify(request: &mut Json<'_>) {
    each(request, |tool, field, schema| tool.set(field, simple(&schema)));
}

/// Moves each schema into its tool's description, and lets any object pass.
pub(super) fn move_to_description(request: &mut Json<'_>) {
    each(request, |tool, field, schema| {
        let description = tool.text("description").unwrap_or_default();
        tool.set(
            "description",
            format!("{description}\n\nIts arguments, as JSON Schema: {schema}"),
        );
        tool.set(field, json!({"type": "object", "properties": {}}));
    });
}

fn each<'a>(request: &mut Json<'a>, mut change: impl FnMut(&mut Json<'a>, &str, Value)) {
    for tool in request.items_mut("tools").into_iter().flatten() {
        let tool = tool.inner_or_self("function");
        let field = if tool.get("input_schema").is_some() { "input_schema" } else { "parameters" };
        if let Some(schema) = tool.get(field).and_then(|schema| serde_json::to_value(schema).ok()) {
            change(tool, field, schema);
        }
    }
}

fn simple(schema: &Value) -> Value {
    let mut simple = Map::new();
    let kinds =
        schema["type"].as_array().map_or(std::slice::from_ref(&schema["type"]), Vec::as_slice);
    let mut kinds = kinds.iter().filter(|kind| kind.is_string() && *kind != "null");
    let kind = kinds.next().filter(|_| kinds.next().is_none());
    simple.extend(kind.map(|kind| ("type".to_owned(), kind.clone())));
    for keyword in ["description", "required"].into_iter().filter(|it| !schema[it].is_null()) {
        simple.insert(keyword.to_owned(), schema[keyword].clone());
    }
    if schema["enum"].as_array().is_some_and(|values| values.iter().all(Value::is_string)) {
        simple.insert("enum".to_owned(), schema["enum"].clone());
    }
    if let Some(properties) = schema["properties"].as_object() {
        let properties = properties.iter().map(|(name, it)| (name.clone(), self::simple(it)));
        simple.insert("properties".to_owned(), Value::Object(properties.collect()));
    }
    if kind.is_some_and(|kind| kind == "array") {
        simple.insert("items".to_owned(), self::simple(&schema["items"]));
    }
    simple.into()
}
