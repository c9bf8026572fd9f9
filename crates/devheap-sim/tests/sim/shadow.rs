//! The checker against a model that forgets nothing: every access, and for each stream, marker and the
//! host the full set of accesses that are ordered before it.

use std::collections::BTreeSet;
use std::ops::Range;

use devheap_backend::{DeviceBackend, MarkerHandle};
use devheap_sim::SimDevice;

use crate::rig::Rig;

const STREAMS: usize = 4;

#[derive(Default)]
struct Model {
    /// The bytes of each access, and whether it writes.
    accesses: Vec<(Range<u64>, bool)>,
    streams: [BTreeSet<usize>; STREAMS],
    markers: Vec<(MarkerHandle, BTreeSet<usize>)>,
    host: BTreeSet<usize>,
}

impl Model {
    fn races(&self, stream: usize, bytes: &Range<u64>, writes: bool) -> bool {
        self.accesses.iter().enumerate().any(|(index, (other, other_writes))| {
            let ordered = self.host.contains(&index) || self.streams[stream].contains(&index);
            !ordered && (writes || *other_writes) && bytes.start < other.end && other.start < bytes.end
        })
    }

    fn queue(&mut self, stream: usize, bytes: &Range<u64>, writes: bool) {
        self.streams[stream].insert(self.accesses.len());
        self.accesses.push((bytes.clone(), writes));
    }
}

#[test]
fn exactly_the_unordered_conflicts_are_reported() {
    let mut verdicts = [0; 2];
    for seed in 0..40 {
        let (rig, mut rng) = (Rig::on(SimDevice::builder().reorder(seed)), fastrand::Rng::with_seed(seed));
        let (mut streams, mut model) = ([(); STREAMS].map(|()| rig.stream()), Model::default());
        for step in 0..1200 {
            let (stream, other) = (rng.usize(..STREAMS), rng.usize(..STREAMS));
            let start = rng.u64(..200);
            let bytes = start..start + rng.u64(1..30);
            let (handle, span) = (streams[stream], rig.segment.span(start, bytes.end - start));
            let recent = model.markers.iter().rev().nth(rng.usize(..3)).cloned();
            let (before, mut expected) = (rig.hazard_count(), false);
            rig.advance();
            match (rng.u8(..20), recent) {
                (kind @ 0..=6, _) => {
                    let writes = kind < 2;
                    expected = model.races(stream, &bytes, writes);
                    model.queue(stream, &bytes, writes);
                    if writes {
                        rig.write(handle, span)
                    } else {
                        rig.read(handle, span)
                    }
                    verdicts[usize::from(expected)] += 1;
                }
                (7, _) => {
                    expected = model.races(stream, &bytes, true);
                    [stream, other].into_iter().for_each(|user| model.queue(user, &bytes, true));
                    rig.claim(handle, span);
                    rig.retire(span, &[handle, streams[other]]);
                }
                (8..=11, Some((marker, past))) => {
                    unsafe { rig.wait_on_stream(handle, marker) }.unwrap();
                    model.streams[stream].extend(past);
                }
                (12, Some((marker, past))) if rig.passed(marker) => model.host.extend(past),
                (13, _) if seed % 2 == 0 => {
                    rig.sync(handle);
                    model.host.extend(&model.streams[stream]);
                }
                (14 | 15, _) => {
                    model.markers.push((rig.mark(handle), std::mem::take(&mut model.streams[stream])));
                    unsafe { rig.release_stream(handle) }.unwrap();
                    streams[stream] = rig.stream();
                }
                _ => model.markers.push((rig.mark(handle), model.streams[stream].clone())),
            }
            assert_eq!(rig.hazard_count() - before, u64::from(expected), "seed {seed}, step {step}");
            // Left alone, races breed until nothing is ordered. Most runs recover, so both verdicts are common.
            if expected && rng.u64(..4) < seed % 4 {
                for (marker, past) in &model.markers[model.markers.len().saturating_sub(30)..] {
                    assert!(unsafe { rig.wait_on_host(*marker, None) }.unwrap());
                    model.host.extend(past);
                }
            }
        }
    }
    assert!(verdicts.iter().all(|&count| count > 2000), "one verdict was hardly tried: {verdicts:?}");
}
