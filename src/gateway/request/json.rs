//! JSON that can be changed in one place and stay the same, byte for byte, everywhere else.
//!
//! A `serde_json::Value` would sort keys, rewrite numbers, and refuse deep or odd text in a
//! conversation's history, which would then fail every later request.

use std::{fmt, marker::PhantomData};

use serde::{
    Deserialize, Deserializer, Serialize, Serializer,
    de::{MapAccess, Visitor},
};
use serde_json::{Value, value::RawValue};

#[derive(Debug)]
pub(super) enum Json<'a> {
    /// As it came: a scalar, or anything below the levels that were opened.
    Raw(&'a RawValue),
    New(Value),
    Object(Vec<(String, Json<'a>)>),
    Array(Vec<Json<'a>>),
}

impl<'a> Json<'a> {
    /// Opens objects and arrays down to `levels` deep.
    pub(super) fn open(raw: &'a RawValue, levels: u32) -> Self {
        let open = |inner| Self::open(inner, levels - 1);
        let opened = match raw.get().as_bytes().first() {
            Some(b'{') if levels > 0 => {
                serde_json::from_str(raw.get()).ok().map(|Fields(fields)| {
                    Self::Object(
                        fields.into_iter().map(|(name, value)| (name, open(value))).collect(),
                    )
                })
            }
            Some(b'[') if levels > 0 => serde_json::from_str::<Vec<_>>(raw.get())
                .ok()
                .map(|items| Self::Array(items.into_iter().map(open).collect())),
            _ => None,
        };
        opened.unwrap_or(Self::Raw(raw))
    }

    /// A new value, opened all the way.
    pub(super) fn of(value: Value) -> Self {
        match value {
            Value::Object(fields) => {
                Self::Object(fields.into_iter().map(|(name, it)| (name, Self::of(it))).collect())
            }
            Value::Array(items) => Self::Array(items.into_iter().map(Self::of).collect()),
            scalar => Self::New(scalar),
        }
    }

    /// About how long it is when written.
    pub(super) fn bytes(&self) -> usize {
        match self {
            Self::Raw(raw) => raw.get().len(),
            Self::New(Value::String(text)) => text.len(),
            _ => serde_json::to_vec(self).map_or(0, |bytes| bytes.len()),
        }
    }

    pub(super) fn names(&self) -> impl Iterator<Item = &str> {
        let fields = if let Self::Object(fields) = self { fields.as_slice() } else { &[] };
        fields.iter().map(|(name, _)| name.as_str())
    }

    /// The value of a field, or else the object itself.
    pub(super) fn inner_or_self(&mut self, name: &str) -> &mut Self {
        let at = self.names().position(|field| field == name);
        match (at, self) {
            (Some(at), Self::Object(fields)) => &mut fields[at].1,
            (_, this) => this,
        }
    }

    pub(super) fn get(&self, name: &str) -> Option<&Self> {
        let Self::Object(fields) = self else { return None };
        fields.iter().find(|(field, _)| field == name).map(|(_, value)| value)
    }

    pub(super) fn get_mut(&mut self, name: &str) -> Option<&mut Self> {
        let Self::Object(fields) = self else { return None };
        fields.iter_mut().find(|(field, _)| field == name).map(|(_, value)| value)
    }

    /// Replaces a field where it is, or adds it at the end.
    pub(super) fn put(&mut self, name: &str, value: Self) {
        if let Some(old) = self.get_mut(name) {
            *old = value;
        } else if let Self::Object(fields) = self {
            fields.push((name.to_owned(), value));
        }
    }

    pub(super) fn set(&mut self, name: &str, value: impl Into<Value>) {
        self.put(name, Self::New(value.into()));
    }

    pub(super) fn remove(&mut self, name: &str) -> Option<Self> {
        let Self::Object(fields) = self else { return None };
        let at = fields.iter().position(|(field, _)| field == name)?;
        Some(fields.remove(at).1)
    }

    /// The items of the array in a field; none if it holds something else.
    pub(super) fn items(&self, name: &str) -> &[Self] {
        match self.get(name) {
            Some(Self::Array(items)) => items,
            _ => &[],
        }
    }

    pub(super) fn items_mut(&mut self, name: &str) -> Option<&mut Vec<Self>> {
        match self.get_mut(name)? {
            Self::Array(items) => Some(items),
            _ => None,
        }
    }

    /// The value of a field that was not opened, as a `T`.
    pub(super) fn read<T: serde::de::DeserializeOwned>(&self, name: &str) -> Option<T> {
        match self.get(name)? {
            Self::Raw(raw) => serde_json::from_str(raw.get()).ok(),
            Self::New(value) => T::deserialize(value).ok(),
            _ => None,
        }
    }

    pub(super) fn text(&self, name: &str) -> Option<String> {
        self.read(name)
    }

    /// Whether a field is one of these words.
    pub(super) fn is(&self, name: &str, words: &[&str]) -> bool {
        match self.get(name) {
            // No word needs an escape, so a long text is never decoded for this.
            Some(Self::Raw(raw)) => {
                let text = raw.get().strip_prefix('"').and_then(|text| text.strip_suffix('"'));
                text.is_some_and(|text| words.contains(&text))
            }
            Some(Self::New(Value::String(text))) => words.contains(&text.as_str()),
            _ => false,
        }
    }

    /// Changes the text in a field, and leaves its bytes alone if that makes no difference.
    pub(super) fn edit(&mut self, name: &str, change: impl FnOnce(&str) -> String) {
        if let Some(old) = self.text(name) {
            let new = change(&old);
            if new != old {
                self.set(name, new);
            }
        }
    }
}

impl Serialize for Json<'_> {
    fn serialize<S: Serializer>(&self, to: S) -> Result<S::Ok, S::Error> {
        match self {
            Self::Raw(raw) => raw.serialize(to),
            Self::New(value) => value.serialize(to),
            Self::Object(fields) => {
                to.collect_map(fields.iter().map(|(name, value)| (name, value)))
            }
            Self::Array(items) => to.collect_seq(items),
        }
    }
}

/// An object's fields in the order that they came in.
struct Fields<'a>(Vec<(String, &'a RawValue)>);

impl<'de> Deserialize<'de> for Fields<'de> {
    fn deserialize<D: Deserializer<'de>>(from: D) -> Result<Self, D::Error> {
        struct InOrder<'a>(PhantomData<&'a ()>);

        impl<'de> Visitor<'de> for InOrder<'de> {
            type Value = Fields<'de>;

            fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                f.write_str("an object")
            }

            fn visit_map<A: MapAccess<'de>>(self, mut map: A) -> Result<Self::Value, A::Error> {
                std::iter::from_fn(|| map.next_entry().transpose())
                    .collect::<Result<_, _>>()
                    .map(Fields)
            }
        }

        from.deserialize_map(InOrder(PhantomData))
    }
}
