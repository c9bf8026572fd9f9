//! Streams that come from the caller, and memory that goes to other processes.

use devheap_backend::{DeviceBackend, Export};
use devheap_sim::HazardKind::Misuse;

use crate::rig::{PAGE, Rig};

#[test]
fn an_adopted_stream_is_the_callers_own_and_outlives_its_handle() {
    let rig = Rig::new();
    let adopted = unsafe { rig.adopt_raw_stream(rig.a.0 as usize) }.unwrap();
    rig.write(rig.a, rig.block());
    rig.write(adopted, rig.block());
    unsafe { rig.release_stream(adopted) }.unwrap();
    rig.write(rig.a, rig.block());
    assert_eq!(rig.hazards(), []);
}

#[test]
fn a_stream_must_live_for_as_long_as_it_is_adopted() {
    let rig = Rig::new();
    assert!(unsafe { rig.adopt_raw_stream(99) }.is_err());
    unsafe { rig.adopt_raw_stream(rig.a.0 as usize) }.unwrap();
    assert!(unsafe { rig.release_stream(rig.a) }.is_err());
    assert_eq!(rig.kinds(), [Misuse, Misuse]);
}

#[test]
fn only_a_live_exportable_segment_is_exported() {
    let rig = Rig::new();
    let segment = unsafe { rig.allocate_exportable(PAGE) }.unwrap();
    assert!(matches!(unsafe { rig.export(segment) }, Ok(Export::Simulated(at)) if at == segment.address));
    unsafe { rig.release_segment(segment) }.unwrap();
    assert!(unsafe { rig.export(segment).is_err() && rig.export(rig.segment).is_err() });
    assert_eq!(rig.kinds(), [Misuse, Misuse]);
}
