//! Where a call of a built-in file tool would lead, with its paths read as Letta reads them.

use std::{
    env,
    ffi::OsString,
    io,
    path::{Component, Path, PathBuf},
};

use ignore::{WalkBuilder, overrides::OverrideBuilder};

use crate::{
    letta::{
        Server,
        process::home::BACKEND_VARIABLE,
        protocol::builtin::{self, Access},
    },
    types::message::ToolCall,
    util::workspace::resolve,
};

/// How many files of a search are looked at, before a person is asked about the rest.
const MAX_ENTRIES: usize = 500_000;

/// From the harmless to the worst.
#[derive(Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Reach {
    Inside,
    /// With a warning for the person who is asked.
    Outside(String),
    /// With what the model is told.
    Refused(String),
}

/// What the calls of all conversations are held to.
#[derive(Debug)]
pub(crate) struct Bounds {
    /// The state directory, and any other that the host has given Letta for its agents.
    private: Vec<PathBuf>,
    /// The names of the variables that the host has given Letta.
    variables: Vec<OsString>,
}

/// The real paths of the directories that one call is held to.
struct Grounds {
    directory: Option<PathBuf>,
    private: Vec<PathBuf>,
}

impl Bounds {
    pub(crate) fn new<'a>(state_dir: &Path, servers: impl Iterator<Item = &'a Server>) -> Self {
        let mut bounds = Self { private: vec![state_dir.to_owned()], variables: Vec::new() };
        for (name, value) in servers.flat_map(|server| &server.env) {
            bounds.variables.push(name.clone());
            if name == BACKEND_VARIABLE {
                bounds.private.extend(std::path::absolute(value.expose()));
            }
        }
        bounds
    }

    /// With no `directory`, every path is outside. This blocks.
    pub(crate) fn reach(&self, call: &ToolCall, directory: Option<&Path>) -> Reach {
        let reach = |access: &Access| {
            let (Access::Read(text) | Access::Change(text) | Access::Search { root: text, .. }) =
                access;
            if builtin::expands_paths(&call.name) && self.is_expanded(text) {
                let why = "A path can't have `~` or a variable in it. Write it in full.";
                return Reach::Refused(why.to_owned());
            }
            let judged = self.grounds(directory).and_then(|grounds| grounds.judge(access, text));
            judged.unwrap_or_else(|error| {
                Reach::Refused(format!("The path {text:?} can't be used ({error}). Check it."))
            })
        };
        builtin::accesses(call).iter().map(reach).max().unwrap_or(Reach::Inside)
    }

    fn grounds(&self, directory: Option<&Path>) -> io::Result<Grounds> {
        // If it is gone, Letta works in a directory of its own.
        let gone = |_| io::Error::other("the working directory is gone");
        Ok(Grounds {
            directory: directory.map(Path::canonicalize).transpose().map_err(gone)?,
            private: self.private.iter().map(|dir| resolve(dir)).collect::<io::Result<_>>()?,
        })
    }

    /// Letta leaves a variable that isn't set as it is, so `routes/$id.tsx` names that file. Which
    /// it has set itself is unknown, but they have no small letters.
    fn is_expanded(&self, path: &str) -> bool {
        let is_variable = |rest: &str| {
            let end = rest.find(|c: char| !c.is_ascii_alphanumeric() && c != '_');
            let name = &rest[..end.unwrap_or(rest.len())];
            let may_be_set = || {
                !name.contains(char::is_lowercase)
                    || env::var_os(name).is_some()
                    || self.variables.iter().any(|given| given == name)
            };
            rest.starts_with('{') || name.starts_with(|c: char| !c.is_ascii_digit()) && may_be_set()
        };
        path == "~" || path.starts_with("~/") || path.split('$').skip(1).any(is_variable)
    }
}

impl Grounds {
    fn judge(&self, access: &Access, text: &str) -> io::Result<Reach> {
        let path = match (Path::new(text), &self.directory) {
            (path, _) if path.is_absolute() => path.to_owned(),
            (path, Some(directory)) => join(directory, path),
            (_, None) => return Ok(Reach::Outside("Its working directory is unknown.".to_owned())),
        };
        let real = resolve(&path)?;
        Ok(match access {
            Access::Read(_) | Access::Search { .. } if self.is_overflow(&real) => Reach::Inside,
            Access::Read(_) => self.place(&real),
            // Removing a link changes the directory that it is in.
            Access::Change(_) => match path.parent().zip(path.file_name()) {
                Some((parent, name)) => {
                    self.place(&real).max(self.place(&resolve(parent)?.join(name)))
                }
                None => self.place(&real),
            },
            Access::Search { glob, follows_links, .. } => match self.place(&real) {
                refused @ Reach::Refused(_) => refused,
                root => root.max(self.search(&path, &real, glob.as_deref(), *follows_links)?),
            },
        })
    }

