//! Graph capture. The rig fails any test in which the heap makes a call that is illegal during a capture, or a
//! launch touches memory that is unmapped or in another stream's use.

// Every capture here is declared before the driver's begins, and ended after it.
#![allow(clippy::undocumented_unsafe_blocks)]

use devheap::backend::{BackendError, DeviceBackend};
use devheap::host::HostDevice;
use devheap::sim::{SimDeviceBuilder, SimGraph};
use devheap::{
    Buffer, Capture, Cause, Error, Graph, GraphPool, Heap, InvalidRequest, LruLimits, Reservation, Rounding,
    Strategy, Stream,
};

use crate::rig::{KIB, MIB, Rig, contents, device, figures, filled, holds, overlap};

const FIXED: Strategy = Strategy::Fixed(Reservation::Bytes(32 * MIB));

/// What an engine keeps for each graph.
pub struct Captured {
    pub work: SimGraph,
    pub memory: Graph,
}

impl Captured {
    fn launch(&self, rig: &Rig, stream: &Stream) {
        self.memory
            .submit(stream, &[], &mut [], |job| rig.device.launch_graph(job.stream(), &self.work))
            .unwrap();
    }
}

pub fn capture<T>(
    rig: &Rig,
    stream: &Stream,
    pool: &GraphPool,
    work: impl FnOnce(&mut Capture) -> T,
) -> (Captured, T) {
    let mut capture = unsafe { stream.begin_capture(pool) }.unwrap();
    rig.device.begin_capture(stream.handle()).unwrap();
    let result = work(&mut capture);
    let work = rig.device.end_capture(stream.handle()).unwrap();
    (Captured { work, memory: capture.end() }, result)
}

/// With and without virtual memory.
fn devices() -> [SimDeviceBuilder; 2] {
    [true, false].map(|virtual_memory| device().virtual_memory(virtual_memory))
}

fn written(rig: &Rig, stream: &Stream, len: u64) -> Buffer {
    let mut buffer = stream.alloc(len).unwrap();
    stream.submit(&[], &mut [&mut buffer], |job| rig.device.launch(job.stream(), &[], job.writes())).unwrap();
    buffer
}

fn reserved_after_trim(rig: &Rig) -> u64 {
    rig.trim().unwrap();
    rig.device.usage().reserved_bytes
}

#[track_caller]
fn assert_all_memory_returns(rig: &Rig) {
    rig.synchronize().unwrap();
    assert_eq!(reserved_after_trim(rig), 0);
}

#[test]
fn a_graph_replays_its_fills_and_copies_on_the_captured_buffers() {
    for device in devices() {
        let rig = Rig::new(device);
        let [stream] = rig.streams();
        let mut input = filled(&stream, KIB, 1);
        let (graph, (copied, constant)) = capture(&rig, &stream, &rig.graph_pool().unwrap(), |_| {
            let (mut scratch, mut copied) = (stream.alloc(KIB).unwrap(), stream.alloc(KIB).unwrap());
            stream.copy(&mut scratch, &input).unwrap();
            stream.copy(&mut copied, &scratch).unwrap();
            drop(scratch);
            (copied, filled(&stream, KIB, 9))
        });
        for byte in 2..5 {
            stream.fill(&mut input, byte).unwrap();
            graph.launch(&rig, &stream);
            assert!(holds(&stream, &copied, byte) && holds(&stream, &constant, 9));
        }
    }
}

#[test]
fn housekeeping_waits_for_the_end_of_a_capture() {
    for device in devices() {
        let rig = Rig::with(device, |heap| heap.budget(32 * MIB));
        let [a, b] = rig.streams();
        let older = filled(&a, MIB, 1);
        rig.read(&b, &older);
        drop(filled(&a, 16 * MIB, 2));

        let (graph, ()) = capture(&rig, &b, &rig.graph_pool().unwrap(), |_| {
            drop(older);
            let beside = written(&rig, &a, MIB);
            drop(written(&rig, &b, MIB));
            for stream in [&a, &b] {
                figures(stream.alloc(31 * MIB));
                figures(stream.alloc(33 * MIB));
            }
            assert!(matches!(rig.trim(), Ok(0) | Err(Error::InvalidRequest(InvalidRequest::Capturing(_)))));
            drop(beside);
        });
        graph.launch(&rig, &b);
        drop(graph);
        assert!(holds(&a, &filled(&a, 31 * MIB, 3), 3));
        assert_all_memory_returns(&rig);
    }
}

