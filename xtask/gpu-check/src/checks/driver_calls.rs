//! The calls that take memory from a driver and give it back, one kind at a time, so that each can be watched.
//!
//! An error leaks what is held, in a process that is about to end.

use std::{fmt, mem};

use anyhow::{Context, Result, ensure};
use devheap::backend::{DeviceBackend, PageHandle, Region, Span, VirtualMemory};
use devheap::cuda::cudarc::driver::sys::{
    self, CUmemAccess_flags, CUmemAccessDesc, CUmemLocation, CUmemLocationType,
};

use super::room::as_cuda;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Call {
    Create,
    Map,
    /// Only on CUDA is this apart from mapping.
    SetAccess,
    Unmap,
    Release,
    AllocateSegment,
    ReleaseSegment,
}

impl fmt::Display for Call {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Create => "create",
            Self::Map => "map",
            Self::SetAccess => "set access",
            Self::Unmap => "unmap",
            Self::Release => "release",
            Self::AllocateSegment => "allocate a segment",
            Self::ReleaseSegment => "release a segment",
        })
    }
}

/// Is given all the calls of one kind for a batch, and makes them once.
pub type Watcher<'a> = dyn FnMut(Call, &mut dyn FnMut() -> Result<()>) -> Result<()> + 'a;

pub fn unwatched(_: Call, calls: &mut dyn FnMut() -> Result<()>) -> Result<()> {
    calls()
}

/// Allocates `count` segments of a size that the device allows, and releases them.
pub fn cycle_segments(device: &dyn DeviceBackend, size: u64, count: u64, watch: &mut Watcher) -> Result<()> {
    let info = device.info();
    ensure!(
        count <= info.max_segments
            && (1..=info.max_segment_size).contains(&size)
            && size.is_multiple_of(info.segment_granularity),
        "the device does not allow {count} segments of {size} bytes"
    );
    let mut segments = Vec::new();
    watch(Call::AllocateSegment, &mut || {
        for _ in 0..count {
            // SAFETY: the limits were just checked.
            segments.push(unsafe { device.allocate_segment(size) }?);
        }
        Ok(())
    })?;
    watch(Call::ReleaseSegment, &mut || {
        // SAFETY: no work knows of them.
        segments.drain(..).try_for_each(|segment| Ok(unsafe { device.release_segment(segment) }?))
    })
}

/// Batches of mapped pages, one after another in one range, as a heap has them.
pub struct PageStack<'a> {
    memory: &'a dyn VirtualMemory,
    /// On CUDA the backend maps and grants access in one method, so the driver is called here instead.
    cuda_access: Option<CUmemAccessDesc>,
    range: Region,
    batches: Vec<Batch>,
    top: u64,
}

struct Batch {
    at: Span,
    pages: Vec<PageHandle>,
    size: u64,
}

impl Batch {
    fn addresses(&self) -> impl Iterator<Item = u64> {
        (self.at.address..self.at.address + self.at.len).step_by(self.size as usize)
    }
}

impl<'a> PageStack<'a> {
    /// Reserves addresses for `bytes`, or as many as a range can have. None if the device has no virtual memory.
    /// The stack is used on this thread only.
    pub fn new(device: &'a dyn DeviceBackend, bytes: u64) -> Result<Option<Self>> {
        let Some(memory) = device.virtual_memory() else { return Ok(None) };
        let mut cuda_access = None;
        // If cudarc has loaded a toolkit's stub, only the backend can reach the driver.
        if let Some(Ok(context)) = as_cuda(device).map(|cuda| cuda.try_context()) {
            context.bind_to_thread()?;
            let fields = [CUmemLocationType::CU_MEM_LOCATION_TYPE_DEVICE as i32, context.ordinal() as i32];
            // SAFETY: a type and an ordinal, in every version of CUDA, though not under the same names.
            let location = unsafe { mem::transmute::<[i32; 2], CUmemLocation>(fields) };
            let flags = CUmemAccess_flags::CU_MEM_ACCESS_FLAGS_PROT_READWRITE;
            cuda_access = Some(CUmemAccessDesc { location, flags });
        }
        let size = bytes.max(1).next_multiple_of(memory.page_size()).min(memory.max_range_size());
        // SAFETY: the size is a whole number of pages, within the largest range.
        let range = unsafe { memory.reserve_range(size) }?;
        Ok(Some(Self { memory, cuda_access, range, batches: Vec::new(), top: 0 }))
    }

