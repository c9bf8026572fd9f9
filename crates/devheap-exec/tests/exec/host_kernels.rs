//! Closures as kernels, on the host backend.

use devheap::exec::{Graph, Op, Options, Scheduler, Tensor};
use devheap::host::HostJobExt;

use crate::rig::{Rig, device};

#[test]
fn a_kernel_that_runs_in_place_reads_what_was_there_before_it() {
    let mut graph = Graph::new();
    let [x, y, empty] =
        [Tensor::temporary(12), Tensor::output(12), Tensor::output(0)].map(|it| graph.tensor(it));
    let count = |_: &[&[u8]], writes: &mut [&mut [u8]]| {
        bytemuck::cast_slice_mut(writes[0]).copy_from_slice(&[1u32, 2, 3]);
        assert!(bytemuck::cast_slice_mut::<_, u32>(writes[1]).is_empty());
    };
    graph.push(Op::device("count", |op| Ok(op.submit(|job| job.host_launch(count))??)).writes([x, empty]));
    let reverse = Op::device("reverse", |op| {
        assert!(op.submit(|job| job.reads() == job.writes())?);
        let reverse = |reads: &[&[u8]], writes: &mut [&mut [u8]]| {
            let reversed = bytemuck::cast_slice::<_, u32>(reads[0]).iter().rev();
            bytemuck::cast_slice_mut(writes[0]).iter_mut().zip(reversed).for_each(|(to, from)| *to = *from);
        };
        Ok(op.submit(|job| job.host_launch(reverse))??)
    });
    graph.push(reverse.reads([x]).writes([y]).in_place(x, y));

    let mut executor = graph.build(&devheap::open("host").unwrap(), Options::new()).unwrap();
    executor.run().unwrap();
    assert_eq!(executor.get(y).unwrap(), bytemuck::bytes_of(&[3u32, 2, 1]));
}

#[test]
fn a_kernel_is_refused_for_writing_bytes_twice_and_on_another_device() {
    let refusal = |heap: &devheap::Heap, writes: &[u64]| {
        let mut scheduler = Scheduler::new(heap, Options::new()).unwrap();
        scheduler.declare(0, Tensor::temporary(8)).unwrap();
        let mut op = scheduler.before("op", &[], writes).unwrap();
        op.submit(|job| job.host_launch(|_, _| ())).unwrap().unwrap_err().to_string()
    };
    assert!(refusal(&devheap::open("host").unwrap(), &[0, 0]).contains("two writes of the same bytes"));
    assert!(refusal(&Rig::new(device()), &[0]).contains("host kernels"));
}
