//! Parts at the caller's offsets, markers, and copies that follow each other.

use std::time::Duration;

use devheap::sim::{Call, SimDevice};
use devheap::{Error, InvalidRequest, Part, Strategy};

use crate::rig::{KIB, MIB, Rig, contents, device, filled, holds};

fn refusal<T: std::fmt::Debug>(result: Result<T, Error>) -> InvalidRequest {
    let Err(Error::InvalidRequest(why)) = result else { panic!("expected a refusal, got {result:?}") };
    why
}

#[test]
fn a_part_waits_for_the_former_tenants_of_its_bytes_and_for_no_others() {
    let rig = Rig::new(device());
    let [a, b, c] = rig.streams();
    let workspace = a.alloc_workspace(8 * KIB, "plan").unwrap();
    let (mut low, mut high) =
        (workspace.place(0, 4 * KIB).unwrap(), workspace.place(4 * KIB, 4 * KIB).unwrap());
    a.fill(&mut low, 1).unwrap();
    a.fill(&mut high, 2).unwrap();
    let stall = rig.device.stall(b.handle());
    let ticket = b.download(&low, rig.pinned(4 * KIB).unwrap()).unwrap();
    drop((low, high));

    let mut beside = workspace.place(6 * KIB, KIB).unwrap();
    c.fill(&mut beside, 3).unwrap();
    c.synchronize().unwrap();
    let mut across = workspace.place(3 * KIB, 2 * KIB).unwrap();
    c.fill(&mut across, 4).unwrap();
    stall.resume();
    c.synchronize().unwrap();
    assert!(ticket.wait().unwrap().iter().all(|&byte| byte == 1));
}

#[test]
fn a_wrong_plan_is_an_error() {
    let rig = Rig::new(device());
    let [a, b] = rig.streams();
    let workspace = a.alloc_workspace(4 * KIB, "plan").unwrap();
    let part = workspace.place(KIB, 1).unwrap();
    assert_eq!(refusal(workspace.place(0, 2 * KIB)), InvalidRequest::Occupied { offset: KIB });
    assert!(matches!(refusal(workspace.place(100, 1)), InvalidRequest::Misaligned { .. }));
    assert!(matches!(refusal(workspace.place(2 * KIB, u64::MAX)), InvalidRequest::OutOfBounds { .. }));
    assert_eq!(refusal(part.view(..).unwrap().record_use(&b)), InvalidRequest::Untracked);
    assert!(matches!(a.alloc_workspace(u64::MAX, "plan"), Err(Error::OutOfMemory(_))));
    assert_eq!(workspace.place(KIB, 0).unwrap().span().len, 0);

    drop(part);
    workspace.place(0, 4 * KIB).unwrap();
}

#[test]
fn a_dropped_workspace_gives_back_all_but_its_parts() {
    for strategy in [Strategy::Grow, Strategy::PassThrough] {
        let rig = Rig::with(device(), |heap| heap.strategy(strategy));
        let [a, b] = rig.streams();
        let workspace = a.alloc_workspace(16 * MIB, "plan").unwrap();
        let (mut kept, mut gone) =
            (workspace.place(4 * MIB, 1000).unwrap(), workspace.place(8 * MIB, MIB).unwrap());
        b.fill(&mut kept, 1).unwrap();
        b.fill(&mut gone, 2).unwrap();
        drop((gone, workspace));
        rig.check().unwrap();
        assert_eq!(rig.stats().live_bytes, 1000);
        assert_eq!(rig.leaks().unwrap().live[0].label.as_deref(), Some("plan"));

        let others = [filled(&a, 4 * MIB, 3), filled(&a, 11 * MIB, 4)];
        assert_eq!(contents(&a, &kept, 1000), [1; 1000]);
        assert!(holds(&a, &others[0], 3) && holds(&a, &others[1], 4));
        drop((kept, others));
        assert_eq!(rig.stats().live_bytes, 0);
    }
}

