//! The last owner of each byte.

use std::collections::BTreeMap;
use std::ops::Range;

/// Disjoint runs of bytes, by their end, each with its start and its owner.
#[derive(Default)]
pub(super) struct Owners<T>(BTreeMap<u64, (u64, T)>);

impl<T: Copy> Owners<T> {
    /// Hands `bytes` to `owner`, and shows each of their former owners to `former`.
    pub fn replace(&mut self, bytes: Range<u64>, owner: T, mut former: impl FnMut(T)) {
        if bytes.is_empty() {
            return;
        }
        while let Some((&end, run)) =
            self.0.range_mut(bytes.start + 1..).next().filter(|(_, run)| run.0 < bytes.end)
        {
            let (start, old) = *run;
            former(old);
            if end > bytes.end {
                run.0 = bytes.end;
            } else {
                self.0.remove(&end);
            }
            if start < bytes.start {
                self.0.insert(bytes.start, (start, old));
            }
        }
        self.0.insert(bytes.end, (bytes.start, owner));
    }
}
