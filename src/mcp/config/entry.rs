//! One server of a config file, under the key names of any program.
//!
//! Each error goes on from "the entry NAME".

use std::collections::BTreeMap;

use serde_json::{Map, Value};

use super::variables::Variables;
use crate::mcp::{McpServer, filter::ToolFilter};

const URL_KEYS: [&str; 4] = ["url", "serverurl", "httpurl", "baseurl"];

/// Other programs' own settings. Their lists of approved tools grant nothing here.
const IGNORED_KEYS: [&str; 12] = [
    "alwaysallow",
    "autoapprove",
    "description",
    "dev",
    "gallery",
    "icon",
    "name",
    "settings",
    "source",
    "timeout",
    "trust",
    "version",
];

/// The words by which a key says that it lists the only tools to use, or those not to.
const WANTED: [&str; 9] =
    ["", "allow", "allowed", "allowlist", "enable", "enabled", "include", "included", "whitelist"];
const UNWANTED: [&str; 13] = [
    "blacklist",
    "block",
    "blocked",
    "blocklist",
    "denied",
    "deny",
    "denylist",
    "disable",
    "disabled",
    "disallowed",
    "exclude",
    "excluded",
    "hidden",
];

/// Whether a key lists wanted tools or unwanted ones, as `tools` and `disabled_tool_names` do.
fn lists_wanted(key: &str) -> Option<bool> {
    let word =
        ["toolnames", "tools", "tool"].iter().fold(plain(key), |key, noun| key.replace(noun, ""));
    let is_wanted = WANTED.contains(&word.as_str());
    (is_wanted || UNWANTED.contains(&word.as_str())).then_some(is_wanted)
}

/// Whether an object is one server, rather than several.
pub(super) fn is_entry(object: &Map<String, Value>) -> bool {
    let names_way = |key: String| key == "command" || URL_KEYS.contains(&key.as_str());
    object.iter().any(|(key, value)| !value.is_object() && names_way(plain(key)))
}

/// `serverUrl` and `server_url` are one key.
fn plain(key: &str) -> String {
    key.trim().to_lowercase().replace(['_', '-'], "")
}

pub(super) struct Entry<'a> {
    /// What hasn't been read yet: by its plain key, the key as written and its value.
    fields: BTreeMap<String, (&'a str, &'a Value)>,
    /// Those that are about tools. Two of them may be one key in different spellings, and both count.
    about_tools: Vec<(&'a str, &'a Value)>,
    variables: &'a Variables,
}

impl<'a> Entry<'a> {
    pub(super) fn new(entry: &'a Value, variables: &'a Variables) -> Result<Self, String> {
        let object = entry.as_object().ok_or("must be an object, with a `command` or a `url`")?;
        let mut entry = Self { fields: BTreeMap::new(), about_tools: Vec::new(), variables };
        entry.add(object);
        // Some programs put the way to the server one level down.
        for key in ["command", "transport"] {
            if let Some(&(_, Value::Object(inner))) = entry.fields.get(key) {
                entry.fields.remove(key);
                entry.add(inner);
            }
        }
        Ok(entry)
    }

    fn add(&mut self, object: &'a Map<String, Value>) {
        // Programs write every key, and leave blank those that don't apply.
        let is_set = |value: &Value| !value.is_null() && value != "";
        for (key, value) in object.iter().filter(|(_, value)| is_set(value)) {
            let name = plain(key);
            // `disabled` is the server's own switch, unless it has a list.
            let is_list = value.is_array() && lists_wanted(key).is_some();
            if is_list || name.contains("tool") && !name.contains("timeout") {
                self.about_tools.push((key, value));
            } else {
                self.fields.insert(name, (key, value));
            }
        }
    }

    /// `None` if it is turned off.
    pub(super) fn into_server(mut self, name: &str) -> Result<Option<McpServer>, String> {
        if self.flag(&["disabled"])? == Some(true)
            || self.flag(&["enabled", "isactive"])? == Some(false)
        {
            return Ok(None);
        }
        let kind = self.text(&["type", "transport", "transporttype"])?.map(|kind| plain(&kind));
        let (command, url) = (self.list(&["command", "path"])?, self.text(&URL_KEYS)?);
        let mut server = match (kind.as_deref(), command, url) {
            (Some("sse"), ..) => {
                return Err("uses the retired SSE transport; give its streamable HTTP URL, which \
                            often ends in /mcp, and the type \"http\""
                    .to_owned());
            }
            (None, Some(_), Some(_)) => {
                return Err("has both a `command` and a `url`; remove one".to_owned());
            }
            (None | Some("stdio" | "local"), Some(command), _) => self.program(name, command)?,
            (None | Some("http" | "streamablehttp" | "remote"), _, Some(url)) => {
                let headers = self.pairs(&["headers", "httpheaders"])?.into_iter();
                headers.fold(McpServer::http(name, url), |server, (name, value)| {
                    server.header(name, value)
                })
            }
            (None, None, None) => return Err("needs a `command` or a `url`".to_owned()),
            (Some("stdio" | "local"), ..) => return Err("needs a `command`".to_owned()),
            (Some("http" | "streamablehttp" | "remote"), ..) => {
                return Err("needs a `url`".to_owned());
            }
            (Some(kind), ..) => {
                return Err(format!("has the unknown type {kind:?}; use \"stdio\" or \"http\""));
            }
        };
        server.filter = self.filter(name)?;
        for (plain, (key, _)) in &self.fields {
            if !IGNORED_KEYS.contains(&plain.as_str()) {
                tracing::warn!(server = name, key, "a key of an MCP config is not used");
            }
        }
        Ok(Some(server))
    }

