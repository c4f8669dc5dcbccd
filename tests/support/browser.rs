//! Headless Chromium, driven over the WebDriver protocol.

use std::process::Command;

use reqwest::Method;
use serde_json::{Value, json};

use crate::{
    client::Client,
    process::{Process, free_port},
    until,
};

pub const TAB: &str = "\u{E004}";
pub const ENTER: &str = "\u{E007}";

pub struct Browser {
    client: Client,
    session: String,
    driver: Process,
}

impl Browser {
    /// With a screen of this size. No host name resolves in it.
    pub async fn start(width: u32, height: u32) -> Self {
        let (port, mut command) = (free_port(), Command::new("chromedriver"));
        let driver = Process::start_group(command.arg(format!("--port={port}")));
        driver.says("started successfully").await;
        let options = json!({
            "args": [
                "--headless", "--no-sandbox", "--disable-dev-shm-usage", "--no-proxy-server",
                "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",
            ],
            "mobileEmulation": { "deviceMetrics": {
                "width": width, "height": height, "pixelRatio": 1, "touch": false, "mobile": width < 600,
            } },
        });
        let client = Client::new(([127, 0, 0, 1], port).into());
        let mut browser = Self { client, session: "/session".into(), driver };
        let wanted =
            json!({ "capabilities": { "alwaysMatch": { "goog:chromeOptions": options } } });
        let made = browser.post("", wanted).await;
        browser.session = format!("/session/{}", made["sessionId"].as_str().unwrap());
        browser
    }

    async fn send(&self, method: Method, path: &str, body: Value) -> Value {
        let call = self.client.request(method, &format!("{}{path}", self.session));
        let call = if body.is_null() { call } else { call.json(body.to_string()) };
        let reply = call.send().await;
        assert_eq!(reply.status, 200, "{path} {body}: {reply:?} {:?}", self.driver.lines_with(""));
        reply.json()["value"].take()
    }

    async fn post(&self, path: &str, body: Value) -> Value {
        self.send(Method::POST, path, body).await
    }

    pub async fn open(&self, url: &str) {
        self.post("/url", json!({ "url": url })).await;
    }

    /// The value of a JavaScript expression.
    pub async fn value(&self, expression: &str) -> Value {
        let script = json!({ "script": format!("return {expression}"), "args": [] });
        self.post("/execute/sync", script).await
    }

    pub async fn text(&self, selector: &str) -> String {
        let text = self.value(&format!("document.querySelector({selector:?})?.innerText")).await;
        text.as_str().unwrap_or_default().to_owned()
    }

    /// Waits until the page has this text.
    pub async fn shows(&self, text: &str) {
        until(&format!("the page shows {text:?}"), async || self.text("main").await.contains(text))
            .await;
    }

    async fn element(&self, selector: &str) -> String {
        let found =
            self.post("/element", json!({ "using": "css selector", "value": selector })).await;
        format!(
            "/element/{}",
            found.as_object().unwrap().values().next().unwrap().as_str().unwrap()
        )
    }

    pub async fn click(&self, selector: &str) {
        self.post(&format!("{}/click", self.element(selector).await), json!({})).await;
    }

    /// Clicks, and waits until the page has this text.
    pub async fn follow(&self, selector: &str, text: &str) {
        self.click(selector).await;
        self.shows(text).await;
    }

    pub async fn fill(&self, selector: &str, text: &str) {
        let field = self.element(selector).await;
        self.post(&format!("{field}/clear"), json!({})).await;
        self.post(&format!("{field}/value"), json!({ "text": text })).await;
    }

    /// Inserts the text whole, since a typed tab would move the focus.
    pub async fn paste(&self, selector: &str, text: &str) {
        self.click(selector).await;
        let insert = format!("document.execCommand('insertText', false, {})", json!(text));
        assert_eq!(self.value(&insert).await, true);
    }

    pub async fn press(&self, keys: &str) {
        let press = |key| ["keyDown", "keyUp"].map(|kind| json!({ "type": kind, "value": key }));
        let actions = Vec::from_iter(keys.chars().flat_map(press));
        let keyboard = json!({ "type": "key", "id": "keyboard", "actions": actions });
        self.post("/actions", json!({ "actions": [keyboard] })).await;
    }

    /// Presses Tab until the focus is on an element that fits the selector.
    pub async fn tab_to(&self, selector: &str) {
        for _ in 0..40 {
            self.press(TAB).await;
            if self.value(&format!("document.activeElement.matches({selector:?})")).await == true {
                return;
            }
        }
        panic!("the keyboard does not reach {selector}");
    }

    /// The screen as a PNG.
    pub async fn screenshot(&self) -> Vec<u8> {
        let encoded = self.send(Method::GET, "/screenshot", Value::Null).await;
        base64::Engine::decode(&base64::prelude::BASE64_STANDARD, encoded.as_str().unwrap())
            .unwrap()
    }
}

impl Drop for Browser {
    fn drop(&mut self) {
        self.driver.kill_group();
    }
}