#[test]
fn a_request_that_only_a_wait_could_serve_blames_the_capture() {
    for device in devices() {
        let rig = Rig::with(device, |heap| heap.budget(32 * MIB));
        let [a, b] = rig.streams();
        let pending = written(&rig, &a, 30 * MIB);
        let pool = rig.graph_pool().unwrap();
        capture(&rig, &b, &pool, |_| {
            drop(pending);
            assert_eq!(figures(b.alloc(30 * MIB)).cause, Cause::Capturing);
        });
        written(&rig, &b, 30 * MIB);
    }
}

#[test]
fn graphs_share_their_pool_in_either_order_and_its_bytes_are_never_lent_out() {
    for sizes in [[8, 16, 32], [32, 16, 8]] {
        let rig = Rig::with(device().contents(false), |heap| heap.budget(128 * MIB));
        let ([stream, other], pool) = (rig.streams(), rig.graph_pool().unwrap());
        let graphs = sizes.map(|size| {
            capture(&rig, &stream, &pool, |_| (written(&rig, &stream, size * MIB).address(), size * MIB))
        });
        let mut random = fastrand::Rng::with_seed(1);
        for round in 0..1000 {
            let churn = written(&rig, [&stream, &other][round % 2], random.u64(1..48 * MIB));
            for (graph, (address, len)) in &graphs {
                graph.launch(&rig, &stream);
                assert!(!overlap(&churn, *address, *len));
            }
            drop(churn);
            if round % 50 == 0 {
                rig.trim().unwrap();
            }
        }
        let held = figures(stream.alloc(100 * MIB)).graph_bytes;
        assert!((32 * MIB..=34 * MIB).contains(&held), "{sizes:?} hold {held}");
        drop((graphs, pool));
        written(&rig, &other, 128 * MIB);
    }
}

#[test]
fn graphs_of_different_pools_can_run_side_by_side() {
    for device in devices() {
        let rig = Rig::new(device);
        let [a, b] = rig.streams();
        let [first, second] = [(); 2]
            .map(|()| capture(&rig, &a, &rig.graph_pool().unwrap(), |_| drop(written(&rig, &a, MIB))).0);
        first.launch(&rig, &a);
        second.launch(&rig, &b);
    }
}

#[test]
fn a_graph_is_not_given_bytes_that_earlier_work_still_uses() {
    for device in devices() {
        let rig = Rig::new(device);
        let [a, b, launcher] = rig.streams();
        let _stall = rig.device.stall(a.handle());
        drop(written(&rig, &a, 4 * MIB));
        let (graph, ()) = capture(&rig, &b, &rig.graph_pool().unwrap(), |_| drop(written(&rig, &b, 4 * MIB)));
        graph.launch(&rig, &launcher);
    }
}

#[test]
fn branches_of_a_forked_capture_never_share_a_block() {
    for device in devices() {
        let rig = Rig::new(device);
        let [origin, fork] = rig.streams();
        let (graph, result) = capture(&rig, &origin, &rig.graph_pool().unwrap(), |capture| {
            let input = filled(&origin, MIB, 5);
            unsafe { capture.join(&fork) }.unwrap();
            let mut branch = fork.alloc(MIB).unwrap();
            fork.copy(&mut branch, &input).unwrap();
            drop((input, filled(&fork, MIB, 6)));
            // The fork may still be using either block.
            drop([filled(&origin, MIB, 7), filled(&origin, MIB, 8)]);
            origin.wait_for(&fork).unwrap();
            let mut result = origin.alloc(MIB).unwrap();
            origin.copy(&mut result, &branch).unwrap();
            result
        });
        (0..3).for_each(|_| graph.launch(&rig, &origin));
        assert!(holds(&origin, &result, 5));
        assert!(holds(&fork, &filled(&fork, MIB, 1), 1));
        drop((graph, result));
        assert_all_memory_returns(&rig);
    }
}

