//! What an operator sees of renewals, failures and rotations.

use serde_json::Value;

use crate::{Master, wait_for, wait_until};

impl Master {
    /// The message of what `status` lists under this kind and subject.
    #[track_caller]
    pub fn attention(&self, kind: &str, subject: &str) -> Option<String> {
        let status = self.run("status --json").json();
        let items = status["attention"].as_array().expect("`attention` is an array");
        let item = items.iter().find(|item| item["kind"] == kind && item["subject"] == subject)?;
        item["message"].as_str().map(String::from)
    }

    #[track_caller]
    pub fn wait_for_attention(&self, kind: &str, subject: &str, text: &str) {
        wait_until(&format!("status has {kind} for {subject}, with {text:?}"), || {
            self.attention(kind, subject).is_some_and(|message| message.contains(text))
        });
    }

    #[track_caller]
    pub fn wait_for_state(&self, serial: &str, state: &str) {
        wait_until(&format!("{serial} is {state}"), || self.certificate(serial)["state"] == state);
    }

    /// Waits until a rotation is in `phase` and waits for these and no others, and returns it.
    #[track_caller]
    pub fn wait_for_rotation(&self, ca: &str, phase: &str, holders: &[&str]) -> Value {
        wait_for(&format!("the rotation of {ca} is in {phase} and waits for {holders:?}"), || {
            let rotation = self.run(&format!("ca rotate {ca} --status --json")).json();
            let waiting = rotation["waiting"].as_array()?.iter().map(|waiter| &waiter["id"]);
            (rotation["phase"] == phase && waiting.eq(holders)).then_some(rotation)
        })
    }
}
