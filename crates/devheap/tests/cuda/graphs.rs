//! The driver's own capture, in each of its modes. It fails at its end if any call has spoilt it.

use devheap::backend::Export;
use devheap::cuda::cudarc::driver::CudaGraph;
use devheap::cuda::cudarc::driver::sys::{CUgraphInstantiate_flags, CUstreamCaptureMode};
use devheap::cuda::{CudaDevice, CudaJobExt, CudaStreamExt};
use devheap::{AllocOptions, Capture, Error, Graph, Heap, InvalidRequest, Stream};

use crate::{MIB, contents, filled, on_standin, open};

const MODES: [CUstreamCaptureMode; 3] = [
    CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_GLOBAL,
    CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_THREAD_LOCAL,
    CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_RELAXED,
];

fn capture<T>(
    stream: &Stream,
    mode: CUstreamCaptureMode,
    work: impl FnOnce(&mut Capture) -> T,
) -> (CudaGraph, Graph, T) {
    let (raw, pool) = (stream.cuda_stream().unwrap(), stream.heap().graph_pool().unwrap());
    let mut capture = unsafe { stream.begin_capture(&pool) }.unwrap();
    raw.begin_capture(mode).unwrap();
    let result = work(&mut capture);
    let flags = CUgraphInstantiate_flags::CUDA_GRAPH_INSTANTIATE_FLAG_AUTO_FREE_ON_LAUNCH;
    (raw.end_capture(flags).unwrap().unwrap(), capture.end(), result)
}

#[test]
fn a_forked_capture_replays_with_new_input() {
    on_standin(|_| {
        let heap = open(0);
        let [origin, fork] = [(); 2].map(|()| heap.stream().unwrap());
        for mode in MODES {
            let mut input = filled(&origin, 64, 0);
            let (graph, _memory, output) = capture(&origin, mode, |capture| {
                unsafe { capture.join(&fork) }.unwrap();
                let (mut scratch, mut output) = (fork.alloc(64).unwrap(), origin.alloc(64).unwrap());
                fork.copy(&mut scratch, &input).unwrap();
                origin.wait_for(&fork).unwrap();
                let copied = origin.submit(&[&scratch], &mut [&mut output], |job| unsafe {
                    let (from, mut to) = (job.cuda_read::<u8>(0).unwrap(), job.cuda_write::<u8>(0).unwrap());
                    job.cuda_stream().unwrap().memcpy_dtod(&from, &mut to)
                });
                assert_eq!(copied, Ok(Ok(())));
                output
            });
            for byte in 1..4 {
                origin.fill(&mut input, byte).unwrap();
                graph.launch().unwrap();
                assert_eq!(contents(&origin, &output), [byte; 64]);
            }
            assert_eq!(contents(&fork, &filled(&fork, 4, 5)), [5; 4]);
        }
    });
}

#[test]
fn frees_growth_and_running_out_of_memory_leave_a_capture_intact() {
    on_standin(|driver| {
        for (mode, virtual_memory) in MODES.into_iter().flat_map(|mode| [(mode, true), (mode, false)]) {
            let device = CudaDevice::builder().virtual_memory(virtual_memory).open(0).unwrap();
            let heap = Heap::builder(device).budget(16 * MIB).build().unwrap();
            let [a, b] = [(); 2].map(|()| heap.stream().unwrap());
            let older = filled(&b, MIB, 1);
            older.record_use(&a).unwrap();
            let (graph, memory, ()) = capture(&b, mode, |_| {
                let forbidden =
                    ["cuEventQuery", "cuStreamQuery", "cuEventSynchronize", "cuMemUnmap", "cuMemFree_v2"];
                let before = forbidden.map(|call| driver.calls_to(call));
                drop(older);
                let _beside = filled(&a, 4 * MIB, 2);
                drop(filled(&b, MIB, 3));
                for stream in [&a, &b] {
                    assert!(matches!(stream.alloc(14 * MIB), Err(Error::OutOfMemory(_))));
                }
                assert!(matches!(b.synchronize(), Err(Error::InvalidRequest(InvalidRequest::Capturing(_)))));
                assert_eq!(forbidden.map(|call| driver.calls_to(call)), before);
            });
            graph.launch().unwrap();
            drop((graph, memory));
            drop(filled(&a, 16 * MIB, 4));
            heap.synchronize().unwrap();
        }
    });
}

#[test]
fn a_queued_launch_keeps_its_memory_after_every_handle_is_dropped() {
    on_standin(|driver| {
        let heap = open(0);
        let [stream, other] = [(); 2].map(|()| heap.stream().unwrap());
        let (weights, mut output) = (filled(&stream, MIB, 7), stream.alloc(MIB).unwrap());
        let (graph, memory, ()) = capture(&stream, MODES[0], |_| {
            let mut scratch = stream.alloc(MIB).unwrap();
            stream.copy(&mut scratch, &weights).unwrap();
            stream.copy(&mut output, &scratch).unwrap();
        });
        let hold = driver.hold(stream.cuda_stream().unwrap().cu_stream());
        graph.launch().unwrap();
        drop((weights, graph, memory));
        heap.trim().unwrap();
        let _churn = [(); 4].map(|()| filled(&other, MIB, 0));
        other.synchronize().unwrap();
        drop(hold);
        assert!(contents(&stream, &output) == [7; MIB as usize]);
    });
}

#[test]
fn an_exportable_buffer_has_an_ipc_handle_beside_mapped_memory() {
    on_standin(|_| {
        let stream = open(0).stream().unwrap();
        let ordinary = stream.alloc(4 * MIB).unwrap();
        let shared = stream.alloc_with(4 * MIB, &AllocOptions::new().exportable(true)).unwrap();
        let Ok(Export::CudaIpc(handle)) = shared.export() else { panic!("no IPC handle") };
        // The stand-in's handle starts with the address of its allocation.
        assert_eq!(handle[..8], shared.address().to_le_bytes());
        assert_eq!(ordinary.export().err(), Some(Error::InvalidRequest(InvalidRequest::NotExportable)));
    });
}
