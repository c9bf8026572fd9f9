//! Whether the calls for memory wait for a running kernel, and whether they disturb it.

use std::sync::Arc;
use std::thread;
use std::time::{Duration, Instant};

use anyhow::Result;
use devheap::Heap;
use devheap::cuda::cudarc::driver::sys::{self, CUresult};
use devheap::cuda::cudarc::driver::{CudaFunction, CudaStream, LaunchConfig, PushKernelArg, result};
use devheap::cuda::cudarc::nvrtc::Ptx;

use super::Subject;
use super::driver_calls::{PageStack, cycle_segments, unwatched};
use super::room::as_cuda;
use crate::finding::{Finding, Verdict, size};
use crate::spread::Spread;

const TRIALS: usize = 3;
const LARGE: u64 = 128 << 20;

/// A call that is known to wait. If it is not seen to, nothing can be said of the others.
const CONTROL: &str = "synchronize the stream";

pub fn run(subject: Subject) -> Result<Finding> {
    let device = subject.name.open()?;
    let Some(cuda) = as_cuda(&*device) else {
        return Ok(Finding::new(Verdict::Skipped, "the kernel is written for CUDA"));
    };
    let Some(mut stack) = PageStack::new(&*device, 2 * LARGE)? else {
        return Ok(Finding::new(Verdict::Skipped, "the device has no virtual memory"));
    };
    let (context, page) = (cuda.try_context()?, stack.memory().page_size());
    let mut kernel = Kernel {
        function: context.load_module(Ptx::from_src(include_str!("spin.ptx")))?.load_function("spin")?,
        stream: context.new_stream()?,
        count_address: stack.push(page, 1, &mut unwatched)?.address,
        // Well below the time after which a card that drives a display stops a kernel.
        time: Duration::from_millis(if subject.quick { 100 } else { 200 }),
        launches: 0,
        seen: Vec::new(),
    };
    kernel.warm_up()?;

    let mut sizes = vec![page];
    sizes.extend(Some(LARGE).filter(|_| !subject.quick && stack.memory().max_page_size() >= LARGE));
    let stream = kernel.stream.clone();
    for _ in 0..TRIALS {
        kernel.beside(CONTROL.into(), &mut || Ok(stream.synchronize()?))?;
        for &bytes in &sizes {
            let mut watch = |call, calls: &mut dyn FnMut() -> Result<()>| {
                kernel.beside(format!("{call} ({})", size(bytes)), calls)
            };
            stack.cycle(bytes, 1, &mut watch)?;
            cycle_segments(&*device, bytes, 1, &mut watch)?;
        }
        let heap_stream = Heap::builder(device.clone()).build()?.stream()?;
        let mut buffer = None;
        kernel.beside(format!("grow a heap ({})", size(LARGE)), &mut || {
            buffer = Some(heap_stream.alloc(LARGE)?);
            Ok(())
        })?;
    }
    let finding = kernel.finding()?;
    // SAFETY: every kernel has been waited for.
    unsafe { stack.release() }?;
    Ok(finding)
}

struct Kernel {
    function: CudaFunction,
    stream: Arc<CudaStream>,
    /// Mapped for as long as kernels run. Each adds one to the `u64` there.
    count_address: u64,
    time: Duration,
    launches: u64,
    /// Each call's trials, in the order of the first.
    seen: Vec<(String, Vec<Trial>)>,
}

struct Trial {
    took: Duration,
    waited: bool,
}

impl Kernel {
    /// A first launch may itself load code and wait.
    fn warm_up(&mut self) -> Result<()> {
        // SAFETY: the count is mapped.
        unsafe { result::memset_d8_async(self.count_address, 0, size_of::<u64>(), self.stream.cu_stream()) }?;
        self.launch(Duration::ZERO)?;
        Ok(self.stream.synchronize()?)
    }

    fn launch(&mut self, time: Duration) -> Result<()> {
        let nanoseconds = time.as_nanos() as u64;
        let mut launch = self.stream.launch_builder(&self.function);
        launch.arg(&self.count_address).arg(&nanoseconds);
        let one_thread = LaunchConfig { grid_dim: (1, 1, 1), block_dim: (1, 1, 1), shared_mem_bytes: 0 };
        // SAFETY: these are the kernel's parameters, and the count is mapped.
        unsafe { launch.launch(one_thread) }?;
        self.launches += 1;
        Ok(())
    }

