//! Writes pickles for the tests. Each function gives the opcodes that push one value.

pub type Opcodes = Vec<u8>;

pub fn number(value: u64) -> Opcodes {
    [&b"\x8a\x09"[..], &value.to_le_bytes(), &[0]].concat()
}

pub fn text(value: &str) -> Opcodes {
    [b"X", &(value.len() as u32).to_le_bytes()[..], value.as_bytes()].concat()
}

pub fn list(items: &[Opcodes]) -> Opcodes {
    [b"](", &items.concat()[..], b"e"].concat()
}

pub fn dict(entries: &[(&str, Opcodes)]) -> Opcodes {
    let entries = Vec::from_iter(entries.iter().flat_map(|(key, value)| [text(key), value.clone()].concat()));
    [b"}(", &entries[..], b"u"].concat()
}

pub fn pickle(value: &[u8]) -> Vec<u8> {
    [b"\x80\x04", value, b"."].concat()
}

pub fn event(action: &str, address: u64, size: u64, stream: u64) -> Opcodes {
    dict(&[
        ("action", text(action)),
        ("addr", number(address)),
        ("size", number(size)),
        ("stream", number(stream)),
    ])
}

pub fn block(state: &str, size: u64) -> Opcodes {
    dict(&[("state", text(state)), ("size", number(size))])
}

/// A segment at address 0.
pub fn segment(device: u64, size: u64, blocks: &[Opcodes]) -> Opcodes {
    dict(&[
        ("device", number(device)),
        ("address", number(0)),
        ("total_size", number(size)),
        ("blocks", list(blocks)),
    ])
}

pub fn snapshot(segments: &[Opcodes], traces: &[&[Opcodes]]) -> Vec<u8> {
    let traces = Vec::from_iter(traces.iter().map(|events| list(events)));
    pickle(&dict(&[("segments", list(segments)), ("device_traces", list(&traces))]))
}
