//! What a replay found, its exit status, and its form for scripts.

use devheap::trace::Trace;
use serde_json::{Value, json};

use super::rig::Rig;
use super::run::{Run, describe};
use super::search::Search;
use super::timing::Timing;
use crate::args::ReplayArgs;
use crate::device::Identity;
use crate::status::Status;

pub(super) struct Report<'a> {
    pub(super) args: &'a ReplayArgs,
    pub(super) trace: &'a Trace,
    pub(super) device: Identity,
    pub(super) virtual_memory: bool,
    pub(super) capacity: u64,
    pub(super) run: Run,
    /// None unless it was asked for.
    pub(super) search: Option<Search>,
    /// None unless it was asked for, and inside that none if there was nothing to time.
    pub(super) timing: Option<Option<Timing>>,
}

impl<'a> Report<'a> {
    pub(super) fn new(args: &'a ReplayArgs, trace: &'a Trace, rig: &Rig, run: Run) -> Self {
        Self {
            args,
            trace,
            device: rig.device.identity(args.backend),
            virtual_memory: rig.settings.virtual_memory && rig.backend().virtual_memory().is_some(),
            capacity: rig.capacity(),
            run,
            search: None,
            timing: None,
        }
    }

    pub(super) fn status(&self) -> Status {
        if self.run.findings.hazards > 0 || self.search.as_ref().is_some_and(|search| search.hazards > 0) {
            Status::Broken
        } else if self.run.out_of_memory.is_some() {
            Status::DoesNotFit
        } else {
            Status::Done
        }
    }

    /// Why the status is not [`Status::Done`], in words.
    pub(super) fn troubles(&self) -> impl Iterator<Item = String> {
        let refusal = self.run.out_of_memory.iter().map(|refusal| {
            format!("The trace does not fit, at {}:\n{}", describe(self.trace, refusal.row), refusal.error)
        });
        let in_search = self.search.iter().flat_map(|search| &search.first_hazard);
        let hazards = self.run.findings.first_hazards.iter().chain(in_search);
        refusal.chain(hazards.map(|hazard| format!("Hazard: {hazard}")))
    }

    pub(super) fn to_json(&self) -> Value {
        let Run { peak_reserved_bytes, costs, last_step, findings, out_of_memory } = &self.run;
        let mut object = json!({
            "virtual_memory": self.virtual_memory,
            "capacity_bytes": self.capacity,
            "scale": self.args.scale,
            "ops": self.trace.ops(),
            "steps": self.trace.steps(),
            "streams": self.trace.stream_ids().len(),
            "peak_live_bytes": self.trace.peak_live_bytes(),
            "peak_reserved_bytes": peak_reserved_bytes,
            "driver_calls": costs.driver_calls,
            "remapped_bytes": costs.remapped_bytes,
            "stream_waits": costs.stream_waits,
            "host_waits": costs.host_waits,
            "last_step_driver_calls": last_step.map(|costs| costs.driver_calls),
            "last_step_host_waits": last_step.map(|costs| costs.host_waits),
            "hazards": findings.hazards,
            "out_of_memory": out_of_memory.as_ref().map(|refusal| &refusal.error),
        });
        self.device.add_keys(&mut object);
        if let Some(refusal) = out_of_memory {
            object["out_of_memory"]["line"] = json!(self.trace.line_of(refusal.row));
        }
        if self.args.verify {
            object["verified_bytes"] = json!(findings.verified_bytes);
        }
        if let Some(Search { smallest, hazards, .. }) = &self.search {
            object["min_capacity_bytes"] = json!(smallest.map(|fit| fit.capacity));
            object["min_capacity_driver_calls"] = json!(smallest.map(|fit| fit.costs.driver_calls));
            object["min_capacity_remapped_bytes"] = json!(smallest.map(|fit| fit.costs.remapped_bytes));
            object["min_capacity_stream_waits"] = json!(smallest.map(|fit| fit.costs.stream_waits));
            object["min_capacity_host_waits"] = json!(smallest.map(|fit| fit.costs.host_waits));
            object["min_capacity_hazards"] = json!(hazards);
        }
        if let Some(timing) = self.timing {
            object["ns_per_op"] = json!(timing.map(|timing| timing.median));
            object["ns_per_op_min"] = json!(timing.map(|timing| timing.min));
            object["ns_per_op_p25"] = json!(timing.map(|timing| timing.p25));
            object["ns_per_op_p75"] = json!(timing.map(|timing| timing.p75));
            object["warm_repeats"] = json!(timing.map(|timing| timing.repeats));
            object["warm_driver_calls"] = json!(timing.map(|timing| timing.driver_calls));
        }
        object
    }
}

#[cfg(test)]
mod tests {
    use clap::Parser;
    use devheap::trace::Event;

    use super::*;
    use crate::args::{Cli, Command};
    use crate::replay::rig::Settings;

    #[test]
    fn a_hazard_in_any_run_outranks_not_fitting() {
        let Command::Replay(args) = Cli::parse_from(["devheap", "replay", "-"]).command else {
            unreachable!()
        };
        let trace = Trace::from_events([Event::Alloc { id: 0, size: 1 << 50, stream: 0 }]).unwrap();
        let settings =
            Settings { backend: args.backend, capacity: None, virtual_memory: true, verify: false };
        let rig = Rig::new(&trace, settings).unwrap();
        let run = crate::replay::run::replay(&trace, &rig, "", None).unwrap();
        let mut report = Report::new(&args, &trace, &rig, run);
        assert_eq!(report.status().code(), 1);
        report.search = Some(Search { hazards: 1, ..Search::default() });
        assert_eq!(report.status().code(), 3);
        (report.search, report.run.findings.hazards) = (None, 1);
        assert_eq!(report.status().code(), 3);
    }
}
