//! Streams, order, waits and lifetimes.

use std::sync::{Arc, Mutex, mpsc};
use std::time::Duration;

use devheap::backend::Priority;
use devheap::exec::{ActivityKind, Communicator, Graph, Op, Options, Tensor};
use devheap::sim::{Call, SimDevice};
use devheap::{StreamId, StreamOptions};

use crate::rig::{KIB, MIB, Rig, device};
use crate::work::{launch_for, timed, timed_device, times_of};

type Log = Mutex<Vec<(&'static str, StreamId)>>;

fn logged<'a>(
    name: &'static str,
    log: &'a Log,
) -> impl FnMut(&mut devheap::exec::RunningOp<'_>) -> Result<(), devheap::exec::BoxError> + 'a {
    move |op| {
        log.lock().unwrap().push((name, op.stream().id()));
        Ok(())
    }
}

fn names(log: &Log) -> Vec<&'static str> {
    log.lock().unwrap().iter().map(|entry| entry.0).collect()
}

#[test]
fn a_named_stream_comes_before_a_communicators_and_that_before_the_default() {
    let rig = Rig::new(device());
    let ([named, default], ranks, log) = (rig.streams(), Communicator::new(&rig).unwrap(), Log::default());
    let mut graph = Graph::new();
    graph.push(Op::device("plain", logged("plain", &log)));
    graph.push(Op::device("named", logged("named", &log)).on(&named));
    graph.push(Op::collective("reduce", &ranks, logged("reduce", &log)));
    graph.push(Op::collective("inline", &ranks, logged("inline", &log)).on_default_stream());
    graph.push(Op::collective("both", &ranks, logged("both", &log)).on(&named));
    graph.build(&rig, Options::new().default_stream(&default)).unwrap().run().unwrap();
    let streams: Vec<_> = log.lock().unwrap().iter().map(|entry| entry.1).collect();
    assert_eq!(streams, [&default, &named, ranks.stream(), &default, &named].map(|stream| stream.id()));
}

#[test]
fn copies_overlap_compute_unless_they_name_its_stream_or_the_device_cannot() {
    // Synchronous copies drain their stream: only on the default stream do they wait for the op.
    for (is_asynchronous, is_named, overlaps) in
        [(true, false, true), (true, true, false), (false, false, false)]
    {
        let rig = Rig::new(timed_device().asynchronous_copies(is_asynchronous));
        let ([default], mut graph) = (rig.streams(), Graph::new());
        let [from, to] = [Tensor::input(10_000), Tensor::output(10_000)].map(|it| graph.tensor(it.on_host()));
        let middle = graph.tensor(Tensor::temporary(10_000));
        graph.push(timed("long", 100));
        for copy in [Op::upload("up", middle, from), Op::download("down", middle, to)] {
            graph.push(if is_named { copy.on(&default) } else { copy });
        }
        let mut executor = graph.build(&rig, Options::new().default_stream(&default)).unwrap();
        executor.set(from, &[0; 10_000]).unwrap();
        executor.start_profile().unwrap();
        executor.run().unwrap();
        let (profile, start) = (executor.finish_profile().unwrap(), if overlaps { 0 } else { 100 });
        assert_eq!(
            [times_of(&profile, 1), times_of(&profile, 2)],
            [[(start, start + 10)], [(start + 10, start + 20)]]
        );
        assert_eq!(rig.device.outstanding().streams, if is_asynchronous { 3 } else { 1 });
    }
}

#[test]
fn scheduling_priority_changes_dispatch_and_stream_priority_changes_the_device() {
    let orders = |scheduling: i32, stream: Priority| {
        let rig = Rig::new(device().priorities(true));
        let streams =
            [Priority::Normal, stream].map(|it| rig.stream_with(StreamOptions::new().priority(it)).unwrap());
        let (dispatched, ran, mut graph) =
            (Mutex::new(Vec::new()), Arc::new(Mutex::new(Vec::new())), Graph::new());
        for (number, stream) in streams.iter().enumerate() {
            let (dispatched, ran) = (&dispatched, ran.clone());
            let op = Op::device("op", move |op| {
                dispatched.lock().unwrap().push(number);
                let (sim, ran) = (op.stream().backend_as::<SimDevice>().unwrap(), ran.clone());
                sim.launch_with(op.stream().handle(), &[], &[], move |_, _| ran.lock().unwrap().push(number));
                Ok(())
            });
            graph.push(op.on(stream).priority(scheduling * number as i32));
        }
        graph.build(&rig, Options::new()).unwrap().run().unwrap();
        rig.device.drain();
        let ran = ran.lock().unwrap().clone();
        (dispatched.into_inner().unwrap(), ran)
    };
    assert_eq!(orders(0, Priority::Normal), (vec![0, 1], vec![0, 1]));
    assert_eq!(orders(0, Priority::High), (vec![0, 1], vec![1, 0]));
    assert_eq!(orders(1, Priority::Low), (vec![1, 0], vec![0, 1]));
}

