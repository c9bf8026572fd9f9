//! Memory that other processes can open.

use std::fs::File;
use std::os::unix::fs::FileExt;

use devheap::backend::{BackendError, DeviceBackend, Export};
use devheap::host::HostDevice;
use devheap::sim::Call;
use devheap::{AllocOptions, Buffer, Error, Heap, InvalidRequest, Result, Stream};

use crate::rig::{KIB, MIB, Rig, contents, device, figures, filled, holds};

fn exportable(stream: &Stream, len: u64) -> Result<Buffer> {
    stream.alloc_with(len, &AllocOptions::new().exportable(true))
}

fn exported_address(buffer: &Buffer) -> u64 {
    let Ok(Export::Simulated(address)) = buffer.export() else { panic!("{buffer:?} was not exported") };
    address
}

#[test]
fn only_a_buffer_that_was_asked_for_as_exportable_exports() {
    for virtual_memory in [true, false] {
        let rig = Rig::new(device().virtual_memory(virtual_memory));
        let [stream] = rig.streams();
        let (shared, ordinary) = (exportable(&stream, 64 * MIB).unwrap(), stream.alloc(64 * MIB).unwrap());
        assert_eq!(exported_address(&shared), shared.address());
        assert_eq!(ordinary.export().err(), Some(Error::InvalidRequest(InvalidRequest::NotExportable)));
    }
}

#[test]
fn an_exportable_buffer_stays_put_while_pages_move_around_it() {
    let rig = Rig::with(device(), |heap| heap.budget(128 * MIB));
    let [stream] = rig.streams();
    let mut shared = exportable(&stream, 64 * MIB).unwrap();
    stream.fill(&mut shared, 7).unwrap();
    let mut blocks: Vec<_> = (0..16).map(|_| stream.alloc(4 * MIB).unwrap()).collect();
    let mut keep = [true, false].into_iter().cycle();
    blocks.retain(|_| keep.next().unwrap());

    let _joined = stream.alloc(32 * MIB).unwrap();
    assert!(rig.device.usage().remapped_bytes > 0);
    figures(stream.alloc(2 * MIB));
    figures(exportable(&stream, 2 * MIB));
    assert_eq!(exported_address(&shared), shared.address());
    assert!(holds(&stream, &shared, 7));
    assert!(rig.device.usage().peak_reserved_bytes <= 128 * MIB);
}

#[test]
fn exportable_and_ordinary_buffers_take_turns_at_one_budget() {
    for virtual_memory in [true, false] {
        let rig = Rig::with(device().virtual_memory(virtual_memory), |heap| heap.budget(32 * MIB));
        let [a, b] = rig.streams();
        for _ in 0..3 {
            rig.write_raw(&a, &a.alloc(32 * MIB).unwrap());
            rig.write_raw(&b, &exportable(&b, 32 * MIB).unwrap());
        }
        assert_eq!(rig.device.usage().peak_reserved_bytes, 32 * MIB);
    }
}

#[test]
fn an_exportable_buffer_is_released_only_after_its_work() {
    let rig = Rig::new(device());
    let [a, b] = rig.streams();
    let (shared, stall) = (exportable(&a, 4 * MIB).unwrap(), rig.device.stall(b.handle()));
    rig.read(&b, &shared);
    drop(shared);
    rig.device.drain();
    assert_eq!(rig.trim(), Ok(0));
    stall.resume();
    rig.synchronize().unwrap();
    rig.trim().unwrap();
    assert_eq!(rig.device.usage().reserved_bytes, 0);
}

#[test]
fn an_export_opens_its_buffer_and_never_shows_another() {
    let heap = Heap::builder(HostDevice::new().unwrap()).build().unwrap();
    let stream = heap.stream().unwrap();
    let mut shared = exportable(&stream, KIB).unwrap();
    let Ok(Export::Fd(descriptor)) = shared.export() else { panic!("no descriptor") };
    let (file, mut seen) = (File::from(descriptor), [0; 4]);
    stream.fill(&mut shared, 1).unwrap();
    stream.synchronize().unwrap();
    file.read_exact_at(&mut seen, 0).unwrap();
    file.write_all_at(&[2], 0).unwrap();
    assert_eq!((seen, &contents(&stream, &shared, KIB)[..2]), ([1; 4], &[2, 1][..]));

    let _neighbour = filled(&stream, KIB, 9);
    drop(shared);
    let (_successor, mut next_export) = (filled(&stream, KIB, 9), exportable(&stream, KIB).unwrap());
    stream.fill(&mut next_export, 9).unwrap();
    stream.synchronize().unwrap();
    let mut whole = vec![0; file.metadata().unwrap().len() as usize];
    file.read_exact_at(&mut whole, 0).unwrap();
    assert!(!whole.contains(&9));
}

#[test]
fn a_device_without_exports_refuses_them_by_name_and_keeps_working() {
    let rig = Rig::new(device().exports(false));
    let [stream] = rig.streams();
    let refusal = Error::Device(BackendError::Unsupported("exporting memory"));
    assert_eq!(exportable(&stream, MIB).err(), Some(refusal));
    assert!(holds(&stream, &filled(&stream, KIB, 1), 1));
}

#[test]
fn a_failed_export_can_be_tried_again() {
    let rig = Rig::new(device());
    let [stream] = rig.streams();
    let failure = BackendError::Failed { call: "export", reason: "planted".into() };
    rig.device.fail_next(Call::AllocateExportable, failure.clone());
    rig.device.fail_next(Call::Export, failure.clone());
    assert_eq!(exportable(&stream, MIB).err(), Some(Error::Device(failure.clone())));
    let shared = exportable(&stream, MIB).unwrap();
    assert_eq!(shared.export().err(), Some(Error::Device(failure)));
    assert_eq!(exported_address(&shared), shared.address());
}