#[test]
fn a_stream_that_joined_unseen_allocates_from_the_pool_and_keeps_its_real_work_protected() {
    for device in devices() {
        let rig = Rig::new(device);
        let [origin, fork, other] = rig.streams();
        let wait_unseen = |waiter: &Stream, on: &Stream| unsafe {
            rig.device.declare_capture(waiter.handle(), true).unwrap();
            let marker = rig.device.record_marker(on.handle()).unwrap();
            rig.device.wait_on_stream(waiter.handle(), marker).unwrap();
            rig.device.release_marker(marker).unwrap();
        };
        let stall = rig.device.stall(fork.handle());
        let (graph, (busy, scratch)) = capture(&rig, &origin, &rig.graph_pool().unwrap(), |capture| {
            // No marker covers this work when the fork joins.
            let busy = written(&rig, &fork, 4 * MIB).address();
            wait_unseen(&fork, &origin);
            (0..2).for_each(|_| unsafe { capture.note_joined(&fork) }.unwrap());
            let scratch = written(&rig, &fork, 4 * MIB).address();
            wait_unseen(&origin, &fork);
            (busy, scratch)
        });
        assert!(!overlap(&written(&rig, &other, 4 * MIB), busy, 4 * MIB));
        drop(stall);
        assert!(!overlap(&written(&rig, &fork, 4 * MIB), scratch, 4 * MIB));
        graph.launch(&rig, &origin);
        drop(graph);
        assert_all_memory_returns(&rig);
    }
}

#[test]
fn an_ordinary_buffer_that_a_graph_reads_is_held_once_dropped() {
    for (device, drop_inside) in devices().into_iter().flat_map(|device| [(device, true), (device, false)]) {
        let rig = Rig::new(device);
        let [stream, other] = rig.streams();
        let mut weights = Some(filled(&other, 4 * MIB, 7));
        let address = weights.as_ref().unwrap().address();
        let (graph, output) = capture(&rig, &stream, &rig.graph_pool().unwrap(), |_| {
            let mut output = stream.alloc(4 * MIB).unwrap();
            stream.copy(&mut output, weights.as_ref().unwrap()).unwrap();
            weights.take_if(|_| drop_inside);
            output
        });
        drop(weights);
        rig.synchronize().unwrap();
        rig.trim().unwrap();
        let churn = [&stream, &other].map(|stream| filled(stream, 4 * MIB, 0));
        assert!(!churn.iter().any(|buffer| overlap(buffer, address, 4 * MIB)));
        graph.launch(&rig, &stream);
        assert!(holds(&stream, &output, 7));
        drop((graph, output, churn));
        assert_all_memory_returns(&rig);
    }
}

#[test]
fn a_manually_recorded_use_holds_an_ordinary_buffer_too() {
    let rig = Rig::new(device());
    let [stream, other] = rig.streams();
    let buffer = other.alloc(4 * MIB).unwrap();
    let (graph, ()) = capture(&rig, &stream, &rig.graph_pool().unwrap(), |_| {
        buffer.record_use(&stream).unwrap();
        rig.write_raw(&stream, &buffer);
    });
    drop(buffer);
    rig.synchronize().unwrap();
    assert!(reserved_after_trim(&rig) >= 4 * MIB);
    graph.launch(&rig, &stream);
    written(&rig, &other, 4 * MIB);
}

#[test]
fn a_pools_memory_returns_only_after_its_last_graphs_launches_have_ended() {
    for device in devices() {
        let rig = Rig::new(device);
        let ([stream, launcher], pool) = (rig.streams(), rig.graph_pool().unwrap());
        let [(first, _), (last, address)] =
            [(); 2].map(|()| capture(&rig, &stream, &pool, |_| written(&rig, &stream, 8 * MIB).address()));
        drop((first, pool));
        rig.synchronize().unwrap();
        assert!(reserved_after_trim(&rig) >= 8 * MIB);

        // The heap is not told of this launch.
        let stall = rig.device.stall(launcher.handle());
        rig.device.launch_graph(launcher.handle(), &last.work);
        drop(last);
        rig.device.drain();
        assert!(reserved_after_trim(&rig) >= 8 * MIB);
        assert!(!overlap(&written(&rig, &stream, 8 * MIB), address, 8 * MIB));
        stall.resume();
        assert_all_memory_returns(&rig);
    }
}

#[test]
fn a_buffer_may_outlive_the_graph_that_wrote_it() {
    for device in devices() {
        let rig = Rig::new(device);
        let [stream] = rig.streams();
        let (graph, output) = capture(&rig, &stream, &rig.graph_pool().unwrap(), |_| filled(&stream, MIB, 4));
        graph.launch(&rig, &stream);
        drop(graph);
        rig.synchronize().unwrap();
        rig.trim().unwrap();
        drop(filled(&stream, 4 * MIB, 0));
        assert!(holds(&stream, &output, 4));
        drop(output);
        assert_all_memory_returns(&rig);
    }
}

