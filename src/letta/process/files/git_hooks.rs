//! Spares a new agent the check of its first commit.
//!
//! Letta's hook starts Node twice to check each commit of memory. The first commit holds only Letta's own
//! empty index, and that check is a third of what a new tenant costs. So git is pointed at hooks that
//! pass the first commit, and hand every later one to Letta's.

use crate::{types::error::Result, util::fs::PrivateDir};

/// Git includes the [`CONFIG`] file in the repositories of a private server's memories, and in no others.
pub(in crate::letta) const INCLUDE: &str =
    "includeIf.gitdir:letta/backend/memfs/*/memory/.git.path";
/// Relative to the backend's directory.
pub(in crate::letta) const CONFIG: &str = "letta-agent/git-config";

const HOOK: &str = r#"#!/bin/sh
git rev-parse --quiet --verify HEAD >/dev/null || exit 0
hook=.git/hooks/${0##*/}
[ ! -x "$hook" ] || exec "$hook" "$@"
"#;

/// This blocks.
pub(super) fn install(backend: &PrivateDir) -> Result<()> {
    #[cfg(unix)]
    {
        use std::{fs, os::unix::fs::PermissionsExt};
        for name in ["letta-agent/hooks/pre-commit", "letta-agent/hooks/post-commit"] {
            backend.write(name, HOOK.as_bytes())?;
            let path = backend.path().join(name);
            fs::set_permissions(&path, fs::Permissions::from_mode(0o700))
                .map_err(|error| crate::types::error::Error::file("write", &path, error))?;
        }
        // A hook runs in the memory's folder.
        backend.write(CONFIG, b"[core]\nhooksPath = ../../../letta-agent/hooks\n")?;
    }
    Ok(())
}
