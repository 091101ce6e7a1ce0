//! Rewrites a schema into a form that every provider takes.
//!
//! This is only what the model is shown. Arguments are still checked against the schema itself.

use schemars::transform::{ReplaceBoolSchemas, Transform};
use serde_json::{Map, Value, json};

const UNIONS: [&str; 2] = ["oneOf", "anyOf"];
/// How deep unions within unions are followed, which also ends a circle of `$ref`s.
const MAX_NESTING: u32 = 8;

#[derive(Debug)]
pub(crate) struct Portable {
    pub json: Value,
    /// For a union: which fields go together, in words, since the schema no longer says so.
    pub forms: Option<String>,
}

/// The fields of an object schema, with those of all its alternatives.
#[derive(Default)]
struct Shape {
    fields: Map<String, Value>,
    required: Vec<Value>,
    forms: Vec<String>,
}

impl Portable {
    pub(super) fn of(schema: &Value) -> Self {
        let mut json = schema.clone();
        // Some servers can't read the schema `true`, which is what `serde_json::Value` has.
        if let Ok(schema) = <&mut schemars::Schema>::try_from(&mut json) {
            let mut replace = ReplaceBoolSchemas::default();
            replace.skip_additional_properties = true;
            replace.transform(schema);
        }
        // Hosted providers refuse these at the root.
        let combiners = ["oneOf", "anyOf", "allOf"];
        if combiners.iter().all(|keyword| json[keyword].is_null()) {
            return Self { json, forms: None };
        }
        let Shape { fields, required, forms } = Shape::of(&json, &json, MAX_NESTING);
        if let Some(root) = json.as_object_mut() {
            root.retain(|keyword, _| !combiners.contains(&keyword.as_str()));
            root.insert("properties".to_owned(), fields.into());
            root.insert("required".to_owned(), required.into());
        }
        let forms =
            (forms.len() > 1).then(|| format!("The arguments are one of: {}", forms.join("; ")));
        Self { json, forms }
    }

    /// The keywords that its `$ref`s point into.
    pub(crate) fn definitions(&self) -> Map<String, Value> {
        let present = |keyword: &str| Some((keyword.to_owned(), self.json.get(keyword)?.clone()));
        ["$defs", "definitions"].into_iter().filter_map(present).collect()
    }
}

impl Shape {
    fn of(schema: &Value, root: &Value, nesting: u32) -> Self {
        let mut shape = Self {
            fields: schema["properties"].as_object().cloned().unwrap_or_default(),
            required: items(&schema["required"]).to_vec(),
            forms: Vec::new(),
        };
        let Some(nesting) = nesting.checked_sub(1) else { return shape };
        let target = schema["$ref"].as_str().and_then(|to| root.pointer(to.strip_prefix('#')?));
        for part in items(&schema["allOf"]).iter().chain(target) {
            let part = Self::of(part, root, nesting);
            shape.add(part.fields, part.required, part.forms);
        }
        for union in UNIONS {
            // Arguments are an object, so no other alternative can be chosen.
            let is_object =
                |choice: &&Value| choice["type"].is_null() || choice["type"] == "object";
            let choices = items(&schema[union]).iter().filter(is_object);
            let choices: Vec<_> =
                choices.map(|choice| (Self::of(choice, root, nesting), choice)).collect();
            let mut always =
                choices.first().map(|(first, _)| first.required.clone()).unwrap_or_default();
            always.retain(|name| choices.iter().all(|(choice, _)| choice.required.contains(name)));
            for (choice, schema) in choices {
                let forms = if choice.forms.is_empty() {
                    vec![choice.describe(schema)]
                } else {
                    choice.forms
                };
                shape.add(choice.fields, always.clone(), forms);
            }
        }
        shape
    }

    fn add(&mut self, fields: Map<String, Value>, required: Vec<Value>, forms: Vec<String>) {
        for (name, schema) in fields {
            let merged = match self.fields.remove(&name) {
                Some(known) => either(known, schema),
                None => schema,
            };
            self.fields.insert(name, merged);
        }
        for name in required {
            if !self.required.contains(&name) {
                self.required.push(name);
            }
        }
        self.forms.extend(forms);
    }

    /// Such as `{kind: "card", last4, note?} (Pay by card)`.
    fn describe(&self, schema: &Value) -> String {
        let mut names: Vec<&str> = self.required.iter().filter_map(Value::as_str).collect();
        let required = names.len();
        names.extend(
            self.fields
                .keys()
                .map(String::as_str)
                .filter(|name| !self.required.contains(&json!(name))),
        );
        let field = |(position, name): (usize, &&str)| match self
            .fields
            .get(*name)
            .and_then(|field| field.get("const"))
        {
            Some(value) => format!("{name}: {value}"),
            None if position < required => (*name).to_owned(),
            None => format!("{name}?"),
        };
        let fields: Vec<_> = names.iter().enumerate().map(field).collect();
        let purpose = schema["description"].as_str().map(|text| format!(" ({text})"));
        format!("{{{}}}{}", fields.join(", "), purpose.unwrap_or_default())
    }
}

/// A schema that takes what either does. A tag's constants become one `enum`.
fn either(a: Value, b: Value) -> Value {
    if a == b {
        return a;
    }
    if let (Some(first), Some(second)) = (words(&a), words(&b)) {
        let new = second.into_iter().filter(|word| !first.contains(word));
        return json!({"type": "string", "enum": first.iter().copied().chain(new).collect::<Vec<_>>()});
    }
    let is_bare_union = a.as_object().is_some_and(|keywords| keywords.keys().eq(["anyOf"]));
    let mut choices = if is_bare_union { items(&a["anyOf"]).to_vec() } else { vec![a] };
    if !choices.contains(&b) {
        choices.push(b);
    }
    json!({"anyOf": choices})
}

/// The strings that a schema takes, if it takes nothing else.
fn words(schema: &Value) -> Option<Vec<&str>> {
    match schema["const"].as_str() {
        Some(word) => Some(vec![word]),
        None => schema["enum"].as_array()?.iter().map(Value::as_str).collect(),
    }
}

fn items(list: &Value) -> &[Value] {
    list.as_array().map_or(&[], Vec::as_slice)
}

/// Gives each unit variant of an enum at the root the form `{"Variant": null}`. Arguments must be
/// an object, and serde reads that form too.
pub(super) fn name_unit_variants(schema: &mut Value) {
    let as_objects = |choice: &Value| {
        let object = |word: &str| {
            let mut object = json!({
                "type": "object",
                "properties": {word: {"type": "null"}},
                "required": [word],
                "additionalProperties": false,
            });
            if let Some(purpose) = choice.get("description") {
                object["description"] = purpose.clone();
            }
            object
        };
        Some(words(choice)?.into_iter().map(object).collect::<Vec<_>>())
    };
    if let Some(variants) = as_objects(schema) {
        *schema = json!({"oneOf": variants});
    } else if let Some(Value::Array(choices)) = schema.get_mut("oneOf") {
        let named =
            choices.iter().flat_map(|choice| as_objects(choice).unwrap_or(vec![choice.clone()]));
        *choices = named.collect();
    }
}
