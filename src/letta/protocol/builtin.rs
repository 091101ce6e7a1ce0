//! Keeps Letta's built-ins within the calls that were approved, and says which paths they take.
//!
//! A shell command in the background would be recorded as finished while it runs, and its end would
//! start a turn that nobody sent.

use std::path::{Path, PathBuf};

use serde_json::Value;

use crate::types::message::ToolCall;

pub(crate) const BASH: &str = "Bash";

/// The fields that Letta reads. It ignores others, though a prompt would show them.
fn fields(tool: &str) -> &'static [&'static str] {
    match tool {
        "ApplyPatch" => &["input"],
        BASH => &["command", "description", "timeout", "run_in_background"],
        "Edit" => {
            &["file_path", "old_string", "new_string", "replace_all", "expected_replacements"]
        }
        "Glob" => &["pattern", "path"],
        "Grep" => &[
            "pattern",
            "path",
            "glob",
            "type",
            "output_mode",
            "-A",
            "-B",
            "-C",
            "context",
            "-n",
            "-i",
            "head_limit",
            "offset",
            "multiline",
        ],
        "LS" => &["path", "ignore"],
        "Read" => &["file_path", "offset", "limit"],
        "ViewImage" => &["path"],
        "Write" => &["file_path", "content"],
        _ => &[],
    }
}

/// What the model has to mend in a call of a built-in.
pub(crate) fn problem(call: &ToolCall) -> Option<String> {
    let Some(arguments) = call.arguments.as_object() else {
        // Letta would run the call with what it has, which is not what a prompt would show.
        return Some("they must be a JSON object, and not deeply nested".to_owned());
    };
    let known = fields(&call.name);
    let is_no_text =
        |key: &&&str| arguments.get(**key).is_some_and(|it| !it.is_string() && !it.is_null());
    let in_background =
        !matches!(call.arguments["run_in_background"], Value::Null | Value::Bool(false));
    let is_option = call.arguments["pattern"].as_str().is_some_and(|text| text.starts_with('-'));
    let has_control =
        |access: &Access| matches!(access, Access::Change(path) if path.contains(char::is_control));
    if let Some(key) = arguments.keys().find(|key| !known.contains(&key.as_str())) {
        Some(format!("/{key}: no such field (the fields are {})", known.join(", ")))
    } else if let Some(key) =
        ["file_path", "path", "pattern", "glob", "input"].iter().find(is_no_text)
    {
        Some(format!("/{key}: it must be a string"))
    } else if in_background {
        Some("`run_in_background` is not available; run the command in the foreground".to_owned())
    } else if call.name == "Grep" && is_option {
        // Letta would hand it to ripgrep as an option, and some of those read files or run programs.
        Some("a pattern can't begin with `-`; write `[-]` for it".to_owned())
    } else if call.name == "ApplyPatch" && accesses(call).iter().any(has_control) {
        // Letta splits a patch into lines twice, and each time takes a `\r` off a path's end.
        Some("a path in a patch can't have a control character in it".to_owned())
    } else {
        None
    }
}

/// Whether `other` could change where `call` leads, between the check of its paths and its run. A
/// command can make a link, and a changed ignore file can let a search follow one.
pub(crate) fn can_redirect(other: &ToolCall, call: &ToolCall) -> bool {
    let is_change = |access: &Access| matches!(access, Access::Change(_));
    let follows_links =
        |access: &Access| matches!(access, Access::Search { follows_links: true, .. });
    other.name == BASH && !accesses(call).is_empty()
        || accesses(call).iter().any(follows_links) && accesses(other).iter().any(is_change)
}

/// What a built-in does with a path.
#[derive(Debug, PartialEq)]
pub(crate) enum Access {
    Read(String),
    /// It may write to, or remove, the file or the link that has this name.
    Change(String),
    /// Ripgrep goes through the files below it that match the glob.
    Search {
        root: String,
        glob: Option<String>,
        follows_links: bool,
    },
}

/// Every path that a call names, as it names them.
pub(crate) fn accesses(call: &ToolCall) -> Vec<Access> {
    let text =
        |key: &str| call.arguments[key].as_str().filter(|it| !it.is_empty()).map(str::to_owned);
    let path = |key: &str| text(key).unwrap_or_default();
    let search = |glob: &str, follows_links| Access::Search {
        root: path("path"),
        glob: text(glob),
        follows_links,
    };
    match call.name.as_str() {
        "Read" => vec![Access::Read(path("file_path"))],
        "LS" | "ViewImage" => vec![Access::Read(path("path"))],
        "Edit" | "Write" => vec![Access::Change(path("file_path"))],
        "Glob" => vec![search("pattern", true)],
        "Grep" => vec![search("glob", false)],
        "ApplyPatch" => {
            path("input").lines().filter_map(patched_path).map(Access::Change).collect()
        }
        _ => Vec::new(),
    }
}

/// Letta trims each header of a patch as JavaScript does, but not the line of a move.
fn patched_path(line: &str) -> Option<String> {
    let header = line.trim_matches(|c: char| c.is_whitespace() && c != '\u{85}' || c == '\u{feff}');
    let headers = ["*** Add File: ", "*** Delete File: ", "*** Update File: "];
    let path = headers.iter().find_map(|start| header.strip_prefix(start));
    path.or_else(|| line.strip_prefix("*** Move to: ")).map(str::to_owned)
}

/// Whether Letta replaces `~` and variables in the tool's path.
pub(crate) fn expands_paths(tool: &str) -> bool {
    matches!(tool, "Read" | "Edit" | "Write" | "ViewImage")
}

/// Where below its home Letta keeps the whole of an output that it cut, and sends the model for it.
pub(crate) fn overflow_dir(directory: &Path) -> PathBuf {
    let name = directory.to_string_lossy();
    let name = name.strip_prefix(['/', '\\']).unwrap_or(&name).replace(['/', '\\', ':'], "_");
    let name = name.split_whitespace().collect::<Vec<_>>().join("_");
    [".letta", "projects", &name, "agent-tools"].iter().collect()
}

/// The arguments that keep a shell command from being moved to the background after 10 s.
pub(crate) fn in_foreground(call: &ToolCall) -> Option<Value> {
    let mut arguments = call.arguments.as_object().filter(|_| call.name == BASH)?.clone();
    // The longest that a JavaScript timer can wait.
    arguments.insert("foregroundYieldMs".to_owned(), i32::MAX.into());
    Some(arguments.into())
}
