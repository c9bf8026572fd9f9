//! `devheap devices`: what opens, and why the rest does not.

use std::fmt;
use std::io::Write;

use devheap::{AvailableDevice, Devices};
use serde_json::{Map, Value, json};

use crate::status::{Result, Status};
use crate::terminal::{self, escaped, size};

pub(crate) fn command(json: bool, out: &mut dyn Write) -> Result<Status> {
    let devices = devheap::devices();
    if json {
        terminal::print_json(out, &to_json(&devices))?;
    } else {
        terminal::print(out, Listing(&devices))?;
    }
    Ok(Status::Done)
}

fn to_json(devices: &Devices) -> Value {
    let available = devices.available.iter().map(|AvailableDevice { name, info, page_size, .. }| {
        json!({
            "device": name.to_string(),
            "backend": info.backend,
            "ordinal": name.ordinal,
            "device_name": info.name,
            "driver_version": info.driver_version,
            "emulated": info.is_emulated,
            "capacity_bytes": info.capacity,
            "virtual_memory": page_size.is_some(),
            "page_bytes": page_size,
            "alignment_bytes": info.alignment,
            "asynchronous_copies": info.asynchronous_copies,
            "stream_priorities": info.stream_priorities,
        })
    });
    let unavailable = devices.unavailable.iter().map(|each| (each.subject(), json!(each.reason.to_string())));
    json!({ "devices": Vec::from_iter(available), "unavailable": Map::from_iter(unavailable) })
}

struct Listing<'a>(&'a Devices);

impl fmt::Display for Listing<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (emulated, real): (Vec<_>, _) =
            self.0.available.iter().partition(|device| device.info.is_emulated);
        writeln!(f, "Accelerators{}", if real.is_empty() { ": none" } else { "" })?;
        real.iter().try_for_each(|device| write_device(f, device))?;
        writeln!(f, "\nEmulated on the CPU, not GPUs")?;
        emulated.iter().try_for_each(|device| write_device(f, device))?;
        if !self.0.unavailable.is_empty() {
            writeln!(f, "\nUnavailable")?;
        }
        self.0
            .unavailable
            .iter()
            .try_for_each(|each| writeln!(f, "  {:9} {}", each.subject(), escaped(&each.reason)))
    }
}

fn write_device(f: &mut fmt::Formatter<'_>, device: &AvailableDevice) -> fmt::Result {
    let info = &device.info;
    write!(f, "  {:9} {}: {}", device.name, escaped(&info.name), size(info.capacity))?;
    match device.page_size {
        Some(bytes) => write!(f, " in pages of {}", size(bytes))?,
        None => write!(f, " in segments")?,
    }
    if !info.driver_version.is_empty() {
        write!(f, ", driver {}", escaped(&info.driver_version))?;
    }
    writeln!(f)
}

#[cfg(test)]
mod tests {
    use devheap::backend::BackendError;

    use super::*;
    use crate::status::Failure;

    const HOSTILE: &str = "a\x1b[2J\n\u{9b}\u{202e} \"b\"";
    const SHOWN: &str = r#"a\u{1b}[2J\n\u{9b}\u{202e} "b""#;

    #[test]
    fn a_drivers_text_stays_text() {
        let mut devices = devheap::devices();
        let info = &mut devices.available[0].info;
        (info.name, info.driver_version) = (HOSTILE.into(), HOSTILE.into());
        let reason = BackendError::Unavailable(HOSTILE.into());
        devices.unavailable.iter_mut().for_each(|each| each.reason = reason.clone());
        assert_eq!(Listing(&devices).to_string().matches(SHOWN).count(), 2 + devices.unavailable.len());
        assert_eq!(Failure::from(devheap::Error::from(reason)).to_string(), SHOWN);
    }
}
