//! Headless Chromium, driven through its DevTools protocol on a pair of pipes.

use std::io::{BufRead, BufReader, Write};
use std::os::unix::fs::MetadataExt;
use std::path::Path;
use std::process::{Child, ChildStdout, Command, Stdio};
use std::{env, thread};

use serde_json::{Value, json};
use tempfile::TempDir;

const FLAGS: &str = "--headless --remote-debugging-pipe --window-size=1200,900 --disable-gpu --disable-quic \
    --no-first-run --disable-background-networking --disable-component-update --disable-sync --disable-dev-shm-usage";

/// Resolves once the page has drawn all that it has to. The limit only turns a hang into a failure.
const SETTLED: &str = "(async () => {
    const frame = () => new Promise(requestAnimationFrame);
    const limit = performance.now() + 60e3;
    while (document.querySelector('main').ariaBusy !== 'false') {
        if (performance.now() > limit) throw new Error('the page stays busy');
        await frame();
    }
    await frame();
    await frame();
})()";

/// One tab. A test fails as soon as its page logs, throws or asks for anything but a local page.
pub(super) struct Browser {
    process: Child,
    messages: BufReader<ChildStdout>,
    session: Option<String>,
    has_loaded: bool,
    _profile: TempDir,
}

impl Browser {
    pub(super) fn start() -> Self {
        let profile = TempDir::new().unwrap();
        let is_root = profile.path().metadata().unwrap().uid() == 0;
        let mut process = Command::new("sh")
            .args(["-c", r#"exec "$@" 3<&0 4>&1 </dev/null >/dev/null 2>&1"#, "sh"])
            .arg(env::var_os("CHROMIUM").unwrap_or("chromium".into()))
            .args(FLAGS.split_whitespace())
            // Chromium refuses to start its sandbox as root.
            .args(is_root.then_some("--no-sandbox"))
            .arg(format!("--user-data-dir={}", profile.path().display()))
            .stdin(Stdio::piped())
            .stdout(Stdio::piped())
            .spawn()
            .unwrap();
        let messages = BufReader::new(process.stdout.take().unwrap());
        let mut browser = Self { process, messages, session: None, has_loaded: false, _profile: profile };
        let tab = browser.call("Target.createTarget", json!({ "url": "about:blank" }));
        let session =
            browser.call("Target.attachToTarget", json!({ "targetId": tab["targetId"], "flatten": true }));
        browser.session = session["sessionId"].as_str().map(String::from);
        for domain in ["Page", "Runtime", "Log", "Network"] {
            browser.call(&format!("{domain}.enable"), json!({}));
        }
        browser
    }

    pub(super) fn open(&mut self, page: &Path) {
        self.has_loaded = false;
        self.call("Page.navigate", json!({ "url": format!("file://{}", page.display()) }));
        while !self.has_loaded {
            self.receive();
        }
        self.eval(SETTLED);
    }

    pub(super) fn eval(&mut self, script: &str) -> Value {
        let request = json!({ "expression": script, "awaitPromise": true, "returnByValue": true });
        let mut reply = self.call("Runtime.evaluate", request);
        assert!(reply["exceptionDetails"].is_null(), "{script}: {reply}");
        reply["result"]["value"].take()
    }

    /// The text of each element that matches and shows.
    pub(super) fn texts(&mut self, selector: &str) -> Vec<String> {
        let all = format!("[...document.querySelectorAll({})]", json!(selector));
        let texts = self.eval(&format!("{all}.filter(it => it.checkVisibility()).map(it => it.textContent)"));
        serde_json::from_value(texts).unwrap()
    }

    pub(super) fn text(&mut self, selector: &str) -> String {
        self.texts(selector).join("\n")
    }

    /// The picture on a canvas.
    pub(super) fn picture(&mut self, selector: &str) -> Value {
        self.eval(&format!("document.querySelector({}).toDataURL()", json!(selector)))
    }

    pub(super) fn click(&mut self, selector: &str) {
        self.drag(selector, [0.5, 0.5], [0.5, 0.5]);
    }

    /// Returns the tooltip's text. A place is a share of the element's width and height.
    pub(super) fn hover(&mut self, selector: &str, place: [f64; 2]) -> String {
        self.mouse(selector, place, json!({ "type": "mouseMoved" }));
        self.text("#tooltip")
    }

    pub(super) fn scroll(&mut self, selector: &str, place: [f64; 2], pixels: i32) {
        self.mouse(selector, place, json!({ "type": "mouseWheel", "deltaX": 0, "deltaY": pixels }));
    }

    pub(super) fn drag(&mut self, selector: &str, from: [f64; 2], to: [f64; 2]) {
        for (kind, place) in [("mousePressed", from), ("mouseMoved", to), ("mouseReleased", to)] {
            self.mouse(selector, place, json!({ "type": kind, "button": "left", "clickCount": 1 }));
        }
    }

    pub(super) fn prefer_dark(&mut self) {
        let features = json!({ "features": [{ "name": "prefers-color-scheme", "value": "dark" }] });
        self.call("Emulation.setEmulatedMedia", features);
        self.eval("Promise.all(document.getAnimations().map(it => it.finished))");
        self.eval(SETTLED);
    }

    fn mouse(&mut self, selector: &str, [across, down]: [f64; 2], mut event: Value) {
        let element = format!("document.querySelector({})", json!(selector));
        self.eval(&format!("{element}.scrollIntoView({{ block: 'nearest' }})"));
        self.eval(SETTLED);
        let area = self.eval(&format!("{element}.getBoundingClientRect().toJSON()"));
        let at = |start: &str, len: &str, share: f64| {
            area[start].as_f64().unwrap() + area[len].as_f64().unwrap() * share
        };
        (event["x"], event["y"]) = (json!(at("x", "width", across)), json!(at("y", "height", down)));
        self.call("Input.dispatchMouseEvent", event);
        self.eval(SETTLED);
    }

    fn call(&mut self, method: &str, params: Value) -> Value {
        let mut request = json!({ "id": 1, "method": method, "params": params });
        if let Some(session) = &self.session {
            request["sessionId"] = json!(session);
        }
        let pipe = self.process.stdin.as_mut().unwrap();
        pipe.write_all(format!("{request}\0").as_bytes()).expect("Chromium runs: see ci/chromium.sh");
        loop {
            let mut message = self.receive();
            if message["id"] == 1 {
                assert!(message["error"].is_null(), "{method}: {message}");
                return message["result"].take();
            }
        }
    }

    fn receive(&mut self) -> Value {
        let mut bytes = Vec::new();
        self.messages.read_until(0, &mut bytes).unwrap();
        assert_eq!(bytes.pop(), Some(0), "Chromium has ended, or is not installed: see ci/chromium.sh");
        let message: Value = serde_json::from_slice(&bytes).unwrap();
        match message["method"].as_str().unwrap_or_default() {
            "Page.loadEventFired" => self.has_loaded = true,
            "Network.requestWillBeSent" => {
                let url = message["params"]["request"]["url"].as_str().unwrap();
                assert!(url.starts_with("file://") && url.ends_with(".html"), "the page asked for {url}");
            }
            "Log.entryAdded" if message["params"]["entry"]["level"] == "verbose" => {}
            "Log.entryAdded"
            | "Runtime.consoleAPICalled"
            | "Runtime.exceptionThrown"
            | "Page.javascriptDialogOpening"
            | "Inspector.targetCrashed" => panic!("the page complained: {message}"),
            _ => {}
        }
        message
    }
}

impl Drop for Browser {
    fn drop(&mut self) {
        if thread::panicking() {
            let _ = self.process.kill();
        }
        // Waiting closes the pipe, at which Chromium exits.
        let _ = self.process.wait();
    }
}
