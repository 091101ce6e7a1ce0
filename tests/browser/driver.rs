//! Headless Chromium, through ChromeDriver's WebDriver API. Each suite uses a part of it.
#![allow(dead_code)]

use std::{
    env, fs,
    io::{Read, Write},
    net::TcpStream,
    path::{Path, PathBuf},
    process::{Child, Command},
    sync::Mutex,
    time::{Duration, Instant},
};

use base64::{Engine, engine::general_purpose::STANDARD};
use serde_json::{Value, json};
use tempfile::TempDir;

use crate::common::{PATIENCE, eventually};

const DOUBLE_CLICK: Duration = Duration::from_millis(500);

pub struct Browser {
    clicked: Mutex<Option<Instant>>,
    driver: Child,
    port: u16,
    session: String,
    client: reqwest::Client,
    dir: TempDir,
}

fn find(names: &[&str]) -> PathBuf {
    let path = env::var_os("PATH").unwrap_or_default();
    let mut all =
        names.iter().flat_map(|name| env::split_paths(&path).map(move |dir| dir.join(name)));
    all.find(|file| file.is_file()).unwrap_or_else(|| {
        panic!("{} is not on PATH; on Debian, install chromium and chromium-driver", names[0])
    })
}

impl Browser {
    pub async fn start() -> Self {
        let binary = find(&["chromium", "chromium-browser", "google-chrome"]);
        let dir = tempfile::tempdir().unwrap();
        let log = dir.path().join("driver.log");
        let mut command = Command::new(find(&["chromedriver"]));
        let driver =
            command.arg("--port=0").stdout(fs::File::create(&log).unwrap()).spawn().unwrap();
        let client = reqwest::Client::builder().no_proxy().timeout(PATIENCE).build().unwrap();
        let clicked = Mutex::default();
        let mut browser = Self { clicked, driver, port: 0, session: "session".into(), client, dir };
        browser.port = eventually(async || {
            let log = fs::read_to_string(&log).ok()?;
            log.split_once("successfully on port ")?.1.split_once('.')?.0.parse().ok()
        })
        .await;

        let profile = format!("--user-data-dir={}", browser.dir.path().join("profile").display());
        let mut args = vec![
            "--headless",
            "--disable-gpu",
            "--disable-quic",
            "--no-first-run",
            "--disable-background-networking",
            "--disable-component-update",
            "--disable-sync",
            "--window-size=1120,750",
            &profile,
        ];
        // Chromium won't start as root with its sandbox on.
        if Command::new("id").arg("-u").output().is_ok_and(|id| id.stdout == b"0\n") {
            args.push("--no-sandbox");
        }
        let wanted = json!({
            "goog:chromeOptions": {"binary": binary, "args": args},
            "goog:loggingPrefs": {"browser": "SEVERE"},
        });
        let session =
            browser.post("", json!({"capabilities": {"alwaysMatch": wanted}})).await.unwrap();
        browser.session = format!("session/{}", session["sessionId"].as_str().unwrap());
        browser
    }

    /// The command's value, or its error.
    async fn post(&self, path: &str, body: Value) -> Result<Value, Value> {
        let url = format!("http://127.0.0.1:{}/{}{path}", self.port, self.session);
        let response = self.client.post(url).body(body.to_string()).send().await.unwrap();
        let succeeded = response.status().is_success();
        let mut body: Value = serde_json::from_str(&response.text().await.unwrap()).unwrap();
        if succeeded { Ok(body["value"].take()) } else { Err(body["value"]["message"].take()) }
    }

    pub async fn go(&self, url: &str) {
        self.post("/url", json!({"url": url})).await.unwrap();
    }

    pub async fn reload(&self) {
        self.post("/refresh", json!({})).await.unwrap();
    }

    pub async fn run(&self, script: &str) -> Value {
        self.post("/execute/sync", json!({"script": script, "args": []})).await.unwrap()
    }

    /// Tries until it works, since the page draws what the server sends whenever that comes.
    async fn retry(&self, what: &str, mut attempt: impl AsyncFnMut() -> Result<Value, Value>) {
        let start = Instant::now();
        while let Err(last) = attempt().await {
            if start.elapsed() > PATIENCE {
                let page = self.run("return document.body.innerText").await;
                panic!("{what}: {last}\nthe page: {page}\nits errors: {:?}", self.errors().await);
            }
            tokio::time::sleep(Duration::from_millis(30)).await;
        }
    }

    /// Acts on the last element that matches.
    async fn act(&self, xpath: &str, action: &str, body: Value) {
        self.retry(xpath, async || {
            let last = json!({"using": "xpath", "value": format!("({xpath})[last()]")});
            let found = self.post("/element", last).await?;
            let id = found.as_object().unwrap().values().next().unwrap().as_str().unwrap();
            self.post(&format!("/element/{id}/{action}"), body.clone()).await
        })
        .await;
    }

    /// Clicks the last button, label, link or conversation with this text.
    pub async fn click(&self, text: &str) {
        // The page takes a quick click on the same spot for half of a double click.
        let rested = self.clicked.lock().unwrap().map(|last| last + DOUBLE_CLICK);
        tokio::time::sleep_until(rested.unwrap_or_else(Instant::now).into()).await;
        let shown = "[not(ancestor-or-self::*[@hidden] | ancestor::dialog[not(@open)])]";
        let xpath = format!(
            "(//button[not(@disabled)] | //label | //nav//b | //nav//small | //a | //a/bdi | //summary)[. = '{text}']{shown}"
        );
        self.act(&xpath, "click", json!({})).await;
        *self.clicked.lock().unwrap() = Some(Instant::now());
    }

