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
        let findings = self.devices.iter().flat_map(|device| &device.findings);
        findings.filter(|(_, finding)| finding.verdict == Verdict::Failed).count()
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
        format!("{outcome}{}.", if self.is_rehearsal() { ", in a REHEARSAL on emulated devices" } else { "" })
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
            writeln!(f, "This is a quick run, on the start of each trace and with smaller blocks.")?;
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
    #[test]
    fn a_drivers_text_is_never_markup() {
        assert_eq!(super::text("<b>A|B</b>\n# [x](y)\x1b"), r"\<b\>A\|B\</b\>\\n\# \[x\](y)\\u{1b}");
    }
}
