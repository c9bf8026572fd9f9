//! A command's input, with all else that its output needs.

use std::io::{self, Read, Write};

use devheap_trace::History;
use devheap_trace::graph::OpGraph;
use devheap_trace::limits::{MAX_GRAPH_TEXT_BYTES, MAX_TEXT_BYTES};
use devheap_trace::timeline::{Activity, Timeline};

use super::chrome::ChromeTrace;
use super::offload::{self, Legend};
use super::{memory, pools};
use crate::args::{ConvertArgs, Target};
use crate::status::{Failure, Result};
use crate::{input_file, origin, replay};

/// Enough of a file to hold a header, and any title above it.
const START_BYTES: u64 = 64 << 10;

pub(super) enum Source {
    Trace(History),
    /// With what devheap reserves for it.
    Memory(History, Vec<(usize, u64)>),
    /// With a legend, if there is a graph.
    Offload(Timeline, Option<Legend>),
}

impl Source {
    pub(super) fn read(args: &ConvertArgs, target: Target) -> Result<Self> {
        let refuse = |cause: &str| Err(Failure::in_file(&args.input, cause));
        match (input_file::read(&args.input, MAX_TEXT_BYTES, |file| Self::parse(file, args.device))?, target)
        {
            (Self::Offload(..), Target::Trace) => {
                refuse("a timeline has no allocations to make a trace of; write a .json file for Perfetto")
            }
            (Self::Offload(..), _) if args.device.is_some() => {
                refuse("--device chooses a device of a snapshot, and this is a timeline")
            }
            (Self::Offload(timeline, _), _) => {
                legend(args, &timeline).map(|legend| Self::Offload(timeline, legend))
            }
            _ if args.graph.is_some() => refuse("--graph describes a timeline, and this is not one"),
            (Self::Trace(mut history), Target::Perfetto) => {
                let reserved = replay::observe(&mut history)?.reserved;
                Ok(Self::Memory(history, reserved))
            }
            (Self::Trace(mut history), Target::Trace) => {
                pools::make_plain(&mut history)?;
                Ok(Self::Trace(history))
            }
            (source, _) => Ok(source),
        }
    }

    fn parse(file: &mut dyn Read, device: Option<usize>) -> Result<Self, Box<dyn std::error::Error>> {
        let mut start = Vec::new();
        file.take(START_BYTES).read_to_end(&mut start)?;
        let file = start.as_slice().chain(file);
        Ok(if Timeline::starts_with(&start) {
            Self::Offload(Timeline::read(file)?, None)
        } else {
            Self::Trace(History::read(file, device)?)
        })
    }

    /// Returns how many rows or events were written.
    pub(super) fn write(&self, out: &mut dyn Write, title: &str) -> io::Result<u64> {
        match self {
            Self::Trace(History { trace, .. }) => trace.write(out).map(|()| trace.rows().len() as u64),
            Self::Memory(history, reserved) => {
                let mut out = ChromeTrace::begin(out, &format!("{title} (1 us is one row)"))?;
                memory::write(&mut out, history, reserved)?;
                out.end()
            }
            Self::Offload(timeline, legend) => {
                let mut out = ChromeTrace::begin(out, title)?;
                offload::write(&mut out, timeline, legend.as_ref().unwrap_or(&Legend::default()))?;
                out.end()
            }
        }
    }

    pub(super) fn history(&self) -> Option<&History> {
        match self {
            Self::Trace(history) | Self::Memory(history, _) => Some(history),
            Self::Offload(..) => None,
        }
    }

    pub(super) fn format_key(&self) -> &'static str {
        self.history().map_or("timeline", origin::key)
    }

    pub(super) fn origin(&self, device: Option<usize>) -> String {
        self.history().map_or("an offload timeline".into(), |history| origin::words(history, device))
    }

    pub(super) fn warnings(&self) -> Vec<String> {
        match self {
            Self::Trace(history) | Self::Memory(history, _) => history.warnings.clone(),
            Self::Offload(_, Some(_)) => Vec::new(),
            Self::Offload(_, None) => {
                vec![
                    "A timeline has no sizes or names. Give --graph to see resident bytes and ops' names."
                        .into(),
                ]
            }
        }
    }
}

fn legend(args: &ConvertArgs, timeline: &Timeline) -> Result<Option<Legend>> {
    let Some(path) = &args.graph else { return Ok(None) };
    let mut graph = input_file::read(path, MAX_GRAPH_TEXT_BYTES, |file| OpGraph::read(file))?;
    graph.scale_down(args.scale);
    Legend::new(&graph, timeline).map(Some).map_err(|span| {
        let (line, id, thing) =
            (span.line, span.id, if span.activity == Activity::Op { "op" } else { "tensor" });
        let cause = format!("line {line}: {path:?} has no {thing} {id}; give the graph that was run");
        Failure::in_file(&args.input, cause)
    })
}
