//! An op's kernels, beside other streams' work on the views that it lends.

use std::panic::{AssertUnwindSafe, catch_unwind};

use devheap::exec::{Options, Scheduler, Tensor};

use crate::rig::{KIB, Rig, device};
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
