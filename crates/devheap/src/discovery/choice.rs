//! The automatic choice of a device.

use devheap_backend::{BackendError, DeviceInfo, Result};

use super::Attempt;

/// The first real device, or failing that the first emulated one. No attempt is made after a real device.
pub(super) fn first_usable<Device>(
    attempts: impl Iterator<Item = Attempt<Device>>,
    info: fn(&Device) -> &DeviceInfo,
) -> Result<Device> {
    let mut emulated = None;
    let mut reasons = Vec::new();
    for attempt in attempts {
        match attempt {
            Ok((name, device)) if info(&device).is_emulated => {
                log::info!("passing over {name} for a real device: {:?} is emulated", info(&device).name);
                emulated.get_or_insert((name, device));
            }
            Ok((name, device)) => {
                log::info!("chose {name}, {:?}", info(&device).name);
                return Ok(device);
            }
            Err(unavailable) => {
                let reason = unavailable.to_string();
                log::info!("passing over {reason:?}");
                reasons.push(reason);
            }
        }
    }
    let (name, device) = emulated.ok_or_else(|| {
        BackendError::Unavailable(format!("no accelerator is available. {}", reasons.join(". ")))
    })?;
    log::warn!("found no real accelerator, and chose {name}: {:?} runs on the CPU", info(&device).name);
    Ok(device)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn opened(name: &str, is_emulated: bool) -> Attempt<DeviceInfo> {
        let mut info = DeviceInfo::new("test", name, 0);
        info.is_emulated = is_emulated;
        Ok((name.parse().unwrap(), info))
    }

    #[test]
    fn a_real_device_wins_over_earlier_emulated_ones_and_ends_the_search() {
        let attempts = [opened("cuda:0", true), opened("vulkan:0", true), opened("vulkan:1", false)];
        let later = std::iter::from_fn(|| panic!("a device was opened after the choice"));
        assert_eq!(first_usable(attempts.into_iter().chain(later), |info| info).unwrap().name, "vulkan:1");
    }
}
