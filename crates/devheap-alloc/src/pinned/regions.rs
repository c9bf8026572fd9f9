//! Best fit over pinned regions. It makes no driver call.

use devheap_backend::{HostSpan, PinnedRegion};
use devheap_core::{BestFit, Block, Class};

/// Every offset and size is a multiple of this. No Vulkan device has larger non-coherent atoms, so flushing or
/// invalidating one block never touches another.
pub(super) const ALIGNMENT: u64 = 256;

/// Small blocks have regions of their own, so that one of them does not keep gigabytes pinned.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Kind {
    Small,
    Large,
}

impl Kind {
    pub fn of(size: u64) -> Self {
        if size <= 1 << 20 { Self::Small } else { Self::Large }
    }

    pub fn other(self) -> Self {
        match self {
            Self::Small => Self::Large,
            Self::Large => Self::Small,
        }
    }
}

/// Bytes of a region. Dropping it leaks them, and their region with them.
#[derive(Debug)]
pub(super) struct PinnedBlock {
    pub span: HostSpan,
    /// The bytes asked for, without padding.
    pub len: u64,
    kind: Kind,
    place: Block,
}

/// All the regions of one pool.
#[derive(Debug, Default)]
pub(super) struct Regions([OfKind; 2]);

#[derive(Debug, Default)]
struct OfKind {
    fit: BestFit,
    /// By range.
    regions: Vec<Option<PinnedRegion>>,
}

impl Regions {
    pub fn reserved_bytes(&self) -> u64 {
        self.0.iter().map(|of_kind| of_kind.fit.total_bytes()).sum()
    }

    /// The bytes in blocks, with their padding.
    pub fn used_bytes(&self) -> u64 {
        self.0.iter().map(|of_kind| of_kind.fit.used_bytes()).sum()
    }

    /// Adds a region that has at least `size` bytes.
    pub fn add(&mut self, kind: Kind, region: PinnedRegion, size: u64) {
        let OfKind { fit, regions } = &mut self.0[kind as usize];
        let range = fit.add_range(0, size).expect("regions are not empty, and fit the address space").index();
        regions.resize(regions.len().max(range + 1), None);
        regions[range] = Some(region);
    }

    /// Takes `len` bytes, at most `isize::MAX`, from the regions of one kind.
    pub fn take(&mut self, kind: Kind, len: u64) -> Option<PinnedBlock> {
        let OfKind { fit, regions } = &mut self.0[kind as usize];
        let place = fit.allocate(len.next_multiple_of(ALIGNMENT)).ok()?;
        let region = fit.extent(place.id()).and_then(|extent| regions[extent.range.index()]);
        let span = region.expect("every range has its region").at(place.offset());
        Some(PinnedBlock { span, len, kind, place })
    }

    /// Frees a block that no copy can touch any more.
    pub fn free(&mut self, block: PinnedBlock) {
        let freed = self.0[block.kind as usize].fit.free(block.place);
        debug_assert_eq!(freed, Ok(()));
    }

    /// Takes out the regions that have no block.
    pub fn remove_idle(&mut self) -> Vec<PinnedRegion> {
        let mut idle = Vec::new();
        for OfKind { fit, regions } in &mut self.0 {
            let leading: Vec<_> = fit.holes(Class::default(), 1).filter(|hole| hole.offset == 0).collect();
            let whole = leading.into_iter().filter(|hole| fit.remove_range_of(hole.id).is_ok());
            idle.extend(whole.filter_map(|hole| regions[hole.range.index()].take()));
        }
        idle
    }
}
