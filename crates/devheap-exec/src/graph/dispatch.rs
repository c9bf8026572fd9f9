//! One run of a program.

use std::collections::{BTreeMap, HashMap};
use std::panic::resume_unwind;
use std::thread::{self, Scope, ScopedJoinHandle};

use devheap_alloc::{Marker, Ticket};

use super::failure::{guarded, named};
use super::host::HostRun;
use super::op::{HostWork, Work};
use super::program::{Program, Task};
use crate::runtime::{Runtime, Slot, Uses, keep};
use crate::{Result, RunningOp};

/// Dispatches every task, or stops at the first that fails. Host work has ended when this returns.
pub(super) fn run(
    runtime: &Runtime,
    program: &Program,
    works: &mut [Work<'_>],
    markers: &mut [Option<Marker>],
) -> Result<()> {
    thread::scope(|scope| {
        let (threads, borrowers) = Default::default();
        let mut run = Run { runtime, program, markers, scope, threads, borrowers };
        for (place, work) in works.iter_mut().enumerate() {
            run.dispatch(place, work).map_err(|error| named(&program.tasks[place], error))?;
        }
        while let Some(&place) = run.threads.keys().next() {
            run.join(place)?;
        }
        Ok(())
    })
}

struct Run<'scope, 'env> {
    runtime: &'env Runtime,
    program: &'env Program,
    /// By task, behind its latest run.
    markers: &'env mut [Option<Marker>],
    scope: &'scope Scope<'scope, 'env>,
    /// By task, the host work that has not been joined.
    threads: BTreeMap<usize, ScopedJoinHandle<'scope, Result<()>>>,
    /// Which of those tasks took each host tensor last.
    borrowers: HashMap<Slot, usize>,
}

impl<'env> Run<'_, 'env> {
    fn dispatch(&mut self, place: usize, work: &'env mut Work<'_>) -> Result<()> {
        let task = &self.program.tasks[place];
        if !self.threads.is_empty() {
            task.joins.iter().try_for_each(|&other| self.join(other))?;
            // A thread has its tensors to itself, even those that it only reads.
            for slot in task.reads.iter().chain(&task.writes) {
                self.borrowers.remove(slot).map_or(Ok(()), |other| self.join(other))?;
            }
        }
        match work {
            Work::Host(work) => return self.dispatch_to_host(place, work),
            Work::Device(work) => {
                self.dispatch_to_device(place, &task.reads, &task.writes, |op| guarded(task, || work(op)))
            }
            Work::Upload => self.copy(place, &[], &task.writes, task.reads[0], |op, host, kept| {
                keep(kept, op.stream().upload(&mut op.write(0)?, host))
            }),
            Work::Download => self.copy(place, &task.reads, &[], task.writes[0], |op, host, kept| {
                keep(kept, op.stream().download(&op.read(0)?, host))
            }),
        }?;
        release(self.runtime, task);
        Ok(())
    }

    fn dispatch_to_device(
        &mut self,
        place: usize,
        reads: &[Slot],
        writes: &[Slot],
        queue: impl FnOnce(&mut RunningOp<'_>) -> Result<()>,
    ) -> Result<()> {
        let task = &self.program.tasks[place];
        let stream = &self.program.streams[task.stream.expect("device work has a stream")];
        self.awaited(task).try_for_each(|marker| stream.wait_for_marker(marker))?;
        let uses = Uses { index: task.index, name: &task.name, reads, writes };
        queue(&mut self.runtime.begin_op(stream, uses, &task.shape_only_lens, Some(place))?)?;
        if task.is_awaited {
            self.markers[place] = Some(stream.mark()?);
        }
        if task.is_synchronous {
            guarded(task, || Ok(stream.synchronize()?))?;
        }
        Ok(())
    }

    fn copy(
        &mut self,
        place: usize,
        reads: &[Slot],
        writes: &[Slot],
        host: Slot,
        queue: impl FnOnce(&mut RunningOp<'_>, Ticket, &mut Option<Ticket>) -> Result<()>,
    ) -> Result<()> {
        let runtime = self.runtime;
        self.dispatch_to_device(place, reads, writes, |op| {
            let (ticket, mut kept) = (runtime.lock().store.take_host(host)?, None);
            let outcome = queue(op, ticket, &mut kept);
            runtime.lock().store.put_host(host, kept);
            outcome
        })
    }

    fn dispatch_to_host(&mut self, place: usize, work: &'env mut HostWork<'_>) -> Result<()> {
        let (runtime, task) = (self.runtime, &self.program.tasks[place]);
        runtime.lock().advance(Some(place))?;
        let host = HostRun::new(runtime, task, self.awaited(task).cloned().collect())?;
        let run = move || host.run(work).map(|()| release(runtime, task)).map_err(|error| named(task, error));
        if task.is_synchronous {
            return run();
        }
        let thread = thread::Builder::new().spawn_scoped(self.scope, run);
        self.threads.insert(place, guarded(task, || Ok(thread?))?);
        self.borrowers.extend(task.reads.iter().chain(&task.writes).map(|&slot| (slot, place)));
        Ok(())
    }

    fn awaited(&self, task: &Task) -> impl Iterator<Item = &Marker> {
        task.waits.iter().filter_map(|&other| self.markers[other].as_ref())
    }

    fn join(&mut self, place: usize) -> Result<()> {
        let thread = self.threads.remove(&place);
        thread.map_or(Ok(()), |thread| thread.join().unwrap_or_else(|panic| resume_unwind(panic)))
    }
}

fn release(runtime: &Runtime, task: &Task) {
    if !task.releases.is_empty() {
        let store = &mut runtime.lock().store;
        task.releases.iter().for_each(|&slot| store.release(slot));
    }
}