#[test]
fn random_parts_on_reordered_streams_keep_their_bytes() {
    for seed in 0..40 {
        let (rig, mut rng) = (Rig::new(device().reorder(seed)), fastrand::Rng::with_seed(seed));
        let streams: [_; 3] = rig.streams();
        drop(filled(&streams[0], 16 * KIB, 0));
        let mut workspace = Some(streams[0].alloc_workspace(16 * KIB, "plan").unwrap());
        let (mut parts, mut checks) = (Vec::<(Part, u8)>::new(), Vec::new());
        for turn in 0..250 {
            let stream = &streams[rng.usize(..3)];
            if turn == 200 {
                workspace = None;
            }
            if rng.bool() && !parts.is_empty() {
                let (part, byte) = parts.swap_remove(rng.usize(..parts.len()));
                checks.push((stream.download(&part, rig.pinned(part.span().len).unwrap()).unwrap(), byte));
            } else if let Some(workspace) = &workspace {
                let Ok(mut part) = workspace.place(256 * rng.u64(..64), rng.u64(1..3 * KIB)) else {
                    continue;
                };
                stream.fill(&mut part, turn).unwrap();
                parts.push((part, turn));
            } else {
                drop(filled(stream, rng.u64(1..3 * KIB), turn));
            }
            rig.device.advance();
        }
        for (ticket, byte) in checks {
            assert!(ticket.wait().unwrap().iter().all(|&found| found == byte), "seed {seed}");
        }
    }
}

#[test]
fn a_marker_stands_for_no_later_work_and_a_wait_is_not_repeated_by_another_route() {
    let rig = Rig::new(device());
    let [a, b, c] = rig.streams();
    let buffer = filled(&a, KIB, 1);
    let early = a.mark().unwrap();
    b.wait_for_marker(&early).unwrap();
    let through_b = b.mark().unwrap();
    let later = filled(&a, KIB, 2);
    rig.read(&b, &later);

    let waits = rig.stats().stream_waits;
    c.wait_for_marker(&through_b).unwrap();
    rig.read(&c, &buffer);
    assert_eq!(rig.stats().stream_waits, waits + 1);
    // B has waited for this too, but not by the time of its marker.
    rig.read(&c, &later);
    assert_eq!(rig.stats().stream_waits, waits + 2);

    let other = Rig::new(device());
    assert_eq!(refusal(other.stream().unwrap().wait_for_marker(&early)), InvalidRequest::ForeignHeap);
}

#[test]
fn an_upload_follows_a_download_through_the_same_pinned_memory() {
    for is_chained in [true, false] {
        let rig = Rig::new(device().chained_copies(is_chained));
        let [down, up] = rig.streams();
        let (from, mut to) = (filled(&down, KIB, 7), up.alloc(KIB).unwrap());
        let ticket = down.download(&from, rig.pinned(KIB).unwrap()).unwrap();
        let ticket = up.upload(&mut to, ticket).unwrap();
        assert_eq!(rig.device.calls_of(Call::WaitOnHost), u64::from(!is_chained));
        assert!(holds(&up, &to, 7));

        let failed = up.upload(&mut to.view_mut(1..).unwrap(), ticket).unwrap_err();
        assert_eq!(failed.host.unwrap().wait().unwrap().to_vec(), [7; KIB as usize]);
    }
}

#[test]
fn timestamps_give_the_time_of_the_work_between_them() {
    let rig = Rig::new(SimDevice::builder().link_speed(1_000_000_000));
    let [a, b] = rig.streams();
    let start = a.timestamp().unwrap();
    rig.device.launch_for(a.handle(), &[], &[], Duration::from_micros(30));
    b.wait_for(&a).unwrap();
    b.upload(&mut b.alloc(5000).unwrap(), rig.pinned(5000).unwrap()).unwrap();
    assert_eq!(b.timestamp().unwrap().since(&start).unwrap(), Duration::from_micros(35));
}
