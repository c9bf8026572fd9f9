//! How much pinned memory offloading takes when shapes vary from step to step.

use std::time::Duration;

use devheap::exec::{Options, RunningOp, Scheduler, Tensor};
use devheap::host::HostJobExt;

use crate::rig::{KIB, MIB, Rig, device};
use crate::work::launch_for;

/// A forward and a backward pass over eight activations of one length.
fn step(scheduler: &mut Scheduler, len: u64, launch: impl Fn(&mut RunningOp<'_>)) {
    for layer in 0..8 {
        scheduler.declare(layer, Tensor::temporary(len)).unwrap();
        launch(&mut scheduler.before("forward", &[], &[layer]).unwrap());
    }
    for layer in (0..8).rev() {
        launch(&mut scheduler.before("backward", &[layer], &[]).unwrap());
        scheduler.release(layer).unwrap();
    }
    scheduler.end_step().unwrap();
}

#[test]
fn staging_stays_bounded_when_shapes_vary_and_the_host_runs_ahead() {
    let heap = devheap::builder("host").unwrap().budget(64 * MIB).build().unwrap();
    let mut scheduler = Scheduler::new(&heap, Options::new().budget(3 * MIB)).unwrap();
    let slow = |_: &[&[u8]], _: &mut [&mut [u8]]| std::thread::sleep(Duration::from_millis(2));
    for len in [512 * KIB, 384 * KIB].into_iter().cycle().take(100) {
        step(&mut scheduler, len, |op| op.submit(|job| job.host_launch(slow)).unwrap().unwrap());
    }
    let pinned = heap.stats().pinned_reserved_bytes;
    assert!(pinned <= 16 * MIB, "{} MiB are pinned for a step of 4", pinned / MIB);
}

/// What is pinned after steps of these lengths. No copy of theirs ends meanwhile, so the host must not wait for one.
fn pinned_far_ahead(rig: &Rig, lens: impl Iterator<Item = u64>) -> u64 {
    let mut scheduler = Scheduler::new(rig, Options::new().budget(3 * MIB)).unwrap();
    // The first step is profiled, which waits for it.
    step(&mut scheduler, 512 * KIB, |op| launch_for(op, 100));
    let stall = rig.device.stall(scheduler.default_stream().handle());
    lens.for_each(|len| step(&mut scheduler, len, |op| launch_for(op, 100)));
    stall.resume();
    let pinned = rig.stats().pinned_reserved_bytes;

    scheduler.synchronize().unwrap();
    step(&mut scheduler, KIB, |op| launch_for(op, 100));
    assert_eq!(rig.stats().pinned_live_bytes, 0, "blocks are kept for shapes that have gone");
    pinned
}

#[test]
fn shapes_that_never_repeat_share_blocks_with_no_host_wait() {
    let mut random = fastrand::Rng::with_seed(3);
    let rising = Vec::from_iter((0..150).map(|step| 390 * KIB + step * 4099));
    let falling = Vec::from_iter(rising.iter().rev().copied());
    let mixed = Vec::from_iter((0..150).map(|_| random.u64(390 * KIB..MIB)));
    for lens in [rising, falling, mixed] {
        let pinned = pinned_far_ahead(&Rig::new(device().contents(false)), lens.into_iter());
        assert!(pinned <= 24 * MIB, "{} MiB are pinned for steps of up to 8", pinned / MIB);
    }
}

#[test]
fn a_block_that_serves_another_length_holds_the_right_bytes() {
    let rig = Rig::new(device().reorder(5));
    let mut scheduler = Scheduler::new(&rig, Options::new().budget(8 * KIB)).unwrap();
    let (mut random, mut checks) = (fastrand::Rng::with_seed(3), Vec::new());
    scheduler.declare(0, Tensor::temporary(KIB)).unwrap();
    drop(scheduler.before("first", &[], &[0]).unwrap());
    scheduler.end_step().unwrap();

    let stall = rig.device.stall(scheduler.default_stream().handle());
    for _ in 0..40 {
        let layers = Vec::from_iter((0..6).map(|key| (key, random.u64(2 * KIB..4 * KIB), random.u8(..))));
        for &(key, len, byte) in &layers {
            scheduler.declare(key, Tensor::temporary(len)).unwrap();
            let mut op = scheduler.before("forward", &[], &[key]).unwrap();
            op.stream().fill(&mut op.write(0).unwrap(), byte).unwrap();
        }
        for &(key, len, byte) in &layers {
            let op = scheduler.before("backward", &[key], &[]).unwrap();
            let copy = op.stream().download(&op.read(0).unwrap(), rig.pinned(len).unwrap()).unwrap();
            checks.push((copy, vec![byte; len as usize]));
        }
        scheduler.end_step().unwrap();
    }
    stall.resume();
    checks.into_iter().for_each(|(copy, bytes)| assert!(*copy.wait().unwrap() == bytes));
}

#[test]
fn shapes_that_come_round_again_reuse_their_blocks_with_no_host_wait() {
    let pinned = |steps| {
        let lens = [512 * KIB, 400 * KIB, 448 * KIB].into_iter().cycle().take(steps);
        pinned_far_ahead(&Rig::new(device().contents(false)), lens)
    };
    assert_eq!(pinned(60), pinned(6));
}
