//! Addresses with the gaps between their ranges closed, so that one axis shows them all and a double holds them.

use serde::Serialize;

use super::Column;

/// A smaller gap is a hole among blocks, and stays.
const WIDEST_GAP_KEPT: u64 = 2 << 20;

#[derive(Serialize)]
pub(crate) struct AddressSpace {
    /// Where each block starts on the axis.
    offset: Column,
    /// Where each range starts on the axis, and the halves of its address.
    range_offset: Column,
    range_high: Column,
    range_low: Column,
    len: u64,
}

impl AddressSpace {
    /// Sizes beyond the last address are ignored.
    pub(crate) fn new(addresses: &[u64], sizes: &[u64]) -> Self {
        let blocks = addresses.iter().zip(sizes).filter(|&(_, &size)| size > 0);
        let mut spans: Vec<_> = blocks.map(|(&start, &size)| (start, start.saturating_add(size))).collect();
        spans.sort_unstable();
        spans.dedup_by(|next, range| {
            let joins = next.0.saturating_sub(range.1) <= WIDEST_GAP_KEPT;
            if joins {
                range.1 = range.1.max(next.1);
            }
            joins
        });
        let mut len = 0;
        let place = |&(start, end): &(u64, u64)| {
            len += end - start;
            len - (end - start)
        };
        let range_offset: Column = spans.iter().map(place).collect();
        let offset_of = |&address: &u64| {
            let range = spans.partition_point(|&(start, _)| start <= address).checked_sub(1);
            range.map_or(0, |range| range_offset.0[range] + (address.min(spans[range].1) - spans[range].0))
        };
        Self {
            offset: addresses.iter().map(offset_of).collect(),
            range_high: spans.iter().map(|&(start, _)| start >> 32).collect(),
            range_low: spans.iter().map(|&(start, _)| start & 0xffff_ffff).collect(),
            range_offset,
            len,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn far_ranges_meet_and_near_blocks_keep_their_hole() {
        let far = 0xffff_ffff_0000_0001;
        let space = AddressSpace::new(&[far, 4096, 8192, 0, far + 10], &[100, 512, 512, 0, 20, 7]);
        assert_eq!(space.offset.0, [4608, 0, 4096, 0, 4618]);
        assert_eq!(space.len, 4708);
        assert_eq!((space.range_high.0, space.range_low.0), (vec![0, 0xffff_ffff], vec![4096, 1]));
    }
}
