//! `devheap pack`: offsets for a list of buffers.

mod problem;
mod report;

use std::io::Write;
use std::time::{Duration, Instant};

use devheap::pack::{Options, pack};
use devheap_trace::buffers::BufferList;
use devheap_trace::limits::MAX_TEXT_BYTES;

use self::report::Report;
use crate::args::PackArgs;
use crate::output_file::OutputFile;
use crate::status::{Failure, Result, Status};
use crate::{input_file, terminal};

const DEFAULT_TIME_LIMIT: Duration = Duration::from_secs(10);

pub(crate) fn command(args: &PackArgs, json: bool, out: &mut dyn Write) -> Result<Status> {
    let start = Instant::now();
    let output = args.output.as_deref().map(|path| OutputFile::new(path, &args.file)).transpose()?;
    let list = input_file::read(&args.file, MAX_TEXT_BYTES, |file| BufferList::read(file))?;
    let problem = problem::of(list.entries()).map_err(|cause| Failure::in_file(&args.file, cause))?;
    let may_fit = args.capacity.is_none_or(|capacity| problem.lower_bound() <= capacity);
    let packing = may_fit.then(|| pack(&problem, &options(args, start)));
    let report = Report {
        args,
        entries: list.entries(),
        ignored_columns: list.ignored_columns(),
        problem: &problem,
        packing,
        time: start.elapsed(),
    };

    let trouble = report.trouble();
    let answer = report.packing.as_ref().filter(|_| trouble.is_none());
    let draft = (output.as_ref().zip(answer))
        .map(|(file, packing)| file.draft(|out| list.write(&packing.offsets, out)))
        .transpose()?;
    if json {
        report.ignored_note().iter().chain(&trouble).for_each(terminal::complain);
        terminal::print_json(out, &report.to_json())?;
    } else {
        terminal::print(out, &report)?;
    }
    draft.into_iter().try_for_each(|draft| draft.commit())?;
    Ok(if trouble.is_none() { Status::Done } else { Status::DoesNotFit })
}

fn options(args: &PackArgs, start: Instant) -> Options {
    let options = Options::new().threads(args.threads.into()).effort(args.effort.unwrap_or(u64::MAX));
    let options = args.capacity.into_iter().fold(options, Options::capacity);
    let Some(limit) = args.time_limit.or(args.effort.is_none().then_some(DEFAULT_TIME_LIMIT)) else {
        return options;
    };
    let progress = terminal::progress("Packing", limit.as_millis() as u64);
    options.stop_when(move || {
        let elapsed = start.elapsed();
        progress.set_position(elapsed.as_millis() as u64);
        elapsed >= limit
    })
}
