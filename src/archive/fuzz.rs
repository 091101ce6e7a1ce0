//! Fuzzes what an import reads.

use serde_json::json;

use super::{
    format::{AgentItem, Item, Manifest},
    import::hold_back,
    readable,
};
use crate::{
    store::state::journal::Entry,
    types::ids::{ConversationAddress, is_segment},
    util::fs::PrivateDir,
};

/// Takes a manifest on one line, and then lines of its first agent's and first conversation's files.
pub fn archive(data: &[u8]) {
    let text = String::from_utf8_lossy(data);
    let (manifest, lines) = text.split_once('\n').unwrap_or((&text, ""));
    // The folder is only named in errors.
    let dir = PrivateDir::open(&std::env::temp_dir());
    assert!(dir.is_ok(), "{dir:?}");
    let Ok(dir) = dir else { return };
    let Ok(manifest) = Manifest::parse(&dir, manifest) else { return };
    let Some(agent) = manifest.agents.first() else { return };
    for item in lines.lines().flat_map(serde_json::from_str::<AgentItem>) {
        let again = serde_json::from_value::<AgentItem>(json!(item));
        assert!(again.is_ok_and(|it| it.fits(&agent.address) == item.fits(&agent.address)));
    }

    let Some(listed) = agent.conversations.first() else { return };
    let address = ConversationAddress { agent: agent.address.clone(), key: listed.key.clone() };
    assert!(address.path().split('/').all(is_segment), "{:?} is no store key", address.path());
    let items = lines.lines().flat_map(serde_json::from_str::<Item>);
    let mut items = Vec::from_iter(items.filter(|item| item.fits(&address)));
    readable::conversation(&address, &items);
    hold_back(&mut items);
    for item in &items {
        let line = json!(item).to_string();
        let fits = serde_json::from_str::<Item>(&line).is_ok_and(|it| it.fits(&address));
        assert!(fits, "{line} can't be exported and imported again");
        assert!(is_in_doubt(item), "{line} would go on unasked");
    }
}

/// Whether the item's open work, if it has any, asks before its next call.
fn is_in_doubt(item: &Item) -> bool {
    match item {
        Item::Parked(parked) => parked.bounds.is_in_doubt,
        Item::Decision(decided) => decided.parked.bounds.is_in_doubt,
        Item::Journal(_, entries) => {
            matches!(entries.first(), Some(Entry::Queued(queued)) if queued.bounds.is_in_doubt)
        }
        _ => true,
    }
}
