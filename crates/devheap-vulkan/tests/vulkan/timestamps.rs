//! Timestamp queries, and which devices chain their copies.

use std::sync::atomic::Ordering::SeqCst;
use std::time::Duration;

use devheap::backend::{BackendError, DeviceBackend, Priority};

use crate::rig::{Rig, Setup, segments};
use crate::spy::Disguise;

fn disguised(disguise: Disguise) -> Rig {
    Rig::new(Setup { disguise, ..Setup::default() }, segments())
}

#[test]
fn a_query_is_reused_only_once_its_submission_has_ended() {
    let rig = Rig::segments();
    let (held, stream) = (rig.heap().stream().unwrap(), rig.create_stream(Priority::Normal).unwrap());
    let burst = || unsafe {
        (0..300).for_each(|_| rig.release_timestamp(rig.record_timestamp(stream).unwrap()).unwrap());
        rig.gpu.spy.query_pools.load(SeqCst)
    };
    let gate = rig.hold(&held);
    assert_eq!(burst(), 2);
    drop(gate);
    assert_eq!(burst(), 2);
}

#[test]
fn ticks_are_scaled_by_the_devices_period() {
    const SECOND: Duration = Duration::from_secs(1);
    let rig = disguised(Disguise { timestamp_period: Some(SECOND.as_nanos() as f32), ..Disguise::default() });
    let stream = rig.create_stream(Priority::Normal).unwrap();
    let [from, to] = [(); 2].map(|()| unsafe { rig.record_timestamp(stream) }.unwrap());
    let elapsed = unsafe { rig.elapsed(from, to) }.unwrap();
    assert!(elapsed >= SECOND && elapsed.subsec_nanos() == 0, "{elapsed:?}");
}

#[test]
fn a_queue_without_timestamps_says_so() {
    let rig = disguised(Disguise { timestamp_bits: Some(0), ..Disguise::default() });
    let refusal = unsafe { rig.record_timestamp(rig.create_stream(Priority::Normal).unwrap()) };
    assert!(matches!(refusal, Err(BackendError::Unsupported(_))), "{refusal:?}");
}

#[test]
fn copies_chain_only_in_coherent_memory_that_is_not_staged() {
    let staged = Rig::new(Setup::default(), segments().stage_all_transfers(true));
    let rigs = [Rig::segments(), Rig::non_coherent(), staged];
    assert_eq!(rigs.map(|rig| rig.info().chained_copies), [true, false, false]);
}
