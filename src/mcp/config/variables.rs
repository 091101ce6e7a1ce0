//! The placeholders in a config file's texts.

use std::{
    collections::HashMap,
    env,
    path::{Path, PathBuf},
};

#[derive(Default)]
pub(super) struct Variables {
    pub environment: HashMap<String, String>,
    pub home: Option<PathBuf>,
    /// The project that the file belongs to.
    pub workspace: Option<PathBuf>,
}

impl Variables {
    pub(super) fn of_host(file: Option<&Path>) -> Self {
        let unicode = env::vars_os().filter_map(|(name, value)| {
            Some((name.into_string().ok()?, value.into_string().ok()?))
        });
        Self {
            environment: unicode.collect(),
            home: env::home_dir(),
            workspace: file.and_then(workspace_of),
        }
    }

    /// Fills in each `${…}` that names something. Others, such as a shell's `${1}`, stay.
    pub(super) fn expand(&self, mut text: &str) -> Result<String, String> {
        let mut expanded = String::new();
        while let Some((before, rest)) = text.split_once("${")
            && let Some((placeholder, after)) = rest.split_once('}')
        {
            let value = self.value(placeholder)?.unwrap_or_else(|| format!("${{{placeholder}}}"));
            expanded.extend([before, &value]);
            text = after;
        }
        Ok(expanded + text)
    }

    fn value(&self, placeholder: &str) -> Result<Option<String>, String> {
        let unknown = || {
            format!("${{{placeholder}}}, which can't be filled in; use a value or ${{VARIABLE}}")
        };
        let path = |path: &Option<PathBuf>| {
            path.as_deref()
                .and_then(Path::to_str)
                .map(|path| Some(path.to_owned()))
                .ok_or_else(unknown)
        };
        let variable = placeholder.strip_prefix("env:").unwrap_or(placeholder);
        let (name, default) = variable
            .split_once(":-")
            .map_or((variable, None), |(name, default)| (name, Some(default)));
        match name {
            "userHome" => path(&self.home),
            "workspaceFolder" | "workspaceRoot" => path(&self.workspace),
            "pathSeparator" | "/" => Ok(Some(std::path::MAIN_SEPARATOR.to_string())),
            _ if ["input:", "config:", "command:"].iter().any(|kind| name.starts_with(kind)) => {
                Err(unknown())
            }
            _ if !is_name(name) => Ok(None),
            _ => {
                let set = self
                    .environment
                    .get(name)
                    .filter(|value| default.is_none() || !value.is_empty());
                let value = set.map(String::as_str).or(default).map(|value| Some(value.to_owned()));
                value.ok_or_else(|| format!("the variable {name}, which is not set; set it"))
            }
        }
    }

    /// Gives the usual form to a last word such as `$TOKEN` or `{env:TOKEN}`, which is how some
    /// programs write a variable's or a header's value.
    pub(super) fn with_braces(text: &str) -> String {
        let (before, word) = text.split_at(text.rfind(' ').map_or(0, |space| space + 1));
        let bare = word.strip_prefix('$').filter(|name| !name.contains(char::is_lowercase));
        match bare.or_else(|| word.strip_prefix("{env:")?.strip_suffix('}')) {
            Some(name) if is_name(name) => format!("{before}${{{name}}}"),
            _ => text.to_owned(),
        }
    }

    /// A program or a directory, where `~` is the user's home.
    pub(super) fn path(&self, text: &str) -> Result<PathBuf, String> {
        let text = text.trim();
        if text.contains(char::is_control) {
            return Err(format!(
                "has a control character in {text:?}; write each `\\` of a path as `\\\\`"
            ));
        }
        Ok(match (Path::new(text).strip_prefix("~"), &self.home) {
            (Ok(rest), Some(home)) => home.join(rest),
            _ => text.into(),
        })
    }
}

fn is_name(text: &str) -> bool {
    text.starts_with(|c: char| c.is_ascii_alphabetic() || c == '_')
        && text.chars().all(|c| c.is_ascii_alphanumeric() || c == '_')
}

/// The file's folder, or the one above if that is an editor's, such as `.vscode`.
fn workspace_of(file: &Path) -> Option<PathBuf> {
    let file = std::path::absolute(file).ok()?;
    let folder = file.parent()?;
    let is_editors = [".vscode", ".cursor", ".roo"].iter().any(|name| folder.ends_with(name));
    Some(if is_editors { folder.parent()? } else { folder }.to_owned())
}
