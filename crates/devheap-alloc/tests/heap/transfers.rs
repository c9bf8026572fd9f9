//! Copies and fills, with real bytes and real threads.

use devheap::Heap;
use devheap::backend::DeviceBackend;
use devheap::host::HostDevice;
use devheap::sim::Call;

use crate::rig::*;

#[test]
fn bytes_go_up_across_and_down_through_views_on_three_streams() {
    let heap = Heap::builder(HostDevice::new().unwrap()).build().unwrap();
    let [up, compute, down] = [(); 3].map(|()| heap.stream().unwrap());
    let mut data = heap.pinned(4).unwrap();
    data.copy_from_slice(&[1, 2, 3, 4]);
    let (mut from, mut to) = (filled(&up, 8, 7), filled(&down, 7, 9));
    up.upload(&mut from.view_mut(3..7).unwrap(), data).unwrap();
    compute.copy(&mut to.view_mut(1..6).unwrap(), &from.view(2..7).unwrap()).unwrap();
    assert_eq!(contents(&down, &to, 7), [9, 7, 1, 2, 3, 4, 9]);
}

#[test]
fn a_held_copy_reads_what_was_there_when_it_was_queued() {
    let device = HostDevice::builder().capacity(8 * MIB).build().unwrap();
    let heap = Heap::builder(device.clone()).build().unwrap();
    let (a, b) = (heap.stream().unwrap(), heap.stream().unwrap());
    let buffer = filled(&a, 8 * MIB, 0x11);
    let hold = device.hold(b.handle()).unwrap();
    let ticket = b.download(&buffer, heap.pinned(8 * MIB).unwrap()).unwrap();
    drop(buffer);
    let next = filled(&a, 8 * MIB, 0x22);
    assert_eq!(ticket.is_done(), Ok(false));
    hold.release();
    assert!(ticket.wait().unwrap().iter().all(|&byte| byte == 0x11));
    assert!(holds(&a, &next, 0x22));
}

#[test]
fn a_dropped_ticket_keeps_its_memory_until_the_copy_has_ended() {
    let rig = Rig::new(device());
    let [stream] = rig.streams();
    let stall = rig.device.stall(stream.handle());
    drop(stream.upload(&mut stream.alloc(KIB).unwrap(), rig.pinned(KIB).unwrap()));
    rig.trim().unwrap();
    assert!(rig.device.usage().pinned_bytes >= KIB);
    stall.resume();
    rig.device.drain();
    rig.trim().unwrap();
    assert_eq!(rig.device.usage().pinned_bytes, 0);
}

#[test]
fn pinned_memory_serves_another_heap_and_outlives_its_own() {
    let rig = Rig::new(device());
    let [stream] = rig.streams();
    let mut data = Heap::builder(HostDevice::new().unwrap()).build().unwrap().pinned(KIB).unwrap();
    data.fill(5);
    let mut buffer = stream.alloc(KIB).unwrap();
    drop(stream.upload(&mut buffer, data));
    assert!(holds(&stream, &buffer, 5));
}

#[test]
fn dropped_tickets_cost_a_few_queries_each() {
    let rig = Rig::new(device());
    let [stream] = rig.streams();
    let (_stall, mut buffer) = (rig.device.stall(stream.handle()), stream.alloc(8).unwrap());
    (0..1000).for_each(|_| drop(stream.upload(&mut buffer, rig.pinned(8).unwrap())));
    assert!(rig.device.calls_of(Call::HasPassed) < 10_000);
}

#[test]
fn pinned_memory_that_a_lost_device_may_still_write_keeps_its_backend() {
    let (owner, lost) = (HostDevice::new().unwrap(), device().build());
    let stream = Heap::builder(lost.clone()).build().unwrap().stream().unwrap();
    let pinned = Heap::builder(owner.clone()).build().unwrap().pinned(KIB).unwrap();
    let ticket = stream.download(&stream.alloc(KIB).unwrap(), pinned).unwrap();
    lost.lose_device();
    drop(ticket);
    let weak = std::sync::Arc::downgrade(&owner);
    drop(owner);
    assert!(weak.upgrade().unwrap().usage().pinned_bytes >= KIB);
}

#[test]
fn a_copy_between_heaps_waits_for_its_source_and_protects_its_destination() {
    let rig = Rig::new(device().reorder(3));
    let host = Heap::builder(HostDevice::new().unwrap()).build().unwrap();
    let ([writer, reader], [here, there]) = (rig.streams(), [(); 2].map(|()| host.stream().unwrap()));
    let len = 25 * MIB + 3;
    let mut from = filled(&writer, len + 1, 1);
    writer.fill(&mut from.view_mut(17 * MIB + 1..).unwrap(), 2).unwrap();
    let mut to = filled(&there, len, 0);
    here.copy_from_heap(&mut to, &reader, &from.view(1..).unwrap()).unwrap();
    let mut back = writer.alloc(len).unwrap();
    reader.copy_from_heap(&mut back, &there, &to).unwrap();
    drop((from, to));
    let bytes = contents(&writer, &back, len);
    let (ones, twos) = bytes.split_at(17 * MIB as usize);
    assert!(ones.iter().all(|&byte| byte == 1) && twos.iter().all(|&byte| byte == 2));

    let refused = reader.copy_from_heap(&mut back, &writer, &there.alloc(len).unwrap());
    assert_eq!(refused, Err(devheap::InvalidRequest::ForeignHeap.into()));
}
