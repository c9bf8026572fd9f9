//! The automatic choice of a device.

use std::sync::Arc;

use devheap_backend::{BackendError, DeviceBackend, Result};

use super::Attempt;

/// The first real device, or failing that the first emulated one. No attempt is made after a real device.
pub(super) fn first_usable(attempts: impl Iterator<Item = Attempt>) -> Result<Arc<dyn DeviceBackend>> {
    let mut emulated = None;
    let mut reasons = Vec::new();
    for attempt in attempts {
        match attempt {
            Ok((name, device)) if device.info().is_emulated => {
                log::info!("passing over {name} for a real device: {:?} is emulated", device.info().name);
                emulated.get_or_insert((name, device));
            }
            Ok((name, device)) => {
                log::info!("chose {name}, {:?}", device.info().name);
                return Ok(device);
            }
            Err(unavailable) => {
                let reason = format!("{}: {}", unavailable.subject(), unavailable.reason);
                log::info!("passing over {reason:?}");
                reasons.push(reason);
            }
        }
    }
    let (name, device) = emulated.ok_or_else(|| {
        BackendError::Unavailable(format!("no accelerator is available. {}", reasons.join(". ")))
    })?;
    log::warn!("found no real accelerator, and chose {name}: {:?} runs on the CPU", device.info().name);
    Ok(device)
}
