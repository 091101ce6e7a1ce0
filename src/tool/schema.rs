//! The JSON Schema of a tool's arguments, or of a typed result.

use std::{
    fmt,
    panic::{AssertUnwindSafe, catch_unwind},
    sync::Arc,
};

use jsonschema::{ValidationError, error::ValidationErrorKind};
use schemars::{JsonSchema, generate::SchemaSettings};
use serde::de::DeserializeOwned;
use serde_json::{Value, json};

use super::{
    fields::Fields,
    portable::{self, Portable},
};
use crate::types::nesting::{MAX_DEPTH, depth};

/// A compiled schema for a JSON object.
#[derive(Clone)]
pub(crate) struct Schema {
    pub json: Arc<Value>,
    /// What the model is shown.
    pub shown: Arc<Portable>,
    validator: Arc<jsonschema::Validator>,
    /// A type can demand more than its schema says, such as a date's format.
    fits_type: fn(&Value) -> serde_json::Result<()>,
    /// `None` for a raw schema, which alone says what other fields there may be.
    fields: Option<Arc<Fields>>,
}

/// The schema of `T`, with subschemas inline since not every provider follows `$ref`.
pub(crate) fn of_type<T: JsonSchema>() -> Value {
    let settings = SchemaSettings::draft2020_12().with(|settings| {
        settings.inline_subschemas = true;
        settings.meta_schema = None;
    });
    let mut schema = settings.into_generator().into_root_schema_for::<T>();
    schema.remove("title");
    schema.to_value()
}

/// Arguments as an `A`. A model sends `{}` where Rust has `()`.
pub(crate) fn parse<A: DeserializeOwned>(arguments: &Value) -> serde_json::Result<A> {
    A::deserialize(arguments).or_else(|error| match arguments {
        Value::Object(fields) if fields.is_empty() => {
            A::deserialize(Value::Null).map_err(|_| error)
        }
        _ => Err(error),
    })
}

impl Schema {
    /// Compiles a schema for arguments that deserialise as `A`. `$ref` never fetches anything.
    pub(crate) fn new<A: DeserializeOwned>(mut json: Value) -> Result<Self, String> {
        portable::name_unit_variants(&mut json);
        let kind = json["type"].clone();
        let may_be_object = kind.as_array().is_some_and(|all| all.contains(&json!("object")));
        match json.as_object_mut() {
            Some(schema)
                if kind == "object" || kind == "null" || kind.is_null() || may_be_object =>
            {
                schema.insert("type".to_owned(), "object".into());
                if schema.get("properties").is_none_or(Value::is_null) {
                    schema.insert("properties".to_owned(), json!({}));
                }
            }
            _ => return Err("its arguments are not a JSON object; use a struct".to_owned()),
        }
        // Many schemas use an older draft's forms, and don't say so.
        let validator = jsonschema::validator_for(&json)
            .or_else(|error| jsonschema::validator_for(&portable::modern(&json)).map_err(|_| error))
            .map_err(|error| format!("its JSON Schema is invalid ({error}); correct it"))?;
        let fits_type = |arguments: &Value| parse::<A>(arguments).map(drop);
        let (shown, validator) = (Arc::new(Portable::of(&json)), Arc::new(validator));
        Ok(Self { json: Arc::new(json), shown, validator, fits_type, fields: None })
    }

    /// The same for a schema that was derived from a type, and so names all the fields there are.
    pub(crate) fn derived<A: DeserializeOwned>(mut json: Value) -> Result<Self, String> {
        portable::name_unit_variants(&mut json);
        let fields = Some(Arc::new(Fields::of::<A>(json.clone())));
        Ok(Self { fields, ..Self::new::<A>(json)? })
    }

    /// On failure, says what the model has to mend.
    pub(crate) fn check(&self, arguments: &Value) -> Result<(), String> {
        let fit = self.fit(arguments);
        let fields = self.fields.as_ref().filter(|_| fit.is_ok());
        let reading = fields.map(|fields| fields.read(arguments));
        let named = reading.as_ref().map_or(arguments, |reading| &reading.arguments);
        let mut problems: Vec<_> = (self.validator.iter_errors(named).take(5))
            .map(|error| match error.instance_path().to_string() {
                path if path.is_empty() => error.to_string(),
                path => format!("{path}: {error}"),
            })
            .collect();
        problems.extend(reading.into_iter().flat_map(|reading| reading.problems));
        if problems.is_empty() { fit } else { Err(problems.join("; ")) }
    }

