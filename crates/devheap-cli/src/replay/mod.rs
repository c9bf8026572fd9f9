//! `devheap replay`: one run of a trace from an empty heap, then on request a search and a timing,
//! each on heaps and devices of its own.

mod report;
mod rig;
mod run;
mod search;
mod table;
mod timing;
mod work;

use std::io::{self, Write};

use devheap::trace::Trace;
use devheap::trace::limits::MAX_TEXT_BYTES;

use self::report::Report;
use self::rig::{Rig, Settings};
use crate::args::ReplayArgs;
use crate::output_file::OutputFile;
use crate::status::{Result, Status};
use crate::{input_file, terminal};

pub(crate) fn command(args: &ReplayArgs, json: bool, out: &mut dyn Write) -> Result<Status> {
    let placements = args.placements.as_deref().map(|path| OutputFile::new(path, &args.file)).transpose()?;
    let mut trace = input_file::read(&args.file, MAX_TEXT_BYTES, |file| Trace::read(file))?;
    trace.scale_down(args.scale);

    let settings = Settings {
        backend: args.backend,
        capacity: args.capacity,
        virtual_memory: !args.no_virtual_memory,
        verify: args.verify,
    };
    let rig = Rig::new(&trace, settings)?;
    if args.verify && rig.backend().info().is_emulated {
        work::check_bytes_fit(&trace, settings, args.scale.get())?;
    }
    let mut addresses = Vec::new();
    let run = run::replay(&trace, &rig, "Replaying", placements.is_some().then_some(&mut addresses))?;
    let mut report = Report::new(args, &trace, &rig, run);
    drop(rig);

    // A device that gains virtual memory at a smaller capacity must not change the heap that is measured.
    let settings = Settings { verify: false, virtual_memory: report.virtual_memory, ..settings };
    if args.min_capacity {
        report.search = Some(search::min_capacity(&trace, settings, &report.run)?);
    }
    if args.time {
        let fits = report.run.out_of_memory.is_none();
        report.timing = Some(if fits { timing::measure(&trace, settings)? } else { None });
    }

    let status = report.status();
    let draft = placements
        .as_ref()
        .filter(|_| status == Status::Done)
        .map(|file| file.draft(|out| write_placements(out, &trace, &addresses)))
        .transpose()?;
    if json {
        report.troubles().for_each(terminal::complain);
        terminal::print(out, format_args!("{}\n", report.to_json()))?;
    } else {
        terminal::print(out, &report)?;
    }
    draft.map_or(Ok(()), |draft| draft.commit())?;
    Ok(status)
}

fn write_placements(out: &mut dyn Write, trace: &Trace, addresses: &[u64]) -> io::Result<()> {
    writeln!(out, "id,address")?;
    trace.alloc_ids().iter().zip(addresses).try_for_each(|(id, address)| writeln!(out, "{id},{address}"))
}
