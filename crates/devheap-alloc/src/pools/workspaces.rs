//! Who has each byte of a workspace, or whose work may still touch it.
//!
//! To the arenas a workspace is one live block. Its parts have entries in the table of blocks, and nothing else,
//! until it is closed: then the block is cut up, and each part gets a piece of its own.

use std::collections::BTreeMap;

use slab::Slab;
use smallvec::SmallVec;

use crate::blocks::{Blocks, Details, EntryKey, LiveBlock};
use crate::space::Allocation;
use crate::streams::{Fences, Streams};
use crate::types::{InvalidRequest, Result};

const TILED: &str = "a workspace's intervals tile it";

#[derive(Clone, Copy, Debug)]
pub(crate) struct WorkspaceKey(usize);

#[derive(Clone, Copy, Debug)]
pub(crate) struct PartKey {
    entry: EntryKey,
    workspace: WorkspaceKey,
    offset: u64,
}

impl PartKey {
    #[inline]
    pub fn entry(self) -> EntryKey {
        self.entry
    }
}

#[derive(Clone, Debug)]
pub(crate) enum Tenant {
    Part {
        entry: EntryKey,
        len: u64,
    },
    /// The work of the parts that had these bytes.
    Former(Fences),
}

#[derive(Clone, Debug)]
struct Interval {
    end: u64,
    tenant: Tenant,
}

#[derive(Debug)]
struct Workspace {
    allocation: Allocation,
    len: u64,
    details: Details,
    /// By offset.
    intervals: BTreeMap<u64, Interval>,
}

/// A workspace that has to be cut up.
pub(crate) struct ClosedWorkspace {
    pub allocation: Allocation,
    pub len: u64,
    pub details: Details,
    /// The size and the tenant of each piece, in order.
    pub pieces: Vec<(u64, Tenant)>,
}

#[derive(Debug, Default)]
pub(crate) struct Workspaces {
    open: Slab<Workspace>,
    /// The blocks of the parts that have outlived their workspace.
    orphans: BTreeMap<EntryKey, Allocation>,
}

impl Workspaces {
    /// `former` is the work of those who had the block's bytes before.
    pub fn open(
        &mut self,
        allocation: Allocation,
        len: u64,
        details: Details,
        former: Fences,
    ) -> WorkspaceKey {
        let intervals = BTreeMap::from([(0, Interval { end: len, tenant: Tenant::Former(former) })]);
        WorkspaceKey(self.open.insert(Workspace { allocation, len, details, intervals }))
    }

    /// Makes a part, unless `len` is 0.
    pub fn place(
        &mut self,
        key: WorkspaceKey,
        (offset, len, alignment): (u64, u64, u64),
        streams: &Streams,
        blocks: &mut Blocks,
    ) -> Result<Option<PartKey>> {
        let (workspace, end) = (&mut self.open[key.0], offset.saturating_add(len));
        if end > workspace.len {
            return Err(InvalidRequest::OutOfBounds { start: offset, end, len: workspace.len }.into());
        } else if !offset.is_multiple_of(alignment) {
            return Err(InvalidRequest::Misaligned { offset, alignment }.into());
        } else if len == 0 {
            return Ok(None);
        }
        let (intervals, end) = (&mut workspace.intervals, end.next_multiple_of(alignment));

        let (mut former, mut covered, mut above) = (Fences::default(), SmallVec::<[u64; 8]>::new(), None);
        for (&start, interval) in intervals.range(..end).rev().take_while(|(_, it)| it.end > offset) {
            let Tenant::Former(fences) = &interval.tenant else {
                return Err(InvalidRequest::Occupied { offset: start.max(offset) }.into());
            };
            former.extend(fences.iter().filter(|&fence| !streams.has_passed(fence)));
            covered.push(start);
            if interval.end > end {
                above = Some(interval.clone());
            }
        }
        for start in covered {
            if start > offset {
                intervals.remove(&start);
            } else if start < offset {
                intervals.get_mut(&start).expect(TILED).end = offset;
            }
        }
        intervals.extend(above.map(|above| (end, above)));
        let entry = blocks.insert_live(LiveBlock::after(former.iter()));
        intervals.insert(offset, Interval { end, tenant: Tenant::Part { entry, len } });
        Ok(Some(PartKey { entry, workspace: key, offset }))
    }

    /// Ends a part. If it has outlived its workspace it has a block of its own, which the caller must free.
    pub fn remove(&mut self, part: PartKey, blocks: &mut Blocks) -> Option<Allocation> {
        if let Some(allocation) = self.orphans.remove(&part.entry) {
            return Some(allocation);
        }
        let interval = self.open[part.workspace.0].intervals.get_mut(&part.offset).expect(TILED);
        interval.tenant = Tenant::Former(blocks.remove_live(part.entry).fences());
        None
    }

    /// Neighbouring bytes that no part has are one piece.
    pub fn close(&mut self, key: WorkspaceKey) -> ClosedWorkspace {
        let Workspace { allocation, len, details, intervals } = self.open.remove(key.0);
        let mut pieces: Vec<(u64, Tenant)> = Vec::new();
        for (start, Interval { end, tenant }) in intervals {
            match (pieces.last_mut(), &tenant) {
                (Some((size, Tenant::Former(below))), Tenant::Former(fences)) => {
                    below.extend(fences.iter());
                    *size += end - start;
                }
                _ => pieces.push((end - start, tenant)),
            }
        }
        ClosedWorkspace { allocation, len, details, pieces }
    }

    /// Keeps the block of a part whose workspace is closed.
    pub fn adopt(&mut self, entry: EntryKey, allocation: Allocation) {
        self.orphans.insert(entry, allocation);
    }
}
