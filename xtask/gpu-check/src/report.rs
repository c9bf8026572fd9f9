//! The report, in Markdown.

use std::env::consts::{ARCH, OS};
use std::fmt::{self, Display};

use devheap::{AvailableDevice, Devices};

use crate::checks::Check;
use crate::finding::{Finding, Verdict, size};

pub struct Report<'a> {
    pub found: &'a Devices,
    pub quick: bool,
    pub devices: Vec<DeviceReport<'a>>,
    pub is_complete: bool,
}

pub struct DeviceReport<'a> {
    pub device: &'a AvailableDevice,
    pub findings: Vec<(&'static Check, Finding)>,
}

impl Report<'_> {
    pub fn failures(&self) -> usize {
        self.checks_that(Verdict::Failed).len()
    }

    /// The checks with this verdict, each with its device.
    fn checks_that(&self, verdict: Verdict) -> Vec<String> {
        let names = self.devices.iter().flat_map(|each| {
            let findings = each.findings.iter().filter(move |(_, finding)| finding.verdict == verdict);
            findings.map(|(check, _)| format!("{} on {}", check.name, each.device.name))
        });
        names.collect()
    }

    fn is_rehearsal(&self) -> bool {
        self.devices.iter().any(|each| each.device.info.is_emulated)
    }

    pub fn conclusion(&self) -> String {
        let outcome = match self.failures() {
            _ if !self.is_complete => "The run did not finish".into(),
            0 => "No check failed".into(),
            1 => "1 check FAILED".into(),
            count => format!("{count} checks FAILED"),
        };
        let remark = if self.is_rehearsal() { ", in a REHEARSAL on emulated devices" } else { "" };
        let mut conclusion = format!("{outcome}{remark}.");
        for (verdict, heading) in
            [(Verdict::Missed, "Missed a speed target"), (Verdict::LeftOut, "Left out at the deadline")]
        {
            let checks = self.checks_that(verdict);
            if !checks.is_empty() {
                conclusion += &format!(" {heading}: {}.", checks.join(", "));
            }
        }
        conclusion
    }
}

impl Display for Report<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        writeln!(f, "# devheap gpu-check{}\n", if self.is_rehearsal() { ": REHEARSAL" } else { "" })?;
        writeln!(f, "**{}**\n", self.conclusion())?;
        let build = if cfg!(debug_assertions) {
            "a debug build, whose timings mean nothing"
        } else {
            "a release build"
        };
        writeln!(f, "devheap {} on {OS} {ARCH}, in {build}.", env!("CARGO_PKG_VERSION"))?;
        if self.quick {
            writeln!(
                f,
                "This is a quick run, on the start of each trace, with smaller blocks and fewer repeats."
            )?;
        }
        self.devices.iter().try_for_each(|device| device.fmt(f))?;
        if !self.found.unavailable.is_empty() {
            writeln!(f, "\n## Unavailable\n")?;
        }
        self.found
            .unavailable
            .iter()
            .try_for_each(|each| writeln!(f, "- {}: {}", each.subject(), text(&each.reason)))
    }
}

impl Display for DeviceReport<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let AvailableDevice { name, info, page_size, .. } = self.device;
        writeln!(f, "\n## {name}: {}\n", text(&info.name))?;
        if info.is_emulated {
            writeln!(
                f,
                "**This device is emulated on the CPU and not a GPU. Its figures say nothing of real hardware.**\n"
            )?;
        }
        let growth = page_size.map_or("segments".into(), |bytes| format!("pages of {}", size(bytes)));
        writeln!(f, "Driver version {}. {} in {growth}.\n", text(&info.driver_version), size(info.capacity))?;
        writeln!(f, "| Check | Result | Summary |\n|---|---|---|")?;
        for (check, finding) in &self.findings {
            writeln!(f, "| {} | {} | {} |", check.name, finding.verdict, text(&finding.summary))?;
        }
        for (check, finding) in self.findings.iter().filter(|(_, finding)| !finding.details.is_empty()) {
            writeln!(f, "\n### {}\n\n{}\n\n| What | Found |\n|---|---|", check.name, check.method)?;
            for (label, value) in &finding.details {
                writeln!(f, "| {} | {} |", text(label), text(value))?;
            }
            for (caption, lines) in &finding.listings {
                writeln!(f, "\n{}\n", text(caption))?;
                lines.lines().try_for_each(|line| writeln!(f, "    {}", devheap_cli::escaped(line)))?;
            }
        }
        Ok(())
    }
}

/// Text that stays on its line and in its cell, and is never markup.
fn text(raw: impl Display) -> String {
    let escape = |c| r"\`*_[]<>|&#~$".contains(c).then_some('\\').into_iter().chain([c]);
    devheap_cli::escaped(raw).chars().flat_map(escape).collect()
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::checks::CHECKS;

    #[test]
    fn a_missed_target_is_named_apart_and_is_no_failure() {
        let found = devheap::devices();
        let device = &found.available[0];
        let findings = vec![(&CHECKS[0], Finding::new(Verdict::Missed, "slow"))];
        let mut report = Report {
            found: &found,
            quick: false,
            devices: vec![DeviceReport { device, findings }],
            is_complete: true,
        };
        let missed = format!("Missed a speed target: {} on {}.", CHECKS[0].name, device.name);
        assert_eq!(report.failures(), 0);
        assert!(report.conclusion().starts_with("No check failed") && report.conclusion().ends_with(&missed));
        report.devices[0].findings.push((&CHECKS[1], Finding::new(Verdict::Failed, "wrong")));
        assert!(report.conclusion().starts_with("1 check FAILED") && report.conclusion().ends_with(&missed));
    }

    #[test]
    fn a_drivers_text_is_never_markup() {
        assert_eq!(text("<b>A|B</b>\n# [x](y)\x1b"), r"\<b\>A\|B\</b\>\\n\# \[x\](y)\\u{1b}");
    }
}
