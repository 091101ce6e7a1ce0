//! The App Server's wire format.

pub(crate) mod builtin;
pub(crate) mod command;
pub(crate) mod frame;
pub(crate) mod note;
pub(crate) mod response;

/// The version of Letta Code that this release is tested with, and that it installs.
pub const LETTA_VERSION: &str = "0.34.12";

/// Replaces escapes of half a surrogate pair, which JavaScript writes and serde_json refuses.
/// Letta cuts long text by UTF-16 unit, and that must not cost a whole frame or page.
pub(crate) fn mend_surrogates(json: &str) -> String {
    let unit = |text: &str| u16::from_str_radix(text.strip_prefix("\\u")?.get(..4)?, 16).ok();
    let mut mended = String::with_capacity(json.len());
    let mut rest = json;
    while let Some((plain, escape)) = rest.find('\\').and_then(|at| rest.split_at_checked(at)) {
        mended.push_str(plain);
        let (length, lone) = match (unit(escape), escape.get(6..).and_then(unit)) {
            (Some(0xd800..=0xdbff), Some(0xdc00..=0xdfff)) => (12, false),
            (Some(0xd800..=0xdfff), _) => (6, true),
            _ => (2, false),
        };
        let (escape, after) = escape.split_at_checked(length).unwrap_or((escape, ""));
        mended.push_str(if lone { "\u{fffd}" } else { escape });
        rest = after;
    }
    mended + rest
}
