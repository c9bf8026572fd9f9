//! Buffers that cannot be packed as they are described.

use std::ops::Range;

use devheap_plan::pack::{Buffer, Fault, Problem};
use fastrand::Rng;

use crate::judge::{Spec, collision};
use crate::random;

fn refusal(buffers: Vec<Buffer>) -> Option<(usize, Fault)> {
    Problem::new(buffers).err().map(|invalid| (invalid.buffer, invalid.fault))
}

#[test]
fn each_fault_names_its_buffer() {
    let good = || Buffer::new(0..10, 8);
    let cases = [
        (Buffer::new(Range { start: 3, end: 2 }, 8), Fault::EndsBeforeItStarts),
        (good().alignment(0), Fault::ZeroAlignment),
        (good().alignment(16).at(24), Fault::Misaligned),
        (good().gap(-1..2), Fault::GapOutsideLife),
        (good().gap(9..11), Fault::GapOutsideLife),
        (good().gap(Range { start: 5, end: 4 }), Fault::GapOutsideLife),
        (good().gap(4..7).gap(2..5), Fault::GapOutsideLife),
        (good().partial_gap(2..4, 4..9), Fault::GapOutsideBytes),
        (good().partial_gap(2..4, Range { start: 5, end: 4 }), Fault::GapOutsideBytes),
        (Buffer::new(0..1, u64::MAX), Fault::Overflow),
        (Buffer::new(0..1, (1 << 63) - 8), Fault::Overflow),
        (good().at(u64::MAX), Fault::Overflow),
        (good().alignment(u64::MAX), Fault::Overflow),
        (Buffer::new(9..12, 1).at(7), Fault::Collides(0)),
    ];
    for (bad, fault) in cases {
        assert_eq!(refusal(vec![good().at(0), bad.clone(), good()]), Some((1, fault)), "{bad:?}");
    }
}

#[test]
fn fixed_offsets_are_refused_exactly_when_two_buffers_share_a_byte() {
    let mut refused = 0;
    for seed in 0..1000 {
        let specs = random::unchecked(&mut Rng::with_seed(seed), 16, 6, 4);
        let collide = |among: &dyn Fn(usize) -> bool| {
            collision(&specs, |at| specs[at].fixed.filter(|_| among(at))).is_some()
        };
        match refusal(specs.iter().map(Spec::buffer).collect()) {
            None => assert!(!collide(&|_| true), "{specs:?}"),
            Some((later, Fault::Collides(earlier))) => {
                assert!(earlier < later && collide(&|at| at == earlier || at == later), "{specs:?}");
                refused += 1;
            }
            other => panic!("{other:?} for {specs:?}"),
        }
    }
    assert!((100..900).contains(&refused), "{refused}");
}
