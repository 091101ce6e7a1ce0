//! Finds the fields in a call's arguments that its Rust type would ignore.
//!
//! The type's schema names all its fields but aliases. Serde can't be asked for those, nor for what
//! it skips within a flattened struct or a tagged enum. So an alias is found by trial: the type takes
//! it or the field that it stands for, and not both.

use std::{
    collections::{BTreeSet, HashMap},
    panic::catch_unwind,
    sync::OnceLock,
};

use jsonschema::{Validator, ValidatorMap, error::ValidationErrorKind as Kind};
use percent_encoding::percent_decode_str;
use serde::de::DeserializeOwned;
use serde_json::{Value, json};

/// The model needs no more to see its mistake.
const MAX_REPORTED: usize = 5;
/// A trial reads all the arguments, so larger ones get fewer. Past that, an alias is unknown.
const MAX_TRIAL_BYTES: usize = 1 << 20;
const MIN_TRIALS: usize = 16;
/// How many `$ref`s and unions within each other are followed for one value.
const MAX_NESTING: u32 = 16;

/// The fields of a type, by the schema that was derived from it.
pub(super) struct Fields {
    schema: Value,
    /// A validator for each part of the schema. Only a union needs them.
    parts: OnceLock<Option<ValidatorMap>>,
    /// Whether the type takes a value.
    fits: fn(&Value) -> bool,
    /// If not, only the schema is left, and `fits` takes everything.
    has_type: bool,
}

pub(super) struct Reading {
    /// The arguments, with each alias replaced by the name that the schema knows.
    pub arguments: Value,
    /// What the model is told of the made-up fields.
    pub problems: Vec<String>,
}

/// A part of the schema.
#[derive(Clone)]
struct Part<'a> {
    pointer: String,
    schema: &'a Value,
}

struct Walk<'a> {
    fields: &'a Fields,
    reading: Reading,
    /// By the parts that describe an object and an alias in it, the field's name. Without this, a
    /// long list would be read again for each of its items.
    aliases: HashMap<(Vec<String>, String), &'a str>,
    /// How many more trials there may be.
    trials: usize,
}

impl Fields {
    pub(super) fn of<A: DeserializeOwned>(schema: Value) -> Self {
        // Only from text does an enum's variant take a list as a struct does.
        let fits = |value: &Value| {
            let text = value.to_string();
            catch_unwind(|| serde_json::from_str::<A>(&text).is_ok()).unwrap_or(false)
        };
        Self { schema, parts: OnceLock::new(), fits, has_type: true }
    }

    /// For a stored schema. Its type's aliases are unknown.
    pub(super) fn without_type(schema: Value) -> Self {
        Self { has_type: false, ..Self::of::<Value>(schema) }
    }

    /// The type must be known to take the arguments.
    pub(super) fn read(&self, arguments: &Value) -> Reading {
        let reading = Reading { arguments: arguments.clone(), problems: Vec::new() };
        let trials = (MAX_TRIAL_BYTES / arguments.to_string().len()).max(MIN_TRIALS);
        let mut walk = Walk { fields: self, reading, aliases: HashMap::new(), trials };
        walk.visit(&[self.root()], "");
        walk.reading
    }

    fn root(&self) -> Part<'_> {
        Part { pointer: "#".to_owned(), schema: &self.schema }
    }

    fn validator(&self, part: &Part<'_>) -> Option<&Validator> {
        let parts = self.parts.get_or_init(|| jsonschema::validator_map_for(&self.schema).ok());
        parts.as_ref()?.get(&part.pointer)
    }

    fn takes(&self, part: &Part<'_>, value: &Value) -> bool {
        self.validator(part).is_some_and(|it| it.is_valid(value))
    }

    /// The parts that describe `place` in any alternative of the unions on the way there.
    fn all_at(&self, place: &str) -> Vec<Part<'_>> {
        let mut parts = self.expand(&[self.root()], None, MAX_NESTING);
        for step in place.split('/').skip(1) {
            let step = step.replace("~1", "/").replace("~0", "~");
            let inner = parts.iter().filter_map(|part| {
                part.at(&["properties", &step])
                    .or_else(|| part.item(&step))
                    .or_else(|| part.entries())
            });
            parts = self.expand(&inner.collect::<Vec<_>>(), None, MAX_NESTING);
        }
        parts
    }

    /// The parts and all that they include. Of a union, that is the alternative which `value` is
    /// meant as, or with no value every alternative.
    fn expand<'a>(
        &'a self,
        parts: &[Part<'a>],
        value: Option<&Value>,
        nesting: u32,
    ) -> Vec<Part<'a>> {
        let mut all = parts.to_vec();
        let Some(nesting) = nesting.checked_sub(1) else { return all };
        for part in parts {
            let mut included = part.list("allOf");
            included.extend(self.target(part));
            for choices in [part.list("oneOf"), part.list("anyOf")] {
                match value {
                    Some(value) => included.extend(self.choose(choices, value)),
                    None => included.extend(choices),
                }
            }
            all.extend(self.expand(&included, value, nesting));
        }
        all
    }

    fn target(&self, part: &Part<'_>) -> Option<Part<'_>> {
        let pointer = percent_decode_str(part.schema["$ref"].as_str()?).decode_utf8().ok()?;
        let schema = self.schema.pointer(pointer.strip_prefix('#')?)?;
        Some(Part { pointer: pointer.into_owned(), schema })
    }

    /// The first that takes the value, as in serde. An alias can keep all from taking it, and then it
    /// is the nearest: by its tag, then by its own fields, then by those further down.
    fn choose<'a>(&self, choices: Vec<Part<'a>>, value: &Value) -> Option<Part<'a>> {
        if let Some(choice) = choices.iter().find(|choice| self.takes(choice, value)) {
            return Some(choice.clone());
        }
        choices.into_iter().min_by_key(|choice| {
            let (mut mismatched, mut missing, mut others) = (0, 0, 0);
            for error in self.validator(choice).into_iter().flat_map(|it| it.iter_errors(value)) {
                match (error.kind(), error.instance_path().to_string().matches('/').count()) {
                    (Kind::Type { .. } | Kind::Constant { .. } | Kind::Enum { .. }, 0 | 1) => {
                        mismatched += 1;
                    }
                    (Kind::Required { .. }, 0) => missing += 1,
                    _ => others += 1,
                }
            }
            (mismatched, missing, others)
        })
    }
}

