//! Random programs that capture, launch and drop graphs among other work, judged by the hazard checker.

use std::collections::{BTreeMap, BTreeSet};

use devheap::{
    AllocOptions, Buffer, Error, GraphPool, Reservation, Strategy, Stream, StreamOptions, Writable,
};
use fastrand::Rng;

use crate::graphs::{Captured, capture};
use crate::rig::{MIB, Rig, device};

/// Graphs that share a pool, and every buffer that any of them has used.
struct Family {
    pool: GraphPool,
    graphs: Vec<Captured>,
    buffers: BTreeSet<u64>,
    /// Every launch writes it, so that no two overlap.
    turn: Buffer,
}

struct Program<'a> {
    rig: &'a Rig,
    random: Rng,
    buffers: BTreeMap<u64, Buffer>,
    may_export: bool,
    /// Whether half of the streams keep their memory.
    has_keepers: bool,
    made: u64,
    launches: usize,
}

impl Program<'_> {
    /// Allocates, uses or drops a buffer that `is_allowed`, and tells which one it queued work on.
    fn work(&mut self, stream: &Stream, is_allowed: impl Fn(u64) -> bool) -> Option<u64> {
        let (device, action) = (&self.rig.device, self.random.u8(..10));
        let id = if action < 3 {
            let (scale, is_exportable) =
                (self.random.u32(..12), self.may_export && self.random.u8(..16) == 0);
            let len = self.random.u64(1..=(4 * MIB) >> scale);
            match stream.alloc_with(len, &AllocOptions::new().exportable(is_exportable)) {
                Err(Error::OutOfMemory(_)) => return None,
                buffer => self.buffers.insert(self.made, buffer.unwrap()),
            };
            self.made += 1;
            self.made - 1
        } else {
            let allowed: Vec<_> = self.buffers.keys().copied().filter(|&id| is_allowed(id)).collect();
            self.random.choice(allowed)?
        };
        let buffer = self.buffers.get_mut(&id).unwrap();
        match action {
            ..5 => stream
                .submit(&[], &mut [buffer], |job| device.launch(job.stream(), &[], job.writes()))
                .unwrap(),
            5..7 => self.rig.read(stream, buffer),
            _ => drop(self.buffers.remove(&id)),
        }
        Some(id)
    }

    /// The first stream captures, the second may join it, and the third does real work meanwhile.
    fn capture(&mut self, [origin, fork, outside]: &[Stream; 3], family: &mut Family) {
        let (graph, ()) = capture(self.rig, origin, &family.pool, |capture| {
            let (fork_at, first_new) = (self.random.usize(..40), self.made);
            for step in 0..30 {
                if step == fork_at {
                    // SAFETY: the driver's capture has begun, and the stream is joined back below.
                    unsafe { capture.join(fork) }.unwrap();
                }
                match self.random.u8(..3) {
                    0 => drop(self.work(outside, |id| id < first_new)),
                    1 if step >= fork_at => family.buffers.extend(self.work(fork, |_| true)),
                    _ => family.buffers.extend(self.work(origin, |_| true)),
                }
            }
            if fork_at < 30 {
                origin.wait_for(fork).unwrap();
            }
        });
        // Buffers that were dropped meanwhile can no longer be declared.
        [fork, outside].into_iter().for_each(|stream| origin.wait_for(stream).unwrap());
        family.graphs.push(graph);
        self.launch(origin, family, family.graphs.len() - 1);
    }

    fn launch(&mut self, stream: &Stream, family: &mut Family, graph: usize) {
        let used = self.buffers.iter_mut().filter(|(id, _)| family.buffers.contains(id));
        let mut writes: Vec<_> = used
            .map(|(_, buffer)| buffer)
            .chain([&mut family.turn])
            .map(|it| it as &mut dyn Writable)
            .collect();
        let work = &family.graphs[graph].work;
        stream.submit(&[], &mut writes, |job| self.rig.device.launch_graph(job.stream(), work)).unwrap();
        self.launches += 1;
    }

    fn new_stream(&mut self) -> Stream {
        let keeps = self.has_keepers && self.random.bool();
        self.rig.stream_with(StreamOptions::new().may_block(keeps).keeps_its_memory(keeps)).unwrap()
    }

    fn run(&mut self) {
        let (mut streams, mut family) = ([(); 3].map(|()| self.new_stream()), None::<Family>);
        for _ in 0..300 {
            self.random.shuffle(&mut streams);
            (0..self.random.u8(..8)).for_each(|_| self.rig.device.advance());
            match (self.random.u8(..40), &mut family) {
                (0, _) => family = None,
                (1, _) => drop(self.rig.trim().unwrap()),
                (2..6, None) => {
                    let (pool, Ok(turn)) = (self.rig.graph_pool().unwrap(), streams[0].alloc(1)) else {
                        continue;
                    };
                    if self.random.bool() {
                        assert!(matches!(pool.reserve(8 * MIB), Ok(()) | Err(Error::OutOfMemory(_))));
                    }
                    self.capture(
                        &streams,
                        family.insert(Family { pool, graphs: vec![], buffers: BTreeSet::new(), turn }),
                    );
                }
                (2..4, Some(family)) => self.capture(&streams, family),
                (4..10, Some(family)) => {
                    streams[1..].iter().for_each(|other| streams[0].wait_for(other).unwrap());
                    let graph = self.random.usize(..family.graphs.len());
                    self.launch(&streams[0], family, graph);
                }
                (10, _) => {
                    // Launches are ordered behind the program's streams, so one of those takes over its work.
                    streams[1].wait_for(&streams[0]).unwrap();
                    streams[0] = self.new_stream();
                }
                _ => drop(self.work(&streams[0], |_| true)),
            }
            self.rig.check().unwrap();
        }
    }
}

#[test]
fn random_captures_meet_no_hazard_and_leave_no_memory_behind() {
    let strategies = [Strategy::Grow, Strategy::Fixed(Reservation::Bytes(48 * MIB)), Strategy::PassThrough];
    for seed in 0..48 {
        let strategy = strategies[seed as usize % 3];
        let is_fixed = matches!(strategy, Strategy::Fixed(_));
        let device = device().contents(false).reorder(seed).virtual_memory(is_fixed || seed % 2 == 0);
        let rig = Rig::with(device, |heap| heap.budget(48 * MIB).strategy(strategy));
        let mut program = Program {
            rig: &rig,
            random: Rng::with_seed(seed),
            buffers: BTreeMap::new(),
            may_export: !is_fixed,
            has_keepers: seed % 4 > 1,
            made: 0,
            launches: 0,
        };
        program.run();
        assert!(program.launches > 0);
        drop(program);
        assert_eq!(rig.device.hazards(), [], "seed {seed}");
        let whole = rig.stream().unwrap().alloc(48 * MIB);
        assert!(whole.is_ok(), "seed {seed}: {whole:?}");
    }
}
