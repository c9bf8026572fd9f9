//! Heaps by device, and streams by raw handle.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};
use std::sync::{Arc, Barrier, Weak};
use std::time::Duration;

use devheap::backend::{BackendError, DeviceBackend, Priority, StreamHandle};
use devheap::sim::{Call, SimDevice};
use devheap::{BackendKind, DeviceName, Error, Heap, Registry, RegistryError, StreamOptions};

use crate::rig::*;

const SIM: DeviceName = DeviceName::new(BackendKind::Sim, 0);
const OTHER: DeviceName = DeviceName::new(BackendKind::Sim, 1);

/// A registry of heaps of 8 MiB on one device, and two streams that are the caller's own.
fn registry() -> (Registry, Arc<SimDevice>, [usize; 2]) {
    let (device, budget) = (device().build(), 8 * MIB);
    let (backend, raw) =
        (device.clone(), [(); 2].map(|()| device.create_stream(Priority::Normal).unwrap().0 as usize));
    (Registry::with_factory(move |_| Heap::builder(backend.clone()).budget(budget).build()), device, raw)
}

fn destroy(device: &SimDevice, raw: usize) {
    // SAFETY: the test created the stream, and the simulator reports it if it is still adopted.
    unsafe { device.release_stream(StreamHandle(raw as u64)) }.unwrap();
}

#[test]
fn no_stream_waits_for_an_adopted_one_to_reuse_memory_unless_it_is_said_never_to_block() {
    for (options, waits) in [(StreamOptions::new(), 0), (StreamOptions::new().may_block(false), 1)] {
        let rig = Rig::with(device().capacity(8 * MIB), |heap| heap.wait_limit(Duration::from_millis(5)));
        let handle = rig.device.create_stream(Priority::Normal).unwrap();
        // SAFETY: the handle is new, and the heap's to release.
        let adopted = unsafe { rig.adopt_stream(handle, options) }.unwrap();
        // As a collective that waits for the other stream's next kernel.
        let _stall = rig.device.stall(handle);
        drop(filled(&adopted, 8 * MIB, 1));
        let reused = rig.stream().unwrap().alloc(8 * MIB);
        assert_eq!((rig.stats().stream_waits, reused.is_ok()), (waits, waits > 0));
    }
}

#[test]
fn finding_creates_nothing() {
    let (registry, _, [raw, _]) = registry();
    assert_eq!(registry.find_stream(SIM, raw).unwrap_err(), RegistryError::StreamNotFound(SIM, raw));
    assert_eq!(registry.find_default_stream(SIM).unwrap_err(), RegistryError::DefaultNotFound(SIM));
    assert_eq!(registry.find_heap(SIM).unwrap_err().to_string(), "no heap was found for sim:0");
    assert!(registry.heaps().is_empty());

    // SAFETY: the stream is never destroyed.
    let stream = unsafe { registry.stream(SIM, raw) }.unwrap();
    let _buffer = stream.alloc(MIB).unwrap();
    assert_eq!(registry.find_stream(SIM, raw).unwrap().id(), stream.id());
    assert_eq!(registry.find_heap(SIM).unwrap().stats().live_bytes, MIB);
    assert_eq!(registry.heap(OTHER).unwrap().stats().live_bytes, 0);
    assert_eq!(registry.find_stream(OTHER, raw).unwrap_err(), RegistryError::StreamNotFound(OTHER, raw));
    assert_eq!(registry.heaps().len(), 2);
}

#[test]
fn racing_threads_get_one_heap_one_stream_and_one_default() {
    for _ in 0..20 {
        let (registry, device, [raw, _]) = registry();
        let start = Barrier::new(4);
        let race = || {
            start.wait();
            // SAFETY: the stream is never destroyed.
            let streams = [unsafe { registry.stream(SIM, raw) }, registry.default_stream(SIM)];
            streams.map(|stream| stream.unwrap().alloc(KIB).unwrap())
        };
        let _buffers =
            std::thread::scope(|scope| [(); 4].map(|()| scope.spawn(race)).map(|it| it.join().unwrap()));
        assert_eq!(registry.heap(SIM).unwrap().stats().live_bytes, 8 * KIB);
        assert_eq!([Call::AdoptRawStream, Call::CreateStream].map(|call| device.calls_of(call)), [1, 3]);
    }
}

