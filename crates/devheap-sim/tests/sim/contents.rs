use devheap_backend::{DeviceBackend, Priority, VirtualMemory};
use devheap_sim::HazardKind::{EarlyRelease, EarlyUnmap, Race};
use devheap_sim::SimDevice;

use crate::rig::{PAGE, Rig, pageable};

fn with_contents() -> Rig {
    Rig::on(SimDevice::builder().contents(true))
}

#[test]
fn random_copies_and_fills_match_a_plain_array() {
    const SIZE: usize = 300_000;
    for page_size in [256, PAGE] {
        let rig = Rig::on(SimDevice::builder().contents(true).page_size(page_size));
        let span = |start: usize, len: usize| rig.segment.span(PAGE - 150_001 + start as u64, len as u64);
        let (mut rng, mut model) = (fastrand::Rng::with_seed(page_size), vec![0xCD; SIZE]);
        for _ in 0..60 {
            let len = rng.usize(1..SIZE / 2);
            let (low, high, byte) =
                (rng.usize(..SIZE / 2 - len + 1), rng.usize(SIZE / 2..=SIZE - len), rng.u8(..));
            let (to, from) = if rng.bool() { (low, high) } else { (high, low) };
            match rng.u8(..3) {
                0 => {
                    model[to..to + len].fill(byte);
                    unsafe { rig.fill(rig.a, span(to, len), byte) }
                }
                1 => {
                    model.copy_within(from..from + len, to);
                    unsafe { rig.copy(rig.a, span(to, len), span(from, len)) }
                }
                _ => {
                    rng.fill(&mut model[to..to + len]);
                    unsafe { rig.upload(rig.a, span(to, len), pageable(&mut model[to..])) }
                }
            }
            .unwrap();
            assert!(rig.fetch(rig.a, span(0, SIZE)) == model);
        }
        assert_eq!(rig.hazards(), []);
    }
}

#[test]
fn bytes_follow_their_pages() {
    let rig = with_contents();
    let (range, [first, second]) = rig.range();
    unsafe {
        rig.fill(rig.a, range.span(0, PAGE), 1).unwrap();
        rig.fill(rig.a, range.span(PAGE, PAGE), 2).unwrap();
        rig.sync(rig.a);
        rig.unmap(range.span(0, 2 * PAGE), &[first, second]).unwrap();
        rig.map(range.span(2 * PAGE, 2 * PAGE), &[second, first]).unwrap();
    }
    assert_eq!(rig.fetch(rig.b, range.span(3 * PAGE - 2, 4)), [2, 2, 1, 1]);
    assert_eq!((rig.usage().remapped_bytes, rig.hazard_count()), (2 * PAGE, 0));
}

#[test]
fn an_early_reuse_really_corrupts() {
    for (ordered, seen, hazards) in [(false, 0x22, &[Race][..]), (true, 0x11, &[])] {
        let (rig, mut host) = (with_contents(), [0; 4096]);
        unsafe { rig.fill(rig.a, rig.block(), 0x11) }.unwrap();
        rig.order(rig.a, rig.b);
        let stall = rig.stall(rig.b);
        unsafe { rig.download(rig.b, pageable(&mut host), rig.block()) }.unwrap();
        if ordered {
            rig.order(rig.b, rig.a);
        }
        unsafe { rig.fill(rig.a, rig.block(), 0x22) }.unwrap();
        rig.drain();
        stall.resume();
        rig.sync(rig.b);
        assert_eq!((host, &rig.kinds()[..]), ([seen; 4096], hazards));
    }
}

#[test]
fn work_whose_page_left_early_writes_to_its_successor() {
    let rig = with_contents();
    let (range, pages) = rig.range();
    unsafe {
        rig.fill(rig.a, range.span(0, 2 * PAGE), 7).unwrap();
        rig.unmap(range.span(0, 2 * PAGE), &pages).unwrap();
        rig.map(range.span(0, PAGE), &[rig.allocate_page().unwrap()]).unwrap();
    }
    rig.drain();
    assert_eq!((rig.fetch(rig.b, range.span(0, 1)), rig.kinds()), (vec![7], vec![EarlyUnmap]));
}

#[test]
fn a_copy_outlives_the_early_release_of_its_pinned_memory() {
    let rig = with_contents();
    unsafe {
        let pinned = rig.allocate_pinned(4096).unwrap();
        pinned.start.write_bytes(9, 4096);
        rig.upload(rig.a, rig.block(), pinned.at(0)).unwrap();
        rig.release_pinned(pinned).unwrap();
    }
    assert_eq!((rig.fetch(rig.a, rig.block()), rig.kinds()), (vec![9; 4096], vec![EarlyRelease]));
}

#[test]
fn a_download_arrives_when_it_ends_unless_copies_are_synchronous() {
    for (asynchronous, at_once) in [(true, 0), (false, 5)] {
        let rig = Rig::on(SimDevice::builder().contents(true).asynchronous_copies(asynchronous));
        unsafe {
            let pinned = rig.allocate_pinned(4096).unwrap();
            rig.fill(rig.a, rig.block(), 5).unwrap();
            rig.download(rig.a, pinned.at(0), rig.block()).unwrap();
            assert_eq!(pinned.start.read(), at_once);
            rig.sync(rig.a);
            assert_eq!(pinned.start.read(), 5);
        }
    }
}

#[test]
fn urgent_work_wins_a_tie_only_on_a_device_with_priorities() {
    for (priorities, last_written) in [(true, 1), (false, 2)] {
        let rig = Rig::on(SimDevice::builder().contents(true).priorities(priorities));
        let urgent = rig.create_stream(Priority::High).unwrap();
        unsafe { rig.fill(rig.a, rig.block(), 1) }.unwrap();
        unsafe { rig.fill(urgent, rig.block(), 2) }.unwrap();
        rig.drain();
        assert_eq!(rig.fetch(rig.a, rig.block().part(0, 1)), [last_written]);
    }
}

#[test]
fn without_contents_a_copy_touches_nothing() {
    let rig = Rig::new();
    unsafe { rig.fill(rig.a, rig.block(), 5) }.unwrap();
    assert_eq!(rig.fetch(rig.a, rig.block()), [0; 4096]);
}
