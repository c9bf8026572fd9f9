//! Uploads, downloads, fills and copies move exactly the bytes that they name.

use std::ops::Range;

use super::rig::{HostMemory, KIB, Rig, pattern};
use super::verdict::Verdict;
use crate::{Span, StreamHandle};

const LEN: u64 = 72 * KIB;

/// Offsets and lengths on both sides of the word and page sizes that drivers work in.
const PIECES: [(u64, u64); 12] = [
    (0, 1),
    (1, 1),
    (1, 2),
    (3, 2),
    (0, 7),
    (5, 3),
    (4, 8),
    (2, 13),
    (255, 4099),
    (4093, 64 * KIB + 5),
    (LEN - 1, 1),
    (0, LEN),
];

fn indices(offset: u64, len: u64) -> Range<usize> {
    offset as usize..(offset + len) as usize
}

pub(super) fn pinned_memory_round_trips_at_odd_offsets(rig: &mut Rig) -> Verdict {
    round_trips(rig, HostMemory::Pinned)
}

pub(super) fn ordinary_memory_round_trips_at_odd_offsets(rig: &mut Rig) -> Verdict {
    round_trips(rig, HostMemory::Ordinary)
}

fn round_trips(rig: &mut Rig, memory: HostMemory) -> Verdict {
    let (stream, span) = (rig.stream()?, rig.span(LEN)?);
    let mut on_device = rig.write(stream, span, 0)?;
    for (seed, (offset, len)) in (1..).zip(PIECES) {
        let what = format!("{len} bytes at offset {offset}");
        let (skew, piece) = (seed % 5, span.part(offset, len));

        let source = pattern(seed, skew + len);
        let from = rig.host(memory, &source)?;
        rig.upload(stream, piece, from.at(skew))?;
        on_device[indices(offset, len)].copy_from_slice(&source[indices(skew, len)]);
        rig.ensure_holds(stream, span, &on_device, format_args!("after uploading {what}"))?;
        from.ensure_holds(&source, "an upload's source")?;

        let mut on_host = pattern(!seed, len + 16);
        let to = rig.host(memory, &on_host)?;
        rig.download(stream, to.at(skew + 1), piece)?;
        rig.synchronize(stream)?;
        on_host[indices(skew + 1, len)].copy_from_slice(&on_device[indices(offset, len)]);
        to.ensure_holds(&on_host, format_args!("after downloading {what}"))?;
    }
    Ok(())
}

pub(super) fn fills_spare_their_neighbours(rig: &mut Rig) -> Verdict {
    let (stream, span) = (rig.stream()?, rig.span(LEN)?);
    let mut expected = rig.write(stream, span, 0)?;
    for (byte, (offset, len)) in [0x00, 0xff, 0x80, 0x01, 0x5a].into_iter().cycle().zip(PIECES) {
        rig.fill(stream, span.part(offset, len), byte)?;
        expected[indices(offset, len)].fill(byte);
        rig.ensure_holds(stream, span, &expected, format_args!("after filling {len} bytes at {offset}"))?;
    }
    Ok(())
}

pub(super) fn copies_spare_their_neighbours(rig: &mut Rig) -> Verdict {
    let (stream, one, other) = (rig.stream()?, rig.span(2 * LEN)?, rig.span(LEN)?);
    let (front, back) = (one.part(0, LEN), one.part(LEN, LEN));
    copy_pieces(rig, stream, other, front)?;
    copy_pieces(rig, stream, back, front)?;
    copy_pieces(rig, stream, front, back)
}

fn copy_pieces(rig: &mut Rig, stream: StreamHandle, to: Span, from: Span) -> Verdict {
    let (source, mut expected) = (rig.write(stream, from, 1)?, rig.write(stream, to, 2)?);
    for (offset, len) in PIECES {
        let mirrored = LEN - offset - len;
        rig.copy(stream, to.part(offset, len), from.part(mirrored, len))?;
        expected[indices(offset, len)].copy_from_slice(&source[indices(mirrored, len)]);
        rig.ensure_holds(stream, to, &expected, format_args!("after copying {len} bytes to {offset}"))?;
    }
    rig.ensure_holds(stream, from, &source, "a copy's source")
}
