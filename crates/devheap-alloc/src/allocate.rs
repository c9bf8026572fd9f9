//! The slow path: allocations that are special, or that the warm path has no hole for.

use std::sync::Arc;

use crate::heap::Shared;
use crate::recovery::serve;
use crate::state::{Slot, Wanted};
use crate::tether::{Locked, Tether};
use crate::{InvalidRequest, Result};

/// Allocates a block for each length, one after the other, where the warm path could not.
pub(crate) fn allocate(
    shared: &Arc<Shared>,
    slot: Slot,
    lens: &[u64],
    wanted: &Wanted,
    mut hand_over: impl FnMut(Tether),
) -> Result<()> {
    shared.driver.ensure_alive()?;
    let last = lens.iter().rposition(|&len| len > 0);
    let size = lens[..last.unwrap_or(0)].iter().try_fold(last.map_or(0, |last| lens[last]), |size, len| {
        size.checked_add(len.checked_next_multiple_of(shared.settings.alignment)?)
    });
    let size = size.and_then(|size| size.checked_add(wanted.padding)).ok_or(InvalidRequest::SizeOverflow)?;
    let heap = Locked::new(shared)?;
    let request = heap.state.request(slot, lens.iter().sum(), size, wanted)?;
    serve(heap, last.map(|_| request), |heap, mut rest| {
        for (at, &len) in lens.iter().enumerate() {
            let lease = match &mut rest {
                Some(rest) if len > 0 && Some(at) != last => Some(heap.state.split(rest, len)),
                _ => rest.take_if(|_| len > 0),
            };
            lease.iter().for_each(|lease| heap.state.admit(lease, len, &request, wanted));
            hand_over(heap.tie(lease, len));
        }
    })
}

/// Makes a growable block `len` bytes long.
pub(crate) fn extend(shared: &Arc<Shared>, tether: &mut Tether, len: u64) -> Result<()> {
    shared.driver.ensure_alive()?;
    let heap = Locked::new(shared)?;
    let (lease, old_len) = (tether.lease().expect("an empty buffer is replaced, not extended"), tether.len());
    let request = heap.state.request_to_extend(lease, old_len, len);
    serve(heap, request, |heap, pages| heap.state.extend(lease, pages, old_len, len))?;
    tether.set_len(len);
    Ok(())
}
