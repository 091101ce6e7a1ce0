//! The name that the model calls a server's tool by.

use crate::types::ids::{is_tool_name, json_hash};

const MAX_LENGTH: usize = 64;
const SERVER_LENGTH: usize = 20;
const HASH_LENGTH: usize = 8;

/// `server__tool` where that is valid and reads only one way, and else a likeness with a hash.
///
/// It depends on nothing but the two names, because parked calls and histories store it. A likeness
/// never has `__`, so it is never another tool's plain name, nor one of the crate's or Letta's.
pub(super) fn shown(server: &str, tool: &str) -> String {
    // Google refuses a name that begins with a digit.
    let begins_well = |name: &str| name.starts_with(|c: char| c.is_ascii_alphabetic());
    let plain = format!("{server}__{tool}");
    if is_tool_name(&plain) && begins_well(&plain) && plain.find("__") == Some(server.len()) {
        return plain;
    }
    let mut name = words(server);
    name.truncate(SERVER_LENGTH);
    let lead = if begins_well(&name) { "" } else { "mcp" };
    name = words(&format!("{lead} {name} {tool}"));
    name.truncate(MAX_LENGTH - HASH_LENGTH - 1);
    let mut hash = json_hash(serde_json::json!([server, tool]));
    hash.truncate(HASH_LENGTH);
    format!("{name}-{hash}")
}

/// The text's runs of ASCII letters and digits, joined by `_`.
fn words(text: &str) -> String {
    let words = text.split(|c: char| !c.is_ascii_alphanumeric()).filter(|word| !word.is_empty());
    words.collect::<Vec<_>>().join("_")
}

#[test]
fn names_are_valid_distinct_and_never_change() {
    assert_eq!(shown("git", "git_status"), "git__git_status");
    assert_eq!(shown("bank", "accounts.list"), "bank_accounts_list-74162768");
    assert_eq!(shown("1password", "read"), "mcp_1password_read-cbf1432a");

    let long = "x".repeat(128);
    let longer = format!("{long}y");
    let parts =
        ["a", "a_", "_a", "a__b", "b", "b__a", "a.b", "a_b", "a b", "", "顧客", &long, &longer];
    let mut names = std::collections::HashSet::new();
    for (server, tool) in parts.iter().flat_map(|server| parts.map(|tool| (server, tool))) {
        let name = shown(server, tool);
        assert!(is_tool_name(&name) && names.insert(name), "{server:?} and {tool:?}");
    }
}
