//! A run's report, as the data of a page. Time is counted in nanoseconds.

use std::io::{self, Write};

use devheap::exec::{Activity, ActivityKind, TensorId};
use serde::Serialize;

use super::report::Report;
use super::steps::Run;
use crate::page::{self, Column, Figure, Script, Series, Summary, Tone};
use crate::status::Status;
use crate::terminal::size;

pub(super) fn write(out: &mut dyn Write, report: &Report) -> io::Result<()> {
    let profile = report.outcome.as_ref().map_or(&[][..], |run| &run.profile);
    let id_of = |tensor: TensorId| report.graph.tensors()[tensor.key() as usize].id;
    let mut data = Data {
        summary: summary(report),
        ran: report.outcome.is_ok(),
        budget: report.budget_bytes,
        op_names: report.graph.ops().iter().map(|op| &*op.name).collect(),
        compute: Lane::default(),
        upload: Lane::default(),
        download: Lane::default(),
        resident: resident(profile),
    };
    for activity in profile {
        match activity.kind {
            ActivityKind::Op(index) => data.compute.push(activity, index as u64),
            ActivityKind::Upload(tensor) => data.upload.push(activity, id_of(tensor)),
            ActivityKind::Download(tensor) => data.download.push(activity, id_of(tensor)),
            _ => {}
        }
    }
    page::write(out, Script::RUN, &data)
}

#[derive(Serialize)]
struct Data<'a> {
    summary: Summary,
    ran: bool,
    budget: u64,
    op_names: Vec<&'a str>,
    compute: Lane,
    upload: Lane,
    download: Lane,
    resident: Series,
}

/// One stream's work, in order.
#[derive(Default, Serialize)]
struct Lane {
    start: Column,
    end: Column,
    bytes: Column,
    /// An op's index, or a tensor's id.
    id: Column,
}

impl Lane {
    fn push(&mut self, activity: &Activity, id: u64) {
        self.start.0.push(activity.start.as_nanos() as u64);
        self.end.0.push(activity.end.as_nanos() as u64);
        self.bytes.0.push(activity.bytes);
        self.id.0.push(id);
    }
}

fn resident(profile: &[Activity]) -> Series {
    let stays = profile.iter().filter(|activity| matches!(activity.kind, ActivityKind::Resident { .. }));
    let ends = |stay: &Activity| [(stay.start, i128::from(stay.bytes)), (stay.end, -i128::from(stay.bytes))];
    let mut changes: Vec<_> = stays.flat_map(ends).collect();
    changes.sort_unstable();
    let mut bytes = 0;
    let moments = changes.chunk_by(|one, other| one.0 == other.0).map(|moment| {
        bytes += moment.iter().map(|&(_, change)| change).sum::<i128>();
        (moment[0].0.as_nanos() as u64, bytes as u64)
    });
    moments.collect()
}

fn summary(report: &Report) -> Summary {
    let (budget, run) = (size(report.budget_bytes), report.outcome.as_ref().ok());
    let headline = match report.status() {
        Status::Done => format!("Fits: the graph runs in {budget}."),
        Status::DoesNotFit => format!("Does not fit: the graph cannot run in {budget}."),
        _ => format!("Broken: the graph ran in {budget}, but with hazards."),
    };
    let mut figures = vec![
        Figure("Peak live", size(report.peak_live_bytes), "with nothing offloaded".into()),
        Figure("Budget", budget, report.budget_remark()),
    ];
    figures.extend(run.into_iter().flat_map(|run| run_figures(report, run)));
    Summary {
        file: report.args.graph.display().to_string(),
        tone: if report.status() == Status::Done { Tone::Good } else { Tone::Bad },
        headline,
        details: report.troubles(),
        warnings: Vec::new(),
        figures,
        text: report.to_string(),
    }
}

fn run_figures(report: &Report, run: &Run) -> [Figure; 3] {
    let step_time = format!("{:.3} ms", run.step_time.as_secs_f64() * 1e3);
    [
        Figure("Step time", step_time, report.step_time_remark(run)),
        Figure("Uploaded", size(run.last_step.uploaded_bytes), "in the last step".into()),
        Figure("Downloaded", size(run.last_step.downloaded_bytes), "in the last step".into()),
    ]
}
