//! Copies in pieces that the runtime can take, and fills made of copies.

use std::sync::Mutex;
use std::{iter, slice};

use devheap_backend::internal::{ignore_poison, lock};
use devheap_backend::{PinnedRegion, Result, Span};

use crate::api::{CopyKind, Pointer};
use crate::memory;
use crate::runtime::{Runtime, call, clean_up};
use crate::stream::Stream;

/// A longer copy can fail, when its host pages are too scattered for the driver to list.
const LONGEST_COPY: u64 = 256 << 20;

/// How much of a fill comes from the host.
const SEED_LEN: u64 = 4 << 10;

#[derive(Clone, Copy, Debug)]
pub struct Transfer {
    pub kind: CopyKind,
    pub to: Pointer,
    pub from: Pointer,
    pub len: u64,
}

impl Transfer {
    fn pieces(self) -> impl Iterator<Item = Self> {
        (0..self.len).step_by(LONGEST_COPY as usize).map(move |offset| Self {
            kind: self.kind,
            to: self.to.plus(offset),
            from: self.from.plus(offset),
            len: LONGEST_COPY.min(self.len - offset),
        })
    }
}

/// Makes the transfers in order, behind the stream's work. It blocks unless the runtime can queue them, for
/// which their host side, if any, has to be pinned.
///
/// # Safety
///
/// Both sides of each stay valid until it has ended, and no unordered work conflicts with it.
pub unsafe fn run(
    runtime: &Runtime,
    stream: &Stream,
    is_pinned: bool,
    transfers: impl IntoIterator<Item = Transfer>,
) -> Result<()> {
    let _selected = runtime.select()?;
    let mut pieces = transfers.into_iter().flat_map(Transfer::pieces);
    match runtime.api().xpu_memcpy_async {
        Some(queue) if is_pinned && !stream.has_running_copies() => {
            pieces.try_for_each(|Transfer { kind, to, from, len }| {
                // SAFETY: the caller's promise.
                runtime.call("xpu_memcpy_async", |_| unsafe { queue(to, from, len, kind, stream.raw()) })
            })
        }
        _ => stream.in_turn(|| {
            pieces.try_for_each(|Transfer { kind, to, from, len }| {
                // SAFETY: the caller's promise.
                unsafe { call!(runtime, xpu_memcpy(to, from, len, kind)) }?;
                wait_until_landed(runtime, kind)
            })
        }),
    }
}

/// XRE5 is modelled on CUDA, whose blocking copy may return while its bytes are still on their way to the device,
/// on the default stream. Nothing says that XRE5's does not.
fn wait_until_landed(runtime: &Runtime, kind: CopyKind) -> Result<()> {
    if runtime.api().xpu_memcpy_async.is_none() || matches!(kind, CopyKind::Download) {
        return Ok(());
    }
    // SAFETY: null is the default stream, which always exists.
    runtime.wait("xpu_wait", |api| unsafe { (api.xpu_wait)(Pointer::default()) })
}

/// The transfers that fill `to`: the seed's upload, and then copies of all that is filled so far. A gibibyte
/// takes 20 calls, and only the seed crosses the link.
pub fn fill(to: Span, seed: Pointer) -> impl Iterator<Item = Transfer> {
    let start = Pointer::at(to.address);
    let upload = Transfer { kind: CopyKind::Upload, to: start, from: seed, len: SEED_LEN.min(to.len) };
    let filled = iter::successors(Some(SEED_LEN), |filled| filled.checked_mul(2));
    let doublings = filled.take_while(move |&filled| filled < to.len).map(move |filled| Transfer {
        kind: CopyKind::OnDevice,
        to: start.plus(filled),
        from: start,
        len: filled.min(to.len - filled),
    });
    iter::once(upload).chain(doublings)
}

/// A pinned run of each byte value, made at the first fill. It never changes, so any number of queued fills
/// can read it.
#[derive(Debug, Default)]
pub struct Seeds(Mutex<Option<PinnedRegion>>);

impl Seeds {
    pub fn get(&self, runtime: &Runtime, byte: u8) -> Result<Pointer> {
        runtime.ensure_alive()?;
        let mut slot = lock(&self.0);
        let seeds = match *slot {
            Some(seeds) => seeds,
            None => *slot.insert(Self::allocate(runtime)?),
        };
        Ok(Pointer(seeds.at(u64::from(byte) * SEED_LEN).start.cast()))
    }

    /// # Safety
    ///
    /// Every fill has ended.
    pub unsafe fn release(&mut self, runtime: &Runtime) {
        if let Some(seeds) = ignore_poison(self.0.get_mut()).take() {
            // SAFETY: the caller's promise.
            clean_up("free pinned XPU memory", || unsafe { memory::release_pinned(runtime, seeds) });
        }
    }

    fn allocate(runtime: &Runtime) -> Result<PinnedRegion> {
        let seeds = memory::allocate_pinned(runtime, 256 * SEED_LEN)?;
        // SAFETY: the memory is new and zeroed, and nothing else knows of it.
        let bytes = unsafe { slice::from_raw_parts_mut(seeds.start.as_ptr(), seeds.size as usize) };
        bytes.chunks_mut(SEED_LEN as usize).zip(0..=u8::MAX).for_each(|(seed, byte)| seed.fill(byte));
        Ok(seeds)
    }
}
