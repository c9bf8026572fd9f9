//! From a file's rows to the packer's problem.

use devheap::pack::{Buffer, Fault, InvalidProblem, Problem};
use devheap_trace::buffers::Entry;

/// An error names the lines and ids at fault.
pub(super) fn of(entries: &[Entry]) -> Result<Problem, String> {
    Problem::new(entries.iter().map(buffer).collect()).map_err(|InvalidProblem { buffer, fault, .. }| {
        let Entry { line, id, .. } = &entries[buffer];
        let cause = match fault {
            Fault::Collides(other) => format!("its fixed offset collides with {}", name(&entries[other])),
            fault => fault.to_string(),
        };
        format!("line {line}: buffer {id:?}: {cause}")
    })
}

pub(super) fn name(entry: &Entry) -> String {
    format!("buffer {:?} on line {}", entry.id, entry.line)
}

fn buffer(entry: &Entry) -> Buffer {
    let buffer = Buffer::new(entry.lifetime.clone(), entry.size).alignment(entry.alignment);
    let buffer = entry.offset.into_iter().fold(buffer, Buffer::at);
    let buffer = entry.hint.into_iter().fold(buffer, Buffer::hint);
    entry.gaps.iter().fold(buffer, |buffer, gap| buffer.partial_gap(gap.time.clone(), gap.bytes.clone()))
}
