//! Living through `fork`: telling a child from its parent, and handing it whole data.

mod held;
mod safe_lock;
mod watch;

pub use self::held::{HeldAcrossFork, LockRank};
pub use self::safe_lock::ForkSafeLock;
pub use self::watch::{ForkWatch, hold_across_fork};