    fn is_running(&self) -> Result<bool> {
        // SAFETY: the stream is live.
        match unsafe { sys::cuStreamQuery(self.stream.cu_stream()) } {
            CUresult::CUDA_ERROR_NOT_READY => Ok(true),
            code => Ok(code.result().map(|()| false)?),
        }
    }

    fn beside(&mut self, name: String, call: &mut dyn FnMut() -> Result<()>) -> Result<()> {
        self.launch(self.time)?;
        // A driver may hold a launch back until it is asked about it. The card then needs a moment to start.
        self.is_running()?;
        thread::sleep(self.time / 20);
        let start = Instant::now();
        call()?;
        let took = start.elapsed();
        let trial = Trial { took, waited: !self.is_running()? && took > self.time / 2 };
        match self.seen.iter_mut().find(|(known, _)| *known == name) {
            Some((_, trials)) => trials.push(trial),
            None => self.seen.push((name, vec![trial])),
        }
        Ok(self.stream.synchronize()?)
    }

    fn finding(&self) -> Result<Finding> {
        let mut count = [0u64];
        // SAFETY: the count is mapped, and every kernel has been waited for.
        unsafe { result::memcpy_dtoh_sync(&mut count, self.count_address) }?;
        let waits = |trials: &[Trial]| trials.iter().filter(|trial| trial.waited).count();
        let waiting = self.seen.iter().filter(|(_, trials)| 2 * waits(trials) > trials.len());
        let (control, others): (Vec<_>, Vec<_>) =
            waiting.map(|(name, _)| name.as_str()).partition(|&name| name == CONTROL);
        let (verdict, summary) = if count[0] != self.launches {
            (Verdict::Failed, format!("{} kernels ran, but they counted to {}", self.launches, count[0]))
        } else if control.is_empty() {
            (Verdict::Failed, "the kernel did not keep its stream busy, so no wait could be seen".into())
        } else if others.is_empty() {
            (Verdict::Measured, "no call waits for a running kernel".into())
        } else {
            (Verdict::Measured, format!("these wait for a running kernel: {}", others.join(", ")))
        };
        let finding =
            Finding::new(verdict, summary).with("The kernel runs for", format_args!("{:?}", self.time));
        Ok(self.seen.iter().fold(finding, |finding, (name, trials)| {
            let millis = Spread::of(trials.iter().map(|trial| 1e3 * trial.took.as_secs_f64()));
            finding.with(
                name,
                format_args!("waited {} of {} times; {millis:.3} ms", waits(trials), trials.len()),
            )
        }))
    }
}

#[cfg(test)]
mod tests {
    use devheap_standin::{Parameter, Standin};

    use super::*;
    use crate::checks::on_standin;

    #[test]
    fn a_call_that_outlasts_the_kernel_is_named() {
        let delay = |driver: &Standin| {
            for skip in 0..TRIALS as u64 {
                driver.intercept("cuMemFree_v2", skip, || thread::sleep(Duration::from_millis(400)));
            }
        };
        on_standin(delay, run, |finding| {
            finding.assert_is(Verdict::Measured, "release a segment (2.0 MiB)");
            assert!(!finding.summary.contains("unmap"), "{finding:#?}");
        });
    }

    #[test]
    fn a_kernel_whose_write_is_lost_fails() {
        let skip_a_launch = |driver: &Standin| driver.fail_call_to("cuLaunchKernel", 4, 0);
        on_standin(skip_a_launch, run, |finding| finding.assert_is(Verdict::Failed, "but they counted to"));
    }

    #[test]
    fn a_kernel_that_ends_at_once_proves_nothing() {
        let hurry = |driver: &Standin| {
            driver.register_kernel("spin", &[Parameter::Pointer, Parameter::Value(8)], |launch, memory| {
                memory.write(launch.integer(0), &[memory.read(launch.integer(0), 1)[0] + 1]);
            });
        };
        on_standin(hurry, run, |finding| finding.assert_is(Verdict::Failed, "no wait could be seen"));
    }
}
