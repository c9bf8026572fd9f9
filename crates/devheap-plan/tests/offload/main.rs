//! The offload planner, through its public API.

mod random;
mod runtime;

use std::time::Duration;

use devheap_plan::offload::{Action, Kind, Limits, Op, PlanError, Step, Tensor, plan};
use runtime::{Outcome, run};

/// A link that moves one byte a second.
fn limits(budget: u64) -> Limits {
    Limits {
        budget,
        alignment: 1,
        max_range: u64::MAX,
        upload_bytes_per_second: 1.0,
        download_bytes_per_second: 1.0,
        copies_overlap: true,
    }
}

fn tensor(size: u64, kind: Kind) -> Tensor {
    Tensor { size, kind, kept_through: None, offload: false }
}

fn op(reads: &[usize], writes: &[usize], seconds: u64) -> Op {
    Op { reads: reads.to_vec(), writes: writes.to_vec(), duration: Duration::from_secs(seconds) }
}

fn outcome(step: &Step, limits: &Limits) -> Outcome {
    run(step, limits, &plan(step, limits).unwrap())
}

fn sorted(mut tensors: Vec<usize>) -> Vec<usize> {
    tensors.sort_unstable();
    tensors
}

/// The step of MindSpore's scheduler test, whose device holds 5 of its 10 tensors.
fn mindspore() -> Step {
    let kind = |index| if [0, 2, 4].contains(&index) { Kind::Persistent } else { Kind::Temporary };
    let reads: [&[usize]; 8] =
        [&[0, 1], &[1, 2, 3], &[3, 4, 5], &[5, 6], &[4, 6, 7], &[3, 7, 8], &[2, 8, 9], &[1, 9]];
    Step {
        tensors: (0..10).map(|index| tensor(1, kind(index))).collect(),
        ops: reads.iter().map(|reads| op(reads, &[], 1)).collect(),
    }
}

/// Forward and backward through layers that each have a weight of 2 bytes and an activation of 4.
fn training(layers: usize, op_seconds: u64) -> Step {
    let weights = vec![tensor(2, Kind::Persistent); layers];
    let activations = vec![tensor(4, Kind::Temporary); layers];
    let forward = (0..layers).map(|it| op(&[it, layers + it.saturating_sub(1)], &[layers + it], op_seconds));
    let backward = (0..layers).rev().map(|it| op(&[layers + it], &[it], op_seconds));
    Step { tensors: [weights, activations].concat(), ops: forward.chain(backward).collect() }
}

#[test]
fn mindspores_step_runs_in_five_blocks() {
    let step = mindspore();
    assert_eq!(outcome(&step, &Limits { copies_overlap: false, ..limits(5) }).uploads.len(), 2);
    assert_eq!(outcome(&step, &limits(5)).seconds, 8.0, "overlapped copies cost no time");
    assert_eq!(outcome(&step, &limits(7)).uploads, []);
    assert_eq!(plan(&step, &limits(2)), Err(PlanError::BudgetTooSmall { op: 1, needed: 3 }));
}

#[test]
fn marks_add_to_the_automatic_choice() {
    let mut step = mindspore();
    (1..=3).for_each(|index| step.tensors[index].offload = true);
    let roomy = outcome(&step, &limits(100));
    assert_eq!((sorted(roomy.uploads), sorted(roomy.downloads)), (vec![1, 2, 2, 3], vec![1, 3]));
    assert_eq!(sorted(outcome(&step, &limits(5)).uploads), [1, 2, 2, 3]);
    assert!(outcome(&step, &limits(3)).uploads.contains(&0));
}

#[test]
fn durations_decide_what_leaves() {
    // One of two tensors must leave for op 4: the one that sits idle for longer.
    let step = |early, late| Step {
        tensors: vec![tensor(4, Kind::Temporary); 3],
        ops: vec![
            op(&[], &[0], 1),
            op(&[], &[], early),
            op(&[], &[1], 1),
            op(&[], &[], 5),
            op(&[], &[2], 1),
            op(&[], &[], 5),
            op(&[0], &[], 1),
            op(&[], &[], late),
            op(&[1], &[], 1),
        ],
    };
    assert_eq!(outcome(&step(10, 0), &limits(8)).uploads, [0]);
    assert_eq!(outcome(&step(0, 10), &limits(8)).uploads, [1]);
}

#[test]
fn copies_hide_behind_compute() {
    let step = training(32, 8);
    let overlapped = outcome(&step, &limits(96));
    assert!(overlapped.seconds <= 1.02 * 64.0 * 8.0, "{overlapped:?}");

    let serial = outcome(&step, &Limits { copies_overlap: false, ..limits(96) });
    let moved: u64 = serial.uploads.iter().chain(&serial.downloads).map(|&it| step.tensors[it].size).sum();
    assert_eq!(serial.seconds, (64 * 8 + moved) as f64);
    assert!(moved <= 2 * 96, "{moved}");
}

