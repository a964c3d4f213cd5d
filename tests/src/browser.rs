//! Drives headless Chromium, through ChromeDriver's WebDriver protocol.

use std::{fs, path::Path};

use serde_json::{Value, json};

use crate::{Run, Running, free_address, scratch};

/// WebDriver's names for keys that have no character.
pub mod key {
    #![expect(missing_docs, reason = "the names say it")]
    pub const ENTER: char = '\u{e007}';
    pub const ESCAPE: char = '\u{e00c}';
    pub const END: char = '\u{e010}';
    pub const RIGHT: char = '\u{e014}';
    pub const DOWN: char = '\u{e015}';
}

/// A browser with one window. Dropping this closes it.
pub struct Browser {
    session: String,
    _driver: Running,
}

impl Browser {
    /// Starts a browser that reaches for no network, and shows a file in it.
    pub fn open(page: &Path) -> Self {
        let address = free_address();
        let mut driver = Run::new("chromedriver").arg(format!("--port={}", address.port())).spawn();
        driver.wait_for("started successfully");
        let profile = format!("--user-data-dir={}", scratch("chromium").display());
        let mut flags = vec![
            "--headless",
            "--disable-gpu",
            "--disable-quic",
            "--no-first-run",
            "--disable-background-networking",
            "--disable-component-update",
            "--disable-sync",
            "--host-resolver-rules=MAP * ~NOTFOUND",
            "--window-size=1280,900",
            &profile,
        ];
        if rustix::process::geteuid().is_root() {
            // Chromium does not start as root with its sandbox.
            flags.push("--no-sandbox");
        }
        let wanted = json!({
            "goog:chromeOptions": { "args": flags },
            "goog:loggingPrefs": { "browser": "WARNING" },
        });
        let sessions = format!("http://{address}/session");
        let created = post(&sessions, &json!({ "capabilities": { "alwaysMatch": wanted } }));
        let session = format!("{sessions}/{}", created["sessionId"].as_str().expect("an id"));
        let browser = Self { session, _driver: driver };
        browser.go_to(page);
        browser
    }

    /// Shows another file.
    pub fn go_to(&self, page: &Path) {
        let page = fs::canonicalize(page).expect("the page exists");
        self.command("url", &json!({ "url": format!("file://{}", page.display()) }));
    }

    #[track_caller]
    fn command(&self, path: &str, body: &Value) -> Value {
        post(&format!("{}/{path}", self.session), body)
    }

    /// The value of a JavaScript expression, which may await, once the page has drawn what it has
    /// been told.
    #[track_caller]
    pub fn evaluate(&self, expression: &str) -> Value {
        let frame = "await new Promise(requestAnimationFrame);";
        let script = format!("return (async () => {{ {frame} {frame} return {expression}; }})()");
        self.command("execute/sync", &json!({ "script": script, "args": [] }))
    }

    /// The text of each element that fits a CSS selector.
    #[track_caller]
    pub fn texts(&self, selector: &str) -> Vec<String> {
        let all = format!("[...document.querySelectorAll({})]", json!(selector));
        let texts = self.evaluate(&format!("{all}.map((element) => element.textContent)"));
        serde_json::from_value(texts).expect("a list of strings")
    }

    /// The text of all those elements.
    #[track_caller]
    pub fn text(&self, selector: &str) -> String {
        self.texts(selector).join("\n")
    }

    /// Presses keys, one after another.
    pub fn press(&self, keys: impl IntoIterator<Item = char>) {
        let stroke = |key| ["keyDown", "keyUp"].map(|kind| json!({ "type": kind, "value": key }));
        let actions: Vec<_> = keys.into_iter().flat_map(stroke).collect();
        self.command(
            "actions",
            &json!({ "actions": [{ "type": "key", "id": "keys", "actions": actions }] }),
        );
    }

    /// Clicks the middle of the first element that fits a CSS selector.
    #[track_caller]
    pub fn click(&self, selector: &str) {
        self.drag(selector, 0.5, 0.5);
    }

    /// Drags across an element, between two shares of its width.
    #[track_caller]
    pub fn drag(&self, selector: &str, from: f64, to: f64) {
        let element = format!("document.querySelector({})", json!(selector));
        let place = self.evaluate(&format!("{element}.getBoundingClientRect().toJSON()"));
        let [x, y, width, height] =
            ["x", "y", "width", "height"].map(|key| place[key].as_f64().expect("a number"));
        let go = |share: f64| json!({ "type": "pointerMove", "x": (x + share * width) as i64, "y": (y + height / 2.0) as i64 });
        let button = |kind| json!({ "type": kind, "button": 0 });
        let actions = [go(from), button("pointerDown"), go(to), button("pointerUp")];
        self.command(
            "actions",
            &json!({ "actions": [{ "type": "pointer", "id": "mouse", "actions": actions }] }),
        );
    }

    /// Sends a command of Chromium's own protocol.
    #[track_caller]
    pub fn devtools(&self, command: &str, parameters: &Value) -> Value {
        self.command("goog/cdp/execute", &json!({ "cmd": command, "params": parameters }))
    }

    /// The errors and warnings since the last call, such as a request that the page's policy refused.
    pub fn complaints(&self) -> Value {
        self.command("se/log", &json!({ "type": "browser" }))
    }
}

impl Drop for Browser {
    fn drop(&mut self) {
        curl(&self.session).args(["--request", "DELETE"]).output();
    }
}

fn curl(url: &str) -> Run {
    Run::new("curl").args(["--silent", "--noproxy", "*", "--fail-with-body", url])
}

#[track_caller]
fn post(url: &str, body: &Value) -> Value {
    curl(url).args(["--json", "@-"]).input(body.to_string()).json()["value"].take()
}
