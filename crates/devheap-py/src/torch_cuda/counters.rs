//! The figures behind `torch.cuda.memory_stats`.

use devheap::DriverEvent;

/// The longest buffer that PyTorch counts as small.
const SMALL: u64 = 1 << 20;

#[derive(Clone, Copy, Default)]
struct Figure {
    current: u64,
    peak: u64,
    added: u64,
    removed: u64,
}

impl Figure {
    fn add(&mut self, amount: u64) {
        self.current += amount;
        self.added += amount;
        self.peak = self.peak.max(self.current);
    }

    fn remove(&mut self, amount: u64) {
        self.current -= amount;
        self.removed += amount;
    }
}

/// Pieces of memory, and their bytes.
#[derive(Clone, Copy, Default)]
struct Tally {
    count: Figure,
    bytes: Figure,
}

impl Tally {
    fn add(&mut self, bytes: u64) {
        self.count.add(1);
        self.bytes.add(bytes);
    }

    fn remove(&mut self, bytes: u64) {
        self.count.remove(1);
        self.bytes.remove(bytes);
    }
}

#[derive(Clone, Copy, Default)]
pub struct Counters {
    live: Tally,
    small: Tally,
    large: Tally,
    reserved: Tally,
    pub out_of_memory_errors: u64,
    /// Times that an allocation was tried again after the memory of dead graphs was given back.
    pub retries: u64,
    pub device_synchronizations: u64,
}

impl Counters {
    pub fn add_buffer(&mut self, len: u64) {
        self.live.add(len);
        self.class_of(len).add(len);
    }

    pub fn remove_buffer(&mut self, len: u64) {
        self.live.remove(len);
        self.class_of(len).remove(len);
    }

    pub fn note(&mut self, event: DriverEvent) {
        match event {
            DriverEvent::Allocated { bytes } => self.reserved.add(bytes),
            DriverEvent::Released { bytes } => self.reserved.remove(bytes),
            _ => {}
        }
    }

    pub fn live_bytes(&self) -> u64 {
        self.live.bytes.current
    }

    pub fn reserved_bytes(&self) -> u64 {
        self.reserved.bytes.current
    }

    pub fn reset_peaks(&mut self) {
        self.figures().for_each(|(_, figure)| figure.peak = figure.current);
    }

    pub fn reset_totals(&mut self) {
        self.figures().for_each(|(_, figure)| (figure.added, figure.removed) = (0, 0));
        (self.out_of_memory_errors, self.retries, self.device_synchronizations) = (0, 0, 0);
    }

    /// Each figure's name, and its current value, its peak, and all that was added and removed.
    pub fn table(mut self) -> Vec<(&'static str, [u64; 4])> {
        self.figures().map(|(name, it)| (name, [it.current, it.peak, it.added, it.removed])).collect()
    }

    fn class_of(&mut self, len: u64) -> &mut Tally {
        if len <= SMALL { &mut self.small } else { &mut self.large }
    }

    fn figures(&mut self) -> impl Iterator<Item = (&'static str, &mut Figure)> {
        [
            ("live_count", &mut self.live.count),
            ("live_bytes", &mut self.live.bytes),
            ("small_count", &mut self.small.count),
            ("small_bytes", &mut self.small.bytes),
            ("large_count", &mut self.large.count),
            ("large_bytes", &mut self.large.bytes),
            ("reserved_count", &mut self.reserved.count),
            ("reserved_bytes", &mut self.reserved.bytes),
        ]
        .into_iter()
    }
}