#[test]
fn collectives_keep_their_order_whatever_their_priorities() {
    let rig = Rig::new(device());
    let (log, mut graph) = (Log::default(), Graph::new());
    let [data, model] = [(); 2].map(|()| Communicator::new(&rig).unwrap());
    graph.push(Op::collective("first", &data, logged("first", &log)).priority(-1));
    graph.push(Op::collective("second", &model, logged("second", &log)).priority(9));
    graph.push(Op::device("plain", logged("plain", &log)));
    graph.build(&rig, Options::new()).unwrap().run().unwrap();
    assert_eq!(names(&log), ["plain", "first", "second"]);
}

#[test]
fn a_wait_covers_its_hazard_and_no_later_work_and_is_never_redundant() {
    let rig = Rig::new(timed_device());
    let ([a, b, c], mut graph) = (rig.streams(), Graph::new());
    let [x, y] = [(); 2].map(|()| graph.tensor(Tensor::output(KIB)));
    graph.push(timed("x", 10).on(&a).writes([x]));
    graph.push(timed("unrelated", 1000).on(&a));
    graph.push(timed("y", 10).on(&b).reads([x]).writes([y]));
    graph.push(timed("both", 10).on(&c).reads([x, y]));
    graph.push(timed("again", 10).on(&c).reads([y, x]));
    let mut executor = graph.build(&rig, Options::new()).unwrap();
    executor.start_profile().unwrap();
    executor.run().unwrap();
    assert_eq!(rig.device.calls_of(Call::WaitOnStream), 2);
    let profile = executor.finish_profile().unwrap();
    assert_eq!([2, 3, 4].map(|op| times_of(&profile, op)[0].0), [10, 20, 30]);
}

#[test]
fn a_step_waits_for_the_one_before_only_where_they_conflict() {
    let rig = Rig::new(timed_device());
    let ([a, b], mut graph) = (rig.streams(), Graph::new());
    let weights = graph.tensor(Tensor::persistent(KIB));
    graph.push(timed("free", 5).on(&a));
    graph.push(timed("update", 10).on(&a).writes([weights]));
    graph.push(timed("use", 100).on(&b).reads([weights]));
    graph.push(timed("tail", 50).on(&b));
    let mut executor = graph.build(&rig, Options::new()).unwrap();
    executor.start_profile().unwrap();
    (0..2).for_each(|_| executor.run().unwrap());
    let profile = executor.finish_profile().unwrap();
    assert_eq!([times_of(&profile, 0)[1], times_of(&profile, 1)[1]], [(15, 20), (115, 125)]);
}

#[test]
fn an_explicit_dependency_orders_ops_that_share_no_tensor() {
    let rig = Rig::new(timed_device());
    let ([a, b, c], mut graph) = (rig.streams(), Graph::new());
    let last = graph.push(timed("last", 10).on(&c));
    let first = graph.push(timed("first", 10).on(&a));
    let second = graph.push(timed("second", 10).on(&b).after(first));
    graph.order(second, last);
    let mut executor = graph.build(&rig, Options::new()).unwrap();
    executor.start_profile().unwrap();
    executor.run().unwrap();
    let profile = executor.finish_profile().unwrap();
    assert_eq!([first, second, last].map(|op| times_of(&profile, op.index())[0].0), [0, 10, 20]);
}

