//! The servers that the tests use.

use std::{
    fs,
    path::{Path, PathBuf},
    process::Stdio,
    sync::LazyLock,
};

use letta_agent::mcp::{McpClient, McpServer};
use rustix::process::{Pid, Signal, kill_process};
use serde_json::{Value, json};
use tempfile::TempDir;
use tokio::process::{Child, Command};

use crate::common::eventually;

const VERSION: &str = "2026.8.31";
pub const SCRIPT: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/mcp/bank.mjs");

/// Where the reference servers are installed. A folder of that name is always whole.
static PACKAGES: LazyLock<PathBuf> = LazyLock::new(|| {
    let cache = Path::new(env!("CARGO_TARGET_TMPDIR"));
    let installed = cache.join(format!("mcp-servers-{VERSION}"));
    if !installed.exists() {
        let draft = TempDir::new_in(cache).unwrap();
        let npm = std::process::Command::new("npm")
            .args(["install", "--ignore-scripts", "--no-audit", "--no-fund", "--prefix"])
            .arg(draft.path())
            .arg(format!("@modelcontextprotocol/server-everything@{VERSION}"))
            .arg(format!("@modelcontextprotocol/server-filesystem@{VERSION}"))
            .arg("@modelcontextprotocol/sdk@1.32.3")
            .output()
            .expect("these tests need Node.js and npm");
        assert!(npm.status.success(), "{}", String::from_utf8_lossy(&npm.stderr));
        // Another run of the tests may have won.
        assert!(fs::rename(draft.path(), &installed).is_ok() || installed.exists());
    }
    installed
});

async fn packages() -> PathBuf {
    tokio::task::spawn_blocking(|| PACKAGES.clone()).await.unwrap()
}

/// The program of the reference server `everything` or `filesystem`.
pub async fn reference(name: &str) -> PathBuf {
    packages().await.join(format!("node_modules/.bin/mcp-server-{name}"))
}

pub fn tool(name: &str) -> Value {
    json!({"name": name, "description": format!("Does {name}"), "inputSchema": {"type": "object"}})
}

/// The files through which a test steers and watches `bank.mjs`.
pub struct Bank(TempDir);

impl Bank {
    pub fn new(tools: &[&str]) -> Self {
        let bank = Self(TempDir::new().unwrap());
        bank.offer(tools.iter().map(|name| tool(name)).collect());
        bank
    }

    pub fn dir(&self) -> &Path {
        self.0.path()
    }

    pub fn offer(&self, tools: Value) {
        fs::write(self.dir().join("draft"), tools.to_string()).unwrap();
        fs::rename(self.dir().join("draft"), self.dir().join("tools.json")).unwrap();
    }

    pub fn set(&self, flag: &str) {
        fs::write(self.dir().join(flag), "").unwrap();
    }

    pub fn clear(&self, flag: &str) {
        fs::remove_file(self.dir().join(flag)).unwrap();
    }

    pub fn stdio_in(dir: &Path) -> McpServer {
        McpServer::stdio("bank", "node").args([Path::new(SCRIPT), dir])
    }

    pub fn stdio(&self) -> McpServer {
        Self::stdio_in(self.dir())
    }

    pub async fn connect(&self) -> McpClient {
        self.stdio().connect().await.unwrap()
    }

    /// Serves HTTP for as long as the child is kept, on the same port each time.
    pub async fn serve(&self) -> Child {
        let starts = self.noted("start").len();
        let mut node = Command::new("node");
        node.arg(SCRIPT).arg(self.dir()).arg(packages().await);
        let child = node.stdin(Stdio::piped()).stderr(Stdio::null()).spawn().unwrap();
        self.wait_for("start", starts + 1).await;
        child
    }

    pub fn url(&self) -> String {
        format!("http://127.0.0.1:{}/mcp", fs::read_to_string(self.dir().join("port")).unwrap())
    }

    pub fn http(&self) -> McpServer {
        McpServer::http("bank", self.url()).header("Authorization", "Bearer the-banks-token")
    }

    /// The rest of each line in the log that begins with this word.
    pub fn noted(&self, word: &str) -> Vec<String> {
        let log = fs::read_to_string(self.dir().join("log")).unwrap_or_default();
        log.lines().filter_map(|line| Some(line.strip_prefix(word)?.trim().to_owned())).collect()
    }

    pub fn cents(&self) -> Vec<u32> {
        self.noted("pay")
            .iter()
            .map(|line| line.split(' ').next().unwrap().parse().unwrap())
            .collect()
    }

    pub async fn wait_for(&self, word: &str, count: usize) {
        eventually(async || (self.noted(word).len() >= count).then_some(())).await;
    }

    pub async fn kill(&self) {
        let pid = self.noted("start").pop().unwrap();
        kill(&pid);
        wait_until_gone(&pid).await;
    }

    /// Waits until no server is left, nor any process that one started.
    pub async fn all_end(&self) {
        for pid in [self.noted("start"), self.noted("helper")].concat() {
            wait_until_gone(&pid).await;
        }
    }
}

pub fn kill(pid: &str) {
    kill_process(Pid::from_raw(pid.parse().unwrap()).unwrap(), Signal::KILL).unwrap();
}

pub fn is_running(pid: &str) -> bool {
    fs::read_to_string(format!("/proc/{pid}/stat")).is_ok_and(|stat| !stat.contains(") Z "))
}

async fn wait_until_gone(pid: &str) {
    eventually(async || (!is_running(pid)).then_some(())).await;
}
