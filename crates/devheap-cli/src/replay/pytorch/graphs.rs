//! A snapshot's private pools, and the captures into them.

use std::collections::hash_map::{Entry, HashMap};

use devheap::{Capture, GraphPool, Result, Stream};

use crate::replay::rig::Rig;

pub(crate) struct Graphs<'a> {
    rig: &'a Rig,
    underway: Option<Underway<'a>>,
    pools: HashMap<u32, GraphPool>,
}

struct Underway<'a> {
    capture: Capture,
    streams: Vec<&'a Stream>,
}

impl<'a> Graphs<'a> {
    pub(crate) fn new(rig: &'a Rig) -> Self {
        Self { rig, underway: None, pools: HashMap::new() }
    }

    /// Sends the stream's requests to the pool, until the capture ends. One that is under way must be the pool's.
    pub(crate) fn capture(&mut self, pool: u32, stream: &'a Stream) -> Result<()> {
        match &mut self.underway {
            Some(Underway { streams, .. }) if streams.iter().any(|it| it.id() == stream.id()) => {}
            Some(Underway { capture, streams }) => {
                // SAFETY: as below, and every request comes here first.
                unsafe { capture.note_joined(stream) }?;
                streams.push(stream);
            }
            None => {
                // SAFETY: the replay's work runs at once, which stands for the graph's only launch. Until the capture
                // ends the heap gives a freed block only to the same stream, and `end_capture` waits for that work.
                let capture = unsafe { stream.begin_capture(self.pool(pool)?) }?;
                self.underway = Some(Underway { capture, streams: vec![stream] });
            }
        }
        Ok(())
    }

    pub(crate) fn end_capture(&mut self) -> Result<()> {
        let Some(underway) = self.underway.take() else { return Ok(()) };
        for stream in &underway.streams {
            // SAFETY: the stream is this backend's, and lives as long as the rig.
            unsafe { self.rig.backend().synchronize(stream.handle()) }?;
        }
        Ok(())
    }

    pub(crate) fn reserve(&mut self, pool: u32, bytes: u64) -> Result<()> {
        self.pool(pool)?.reserve(bytes)
    }

    pub(crate) fn release(&mut self, pool: u32) {
        self.pools.remove(&pool);
    }

    fn pool(&mut self, number: u32) -> Result<&GraphPool> {
        Ok(match self.pools.entry(number) {
            Entry::Occupied(known) => known.into_mut(),
            Entry::Vacant(place) => place.insert(self.rig.heap.graph_pool()?),
        })
    }
}
