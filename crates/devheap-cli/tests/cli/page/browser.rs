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

/// Keys that are held, as the protocol counts them.
pub(super) const CTRL: u8 = 2;
const SHIFT: u8 = 8;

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

    pub(super) fn scroll(&mut self, selector: &str, place: [f64; 2], pixels: i32, modifiers: u8) {
        let event = json!({ "type": "mouseWheel", "deltaX": 0, "deltaY": pixels, "modifiers": modifiers });
        self.mouse(selector, place, event);
    }

    /// Presses keys, by their names in the DOM, with spaces between them. Returns the tooltip's text.
    pub(super) fn press(&mut self, keys: &str) -> String {
        for key in keys.split(' ') {
            let (key, modifiers) = key.strip_prefix("Shift+").map_or((key, 0), |key| (key, SHIFT));
            for kind in ["keyDown", "keyUp"] {
                self.call(
                    "Input.dispatchKeyEvent",
                    json!({ "type": kind, "key": key, "modifiers": modifiers }),
                );
            }
            self.eval(SETTLED);
        }
        self.text("#tooltip")
    }

    /// Presses Tab until an element has the focus.
    pub(super) fn tab_to(&mut self, selector: &str) {
        let has_focus = format!("document.activeElement.matches({})", json!(selector));
        let is_reached = (0..40).any(|_| {
            self.press("Tab");
            self.eval(&has_focus) == true
        });
        assert!(is_reached, "Tab does not lead to {selector}");
    }

    /// Returns the tooltip's text.
    pub(super) fn tap(&mut self, selector: &str, place: [f64; 2]) -> String {
        self.touch(selector, &[&[place]]);
        self.text("#tooltip")
    }

    /// Puts fingers down at the first places, moves them through the others, and lifts them.
    pub(super) fn touch(&mut self, selector: &str, path: &[&[[f64; 2]]]) {
        for (index, places) in path.iter().enumerate() {
            let points = Vec::from_iter(places.iter().enumerate().map(|(id, &place)| {
                let [x, y] = self.locate(selector, place);
                json!({ "id": id, "x": x, "y": y })
            }));
            let kind = if index == 0 { "touchStart" } else { "touchMove" };
            self.call("Input.dispatchTouchEvent", json!({ "type": kind, "touchPoints": points }));
        }
        self.call("Input.dispatchTouchEvent", json!({ "type": "touchEnd", "touchPoints": [] }));
        self.eval(SETTLED);
    }

    /// With a touch screen that is 400 pixels wide.
    pub(super) fn phone() -> Self {
        let mut browser = Self::start();
        let screen = json!({ "width": 400, "height": 800, "deviceScaleFactor": 2, "mobile": true });
        browser.call("Emulation.setDeviceMetricsOverride", screen);
        browser.call("Emulation.setTouchEmulationEnabled", json!({ "enabled": true, "maxTouchPoints": 2 }));
        browser
    }

    /// Waits for what the browser does in its own time, such as scrolling.
    pub(super) fn wait_until(&mut self, condition: &str) {
        self.eval(&format!(
            "(async () => {{
                for (const limit = performance.now() + 60e3; !({condition}); await new Promise(requestAnimationFrame))
                    if (performance.now() > limit) throw new Error('it never happens');
            }})()"
        ));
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

    fn mouse(&mut self, selector: &str, place: [f64; 2], mut event: Value) {
        [event["x"], event["y"]] = self.locate(selector, place).map(Value::from);
        self.call("Input.dispatchMouseEvent", event);
        self.eval(SETTLED);
    }

    /// Brings an element into view, and finds a place of it in the window.
    fn locate(&mut self, selector: &str, [across, down]: [f64; 2]) -> [f64; 2] {
        let element = format!("document.querySelector({})", json!(selector));
        self.eval(&format!("{element}.scrollIntoView({{ block: 'nearest' }})"));
        self.eval(SETTLED);
        let area = self.eval(&format!("{element}.getBoundingClientRect().toJSON()"));
        let at = |start: &str, len: &str, share: f64| {
            area[start].as_f64().unwrap() + area[len].as_f64().unwrap() * share
        };
        [at("x", "width", across), at("y", "height", down)]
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
