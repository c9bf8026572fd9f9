//! Files that are easily taken for a history, and what to tell someone who has.

/// How to get a snapshot, for someone who has another of PyTorch's files.
const SNAPSHOT: &str = "a memory snapshot is the pickle that `torch.cuda.memory._dump_snapshot` writes";

/// How a `torch.save` file begins when it is not a zip archive, after the pickle's protocol.
const TORCH_SAVE_MAGIC: &[u8] = b"\x8a\x0a\x6c\xfc\x9c\x46\xf9\x20\x6a\xa8\x50\x19";

/// Bytes, where in a file they stand, and what that makes it.
const SIGNATURES: [(&[u8], usize, Foreign); 10] = [
    (b"PK\x03\x04", 0, Foreign::Zip),
    (TORCH_SAVE_MAGIC, 2, Foreign::Checkpoint),
    (b"\x1f\x8b", 0, Foreign::Packed("gzipped twice")),
    (b"\x28\xb5\x2f\xfd", 0, Foreign::Packed("compressed with zstd")),
    (b"\xfd7zXZ\0", 0, Foreign::Packed("compressed with xz")),
    (b"1AY&SY", 4, Foreign::Packed("compressed with bzip2")),
    (b"\x04\x22\x4d\x18", 0, Foreign::Packed("compressed with lz4")),
    (b"7z\xbc\xaf\x27\x1c", 0, Foreign::Packed("a 7z archive")),
    (b"ustar\0", 257, Foreign::Packed("a tar archive")),
    (b"ustar  \0", 257, Foreign::Packed("a tar archive")),
];

#[derive(Clone, Copy, Debug, thiserror::Error)]
pub(crate) enum Foreign {
    #[error(
        "this is a zip archive, such as a `torch.save` checkpoint or a workbook; {SNAPSHOT}, and a trace is CSV"
    )]
    Zip,
    #[error("this is a `torch.save` checkpoint; {SNAPSHOT}")]
    Checkpoint,
    #[error("the file is {0}; unpack it first, as only one layer of gzip is read")]
    Packed(&'static str),
    #[error("this is a pickle of protocol 0 or 1, and nothing in it was run; {SNAPSHOT}")]
    OldPickle,
    #[error("this is a profiler's trace in JSON; {SNAPSHOT}")]
    ProfilerTrace,
    #[error("this is an op graph, which is for `devheap run`")]
    Graph,
    #[error("this is JSON; a trace or an RMM log is CSV, and {SNAPSHOT}")]
    Json,
    #[error("this is an HTML page, such as `_memory_viz` draws; give the file that it was made from")]
    Html,
    #[error("this is a Git LFS pointer; fetch the file itself with `git lfs pull`")]
    LfsPointer,
    #[error(
        "this is RMM's debug log; its allocations are logged by `rmm.reinitialize(logging=True, log_file_name=...)` \
         or a `logging_resource_adaptor`"
    )]
    RmmDebugLog,
    #[error("this is an RMM log in the layout from before 2020; record it again with a later RMM")]
    OldRmmLog,
    #[error("this is UTF-16 text without a byte-order mark; save it as UTF-8")]
    UnmarkedUtf16,
    #[error("this is binary data, and not a trace, a PyTorch snapshot or an RMM log")]
    Binary,
}

impl Foreign {
    /// What a file is, if the start of its bytes leaves no doubt.
    pub(super) fn by_signature(start: &[u8]) -> Option<Self> {
        SIGNATURES
            .iter()
            .find_map(|&(signature, at, foreign)| start.get(at..)?.starts_with(signature).then_some(foreign))
    }

    /// What a file with no header most likely is, from the start of its text.
    pub(super) fn by_text(start: &[u8]) -> Option<Self> {
        let text = String::from_utf8_lossy(start.trim_ascii_start()).to_ascii_lowercase();
        let has = |words: &[&str]| words.iter().any(|word| text.contains(word));
        let starts = |words: &[&str]| words.iter().any(|word| text.starts_with(word));
        let first_line = text.lines().next()?;
        // Such a pickle opens with a container, or with an import, whose module and name take a line each.
        let imports = starts(&["c"])
            && text
                .lines()
                .nth(2)
                .is_some_and(|rest| ["p0", "q\0", "("].iter().any(|opcode| rest.starts_with(opcode)));

        Some(if imports || starts(&["(dp0", "(lp0", "}q\0", "]q\0"]) {
            Self::OldPickle
        } else if let [1..=127, 0, 1..=127, 0, 1..=127, 0, ..] | [0, 1..=127, 0, 1..=127, 0, 1..=127, ..] =
            start
        {
            Self::UnmarkedUtf16
        } else if start.contains(&0) {
            Self::Binary
        } else if has(&["rmm log begin"]) || (starts(&["["]) && first_line.matches("][").count() >= 2) {
            Self::RmmDebugLog
        } else if starts(&["event type"]) && has(&["device id"]) {
            Self::OldRmmLog
        } else if starts(&["<"]) && has(&["<html", "<!doctype html"]) {
            Self::Html
        } else if starts(&["version "]) && has(&["git-lfs"]) {
            Self::LfsPointer
        } else if !starts(&["{", "["]) {
            return None;
        } else if has(&["\"traceevents\"", "\"deviceproperties\"", "\"ph\""]) {
            Self::ProfilerTrace
        } else if has(&["\"tensors\"", "\"ops\""]) {
            Self::Graph
        } else {
            Self::Json
        })
    }
}