#[test]
fn a_shape_only_input_keeps_no_memory_and_causes_no_wait() {
    let rig = Rig::new(timed_device());
    let ([a, b], mut graph) = (rig.streams(), Graph::new());
    let big = graph.tensor(Tensor::temporary(MIB));
    graph.push(timed("make", 100).on(&a).writes([big]));
    let like = Op::device("like", |op| {
        assert_eq!((op.shape_only_lens(), rig.stats().live_bytes), (&[MIB][..], 0));
        Ok(())
    });
    graph.push(like.on(&b).shape_only([big]));
    graph.build(&rig, Options::new()).unwrap().run().unwrap();
    assert_eq!(rig.stats().stream_waits, 0);
}

#[test]
fn memory_is_released_after_its_last_use_with_no_host_wait() {
    let rig = Rig::new(device());
    let ([a, b], mut graph) = (rig.streams(), Graph::new());
    let mut previous = None;
    for layer in 0..20 {
        let next = graph.tensor(Tensor::temporary(4 * MIB));
        graph.push(timed("layer", 1).on([&a, &b][layer % 2]).reads(previous.replace(next)).writes([next]));
    }
    let mut executor = graph.build(&rig, Options::new()).unwrap();
    let stalls = [&a, &b].map(|stream| rig.device.stall(stream.handle()));
    (0..3).for_each(|_| executor.run().unwrap());
    let stats = rig.stats();
    assert_eq!((stats.live_bytes, stats.peak_live_bytes, stats.host_waits), (0, 8 * MIB, 0));
    assert!(stats.peak_reserved_bytes <= 16 * MIB, "{stats:?}");
    drop(stalls);
}

#[test]
fn an_in_place_pair_shares_memory_only_if_nothing_needs_the_read_later() {
    for (is_read_later, kind, shares) in [
        (false, Tensor::temporary as fn(u64) -> Tensor, true),
        (true, Tensor::temporary, false),
        (false, Tensor::output, false),
    ] {
        let (rig, mut graph) = (Rig::new(device()), Graph::new());
        let (x, y) = (graph.tensor(kind(KIB)), graph.tensor(Tensor::output(KIB)));
        graph.push(Op::device("x", |op| Ok(op.stream().fill(&mut op.write(0)?, 5)?)).writes([x]));
        let relu = Op::device("y", |op| {
            assert_eq!(op.submit(|job| job.reads() == job.writes())?, shares);
            Ok(op.copy(0, 0)?)
        });
        graph.push(relu.reads([x]).writes([y]).in_place(x, y));
        graph.push(timed("later", 1).reads(is_read_later.then_some(x)));
        let mut executor = graph.build(&rig, Options::new()).unwrap();
        executor.run().unwrap();
        assert_eq!(executor.get(y).unwrap(), [5; KIB as usize]);
    }
}

#[test]
fn only_a_synchronous_device_op_holds_up_dispatch() {
    for is_synchronous in [false, true] {
        let (rig, mut graph) = (Rig::new(timed_device()), Graph::new());
        graph.push(timed("slow", 100).synchronous(is_synchronous));
        graph.push(
            Op::device("next", |op| {
                launch_for(op, 1);
                Ok(())
            })
            .on(&rig.stream().unwrap()),
        );
        let mut executor = graph.build(&rig, Options::new()).unwrap();
        executor.start_profile().unwrap();
        executor.run().unwrap();
        let profile = executor.finish_profile().unwrap();
        assert_eq!(times_of(&profile, 1)[0].0, if is_synchronous { 100 } else { 0 });
        assert!(profile.iter().all(|activity| matches!(activity.kind, ActivityKind::Op(_))));
    }
}

#[test]
fn host_work_that_is_not_synchronous_runs_beside_dispatch_and_before_what_needs_it() {
    let (rig, mut graph) = (Rig::new(device()), Graph::new());
    let (go, gate) = mpsc::channel();
    let (batch, out) = (graph.tensor(Tensor::temporary(KIB).on_host()), graph.tensor(Tensor::output(KIB)));
    let load = Op::host("load", move |op| {
        gate.recv_timeout(Duration::from_secs(60))?;
        op.write(0)?.fill(9);
        Ok(())
    });
    graph.push(load.writes([batch]).synchronous(false));
    graph.push(Op::device("open the gate", move |_| Ok(go.send(())?)));
    graph.push(Op::upload("up", out, batch));
    let mut executor = graph.build(&rig, Options::new()).unwrap();
    executor.run().unwrap();
    assert_eq!(executor.get(out).unwrap(), [9; KIB as usize]);
}