impl<'a> Walk<'a> {
    fn visit(&mut self, parts: &[Part<'a>], place: &str) {
        if parts.is_empty() || self.reading.problems.len() >= MAX_REPORTED {
            return;
        }
        let has_fields = |value: &Value| value.is_object() || value.is_array();
        if self.value(place).is_object() {
            self.replace_aliases(parts, place);
        }
        let mut parts = self.describing(parts, place);
        self.add_passed_over(&mut parts, place);
        match self.value(place) {
            Value::Array(items) => {
                let inner: Vec<_> = (0..items.len()).filter(|&at| has_fields(&items[at])).collect();
                for index in inner {
                    let index = index.to_string();
                    let parts: Vec<_> = parts.iter().filter_map(|part| part.item(&index)).collect();
                    self.visit(&parts, &below(place, &index));
                }
            }
            Value::Object(fields) => {
                let inner = fields.iter().filter(|(_, value)| has_fields(value));
                let inner: Vec<_> = inner.map(|(key, _)| key.clone()).collect();
                self.report_unknown(&parts, place);
                for key in inner {
                    let named = parts.iter().filter_map(|part| part.at(&["properties", &key]));
                    let mut field: Vec<_> = named.collect();
                    if field.is_empty() {
                        field.extend(parts.iter().filter_map(Part::entries));
                    }
                    self.visit(&field, &below(place, &key));
                }
            }
            _ => {}
        }
    }

    fn value(&self, place: &str) -> &Value {
        self.reading.arguments.pointer(place).unwrap_or(&Value::Null)
    }

    fn describing(&self, parts: &[Part<'a>], place: &str) -> Vec<Part<'a>> {
        self.fields.expand(parts, Some(self.value(place)), MAX_NESTING)
    }

    /// The object's keys that none of the parts names.
    fn unnamed(&self, parts: &[Part<'a>], place: &str) -> Vec<String> {
        let names = names(parts);
        let keys = self.value(place).as_object().into_iter().flat_map(|fields| fields.keys());
        keys.filter(|key| !names.contains(key.as_str())).cloned().collect()
    }

    /// A type can refuse what its schema takes, such as text that is no address, and serde then goes
    /// on to a later alternative. That shows when it reads a field which only that one has.
    fn add_passed_over(&mut self, parts: &mut Vec<Part<'a>>, place: &str) {
        let (fields, unnamed) = (self.fields, self.unnamed(parts, place));
        if unnamed.is_empty() {
            return;
        }
        let all = fields.all_at(place);
        for key in unnamed {
            let has_key = |part: &&Part<'a>| part.at(&["properties", &key]).is_some();
            let other = all.iter().filter(has_key).find(|it| fields.takes(it, self.value(place)));
            if let Some(other) = other
                && !parts.iter().any(|part| has_key(&part))
                && (!fields.has_type || self.is_read(place, &key))
            {
                parts.push(other.clone());
            }
        }
    }

    /// Whether the type minds what the field holds.
    fn is_read(&mut self, place: &str, key: &str) -> bool {
        [None, Some(json!(true)), Some(json!([[]]))].into_iter().any(|other| {
            let Some(left) = self.trials.checked_sub(1) else { return false };
            self.trials = left;
            let value = self.set(place, key, other);
            let fits = (self.fields.fits)(&self.reading.arguments);
            self.set(place, key, value);
            !fits
        })
    }

    fn replace_aliases(&mut self, parts: &[Part<'a>], place: &str) {
        let chosen = self.describing(parts, place);
        let unnamed = self.unnamed(&chosen, place);
        if unnamed.is_empty() {
            return;
        }
        let candidates = names(&self.fields.expand(parts, None, MAX_NESTING));
        let pointers: Vec<_> = chosen.into_iter().map(|part| part.pointer).collect();
        for key in unnamed {
            let known = self.aliases.get(&(pointers.clone(), key.clone())).copied();
            let mut names = candidates.iter().copied();
            match known.or_else(|| names.find(|name| self.is_alias(place, &key, name))) {
                Some(name) if self.value(place).get(name).is_none() => {
                    let value = self.set(place, &key, None);
                    self.set(place, name, value);
                    self.aliases.insert((pointers.clone(), key), name);
                }
                _ => {}
            }
        }
    }

    fn is_alias(&mut self, place: &str, key: &str, name: &str) -> bool {
        if self.trials == 0 || self.value(place).get(name).is_some() {
            return false;
        }
        self.trials -= 1;
        let value = self.value(place).get(key).cloned();
        self.set(place, name, value);
        let mut is_alias = false;
        if !(self.fields.fits)(&self.reading.arguments) {
            let value = self.set(place, key, None);
            is_alias = (self.fields.fits)(&self.reading.arguments);
            self.set(place, key, value);
        }
        self.set(place, name, None);
        is_alias
    }

    /// Sets or removes a field of the object at `place`, and returns what it was.
    fn set(&mut self, place: &str, key: &str, value: Option<Value>) -> Option<Value> {
        let fields = self.reading.arguments.pointer_mut(place)?.as_object_mut()?;
        match value {
            Some(value) => fields.insert(key.to_owned(), value),
            None => fields.remove(key),
        }
    }

    fn report_unknown(&mut self, parts: &[Part<'a>], place: &str) {
        let (unknown, names) = (self.unnamed(parts, place), names(parts));
        if unknown.is_empty()
            || parts.iter().any(|part| part.entries().is_some())
            || names.is_empty() && !self.is_empty_struct(parts, place)
        {
            return;
        }
        let known = match names.is_empty() {
            true => "there are none".to_owned(),
            false => format!("the fields are {}", Vec::from_iter(names).join(", ")),
        };
        let room = MAX_REPORTED.saturating_sub(self.reading.problems.len());
        let problem = |key: &String| format!("{}: no such field ({known})", below(place, key));
        self.reading.problems.extend(unknown.iter().take(room).map(problem));
    }

    /// A struct with no fields has the schema that people also write for any object. Unlike a map it
    /// takes `[]`, and unlike a `Value` it takes no `true`.
    fn is_empty_struct(&mut self, parts: &[Part<'a>], place: &str) -> bool {
        let is_object = |kind: &Value| {
            kind == "object" || kind.as_array().is_some_and(|all| all.contains(&json!("object")))
        };
        let mut fits_with = |other: Value| {
            let Some(value) = self.reading.arguments.pointer_mut(place) else { return false };
            let value = std::mem::replace(value, other);
            let fits = (self.fields.fits)(&self.reading.arguments);
            if let Some(other) = self.reading.arguments.pointer_mut(place) {
                *other = value;
            }
            fits
        };
        parts.iter().any(|part| is_object(&part.schema["type"]))
            && fits_with(json!([]))
            && !fits_with(json!(true))
    }
}

impl<'a> Part<'a> {
    fn at(&self, path: &[&str]) -> Option<Self> {
        let pointer = path.iter().fold(String::new(), |pointer, step| below(&pointer, step));
        Some(Self {
            schema: self.schema.pointer(&pointer)?,
            pointer: self.pointer.clone() + &pointer,
        })
    }

    fn list(&self, keyword: &str) -> Vec<Self> {
        let length = self.schema[keyword].as_array().map_or(0, Vec::len);
        (0..length).filter_map(|index| self.at(&[keyword, &index.to_string()])).collect()
    }

    fn item(&self, index: &str) -> Option<Self> {
        self.at(&["prefixItems", index]).or_else(|| self.at(&["items"]))
    }

    /// The schema of its values, if it is a map's.
    fn entries(&self) -> Option<Self> {
        let pattern =
            self.schema["patternProperties"].as_object().and_then(|all| all.keys().next());
        let of_any = |keyword| self.at(&[keyword]).filter(|part| *part.schema != false);
        (pattern.and_then(|pattern| self.at(&["patternProperties", pattern])))
            .or_else(|| of_any("additionalProperties"))
            .or_else(|| of_any("unevaluatedProperties"))
    }
}

fn names<'a>(parts: &[Part<'a>]) -> BTreeSet<&'a str> {
    let fields = parts.iter().filter_map(|part| part.schema["properties"].as_object());
    fields.flat_map(|fields| fields.keys().map(String::as_str)).collect()
}

/// A JSON pointer that is one step longer.
fn below(pointer: &str, step: &str) -> String {
    format!("{pointer}/{}", step.replace('~', "~0").replace('/', "~1"))
}
