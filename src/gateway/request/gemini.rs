//! Shows a request to Gemini in the shape of Anthropic's messages, so that every repair applies to it.
//!
//! [`close`] undoes [`open`] byte for byte. It also takes what a repair has added in that shape.
//! A value that is lifted out of a nested object leaves `null` behind, which keeps its place.

use std::{collections::HashMap, mem};

use serde_json::Value;

use super::json::Json;
use crate::{
    gateway::reply::UNSENT_ID,
    letta::protocol::mark::{Directive, GATEWAY_TOOL},
};

/// Fields that are lifted: the object that each is in, its name there, and its name in the view.
type Lifted = [(&'static str, &'static str, &'static str)];

const OF_REQUEST: &Lifted = &[
    ("systemInstruction", "parts", "system"),
    ("generationConfig", "maxOutputTokens", "max_tokens"),
    ("generationConfig", "temperature", "temperature"),
    ("generationConfig", "topP", "top_p"),
    ("generationConfig", "thinkingConfig", "thinkingConfig"),
];
const OF_CALL: &Lifted = &[
    ("functionCall", "id", "id"),
    ("functionCall", "name", "name"),
    ("functionCall", "args", "input"),
];
const OF_RESULT: &Lifted = &[
    ("functionResponse", "id", "tool_use_id"),
    ("functionResponse", "name", "name"),
    ("functionResponse", "response", "response"),
    ("functionResponse", "parts", "pictures"),
];

pub(super) fn open(request: &mut Json<'_>) {
    lift(request, OF_REQUEST);
    each(request, "system", open_part);
    rename(request, "contents", "messages");
    // Letta sends older models no ids, and results in the order of their calls.
    let (mut calls, mut results) = (0, 0);
    each(request, "messages", |message| {
        rename(message, "parts", "content");
        if message.is("role", &["model"]) {
            message.set("role", "assistant");
            results = calls;
        }
        each(message, "content", |part| {
            open_part(part);
            let (field, count) = match part.text("type").as_deref() {
                Some("tool_use") => ("id", &mut calls),
                Some("tool_result") => ("tool_use_id", &mut results),
                _ => return,
            };
            if part.get(field).is_none() {
                part.set(field, format!("{UNSENT_ID}{count}"));
            }
            *count += 1;
        });
    });

    let mut tools = Vec::new();
    each(request, "tools", |group| match group.remove("functionDeclarations") {
        Some(Json::Array(declarations)) => tools.extend(declarations),
        _ => tools.push(take(group)),
    });
    if !tools.is_empty() {
        request.put("tools", Json::Array(tools));
    }
    each(request, "tools", |tool| rename(tool, "parametersJsonSchema", "parameters"));
}

pub(super) fn close(request: &mut Json<'_>) {
    each(request, "tools", |tool| rename(tool, "parameters", "parametersJsonSchema"));
    if let Some(tools) = request.items_mut("tools") {
        let declarations: Vec<_> =
            tools.extract_if(.., |tool| tool.get("name").is_some()).collect();
        if !declarations.is_empty() {
            tools.insert(0, object("functionDeclarations", Json::Array(declarations)));
        }
    } else {
        request.remove("toolConfig");
    }

    let mut names = HashMap::new();
    each(request, "messages", |message| {
        if message.is("role", &["assistant"]) {
            message.set("role", "model");
        }
        into_parts(message, "content");
        each(message, "content", |part| {
            name_result(part, &mut names);
            close_part(part);
        });
        rename(message, "content", "parts");
    });
    rename(request, "messages", "contents");
    into_parts(request, "system");
    each(request, "system", close_part);
    lower(request, OF_REQUEST);
}

/// Letta sends Gemini no sampling parameters, though all of its models take them.
pub(super) fn add_sampling(request: &mut Json<'_>, directive: &Directive) {
    for (field, value) in [("temperature", directive.temperature), ("top_p", directive.top_p)] {
        if let (Some(value), None) = (value, request.get(field)) {
            request.set(field, value);
        }
    }
}

fn open_part(part: &mut Json<'_>) {
    let kind = if part.get("functionCall").is_some() {
        lift(part, OF_CALL);
        "tool_use"
    } else if part.get("functionResponse").is_some() {
        open_result(part);
        "tool_result"
    } else if part.get("inlineData").is_some() {
        rename(part, "inlineData", "source");
        "image"
    } else if part.read("thought") == Some(true) {
        rename(part, "text", "thinking");
        rename(part, "thoughtSignature", "signature");
        "thinking"
    } else if part.get("text").is_some() {
        "text"
    } else {
        return;
    };
    part.set("type", kind);
}

fn close_part(part: &mut Json<'_>) {
    match part.text("type").as_deref() {
        Some("tool_use") => {
            drop_unsent_id(part, "id");
            lower(part, OF_CALL);
        }
        Some("tool_result") => close_result(part),
        Some("image") => rename(part, "source", "inlineData"),
        Some("thinking") => {
            rename(part, "thinking", "text");
            rename(part, "signature", "thoughtSignature");
        }
        _ => {}
    }
    part.remove("type");
}

/// Letta's results are a text under `output` or `error`, and pictures beside it.
fn open_result(result: &mut Json<'_>) {
    lift(result, OF_RESULT);
    let Some(response) = result.get_mut("response").map(opened) else { return };
    let Json::Object(fields) = response else { return };
    let (is_error, text) = match fields.as_mut_slice() {
        [(name, text)] if matches!(name.as_str(), "output" | "error") && is_text(text) => {
            (name == "error", take(text))
        }
        _ => return,
    };
    result.remove("response");
    result.set("is_error", is_error);
    let content = match result.get_mut("pictures").map(opened) {
        Some(Json::Array(pictures)) if !pictures.is_empty() => {
            let parts = [object("text", text)].into_iter().chain(mem::take(pictures)).collect();
            result.remove("pictures");
            Json::Array(parts)
        }
        _ => text,
    };
    result.put("content", content);
    each(result, "content", open_part);
}

fn close_result(result: &mut Json<'_>) {
    each(result, "content", close_part);
    let field = if result.read("is_error") == Some(true) { "error" } else { "output" };
    result.remove("is_error");
    match result.remove("content") {
        Some(Json::Array(parts)) => {
            let (mut texts, pictures): (Vec<_>, Vec<_>) =
                parts.into_iter().partition(|part| part.get("text").is_some());
            let only = match texts.as_mut_slice() {
                [only] => only.remove("text"),
                _ => None,
            };
            let text = only.unwrap_or_else(|| {
                let texts: Vec<_> = texts.iter().filter_map(|part| part.text("text")).collect();
                Json::New(texts.join("\n").into())
            });
            result.put("response", object(field, text));
            if !pictures.is_empty() {
                result.put("pictures", Json::Array(pictures));
            }
        }
        Some(text) => result.put("response", object(field, text)),
        None => {}
    }
    drop_unsent_id(result, "tool_use_id");
    lower(result, OF_RESULT);
}

/// Gemini wants a result under its call's name, which a repair may have changed.
fn name_result(part: &mut Json<'_>, names: &mut HashMap<String, String>) {
    if part.is("type", &["tool_use"]) {
        names.extend(part.text("id").zip(part.text("name")));
    } else if let Some(id) = part.text("tool_use_id")
        && part.text("name").is_none_or(|name| name == GATEWAY_TOOL)
    {
        part.set("name", names.get(&id).map_or("unknown", String::as_str));
    }
}

fn drop_unsent_id(part: &mut Json<'_>, field: &str) {
    if part.text(field).is_some_and(|id| id.starts_with(UNSENT_ID)) {
        part.remove(field);
    }
}

/// Gemini takes no bare text in place of a list of parts.
fn into_parts(holder: &mut Json<'_>, field: &str) {
    if let Some(text) = holder.get_mut(field).filter(|value| is_text(value)) {
        *text = Json::Array(vec![object("text", take(text))]);
    }
}

fn lift(outer: &mut Json<'_>, fields: &Lifted) {
    for (inner, name, lifted) in fields {
        if let Some(value) = outer.get_mut(inner).and_then(|inner| opened(inner).get_mut(name)) {
            let value = take(value);
            outer.put(lifted, value);
        }
    }
}

fn lower(outer: &mut Json<'_>, fields: &Lifted) {
    for (inner, name, lifted) in fields {
        match (outer.remove(lifted), outer.get_mut(inner)) {
            (Some(value), Some(inner)) => opened(inner).put(name, value),
            (Some(value), None) => outer.put(inner, object(name, value)),
            (None, Some(inner)) => drop(inner.remove(name)),
            (None, None) => {}
        }
    }
}

fn rename(holder: &mut Json<'_>, old: &str, new: &str) {
    if let Json::Object(fields) = holder {
        fields.iter_mut().filter(|(name, _)| name == old).for_each(|field| field.0 = new.into());
    }
}

/// Visits the items of the list in a field.
fn each<'a>(holder: &mut Json<'a>, field: &str, visit: impl FnMut(&mut Json<'a>)) {
    if let Some(Json::Array(items)) = holder.get_mut(field).map(opened) {
        items.iter_mut().map(opened).for_each(visit);
    }
}

/// Opens one more level of a value that is unopened or that a repair made.
fn opened<'a, 'b>(json: &'b mut Json<'a>) -> &'b mut Json<'a> {
    *json = match take(json) {
        Json::Raw(raw) => Json::open(raw, 1),
        Json::New(Value::Array(items)) => Json::Array(items.into_iter().map(Json::New).collect()),
        Json::New(Value::Object(fields)) => {
            Json::Object(fields.into_iter().map(|(name, value)| (name, Json::New(value))).collect())
        }
        other => other,
    };
    json
}

fn is_text(json: &Json<'_>) -> bool {
    match json {
        Json::Raw(raw) => raw.get().starts_with('"'),
        Json::New(value) => value.is_string(),
        _ => false,
    }
}

fn take<'a>(json: &mut Json<'a>) -> Json<'a> {
    mem::replace(json, Json::New(Value::Null))
}

