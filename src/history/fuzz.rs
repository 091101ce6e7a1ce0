//! Fuzzes cursors, pages and their projection.

use super::{
    Cursor, Page, Record,
    projection::{project_last, project_text, project_within, whole_messages},
};
use crate::types::{message::Part, sanitize::sanitize};

const LIMIT: usize = 12;
const IMAGE_BYTES: usize = 16;

/// Takes a line with a cursor, or with anything else for none, and then a page's frame.
pub fn history(data: &[u8]) {
    let text = String::from_utf8_lossy(data);
    let Some((cursor, frame)) = text.split_once('\n') else { return };
    let cursor = cursor.parse::<Cursor>().ok();
    cursor.iter().for_each(check_round_trip);
    let Ok(page) = Page::parse(frame, "agent-1", cursor.as_ref(), LIMIT) else { return };
    assert!(page.records.len() <= LIMIT);
    if let Some(older) = &page.older {
        check_round_trip(older);
        assert_eq!(page.records.first().map(Record::id), Some(older.before.as_str()));
        assert!(cursor.is_none_or(|cursor| cursor.before != older.before));
    }
    check_projection(&page.records);
    check_whole_messages(&page.records);
}

fn check_round_trip(cursor: &Cursor) {
    assert_eq!(cursor.to_string().parse().as_ref(), Ok(cursor));
}

fn check_projection(records: &[Record]) {
    let messages = project_within(records, IMAGE_BYTES);
    assert!(messages.ends_with(&project_last(records, 2, IMAGE_BYTES)));
    assert!(messages.iter().all(|message| !message.parts.is_empty()));
    let mut image_bytes = 0;
    for part in messages.iter().flat_map(|message| &message.parts) {
        let shown = match part {
            Part::Text { text } => text.clone(),
            Part::ToolCall { call } => {
                format!("{} {} {}", call.id, call.name, call.output.as_deref().unwrap_or_default())
            }
            Part::Image { image } => {
                image_bytes += image.data.as_ref().map_or(0, |_| image.size);
                image.media_type.clone()
            }
        };
        assert_eq!(sanitize(&shown), shown);
    }
    assert!(image_bytes <= IMAGE_BYTES as u64);
}

/// What counts as whole in the newest records is what all the records end with.
fn check_whole_messages(records: &[Record]) {
    let all = project_text(records);
    for newest in (1..records.len()).map(|start| &records[start..]) {
        let shown = project_text(newest);
        let whole = &shown[shown.len() - whole_messages(newest)..];
        assert!(all.ends_with(whole), "{all:#?} doesn't end with {whole:#?}");
    }
}
