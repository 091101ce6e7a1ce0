//! A tool's result as text and images.

use std::collections::HashSet;

use rmcp::model::{CallToolResult, ContentBlock, ResourceContents};
use serde_json::Value;

use crate::util::image::Image;

/// A text of the structured result that is this long, and is in a part too, isn't shown twice.
const LONG_TEXT: usize = 200;

pub(super) struct Output {
    pub text: String,
    pub images: Vec<Image>,
    pub is_error: bool,
}

impl Output {
    /// Each part becomes a line. What a model can't take is named, so that it isn't silently lost.
    pub(super) fn read(result: CallToolResult) -> Self {
        let structured = result.structured_content.and_then(|it| news(it, &result.content));
        let mut images = Vec::new();
        let mut image = |base64: &str| match Image::from_base64(base64) {
            Ok(image) => {
                images.push(image);
                format!("[image {}]", images.len())
            }
            Err(error) => format!("[an image was left out: {error}]"),
        };
        let line = |part| match part {
            ContentBlock::Text(part) => part.text,
            ContentBlock::Image(part) => image(&part.data),
            ContentBlock::Audio(part) => format!("[audio was left out: {}]", part.mime_type),
            ContentBlock::ResourceLink(link) => format!("[link to {}: {}]", link.name, link.uri),
            ContentBlock::Resource(part) => {
                match part.resource {
                    ResourceContents::TextResourceContents { uri, text, .. } => {
                        format!("[resource {uri}]\n{text}")
                    }
                    ResourceContents::BlobResourceContents {
                        mime_type: Some(kind), blob, ..
                    } if kind.starts_with("image/") => image(&blob),
                    ResourceContents::BlobResourceContents { uri, .. } => {
                        format!("[a binary resource was left out: {uri}]")
                    }
                    _ => "[a resource was left out]".to_owned(),
                }
            }
            _ => "[a part of an unknown kind was left out]".to_owned(),
        };
        let mut lines: Vec<_> = result.content.into_iter().map(line).collect();
        if let Some(structured) = structured {
            lines.retain(|line| !line.trim().is_empty());
            lines.push(structured.to_string());
        }
        Self { text: lines.join("\n"), images, is_error: result.is_error == Some(true) }
    }
}

/// The structured result, unless it only repeats the parts, as the protocol asks servers to.
fn news(mut structured: Value, parts: &[ContentBlock]) -> Option<Value> {
    let parts: Vec<_> = parts.iter().filter_map(|part| serde_json::to_value(part).ok()).collect();
    let texts: Vec<_> = parts.iter().filter_map(payload).collect();
    let parsed: Vec<Value> =
        texts.iter().filter_map(|text| serde_json::from_str(text).ok()).collect();
    let texts: HashSet<_> = texts.into_iter().collect();
    let is_said = |value: &Value| {
        let of_part = || payload(value).filter(|_| value["type"].is_string());
        value.as_str().or_else(of_part).is_some_and(|text| texts.contains(text))
            || parsed.iter().take(1).any(|first| first == value)
    };
    // The SDKs put a value that is no object into one, and give each item of a list its own part.
    let inner = match structured.as_object().filter(|fields| fields.len() == 1) {
        Some(fields) => fields.get("result").or(fields.get("content")).unwrap_or(&structured),
        None => &structured,
    };
    let is_listed = |items: &Vec<Value>| *items == parsed || items.iter().all(is_said);
    let is_repeat = parsed.contains(&structured)
        || is_said(inner)
        || inner.as_array().is_some_and(|items| !items.is_empty() && is_listed(items))
        || structured.as_object().is_some_and(|fields| fields.is_empty());
    if structured.is_null() || is_repeat && !parts.is_empty() {
        return None;
    }
    shorten(&mut structured, &texts);
    Some(structured)
}

/// A part's text, or its bytes in base64.
fn payload(part: &Value) -> Option<&str> {
    let places = ["/text", "/data", "/resource/text", "/resource/blob"];
    places.iter().find_map(|place| part.pointer(place)?.as_str())
}

fn shorten(value: &mut Value, said: &HashSet<&str>) {
    match value {
        Value::String(text) if text.len() >= LONG_TEXT && said.contains(text.as_str()) => {
            "[as above]".clone_into(text);
        }
        Value::Array(items) => items.iter_mut().for_each(|item| shorten(item, said)),
        Value::Object(fields) => fields.values_mut().for_each(|field| shorten(field, said)),
        _ => {}
    }
}
