//! Size bins: 32 to each power of two, so the sizes in one bin differ by less than 3.2%.

const SLOT_BITS: u32 = 5;
const SLOTS: u64 = 1 << SLOT_BITS;
pub(super) const BINS: usize = 2048;

/// Bins rise with size.
#[inline(always)]
pub(super) fn bin_of(size: u64) -> usize {
    let shift = (size | SLOTS).ilog2() - SLOT_BITS;
    // The remainder changes nothing, and spares the bounds checks.
    (((shift as usize) << SLOT_BITS) + (size >> shift) as usize) % BINS
}

/// The bits of a size that its bin leaves open, most significant first: its way down the bin's trie.
#[derive(Clone, Copy)]
pub(super) struct Path(u64);

impl Path {
    #[inline]
    pub fn of(size: u64) -> Self {
        Self(size << (size | SLOTS).leading_zeros() << (SLOT_BITS + 1))
    }

    /// Which child comes next: 0 for the smaller sizes, 1 for the larger.
    #[inline]
    pub fn turn(&mut self) -> usize {
        let side = (self.0 >> 63) as usize;
        self.0 <<= 1;
        side
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn bin_and_path_together_order_sizes() {
        let mut sizes: Vec<u64> = (0..200).collect();
        for power in (8..64).map(|bit| 1u64 << bit) {
            sizes.extend([power - 1, power, power + 1, power + power / 32 - 1, power + power / 32]);
        }
        sizes.push(u64::MAX);
        let key = |size| (bin_of(size), Path::of(size).0);
        for pair in sizes.windows(2) {
            assert!(key(pair[0]) < key(pair[1]), "{pair:?}");
        }
    }

    #[test]
    fn a_bin_spans_a_thirty_second_of_its_power_of_two() {
        assert_eq!(bin_of(1 << 20), bin_of((1 << 20) + (1 << 15) - 1));
        assert_ne!(bin_of(1 << 20), bin_of((1 << 20) + (1 << 15)));
    }
}
