//! Graphs that are larger than their budget.

use devheap::exec::{ActivityKind, Graph, Op, Options, Tensor};
use devheap::sim::{Call, SimDevice};

use crate::rig::{KIB, MIB, Rig, device};
use crate::work::{launch_for, sim, timed};

#[test]
fn offloaded_layers_stay_intact_and_their_copies_hide_behind_compute() {
    const LAYER: u64 = 32 * MIB;
    const LINK_SPEED: u64 = 50_000_000_000;
    let device = SimDevice::builder().link_speed(LINK_SPEED).capacity(128 * MIB);
    // Real bytes would cost 2.5 GiB of copies, so a second run at 1/1024 of the size checks the contents.
    for (layer, rig) in [(LAYER, Rig::new(device)), (LAYER / KIB, Rig::new(device.contents(true)))] {
        let mut graph = Graph::new();
        let samples: Vec<_> = (0..8).map(|_| graph.tensor(Tensor::output(KIB))).collect();
        let layers: Vec<_> = (0..8).map(|_| graph.tensor(Tensor::temporary(layer - KIB))).collect();
        let duration = std::time::Duration::from_millis(1);
        for (number, &activations) in layers.iter().enumerate() {
            let mut step = 0;
            let forward = Op::device("forward", move |op| {
                step += 1;
                op.stream().fill(&mut op.write(0)?, 10 * step + number as u8)?;
                launch_for(op, 1000);
                Ok(())
            });
            graph.push(forward.writes([activations]).duration(duration));
        }
        for (&activations, &sample) in layers.iter().zip(&samples).rev() {
            let backward = Op::device("backward", |op| {
                op.submit(|job| {
                    let last = job.reads()[0].part(job.reads()[0].len - KIB, KIB);
                    sim(job).launch_with(job.stream(), &[last], job.writes(), |reads, writes| {
                        writes[0].copy_from_slice(reads[0])
                    });
                })?;
                launch_for(op, 1000);
                Ok(())
            });
            graph.push(backward.reads([activations]).writes([sample]).duration(duration));
        }
        let mut executor =
            graph.build(&rig, Options::new().budget(4 * layer).link_speed(LINK_SPEED)).unwrap();
        executor.start_profile().unwrap();
        executor.run().unwrap();
        let pins = rig.device.calls_of(Call::AllocatePinned);
        (1..10).for_each(|_| executor.run().unwrap());
        assert_eq!(rig.device.calls_of(Call::AllocatePinned), pins);
        assert!(rig.stats().pinned_reserved_bytes <= 8 * layer + 2 * MIB);
        assert!(executor.stats().downloaded_bytes >= 10 * 4 * (layer - KIB));

        let profile = executor.finish_profile().unwrap();
        let total = |is: fn(ActivityKind) -> bool| {
            profile.iter().filter(|it| is(it.kind)).map(|it| it.end - it.start).sum::<std::time::Duration>()
        };
        let end = profile.iter().map(|activity| activity.end).max().unwrap();
        let copying = total(|kind| matches!(kind, ActivityKind::Upload(_) | ActivityKind::Download(_)));
        assert!(
            end - total(|kind| matches!(kind, ActivityKind::Op(_))) < copying / 10,
            "{end:?}, {copying:?}"
        );
        for (number, &sample) in samples.iter().enumerate().filter(|_| layer < LAYER) {
            assert_eq!(executor.get(sample).unwrap(), [100 + number as u8; KIB as usize]);
        }
    }
}

/// Eight weights, each read by one op that also uses the input.
fn stack(weight: Tensor) -> (Graph<'static>, Vec<devheap::exec::TensorId>) {
    let mut graph = Graph::new();
    let mut tensors = vec![graph.tensor(Tensor::input(KIB))];
    for _ in 0..8 {
        tensors.push(graph.tensor(weight.clone()));
        graph.push(timed("layer", 100).reads([tensors[0], *tensors.last().unwrap()]));
    }
    (graph, tensors)
}

/// The bytes that a steady step uploads and downloads.
fn steady_copies(rig: &Rig, weight: Tensor, budget: u64) -> (u64, u64) {
    let (graph, tensors) = stack(weight);
    let mut executor = graph.build(rig, Options::new().budget(budget)).unwrap();
    tensors.iter().for_each(|&tensor| executor.set_with(tensor, |_| ()).unwrap());
    executor.run().unwrap();
    let before = executor.stats();
    executor.set_with(tensors[0], |_| ()).unwrap();
    executor.run().unwrap();
    let after = executor.stats();
    assert_eq!(after.plan_interruptions, 0);
    (after.uploaded_bytes - before.uploaded_bytes, after.downloaded_bytes - before.downloaded_bytes)
}

#[test]
fn a_step_that_fits_copies_only_its_inputs_and_unchanged_data_is_never_copied_out() {
    let rig = Rig::new(device());
    assert_eq!(steady_copies(&rig, Tensor::persistent(KIB), 9 * KIB), (KIB, 0));
    let (uploaded, downloaded) = steady_copies(&rig, Tensor::persistent(KIB), 5 * KIB);
    assert!(uploaded >= 5 * KIB && downloaded == 0);
    assert_eq!(steady_copies(&rig, Tensor::persistent(KIB).offload(true), MIB), (9 * KIB, 0));
}

#[test]
fn a_plan_spans_several_ranges_where_the_device_limits_their_size() {
    let rig = Rig::new(device().virtual_memory(false).page_size(KIB).max_segment_size(3 * KIB));
    assert_eq!(steady_copies(&rig, Tensor::persistent(2 * KIB), 30 * KIB), (KIB, 0));
    let error =
        stack(Tensor::persistent(4 * KIB)).0.build(&rig, Options::new().budget(30 * KIB)).unwrap_err();
    assert!(matches!(error, devheap::exec::Error::TooLarge { .. }), "{error}");
}