#[test]
fn a_graph_and_other_handles_can_be_dropped_during_another_capture() {
    for device in devices() {
        let rig = Rig::new(device);
        let [stream, passing] = rig.streams();
        let (old, ()) =
            capture(&rig, &stream, &rig.graph_pool().unwrap(), |_| drop(written(&rig, &stream, MIB)));
        old.launch(&rig, &stream);
        let leftovers = (written(&rig, &passing, MIB), passing, rig.pinned(KIB).unwrap());
        let (new, ()) = capture(&rig, &stream, &rig.graph_pool().unwrap(), |_| {
            drop((old, leftovers));
            drop(written(&rig, &stream, MIB));
        });
        new.launch(&rig, &stream);
        drop(new);
        assert_all_memory_returns(&rig);
    }
}

#[test]
fn what_a_graph_cannot_hold_is_refused_and_the_capture_goes_on() {
    let rig = Rig::new(device());
    let ([stream, outside], pool) = (rig.streams(), rig.graph_pool().unwrap());
    let staging = [(); 2].map(|()| rig.pinned(4).unwrap());
    let (graph, buffer) = capture(&rig, &stream, &pool, |_| {
        let (mut buffer, [up, down]) = (filled(&stream, 4, 3), staging);
        let _unfinished = written(&rig, &outside, KIB);
        let refusals = [
            stream.upload(&mut buffer, up).err().map(Error::from),
            stream.download(&buffer, down).err().map(Error::from),
            stream.synchronize().err(),
            rig.synchronize().err(),
            stream.wait_for(&outside).err(),
            outside.wait_for(&stream).err(),
            unsafe { stream.begin_capture(&pool) }.err(),
        ];
        for (index, refusal) in refusals.iter().enumerate() {
            let is_named = matches!(refusal, Some(Error::InvalidRequest(InvalidRequest::Capturing(_))));
            assert!(is_named, "call {index} gave {refusal:?}");
        }
        buffer
    });
    graph.launch(&rig, &stream);
    assert_eq!(contents(&stream, &buffer, 4), [3; 4]);
}

#[test]
fn a_capture_that_is_abandoned_leaves_the_stream_working() {
    let rig = Rig::new(device());
    let [stream] = rig.streams();
    let capture = unsafe { stream.begin_capture(&rig.graph_pool().unwrap()) }.unwrap();
    rig.device.begin_capture(stream.handle()).unwrap();
    drop(written(&rig, &stream, MIB));
    rig.device.end_capture(stream.handle()).unwrap();
    drop(capture);
    assert!(holds(&stream, &filled(&stream, KIB, 2), 2));
    assert_all_memory_returns(&rig);
}

#[test]
fn a_device_without_capture_refuses_it_by_name_and_keeps_working() {
    let heaps = [Heap::builder(HostDevice::new().unwrap()), Heap::builder(device().captures(false).build())];
    for heap in heaps.map(|heap| heap.build().unwrap()) {
        let stream = heap.stream().unwrap();
        let refusal = heap.graph_pool().and_then(|pool| unsafe { stream.begin_capture(&pool) }).err();
        assert_eq!(refusal, Some(Error::Device(BackendError::Unsupported("graph capture"))));
        assert!(holds(&stream, &filled(&stream, KIB, 2), 2));
        heap.synchronize().unwrap();
        assert!(heap.trim().unwrap() > 0);
    }
}

#[test]
fn a_graph_holds_what_it_reads_from_another_pools_graph() {
    for device in devices() {
        let rig = Rig::new(device);
        let [stream] = rig.streams();
        let (producer, input) =
            capture(&rig, &stream, &rig.graph_pool().unwrap(), |_| filled(&stream, MIB, 6));
        let (consumer, output) = capture(&rig, &stream, &rig.graph_pool().unwrap(), |_| {
            let mut output = stream.alloc(MIB).unwrap();
            stream.copy(&mut output, &input).unwrap();
            output
        });
        producer.launch(&rig, &stream);
        drop((producer, input));
        rig.synchronize().unwrap();
        rig.trim().unwrap();
        drop(filled(&stream, 4 * MIB, 0));
        consumer.launch(&rig, &stream);
        assert!(holds(&stream, &output, 6));
        drop((consumer, output));
        assert_all_memory_returns(&rig);
    }
}

