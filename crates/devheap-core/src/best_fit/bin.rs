//! Size bins: 32 to each power of two, so the sizes in one bin differ by less than 3.2%.

const SLOT_BITS: u32 = 5;
pub(super) const SLOTS: usize = 1 << SLOT_BITS;
pub(super) const LEVELS: usize = 64;

/// Bins rise with size.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct Bin {
    pub level: usize,
    pub slot: usize,
}

impl Bin {
    #[inline]
    pub fn of(size: u64) -> Self {
        let top_bit = (size | SLOTS as u64).ilog2();
        let index =
            (((top_bit - SLOT_BITS) as usize) << SLOT_BITS) + (size >> (top_bit - SLOT_BITS)) as usize;
        Self { level: (index >> SLOT_BITS) % LEVELS, slot: index % SLOTS }
    }
}

/// The bits of a size that its bin leaves open, most significant first: its way down the bin's trie.
#[derive(Clone, Copy)]
pub(super) struct Path(u64);

impl Path {
    #[inline]
    pub fn of(size: u64) -> Self {
        Self(size << (size | SLOTS as u64).leading_zeros() << (SLOT_BITS + 1))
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
        let key = |size| (Bin::of(size), Path::of(size).0);
        for pair in sizes.windows(2) {
            assert!(key(pair[0]) < key(pair[1]), "{pair:?}");
        }
    }

    #[test]
    fn a_bin_spans_a_thirty_second_of_its_power_of_two() {
        assert_eq!(Bin::of(1 << 20), Bin::of((1 << 20) + (1 << 15) - 1));
        assert_ne!(Bin::of(1 << 20), Bin::of((1 << 20) + (1 << 15)));
    }
}