#[test]
fn weights_stream_through_without_being_written_back() {
    let step = Step {
        tensors: vec![tensor(4, Kind::Persistent); 64],
        ops: (0..64).map(|weight| op(&[weight], &[], 3)).collect(),
    };
    let outcome = outcome(&step, &limits(128));
    assert_eq!(outcome.downloads, []);
    assert!(outcome.seconds <= 1.05 * 64.0 * 3.0, "{outcome:?}");
}

#[test]
fn a_step_that_fits_is_as_high_as_its_peak() {
    for budget in [32 * 6, u64::MAX] {
        let plan = plan(&training(32, 1), &limits(budget)).unwrap();
        assert_eq!((plan.height, plan.start.len(), plan.estimate.as_secs()), (32 * 6, 32, 64));
        assert!(!plan.actions.iter().any(|it| matches!(it, Action::Upload(_) | Action::Download(_))));
    }
}

/// It peaks at 5 bytes. First fit puts both large tensors at 0, and then both small ones want the bytes above.
fn staircase() -> Step {
    Step {
        tensors: [3, 2, 2, 3].map(|size| tensor(size, Kind::Temporary)).to_vec(),
        ops: vec![op(&[], &[0, 1], 1), op(&[1], &[2], 1), op(&[2], &[3], 1)],
    }
}

#[test]
fn a_step_that_fits_by_bytes_copies_nothing_where_first_fit_fails() {
    let outcome = outcome(&staircase(), &limits(5));
    assert_eq!((outcome.uploads, outcome.downloads, outcome.seconds), (vec![], vec![], 3.0));
}

#[test]
fn a_packed_step_keeps_to_its_walls_and_its_alignment() {
    // The weight must have the short second range to itself.
    let mut step = staircase();
    step.tensors.push(tensor(4, Kind::Persistent));
    step.tensors.iter_mut().for_each(|tensor| tensor.size = 8 * tensor.size - 1);
    step.ops[1].reads.push(4);
    let outcome = outcome(&step, &Limits { alignment: 8, max_range: 5 * 8, ..limits(9 * 8 + 3) });
    assert_eq!((outcome.uploads, outcome.downloads), (vec![], vec![]));
}

#[test]
fn an_output_waits_on_the_host_when_its_bytes_are_needed() {
    let output = Tensor { kept_through: Some(1), ..tensor(4, Kind::Temporary) };
    let step = Step {
        tensors: vec![output, tensor(4, Kind::Temporary)],
        ops: vec![op(&[], &[0], 1), op(&[], &[1], 1)],
    };
    let outcome = outcome(&step, &limits(4));
    assert_eq!((outcome.downloads, outcome.uploads), (vec![0], vec![]));
}

#[test]
fn tensors_are_arranged_between_walls_where_first_fit_fails() {
    let tensors = [5, 4, 3, 3, 3, 2].map(|size| tensor(size, Kind::Input)).to_vec();
    let step = Step { tensors, ops: vec![op(&[0, 1, 2, 3, 4, 5], &[], 1)] };
    let walled = |budget| Limits { max_range: 10, ..limits(budget) };
    assert_eq!(plan(&step, &walled(19)), Err(PlanError::BudgetTooSmall { op: 0, needed: 20 }));
    assert_eq!(outcome(&step, &walled(20)).uploads.len(), 6);
    let narrow = Limits { max_range: 4, ..limits(100) };
    assert_eq!(plan(&step, &narrow), Err(PlanError::TooLargeForRange { op: 0, tensor: 0 }));
}

#[test]
fn bad_input_is_refused_with_its_cause() {
    let refuses = |cause: &str, spoil: fn(&mut Step, &mut Limits)| {
        let (mut step, mut limits) = (mindspore(), limits(5));
        spoil(&mut step, &mut limits);
        let error = plan(&step, &limits).unwrap_err();
        assert!(matches!(&error, PlanError::Invalid(reason) if reason.contains(cause)), "{error}");
    };
    refuses("no ops", |step, _| step.ops.clear());
    refuses("op 3 uses unknown tensor 10", |step, _| step.ops[3].writes.push(10));
    refuses("tensor 1 is kept through unknown op 8", |step, _| step.tensors[1].kept_through = Some(8));
    refuses("op 0 do not fit in 64-bit", |step, _| step.tensors[0].size = u64::MAX);
    refuses("alignment is zero", |_, limits| limits.alignment = 0);
    refuses("largest range, 0,", |_, limits| limits.max_range = 0);
    refuses("largest range, 6,", |_, limits| (limits.alignment, limits.max_range) = (4, 6));
    refuses("upload speed is 0", |_, limits| limits.upload_bytes_per_second = 0.0);
    refuses("download speed is NaN", |_, limits| limits.download_bytes_per_second = f64::NAN);
}