#[test]
fn every_strategy_serves_a_capture_and_keeps_its_blocks_apart() {
    let lru = Strategy::Lru(LruLimits::blocks(8), Rounding::default());
    let unfixed = devices().into_iter().flat_map(|device| [(device, lru), (device, Strategy::PassThrough)]);
    for (device, strategy) in unfixed.chain([(device(), FIXED)]) {
        let rig = Rig::with(device, |heap| heap.strategy(strategy));
        let ([stream, other], pool) = (rig.streams(), rig.graph_pool().unwrap());
        if strategy == FIXED {
            pool.reserve(4 * MIB).unwrap();
        }
        drop(written(&rig, &stream, 4 * MIB));
        let (graph, address) = capture(&rig, &stream, &pool, |_| written(&rig, &stream, 4 * MIB).address());
        graph.launch(&rig, &other);
        assert!(!overlap(&written(&rig, &stream, 4 * MIB), address, 4 * MIB));
    }
}

#[test]
fn a_fixed_segment_has_no_memory_to_give_to_graphs_and_says_so() {
    let rig = Rig::with(device().virtual_memory(false), |heap| heap.strategy(FIXED));
    let refusal = BackendError::Unsupported("graphs in a fixed reservation without virtual memory");
    assert_eq!(rig.graph_pool().err(), Some(Error::Device(refusal)));
}

#[test]
fn a_copy_between_heaps_is_refused_on_a_captured_stream() {
    let (rig, remote) = (Rig::new(device()), Rig::new(device()));
    let ([stream], [far]) = (rig.streams(), remote.streams());
    let (mut near_buffer, mut far_buffer) = (filled(&stream, KIB, 1), filled(&far, KIB, 2));
    capture(&rig, &stream, &rig.graph_pool().unwrap(), |_| {
        let inward = stream.copy_from_heap(&mut near_buffer, &far, &far_buffer).err();
        let outward = far.copy_from_heap(&mut far_buffer, &stream, &near_buffer).err();
        for refusal in [inward, outward] {
            assert!(
                matches!(refusal, Some(Error::InvalidRequest(InvalidRequest::Capturing(_)))),
                "{refusal:?}"
            );
        }
    });
    assert!(holds(&stream, &near_buffer, 1) && holds(&far, &far_buffer, 2));
}

#[test]
fn a_launch_waits_for_work_on_dropped_buffers_and_their_bytes_former_owners() {
    for is_used_after_the_capture in [false, true] {
        let rig = Rig::new(device());
        let [a, other, captured] = rig.streams();
        filled(&a, MIB, 1);
        let mut buffer = a.alloc(MIB).unwrap();
        let (graph, ()) =
            capture(&rig, &captured, &rig.graph_pool().unwrap(), |_| captured.fill(&mut buffer, 2).unwrap());
        if is_used_after_the_capture {
            rig.read(&other, &buffer);
        }
        drop(buffer);
        graph.launch(&rig, &captured);
    }
}

#[test]
fn a_use_recorded_during_a_capture_outlasts_its_graph() {
    let rig = Rig::new(device());
    let [a, captured] = rig.streams();
    let buffer = a.alloc(MIB).unwrap();
    drop(capture(&rig, &captured, &rig.graph_pool().unwrap(), |_| buffer.record_use(&captured).unwrap()));
    rig.synchronize().unwrap();
    rig.write_raw(&captured, &buffer);
    drop(buffer);
    filled(&a, MIB, 1);
}

#[test]
fn a_use_recorded_before_a_capture_holds_the_buffer_for_its_graph() {
    let rig = Rig::new(device());
    let [a, captured] = rig.streams();
    let buffer = a.alloc(4 * MIB).unwrap();
    buffer.record_use(&captured).unwrap();
    let (graph, ()) =
        capture(&rig, &captured, &rig.graph_pool().unwrap(), |_| rig.write_raw(&captured, &buffer));
    drop(buffer);
    rig.synchronize().unwrap();
    assert_eq!(reserved_after_trim(&rig), 4 * MIB);
    graph.launch(&rig, &captured);
}

#[test]
fn a_request_that_outlasts_its_capture_is_not_served_from_the_graphs_pool() {
    let rig = Rig::new(device().capacity(8 * MIB));
    let ([stream], pool) = (rig.streams(), rig.graph_pool().unwrap());
    let capture = unsafe { stream.begin_capture(&pool) }.unwrap();
    let owned = std::sync::Mutex::new(Some((stream.alloc(8 * MIB).unwrap(), capture)));
    let _guard = rig.add_reclaimer(move |_| drop(owned.lock().unwrap().take()));
    assert!(matches!(stream.alloc(8 * MIB), Err(Error::InvalidRequest(InvalidRequest::Capturing(_)))));
}
