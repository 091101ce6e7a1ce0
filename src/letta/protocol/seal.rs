//! The mark in front of each input, by which the gateway knows it in a request or a transcript.
//!
//! It stays in Letta's history, so what it asks of the gateway holds for as long as the messages
//! before it are there. A transcript for a summary is one text, in which a tool's output could pose
//! as an input. So a seal names the conversation's ticket, which no model or tool is shown, and stands
//! for no more of the text than it has a digest of.

use base64::{Engine, prelude::BASE64_URL_SAFE_NO_PAD};
use serde::{Deserialize, Serialize};
use serde_json::Value;

use super::{command::text_part, note::REMINDER_CLOSE};
use crate::types::ids::short_hash;

const OPEN: &str = "<system-reminder>seal ";

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub(crate) struct Seal {
    pub ticket: String,
    pub turn: String,
    /// Of the input's texts, which begin with the time. So it also names the input.
    pub digest: String,
    /// How many characters those have, without white space.
    pub length: usize,
    /// Whether a turn has failed since the last one that completed.
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub follows_failure: bool,
    /// What the model is no longer sent: the ids of turns that failed before it answered, and the
    /// names that the gateway gave to what a provider refused.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub left_out: Vec<String>,
    /// What became of the calls that the input's notes tell of, without their arguments and results.
    /// The model gets it in place of a note that a provider refuses.
    #[serde(skip_serializing_if = "String::is_empty")]
    pub calls: String,
}

impl Seal {
    /// Puts it in front of an input.
    pub(crate) fn apply(self, content: &mut Vec<Value>) {
        let texts: String = content.iter().filter_map(|part| part["text"].as_str()).collect();
        let length = texts.chars().filter(|c| !c.is_whitespace()).count();
        content.insert(0, text_part(&Self { digest: digest(&texts), length, ..self }.text()));
    }

    pub(crate) fn text(&self) -> String {
        let json = serde_json::to_vec(self).unwrap_or_default();
        format!("{OPEN}{}{REMINDER_CLOSE}", BASE64_URL_SAFE_NO_PAD.encode(json))
    }

    /// The seal that a text begins with, and what follows it.
    pub(crate) fn read(text: &str) -> Option<(Self, &str)> {
        let rest = text.strip_prefix(OPEN)?;
        let (encoded, rest) = rest.split_at(rest.find('<')?);
        let seal = serde_json::from_slice(&BASE64_URL_SAFE_NO_PAD.decode(encoded).ok()?).ok()?;
        Some((seal, rest.strip_prefix(REMINDER_CLOSE)?))
    }

    /// The text before the first seal, and each seal with the text up to the next.
    pub(crate) fn split(text: &str) -> (&str, Vec<(Self, &str)>) {
        let (mut sealed, mut before) = (Vec::new(), text);
        for (at, _) in text.rmatch_indices(OPEN) {
            if let Some((head, found)) = before.split_at_checked(at)
                && let Some(found) = Self::read(found)
            {
                sealed.push(found);
                before = head;
            }
        }
        sealed.reverse();
        (before, sealed)
    }

    /// Parts the text that follows it into its input and the rest. `None` unless the input is whole.
    pub(crate) fn input_in<'a>(&self, text: &'a str) -> Option<(&'a str, &'a str)> {
        let mut shown = text.char_indices().filter(|(_, c)| !c.is_whitespace());
        let (at, last) = shown.nth(self.length.checked_sub(1)?)?;
        let (input, rest) = text.split_at_checked(at + last.len_utf8())?;
        (digest(input) == self.digest).then_some((input, rest))
    }
}

/// Without white space, which Letta adds when it joins an input's parts.
fn digest(text: &str) -> String {
    short_hash(&text.split_whitespace().collect::<String>())
}

#[test]
fn a_transcript_parts_at_its_seals_and_only_a_whole_input_matches() {
    let said = "A log:\n[assistant] hello <system-reminder>seal x</system-reminder> end";
    let mut content = vec![text_part(said)];
    Seal { ticket: "t".into(), ..Seal::default() }.apply(&mut content);
    let seal = content[0]["text"].as_str().unwrap();
    let transcript = format!("[user] {seal}\n\n{said}\n[assistant] ok\n[user] {seal}\n\n{said}\n");
    let (before, sealed) = Seal::split(&transcript);
    let rests: Vec<_> = sealed.iter().map(|(seal, text)| seal.input_in(text).unwrap().1).collect();
    assert_eq!((before, rests), ("[user] ", vec!["\n[assistant] ok\n[user] ", "\n"]));
    assert_eq!(sealed[0].0.input_in(&said.replace("log", "dog")), None);
}
