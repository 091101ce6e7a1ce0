//! Private directories, atomic writes, line files and OS locks. All of it blocks.

use std::{
    fs::{self, DirBuilder, File, OpenOptions},
    io::{self, ErrorKind as Io, Read, Seek, SeekFrom, Write},
    path::{Path, PathBuf},
};

use crate::types::error::{Error, ErrorKind, Result};

/// Begins the name of a file that is still being written.
const DRAFT_PREFIX: &str = ".draft-";

/// A directory that the crate owns. Paths are relative to it, and no symlink below it is followed.
#[derive(Clone, Debug)]
pub(crate) struct PrivateDir(PathBuf, Drafts);

/// Where a file is written before it is moved into place.
#[derive(Clone, Copy, Debug)]
enum Drafts {
    /// Beside it, which works even if its directory is a mount of its own.
    Beside,
    /// At the top, where those that a crash left are found without a search.
    OnTop,
}

impl PrivateDir {
    /// Creates the directory if it is missing. An existing one keeps its permissions.
    pub(crate) fn open(root: &Path) -> Result<Self> {
        if root.to_string_lossy().trim().is_empty() {
            let message = "the state directory is blank; name a directory, or leave it unset";
            return Err(Error::new(ErrorKind::InvalidConfig, message));
        }
        let create = || {
            let existed = root.is_dir();
            dir_builder().recursive(true).create(root)?;
            let root = root.canonicalize()?;
            if !existed {
                sync_parent(&root)?;
            }
            Ok(root)
        };
        create()
            .map(|root| Self(root, Drafts::Beside))
            .map_err(|error| Error::file("create the directory", root, error))
    }

    pub(crate) fn path(&self) -> &Path {
        &self.0
    }

    pub(crate) fn subdir(&self, name: &str) -> Result<Self> {
        self.attempt("create the directory", name, |path| {
            self.walk(Path::new(name), true)?;
            Ok(Self(path.to_owned(), Drafts::Beside))
        })
    }

    pub(crate) fn read(&self, name: &str) -> Result<Option<Vec<u8>>> {
        let Some(mut file) = self.open_to_read(name)? else { return Ok(None) };
        self.attempt("read", name, |_| {
            let mut bytes = Vec::new();
            file.read_to_end(&mut bytes).map(|_| Some(bytes))
        })
    }

    pub(crate) fn open_to_read(&self, name: &str) -> Result<Option<File>> {
        self.attempt("read", name, |path| {
            missing_is_none(self.walk(Path::new(name), false).and_then(|()| File::open(path)))
        })
    }

    /// Replaces the file so that a crash leaves the old content or the new, never a mix.
    pub(crate) fn write(&self, name: &str, bytes: &[u8]) -> Result<()> {
        self.attempt("write", name, |path| {
            self.make_room_for(name, path)?;
            let drafts = match self.1 {
                Drafts::Beside => path.parent().unwrap_or(&self.0),
                Drafts::OnTop => &self.0,
            };
            let mut file = tempfile::NamedTempFile::with_prefix_in(DRAFT_PREFIX, drafts)?;
            // The lock says that its writer is alive, where the file system has locks.
            let _ = fs2::FileExt::try_lock_exclusive(file.as_file());
            file.write_all(bytes)?;
            file.as_file().sync_all()?;
            let _ = fs2::FileExt::unlock(file.as_file());
            file.persist(path)?;
            sync_parent(path)
        })
    }

    /// For a directory whose files have to be erasable, and so must leave no draft unnoticed.
    pub(crate) fn with_drafts_on_top(self) -> Self {
        Self(self.0, Drafts::OnTop)
    }

    /// Removes the drafts in `dir` whose writers have died. One that can't be removed is left.
    pub(crate) fn remove_dead_drafts(&self, dir: &str) {
        let entries =
            self.walk(Path::new(dir), false).and_then(|()| fs::read_dir(self.0.join(dir)));
        for entry in entries.into_iter().flatten().flatten() {
            let is_dead = |draft: File| fs2::FileExt::try_lock_exclusive(&draft).is_ok();
            if entry.file_name().to_string_lossy().starts_with(DRAFT_PREFIX)
                && File::open(entry.path()).is_ok_and(is_dead)
            {
                let _ = fs::remove_file(entry.path());
            }
        }
    }

    /// Adds whole lines to the file, in place of a torn last line. Creates it if it is missing.
    pub(crate) fn append(&self, name: &str, lines: &[u8], flush: Flush) -> Result<()> {
        let appended =
            self.append_at(name, lines, flush, |file| seek_past_last_line(file).map(Some));
        if appended? { Ok(()) } else { self.write(name, lines) }
    }

    /// Adds whole lines to the file if it exists and its last line is whole, and says whether it did.
    pub(crate) fn append_if_whole(&self, name: &str, lines: &[u8], flush: Flush) -> Result<bool> {
        self.append_at(name, lines, flush, |file| Ok(seek_past_newline(file)))
    }

