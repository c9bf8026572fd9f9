//! Staging, and memory that is not coherent.

use devheap::Heap;
use devheap::backend::{DeviceBackend, Priority};
use devheap::host::HostDevice;

use crate::rig::{MIB, Rig, Setup, read, segments};

#[test]
fn another_backends_memory_goes_through_staging_that_is_smaller_than_it() {
    const LEN: u64 = 300_001;
    let mut setup = Setup::default();
    setup.disguise.atom = Some(256);
    let rig = Rig::new(setup, segments().max_allocation_size(MIB / 2));
    let (stream, host) =
        (rig.heap().stream().unwrap(), Heap::builder(HostDevice::new().unwrap()).build().unwrap());

    // Eight transfers, each longer than half of the staging buffer, are queued without a wait between them.
    let round_trips = [1, 2, 3, 4].map(|seed| {
        let (mut source, mut buffer) = (host.pinned(LEN).unwrap(), stream.alloc(LEN).unwrap());
        fastrand::Rng::with_seed(seed).fill(&mut source);
        (
            stream.upload(&mut buffer, source).unwrap(),
            stream.download(&buffer, host.pinned(LEN).unwrap()).unwrap(),
        )
    });
    for (sent, returned) in round_trips {
        assert!(sent.wait().unwrap()[..] == returned.wait().unwrap()[..]);
    }
}

#[test]
fn a_download_spares_the_hosts_writes_to_the_atoms_around_it() {
    let rig = Rig::non_coherent();
    let stream = rig.heap().stream().unwrap();
    let mut source = stream.alloc(600).unwrap();
    stream.fill(&mut source, 7).unwrap();
    let gate = rig.hold(&stream);
    unsafe {
        let pinned = rig.allocate_pinned(1024).unwrap();
        rig.download(stream.handle(), pinned.at(100), source.span().unwrap()).unwrap();
        pinned.start.write_bytes(1, 100);
        pinned.start.add(700).write_bytes(2, 324);
        drop(gate);
        rig.synchronize(stream.handle()).unwrap();
        let found = std::slice::from_raw_parts(pinned.start.as_ptr(), 1024);
        assert_eq!(found, [&[1; 100][..], &[7; 600], &[2; 324]].concat());
        rig.release_pinned(pinned).unwrap();
    }
}

#[test]
fn an_upload_spares_a_download_into_the_same_atom() {
    let rig = Rig::non_coherent();
    let stream = rig.heap().stream().unwrap();
    let (mut source, target) = (stream.alloc(300).unwrap(), stream.alloc(300).unwrap());
    stream.fill(&mut source, 7).unwrap();
    stream.synchronize().unwrap();
    unsafe {
        let (pinned, downloads) =
            (rig.allocate_pinned(600).unwrap(), rig.create_stream(Priority::Normal).unwrap());
        pinned.start.add(300).write_bytes(9, 300);
        rig.download(downloads, pinned.at(0), source.span().unwrap()).unwrap();
        // The device has written, and the backend has not heard of it yet.
        rig.gpu.device.queue_wait_idle(*rig.gpu.queue.lock()).unwrap();
        rig.upload(stream.handle(), target.span().unwrap(), pinned.at(300)).unwrap();
        assert_eq!(read(&stream, &target, 300), [9; 300]);
        rig.synchronize(downloads).unwrap();
        assert_eq!(std::slice::from_raw_parts(pinned.start.as_ptr(), 600), [[7; 300], [9; 300]].concat());
        rig.release_pinned(pinned).unwrap();
    }
}
