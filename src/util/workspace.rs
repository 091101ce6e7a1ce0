//! Working directories, and the allowlist that they must lie within.

use std::{
    fmt::Display,
    io,
    path::{Component, Path, PathBuf},
    sync::Arc,
};

use super::threads::blocking;
use crate::types::error::{Error, ErrorKind, Result};

#[derive(Clone, Debug)]
pub(crate) struct Allowlist(Arc<[PathBuf]>);

impl Allowlist {
    pub(crate) fn new(roots: &[PathBuf]) -> Result<Self> {
        let expand = |root: &PathBuf| {
            expand(root).map_err(|why| {
                let message = format!("the allowed directory {root:?} {why}");
                Error::new(ErrorKind::InvalidConfig, message)
            })
        };
        roots.iter().map(expand).collect::<Result<_>>().map(Self)
    }

    /// The real path of an allowed directory, which is created if it is missing.
    pub(crate) async fn admit(&self, dir: &Path) -> Result<PathBuf> {
        let (this, dir) = (self.clone(), dir.to_owned());
        blocking(move || {
            let wanted = expand(&dir).map_err(|why| refused(&dir, why))?;
            let real = this.check(&wanted)?;
            std::fs::create_dir_all(&real).map_err(|error| unusable(&dir, &error))?;
            // A symlink may have appeared since the first look.
            this.check(&real)
        })
        .await
    }

    fn check(&self, dir: &Path) -> Result<PathBuf> {
        let real = resolve(dir).map_err(|error| unusable(dir, &error))?;
        let holds = |root: &PathBuf| resolve(root).is_ok_and(|root| real.starts_with(root));
        if !self.0.iter().any(holds) {
            let leads = if real == dir { "is".to_owned() } else { format!("leads to {real:?},") };
            let next = "choose another, or add it with `RuntimeBuilder::allow_directory`";
            Err(refused(dir, format_args!("{leads} outside the allowlist; {next}")))
        } else if real.to_str().is_none() {
            Err(refused(dir, "is not valid Unicode, so Letta can't be told of it; rename it"))
        } else if real.exists() && !real.is_dir() {
            Err(refused(dir, "is a file; name a directory"))
        } else {
            Ok(real)
        }
    }
}

fn expand(path: &Path) -> Result<PathBuf, &'static str> {
    // After a symlink, `..` leads somewhere else than it seems to.
    if path.components().any(|part| part == Component::ParentDir) {
        return Err("has `..` in it; name it directly");
    }
    match path.strip_prefix("~") {
        Ok(below_home) => directories::BaseDirs::new()
            .map(|dirs| dirs.home_dir().join(below_home))
            .ok_or("starts with `~`, and there is no home directory; set HOME"),
        Err(_) if path.is_absolute() => Ok(path.to_owned()),
        Err(_) => Err("is relative; make it absolute, or start it with `~/`"),
    }
}

/// Where a path leads, also if it or a symlink's target is yet to be created.
pub(crate) fn resolve(path: &Path) -> io::Result<PathBuf> {
    // As many as Linux follows.
    follow(PathBuf::new(), path, &mut 40)
}

fn follow(mut real: PathBuf, path: &Path, links_left: &mut u32) -> io::Result<PathBuf> {
    for part in path.components() {
        real.push(part);
        match real.symlink_metadata() {
            Ok(found) if found.is_symlink() => {
                // Those of `/proc` lead somewhere else for each process.
                if *links_left == 0 || real.starts_with("/proc") {
                    return Err(io::Error::other("its symlinks can't be followed"));
                }
                *links_left -= 1;
                let target = real.read_link()?;
                real.pop();
                real = follow(real, &target, links_left)?;
            }
            Ok(_) => real = real.canonicalize()?,
            Err(error)
                if error.kind() == io::ErrorKind::NotFound && part != Component::ParentDir => {}
            Err(error) => return Err(error),
        }
    }
    Ok(real)
}

fn refused(dir: &Path, why: impl Display) -> Error {
    Error::new(ErrorKind::DirectoryRefused, format!("the working directory {dir:?} {why}"))
}

fn unusable(dir: &Path, error: &io::Error) -> Error {
    refused(dir, format_args!("can't be used ({error}); check the path and its permissions"))
}

#[cfg(all(test, unix))]
mod tests {
    use super::*;

    #[test]
    fn only_a_bare_tilde_is_the_home_directory() {
        let home = directories::BaseDirs::new().unwrap().home_dir().to_owned();
        assert_eq!(expand(Path::new("~/src/app")), Ok(home.join("src/app")));
        assert_eq!(expand(Path::new("~")), Ok(home));
        assert_eq!(expand(Path::new("/srv/~")), Ok("/srv/~".into()));
        assert!(expand(Path::new("~root/src")).is_err());
    }

    #[tokio::test]
    async fn an_allowed_root_may_be_a_symlink_or_missing() {
        let dir = tempfile::tempdir().unwrap();
        let base = dir.path().canonicalize().unwrap();
        std::fs::create_dir(base.join("real")).unwrap();
        std::os::unix::fs::symlink(base.join("real"), base.join("link")).unwrap();
        let allowed = Allowlist::new(&[base.join("link"), base.join("later")]).unwrap();
        assert_eq!(allowed.admit(&base.join("link/a")).await, Ok(base.join("real/a")));
        assert_eq!(allowed.admit(&base.join("later/a/")).await, Ok(base.join("later/a")));
    }
}
