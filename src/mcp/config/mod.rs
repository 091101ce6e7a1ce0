//! Reads the `mcpServers` JSON that people keep for other programs.

mod entry;
#[cfg(test)]
mod tests;
mod variables;

use std::{fs, io::Read, path::Path};

use jsonc_parser::ParseOptions;
use serde_json::{Map, Value};

use self::{entry::Entry, variables::Variables};
use super::McpServer;
use crate::{
    types::error::{Error, ErrorKind, Result},
    util::threads::blocking,
};

const MAX_FILE_BYTES: u64 = 16 << 20;

/// Where programs keep the entries, the commonest first.
const PLACES: [&str; 6] =
    ["/mcpServers", "/mcp_servers", "/context_servers", "/mcp/servers", "/servers", "/mcp"];

/// The entries of an `mcpServers` JSON text, as other programs keep it.
///
/// **It names programs to run, and variables to give them**, so trust it as you would a script.
///
/// ```
/// # use letta_agent::mcp::McpConfig;
/// let config = McpConfig::from_json(r#"{"mcpServers": {
///     "time": {"command": "uvx", "args": ["mcp-server-time"]},
///     "old": {"type": "sse", "url": "https://example.com/sse"}
/// }}"#)?;
/// assert_eq!(config.servers[0].name(), "time");
/// assert!(config.skipped[0].to_string().contains("\"old\""));
/// # Ok::<(), letta_agent::Error>(())
/// ```
///
/// # What is read
///
/// The JSON can have comments and trailing commas.
///
/// | Part | Read as |
/// |---|---|
/// | the entries | under `mcpServers`, `servers`, `mcp`, `mcp.servers` or `context_servers`, or alone |
/// | a program | `command` (a text or a list), `args`, `env` or `environment`, `cwd` |
/// | an endpoint | `url`, `serverUrl` or `httpUrl`, and `headers` |
/// | `disabled`, `enabled` | obeyed |
/// | `tools`, `includeTools`, `enabledTools`, `allowedTools`, `tools.include` | the only tools to offer, by name or with `*` and `?` |
/// | `excludeTools`, `disabledTools`, `blockedTools`, `tools.exclude` | tools never to offer, in the same form |
/// | `autoApprove`, `alwaysAllow`, `trust`, `timeout` | ignored; the host sets permissions and deadlines |
/// | `${VAR}`, `${env:VAR}`, `${VAR:-default}` | the host's variable; if it is unset and has no default, the entry is skipped |
/// | `$VAR` or `{env:VAR}` as the last word of a variable's or header's value | the same |
/// | `${userHome}`, and `~` in `command` or `cwd` | the user's home |
/// | `${workspaceFolder}` | the file's folder, or the one above `.vscode`, `.cursor` or `.roo` |
/// | `${input:…}`, `envFile`, the type `sse` | the entry is skipped |
/// | a regular expression in a list of tools, or an unknown key about tools | the entry is skipped, since it may turn a tool off |
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct McpConfig {
    /// The servers that it doesn't disable, sorted by name.
    pub servers: Vec<McpServer>,
    /// For each entry that can't be used, an error that names it and says why.
    pub skipped: Vec<Error>,
}

impl McpConfig {
    /// Reads a text.
    ///
    /// # Errors
    ///
    /// [`InvalidConfig`](ErrorKind::InvalidConfig), if it is no such JSON, or if every entry that is
    /// turned on has a fault. It names the line or the entries.
    pub fn from_json(json: &str) -> Result<Self> {
        Self::new("the MCP config", parse(json, &Variables::of_host(None)))
    }

    /// Reads a file, in UTF-8 or UTF-16.
    ///
    /// # Errors
    ///
    /// Those of [`from_json`](Self::from_json), also if the file can't be read.
    pub async fn from_file(path: impl AsRef<Path>) -> Result<Self> {
        let path = path.as_ref().to_owned();
        blocking(move || {
            let read = read(&path).and_then(|json| parse(&json, &Variables::of_host(Some(&path))));
            Self::new(&format!("the MCP config {path:?}"), read)
        })
        .await
    }

