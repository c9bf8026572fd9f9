//! The least memory in which a job can run, whatever its allocator.

use std::collections::HashMap;

use devheap_trace::{Call, History, Row};

use super::rows::{RowInJob, rows};

#[derive(Clone, Copy, Debug, Default)]
pub(super) struct Need {
    /// The peak of the live blocks, with each graph's pool counted at the most that it has held.
    pub(super) served_bytes: u64,
    /// The same, had the requests that failed been served too.
    pub(super) bytes: u64,
    /// Whether the job may need more than the file shows, because it was cut short or partly recorded, and not less.
    pub(super) is_lower_bound: bool,
}

impl Need {
    pub(super) fn of(history: &History) -> Self {
        let mut held = Held { blocks: vec![(0, None); history.trace.slots()], ..Held::default() };
        let (mut served, mut all) = (0, 0);
        for row in rows(history) {
            let failed = held.follow(row);
            (served, all) = (held.bytes.max(served), (held.bytes + failed).max(all));
        }
        let [served_bytes, bytes] = [served, all].map(|bytes| u64::try_from(bytes).unwrap_or(u64::MAX));
        let is_partial = history.recorded.as_ref().is_some_and(|it| it.is_partial);
        let may_be_less =
            history.recorded.as_ref().is_some_and(|it| it.lacks_frees || it.has_pools_from_before());
        Self { served_bytes, bytes, is_lower_bound: (history.trace.ooms() > 0 || is_partial) && !may_be_less }
    }

    /// What goes before a figure that follows from the need.
    pub(super) fn at_least(self) -> &'static str {
        if self.is_lower_bound { "at least " } else { "" }
    }
}

/// The memory that no allocator could lend to another request.
#[derive(Default)]
struct Held {
    bytes: u128,
    /// By slot, a block's size and its place in `unused`, if it has a pool.
    blocks: Vec<(u128, Option<usize>)>,
    /// For each pool that there has been, what it keeps and no block has. `None` once it is released.
    unused: Vec<Option<u128>>,
    /// By its number, each present pool's place in `unused`.
    pools: HashMap<u32, usize>,
}

impl Held {
    /// Returns how much more the row would have taken, if it is a request that failed.
    fn follow(&mut self, row: RowInJob) -> u128 {
        for call in row.calls() {
            match call {
                Call::ReservePool { pool, bytes } => {
                    let place = self.place_of(pool);
                    self.unused[place] = Some(bytes.into());
                    self.bytes += u128::from(bytes);
                }
                Call::ReleasePool { pool } => {
                    self.bytes -=
                        self.pools.remove(&pool).and_then(|place| self.unused[place].take()).unwrap_or(0);
                }
                _ => {}
            }
        }
        let pool = row.pool.map(|pool| self.place_of(pool));
        match row.row {
            Row::Alloc { slot, size, .. } => {
                let size = u128::from(size);
                let reused = self.unused_in(pool).map_or(0, |unused| {
                    let reused = size.min(*unused);
                    *unused -= reused;
                    reused
                });
                self.bytes += size - reused;
                self.blocks[slot as usize] = (size, pool);
            }
            Row::Free { slot } => {
                let (size, pool) = self.blocks[slot as usize];
                match self.unused_in(pool) {
                    Some(unused) => *unused += size,
                    None => self.bytes -= size,
                }
            }
            Row::Oom { size, .. } => {
                return u128::from(size).saturating_sub(self.unused_in(pool).map_or(0, |unused| *unused));
            }
            Row::Record { .. } | Row::Step => {}
        }
        0
    }

    fn place_of(&mut self, pool: u32) -> usize {
        *self.pools.entry(pool).or_insert_with(|| {
            self.unused.push(Some(0));
            self.unused.len() - 1
        })
    }

    fn unused_in(&mut self, place: Option<usize>) -> Option<&mut u128> {
        self.unused[place?].as_mut()
    }
}