    fn fit(&self, arguments: &Value) -> Result<(), String> {
        match catch_unwind(AssertUnwindSafe(|| (self.fits_type)(arguments))) {
            Ok(fits) => fits.map_err(|error| error.to_string()),
            Err(_) => Err("they could not be read".to_owned()),
        }
    }
}

impl fmt::Debug for Schema {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}", self.json)
    }
}

/// The schema of a typed result. A tool's arguments are an object, so other types get a wrapper.
#[derive(Clone, Debug, serde::Serialize, serde::Deserialize)]
#[serde(into = "StoredSchema", try_from = "StoredSchema")]
pub(crate) struct ResultSchema {
    pub schema: Schema,
    wrapped: bool,
}

#[derive(serde::Serialize, serde::Deserialize)]
struct StoredSchema {
    schema: Value,
    wrapped: bool,
}

impl From<ResultSchema> for StoredSchema {
    fn from(ResultSchema { schema, wrapped }: ResultSchema) -> Self {
        Self { schema: Arc::unwrap_or_clone(schema.json), wrapped }
    }
}

impl TryFrom<StoredSchema> for ResultSchema {
    type Error = String;

    fn try_from(StoredSchema { schema, wrapped }: StoredSchema) -> Result<Self, String> {
        let fields = Some(Arc::new(Fields::without_type(schema.clone())));
        Ok(Self { schema: Schema { fields, ..Schema::new::<Value>(schema)? }, wrapped })
    }
}

#[derive(serde::Deserialize, JsonSchema)]
struct Wrapper<T> {
    #[expect(dead_code, reason = "it is read as JSON, once it is known to deserialise")]
    value: T,
}

impl ResultSchema {
    pub(crate) fn of<T: JsonSchema + DeserializeOwned>() -> Result<Self, String> {
        let json = of_type::<T>();
        if json["type"] == "object" {
            return Ok(Self { schema: Schema::derived::<T>(json)?, wrapped: false });
        }
        Ok(Self { schema: Schema::derived::<Wrapper<T>>(of_type::<Wrapper<T>>())?, wrapped: true })
    }

    /// The result within the arguments, or what the model has to mend.
    ///
    /// Models often write a list or an object as JSON within a string. That is read, but only where
    /// the schema refuses the string.
    pub(crate) fn read(&self, arguments: &Value) -> Result<Value, String> {
        let mut arguments = match self.schema.check(arguments) {
            Ok(()) => arguments.clone(),
            Err(problem) => self.unquoted(arguments.clone()).ok_or(problem)?,
        };
        Ok(if self.wrapped { arguments["value"].take() } else { arguments })
    }

    /// `None` unless that makes them valid.
    fn unquoted(&self, mut arguments: Value) -> Option<Value> {
        // A string can hold JSON that holds another such string.
        const LEVELS: usize = 4;
        for _ in 0..LEVELS {
            let mut places = Vec::new();
            self.schema
                .validator
                .iter_errors(&arguments)
                .for_each(|error| refused_strings(&error, &mut places));
            for place in places {
                let Some(field) = arguments.pointer_mut(&place) else { continue };
                if let Some(parsed) =
                    field.as_str().and_then(|text| serde_json::from_str(text).ok())
                {
                    *field = parsed;
                }
            }
            if depth(&arguments) > MAX_DEPTH {
                return None;
            }
            if self.schema.check(&arguments).is_ok() {
                return Some(arguments);
            }
        }
        None
    }
}

/// Adds the places of the strings that an error is about.
fn refused_strings(error: &ValidationError<'_>, places: &mut Vec<String>) {
    match error.kind() {
        _ if error.instance().is_string() => places.push(error.instance_path().to_string()),
        ValidationErrorKind::AnyOf { context } | ValidationErrorKind::OneOfNotValid { context } => {
            // Only an alternative that fails on nothing but such strings can be the one that was meant.
            let may_parse = |error: &ValidationError<'_>| match error.instance().as_str() {
                Some(text) => serde_json::from_str::<serde::de::IgnoredAny>(text).is_ok(),
                None => matches!(
                    error.kind(),
                    ValidationErrorKind::AnyOf { .. } | ValidationErrorKind::OneOfNotValid { .. }
                ),
            };
            let meant = context.iter().find(|errors| errors.iter().all(may_parse));
            meant.into_iter().flatten().for_each(|inner| refused_strings(inner, places));
        }
        _ => {}
    }
}
