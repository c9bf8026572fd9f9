//! `mem::forget` may leak, but never frees anything early.

use std::mem::forget;
use std::sync::Arc;

use devheap::Heap;
use devheap::backend::DeviceBackend;
use devheap::sim::SimDevice;

use crate::rig::*;

/// Not a [`Rig`], since these tests leak on purpose.
fn heap() -> (Heap, Arc<SimDevice>) {
    let device = device().build();
    (Heap::builder(device.clone()).budget(8 * MIB).build().unwrap(), device)
}

#[test]
fn a_forgotten_buffer_is_neither_lent_again_nor_released() {
    let (heap, device) = heap();
    let stream = heap.stream().unwrap();
    let buffer = filled(&stream, 4 * MIB, 1);
    let span = buffer.span().unwrap();
    forget(buffer);
    heap.synchronize().unwrap();
    heap.trim().unwrap();
    assert!(!overlap(&stream.alloc(4 * MIB).unwrap(), span.address, span.len));
    assert_eq!(figures(stream.alloc(6 * MIB)).live_bytes, 4 * MIB);
    device.launch(stream.handle(), &[span], &[]);
    heap.check().unwrap();
    drop((stream, heap));
    device.drain();
    assert_eq!(device.hazards(), []);
}

#[test]
fn a_forgotten_ticket_protects_both_sides_of_its_copy() {
    let (heap, device) = heap();
    let (copy, compute) = (heap.stream().unwrap(), heap.stream().unwrap());
    let (buffer, pinned) = (filled(&compute, 8 * MIB, 1), heap.pinned(8 * MIB).unwrap());
    let (stall, start) = (device.stall(copy.handle()), pinned.as_ptr());
    forget(copy.download(&buffer, pinned).unwrap());
    drop(buffer);
    let next = filled(&compute, 8 * MIB, 2);
    device.drain();
    heap.trim().unwrap();
    assert_ne!(heap.pinned(8 * MIB).unwrap().as_ptr(), start);
    stall.resume();
    assert!(holds(&compute, &next, 2));
    drop((next, copy, compute, heap));
    assert!(device.usage().pinned_bytes >= 8 * MIB);
    assert_eq!(device.hazards(), []);
}

#[test]
fn a_forgotten_stream_still_orders_the_reuse_of_its_memory() {
    let (heap, device) = heap();
    let (forgotten, other) = (heap.stream().unwrap(), heap.stream().unwrap());
    let stall = device.stall(forgotten.handle());
    let buffer = filled(&forgotten, 8 * MIB, 1);
    forget(forgotten);
    drop(buffer);
    let next = filled(&other, 8 * MIB, 2);
    device.drain();
    stall.resume();
    device.drain();
    assert!(holds(&other, &next, 2));
    assert_eq!(device.hazards(), []);
}

#[test]
#[expect(clippy::forget_non_drop, reason = "a view's protection must never come to depend on a destructor")]
fn work_through_a_forgotten_view_is_still_protected() {
    let rig = Rig::with(device(), |heap| heap.budget(8 * MIB));
    let [owner, other] = rig.streams();
    let (stall, mut buffer) = (rig.device.stall(other.handle()), owner.alloc(8 * MIB).unwrap());
    let mut view = buffer.view_mut(MIB..).unwrap();
    other.fill(&mut view, 1).unwrap();
    forget(view);
    drop(buffer);
    let next = filled(&owner, 8 * MIB, 2);
    rig.device.drain();
    stall.resume();
    rig.device.drain();
    assert!(holds(&owner, &next, 2));
}
