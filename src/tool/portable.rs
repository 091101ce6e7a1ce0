//! Rewrites a schema into a form that every provider takes.
//!
//! This is only what the model is shown. Arguments are still checked against the schema itself.

use std::collections::HashSet;

use schemars::transform::{RecursiveTransform, ReplaceBoolSchemas, Transform};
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
        let mut json = modern(schema);
        // Some servers can't read the schema `true`, which is what `serde_json::Value` has.
        if let Ok(schema) = <&mut schemars::Schema>::try_from(&mut json) {
            let mut replace = ReplaceBoolSchemas::default();
            replace.skip_additional_properties = true;
            replace.transform(schema);
        }
        let forms = flatten_root(&mut json);
        each_part(&mut json, spell_out);
        Self { json, forms }
    }

    /// The keywords that its `$ref`s point into.
    pub(crate) fn definitions(&self) -> Map<String, Value> {
        let present = |keyword: &str| Some((keyword.to_owned(), self.json.get(keyword)?.clone()));
        ["$defs", "definitions"].into_iter().filter_map(present).collect()
    }
}

/// Hosted providers take only an object with its fields at the root. Returns a union's forms.
fn flatten_root(json: &mut Value) -> Option<String> {
    const COMBINERS: [&str; 4] = ["oneOf", "anyOf", "allOf", "$ref"];
    let is_combined = COMBINERS.iter().any(|keyword| !json[keyword].is_null());
    let shape = is_combined.then(|| Shape::of(json, json, MAX_NESTING));
    let root = json.as_object_mut()?;
    root.retain(|keyword, _| {
        !COMBINERS.contains(&keyword.as_str()) && !["enum", "const", "not"].contains(&&**keyword)
    });
    let Shape { fields, required, forms } = shape?;
    root.insert("properties".to_owned(), fields.into());
    root.insert("required".to_owned(), required.into());
    (forms.len() > 1).then(|| format!("The arguments are one of: {}", forms.join("; ")))
}

fn each_part(json: &mut Value, rewrite: fn(&mut Map<String, Value>)) {
    if let Ok(schema) = <&mut schemars::Schema>::try_from(json) {
        let rewrite =
            |part: &mut schemars::Schema| part.as_object_mut().into_iter().for_each(rewrite);
        RecursiveTransform(rewrite).transform(schema);
    }
}

/// The schema in draft 2020-12, which is all that Anthropic takes.
pub(super) fn modern(schema: &Value) -> Value {
    let mut json = schema.clone();
    each_part(&mut json, |part| {
        // Generators write `null` for a list or an object that they have nothing to put in.
        part.retain(|keyword, value| {
            !value.is_null() || keyword == "const" || keyword == "default"
        });
        part.remove("$schema");
        if part.get("$id").and_then(Value::as_str).is_some_and(|id| id.starts_with("#/")) {
            part.remove("$id");
        }
        for (flag, bound) in [("exclusiveMinimum", "minimum"), ("exclusiveMaximum", "maximum")] {
            if let Some(is_exclusive) = part.get(flag).and_then(Value::as_bool) {
                part.remove(flag);
                let bound = if is_exclusive { part.remove(bound) } else { None };
                part.extend(bound.map(|bound| (flag.to_owned(), bound)));
            }
        }
        modernise_tuple(part);
        modernise_required(part);
    });
    json
}

fn modernise_tuple(part: &mut Map<String, Value>) {
    if let Some(first) = part.get("items").and_then(Value::as_array).cloned() {
        part.remove("items");
        part.extend((!first.is_empty()).then(|| ("prefixItems".to_owned(), first.into())));
        let rest = part.remove("additionalItems");
        part.extend(rest.map(|rest| ("items".to_owned(), rest)));
    }
    if let Some(Value::String(target)) = part.get_mut("$ref") {
        let mut steps: Vec<_> = target.split('/').collect();
        for index in 1..steps.len() {
            match steps[index - 1..=index] {
                ["items", position] if position.parse::<usize>().is_ok() => {
                    steps[index - 1] = "prefixItems";
                }
                [parent, "additionalItems"] if parent != "properties" => steps[index] = "items",
                _ => {}
            }
        }
        *target = steps.join("/");
    }
}

/// Draft 3 has `required` as a flag on each field. No draft lets the list have a name twice.
fn modernise_required(part: &mut Map<String, Value>) {
    let mut names = match part.get("required") {
        Some(Value::Array(names)) => names.clone(),
        None | Some(Value::Bool(_)) => Vec::new(),
        Some(_) => return,
    };
    if part.get("required").is_some_and(Value::is_boolean) {
        part.remove("required");
    }
    let fields = part.get("properties").and_then(Value::as_object).into_iter().flatten();
    names
        .extend(fields.filter(|(_, field)| field["required"] == true).map(|(name, _)| json!(name)));
    let mut seen = HashSet::new();
    names.retain(|name| seen.insert(name.clone()));
    if !names.is_empty() {
        part.insert("required".to_owned(), names.into());
    }
}

/// Says what JSON Schema lets go without saying, and OpenAI or Gemini doesn't.
fn spell_out(part: &mut Map<String, Value>) {
    let is = |kind: &str| {
        part.get("type").is_some_and(|its| its == kind || items(its).contains(&json!(kind)))
    };
    let (is_array, is_object) = (is("array"), is("object"));
    if is_array && !part.contains_key("items") {
        let rest = part.get("unevaluatedItems").filter(|rest| rest.is_object()).cloned();
        part.insert("items".to_owned(), rest.unwrap_or_else(|| json!({})));
    }
    if let Some(word) = part.get("const").filter(|word| word.is_string()).cloned() {
        part.remove("const");
        part.entry("type").or_insert_with(|| "string".into());
        part.insert("enum".to_owned(), json!([word]));
    }
    // Naming a field takes it out of `additionalProperties`, so it gets that schema.
    let other = part.get("additionalProperties").filter(|other| other.is_object()).cloned();
    let required = part.get("required").map(items).unwrap_or_default().to_vec();
    if is_object
        && !required.is_empty()
        && !part.contains_key("patternProperties")
        && let Value::Object(fields) = part.entry("properties").or_insert_with(|| json!({}))
    {
        for name in required.iter().filter_map(Value::as_str) {
            fields.entry(name).or_insert_with(|| other.clone().unwrap_or_else(|| json!({})));
        }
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
