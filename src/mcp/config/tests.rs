use std::path::Path;

use serde_json::json;

use super::{McpConfig, Variables, parse};
use crate::{
    mcp::{McpServer, server::Way},
    util::secret::Secret,
};

/// Each server and then each fault on a line, or the error.
fn read(json: &str) -> String {
    let environment = [("TOKEN".to_owned(), "t0ken".to_owned())].into();
    let variables = Variables { environment, home: Some("/home/ada".into()), workspace: None };
    let all =
        |(servers, faults): (Vec<_>, Vec<_>)| [vec![lines(&servers)], faults].concat().join("\n");
    parse(json, &variables).map_or_else(|why| why, all)
}

fn lines(servers: &[McpServer]) -> String {
    let line = |server: &McpServer| {
        let way = match &server.way {
            Way::Stdio(program) => program.display().to_string(),
            Way::Http(url) => url.0.clone(),
            Way::Peer(_) => unreachable!(),
        };
        let pair = |(name, value): &(String, Secret)| format!("{name}={}", value.expose());
        let mut words = vec![format!("{}:", server.name), way];
        words.extend(server.args.iter().map(|arg| arg.display().to_string()));
        words.extend(server.env.iter().chain(&server.headers).map(pair));
        words.extend(server.directory.iter().map(|dir| format!("in {}", dir.display())));
        words.join(" ")
    };
    servers.iter().map(line).collect::<Vec<_>>().join("\n")
}

