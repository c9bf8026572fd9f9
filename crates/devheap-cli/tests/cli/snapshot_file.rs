//! PyTorch snapshots, made from nothing.

use std::collections::BTreeMap;
use std::fs;

use serde_json::{Value, json};

use crate::{Job, MIB};

/// A device's recording. Addresses and sizes are in MiB, and all blocks lie in one segment.
pub(crate) struct Recording {
    reserved: u64,
    events: Vec<Value>,
    live: BTreeMap<u64, (u64, Value)>,
}

const BASE: u64 = 0x7f00_0000_0000;

impl Recording {
    pub(crate) fn reserving(reserved: u64) -> Self {
        let event = json!({ "action": "segment_alloc", "addr": BASE, "size": reserved * MIB, "stream": 0 });
        Self { reserved, events: vec![event], live: BTreeMap::new() }
    }

    pub(crate) fn alloc(mut self, at: u64, size: u64, function: &str) -> Self {
        let frames = json!([
            { "filename": "/env/site-packages/torch/nn/modules/linear.py", "line": 125, "name": "forward" },
            { "filename": "/home/me/job/train.py", "line": 12, "name": function },
        ]);
        self.live.insert(at, (size, frames));
        self.event("alloc", at)
    }

    pub(crate) fn free(mut self, at: u64) -> Self {
        self = self.event("free_requested", at).event("free_completed", at);
        self.live.remove(&at);
        self
    }

    pub(crate) fn oom(mut self, size: u64, device_free: u64) -> Self {
        self.events.push(
            json!({ "action": "oom", "size": size * MIB, "stream": 0, "device_free": device_free * MIB }),
        );
        self
    }

    pub(crate) fn in_expandable_segments(mut self) -> Self {
        self.events[0]["action"] = "segment_map".into();
        self
    }

    /// As if recording had been off.
    pub(crate) fn without_history(self) -> Self {
        Self { events: Vec::new(), ..self }
    }

    fn event(mut self, action: &str, at: u64) -> Self {
        let (size, frames) = &self.live[&at];
        let event = json!({ "action": action, "addr": BASE + at * MIB, "size": size * MIB, "stream": 0, "frames": frames });
        self.events.push(event);
        self
    }

    fn segment(&self, device: usize) -> Value {
        let block = |at: u64, size: u64, state: &str, frames: &Value| {
            let (address, size) = (BASE + at * MIB, size * MIB);
            json!({ "address": address, "size": size, "requested_size": size, "state": state, "frames": frames })
        };
        let hole =
            |start: u64, end: u64| (start < end).then(|| block(start, end - start, "inactive", &json!([])));
        let (mut blocks, mut end) = (Vec::new(), 0);
        for (&at, (size, frames)) in &self.live {
            blocks.extend(hole(end, at));
            blocks.push(block(at, *size, "active_allocated", frames));
            end = at + size;
        }
        blocks.extend(hole(end, self.reserved));
        json!({ "device": device, "address": BASE, "total_size": self.reserved * MIB, "stream": 0, "blocks": blocks })
    }
}

impl Job {
    pub(crate) fn with_snapshot(self, name: &str, devices: &[Recording]) -> Self {
        let snapshot = json!({
            "segments": Vec::from_iter(devices.iter().enumerate().map(|(device, each)| each.segment(device))),
            "device_traces": Vec::from_iter(devices.iter().map(|each| &each.events)),
        });
        self.with_pickle(name, &snapshot)
    }

    pub(crate) fn with_pickle(self, name: &str, value: &Value) -> Self {
        fs::write(self.path(name), [b"\x80\x04", &*pickled(value), b"."].concat()).unwrap();
        self
    }
}

fn pickled(value: &Value) -> Vec<u8> {
    let string = |text: &str| [b"X", &(text.len() as u32).to_le_bytes()[..], text.as_bytes()].concat();
    match value {
        Value::String(text) => string(text),
        Value::Array(items) => [b"](", &*Vec::from_iter(items.iter().flat_map(pickled)), b"e"].concat(),
        Value::Object(items) => {
            let items = items.iter().flat_map(|(key, value)| [string(key), pickled(value)].concat());
            [b"}(", &*Vec::from_iter(items), b"u"].concat()
        }
        number => [b"\x8a\x08", &number.as_i64().unwrap().to_le_bytes()[..]].concat(),
    }
}
