//! Files that are easily taken for a history, and what to tell someone who has.
//!
//! `infer` knows the common kinds of file. What it cannot know is told here: PyTorch's, RMM's and devheap's other files.

use infer::MatcherType;

/// How to get a snapshot, for someone who has another of PyTorch's files.
const SNAPSHOT: &str = "a memory snapshot is the pickle that `torch.cuda.memory._dump_snapshot` writes";

/// How a `torch.save` file begins when it is not a zip archive, after the pickle's protocol.
const TORCH_SAVE_MAGIC: &[u8] = b"\x8a\x0a\x6c\xfc\x9c\x46\xf9\x20\x6a\xa8\x50\x19";

#[derive(Clone, Copy, Debug, thiserror::Error)]
pub(crate) enum Foreign {
    #[error(
        "this is a zip archive, such as a `torch.save` checkpoint or a workbook; {SNAPSHOT}, and a trace is CSV"
    )]
    Zip,
    #[error("this is a workbook or another office document; save a trace as CSV")]
    Office,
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
    #[error("this is binary data of the type {0}, and not a trace, a PyTorch snapshot or an RMM log")]
    KnownBinary(&'static str),
}

impl Foreign {
    /// What a pickle is, if its start shows it to be no snapshot.
    pub(super) fn of_pickle(start: &[u8]) -> Option<Self> {
        start.get(2..)?.starts_with(TORCH_SAVE_MAGIC).then_some(Self::Checkpoint)
    }

    /// What a file is, if its first line is not text. An archive may hold a trace as it is, header and all.
    pub(super) fn of_binary(start: &[u8]) -> Option<Self> {
        // Some signatures are only two letters, with which a title may start too.
        let mut first_line = start.iter().take_while(|byte| !b"\r\n".contains(byte));
        let is_binary = first_line.any(|&byte| byte.is_ascii_control() && byte != b'\t');
        if is_binary { Self::by_signature(start) } else { None }
    }

    fn by_signature(start: &[u8]) -> Option<Self> {
        let kind = infer::get(start)?;
        Some(match kind.extension() {
            "zip" => Self::Zip,
            "gz" => Self::Packed("gzipped twice"),
            "zst" => Self::Packed("compressed with zstd"),
            "xz" => Self::Packed("compressed with xz"),
            "bz2" => Self::Packed("compressed with bzip2"),
            "lz4" => Self::Packed("compressed with lz4"),
            "7z" => Self::Packed("a 7z archive"),
            "tar" if start.contains(&0) => Self::Packed("a tar archive"),
            "html" => Self::Html,
            _ if kind.matcher_type() == MatcherType::Doc => Self::Office,
            _ if start.contains(&0) => Self::KnownBinary(kind.mime_type()),
            _ => return None,
        })
    }

    /// What a file with no header most likely is.
    pub(super) fn of_headerless(start: &[u8]) -> Option<Self> {
        Self::by_signature(start).or_else(|| Self::by_text(start))
    }

    fn by_text(start: &[u8]) -> Option<Self> {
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
