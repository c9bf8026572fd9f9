//! Work may end between any two of the heap's queries, and what it held must still be found.

use devheap::sim::SimDevice;
use devheap::{Heap, Strategy};

const PAGE: u64 = 4096;

/// Each query takes a tick, so that the work ends at each of them in turn.
fn with_each_timing(strategy: Strategy, leave_work: impl Fn(&Heap)) {
    for virtual_memory in [true, false] {
        for ticks in 0..70 {
            let device = SimDevice::builder().page_size(PAGE).virtual_memory(virtual_memory);
            let device = device.queries_advance_clock(true).build();
            let heap = Heap::builder(device.clone()).budget(2 * PAGE).growth_unit(PAGE).strategy(strategy);
            let stream = heap.build().unwrap().stream().unwrap();
            leave_work(&stream.heap());
            (0..ticks).for_each(|_| device.advance());
            stream.alloc(2 * PAGE).unwrap_or_else(|error| panic!("after {ticks} ticks: {error:?}"));
            assert_eq!(device.hazards(), []);
        }
    }
}

#[test]
fn a_block_that_two_streams_used_is_found_whenever_their_work_ends() {
    for strategy in [Strategy::Grow, Strategy::PassThrough] {
        with_each_timing(strategy, |heap| {
            let (main, side) = (heap.stream().unwrap(), heap.stream().unwrap());
            let (own, mut other) = (main.alloc(PAGE).unwrap(), side.alloc(PAGE).unwrap());
            main.copy(&mut other, &own).unwrap();
            drop((own, other));
        });
    }
}

#[test]
fn a_hole_is_found_whenever_a_closed_graph_pool_learns_that_its_work_has_ended() {
    with_each_timing(Strategy::Grow, |heap| {
        let (stream, pool) = (heap.stream().unwrap(), heap.graph_pool().unwrap());
        pool.reserve(PAGE).unwrap();
        stream.fill(&mut stream.alloc(PAGE).unwrap(), 1).unwrap();
        drop(pool);
    });
}
