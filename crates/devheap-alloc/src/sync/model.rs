//! The locks and threads of this crate's tests, so that shuttle decides which thread runs.

use std::sync::Arc;
use std::time::Duration;

use devheap_backend::internal::ignore_poison;
use shuttle::sync::{Condvar, Mutex};
pub(crate) use shuttle::sync::{MutexGuard as Guard, RwLock};
pub(crate) use shuttle::thread::ThreadId;

pub(crate) struct Lock<T>(Mutex<T>);

impl<T> Lock<T> {
    pub fn new(value: T) -> Self {
        Self(Mutex::new(value))
    }

    pub fn lock(&self) -> Guard<'_, T> {
        ignore_poison(self.0.lock())
    }

    pub fn try_lock(&self) -> Option<Guard<'_, T>> {
        self.0.try_lock().ok()
    }

    pub fn get_mut(&mut self) -> &mut T {
        ignore_poison(self.0.get_mut())
    }

    pub fn let_waiters_in(&self) {}

    #[allow(unsafe_code)]
    pub unsafe fn force_unlock(&self) {
        unreachable!("no model forks")
    }
}

/// Unlike shuttle's own, it never wakes by itself, so a lost wake-up is a deadlock.
#[derive(Clone)]
pub(crate) struct Thread {
    id: ThreadId,
    token: Arc<(Lock<bool>, Condvar)>,
}

shuttle::thread_local! {
    static CURRENT: Thread = Thread { id: shuttle::thread::current().id(), token: Arc::new((Lock::new(false), Condvar::new())) };
}

impl Thread {
    pub fn id(&self) -> ThreadId {
        self.id
    }

    pub fn unpark(&self) {
        *self.token.0.lock() = true;
        self.token.1.notify_one();
    }
}

pub(crate) fn current_thread() -> Thread {
    CURRENT.with(Thread::clone)
}

pub(crate) fn park(_limit: Duration) {
    let (token, woken) = &*current_thread().token;
    *ignore_poison(woken.wait_while(token.lock(), |&mut token| !token)) = false;
}