    /// Presses the mouse's button without moving it: the second click of a double click.
    pub async fn click_again(&self, (x, y): (f64, f64)) {
        for kind in ["mousePressed", "mouseReleased"] {
            let event = json!({"type": kind, "x": x, "y": y, "button": "left", "clickCount": 2});
            self.devtools("Input.dispatchMouseEvent", event).await;
        }
    }

    /// Focuses the last element at this XPath, and presses keys there.
    pub async fn press(&self, xpath: &str, keys: &str) {
        self.act(xpath, "value", json!({"text": keys})).await;
    }

    /// Gives the page a phone's screen, or else a desk's, and a dark or a light scheme.
    pub async fn emulate(&self, is_phone: bool, is_dark: bool) {
        let (width, height) = if is_phone { (375, 667) } else { (1120, 900) };
        let screen =
            json!({"width": width, "height": height, "deviceScaleFactor": 1, "mobile": is_phone});
        self.devtools("Emulation.setDeviceMetricsOverride", screen).await;
        let scheme = json!({"name": "prefers-color-scheme", "value": if is_dark { "dark" } else { "light" }});
        self.devtools("Emulation.setEmulatedMedia", json!({"features": [scheme]})).await;
    }

    /// Waits until a visible element that matches has these words.
    pub async fn see_words(&self, selector: &str, words: &str) {
        let script = format!(
            "return [...document.querySelectorAll({selector:?})]
                .some(found => found.checkVisibility() && found.textContent.includes({}))",
            json!(words)
        );
        self.expect(&script, json!(true)).await;
    }

    /// The middle of the element that matches.
    pub async fn place_of(&self, selector: &str) -> (f64, f64) {
        let script = format!(
            "const box = document.querySelector({selector:?}).getBoundingClientRect();
             return [box.x + box.width / 2, box.y + box.height / 2]"
        );
        serde_json::from_value(self.run(&script).await).unwrap()
    }

    /// Opens a tab, goes to it, and returns the one that was left.
    pub async fn new_tab(&self, url: &str) -> Value {
        let current = format!("http://127.0.0.1:{}/{}/window", self.port, self.session);
        let left = self.client.get(current).send().await.unwrap().text().await.unwrap();
        let tab = self.post("/window/new", json!({"type": "tab"})).await.unwrap();
        self.switch_to(&tab["handle"]).await;
        self.go(url).await;
        serde_json::from_str::<Value>(&left).unwrap()["value"].take()
    }

    pub async fn switch_to(&self, tab: &Value) {
        self.post("/window", json!({"handle": tab})).await.unwrap();
    }

    pub async fn devtools(&self, command: &str, params: Value) -> Value {
        self.post("/goog/cdp/execute", json!({"cmd": command, "params": params})).await.unwrap()
    }

    /// Types into the field with this id or name. A file field takes a path.
    pub async fn fill(&self, field: &str, text: &str) {
        let xpath = format!("//*[(@id = '{field}' or @name = '{field}') and not(@readonly)]");
        self.act(&xpath, "value", json!({"text": text})).await;
    }

    pub async fn upload(&self, field: &str, name: &str, bytes: &[u8]) {
        let file = self.dir.path().join(name);
        fs::write(&file, bytes).unwrap();
        self.fill(field, file.to_str().unwrap()).await;
    }

    /// Waits until the script returns `expected`.
    pub async fn expect(&self, script: &str, expected: Value) {
        self.retry(&format!("`{script}` should give {expected}"), async || {
            let found = self.run(script).await;
            if found == expected { Ok(found) } else { Err(found) }
        })
        .await;
    }

    /// Waits until the visible elements that match have exactly these texts.
    pub async fn see(&self, selector: &str, texts: &[&str]) {
        let script = format!(
            "return [...document.querySelectorAll({selector:?})]
                .filter(found => found.checkVisibility()).map(found => found.textContent)"
        );
        self.expect(&script, json!(texts)).await;
    }

    /// The errors in the console since the last call, breaches of the content policy among them.
    pub async fn errors(&self) -> Vec<String> {
        let log = self.post("/se/log", json!({"type": "browser"})).await.unwrap();
        log.as_array().unwrap().iter().map(|entry| entry["message"].to_string()).collect()
    }

    pub async fn screenshot(&self, name: &str) {
        let shot = self.devtools("Page.captureScreenshot", json!({})).await;
        let file = Path::new(env!("CARGO_TARGET_TMPDIR")).join(name);
        fs::write(file, STANDARD.decode(shot["data"].as_str().unwrap()).unwrap()).unwrap();
    }
}

impl Drop for Browser {
    /// Killing the driver alone would leave Chromium running.
    fn drop(&mut self) {
        let _ = TcpStream::connect(("127.0.0.1", self.port)).and_then(|mut driver| {
            driver.set_read_timeout(Some(PATIENCE))?;
            driver.write_all(b"GET /shutdown HTTP/1.1\r\nHost: 127.0.0.1\r\n\r\n")?;
            driver.read(&mut [0])
        });
        let _ = self.driver.kill();
        let _ = self.driver.wait();
    }
}
