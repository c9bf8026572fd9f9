//! A snapshot's stacks, with each frame written once.

use std::collections::HashMap;
use std::sync::Arc;

use devheap_trace::Frame;
use serde::Serialize;

use super::Column;
use crate::frames;

/// Of each text of a frame, so that one huge shared name is not copied for every frame.
const MAX_CHARS: usize = 300;

#[derive(Default, Serialize)]
pub(crate) struct Stacks<'a> {
    /// The file, the line and the function.
    frames: Vec<(&'a str, u64, &'a str)>,
    /// The frames of all stacks, one stack after another, and where each stack ends.
    calls: Column,
    end: Column,
    /// The distinct source lines, and which of them each stack is put down to.
    labels: Vec<String>,
    label: Column,
}

impl<'a> Stacks<'a> {
    pub(crate) fn new(stacks: &'a [Vec<Arc<Frame>>]) -> Self {
        let mut all = Self::default();
        let (mut frame_ids, mut label_ids) = (HashMap::new(), HashMap::new());
        for stack in stacks {
            for frame in stack {
                let id = frame_ids.entry(Arc::as_ptr(frame)).or_insert_with(|| {
                    all.frames.push(cut(frame));
                    all.frames.len() as u64 - 1
                });
                all.calls.0.push(*id);
            }
            all.end.0.push(all.calls.0.len() as u64);
            let line = frames::source_line(stack);
            let id = label_ids.entry(line.map(cut)).or_insert_with(|| {
                all.labels.push(frames::label(line));
                all.labels.len() as u64 - 1
            });
            all.label.0.push(*id);
        }
        all
    }
}

/// Keeps the end of the path and the start of the name.
fn cut(Frame { file, line, name, .. }: &Frame) -> (&str, u64, &str) {
    let start = file.char_indices().nth_back(MAX_CHARS - 1).map_or(0, |(at, _)| at);
    let end = name.char_indices().nth(MAX_CHARS).map_or(name.len(), |(at, _)| at);
    (&file[start..], *line, &name[..end])
}
