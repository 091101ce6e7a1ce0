//! Gives a memory file the frontmatter that Letta demands, and loses none that it came with.

use super::path::Layout;

/// Letta takes only a few keys, and in the indexed layout only on one line each. Whatever else the file's own frontmatter holds
/// stays at the top of its text, as a second block.
pub(super) fn complete(content: &str, stem: &str, layout: Layout) -> String {
    let (allowed, required): (&[&str], &[&str]) = match layout {
        Layout::Indexed | Layout::Plain => (&["name", "description"], &["name", "description"]),
        Layout::System => (&["description", "read_only", "limit"], &["description"]),
    };
    let (lines, body) = split(content).unwrap_or((Vec::new(), content));
    let (mut kept, mut moved, mut seen) = (String::new(), String::new(), Vec::new());
    let mut in_kept_value = false;
    for (at, line) in lines.iter().enumerate() {
        if in_kept_value && line.starts_with([' ', '\t']) {
            kept.push_str(line);
            continue;
        }
        let (key, value) = line.split_once(':').unwrap_or_default();
        let runs_on = lines.get(at + 1).is_some_and(|next| next.starts_with([' ', '\t', '-']));
        in_kept_value = allowed.contains(&key.trim_end())
            && (!runs_on || layout == Layout::System)
            && !matches!(value.trim(), "" | "\"\"" | "''");
        if in_kept_value {
            seen.push(key.trim_end());
            kept.push_str(line);
        } else if !line.trim().is_empty() || !moved.is_empty() {
            moved.push_str(line);
        }
    }

    let words: String = stem.chars().map(|c| if c.is_alphanumeric() { c } else { ' ' }).collect();
    let words = if words.trim().is_empty() { "notes" } else { words.trim() };
    for key in required.iter().filter(|key| !seen.contains(key)) {
        let opening = if *key == "name" { "" } else { "Notes on " };
        kept.push_str(&format!("{key}: {opening}{words}\n"));
    }
    match moved.is_empty() {
        true => format!("---\n{kept}---\n{body}"),
        false => format!("---\n{kept}---\n---\n{moved}---\n{body}"),
    }
}

/// What the frontmatter says under a key.
pub(super) fn values<'a>(content: &'a str, key: &str) -> Vec<&'a str> {
    let lines =
        split(content).unwrap_or_default().0.into_iter().filter_map(|line| line.split_once(':'));
    lines.filter(|(name, _)| name.trim_end() == key).map(|(_, value)| value.trim()).collect()
}

/// The text after the frontmatter.
pub(crate) fn body(content: &str) -> &str {
    split(content).map_or(content, |(_, body)| body)
}

/// The lines of the frontmatter, each with its line end, and the text after it.
fn split(content: &str) -> Option<(Vec<&str>, &str)> {
    let is_fence = |line: &str| line.trim_end() == "---";
    let mut lines = content.split_inclusive('\n');
    let (mut taken, mut inside) = (lines.next().filter(|line| is_fence(line))?.len(), Vec::new());
    for line in lines {
        taken += line.len();
        if is_fence(line) {
            return Some((inside, content.get(taken..)?));
        }
        inside.push(line);
    }
    None
}

#[test]
fn frontmatter_is_completed_and_nothing_of_it_is_lost() {
    const ADDED: &str = "---\nname: tea\ndescription: Notes on tea\n---\n";
    let completed = |content: &str| complete(content, "tea", Layout::Indexed);
    for own in
        ["Green.", "---\nA rule, and no frontmatter.", "---\ntitle: Tea\ntags:\n  - a\n---\nGreen."]
    {
        assert_eq!(completed(own), format!("{ADDED}{own}"));
        assert_eq!(completed(&completed(own)), completed(own));
    }
    let folded = "---\ndescription: >\n  Long\n  text\n---\nGreen.";
    assert_eq!(complete(folded, "tea", Layout::System), folded);
    assert_eq!(
        completed("--- \nname: Chai\ntitle: Tea\n---\nGreen."),
        "---\nname: Chai\ndescription: Notes on tea\n---\n---\ntitle: Tea\n---\nGreen."
    );
}