    fn place(&self, real: &Path) -> Reach {
        let directory = self.directory.as_deref().filter(|directory| real.starts_with(directory));
        // The directory of conversations that have none of their own is within the state directory.
        let is_apart = |private: &Path| {
            directory
                .is_some_and(|directory| directory != private && directory.starts_with(private))
        };
        if self.private.iter().any(|private| real.starts_with(private) && !is_apart(private)) {
            let why = "The call would reach the application's own files, which no tool may use. If \
                       it is a search, narrow its path or its glob.";
            Reach::Refused(why.to_owned())
        } else if directory.is_some() {
            Reach::Inside
        } else {
            Reach::Outside(format!("It reaches {real:?}, which is outside the working directory."))
        }
    }

    fn is_overflow(&self, real: &Path) -> bool {
        let dirs = real.parent().zip(self.directory.as_deref());
        dirs.is_some_and(|(parent, directory)| parent.ends_with(builtin::overflow_dir(directory)))
    }

    /// Goes through the files that ripgrep could.
    fn search(
        &self,
        root: &Path,
        real_root: &Path,
        glob: Option<&str>,
        follows_links: bool,
    ) -> io::Result<Reach> {
        let below = self.private.iter().filter_map(|dir| dir.strip_prefix(real_root).ok());
        let private: Vec<_> = below.map(|dir| root.join(dir)).collect();
        // With no links to follow, it can only meet a private directory below its root.
        if !follows_links && private.is_empty() {
            return Ok(Reach::Inside);
        }
        let mut globs = OverrideBuilder::new(self.directory.as_deref().unwrap_or(root));
        glob.map(|glob| globs.add(glob)).transpose().map_err(io::Error::other)?;
        let mut walk = WalkBuilder::new(root);
        walk.overrides(globs.build().map_err(io::Error::other)?);

        // An ignore file can hide a directory or bring a hidden one back, and another call can
        // rewrite it before the search runs. So only the glob keeps a search from a private one.
        let mut to_private = walk.clone();
        to_private.standard_filters(false).filter_entry(move |entry| {
            private.iter().any(|dir| dir.starts_with(entry.path()) || entry.path().starts_with(dir))
        });
        let reach = self.worst_of(&to_private)?;
        if !follows_links || matches!(reach, Reach::Refused(_)) {
            return Ok(reach);
        }
        // Where Letta follows links it takes hidden files too. Its global ignore file is not the host's.
        walk.follow_links(true).hidden(false).git_global(false);
        Ok(reach.max(self.worst_of(walk.add_custom_ignore_filename(".rgignore"))?))
    }

    fn worst_of(&self, walk: &WalkBuilder) -> io::Result<Reach> {
        let (mut worst, mut judged) = (Reach::Inside, PathBuf::new());
        for (count, entry) in walk.build().flatten().enumerate() {
            if count == MAX_ENTRIES {
                let warning = "It goes through too many files to tell where they all are.";
                return Ok(worst.max(Reach::Outside(warning.to_owned())));
            }
            let is_file = entry.file_type().is_some_and(|kind| kind.is_file());
            let Some(parent) = entry.path().parent().filter(|_| is_file && entry.depth() > 0)
            else {
                continue;
            };
            if parent != judged {
                parent.clone_into(&mut judged);
                match self.place(&resolve(parent)?) {
                    refused @ Reach::Refused(_) => return Ok(refused),
                    outside if worst == Reach::Inside => worst = outside,
                    _ => {}
                }
            }
        }
        Ok(worst)
    }
}

/// Node takes `..` out of a relative path before any link is followed.
fn join(directory: &Path, relative: &Path) -> PathBuf {
    let mut path = directory.to_owned();
    for part in relative.components() {
        match part {
            Component::ParentDir => drop(path.pop()),
            Component::CurDir => {}
            _ => path.push(part),
        }
    }
    path
}
