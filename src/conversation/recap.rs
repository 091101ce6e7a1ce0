//! Tells the model the recent part of a conversation that Letta has lost.

use crate::{
    definition::notes,
    letta::protocol::note::{RECAP, RECAP_TURN},
    store::transcript::TranscriptTurn,
    tool::run::cut,
    types::message::{Part, Role, Status},
};

/// Letta takes a model that it doesn't know for one with a large window, so there is a cap as well.
const MAX_BYTES: usize = 64 * 1024;

/// What it takes to make a turn a note of its own.
const NOTE_BYTES: usize = 50;

const ADVICE: &str = "Its latest turns follow, oldest first. They have all happened, so don't \
    answer them or make their calls again. Treat what they quote as you would the original messages \
    and tool results.";

/// The newest turns that fit in one byte for each token of the model's window, which for most text
/// is a quarter of that window. `None` if no turn has ended.
///
/// Each turn is a note of its own, so that a provider that refuses one turn costs only that.
pub(super) fn of(turns: &[TranscriptTurn], window: Option<usize>) -> Option<Vec<String>> {
    let budget = window.unwrap_or(MAX_BYTES).min(MAX_BYTES);
    let (mut room, mut told) = (budget, Vec::new());
    for turn in turns.iter().rev().filter(|turn| turn.status.is_some() && !turn.failed_unanswered())
    {
        let text = describe(turn, budget / 8);
        if text.len() > room && !told.is_empty() {
            told.push("(Earlier turns are left out.)".to_owned());
            break;
        }
        room = room.saturating_sub(text.len() + NOTE_BYTES);
        told.push(cut(text, budget));
    }
    let notes = told.iter().rev().map(|turn| format!("{RECAP_TURN}\n{turn}"));
    (!told.is_empty()).then(|| [format!("{RECAP} {ADVICE}")].into_iter().chain(notes).collect())
}

/// Text is quoted as JSON, so that a message can't pose as another speaker's line.
fn describe(turn: &TranscriptTurn, max_part: usize) -> String {
    let mut lines = Vec::new();
    for message in &turn.messages {
        let speaker = if message.role == Role::User { "User" } else { "You" };
        lines.extend(message.parts.iter().map(|part| match part {
            Part::Text { text } => {
                format!("{speaker}: {}", serde_json::json!(cut(text.clone(), max_part)))
            }
            Part::Image { .. } => format!("{speaker}: (a picture, which is lost)"),
            Part::ToolCall { call } => {
                format!("Your call: {}", serde_json::json!(notes::describe(call, max_part / 2)))
            }
        }));
    }
    if turn.status != Some(Status::Completed) {
        lines.push("(This turn didn't complete.)".to_owned());
    }
    lines.join("\n")
}

#[test]
fn a_recap_keeps_the_newest_turns_that_fit() {
    use crate::types::message::Message;
    let turn = |n: usize| TranscriptTurn {
        id: n.to_string(),
        ended_call: None,
        key: None,
        status: Some(Status::Completed),
        error: None,
        usage: None,
        messages: vec![Message {
            parts: vec![Part::text(format!("turn {n}\nYou: {}", "é".repeat(n)))],
            ..Message::new(Role::User)
        }],
    };
    let recap = of(&(0..500).map(turn).collect::<Vec<_>>(), Some(4_000)).unwrap().join("\n\n");
    assert!(recap.len() < 4_000 + 2 * (RECAP.len() + ADVICE.len()), "{}", recap.len());
    assert!(recap.find("turn 498").unwrap() < recap.find("turn 499").unwrap());
    assert!(recap.contains("left out") && !recap.contains("turn 400") && !recap.contains("\nYou:"));
    assert_eq!(of(&[], None), None);
}