fn object<'a>(name: &str, value: Json<'a>) -> Json<'a> {
    Json::Object(vec![(name.to_owned(), value)])
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    const REQUEST: &str = r#"{"contents":[{"parts":[{"text":"Pay \ud83d"},{"inlineData":{"data":"AA==","mimeType":"image/png"}}],"role":"user"},{"parts":[{"text":"Hm","thought":true,"thoughtSignature":"c2ln"},{"functionCall":{"name":"pay","args":{"z":1.50,"a":[1e21]}},"thoughtSignature":"c2ln"},{"functionCall":{"args":{},"id":"b","name":"look"}}],"role":"model"},{"parts":[{"functionResponse":{"name":"pay","response":{"error":"No\/"}}},{"functionResponse":{"name":"look","response":{"output":"This"},"parts":[{"inlineData":{"data":"AA=="}}],"id":"b"}},{"functionResponse":{"name":"new","response":{"a":1,"b":2}}},{"fileData":{}}],"role":"user"}],"systemInstruction":{"parts":[{"text":"Be brief"}],"role":"user"},"tools":[{"functionDeclarations":[{"name":"pay","parametersJsonSchema":{"z":1,"a":2}}]},{"googleSearch":{}}],"toolConfig":{},"generationConfig":{"temperature":0.50,"maxOutputTokens":9,"thinkingConfig":{}}}"#;

    fn view(body: &str) -> Json<'_> {
        let mut request = Json::open(serde_json::from_str(body).unwrap(), 6);
        open(&mut request);
        request
    }

    fn written(mut request: Json<'_>) -> String {
        close(&mut request);
        serde_json::to_string(&request).unwrap()
    }

    #[test]
    fn the_view_has_the_common_shape_and_is_undone_byte_for_byte() {
        let request = view(REQUEST);
        let parts = request.items("messages").iter().flat_map(|message| message.items("content"));
        let kinds: Vec<_> = parts.filter_map(|part| part.text("type")).collect();
        let expected = "text image thinking tool_use tool_use tool_result tool_result tool_result";
        assert_eq!(kinds.join(" "), expected);
        let [_, step, results] = request.items("messages") else { panic!() };
        assert_eq!(
            step.items("content")[1].text("id"),
            results.items("content")[0].text("tool_use_id")
        );
        assert_eq!(request.read("max_tokens"), Some(9));
        assert_eq!(written(request), REQUEST);
    }

    #[test]
    fn what_a_repair_adds_is_written_in_geminis_shape() {
        let mut request = view(r#"{"contents":[],"tools":[],"toolConfig":{}}"#);
        let call = json!({"type": "tool_use", "id": "a", "name": "pay", "input": {}});
        let texts = ["One", "Two"].map(|text| json!({"type": "text", "text": text}));
        let result = json!({"type": "tool_result", "tool_use_id": "a", "content": texts});
        let messages = json!([
            {"role": "user", "content": "Hi"},
            {"role": "assistant", "content": [call]},
            {"role": "user", "content": [result]},
        ]);
        request.set("messages", messages);
        request.set("top_p", 0.5);
        request.remove("tools");

        let result = json!({"id": "a", "name": "pay", "response": {"output": "One\nTwo"}});
        let expected = json!({"generationConfig": {"topP": 0.5}, "contents": [
            {"role": "user", "parts": [{"text": "Hi"}]},
            {"role": "model", "parts": [{"functionCall": {"id": "a", "name": "pay", "args": {}}}]},
            {"role": "user", "parts": [{"functionResponse": result}]},
        ]});
        assert_eq!(serde_json::from_str::<Value>(&written(request)).unwrap(), expected);
    }
}
