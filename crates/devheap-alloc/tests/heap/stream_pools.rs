//! Requests that take turns on a pool of streams.

use devheap::sim::SimDevice;
use devheap::{RecoveryStep, Stats, Stream};
use fastrand::Rng;

use crate::rig::*;

const REQUESTS: u64 = 600;

/// Returns the heap's figures, and how many calls the device got.
fn serve(streams: usize, idle_queries: bool) -> (Stats, u64) {
    let rig = Rig::new(SimDevice::builder().idle_queries(idle_queries));
    let pool: Vec<Stream> = (0..streams).map(|_| rig.stream().unwrap()).collect();
    let (mut rng, before) = (Rng::with_seed(1), rig.device.calls());
    for stream in pool.iter().cycle().take(REQUESTS as usize) {
        let blocks: Vec<_> =
            (0..20).map(|_| stream.alloc(rng.u64(KIB..128 * MIB) >> rng.u32(..16)).unwrap()).collect();
        rig.device.launch(
            stream.handle(),
            &[],
            &blocks.iter().filter_map(|it| it.span()).collect::<Vec<_>>(),
        );
        (0..40).for_each(|_| rig.device.advance());
    }
    rig.check().unwrap();
    (rig.stats(), rig.device.calls() - before)
}

#[test]
fn memory_misses_and_driver_calls_do_not_grow_with_the_number_of_streams() {
    for idle_queries in [true, false] {
        for streams in [8, 32, 256] {
            let (stats, calls) = serve(streams, idle_queries);
            assert!(stats.peak_reserved_bytes < 4 * stats.peak_live_bytes, "{streams}: {stats:?}");
            assert!(stats.recoveries(RecoveryStep::TakeCompleted) < 2 * REQUESTS, "{streams}: {stats:?}");
            assert!(calls < 8 * REQUESTS, "{streams}: {calls} calls");
        }
    }
}

#[test]
fn a_stream_that_keeps_much_live_keeps_its_free_list_among_many() {
    let rig = Rig::new(SimDevice::builder());
    let [trainer, others @ ..] = rig.streams::<8>();
    let _weights = trainer.alloc(GIB).unwrap();
    let activations = trainer.alloc(256 * MIB).unwrap().address();
    for other in others.iter().cycle().take(20) {
        rig.synchronize().unwrap();
        let _input = other.alloc(KIB).unwrap();
        let misses = rig.stats().recoveries(RecoveryStep::TakeCompleted);
        assert_eq!(trainer.alloc(256 * MIB).unwrap().address(), activations);
        assert_eq!(rig.stats().recoveries(RecoveryStep::TakeCompleted), misses);
    }
}
