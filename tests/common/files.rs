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

/// Kills the server whose input is this state directory's lock file, which no other process has open
/// as its input. Says whether there was one. Only Linux can tell.
pub fn kill_letta_in(state_dir: &Path) -> bool {
    let lock = state_dir.canonicalize().unwrap().join("letta/backend/letta-agent.lock");
    let processes = fs::read_dir("/proc").into_iter().flatten().flatten();
    let servers: Vec<_> = processes
        .filter(|process| fs::read_link(process.path().join("fd/0")).is_ok_and(|it| it == lock))
        .map(|process| process.file_name())
        .collect();
    !servers.is_empty() && Command::new("kill").arg("-KILL").args(servers).status().is_ok()
}
