//! The path that every call takes: counting, injected failures, the lock, and the record of violations.

use std::cell::Cell;
use std::ops::{Deref, DerefMut};
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::SeqCst};
use std::sync::{Condvar, Mutex, MutexGuard};

use crate::fork::ForkCheck;
use crate::worker::{self, View};
use crate::{Clock, Failure, Machine, Outcome, Vendor, Work, violation};

/// Identifies the calling thread. Unlike `std::thread::current`, it works while the thread exits.
pub fn current_thread() -> u64 {
    static NEXT: AtomicU64 = AtomicU64::new(1);
    thread_local!(static ID: Cell<u64> = Cell::new(NEXT.fetch_add(1, SeqCst)));
    ID.get()
}

/// One stand-in driver.
#[derive(Debug)]
pub struct Driver<V> {
    machine: Mutex<Machine<V>>,
    /// Signals any change that a worker or a waiting host could care about.
    pub(crate) changed: Condvar,
    pub(crate) fork: ForkCheck,
    pub(crate) calls: AtomicU64,
    /// Whether a test reads the violations. Otherwise the first one aborts the process.
    pub(crate) is_supervised: AtomicBool,
}

impl<V: Vendor> Default for Driver<V> {
    fn default() -> Self {
        Self {
            machine: Mutex::new(Machine::new()),
            changed: Condvar::new(),
            fork: ForkCheck::new(),
            calls: AtomicU64::new(0),
            is_supervised: AtomicBool::new(false),
        }
    }
}

impl<V: Vendor> Driver<V> {
    /// Runs the entry point `function`, and returns the vendor's code.
    pub fn call(&'static self, function: &'static str, body: impl FnOnce(&mut Call<V>) -> Outcome) -> i32 {
        self.calls.fetch_add(1, SeqCst);
        // Before the lock, which a thread that the child does not have may hold.
        if !self.fork.admit() {
            self.abort_unless_supervised(&format!("{function}: called from a forked child"));
            return V::FORKED;
        }
        let mut call = self.enter();
        call.run_intercepts(function);
        match call.admit(function).and_then(|()| body(&mut call)) {
            Ok(()) => 0,
            Err(Failure::Code(code)) => code,
            Err(Failure::Violation(code, why)) => {
                call.record(format!("{function}: {why}"));
                code.unwrap_or(V::INVALID_ARGUMENT)
            }
        }
    }

    pub(crate) fn lock(&self) -> MutexGuard<'_, Machine<V>> {
        self.machine.lock().unwrap()
    }

    pub(crate) fn enter(&'static self) -> Call<V> {
        Call { driver: self, guard: Some(self.lock()) }
    }

    fn abort_unless_supervised(&self, violation: &str) {
        if !self.is_supervised.load(SeqCst) {
            eprintln!("stand-in driver violation: {violation}");
            std::process::abort();
        }
    }
}

/// The locked [`Machine`], for the length of one call.
#[derive(Debug)]
pub struct Call<V: Vendor> {
    driver: &'static Driver<V>,
    /// `None` only while the call blocks.
    guard: Option<MutexGuard<'static, Machine<V>>>,
}

impl<V: Vendor> Call<V> {
    /// Blocks until `work` has ended, and tells the host so. Other calls go on meanwhile.
    pub fn wait(&mut self, work: &Clock) -> Outcome {
        self.start_workers();
        while self.halted.is_none() && !self.streams.report(work) {
            self.guard = self.guard.take().map(|guard| self.driver.changed.wait(guard).unwrap());
        }
        self.check_running()
    }

    /// Runs `work` on the calling thread, in no order with any stream.
    pub fn run_now(&mut self, device: usize, work: &Work) -> Outcome {
        self.validate(device, work)?;
        self.guard = None;
        (work.body)(&View::outside_streams(self.driver));
        self.guard = Some(self.driver.lock());
        self.check_running()
    }

    pub(crate) fn record(&mut self, violation: String) {
        self.driver.abort_unless_supervised(&violation);
        self.violations.push(violation);
    }

    pub(crate) fn halt(&mut self, code: i32) {
        if self.halted != Some(V::SHUT_DOWN) {
            self.halted = Some(code);
        }
        self.driver.changed.notify_all();
    }

    fn check_running(&self) -> Outcome {
        self.halted.map_or(Ok(()), |code| Err(Failure::Code(code)))
    }

    fn run_intercepts(&mut self, function: &str) {
        let due: Vec<_> = self.settings.intercepts.extract_if(.., |it| it.count(function)).collect();
        if !due.is_empty() {
            self.guard = None;
            due.into_iter().for_each(|intercept| (intercept.action)());
            self.guard = Some(self.driver.lock());
        }
    }

    fn admit(&mut self, function: &'static str) -> Outcome {
        *self.calls_to.entry(function).or_default() += 1;
        self.calls_after_tear_down += u64::from(self.halted == Some(V::SHUT_DOWN));
        self.check_running()?;
        if worker::is_running_work() {
            return Err(violation(V::NOT_PERMITTED, "called from a stream's callback or kernel"));
        }
        let mut outcome = Ok(());
        self.settings.injections.retain_mut(|injection| {
            let is_due = injection.count(function);
            if is_due {
                outcome = Err(Failure::Code(injection.code));
            }
            !is_due
        });
        outcome
    }

    fn start_workers(&mut self) {
        while let Some(stream) = self.streams.woken.pop() {
            if std::mem::replace(&mut self.streams.all[stream].has_worker, true) {
                self.driver.changed.notify_all();
            } else {
                worker::spawn(self.driver, stream);
            }
        }
    }
}

impl<V: Vendor> Drop for Call<V> {
    fn drop(&mut self) {
        self.start_workers();
    }
}

impl<V: Vendor> Deref for Call<V> {
    type Target = Machine<V>;

    fn deref(&self) -> &Machine<V> {
        self.guard.as_ref().expect("the call holds the lock")
    }
}

impl<V: Vendor> DerefMut for Call<V> {
    fn deref_mut(&mut self) -> &mut Machine<V> {
        self.guard.as_mut().expect("the call holds the lock")
    }
}
