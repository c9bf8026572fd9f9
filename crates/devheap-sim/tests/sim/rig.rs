use std::ops::Deref;
use std::sync::Arc;

use devheap_backend::{
    DeviceBackend, HostSpan, MarkerHandle, PageHandle, Priority, Region, Span, StreamHandle, VirtualMemory,
};
use devheap_sim::{HazardKind, SimDevice, SimDeviceBuilder};

pub const PAGE: u64 = 2 << 20;

/// A device with two streams and a segment of two pages.
pub struct Rig {
    pub device: Arc<SimDevice>,
    pub a: StreamHandle,
    pub b: StreamHandle,
    pub segment: Region,
}

impl Deref for Rig {
    type Target = SimDevice;

    fn deref(&self) -> &SimDevice {
        &self.device
    }
}

impl Rig {
    pub fn new() -> Self {
        Self::on(SimDevice::builder())
    }

    pub fn on(builder: SimDeviceBuilder) -> Self {
        let device = builder.build();
        let [a, b] = [(); 2].map(|()| device.create_stream(Priority::Normal).unwrap());
        let segment = unsafe { device.allocate_segment(2 * PAGE) }.unwrap();
        Self { device, a, b, segment }
    }

    pub fn block(&self) -> Span {
        self.segment.span(0, 4096)
    }

    pub fn stream(&self) -> StreamHandle {
        self.create_stream(Priority::Normal).unwrap()
    }

    /// A range of four pages, with the first two mapped.
    pub fn range(&self) -> (Region, [PageHandle; 2]) {
        let range = unsafe { self.reserve_range(4 * PAGE) }.unwrap();
        let pages = [(); 2].map(|()| self.allocate_page().unwrap());
        unsafe { self.map(range.span(0, 2 * PAGE), &pages) }.unwrap();
        (range, pages)
    }

    pub fn read(&self, stream: StreamHandle, span: Span) {
        self.launch(stream, &[span], &[]);
    }

    pub fn write(&self, stream: StreamHandle, span: Span) {
        self.launch(stream, &[], &[span]);
    }

    pub fn mark(&self, stream: StreamHandle) -> MarkerHandle {
        unsafe { self.record_marker(stream) }.unwrap()
    }

    pub fn passed(&self, marker: MarkerHandle) -> bool {
        unsafe { self.has_passed(marker) }.unwrap()
    }

    pub fn sync(&self, stream: StreamHandle) {
        unsafe { self.synchronize(stream) }.unwrap();
    }

    /// Makes `later` wait for all work on `earlier` so far.
    pub fn order(&self, earlier: StreamHandle, later: StreamHandle) {
        let marker = self.mark(earlier);
        unsafe { self.wait_on_stream(later, marker) }.unwrap();
        unsafe { self.release_marker(marker) }.unwrap();
    }

    pub fn tick(&self, ticks: u64) {
        (0..ticks).for_each(|_| self.advance());
    }

    pub fn fetch(&self, stream: StreamHandle, span: Span) -> Vec<u8> {
        let mut bytes = vec![0; span.len as usize];
        unsafe { self.download(stream, pageable(&mut bytes), span) }.unwrap();
        self.sync(stream);
        bytes
    }

    pub fn kinds(&self) -> Vec<HazardKind> {
        self.hazards().iter().map(|hazard| hazard.kind).collect()
    }
}

pub fn pageable(bytes: &mut [u8]) -> HostSpan {
    HostSpan { start: bytes.as_mut_ptr(), pinned: None }
}

/// Runs a story twice: without its ordering step it must give `expected`, and with it no hazard.
#[track_caller]
pub fn twins(expected: &[HazardKind], story: impl Fn(&Rig, bool)) {
    let (planted, ordered) = (Rig::new(), Rig::new());
    story(&planted, false);
    assert_eq!(planted.kinds(), expected, "{:#?}", planted.hazards());
    story(&ordered, true);
    assert_eq!(ordered.hazards(), []);
}
