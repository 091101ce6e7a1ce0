//! The tools that a config entry turns on or off.

use globset::{GlobBuilder, GlobSet};

/// A tool is offered if it is in every list of the wanted, and in none of the unwanted.
#[derive(Clone, Default)]
pub(super) struct ToolFilter {
    wanted: Vec<GlobSet>,
    unwanted: Vec<GlobSet>,
}

impl ToolFilter {
    /// Adds a list of names, in which `*` and `?` are wildcards. Some programs put the server's name
    /// before a tool's. The error is what can't be read.
    pub(super) fn add(
        &mut self,
        server: &str,
        names: &[String],
        is_wanted: bool,
    ) -> Result<(), String> {
        let prefixes = [format!("mcp__{server}__"), format!("{server}__"), format!("{server}/")];
        let mut globs = Vec::new();
        for name in names.iter().map(|name| name.trim()) {
            let short = prefixes.iter().find_map(|prefix| name.strip_prefix(prefix.as_str()));
            // Read as a name, a regular expression or a list in one text would turn nothing off.
            let is_plain = |c: char| c.is_alphanumeric() || "_-./:*?".contains(c);
            if !short.unwrap_or(name).chars().all(is_plain) || name.contains(".*") {
                return Err(format!("{name:?}"));
            }
            for form in short.into_iter().chain([name]) {
                // A slip in its case must not leave a tool on.
                let glob = GlobBuilder::new(form).case_insensitive(!is_wanted).build();
                globs.push(glob.map_err(|_| format!("{name:?}"))?);
            }
        }
        let list = GlobSet::new(globs).map_err(|_| "too many names".to_owned())?;
        let lists = if is_wanted { &mut self.wanted } else { &mut self.unwanted };
        lists.push(list);
        Ok(())
    }

    pub(super) fn offers(&self, tool: &str) -> bool {
        let has = |list: &GlobSet| list.is_match(tool);
        self.wanted.iter().all(has) && !self.unwanted.iter().any(has)
    }
}
