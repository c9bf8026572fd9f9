//! The heaps that serve this process, and their recording.

use std::path::PathBuf;
use std::sync::{Arc, LazyLock};

use devheap::Heap;
use devheap::backend::internal::{Guard, HeldAcrossFork, Lock, LockRank, hold_across_fork};

use crate::recording::Recorder;

#[derive(Default)]
struct Installed {
    heaps: Vec<(String, Heap)>,
    recorder: Option<Recorder>,
}

struct ForkSafe(Lock<Installed>);

static INSTALLED: LazyLock<Arc<ForkSafe>> = LazyLock::new(|| {
    let installed = Arc::new(ForkSafe(Lock::new(Installed::default())));
    hold_across_fork(LockRank::Table, Arc::downgrade(&installed) as _);
    installed
});

fn lock() -> Guard<'static, Installed> {
    INSTALLED.0.lock()
}

/// Called at import, under the GIL, so that no fork finds the list half made.
pub fn prepare() {
    LazyLock::force(&INSTALLED);
}

/// Adds a heap under its device's name, such as `cuda:0`. Any thread may call it, without the GIL.
pub fn add(name: &str, heap: &Heap) {
    let mut installed = lock();
    installed.heaps.push((name.into(), heap.clone()));
    if let Some(recorder) = &mut installed.recorder {
        recorder.attach(name, heap);
    }
}

/// Every heap and its name, oldest first.
pub fn heaps() -> Vec<(String, Heap)> {
    lock().heaps.clone()
}

/// Records every heap, present and future. Fails with the file of a recording that is under way.
pub fn start_recording(mut recorder: Recorder) -> Result<(), PathBuf> {
    let mut installed = lock();
    if let Some(other) = &installed.recorder {
        return Err(other.path().into());
    }
    installed.heaps.iter().for_each(|(name, heap)| recorder.attach(name, heap));
    installed.recorder = Some(recorder);
    Ok(())
}

/// Takes out the recorder, unless it was a parent process's.
pub fn take_recorder() -> Option<Recorder> {
    lock().recorder.take()
}

impl HeldAcrossFork for ForkSafe {
    fn hold(&self) {
        std::mem::forget(self.0.lock());
    }

    unsafe fn release(&self, is_child: bool) {
        // SAFETY: `hold` forgot its guard.
        unsafe { self.0.force_unlock() };
        if is_child {
            let mut installed = self.0.lock();
            // The files are the parent's to finish.
            std::mem::forget(installed.recorder.take());
            installed.heaps.retain(|(_, heap)| heap.backend().info().survives_fork);
        }
    }
}