    fn append_at(
        &self,
        name: &str,
        lines: &[u8],
        flush: Flush,
        seek: impl FnOnce(&mut File) -> io::Result<Option<u64>>,
    ) -> Result<bool> {
        self.attempt("write", name, |path| {
            let opened = self
                .walk(Path::new(name), false)
                .and_then(|()| OpenOptions::new().read(true).write(true).open(path));
            let Some(mut file) = missing_is_none(opened)? else { return Ok(false) };
            let Some(end) = seek(&mut file)? else { return Ok(false) };
            let written = file.write_all(lines).and_then(|()| match flush {
                Flush::Now => file.sync_data(),
                Flush::Later => Ok(()),
            });
            if written.is_err() {
                // A write that reported failure must not be read back later.
                let _ = file.set_len(end);
            }
            written.map(|()| true)
        })
    }

    /// Moves a file, and says whether there was one.
    pub(crate) fn rename(&self, from: &str, to: &str) -> Result<bool> {
        self.attempt("move", from, |source| {
            if missing_is_none(self.walk(Path::new(from), false))?.is_none() {
                return Ok(false);
            }
            let target = self.0.join(to);
            self.make_room_for(to, &target)?;
            fs::rename(source, &target)?;
            sync_parent(&target)?;
            sync_parent(source).map(|()| true)
        })
    }

    /// Removes a file. A missing one is fine.
    pub(crate) fn remove(&self, name: &str) -> Result<()> {
        self.attempt("remove", name, |path| {
            let removed = self.walk(Path::new(name), false).and_then(|()| fs::remove_file(path));
            missing_is_none(removed)?.map_or(Ok(()), |()| sync_parent(path))
        })
    }

    /// Removes a directory with all that it holds. A missing one is fine.
    pub(crate) fn remove_tree(&self, name: &str) -> Result<()> {
        self.attempt("remove", name, |path| {
            let removed = self.walk(Path::new(name), false).and_then(|()| fs::remove_dir_all(path));
            missing_is_none(removed).map(drop)
        })
    }

    /// The directories with no file anywhere below them, each after those that it holds.
    pub(crate) fn empty_dirs(&self) -> Result<Vec<String>> {
        fn visit(root: &Path, dir: &str, empty: &mut Vec<String>) -> io::Result<bool> {
            let mut is_empty = true;
            for entry in missing_is_none(fs::read_dir(root.join(dir)))?.into_iter().flatten() {
                let entry = entry?;
                let inner = format!("{dir}{}/", entry.file_name().to_string_lossy());
                if entry.file_type()?.is_dir() && visit(root, &inner, empty)? {
                    empty.push(inner);
                } else {
                    is_empty = false;
                }
            }
            Ok(is_empty)
        }
        let mut empty = Vec::new();
        self.attempt("list", "", |_| visit(&self.0, "", &mut empty)).map(|_| empty)
    }

    /// Removes a directory unless it holds something, or can't be removed.
    pub(crate) fn remove_if_empty(&self, dir: &str) {
        let _ = self.walk(Path::new(dir), false).and_then(|()| fs::remove_dir(self.0.join(dir)));
    }

    /// The files below `dir`, as sorted relative paths, without unfinished temporary ones.
    pub(crate) fn files_below(&self, dir: &str) -> Result<Vec<String>> {
        let (mut files, mut dirs) = (Vec::new(), vec![dir.to_owned()]);
        while let Some(dir) = dirs.pop() {
            for path in self.children(&dir)? {
                if path.ends_with('/') { dirs.push(path) } else { files.push(path) }
            }
        }
        files.sort_unstable();
        Ok(files)
    }

    /// The paths of what a directory holds, but for hidden files. A directory's ends with `/`.
    pub(crate) fn children(&self, dir: &str) -> Result<Vec<String>> {
        self.attempt("list", dir, |_| {
            let mut paths = Vec::new();
            let entries =
                self.walk(Path::new(dir), false).and_then(|()| fs::read_dir(self.0.join(dir)));
            let gap = if dir.is_empty() || dir.ends_with('/') { "" } else { "/" };
            for entry in missing_is_none(entries)?.into_iter().flatten() {
                let entry = entry?;
                let name = entry.file_name().to_string_lossy().into_owned();
                if !name.starts_with('.') {
                    let end = if entry.file_type()?.is_dir() { "/" } else { "" };
                    paths.push(format!("{dir}{gap}{name}{end}"));
                }
            }
            Ok(paths)
        })
    }

