//! Bad graphs, failing ops and failing drivers.

use std::sync::atomic::{AtomicU8, Ordering::Relaxed};

use devheap::backend::BackendError;
use devheap::exec::{Error, Graph, Op, Options, Scheduler, Tensor};

use crate::rig::{KIB, Rig, device};
use crate::work::timed;

fn refusal(graph: Graph<'_>, options: Options) -> Error {
    graph.build(&Rig::new(device()), options).unwrap_err()
}

#[test]
fn a_cycle_is_refused_and_named() {
    let mut graph = Graph::new();
    let x = graph.tensor(Tensor::temporary(1));
    let behind = graph.push(timed("behind", 1));
    let write = graph.push(timed("write", 1).writes([x]));
    let read = graph.push(timed("read", 1).reads([x]));
    graph.order(read, write);
    graph.order(read, behind);
    assert!(matches!(refusal(graph, Options::new()), Error::Cycle { ops, .. } if ops == ["write", "read"]));
}

#[test]
fn a_read_of_what_nothing_wrote_is_refused() {
    let mut graph = Graph::new();
    let x = graph.tensor(Tensor::temporary(1).name("x"));
    graph.push(timed("too early", 1).reads([x]).writes([x]));
    let message = refusal(graph, Options::new()).to_string();
    assert_eq!(message, r#"the op "too early" reads tensor 0 ("x"), which nothing has written"#);
}

#[test]
fn ops_that_make_no_sense_are_refused_by_name() {
    let mut other = Graph::new();
    let foreign = (0..9).map(|_| other.tensor(Tensor::input(1))).last().unwrap();
    for (case, why) in
        ["another graph's", "in-place", "a device tensor", "a host tensor", "cannot copy", "one tensor"]
            .into_iter()
            .enumerate()
    {
        let mut graph = Graph::new();
        let [near, far, longer] =
            [Tensor::input(1), Tensor::input(1).on_host(), Tensor::input(2)].map(|it| graph.tensor(it));
        graph.push(match case {
            0 => timed("bad", 1).shape_only([foreign]),
            1 => timed("bad", 1).reads([near]).in_place(near, longer),
            2 => timed("bad", 1).reads([far]),
            3 => Op::host("bad", |_| Ok(())).writes([near]),
            4 => Op::upload("bad", longer, far),
            _ => Op::upload("bad", near, far).writes([longer]),
        });
        let message = refusal(graph, Options::new()).to_string();
        assert!(message.contains("\"bad\"") && message.contains(why), "{message}");
    }
}

#[test]
fn a_budget_that_is_too_small_names_the_op_and_the_smallest_that_works() {
    let graph = || {
        let mut graph = Graph::new();
        let [x, y, z] = [1000, 3000, 100].map(|len| graph.tensor(Tensor::temporary(len)));
        graph.push(timed("small", 1).writes([x, z]));
        graph.push(timed("large", 1).reads([x, x]).writes([y]));
        graph.push(timed("last", 1).reads([z]));
        graph
    };
    let Error::BudgetTooSmall { op, smallest_budget_bytes: needed, .. } =
        refusal(graph(), Options::new().budget(1))
    else {
        panic!()
    };
    assert_eq!((&*op, needed), ("large", 4096));
    assert!(matches!(refusal(graph(), Options::new().budget(4095)), Error::BudgetTooSmall { .. }));
    graph().build(&Rig::new(device()), Options::new().budget(4096)).unwrap().run().unwrap();
}

#[test]
fn a_failing_or_panicking_op_is_named_leaks_nothing_and_leaves_the_executor_usable() {
    for (place, budget) in [0, 1, 2].into_iter().flat_map(|place| [(place, None), (place, Some(2 * KIB))]) {
        let (rig, fault, mut graph) = (Rig::new(device()), AtomicU8::new(0), Graph::new());
        let strike = || match fault.load(Relaxed) {
            1 => Err("no luck".into()),
            2 => panic!("no luck"),
            _ => Ok(()),
        };
        let [weights, x, out] =
            [Tensor::persistent, Tensor::temporary, Tensor::output].map(|it| graph.tensor(it(KIB)));
        let note = graph.tensor(Tensor::temporary(KIB).on_host());
        graph.push(Op::device("first", |op| Ok(op.copy(0, 0)?)).reads([weights]).writes([x]));
        graph.push(match place {
            0 => Op::device("fragile", |_| strike()).reads([x]),
            _ => Op::host("fragile", |_| strike()).writes([note]).synchronous(place == 1),
        });
        graph.push(Op::device("last", |op| Ok(op.copy(0, 0)?)).reads([x]).writes([out]));
        let mut executor =
            graph.build(&rig, budget.map_or(Options::new(), |it| Options::new().budget(it))).unwrap();
        assert!(matches!(executor.run(), Err(Error::NoContents { .. })));
        executor.set(weights, &[3; KIB as usize]).unwrap();

        for (kind, verb) in [(1, "failed"), (2, "panicked")] {
            fault.store(kind, Relaxed);
            assert_eq!(
                executor.run().unwrap_err().to_string(),
                format!("the op \"fragile\" {verb}: no luck")
            );
            assert!(executor.stats().resident_bytes <= KIB);
            assert!(matches!(executor.get(out), Err(Error::NoContents { .. })));
            fault.store(0, Relaxed);
            executor.run().unwrap();
            assert_eq!(executor.get(out).unwrap(), [3; KIB as usize]);
        }
        drop(executor);
        assert_eq!((rig.stats().live_bytes, rig.stats().pinned_live_bytes), (0, 0));
    }
}

/// Fills six tensors in a budget of two, and reads them back. Whatever fails is tried again.
fn fill_and_check(scheduler: &mut Scheduler, steps: u8) {
    let retry = |work: &mut dyn FnMut() -> Result<(), Error>| (0..4).find_map(|_| work().ok()).unwrap();
    for step in 0..steps {
        for key in 0..6 {
            scheduler.declare(key, Tensor::persistent(KIB)).unwrap();
            if step > 0 {
                retry(&mut || {
                    assert_eq!(scheduler.get(key)?, [10 * (step - 1) + key as u8; KIB as usize]);
                    Ok(())
                });
            }
            retry(&mut || {
                let mut op = scheduler.before("fill", &[], &[key])?;
                Ok(op.stream().fill(&mut op.write(0)?, 10 * step + key as u8)?)
            });
        }
        retry(&mut || scheduler.end_step());
    }
}

#[test]
fn no_single_driver_failure_loses_data() {
    for call in 0.. {
        let rig = Rig::new(device());
        let mut scheduler = Scheduler::new(&rig, Options::new().budget(2 * KIB)).unwrap();
        rig.device.fail_call(call, BackendError::Failed { call: "any", reason: "injected".into() });
        fill_and_check(&mut scheduler, 3);
        if rig.device.clear_faults() > 0 {
            return assert!(call > 100);
        }
    }
}

#[test]
fn running_out_of_host_memory_is_an_error_and_loses_no_data() {
    let rig = Rig::with(device(), |heap| heap.pinned_limit(2 * KIB));
    let mut scheduler = Scheduler::new(&rig, Options::new().budget(2 * KIB)).unwrap();
    let fill = |scheduler: &mut Scheduler, key: u64| -> Result<(), Error> {
        scheduler.declare(key, Tensor::persistent(KIB))?;
        let mut op = scheduler.before("fill", &[], &[key])?;
        Ok(op.stream().fill(&mut op.write(0)?, key as u8)?)
    };
    (0..4).for_each(|key| fill(&mut scheduler, key).unwrap());
    assert!(matches!(fill(&mut scheduler, 4), Err(Error::Heap(devheap::Error::OutOfHostMemory(_)))));
    assert!(matches!(
        scheduler.set(0, &[9; KIB as usize]),
        Err(Error::Heap(devheap::Error::OutOfHostMemory(_)))
    ));
    for key in 0..4 {
        assert_eq!(scheduler.get(key).unwrap(), [key as u8; KIB as usize]);
        scheduler.release(key).unwrap();
    }
    fill(&mut scheduler, 4).unwrap();
}

#[test]
fn wrong_calls_to_a_scheduler_are_errors() {
    let rig = Rig::new(device());
    let mut scheduler = Scheduler::new(&rig, Options::new().budget(KIB)).unwrap();
    scheduler.declare(1, Tensor::temporary(KIB)).unwrap();
    scheduler.declare(2, Tensor::temporary(u64::MAX)).unwrap();
    assert!(matches!(scheduler.before("op", &[7], &[]), Err(Error::InvalidRequest { .. })));
    assert!(matches!(scheduler.before("op", &[1], &[]), Err(Error::NoContents { .. })));
    assert!(matches!(scheduler.before("op", &[], &[1, 2]), Err(Error::BudgetTooSmall { .. })));
    assert!(matches!(scheduler.set(1, &[0; 3]), Err(Error::InvalidRequest { .. })));
    assert!(matches!(scheduler.set_with(2, |_| ()), Err(Error::Heap(devheap::Error::OutOfHostMemory(_)))));
    assert!(matches!(scheduler.before("op", &[], &[1]).unwrap().read(0), Err(Error::InvalidRequest { .. })));
    let other = Rig::new(device());
    assert!(Scheduler::new(&rig, Options::new().default_stream(&other.stream().unwrap())).is_err());
}

#[test]
fn a_forgotten_op_leaks_its_memory_and_lends_it_to_no_one() {
    let device = device().build();
    let heap = devheap::Heap::builder(device.clone()).build().unwrap();
    let mut scheduler = Scheduler::new(&heap, Options::new().budget(2 * KIB)).unwrap();
    fill_and_check(&mut scheduler, 2);
    let mut op = scheduler.before("fill", &[], &[0]).unwrap();
    let stall = device.stall(op.stream().handle());
    let launch = |job: &devheap::Job<'_>| {
        device.launch(job.stream(), &[], job.writes());
        job.writes()[0]
    };
    let span = op.submit(launch).unwrap();
    std::mem::forget(op);
    stall.resume();
    assert!(matches!(scheduler.get(0), Err(Error::NoContents { .. })));
    scheduler.end_step().unwrap();
    fill_and_check(&mut scheduler, 3);
    assert_ne!(scheduler.before("fill", &[], &[0]).unwrap().submit(|job| job.writes()[0]).unwrap(), span);
    assert_eq!(device.hazards(), []);
}