    fn new(what: &str, read: Result<(Vec<McpServer>, Vec<String>), String>) -> Result<Self> {
        let error = |message| Error::new(ErrorKind::InvalidConfig, message);
        match read {
            Ok((servers, faults)) if !servers.is_empty() || faults.is_empty() => {
                let skipped = faults.iter().map(|why| error(format!("in {what}, {why}"))).collect();
                Ok(Self { servers, skipped })
            }
            Ok((_, faults)) => {
                Err(error(format!("{what} is invalid: {}", faults.join(". Also, "))))
            }
            Err(why) => Err(error(format!("{what} is invalid: {why}"))),
        }
    }
}

impl McpServer {
    /// The servers of [`McpConfig::from_file`]. Each entry that is skipped is a `tracing` warning.
    ///
    /// # Errors
    ///
    /// Those of [`McpConfig::from_file`].
    pub async fn from_config_file(path: impl AsRef<Path>) -> Result<Vec<Self>> {
        let config = McpConfig::from_file(path).await?;
        config.skipped.iter().for_each(|error| tracing::warn!(%error, "an MCP server is left out"));
        Ok(config.servers)
    }
}

fn read(path: &Path) -> Result<String, String> {
    let unreadable = |error| format!("it can't be read ({error}); check the path");
    // Asked before opening, because opening a FIFO waits for a writer.
    let metadata = fs::metadata(path).map_err(unreadable)?;
    if !metadata.is_file() || metadata.len() > MAX_FILE_BYTES {
        return Err("it is not a regular file of up to 16 MiB; check the path".to_owned());
    }
    let mut bytes = Vec::new();
    let file = fs::File::open(path).map_err(unreadable)?;
    file.take(MAX_FILE_BYTES).read_to_end(&mut bytes).map_err(unreadable)?;
    match encoding_rs::UTF_8.decode(&bytes) {
        (text, _, false) if !text.contains('\0') => Ok(text.into_owned()),
        _ => Err("its encoding is unknown; save it as UTF-8".to_owned()),
    }
}

/// The servers, and what is wrong with each other entry.
fn parse(json: &str, variables: &Variables) -> Result<(Vec<McpServer>, Vec<String>), String> {
    // With these escapes, the backslashes of a Windows path would vanish without a sign.
    let options = ParseOptions { allow_extended_string_escapes: false, ..ParseOptions::default() };
    let root = jsonc_parser::parse_to_serde_value(json.trim_start_matches('\u{feff}'), &options)
        .map_err(|error| format!("it is not JSON: {error}"))?;
    let (mut servers, mut faults) = (Vec::new(), Vec::new());
    for (name, entry) in entries(&root)? {
        match Entry::new(entry, variables).and_then(|entry| entry.into_server(name)) {
            Ok(server) => servers.extend(server),
            Err(why) => faults.push(format!("the entry {name:?} {why}")),
        }
    }
    servers.sort_by(|a, b| a.name.cmp(&b.name));
    Ok((servers, faults))
}

fn entries(root: &Value) -> Result<&Map<String, Value>, String> {
    let found = PLACES.iter().find_map(|place| Some((place, root.pointer(place)?)));
    match (found, root) {
        (Some((_, Value::Object(entries))), _) if !entry::is_entry(entries) => Ok(entries),
        // The entries alone, as a plugin's file has them.
        (_, Value::Object(entries))
            if has_entry(entries) && !entries.contains_key("mcpServers") =>
        {
            Ok(entries)
        }
        (Some((place, _)), _) => {
            Err(format!("`{}` must be an object with a name for each server", &place[1..]))
        }
        _ => Err(r#"it has no servers; write {"mcpServers": {"name": {"command": …}}}"#.to_owned()),
    }
}

fn has_entry(entries: &Map<String, Value>) -> bool {
    entries.values().filter_map(Value::as_object).any(entry::is_entry)
}