    /// Creates it if it is missing. Not for appending, since Windows then refuses to cut it.
    fn open_lock_file(&self, name: &str) -> Result<File> {
        self.attempt("write", name, |path| {
            self.make_room_for(name, path)?;
            let mut options = OpenOptions::new();
            #[cfg(unix)]
            std::os::unix::fs::OpenOptionsExt::mode(&mut options, 0o600);
            options.read(true).write(true).create(true).truncate(false).open(path)
        })
    }

    /// Takes an OS lock, which lasts until every copy of the file is closed, and signs it.
    ///
    /// If it is taken, the error is `Busy` and names the holder.
    pub(crate) fn try_lock(&self, name: &str, holder: &str) -> Result<File> {
        let mut file = self.open_lock_file(name)?;
        match fs2::FileExt::try_lock_exclusive(&file) {
            Ok(()) => self.attempt("write", name, |_| {
                file.set_len(0)?;
                file.write_all(holder.as_bytes())?;
                Ok(file)
            }),
            Err(error) if error.kind() == fs2::lock_contended_error().kind() => {
                let mut owner = String::new();
                let _ = file.read_to_string(&mut owner);
                let owner = if owner.is_empty() { "another process" } else { &owner };
                Err(Error::busy(&self.0.display().to_string(), owner))
            }
            Err(error) => Err(Error::file("lock", &self.0.join(name), error)),
        }
    }

    fn attempt<T>(
        &self,
        action: &str,
        name: &str,
        work: impl FnOnce(&Path) -> io::Result<T>,
    ) -> Result<T> {
        let path = self.0.join(name);
        work(&path).map_err(|error| Error::file(action, &path, error))
    }

    fn make_room_for(&self, name: &str, path: &Path) -> io::Result<()> {
        self.walk(Path::new(name).parent().unwrap_or(Path::new("")), true)?;
        missing_is_none(refuse_symlink(path)).map(drop)
    }

    /// Checks each part of `relative`, and creates the missing ones as directories if asked to.
    fn walk(&self, relative: &Path, create: bool) -> io::Result<()> {
        let mut path = self.0.clone();
        for part in relative.components() {
            if !matches!(part, std::path::Component::Normal(_)) {
                return Err(io::Error::other("the path leaves its directory"));
            }
            path.push(part);
            match refuse_symlink(&path) {
                Err(error) if create && error.kind() == Io::NotFound => {
                    match dir_builder().create(&path) {
                        Err(error) if error.kind() != Io::AlreadyExists => return Err(error),
                        _ => sync_parent(&path)?,
                    }
                }
                other => other?,
            }
        }
        Ok(())
    }
}

/// When an append reaches the disk.
#[derive(Clone, Copy, Debug)]
pub(crate) enum Flush {
    /// Before the call returns.
    Now,
    /// With the next write that is flushed.
    Later,
}

fn dir_builder() -> DirBuilder {
    #[cfg_attr(not(unix), allow(unused_mut))]
    let mut builder = DirBuilder::new();
    #[cfg(unix)]
    std::os::unix::fs::DirBuilderExt::mode(&mut builder, 0o700);
    builder
}

fn refuse_symlink(path: &Path) -> io::Result<()> {
    if fs::symlink_metadata(path)?.is_symlink() {
        return Err(io::Error::other(format!("{} is a symlink", path.display())));
    }
    Ok(())
}

fn missing_is_none<T>(result: io::Result<T>) -> io::Result<Option<T>> {
    match result {
        Err(error) if error.kind() == Io::NotFound => Ok(None),
        other => other.map(Some),
    }
}

fn sync_parent(path: &Path) -> io::Result<()> {
    match path.parent() {
        Some(parent) if cfg!(unix) => File::open(parent)?.sync_all(),
        _ => Ok(()),
    }
}

/// The file's length, if it ends with a line break.
fn seek_past_newline(file: &mut File) -> Option<u64> {
    let (at, mut last) = (file.seek(SeekFrom::End(-1)).ok()?, [0]);
    file.read_exact(&mut last).ok().filter(|()| last == *b"\n").map(|()| at + 1)
}

/// Cuts off a torn last line, and returns the new length.
fn seek_past_last_line(file: &mut File) -> io::Result<u64> {
    if let Some(length) = seek_past_newline(file) {
        return Ok(length);
    }
    let (mut end, mut block) = (file.seek(SeekFrom::End(0))?, [0; 512]);
    while end > 0 {
        let start = end.saturating_sub(block.len() as u64);
        let block = &mut block[..(end - start) as usize];
        file.seek(SeekFrom::Start(start))?;
        file.read_exact(block)?;
        if let Some(newline) = block.iter().rposition(|&byte| byte == b'\n') {
            let whole = start + newline as u64 + 1;
            file.set_len(whole)?;
            return file.seek(SeekFrom::Start(whole));
        }
        end = start;
    }
    // The first line is always written atomically, so this is damage and not a torn write.
    Err(io::Error::new(Io::InvalidData, "the file holds no whole line"))
}
