//! A map from address to buffer that is quickest for buffers with short lives.

use devheap_alloc::Buffer;
use rustc_hash::FxHashMap;

const SLOT_BITS: u32 = 11;
const SLOTS: usize = 1 << SLOT_BITS;

/// A new buffer gets the one slot that its address hashes to, and sends whichever was there to a hash map. Most are
/// removed before that, with no probing.
pub(super) struct AddressMap {
    recent: Box<[Option<Buffer>; SLOTS]>,
    older: FxHashMap<u64, Buffer>,
}

impl Default for AddressMap {
    fn default() -> Self {
        let slots: Box<[_]> = (0..SLOTS).map(|_| None).collect();
        Self { recent: slots.try_into().expect("there are so many"), older: FxHashMap::default() }
    }
}

impl AddressMap {
    #[inline(always)]
    pub fn insert(&mut self, buffer: Buffer) {
        let slot = &mut self.recent[slot_of(buffer.address())];
        if slot.is_some() {
            move_out(slot, &mut self.older);
        }
        // The slot is empty, and forgetting spares the code that would drop a buffer.
        std::mem::forget(slot.replace(buffer));
    }

    #[inline(always)]
    pub fn remove(&mut self, address: u64) -> Option<Buffer> {
        let slot = &mut self.recent[slot_of(address)];
        slot.take_if(|buffer| buffer.address() == address).or_else(|| self.older.remove(&address))
    }

    pub fn get(&self, address: u64) -> Option<&Buffer> {
        let recent = self.recent[slot_of(address)].as_ref();
        recent.filter(|buffer| buffer.address() == address).or_else(|| self.older.get(&address))
    }

    pub fn addresses(&self) -> impl Iterator<Item = u64> {
        self.recent.iter().flatten().map(Buffer::address).chain(self.older.keys().copied())
    }

    /// How many places [`Self::addresses`] looks at.
    pub fn capacity(&self) -> usize {
        SLOTS + self.older.capacity()
    }
}

#[inline(never)]
fn move_out(slot: &mut Option<Buffer>, older: &mut FxHashMap<u64, Buffer>) {
    if let Some(buffer) = slot.take() {
        older.insert(buffer.address(), buffer);
    }
}

/// The multiplier is 2^64 over the golden ratio, which spreads addresses with any stride.
#[inline(always)]
fn slot_of(address: u64) -> usize {
    (address.wrapping_mul(0x9E37_79B9_7F4A_7C15) >> (u64::BITS - SLOT_BITS)) as usize
}
