use devheap_backend::{DeviceBackend, VirtualMemory};
use devheap_sim::HazardKind::{DoubleClaim, EarlyRelease, EarlyUnmap, InvalidAccess, Misuse, Race};

use crate::rig::{PAGE, Rig, twins};

#[test]
fn bytes_belong_to_one_claim_at_a_time() {
    twins(&[DoubleClaim], |rig, ordered| {
        rig.claim(rig.a, rig.block());
        if ordered {
            rig.retire(rig.block(), &[rig.a]);
        }
        rig.claim(rig.a, rig.segment.span(4095, 256));
    });
}

#[test]
fn a_claim_must_follow_every_use_of_the_retired_block() {
    twins(&[Race], |rig, ordered| {
        let c = rig.stream();
        rig.claim(rig.a, rig.block());
        rig.retire(rig.block(), &[rig.a, rig.b, c]);
        rig.order(c, rig.a);
        if ordered {
            rig.order(rig.b, rig.a);
        }
        rig.claim(rig.a, rig.block());
    });
}

#[test]
fn retiring_hides_no_access_that_its_uses_do_not_follow() {
    twins(&[Race], |rig, ordered| {
        rig.claim(rig.a, rig.block());
        rig.read(rig.b, rig.block());
        rig.retire(rig.block(), &[rig.a]);
        if ordered {
            rig.sync(rig.b);
        }
        rig.claim(rig.a, rig.block());
    });
}

#[test]
fn a_claim_queues_nothing_and_a_retirement_queues_work() {
    let rig = Rig::new();
    let idle = || [rig.a, rig.b].map(|stream| unsafe { rig.is_idle(stream) }.unwrap());
    rig.claim(rig.a, rig.block());
    assert_eq!(idle(), [true, true]);
    rig.retire(rig.block(), &[rig.b]);
    assert_eq!(idle(), [true, false]);
}

#[test]
fn claimed_memory_may_not_be_unmapped_or_released() {
    twins(&[EarlyUnmap, EarlyRelease], |rig, ordered| {
        let (range, pages) = rig.range();
        for block in [range.span(0, 256), rig.block()] {
            rig.claim(rig.a, block);
            if ordered {
                rig.retire(block, &[]);
            }
        }
        unsafe { rig.unmap(range.span(0, 2 * PAGE), &pages) }.unwrap();
        unsafe { rig.release_segment(rig.segment) }.unwrap();
    });
}

#[test]
fn a_claim_needs_mapped_bytes_and_a_retirement_needs_a_claim() {
    let rig = Rig::new();
    let (range, _) = rig.range();
    rig.claim(rig.a, range.span(PAGE, PAGE + 1));
    rig.retire(rig.block(), &[rig.a]);
    rig.claim(rig.a, range.span(3 * PAGE, 0));
    rig.retire(range.span(3 * PAGE, 0), &[rig.a]);
    assert_eq!(rig.kinds(), [InvalidAccess, Misuse]);
}
