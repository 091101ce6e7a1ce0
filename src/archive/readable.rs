//! Renders a conversation for a person. An import doesn't read this.

use std::fmt::Write;

use super::format::Item;
use crate::types::{
    ids::ConversationAddress,
    message::{Part, Role},
    sanitize::sanitize,
    time,
};

/// Each text is indented, so that it stays text in Markdown and can't pose as a heading.
pub(super) fn conversation(address: &ConversationAddress, items: &[Item]) -> String {
    let quote =
        |text: &str| sanitize(text).lines().map(|line| format!("    {line}\n")).collect::<String>();
    let mut page = format!("# Conversation\n\n{}", quote(address.key.as_str()));
    let turns =
        items.iter().filter_map(|item| if let Item::Turn(turn) = item { Some(turn) } else { None });
    for message in turns.flat_map(|turn| &turn.messages) {
        let speaker = if message.role == Role::User { "User" } else { "Agent" };
        let _ =
            writeln!(page, "\n## {speaker} {}", message.time.map(time::format).unwrap_or_default());
        for part in &message.parts {
            let text = match part {
                Part::Text { text } => text.clone(),
                Part::Image { image } => {
                    format!("(a picture: {}, {} bytes)", image.media_type, image.size)
                }
                Part::ToolCall { call } => {
                    let output = call.output.as_deref().unwrap_or_default();
                    format!(
                        "(a call of {} with {}: {:?})\n{output}",
                        call.name, call.arguments, call.status
                    )
                }
            };
            let _ = write!(page, "\n{}", quote(&text));
        }
    }
    page
}
