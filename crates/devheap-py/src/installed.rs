//! The heaps that serve this process, and their recording.

use std::path::PathBuf;
use std::sync::LazyLock;

use devheap::Heap;
use devheap::backend::internal::ForkSafeLock;

use crate::recording::Recorder;

#[derive(Default)]
struct Installed {
    heaps: Vec<(String, Heap)>,
    recorder: Option<Recorder>,
}

impl Installed {
    fn go_on_in_child(&mut self) {
        // The files are the parent's to finish.
        std::mem::forget(self.recorder.take());
        self.heaps.retain(|(_, heap)| heap.backend().info().survives_fork);
    }
}

static INSTALLED: LazyLock<ForkSafeLock<Installed>> =
    LazyLock::new(|| ForkSafeLock::new(Installed::default(), Installed::go_on_in_child));

/// Called at import, under the GIL, so that no fork finds the list half made.
pub fn prepare() {
    LazyLock::force(&INSTALLED);
}

/// Adds a heap under its device's name, such as `cuda:0`. Any thread may call it, without the GIL.
pub fn add(name: &str, heap: &Heap) {
    let mut installed = INSTALLED.lock();
    installed.heaps.push((name.into(), heap.clone()));
    if let Some(recorder) = &mut installed.recorder {
        recorder.attach(name, heap);
    }
}

/// Every heap and its name, oldest first.
pub fn heaps() -> Vec<(String, Heap)> {
    INSTALLED.lock().heaps.clone()
}

/// Records every heap, present and future. Fails with the file of a recording that is under way.
pub fn start_recording(mut recorder: Recorder) -> Result<(), PathBuf> {
    let mut installed = INSTALLED.lock();
    if let Some(other) = &installed.recorder {
        return Err(other.path().into());
    }
    installed.heaps.iter().for_each(|(name, heap)| recorder.attach(name, heap));
    installed.recorder = Some(recorder);
    Ok(())
}

/// Takes out the recorder, unless it was a parent process's.
pub fn take_recorder() -> Option<Recorder> {
    INSTALLED.lock().recorder.take()
}