#[test]
fn a_step_that_the_heap_cannot_hold_names_the_op() {
    let rig = Rig::new(device().page_size(KIB).capacity(4 * KIB));
    let step_of = |len| {
        let mut graph = Graph::new();
        let tensor = graph.tensor(Tensor::temporary(len));
        graph.push(Op::device("greedy", |_| Ok(())).writes([tensor]));
        graph.build(&rig, Options::new()).unwrap().run().unwrap_err()
    };
    assert!(
        matches!(step_of(5 * KIB), Error::BudgetTooSmall { op, smallest_budget_bytes: 5120, .. } if op == "greedy")
    );
    let _other = rig.stream().unwrap().alloc(KIB).unwrap();
    let Error::Failed { op: name, source, .. } = step_of(4 * KIB) else { panic!("the op is not named") };
    assert_eq!(name, "greedy");
    assert!(matches!(source.downcast_ref(), Some(devheap::Error::OutOfMemory(_))));
}

#[test]
fn setting_the_next_input_does_not_wait_for_the_step_in_flight() {
    let rig = Rig::new(device());
    let mut graph = Graph::new();
    let input = graph.tensor(Tensor::input(KIB));
    graph.push(crate::work::timed("read", 1).reads([input]));
    let mut executor = graph.build(&rig, Options::new().budget(KIB)).unwrap();
    executor.set_with(input, |_| ()).unwrap();
    executor.run().unwrap();
    executor.synchronize().unwrap();

    let stall = rig.device.stall(executor.default_stream().handle());
    rig.device.launch(executor.default_stream().handle(), &[], &[]);
    executor.set_with(input, |_| ()).unwrap();
    executor.run().unwrap();
    executor.set_with(input, |_| ()).unwrap();
    stall.resume();
    for _ in 0..10 {
        executor.run().unwrap();
        executor.set_with(input, |_| ()).unwrap();
    }
    assert!(rig.stats().pinned_live_bytes <= 2 * KIB);
}
