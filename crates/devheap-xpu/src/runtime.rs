//! The one door to the runtime. It selects the device, and shuts for good after a fatal error or a fork.

use std::ffi::c_int;
use std::sync::OnceLock;
use std::time::{Duration, Instant};

use devheap_backend::internal::retry_once;
use devheap_backend::{BackendError, ForkWatch, Result};

use crate::api::Api;
use crate::code::{Code, Failure, Kind};

/// `xpu_current_device` adds this to the id of a device in the vendor's simulator.
const SIMULATOR_OFFSET: c_int = 64;

/// The KL2 driver ends every wait after 20 seconds, with the code that also reports a hung kernel. That report
/// comes at once and never goes away, which tells the two apart.
const SHORTEST_ROUND_OF_WAITING: Duration = Duration::from_secs(1);
const MAX_EARLY_TIMEOUTS: u32 = 3;

/// Calls a function of the runtime by name, with the device selected. It needs an `unsafe` block.
macro_rules! call {
    ($runtime:expr, $function:ident($($argument:expr),*)) => {
        $runtime.call(stringify!($function), |api| (api.$function)($($argument),*))
    };
}
pub(crate) use call;

#[derive(Debug)]
pub struct Runtime {
    api: Api,
    device: c_int,
    fork: ForkWatch,
    fatal: OnceLock<BackendError>,
}

impl Runtime {
    pub fn new(api: Api, device: c_int) -> Self {
        Self { api, device, fork: ForkWatch::new(), fatal: OnceLock::new() }
    }

    pub fn api(&self) -> &Api {
        &self.api
    }

    pub fn device(&self) -> c_int {
        self.device
    }

    pub fn has_forked(&self) -> bool {
        self.fork.has_forked()
    }

    /// Comes before every lock, and every call but the one that gives a thread its own device back.
    pub fn ensure_alive(&self) -> Result<()> {
        self.fork.check()?;
        self.fatal.get().map_or(Ok(()), |error| Err(error.clone()))
    }

    /// Makes `error` the answer to every later call, unless another came first.
    pub fn give_up(&self, error: BackendError) -> BackendError {
        self.fatal.get_or_init(|| error).clone()
    }

    /// Makes one call on this device.
    pub fn call(&self, name: &'static str, call: impl FnOnce(&Api) -> Code) -> Result<()> {
        let _selected = self.select()?;
        self.ensure_alive()?;
        self.check(name, call(&self.api))
    }

    /// Makes a call that blocks until work has ended, again if it only stopped early.
    pub fn wait(&self, name: &'static str, wait: impl Fn(&Api) -> Code) -> Result<()> {
        let _selected = self.select()?;
        let mut early_timeouts = 0;
        loop {
            self.ensure_alive()?;
            let start = Instant::now();
            let code = wait(&self.api);
            match self.kind(code) {
                Some(Kind::Interrupted) => {}
                Some(Kind::TimedOut) if start.elapsed() >= SHORTEST_ROUND_OF_WAITING => early_timeouts = 0,
                Some(Kind::TimedOut) if early_timeouts < MAX_EARLY_TIMEOUTS => early_timeouts += 1,
                _ => return self.check(name, code),
            }
        }
    }

    /// Asks whether work has ended. Only one code means "not yet": a fault that read so would be waited for in vain.
    pub fn query(&self, name: &'static str, query: impl FnOnce() -> Code) -> Result<bool> {
        let _selected = self.select()?;
        self.ensure_alive()?;
        let code = query();
        match self.kind(code) {
            Some(Kind::NotReady) => Ok(false),
            _ => self.check(name, code).map(|()| true),
        }
    }

    /// Makes this the thread's current device, until the result is dropped.
    pub fn select(&self) -> Result<Selected<'_>> {
        self.ensure_alive()?;
        let current = self.current_device()?;
        let previous = (current != self.device).then_some(current);
        if previous.is_some() {
            self.set_device(self.device)?;
        }
        Ok(Selected { runtime: self, previous })
    }

    pub fn is_simulator(&self) -> Result<bool> {
        let _selected = self.select()?;
        Ok(self.current_device()? >= SIMULATOR_OFFSET)
    }

    fn restore(&self, previous: c_int) -> Result<()> {
        // Where every device is simulated, a plain id selects it. Only a thread that chose the simulator
        // beside real devices needs the offset back.
        self.set_device(previous % SIMULATOR_OFFSET)?;
        if previous >= SIMULATOR_OFFSET && self.current_device()? != previous {
            self.set_device(previous)?;
        }
        Ok(())
    }

    fn current_device(&self) -> Result<c_int> {
        let mut device = 0;
        // SAFETY: it writes one integer.
        self.call_on_thread("xpu_current_device", |api| unsafe { (api.xpu_current_device)(&mut device) })?;
        Ok(device)
    }

    fn set_device(&self, device: c_int) -> Result<()> {
        // SAFETY: the runtime checks the id.
        self.call_on_thread("xpu_set_device", |api| unsafe { (api.xpu_set_device)(device) })
    }

    /// Reads or sets the thread's device, even once this one is lost: the thread's later work for a healthy
    /// device would otherwise go to it.
    fn call_on_thread(&self, name: &'static str, call: impl FnOnce(&Api) -> Code) -> Result<()> {
        match self.ensure_alive() {
            Ok(()) | Err(BackendError::Lost(_)) => self.check(name, call(&self.api)),
            Err(error) => Err(error),
        }
    }

    fn kind(&self, code: Code) -> Option<Kind> {
        self.api.failure(code).map(Failure::kind)
    }

    fn check(&self, name: &'static str, code: Code) -> Result<()> {
        let Some(failure) = self.api.failure(code) else { return Ok(()) };
        let error = failure.to_error(name);
        Err(if error.is_fatal() { self.give_up(error) } else { error })
    }
}

/// Gives the thread its own device back when dropped.
#[derive(Debug)]
pub struct Selected<'a> {
    runtime: &'a Runtime,
    previous: Option<c_int>,
}

impl Drop for Selected<'_> {
    fn drop(&mut self) {
        if let Some(previous) = self.previous {
            clean_up("restore the thread's XPU device", || self.runtime.restore(previous));
        }
    }
}

/// Makes a call whose failure nobody can be told of.
pub fn clean_up(what: &str, call: impl Fn() -> Result<()>) {
    match retry_once(call) {
        Err(error) if !error.is_fatal() => log::warn!("could not {what}: {error}"),
        _ => {}
    }
}