#[test]
fn a_factory_runs_once_under_a_race_and_may_use_the_registry() {
    let runs = Arc::new(AtomicUsize::new(0));
    let registry = Arc::new_cyclic(|registry: &Weak<Registry>| {
        let (registry, runs) = (registry.clone(), runs.clone());
        Registry::with_factory(move |name| {
            let registry = registry.upgrade().unwrap();
            runs.fetch_add(1, SeqCst);
            assert!(registry.find_heap(name).is_err());
            // Enough devices that some share a shard of the map.
            if name.ordinal > 0 {
                registry.heap(DeviceName::new(name.backend, name.ordinal - 1))?;
            }
            Heap::builder(device().build()).build()
        })
    });
    let (last, start) = (DeviceName::new(BackendKind::Sim, 63), Barrier::new(4));
    let race = || {
        start.wait();
        registry.heap(last).unwrap()
    };
    std::thread::scope(|scope| (0..4).for_each(|_| drop(scope.spawn(race))));
    assert_eq!((runs.load(SeqCst), registry.heaps().len()), (64, 64));
}

#[test]
fn a_factory_that_failed_or_panicked_is_tried_again() {
    let runs = AtomicUsize::new(0);
    let registry = Registry::with_factory(move |name| match runs.fetch_add(1, SeqCst) {
        0 => Err(BackendError::OutOfMemory.into()),
        1 => panic!("the factory's own bug"),
        _ => Heap::builder(name.open()?).build(),
    });
    assert_eq!(registry.heap(SIM).unwrap_err(), Error::Device(BackendError::OutOfMemory));
    assert!(catch_unwind(AssertUnwindSafe(|| registry.heap(SIM))).is_err());
    assert!(registry.find_heap(SIM).is_err() && registry.heaps().is_empty());
    registry.heap(SIM).unwrap();
}

#[test]
fn a_missing_device_or_a_refused_stream_leaves_no_entry() {
    let registry = Registry::new();
    assert!(registry.heap(OTHER).unwrap_err().to_string().contains("there is no sim:1"));
    assert!(registry.heaps().is_empty());

    let (registry, device, [raw, _]) = self::registry();
    device.fail_next(Call::AdoptRawStream, BackendError::OutOfMemory);
    // SAFETY: the stream is never destroyed.
    let adopt = || unsafe { registry.stream(SIM, raw) };
    assert!(adopt().is_err() && registry.find_stream(SIM, raw).is_err());
    adopt().unwrap();
}

#[test]
fn a_stream_that_was_handed_back_may_be_destroyed_and_its_work_stays_protected() {
    let (registry, device, [raw, other]) = registry();
    // SAFETY: each stream is destroyed only after it is handed back.
    let stream =
        |raw| unsafe { registry.stream_with(SIM, raw, StreamOptions::new().may_block(false)) }.unwrap();
    let (stall, first_id) = (device.stall(StreamHandle(raw as u64)), stream(raw).id());
    let buffer = filled(&stream(raw), 8 * MIB, 1);
    registry.hand_back(SIM, raw).unwrap();
    assert_eq!(registry.hand_back(SIM, raw), Err(RegistryError::StreamNotFound(SIM, raw)));
    assert_ne!(stream(raw).id(), first_id);
    registry.hand_back(SIM, raw).unwrap();
    destroy(&device, raw);

    drop(buffer);
    let next = filled(&stream(other), 8 * MIB, 2);
    device.drain();
    stall.resume();
    device.drain();
    assert!(holds(&stream(other), &next, 2));
    drop((next, registry));
    destroy(&device, other);
    assert_eq!(device.hazards(), []);
    assert!(device.outstanding().is_empty());
}

#[test]
fn the_default_stream_is_set_once_and_before_its_first_use() {
    let (registry, _, [raw, other]) = registry();
    assert_eq!(registry.set_default_stream(SIM, raw), Err(RegistryError::StreamNotFound(SIM, raw)));
    // SAFETY: the streams are never destroyed.
    let [stream, ..] =
        [(SIM, raw), (SIM, other), (OTHER, other)].map(|(on, raw)| unsafe { registry.stream(on, raw) });
    (0..2).for_each(|_| registry.set_default_stream(SIM, raw).unwrap());
    assert_eq!(registry.set_default_stream(SIM, other), Err(RegistryError::DefaultAlreadySet(SIM)));
    assert_eq!(registry.hand_back(SIM, raw), Err(RegistryError::StreamIsDefault(SIM, raw)));
    assert_eq!(registry.default_stream(SIM).unwrap().id(), stream.unwrap().id());

    registry.default_stream(OTHER).unwrap();
    assert_eq!(registry.set_default_stream(OTHER, other), Err(RegistryError::DefaultAlreadySet(OTHER)));
}
