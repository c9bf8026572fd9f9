//! The thread that runs a stream, and the view of memory that its work gets.

use std::cell::Cell;
use std::time::{Duration, Instant};

use crate::memory::Span;
use crate::streams::Queued;
use crate::{Access, DeviceMemory, Driver, StreamId, Touch, Vendor, is_device_address};

/// How long a worker outlives its stream's last piece of work.
const LINGER: Duration = Duration::from_millis(5);

thread_local!(static IS_RUNNING_WORK: Cell<bool> = const { Cell::new(false) });

pub(crate) fn is_running_work() -> bool {
    IS_RUNNING_WORK.get()
}

pub(crate) fn spawn<V: Vendor>(driver: &'static Driver<V>, stream: StreamId) {
    let run = move || {
        while let Some((queued, view)) = next(driver, stream) {
            IS_RUNNING_WORK.set(true);
            (queued.work.body)(&view);
            IS_RUNNING_WORK.set(false);
            drop(queued);
            driver.lock().streams.all[stream].finished += 1;
            driver.changed.notify_all();
        }
    };
    std::thread::Builder::new()
        .name(format!("stand-in {stream}"))
        .spawn(run)
        .expect("cannot start a stream's thread");
}

/// Waits until the head of the queue may run. `None` retires the worker.
fn next<V: Vendor>(driver: &'static Driver<V>, id: StreamId) -> Option<(Queued, View<V>)> {
    let retire_at = Instant::now() + LINGER;
    let mut machine = driver.lock();
    while machine.halted.is_none() {
        let now = Instant::now();
        let wake_at = match machine.streams.all[id].queue.front() {
            None if now >= retire_at => break,
            None => retire_at,
            Some(head) if machine.settings.holds > 0 || !machine.streams.has_finished(&head.after) => {
                machine = driver.changed.wait(machine).unwrap();
                continue;
            }
            Some(head) if now < head.not_before => head.not_before,
            Some(_) => {
                let stream = &mut machine.streams.all[id];
                let queued = stream.queue.pop_front()?;
                let device = (!queued.work.crosses_devices).then_some(stream.device);
                let view = View { driver, device, place: Some((id, stream.finished + 1)) };
                if queued.work.tells_host {
                    machine.streams.report(&queued.after);
                }
                return Some((queued, view));
            }
        };
        machine = driver.changed.wait_timeout(machine, wake_at - now).unwrap().0;
    }
    machine.streams.all[id].has_worker = false;
    None
}

pub(crate) struct View<V: Vendor> {
    driver: &'static Driver<V>,
    /// The only device whose memory is in reach.
    device: Option<usize>,
    /// Which piece of which stream is running.
    place: Option<(StreamId, u64)>,
}

enum Target {
    Device(Vec<Span>),
    Pinned,
}

impl<V: Vendor> View<V> {
    pub(crate) fn outside_streams(driver: &'static Driver<V>) -> Self {
        Self { driver, device: None, place: None }
    }

    fn locate(&self, address: u64, len: usize, access: Access) -> Result<Target, String> {
        let len = len as u64;
        let mut machine = self.driver.lock();
        let target = if is_device_address(address) || len == 0 {
            Target::Device(machine.memory.resolve(address, len, self.device, access)?)
        } else {
            let pinned = machine.pinned.find(address, len)?;
            pinned
                .map(|_| Target::Pinned)
                .ok_or_else(|| format!("{address:#x} is neither device nor pinned memory"))?
        };
        if let Some((stream, count)) = self.place {
            machine.note_use(Touch { address, len, access }, stream, count);
        }
        Ok(target)
    }
}

impl<V: Vendor> DeviceMemory for View<V> {
    fn read_into(&self, address: u64, mut out: &mut [u8]) {
        match self.locate(address, out.len(), Access::Read) {
            Ok(Target::Device(spans)) => {
                for span in spans {
                    span.bytes.read(span.offset, out.split_off_mut(..span.len).expect("spans add up"));
                }
            }
            // SAFETY: the bytes are pinned, and their release is refused while work uses them.
            Ok(Target::Pinned) => unsafe { out.as_mut_ptr().copy_from(address as *const u8, out.len()) },
            Err(why) => self.fault(&why),
        }
    }

    fn write(&self, address: u64, mut data: &[u8]) {
        match self.locate(address, data.len(), Access::ReadWrite) {
            Ok(Target::Device(spans)) => {
                for span in spans {
                    span.bytes.write(span.offset, data.split_off(..span.len).expect("spans add up"));
                }
            }
            // SAFETY: the bytes are pinned, and their release is refused while work uses them.
            Ok(Target::Pinned) => unsafe { data.as_ptr().copy_to(address as *mut u8, data.len()) },
            Err(why) => self.fault(&why),
        }
    }

    fn fault(&self, why: &str) {
        let mut call = self.driver.enter();
        if call.halted.is_none() {
            call.record(format!("running work: {why}"));
            call.halt(V::FAULTED);
        }
    }
}
