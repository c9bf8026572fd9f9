//! An op's kernels, beside other streams' work on the views that it lends.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::time::Duration;

use devheap::exec::{Options, Scheduler, Tensor};
use devheap::{Job, StreamOptions};

use crate::rig::{KIB, MIB, Rig, device};
use crate::work::launch_for;

fn scheduler(rig: &Rig) -> Scheduler {
    let mut scheduler = Scheduler::new(rig, Options::new()).unwrap();
    scheduler.declare(0, Tensor::temporary(KIB)).unwrap();
    scheduler
}

#[test]
fn a_kernel_waits_for_another_streams_use_of_a_view() {
    let rig = Rig::new(device());
    let (mut scheduler, other) = (scheduler(&rig), rig.stream().unwrap());
    let mut op = scheduler.before("op", &[], &[0]).unwrap();
    other.fill(&mut op.write(0).unwrap(), 1).unwrap();
    launch_for(&mut op, 1);
    rig.device.drain();
    assert_eq!(rig.device.hazards(), []);
}

#[test]
fn another_streams_use_of_a_view_waits_for_a_kernel() {
    let rig = Rig::new(device());
    let (mut scheduler, other) = (scheduler(&rig), rig.stream().unwrap());
    let mut op = scheduler.before("op", &[], &[0]).unwrap();
    // The marker closes the tick that the op began with.
    let _marker = op.stream().mark().unwrap();
    launch_for(&mut op, 1);
    other.fill(&mut op.write(0).unwrap(), 1).unwrap();
    rig.device.drain();
    assert_eq!(rig.device.hazards(), []);
}

#[test]
fn an_op_whose_submit_panicked_lends_nothing() {
    let rig = Rig::new(device());
    let mut scheduler = scheduler(&rig);
    let mut op = scheduler.before("op", &[], &[0]).unwrap();
    catch_unwind(AssertUnwindSafe(|| op.submit(|_| panic!("the launch failed")))).unwrap_err();
    assert!(op.write(0).unwrap_err().to_string().contains("did not finish"));
}

#[test]
fn what_an_op_frees_before_work_that_blocks_is_not_stuck_behind_it() {
    let rig = Rig::with(device(), |heap| heap.budget(6 * MIB).wait_limit(Duration::from_millis(50)));
    let blocking = rig.stream_with(StreamOptions::new().may_block(true)).unwrap();
    let mut scheduler = Scheduler::new(&rig, Options::new().default_stream(&blocking)).unwrap();
    let scratch = blocking.alloc(4 * MIB).unwrap();
    let mut op = scheduler.before("all-reduce", &[], &[]).unwrap();
    drop(scratch);
    let wait_for_peers = |job: &Job<'_>| {
        rig.device.drain();
        let peers = rig.device.stall(job.stream());
        rig.device.launch(job.stream(), &[], &[]);
        peers
    };
    let peers = op.submit(wait_for_peers).unwrap();
    let needed_by_peers = rig.stream().unwrap().alloc(4 * MIB);
    peers.resume();
    assert_eq!(needed_by_peers.unwrap().len(), 4 * MIB);
}
