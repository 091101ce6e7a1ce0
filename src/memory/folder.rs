//! Makes a library equal to a folder of Markdown files.

use std::{
    collections::BTreeMap,
    path::{Path, PathBuf},
};

use super::{
    Memory,
    path::{Layout, MAX_LIBRARY_FILE_CHARS, MemoryPath, refusal},
};
use crate::{
    store::{
        memory::shown,
        state::knowledge::{MemoryIndex, Version},
    },
    types::{
        error::{Error, ErrorKind, Result},
        ids::short_hash,
        memory::Author,
    },
    util::threads::blocking,
};

const MAX_FILES: usize = 10_000;
const MAX_BYTES: u64 = 64 << 20;

impl Memory {
    /// Returns the paths that changed.
    pub(crate) async fn sync(&self, dir: PathBuf) -> Result<Vec<String>> {
        let files = blocking(move || read_folder(&dir)).await?;
        let (identity, mut locked) = self.lock().await?;
        let gone = locked.index.files.keys().filter(|path| !files.contains_key(*path));
        let mut versions: Vec<_> =
            gone.map(|path| Version::new(path, None, Author::Host)).collect();
        for (path, (content, digest)) in files {
            if locked.index.files.get(&path).is_none_or(|file| file.digest != digest) {
                versions.push(Version::new(&path, Some(content), Author::Host));
            }
        }
        let paths = versions.iter().map(|version| version.path.clone()).collect();
        for version in versions {
            locked.add(version).await?;
        }
        self.unlock(identity, locked).await;
        Ok(paths)
    }
}

/// Each file's content and its digest, by its path. This blocks.
fn read_folder(dir: &Path) -> Result<BTreeMap<String, (String, String)>> {
    let (mut files, mut bytes) = (BTreeMap::new(), 0);
    let mut index = MemoryIndex { is_plain: true, ..MemoryIndex::default() };
    let mut walk = ignore::WalkBuilder::new(dir);
    for entry in walk.standard_filters(false).hidden(true).follow_links(true).build() {
        let entry = entry.map_err(|why| unusable(dir, why))?;
        let (file, Some(path)) = (entry.path(), path_in(dir, entry.path())) else { continue };
        let size = file.metadata().map_err(|why| unusable(file, why))?;
        if !size.is_file() {
            continue;
        }
        bytes += size.len();
        if bytes > MAX_BYTES || files.len() == MAX_FILES {
            return Err(refusal("a library takes 10,000 files and 64 MiB from a folder; split it"));
        }
        let content = std::fs::read_to_string(file).map_err(|why| unusable(file, why))?;
        let content = MemoryPath::new(&path, Layout::Plain)?
            .complete_within(&content, MAX_LIBRARY_FILE_CHARS)?;
        let digest = short_hash(&content);
        index.add(&Version::new(&path, Some(content.clone()), Author::Host));
        if files.insert(path.clone(), (content, digest)).is_some() {
            return Err(refusal(format!("two files would both be {path}; rename one")));
        }
    }
    if files.is_empty() {
        let message = format!("{} has no Markdown file; name the library's folder", dir.display());
        return Err(Error::new(ErrorKind::NotFound, message));
    }
    let (chars, limit) = (index.shown_chars(), shown::limit(None));
    if chars > limit {
        return Err(refusal(format!(
            "the folder's top-level files, which are always shown, have {chars} characters in all, and can \
             have {limit}; move some into a directory"
        )));
    }
    Ok(files)
}

/// `None` unless it is named as Markdown is.
fn path_in(dir: &Path, file: &Path) -> Option<String> {
    file.extension()
        .filter(|it| it.eq_ignore_ascii_case("md") || it.eq_ignore_ascii_case("markdown"))?;
    let file = file.strip_prefix(dir).ok()?.with_extension("md");
    Some(Vec::from_iter(file.iter().map(|part| part.to_string_lossy())).join("/"))
}

fn unusable(path: &Path, why: impl std::fmt::Display) -> Error {
    let kind = if path.exists() { ErrorKind::InvalidInput } else { ErrorKind::NotFound };
    Error::new(
        kind,
        format!("{} can't be read ({why}), so the library is unchanged", path.display()),
    )
}
