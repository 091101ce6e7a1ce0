//! Looks at directories, which a running Letta may be changing.

use std::{
    fs,
    io::ErrorKind,
    path::{Path, PathBuf},
    process::Command,
};

/// The files at and below a path, in order.
pub fn files_below(path: &Path) -> Vec<PathBuf> {
    let Ok(entries) = fs::read_dir(path) else {
        return Vec::from_iter(path.is_file().then(|| path.to_owned()));
    };
    let mut files: Vec<_> = entries.flat_map(|entry| files_below(&entry.unwrap().path())).collect();
    files.sort();
    files
}

pub fn files_that_mention(dir: &Path, text: &str) -> Vec<PathBuf> {
    let mut files = files_below(dir);
    files.retain(|file| match fs::read(file) {
        Ok(bytes) => String::from_utf8_lossy(&bytes).contains(text),
        // Letta's and git's locks come and go, even after a turn has ended.
        Err(error) if error.kind() == ErrorKind::NotFound => false,
        Err(error) => panic!("can't read {file:?}: {error}"),
    });
    files
}

pub fn mentions(dir: &Path, text: &str) -> bool {
    !files_that_mention(dir, text).is_empty()
}

/// Only for a directory that nothing is writing to.
pub fn copy_tree(from: &Path, to: &Path) {
    fs::create_dir_all(to).unwrap();
    assert!(Command::new("cp").arg("-a").arg(from.join(".")).arg(to).status().unwrap().success());
}
