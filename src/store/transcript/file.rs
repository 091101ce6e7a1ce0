use std::{
    io::{self, BufRead, BufReader},
    path::Path,
};

use async_trait::async_trait;
use serde::de::IgnoredAny;

use super::{TranscriptStore, store::check_id};
use crate::{
    types::error::{Error, Result},
    util::{
        fs::{Flush, PrivateDir},
        threads::{Threads, blocking},
    },
};

const EXTENSION: &str = ".jsonl";
const BYTE_ORDER_MARK: &[u8] = "\u{feff}".as_bytes();

/// Transcripts as JSON Lines files, `<id>.jsonl`, that only their owner can read.
///
/// It takes no lock: any process may read, and the runtime's leases see to one writer.
///
/// # Format
///
/// A file is UTF-8, and this is version 1. A turn adds one line when it begins, with the user's
/// message and no status, and one when it ends.
///
/// ```json
/// {"version":1,"owner":"agent-local-1","model":"openai/gpt-5"}
/// {"model":"openai/gpt-5","turn":{"id":"5f1c","key":"ticket-981","status":null,"messages":[...]}}
/// {"model":"openai/gpt-5","turn":{"id":"5f1c","key":"ticket-981","status":"completed","messages":[...]}}
/// ```
///
/// - A turn's first line with a status is the one that counts.
/// - A turn with no status that a later ended turn has overtaken was never sent, and is ignored.
/// - A torn last line is ignored, and the next write removes it.
/// - A byte-order mark, Windows line ends, blank lines and a missing final newline change nothing.
#[derive(Clone, Debug)]
pub struct FileTranscriptStore {
    dir: PrivateDir,
    threads: Threads,
}

impl FileTranscriptStore {
    /// Uses `dir`, which is created if it is missing. A runtime's own is `transcripts` in its state
    /// directory.
    pub async fn open(dir: impl AsRef<Path>) -> Result<Self> {
        let dir = dir.as_ref().to_owned();
        blocking(move || PrivateDir::open(&dir).map(Self::new)).await
    }

    /// This blocks.
    pub(crate) fn new(dir: PrivateDir) -> Self {
        dir.remove_dead_drafts("");
        Self { dir: dir.with_drafts_on_top(), threads: Threads::default() }
    }

    async fn with_file<T: Send + 'static>(
        &self,
        id: &str,
        work: impl FnOnce(&LineFile) -> Result<T> + Send + 'static,
    ) -> Result<T> {
        let file = LineFile { dir: self.dir.clone(), name: file_name(id)? };
        self.threads.run(move || work(&file)).await
    }

    async fn add(&self, id: &str, header: &str, line: &str, flush: Flush) -> Result<()> {
        let (header, line) = (header.to_owned(), line.to_owned());
        self.with_file(id, move |file| file.append(header, line, flush)).await
    }
}

#[async_trait]
impl TranscriptStore for FileTranscriptStore {
    async fn load(&self, id: &str) -> Result<Option<Vec<String>>> {
        self.with_file(id, |file| file.read(usize::MAX)).await
    }

    async fn header(&self, id: &str) -> Result<Option<String>> {
        Ok(self.with_file(id, |file| file.read(1)).await?.and_then(|mut lines| lines.pop()))
    }

    async fn save(&self, id: &str, lines: &[String]) -> Result<()> {
        let lines = lines.to_vec();
        self.with_file(id, move |file| file.write(&lines)).await
    }

    async fn append(&self, id: &str, header: &str, line: &str) -> Result<()> {
        self.add(id, header, line, Flush::Now).await
    }

    async fn mark_in_flight(&self, id: &str, header: &str, line: &str) -> Result<()> {
        self.add(id, header, line, Flush::Later).await
    }

    async fn rename(&self, from: &str, to: &str) -> Result<()> {
        let to = file_name(to)?;
        self.with_file(from, move |file| file.dir.rename(&file.name, &to).map(drop)).await
    }

    async fn list(&self, prefix: &str) -> Result<Vec<String>> {
        let (dir, prefix) = (self.dir.clone(), prefix.to_owned());
        let names = self.threads.run(move || dir.files_below(&prefix)).await?;
        let ids = names.iter().filter_map(|name| name.strip_suffix(EXTENSION));
        Ok(ids.filter(|id| check_id(id).is_ok()).map(str::to_owned).collect())
    }

    async fn delete(&self, id: &str) -> Result<()> {
        let folder = id.to_owned();
        // An agent's folder is named after its tenant, and goes when the agent's own id is deleted.
        self.with_file(id, move |file| {
            // Earlier releases wrote their drafts there.
            file.dir.remove_dead_drafts(&folder);
            file.dir.remove(&file.name).map(|()| file.dir.remove_if_empty(&folder))
        })
        .await
    }

    fn locate(&self, id: &str) -> String {
        self.dir.path().join(format!("{id}{EXTENSION}")).display().to_string()
    }
}

fn file_name(id: &str) -> Result<String> {
    check_id(id).map(|()| format!("{id}{EXTENSION}"))
}

struct LineFile {
    dir: PrivateDir,
    name: String,
}

impl LineFile {
    /// The first `limit` lines, whatever an editor did to the line ends, and without a torn one.
    fn read(&self, limit: usize) -> Result<Option<Vec<String>>> {
        let Some(file) = self.dir.open_to_read(&self.name)? else { return Ok(None) };
        let mut reader = BufReader::new(file);
        let mut lines = Vec::new();
        let mut raw = Vec::new();
        while lines.len() < limit {
            raw.clear();
            if reader.read_until(b'\n', &mut raw).map_err(|error| self.unreadable(error))? == 0 {
                break;
            }
            let line = raw.strip_prefix(BYTE_ORDER_MARK).unwrap_or(&raw).trim_ascii();
            // A cut object is never valid JSON. The header is written atomically and can't tear.
            let torn = !raw.ends_with(b"\n")
                && !lines.is_empty()
                && serde_json::from_slice::<IgnoredAny>(line).is_err();
            if torn {
                break;
            }
            if !line.is_empty() {
                let line = str::from_utf8(line).map_err(|_| self.corrupt("it is not UTF-8"))?;
                lines.push(line.to_owned());
            }
        }
        if lines.is_empty() { Err(self.corrupt("it is empty")) } else { Ok(Some(lines)) }
    }

    fn write(&self, lines: &[String]) -> Result<()> {
        self.dir.write(&self.name, (lines.join("\n") + "\n").as_bytes())
    }

    fn append(&self, header: String, line: String, flush: Flush) -> Result<()> {
        if self.dir.append_if_whole(&self.name, format!("{line}\n").as_bytes(), flush)? {
            return Ok(());
        }
        // The last line is torn, or it is whole and an editor dropped the newline.
        let mut lines = self.read(usize::MAX)?.unwrap_or_else(|| vec![header]);
        lines.push(line);
        self.write(&lines)
    }

    fn unreadable(&self, error: io::Error) -> Error {
        Error::file("read", &self.dir.path().join(&self.name), error)
    }

    fn corrupt(&self, why: &str) -> Error {
        Error::corrupt(self.dir.path().join(&self.name).display(), why)
    }
}
