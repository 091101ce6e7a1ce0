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

impl McpServer {
    /// The servers that an `mcpServers` JSON text doesn't disable, sorted by name. The
    /// [guide](crate::guide::mcp#config-files) lists what is read.
    ///
    /// **It names programs to run, and variables to give them**, so trust it as you would a script.
    ///
    /// ```
    /// # use letta_agent::mcp::McpServer;
    /// let json = r#"{"mcpServers": {"time": {"command": "uvx", "args": ["mcp-server-time"]}}}"#;
    /// assert_eq!(McpServer::from_config(json)?[0].name(), "time");
    /// # Ok::<(), letta_agent::Error>(())
    /// ```
    ///
    /// # Errors
    ///
    /// [`InvalidConfig`](ErrorKind::InvalidConfig), which names the line or the entry at fault.
    pub fn from_config(json: &str) -> Result<Vec<Self>> {
        parse(json, &Variables::of_host(None)).map_err(|why| invalid("the MCP config", &why))
    }

    /// The same from a file, in UTF-8 or UTF-16.
    ///
    /// # Errors
    ///
    /// [`InvalidConfig`](ErrorKind::InvalidConfig), also if the file can't be read.
    pub async fn from_config_file(path: impl AsRef<Path>) -> Result<Vec<Self>> {
        let path = path.as_ref().to_owned();
        blocking(move || {
            let servers =
                read(&path).and_then(|json| parse(&json, &Variables::of_host(Some(&path))));
            servers.map_err(|why| invalid(&format!("the MCP config {path:?}"), &why))
        })
        .await
    }
}

fn invalid(what: &str, why: &str) -> Error {
    Error::new(ErrorKind::InvalidConfig, format!("{what} is invalid: {why}"))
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

fn parse(json: &str, variables: &Variables) -> Result<Vec<McpServer>, String> {
    // With these escapes, the backslashes of a Windows path would vanish without a sign.
    let options = ParseOptions { allow_extended_string_escapes: false, ..ParseOptions::default() };
    let root = jsonc_parser::parse_to_serde_value(json.trim_start_matches('\u{feff}'), &options)
        .map_err(|error| format!("it is not JSON: {error}"))?;
    let mut servers = Vec::new();
    for (name, entry) in entries(&root)? {
        let server = Entry::new(entry, variables).and_then(|entry| entry.into_server(name));
        servers.extend(server.map_err(|why| format!("the entry {name:?} {why}"))?);
    }
    servers.sort_by(|a, b| a.name.cmp(&b.name));
    Ok(servers)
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
