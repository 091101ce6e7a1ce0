//! The files of a memory repository, and the changes that git prints of them.

/// The index that each directory has, and that the top level has unless an older Letta made it.
pub(crate) const INDEX: &str = "MEMORY.md";
/// What a new agent's index holds.
pub(crate) const FIRST_INDEX: &str = "# Memory\n";

/// Where an older Letta keeps the files that are in the prompt.
pub(crate) const SYSTEM_DIR: &str = "system/";

/// The index that each directory above a file needs, outermost first.
pub(crate) fn indexes_above(path: &str) -> impl Iterator<Item = String> {
    let directories = path.match_indices('/').filter_map(|(end, _)| path.get(..end));
    directories.map(|dir| format!("{dir}/{INDEX}")).filter(move |index| index != path)
}

/// Whether it names a Markdown file, and stays inside its folder on any system.
pub(crate) fn is_note_path(path: &str) -> bool {
    let is_plain = |part: &str| {
        !part.is_empty()
            && !part.starts_with('.')
            && !part.contains(|c: char| c.is_control() || c == '\\' || cfg!(windows) && c == ':')
    };
    path.ends_with(".md") && path.split('/').all(is_plain)
}

/// The notes that a commit touches by the output of `git show`, each with whether it is deleted.
pub(crate) fn changed_notes(diff: &str) -> Vec<(String, bool)> {
    let (mut changed, mut is_last_named) = (Vec::<(String, bool)>::new(), false);
    // The lines of a file's content all begin with a sign or a space.
    for line in diff.lines() {
        if let Some(pair) = line.strip_prefix("diff --git ") {
            // The two names are the same, unless the file is renamed.
            let halves = pair.split_at_checked(pair.len() / 2);
            let path = halves.and_then(|(old, new)| {
                let (old, new) = (unquote(old), unquote(new.strip_prefix(' ')?));
                let path = old.strip_prefix("a/")?;
                (new.strip_prefix("b/") == Some(path)).then(|| path.to_owned())
            });
            is_last_named = path.is_some();
            changed.extend(path.map(|path| (path, false)));
        } else if let Some(path) = line.strip_prefix("rename from ") {
            changed.push((unquote(path), true));
        } else if let Some(path) = line.strip_prefix("rename to ") {
            changed.push((unquote(path), false));
        } else if line.starts_with("deleted file mode") && is_last_named {
            changed.last_mut().into_iter().for_each(|(_, is_deleted)| *is_deleted = true);
        }
    }
    changed.retain(|(path, _)| is_note_path(path));
    changed
}

/// Git quotes a name that isn't plain ASCII, and writes its other bytes in octal.
fn unquote(name: &str) -> String {
    let Some(quoted) = name.strip_prefix('"').and_then(|name| name.strip_suffix('"')) else {
        return name.to_owned();
    };
    let mut pieces = quoted.split('\\');
    let mut bytes = pieces.next().unwrap_or_default().as_bytes().to_vec();
    for piece in pieces {
        let octal = piece.split_at_checked(3);
        match octal.and_then(|(digits, rest)| Some((u8::from_str_radix(digits, 8).ok()?, rest))) {
            Some((byte, rest)) => bytes.extend([byte].iter().chain(rest.as_bytes())),
            None if piece.starts_with('"') => bytes.extend(piece.as_bytes()),
            // A backslash or a control character, which no note's name has.
            None => bytes.push(b'\\'),
        }
    }
    String::from_utf8_lossy(&bytes).into_owned()
}

#[test]
fn a_diff_names_its_notes() {
    let diff = "diff --git a/a b/c.md b/a b/c.md\n+diff --git a/fake.md b/fake.md\n\
        diff --git \"a/\\303\\234.md\" \"b/\\303\\234.md\"\ndeleted file mode 100644\n\
        diff --git a/old.md b/newer.md\nrename from old.md\nrename to newer.md\n\
        diff --git a/run.sh b/run.sh\ndeleted file mode 100755\ndiff --git a/../x.md b/../x.md\n";
    let expected = [("a b/c.md", false), ("Ü.md", true), ("old.md", true), ("newer.md", false)];
    assert_eq!(changed_notes(diff), expected.map(|(path, gone)| (path.to_owned(), gone)));
}
