//! Finds how long each copy needs its bytes, by rehearsing the step as if any free byte would do.

use std::collections::BTreeMap;

use super::Kind;
use super::problem::Problem;
use super::stay::Stay;

/// Steps in a rehearsal. The middle one has a step on each side, as in the steady state.
pub(super) const STEPS: usize = 3;

/// Sets each stay's lead and trail, for downloads as early and uploads as late as costs no time.
pub(super) fn pace(problem: &Problem, stays: &mut [Stay], capacity: u64) {
    let ops = problem.ops();
    let (mut arriving, mut leaving) = (vec![Vec::new(); ops], vec![Vec::new(); ops]);
    let mut pool = Pool::default();
    pool.give(0.0, capacity);
    for (index, stay) in stays.iter().enumerate() {
        if stay.last >= ops {
            pool.take(0.0, problem.sizes[stay.tensor]);
        }
        if !problem.is_permanent(stay) {
            arriving[stay.first].push(index);
            leaving[stay.last % ops].push(index);
        }
    }

    // Op `i` runs from `starts[i]` to `ends[i + 1]`.
    let (mut starts, mut ends) = (Vec::new(), vec![0.0]);
    let (mut uploads_end, mut downloads_end) = (0f64, 0f64);
    let mut on_host = vec![0.0; problem.sizes.len()];
    let mut downloaded = Vec::new();
    for op in 0..STEPS * ops {
        let mut start = ends[op];
        for stay in arriving[op % ops].iter().map(|&index| &stays[index]) {
            let size = problem.sizes[stay.tensor];
            if problem.begins_with_upload(stay) {
                let exists = if problem.kind(stay.tensor) == Kind::Input { ends[op - op % ops] } else { 0.0 };
                let ready = uploads_end.max(on_host[stay.tensor]).max(exists);
                uploads_end = pool.take(ready, size) + problem.upload_seconds(stay.tensor);
                start = start.max(uploads_end);
            } else {
                start = pool.take(start, size);
            }
        }
        let end = start + problem.op_seconds(op);
        starts.push(start);
        ends.push(end);
        for &index in &leaving[op % ops] {
            let stay = &stays[index];
            if let Some(write) = problem.download_after(stay) {
                let written = ends[(op + 1).saturating_sub(stay.last - write)];
                downloads_end = downloads_end.max(written) + problem.download_seconds(stay.tensor);
                on_host[stay.tensor] = downloads_end;
                if op / ops == 1 {
                    downloaded.push((index, op, downloads_end));
                }
            }
            pool.give(end.max(on_host[stay.tensor]), problem.sizes[stay.tensor]);
        }
    }

    for (index, last, end) in downloaded {
        stays[index].trail = starts[last + 1..].partition_point(|&start| start < end);
    }
    let mut upload_start = f64::INFINITY;
    for op in (ops..STEPS * ops).rev() {
        for &index in arriving[op % ops].iter().rev() {
            let stay = &mut stays[index];
            if problem.begins_with_upload(stay) {
                upload_start = upload_start.min(starts[op]) - problem.upload_seconds(stay.tensor);
                let most = if problem.kind(stay.tensor) == Kind::Persistent { ops } else { stay.first };
                stay.lead = (op - ends[1..=op].partition_point(|&end| end <= upload_start)).min(most);
            }
        }
    }
}

/// Free bytes by the time they become free. The bits of a time that is not negative sort like the time.
#[derive(Default)]
struct Pool {
    free: BTreeMap<u64, u64>,
    /// Bytes taken beyond the capacity, which one op's own tensors may exceed.
    owed: u64,
}

impl Pool {
    fn give(&mut self, time: f64, bytes: u64) {
        let repaid = bytes.min(self.owed);
        self.owed -= repaid;
        if bytes > repaid {
            *self.free.entry(time.to_bits()).or_default() += bytes - repaid;
        }
    }

    /// Returns when the bytes are there. Leaves the longest-free bytes to an upload that can use them.
    fn take(&mut self, mut time: f64, mut bytes: u64) -> f64 {
        while bytes > 0 {
            let latest = self.free.range(..=time.to_bits()).next_back();
            let Some((&since, &free)) = latest.or_else(|| self.free.first_key_value()) else { break };
            time = time.max(f64::from_bits(since));
            if free > bytes {
                self.free.insert(since, free - bytes);
            } else {
                self.free.remove(&since);
            }
            bytes = bytes.saturating_sub(free);
        }
        self.owed += bytes;
        time
    }
}
