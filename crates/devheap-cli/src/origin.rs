//! What kind of file a history came from, for scripts and for people.

use devheap_trace::{Format, History, Recorded};

pub(crate) fn key(history: &History) -> &'static str {
    match history.format {
        Format::Snapshot => "snapshot",
        Format::RmmLog => "rmm_log",
        _ => "trace",
    }
}

/// `chosen` is the command line's `--device`.
pub(crate) fn words(history: &History, chosen: Option<usize>) -> String {
    match &history.recorded {
        Some(Recorded { device, devices, .. }) if devices.len() > 1 && chosen.is_none() => {
            let all = devices.iter().map(usize::to_string).collect::<Vec<_>>().join(", ");
            format!(
                "a PyTorch snapshot of device {device}, the busiest of devices {all} (--device chooses another)"
            )
        }
        Some(Recorded { device, .. }) => format!("a PyTorch snapshot of device {device}"),
        None if history.format == Format::RmmLog => "an RMM log".into(),
        None => "a trace".into(),
    }
}
