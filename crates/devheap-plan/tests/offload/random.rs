//! Seeded random steps.

use std::time::Duration;

use devheap_plan::offload::{Kind, Limits, Op, PlanError, Step, Tensor, plan};
use fastrand::Rng;

use crate::runtime::run;

fn random_step(rng: &mut Rng) -> (Step, Limits) {
    let (tensors, ops) = (rng.usize(1..30), rng.usize(1..40));
    let (marks, operands) = (rng.bool(), rng.usize(2..9));
    let tensor = |rng: &mut Rng| Tensor {
        size: [0, rng.u64(1..8), rng.u64(1..=48), rng.u64(1..=48)][rng.usize(..4)],
        kind: [Kind::Persistent, Kind::Input, Kind::Temporary][rng.usize(..3)],
        kept_through: (rng.u8(..4) == 0).then(|| rng.usize(..ops)),
        offload: marks && rng.u8(..4) == 0,
    };
    let some = |rng: &mut Rng, most| (0..rng.usize(..most)).map(|_| rng.usize(..tensors)).collect();
    let op = |rng: &mut Rng| Op {
        reads: some(rng, operands),
        writes: some(rng, 3),
        duration: Duration::from_secs([0, 1, 10, 100][rng.usize(..4)]),
    };
    let step = Step {
        tensors: (0..tensors).map(|_| tensor(rng)).collect(),
        ops: (0..ops).map(|_| op(rng)).collect(),
    };
    let limits = Limits {
        budget: 0,
        alignment: [1, 3, 8][rng.usize(..3)],
        max_range: [48, 72, u64::MAX, u64::MAX][rng.usize(..4)],
        upload_bytes_per_second: f64::from(rng.u8(1..20)),
        download_bytes_per_second: f64::from(rng.u8(1..20)),
        copies_overlap: rng.u8(..4) != 0,
    };
    (step, limits)
}

fn smallest_budget(step: &Step, limits: &Limits) -> u64 {
    match plan(step, &Limits { budget: 0, ..*limits }) {
        Err(PlanError::BudgetTooSmall { needed, .. }) => needed,
        other => other.expect("the step is valid").height,
    }
}

#[test]
fn plans_keep_every_rule_from_the_smallest_budget_up() {
    for seed in 0..400 {
        let mut rng = Rng::with_seed(seed);
        let (step, limits) = random_step(&mut rng);
        let floor = smallest_budget(&step, &limits);
        for budget in [floor, floor + rng.u64(..30), floor + rng.u64(..300), u64::MAX] {
            println!("seed {seed}, budget {budget}");
            let limits = Limits { budget, ..limits };
            let plan = plan(&step, &limits).unwrap();
            let (seconds, estimate) = (run(&step, &limits, &plan).seconds, plan.estimate.as_secs_f64());
            assert!((seconds - estimate).abs() <= 1e-6 + 0.01 * seconds, "{seconds} against {estimate}");
        }
    }
}

#[test]
fn the_smallest_budget_is_the_largest_ops_needs() {
    for seed in 0..200 {
        let (step, limits) = random_step(&mut Rng::with_seed(seed));
        let needs = |op: &Op| -> u64 {
            let used = (0..step.tensors.len()).filter(|it| op.reads.contains(it) || op.writes.contains(it));
            used.map(|tensor| step.tensors[tensor].size.next_multiple_of(limits.alignment)).sum()
        };
        let needed = step.ops.iter().map(needs).max().unwrap();
        let op = step.ops.iter().position(|op| needs(op) == needed).unwrap();
        if let Some(budget) = needed.checked_sub(1) {
            let limits = Limits { budget, max_range: u64::MAX, ..limits };
            assert_eq!(plan(&step, &limits), Err(PlanError::BudgetTooSmall { op, needed }));
        }
    }
}

#[test]
fn with_memory_to_spare_only_inputs_and_marked_tensors_move() {
    for seed in 0..200 {
        let (step, limits) = random_step(&mut Rng::with_seed(seed));
        let limits = Limits { budget: 1 << 40, ..limits };
        let outcome = run(&step, &limits, &plan(&step, &limits).unwrap());
        assert!(outcome.downloads.iter().all(|&it| step.tensors[it].offload));
        for (index, tensor) in step.tensors.iter().enumerate().filter(|(_, tensor)| !tensor.offload) {
            let uploads = outcome.uploads.iter().filter(|&&it| it == index).count();
            assert!(uploads <= usize::from(tensor.kind == Kind::Input), "seed {seed}, tensor {index}");
        }
    }
}

#[test]
fn the_same_step_gets_the_same_plan() {
    for seed in 0..50 {
        let (step, limits) = random_step(&mut Rng::with_seed(seed));
        let limits = Limits { budget: smallest_budget(&step, &limits) + 20, ..limits };
        assert_eq!(plan(&step, &limits), plan(&step.clone(), &limits));
    }
}

#[test]
fn extreme_values_give_a_plan_or_an_error() {
    let huge = [0, 1, 1 << 61, 1 << 62, 1 << 63, u64::MAX - 1, u64::MAX];
    let mut planned = 0;
    for seed in 0..2000 {
        let mut rng = Rng::with_seed(seed);
        let (mut step, mut limits) = random_step(&mut rng);
        for _ in 0..rng.usize(..8) {
            let (tensor, op) = (rng.usize(..step.tensors.len()), rng.usize(..step.ops.len()));
            step.tensors[tensor].size = rng.choice(huge).unwrap();
            step.ops[op].duration = Duration::new(rng.choice(huge).unwrap(), 999_999_999);
        }
        limits.budget = rng.choice(huge).unwrap();
        limits.alignment = rng.choice([1, 1, 8, 1 << 61, u64::MAX]).unwrap();
        limits.max_range = rng.choice([1 << 62, 1 << 63, u64::MAX]).unwrap();
        limits.upload_bytes_per_second = rng.choice([1.0, f64::MAX, f64::INFINITY]).unwrap();
        if let Ok(plan) = plan(&step, &limits) {
            assert!(plan.height <= limits.budget);
            planned += 1;
        }
    }
    assert!(planned > 200, "{planned}");
}

/// First fit often fails here, and the packer takes over.
#[test]
fn plans_keep_every_rule_just_below_the_height_of_first_fit() {
    for seed in 0..200 {
        let (step, limits) = random_step(&mut Rng::with_seed(seed));
        let roomy = plan(&step, &Limits { budget: u64::MAX, ..limits }).unwrap().height;
        let limits =
            Limits { budget: roomy.saturating_sub(1).max(smallest_budget(&step, &limits)), ..limits };
        println!("seed {seed}");
        run(&step, &limits, &plan(&step, &limits).unwrap());
    }
}
