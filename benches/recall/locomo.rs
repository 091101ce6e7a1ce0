//! Reads LoCoMo's chats, and measures how much of each question's evidence a search finds.

use std::{
    collections::BTreeSet,
    path::Path,
    time::{Duration, SystemTime},
};

use anyhow::{Context, Result};
use letta_agent::{Agent, Message, Part, Role, history::Search};
use serde_json::Value;

/// A session's number, and a message's in that.
type Place = (u64, u64);

pub struct Chat {
    /// A message's time is that of its session, and a millisecond for each place in it.
    pub sessions: Vec<(u64, Vec<Message>)>,
    pub questions: Vec<(String, BTreeSet<Place>)>,
}

pub fn read(path: &Path) -> Result<Vec<Chat>> {
    let text = std::fs::read_to_string(path).with_context(|| format!("can't read {path:?}"))?;
    let chats: Vec<Value> = serde_json::from_str(text.trim_start_matches('\u{feff}'))?;
    chats.iter().map(|chat| read_chat(chat).context("that is not LoCoMo's locomo10.json")).collect()
}

fn read_chat(chat: &Value) -> Option<Chat> {
    let (talk, mut sessions) = (&chat["conversation"], Vec::new());
    for (name, said) in talk.as_object()? {
        let Some(number) = name.strip_prefix("session_").and_then(|it| it.parse().ok()) else {
            continue;
        };
        let day = talk[format!("{name}_date_time")].as_str()?.split_once(" on ")?.1;
        let day =
            jiff::Timestamp::strptime("%d %B, %Y %H:%M %z", format!("{day} 12:00 +0000")).ok()?;
        let message = |said: &Value| {
            let text = |name: &str| said[name].as_str().unwrap_or_default();
            let mut message = Message::new(if said["speaker"] == talk["speaker_a"] {
                Role::User
            } else {
                Role::Assistant
            });
            message.parts.push(Part::text(format!(
                "{}: {} {}",
                text("speaker"),
                text("text"),
                text("blip_caption")
            )));
            message.time = Some(
                SystemTime::try_from(day).ok()?
                    + Duration::from_millis(places(text("dia_id")).next()?.1),
            );
            Some(message)
        };
        sessions.push((number, said.as_array()?.iter().map(message).collect::<Option<_>>()?));
    }
    let question = |it: &Value| {
        let evidence: BTreeSet<_> =
            it["evidence"].as_array()?.iter().filter_map(Value::as_str).flat_map(places).collect();
        Some((it["question"].as_str().filter(|_| !evidence.is_empty())?.to_owned(), evidence))
    };
    Some(Chat { sessions, questions: chat["qa"].as_array()?.iter().filter_map(question).collect() })
}

/// Each `D3:14` in a label. A few are misspelt as `D:3:14`.
fn places(label: &str) -> impl Iterator<Item = Place> {
    label.split('D').skip(1).filter_map(|place| {
        let (session, rest) = place.trim_start_matches(':').split_once(':')?;
        Some((
            session.parse().ok()?,
            rest.split(|c: char| !c.is_ascii_digit()).next()?.parse().ok()?,
        ))
    })
}

impl Chat {
    pub async fn tell(&self, agent: &Agent) -> Result<()> {
        for (number, messages) in &self.sessions {
            agent.conversation(number.to_string()).await?.import(messages.clone()).await?;
        }
        Ok(())
    }

    /// For each question, the share of its evidence among the first ten messages found.
    pub async fn ask(&self, agent: &Agent) -> Result<Vec<f64>> {
        let mut shares = Vec::new();
        for (question, evidence) in &self.questions {
            let found = agent.search(Search::ranked(question).max_matches(10)).await?.matches;
            let place = |it: &letta_agent::history::Match| {
                let time = it.time?.duration_since(SystemTime::UNIX_EPOCH).ok()?;
                Some((it.conversation.parse().ok()?, time.subsec_millis().into()))
            };
            shares.push(
                found.iter().filter_map(place).filter(|it| evidence.contains(it)).count() as f64
                    / evidence.len() as f64,
            );
        }
        Ok(shares)
    }
}