    /// A key that is about tools and can't be obeyed is an error, since it may turn one off.
    fn filter(&self, server: &str) -> Result<ToolFilter, String> {
        let mut filter = ToolFilter::default();
        let mut keys = self.about_tools.clone();
        while let Some((key, value)) = keys.pop() {
            match (lists_wanted(key), value) {
                (_, Value::Object(lists))
                    if ["tools", "toolfilter", "toolfilters"].contains(&&*plain(key)) =>
                {
                    let lists = lists.iter().filter(|(_, list)| !list.is_null());
                    keys.extend(lists.map(|(key, list)| (key.as_str(), list)));
                }
                (Some(is_wanted), Value::Array(_) | Value::String(_)) => {
                    filter.add(server, &self.texts(key, value)?, is_wanted).map_err(|what| {
                        format!("has {what} in its `{key}`; list each tool by its name, or with `*` and `?`")
                    })?;
                }
                _ => {
                    return Err(format!(
                        "has `{key}`, which can't be obeyed; list its tools in `includeTools` or `excludeTools`"
                    ));
                }
            }
        }
        Ok(filter)
    }

    fn program(&mut self, name: &str, command: Vec<String>) -> Result<McpServer, String> {
        if let Some((key, _)) = self.take(&["envfile"]) {
            return Err(format!("has `{key}`, which isn't read; put its variables in `env`"));
        }
        let mut command = command.into_iter();
        let program = command.next().ok_or("has an empty `command`")?;
        let mut server = McpServer::stdio(name, self.variables.path(&program)?).args(command);
        if let Some((key, Value::String(_))) = self.fields.get("args") {
            return Err(format!(
                "has one text as its `{key}`; write a list, as in [\"-y\", \"name\"]"
            ));
        }
        server = server.args(self.list(&["args", "arguments"])?.unwrap_or_default());
        for (name, value) in self.pairs(&["env", "environment", "envs"])? {
            server = server.env(name, value);
        }
        if let Some(directory) = self.text(&["cwd", "workingdirectory"])? {
            server = server.current_dir(self.variables.path(&directory)?);
        }
        Ok(server)
    }

    fn take(&mut self, keys: &[&str]) -> Option<(&'a str, &'a Value)> {
        keys.iter().find_map(|key| self.fields.remove(*key))
    }

    fn flag(&mut self, keys: &[&str]) -> Result<Option<bool>, String> {
        let Some((key, value)) = self.take(keys) else { return Ok(None) };
        let flag = value.as_bool().or_else(|| value.as_str()?.to_lowercase().parse().ok());
        flag.map(Some).ok_or_else(|| format!("needs true or false as its `{key}`"))
    }

    fn text(&mut self, keys: &[&str]) -> Result<Option<String>, String> {
        self.take(keys).map(|(key, value)| self.scalar(key, value)).transpose()
    }

    fn list(&mut self, keys: &[&str]) -> Result<Option<Vec<String>>, String> {
        self.take(keys).map(|(key, value)| self.texts(key, value)).transpose()
    }

    /// One text counts as a list of one.
    fn texts(&self, key: &str, value: &Value) -> Result<Vec<String>, String> {
        let items = value.as_array().map_or(std::slice::from_ref(value), Vec::as_slice);
        items.iter().map(|item| self.scalar(key, item)).collect()
    }

    fn pairs(&mut self, keys: &[&str]) -> Result<Vec<(String, String)>, String> {
        let Some((key, value)) = self.take(keys) else { return Ok(Vec::new()) };
        let pairs = value.as_object().ok_or_else(|| {
            format!("needs an object as its `{key}`, as in {{\"NAME\": \"value\"}}")
        })?;
        let pair = |(name, value): (&String, &Value)| {
            let braced = value.as_str().map(|text| Value::from(Variables::with_braces(text)));
            Ok((
                name.clone(),
                self.scalar(&format!("{key}.{name}"), braced.as_ref().unwrap_or(value))?,
            ))
        };
        pairs.iter().filter(|(_, value)| !value.is_null()).map(pair).collect()
    }

    /// People write ports and switches without quotes.
    fn scalar(&self, key: &str, value: &Value) -> Result<String, String> {
        match value {
            Value::String(text) => {
                self.variables.expand(text).map_err(|why| format!("has in its `{key}` {why}"))
            }
            Value::Number(_) | Value::Bool(_) => Ok(value.to_string()),
            _ => Err(format!("has something other than text in its `{key}`")),
        }
    }
}
