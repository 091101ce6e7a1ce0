//! Reading Letta Code's own files. People edit these and Letta tears them, so damage is skipped.

use std::{
    fs::{self, File},
    io::{BufRead, BufReader},
    path::{Path, PathBuf},
    time::SystemTime,
};

use serde::{Deserialize, Serialize};
use serde_json::Value;

use crate::{letta::process::session_id::SessionId, types::sanitize::sanitize};

const CREDENTIALS: [&str; 2] = ["LETTA_API_KEY", "LETTA_BASE_URL"];
const TITLE_CHARS: usize = 120;

/// A conversation that can be [resumed](super::Headless::resume).
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct SessionInfo {
    /// `letta:<agent>:<conversation>`.
    pub id: String,
    /// Its remembered directory. One that this host has never opened has none.
    pub directory: Option<PathBuf>,
    /// The start of its first message, sanitised and on one line.
    pub title: Option<String>,
    /// When it last completed a turn, or else when this host first opened it.
    #[serde(with = "crate::types::time::option")]
    pub last_active: Option<SystemTime>,
}

impl SessionInfo {
    pub(super) fn new(id: String) -> Self {
        Self { id, directory: None, title: None, last_active: None }
    }
}

/// The credentials in the `env` object of a `settings.json`.
pub(super) fn credentials(settings: &Path) -> Vec<(&'static str, String)> {
    let settings = fs::read(settings).ok().and_then(|bytes| parse(&bytes)).unwrap_or_default();
    let read = |name| {
        let value = settings["env"][name].as_str()?.trim();
        (!value.is_empty() && !value.contains('\0')).then(|| (name, value.to_owned()))
    };
    CREDENTIALS.into_iter().filter_map(read).collect()
}

/// The sessions that have a `<agent>/<conversation>/transcript.jsonl` below `root`.
pub(super) fn transcripts(root: &Path) -> Vec<SessionInfo> {
    let children = |dir: &Path| fs::read_dir(dir).into_iter().flatten().flatten();
    let mut sessions = Vec::new();
    for agent in children(root) {
        sessions.extend(children(&agent.path()).filter_map(|conversation| {
            let id =
                SessionId::new(agent.file_name().to_str()?, conversation.file_name().to_str()?);
            summarise(&id.ok()?, &conversation.path().join("transcript.jsonl"))
        }));
    }
    sessions
}

fn summarise(id: &SessionId, path: &Path) -> Option<SessionInfo> {
    let file = path.is_file().then(|| File::open(path))?.ok()?;
    let mut info = SessionInfo::new(id.to_string());
    let lines = BufReader::new(file).split(b'\n').map_while(Result::ok);
    for entry in lines.filter_map(|line| parse(&line)) {
        info.last_active =
            info.last_active.max(entry["captured_at"].as_str().and_then(crate::types::time::parse));
        if info.title.is_none() && entry["kind"] == "user" {
            info.title = entry["text"].as_str().and_then(title);
        }
    }
    Some(info)
}

fn title(text: &str) -> Option<String> {
    // The crate's own notes come ahead of what the user said.
    let said = sanitize(text.rsplit("</system-reminder>").next()?);
    let line = said.split_whitespace().collect::<Vec<_>>().join(" ");
    (!line.is_empty()).then(|| line.chars().take(TITLE_CHARS).collect())
}

fn parse(bytes: &[u8]) -> Option<Value> {
    let text = String::from_utf8_lossy(bytes);
    serde_json::from_str(&crate::letta::protocol::mend_surrogates(
        text.trim_start_matches('\u{feff}'),
    ))
    .ok()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn settings_are_read_as_editors_leave_them() {
        let dir = tempfile::tempdir().unwrap();
        let path = dir.path().join("settings.json");
        assert_eq!(credentials(&path), []);
        let read = |text: &[u8]| fs::write(&path, text).map(|()| credentials(&path)).unwrap();
        let plain = "{\n\"env\": {\"LETTA_API_KEY\": \"key\", \"PATH\": \"/bin\"}\n}\n";
        for text in [plain.to_owned(), format!("\u{feff}{plain}"), plain.replace('\n', "\r\n")] {
            assert_eq!(read(text.as_bytes()), [("LETTA_API_KEY", "key".to_owned())]);
        }
        let wrong = br#"{"env": {"LETTA_API_KEY": 7, "LETTA_BASE_URL": "a\u0000"}}"#;
        for text in [&plain.as_bytes()[..20], b"", b"[]", b"\xff\xfe", br#"{"env":1}"#, wrong] {
            assert_eq!(read(text), []);
        }
    }

    #[test]
    fn a_damaged_transcript_still_gives_what_it_has() {
        let root = tempfile::tempdir().unwrap();
        let dir = root.path().join("agent-1/conv-1");
        fs::create_dir_all(&dir).unwrap();
        fs::create_dir_all(root.path().join("agent-1/no-transcript")).unwrap();
        fs::write(root.path().join(".DS_Store"), "").unwrap();
        let lines: [&[u8]; 5] = [
            "\u{feff}{\"kind\":\"user\",\"text\":\"Fix\\n\\u001b[31mthis \\ud83d\"}".as_bytes(),
            b"",
            b"\xff not JSON",
            br#"{"kind":"user","text":"Again","captured_at":"2026-01-02T03:04:05.678Z"}"#,
            br#"{"kind":"assistant","captured_at":"2027-01-01T00:00:00Z","te"#,
        ];
        fs::write(dir.join("transcript.jsonl"), lines.join(&b"\r\n"[..])).unwrap();
        let expected = SessionInfo {
            id: "letta:agent-1:conv-1".into(),
            directory: None,
            title: Some("Fix this \u{fffd}".into()),
            last_active: crate::types::time::parse("2026-01-02T03:04:05.678Z"),
        };
        assert_eq!(transcripts(root.path()), [expected]);
        assert_eq!(transcripts(&root.path().join("missing")), []);
    }
}