    pub fn memory(&self) -> &'a dyn VirtualMemory {
        self.memory
    }

    pub fn addresses_left(&self) -> u64 {
        self.range.size - self.top
    }

    pub fn pages(&self) -> u64 {
        self.batches.iter().map(|batch| batch.pages.len() as u64).sum()
    }

    /// Creates and maps `count` pages of `size` bytes. If one cannot be created, the stack is as it was.
    pub fn push(&mut self, size: u64, count: u64, watch: &mut Watcher) -> Result<Span> {
        let memory = self.memory;
        ensure!(
            size.is_multiple_of(memory.page_size())
                && size <= memory.max_page_size()
                && (1..=self.addresses_left()).contains(&(size * count)),
            "the device does not allow {count} more pages of {size} bytes"
        );
        let create = || match size == memory.page_size() {
            true => memory.allocate_page(),
            // SAFETY: the size was just checked.
            false => unsafe { memory.allocate_large_page(size) },
        };
        let mut pages = Vec::new();
        if let Err(error) = watch(Call::Create, &mut || {
            Ok((0..count).try_for_each(|_| create().map(|page| pages.push(page)))?)
        }) {
            // SAFETY: they were never mapped.
            pages.into_iter().try_for_each(|page| unsafe { memory.release_page(page) })?;
            return Err(error);
        }
        let batch = Batch { at: self.range.span(self.top, size * count), pages, size };
        let at = batch.at;
        match &self.cuda_access {
            // SAFETY: the pages are new, and fill a part of the range that has none.
            None => watch(Call::Map, &mut || Ok(unsafe { memory.map(at, &batch.pages) }?))?,
            Some(access) => {
                watch(Call::Map, &mut || {
                    batch.addresses().zip(&batch.pages).try_for_each(|(address, page)| {
                        // SAFETY: as above, and on CUDA a page's handle is the driver's own.
                        unsafe { sys::cuMemMap(address, size as usize, 0, page.0, 0) }
                            .result()
                            .context("cuMemMap")
                    })
                })?;
                watch(Call::SetAccess, &mut || {
                    // SAFETY: all of these addresses were just mapped.
                    unsafe { sys::cuMemSetAccess(at.address, at.len as usize, access, 1) }
                        .result()
                        .context("cuMemSetAccess")
                })?;
            }
        }
        self.top += at.len;
        self.batches.push(batch);
        Ok(at)
    }

    /// Unmaps and releases the last batch, and says whether there was one.
    ///
    /// # Safety
    ///
    /// No queued work may touch it.
    pub unsafe fn pop(&mut self, watch: &mut Watcher) -> Result<bool> {
        let (memory, Some(batch)) = (self.memory, self.batches.pop()) else { return Ok(false) };
        watch(Call::Unmap, &mut || match self.cuda_access {
            // SAFETY: `push` mapped exactly these pages there, and the caller promises the rest.
            None => Ok(unsafe { memory.unmap(batch.at, &batch.pages) }?),
            Some(_) => batch.addresses().try_for_each(|address| {
                // SAFETY: as above.
                unsafe { sys::cuMemUnmap(address, batch.size as usize) }.result().context("cuMemUnmap")
            }),
        })?;
        watch(Call::Release, &mut || {
            // SAFETY: the pages are unmapped.
            batch.pages.iter().try_for_each(|&page| Ok(unsafe { memory.release_page(page) }?))
        })?;
        self.top -= batch.at.len;
        Ok(true)
    }

    /// Takes `count` pages through their whole life.
    pub fn cycle(&mut self, size: u64, count: u64, watch: &mut Watcher) -> Result<()> {
        self.push(size, count, watch)?;
        // SAFETY: nobody has learnt where the pages are.
        unsafe { self.pop(watch) }.map(drop)
    }

    /// Gives everything back.
    ///
    /// # Safety
    ///
    /// No queued work may touch any page.
    pub unsafe fn release(mut self) -> Result<()> {
        // SAFETY: the caller's promise.
        while unsafe { self.pop(&mut unwatched) }? {}
        // SAFETY: nothing is mapped in it now.
        Ok(unsafe { self.memory.release_range(self.range) }?)
    }
}