#[test]
fn every_programs_way_of_writing_it_means_the_same() {
    let files = [
        r#"{"mcpServers": {"a": {"command": "npx", "args": ["-y", "80"], "env": {"K": "t0ken"}},
            "b": {"type": "http", "url": "http://b/mcp", "headers": {"Auth": "Bearer t0ken"}}}}"#,
        "\u{feff}{ // mine\r\n \"servers\": {\r\n \"b\": {\"url\": \"http://b/mcp\", /* key */ \"headers\": \
         {\"Auth\": \"Bearer ${env:TOKEN}\",},},\r\n \"a\": {\"type\": \"stdio\", \"command\": \"npx\", \
         \"args\": [\"-y\", 80,], \"env\": {\"K\": \"${TOKEN}\", \"N\": null}}}, \"inputs\": [], }\r\n",
        r#"{"mcp": {"servers": {"a": {"command": "npx", "args": ["-y", "${PORT:-80}"], "env": {"K": "$TOKEN"}, "url": ""},
            "b": {"httpUrl": "http://b/mcp", "headers": {"Auth": "Bearer $TOKEN"}, "trust": true}}}}"#,
        r#"{"mcp": {"a": {"type": "local", "command": ["npx", "-y", "80"], "environment": {"K": "{env:TOKEN}"}},
            "b": {"type": "remote", "url": "http://b/mcp", "headers": {"Auth": "Bearer t0ken"}},
            "c": {"type": "local", "command": ["${UNSET}"], "enabled": false}}}"#,
        r#"{"context_servers": {"a": {"command": {"path": "npx", "args": ["-y", "80"], "env": {"K": "t0ken"}}},
            "b": {"server_url": "http://b/mcp", "headers": {"Auth": "Bearer t0ken"}, "autoApprove": ["x"]},
            "c": {"type": "sse", "url": "http://c/sse", "disabled": true}}}"#,
        r#"{"a": {"command": "npx", "args": ["-y", "80"], "env": {"K": "t0ken"}}, "b": {"transport":
            {"type": "streamable-http", "url": "http://b/mcp", "headers": {"Auth": "Bearer t0ken"}}}}"#,
    ];
    for file in files {
        assert_eq!(read(file), "a: npx -y 80 K=t0ken\nb: http://b/mcp Auth=Bearer t0ken", "{file}");
    }
    assert_eq!(read(r#"{"mcpServers": {}}"#), "");
    assert_eq!(
        read(
            r#"{"a": {"command": "~/bin/a", "args": ["${1}", "$HOME"], "env": {"P": "$ecret"}, "cwd": "${userHome}/b"}}"#
        ),
        "a: /home/ada/bin/a ${1} $HOME P=$ecret in /home/ada/b"
    );
}

#[test]
fn a_mistake_names_its_entry_or_its_line() {
    for (entry, words) in [
        (json!("npx"), "must be an object"),
        (json!({"comand": "npx"}), "needs a `command` or a `url`"),
        (json!({"command": "a", "url": "http://a"}), "has both"),
        (json!({"type": "http", "command": "a"}), "needs a `url`"),
        (json!({"type": "sse", "url": "http://a/sse"}), "retired SSE"),
        (json!({"type": "ws", "url": "ws://a"}), "unknown type \"ws\""),
        (json!({"command": []}), "empty `command`"),
        (json!({"command": "a", "args": "-y b"}), "write a list"),
        (json!({"command": "a", "args": [{}]}), "other than text in its `args`"),
        (json!({"command": "a", "env": ["K=1"]}), "object as its `env`"),
        (
            json!({"command": "a", "env": {"K": "${KEY}"}}),
            "`env.K` the variable KEY, which is not set",
        ),
        (json!({"command": "a", "env": {"K": "${input:key}"}}), "${input:key}, which can't be"),
        (json!({"command": "a", "envFile": ".env"}), "`envFile`"),
        (json!({"command": "a", "disabled": "maybe"}), "true or false"),
        (json!({"command": "C:\tools\node.exe"}), "control character"),
        (
            json!({"command": "a", "disabledTools": ["wipe_.*"]}),
            "\"wipe_.*\" in its `disabledTools`",
        ),
        (json!({"command": "a", "excludeTools": ["^(a|b)$"]}), "in its `excludeTools`"),
        (json!({"command": "a", "excludeTools": "wipe, drop"}), "in its `excludeTools`"),
        (json!({"command": "a", "tools": [{"name": "orders"}]}), "other than text in its `tools`"),
        (
            json!({"command": "a", "tools": {"wipe_all": false}}),
            "`wipe_all`, which can't be obeyed",
        ),
        (json!({"command": "a", "tools": false}), "`tools`, which can't be obeyed"),
        (json!({"command": "a", "toolPolicy": "read"}), "`toolPolicy`, which can't be obeyed"),
    ] {
        let said =
            read(&json!({"mcpServers": {"fine": {"command": "a"}, "mine": entry}}).to_string());
        assert!(said.starts_with("fine: a\nthe entry \"mine\" ") && said.contains(words), "{said}");
    }
    for (file, words) in [
        ("", "has no servers"),
        (r#"{"theme": "dark"}"#, "has no servers"),
        (r#"{"mcpServers": []}"#, "a name for each server"),
        (r#"{"mcpServers": {"command": "a"}}"#, "a name for each server"),
        ("{\"mcpServers\": {\n\"a\": {\"command\": \"C:\\Users\\a\"}}}", "line 2"),
        (&"[".repeat(100_000), "not JSON"),
    ] {
        assert!(read(file).contains(words), "{}", read(file));
    }
}

#[test]
fn tools_that_a_file_turns_off_are_not_offered() {
    const TOOLS: [&str; 3] = ["orders", "wipe_all", "wipe_one"];
    let offered = |mut entry: serde_json::Value| {
        entry["command"] = "a".into();
        let servers = McpConfig::from_json(&json!({"shop": entry}).to_string()).unwrap().servers;
        TOOLS.into_iter().filter(|tool| servers[0].filter.offers(tool)).collect::<Vec<_>>()
    };
    for entry in [
        json!({"tools": ["orders"]}),
        json!({"tools": "orders"}),
        json!({"allowedTools": ["ord*"], "alwaysAllow": ["wipe_all"]}),
        json!({"enabled_tools": ["orders", "wipe_all"], "includeTools": ["orders", "wipe_one"]}),
        json!({"disabledTools": ["wipe_*"]}),
        json!({"disabled": ["Wipe_???"]}),
        json!({"disabledTools": ["wipe_all"], "disabled_tools": [" wipe_one "]}),
        json!({"excludeTools": [], "blockedTools": ["*_all"], "denyTools": ["shop__wipe_one"]}),
        json!({"tools": ["*"], "disallowedTools": ["mcp__shop__wipe_*"]}),
        json!({"tools": {"include": ["*"], "exclude": ["wipe*"]}}),
        json!({"toolFilter": {"blockedToolNames": ["wipe_all", "wipe_one"]}}),
    ] {
        assert_eq!(offered(entry.clone()), ["orders"], "{entry}");
    }
    assert_eq!(offered(json!({"tools": ["*"], "disabledTools": [], "tool_timeout_sec": 9})), TOOLS);
    assert!(offered(json!({"tools": []})).is_empty());
}

#[test]
fn an_entry_that_cannot_be_used_is_reported_and_fails_a_file_only_with_no_other() {
    let mut entries = json!({
        "asks": {"command": "a", "env": {"KEY": "${input:key}"}},
        "good": {"command": "a"},
        "old": {"type": "sse", "url": "http://a/sse"},
    });
    let McpConfig { servers, skipped } = McpConfig::from_json(&entries.to_string()).unwrap();
    assert_eq!(lines(&servers), "good: a");
    let skipped: Vec<_> = skipped.iter().map(ToString::to_string).collect();
    assert!(
        matches!(&skipped[..], [asks, old] if asks.contains("\"asks\"") && old.contains("SSE"))
    );
    assert_eq!(lines(&McpConfig::from_json(&entries.to_string()).unwrap().servers), "good: a");

    entries["good"]["disabled"] = true.into();
    let error = McpConfig::from_json(&entries.to_string()).unwrap_err().to_string();
    assert!(error.contains("\"asks\"") && error.contains("\"old\""), "{error}");
}

#[tokio::test]
async fn a_file_is_read_in_the_encodings_that_windows_saves() {
    let project = tempfile::tempdir().unwrap();
    let file = project.path().join(".vscode/mcp.json");
    std::fs::create_dir(file.parent().unwrap()).unwrap();
    let read = async |file: &Path| {
        let servers = McpServer::from_config_file(file).await;
        servers.map_or_else(|error| error.to_string(), |servers| lines(&servers))
    };
    let text = "\u{feff}{\"servers\": {\"café\": {\"command\": \"${workspaceFolder}/a\"}}}";
    for bytes in [text.into(), text.encode_utf16().flat_map(u16::to_le_bytes).collect::<Vec<_>>()] {
        std::fs::write(&file, bytes).unwrap();
        assert_eq!(read(&file).await, format!("café: {}/a", project.path().display()));
    }
    std::fs::write(&file, b"{\"caf\xe9\": {}}").unwrap();
    assert!(read(&file).await.contains("mcp.json\" is invalid: its encoding"));
    assert!(read(&file.with_extension("missing")).await.contains("can't be read"));
}
