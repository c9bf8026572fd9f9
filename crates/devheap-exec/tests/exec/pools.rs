//! The scheduler as the reclaimer of a heap that has pools.

use devheap::exec::{Options, Scheduler, Tensor};
use devheap::{AllocOptions, PoolOptions, builder};

const MIB: u64 = 1 << 20;

#[test]
fn a_pools_limit_offloads_nothing() -> Result<(), Box<dyn std::error::Error>> {
    let heap = builder("sim")?.budget(4096 * MIB).build()?;
    let mut scheduler = Scheduler::new(&heap, Options::new())?;
    for key in 0..16 {
        scheduler.declare(key, Tensor::persistent(4 * MIB))?;
        drop(scheduler.before("fill", &[], &[key])?);
    }
    scheduler.end_step()?;
    let (stream, pool) = (heap.stream()?, heap.pool(PoolOptions::new("cache").limit(2 * MIB))?);
    let _full = stream.alloc_with(2 * MIB, &AllocOptions::new().pool(&pool))?;
    assert!(stream.alloc_with(1024, &AllocOptions::new().pool(&pool)).is_err());
    assert_eq!(scheduler.stats().downloaded_bytes, 0);
    Ok(())
}
