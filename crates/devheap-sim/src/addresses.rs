use std::collections::{BTreeMap, BTreeSet};

/// The lowest device address. Every page size divides it.
pub(crate) const FIRST_ADDRESS: u64 = 1 << 40;

/// The device addresses that no region has. Released ones are issued again at once, as by a driver.
#[derive(Debug)]
pub(crate) struct Addresses {
    sizes_by_start: BTreeMap<u64, u64>,
    by_size: BTreeSet<(u64, u64)>,
    /// How many more may be issued.
    allowed: u64,
}

impl Addresses {
    pub fn new(allowed: u64) -> Self {
        let mut addresses = Self { sizes_by_start: BTreeMap::new(), by_size: BTreeSet::new(), allowed };
        addresses.insert(FIRST_ADDRESS, 1 << 63);
        addresses
    }

    pub fn take(&mut self, size: u64) -> Option<u64> {
        let &(hole, start) = self.by_size.range((size, 0)..).next()?;
        self.allowed = self.allowed.checked_sub(size)?;
        self.remove(start, hole);
        if hole > size {
            self.insert(start + size, hole - size);
        }
        Some(start)
    }

    pub fn give_back(&mut self, mut start: u64, mut size: u64) {
        self.allowed += size;
        if let Some(&after) = self.sizes_by_start.get(&(start + size)) {
            self.remove(start + size, after);
            size += after;
        }
        if let Some((&before, &hole)) = self.sizes_by_start.range(..start).next_back()
            && before + hole == start
        {
            self.remove(before, hole);
            (start, size) = (before, size + hole);
        }
        self.insert(start, size);
    }

    fn insert(&mut self, start: u64, size: u64) {
        self.sizes_by_start.insert(start, size);
        self.by_size.insert((size, start));
    }

    fn remove(&mut self, start: u64, size: u64) {
        self.sizes_by_start.remove(&start);
        self.by_size.remove(&(size, start));
    }
}
