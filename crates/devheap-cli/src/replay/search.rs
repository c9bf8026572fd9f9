//! `--min-capacity`: the smallest device that a trace fits.

use devheap_trace::History;

use super::rig::{Rig, Settings};
use super::run::{self, Costs, Run};
use crate::status::Result;
use crate::terminal::size;

/// The search's unit: the simulator's page, and CUDA's.
const PAGE: u64 = 2 << 20;

#[derive(Debug, Default)]
pub(super) struct Search {
    /// None if the trace fits no capacity that was tried, as when it exceeds the whole device.
    pub(super) smallest: Option<Fit>,
    /// Found in any of the search's runs.
    pub(super) hazards: u64,
    pub(super) first_hazard: Option<String>,
}

/// A capacity that the trace fits, and what the run at that capacity cost.
#[derive(Clone, Copy, Debug)]
pub(super) struct Fit {
    pub(super) capacity: u64,
    pub(super) costs: Costs,
}

/// Searches from the bytes `needed` up to what `first` reserved or, if that did not fit, what a run with no cap does.
pub(super) fn min_capacity(
    history: &History,
    needed: u64,
    settings: Settings,
    first: &Run,
) -> Result<Search> {
    let mut search = Search::default();
    if needed == 0 {
        search.smallest = Some(Fit { capacity: 0, costs: first.costs });
        return Ok(search);
    }
    let mut attempt = |capacity: Option<u64>| -> Result<Option<Run>> {
        let task = format!("Trying {}", capacity.map_or("the whole device".into(), size));
        let rig = Rig::new(&history.trace, Settings { capacity, ..settings })?;
        let run = run::replay(history, &rig, &task, None)?;
        search.hazards += run.findings.hazards;
        if let Some(hazard) = run.findings.first_hazards.first() {
            search.first_hazard.get_or_insert_with(|| format!("{task}: {hazard}"));
        }
        Ok(run.out_of_memory.is_none().then_some(run))
    };
    let reserved = match (&first.out_of_memory, settings.capacity) {
        (None, _) => Some(first.peak_reserved_bytes),
        (Some(_), Some(_)) => attempt(None)?.map(|run| run.peak_reserved_bytes),
        (Some(_), None) => None,
    };
    let Some(reserved) = reserved else { return Ok(search) };
    let found = bisect((needed - 1) / PAGE, reserved.div_ceil(PAGE), |pages| {
        Ok(attempt(Some(pages * PAGE))?.map(|run| Fit { capacity: pages * PAGE, costs: run.costs }))
    })?;
    search.smallest = found;
    Ok(search)
}

/// Bisects between two counts of pages, to 0.2% or one page. Success is not monotonic in capacity, so
/// the answer is one that works just above one that fails, and a smaller one may exist.
///
/// For the same reason `works` is only a guess until it has been tried. If it fails, the search moves up
/// in doubling strides, as far as twice the guess.
fn bisect<T>(
    mut fails: u64,
    mut works: u64,
    mut fits: impl FnMut(u64) -> Result<Option<T>>,
) -> Result<Option<T>> {
    let tolerance = |pages: u64| (pages / 500).max(1);
    let ceiling = 2 * works;
    let mut stride = tolerance(works);
    let mut best = None;
    loop {
        while works.saturating_sub(fails) > tolerance(works) {
            let middle = (fails + works) / 2;
            match fits(middle)? {
                Some(fit) => (works, best) = (middle, Some(fit)),
                None => fails = middle,
            }
        }
        if best.is_none() {
            best = fits(works)?;
        }
        if best.is_some() || works == ceiling {
            return Ok(best);
        }
        (fails, works) = (works, ceiling.min(works + stride));
        stride *= 2;
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn search(fails: u64, works: u64, needed: u64) -> (Option<u64>, Vec<u64>) {
        let mut tried = Vec::new();
        let found = bisect(fails, works, |pages| {
            tried.push(pages);
            Ok((pages >= needed).then_some(pages))
        });
        (found.unwrap(), tried)
    }

    #[test]
    fn the_search_stops_at_one_page_or_a_fifth_of_a_percent() {
        assert_eq!(search(9, 20, 13), (Some(13), vec![14, 11, 12, 13]));
        assert_eq!(search(10_000, 10_160, 10_001), (Some(10_020), vec![10_080, 10_040, 10_020]));
    }

    #[test]
    fn the_answer_is_always_a_capacity_that_was_tried() {
        assert_eq!(search(9, 10, 10), (Some(10), vec![10]));
        assert_eq!(search(9, 10, 15).0, Some(15));
        assert_eq!(search(9, 10, 21).0, None);
    }
}
