//! Kernels whose results depend on every byte that they read.

use std::time::Duration;

use devheap::Job;
use devheap::exec::{Activity, ActivityKind, BoxError, Op, RunningOp};
use devheap::sim::{SimDevice, SimDeviceBuilder};

/// What an op makes of its reads and of what its writes held. `keeps` says which writes had contents.
pub fn compute(salt: u64, reads: &[&[u8]], writes: &mut [&mut [u8]], keeps: &[bool]) {
    let mix = |hash: u64, &byte: &u8| (hash ^ u64::from(byte)).wrapping_mul(0x100_0000_01b3);
    let hash = reads.iter().flat_map(|bytes| bytes.iter()).fold(salt, mix);
    for (index, write) in writes.iter_mut().enumerate() {
        let hash = if keeps.get(index) == Some(&true) { write.iter().fold(hash, mix) } else { hash };
        fastrand::Rng::with_seed(hash ^ index as u64).fill(write);
    }
}

pub fn launch(op: &mut RunningOp<'_>, salt: u64, keeps: Vec<bool>) {
    let kernel = move |reads: &[&[u8]], writes: &mut [&mut [u8]]| compute(salt, reads, writes, &keeps);
    op.submit(|job| sim(job).launch_with(job.stream(), job.reads(), job.writes(), kernel)).unwrap();
}

pub fn launch_for(op: &mut RunningOp<'_>, micros: u64) {
    let duration = Duration::from_micros(micros);
    op.submit(|job| sim(job).launch_for(job.stream(), job.reads(), job.writes(), duration)).unwrap();
}

pub fn sim<'a>(job: &'a Job<'_>) -> &'a SimDevice {
    job.backend_as().unwrap()
}

/// An op that only takes time.
pub fn timed(name: &str, micros: u64) -> Op<'static> {
    let work = move |op: &mut RunningOp<'_>| -> Result<(), BoxError> {
        launch_for(op, micros);
        Ok(())
    };
    Op::device(name, work).duration(Duration::from_micros(micros))
}

/// A link that moves 1,000 bytes a microsecond.
pub const LINK_SPEED: u64 = 1_000_000_000;

pub fn timed_device() -> SimDeviceBuilder {
    SimDevice::builder().link_speed(LINK_SPEED)
}

/// The start and the end of each run of an op, in microseconds.
pub fn times_of(profile: &[Activity], op: usize) -> Vec<(u128, u128)> {
    let runs = profile.iter().filter(|activity| activity.kind == ActivityKind::Op(op));
    runs.map(|activity| (activity.start.as_micros(), activity.end.as_micros())).collect()
}
