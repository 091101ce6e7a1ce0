use std::{fmt, str::FromStr};

use base64::{Engine, engine::general_purpose::URL_SAFE_NO_PAD};
use serde::{Deserialize, Deserializer, Serialize, Serializer, de};

use crate::types::error::{Error, Result};

/// A place in one conversation's history. As text or JSON it is one opaque, URL-safe string, to
/// pass through a browser.
///
/// It outlasts new turns, but not a fork, nor a compaction that removes its record.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Cursor {
    pub(super) before: String,
    // Letta answers an unknown cursor with the newest page. Only knowing what must come next
    // tells that from a true answer, so each request reads one record ahead.
    pub(super) next: Option<String>,
}

impl fmt::Display for Cursor {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let json = serde_json::json!([self.before, self.next]);
        f.write_str(&URL_SAFE_NO_PAD.encode(json.to_string()))
    }
}

impl FromStr for Cursor {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        let json = URL_SAFE_NO_PAD.decode(text.trim()).ok();
        let (before, next) =
            json.and_then(|json| serde_json::from_slice(&json).ok()).ok_or_else(|| {
                Error::invalid_input(
                    "this is not a history cursor; pass on a page's `older` as it is",
                )
            })?;
        Ok(Self { before, next })
    }
}

impl Serialize for Cursor {
    fn serialize<S: Serializer>(&self, to: S) -> Result<S::Ok, S::Error> {
        to.collect_str(self)
    }
}

impl<'de> Deserialize<'de> for Cursor {
    fn deserialize<D: Deserializer<'de>>(from: D) -> Result<Self, D::Error> {
        String::deserialize(from)?.parse().map_err(de::Error::custom)
    }
}

#[test]
fn a_cursor_fits_a_url_and_other_text_is_none() {
    let cursor = Cursor { before: "ui-msg-7:?/é".into(), next: None };
    let text = cursor.to_string();
    assert!(text.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"-_".contains(&byte)));
    assert_eq!(text.parse(), Ok(cursor));
    assert!(["", "ui-msg-7", &text[1..]].iter().all(|text| text.parse::<Cursor>().is_err()));
}
