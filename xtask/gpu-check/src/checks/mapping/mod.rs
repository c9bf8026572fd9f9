//! What each call for memory costs, by size: on an empty device, and again with very many pages alive.

mod fit;

use std::collections::BTreeMap;
use std::time::Instant;

use anyhow::Result;
use devheap::backend::{BackendError, DeviceBackend};
use devheap::sim::{CallCost, CostModel};

use super::Subject;
use super::driver_calls::{Call, PageStack, Watcher, cycle_segments, unwatched};
use super::room::{can_be_filled, room};
use crate::finding::{Finding, Verdict, size};
use crate::spread::Spread;

const MIB: u64 = 1 << 20;
const GIB: u64 = 1 << 30;

/// Left free on a device that is otherwise filled with pages: half for the pages that are then timed, and half
/// for the driver's own tables.
const SPARE: u64 = 256 * MIB;

/// How much is measured.
#[derive(Clone, Copy)]
struct Effort {
    rounds: usize,
    /// The most pages or segments in a round.
    batch: u64,
    /// As many as a heap of small pages has on a device of 80 GiB.
    many_pages: u64,
}

const FULL: Effort = Effort { rounds: 7, batch: 32, many_pages: 40_000 };
const QUICK: Effort = Effort { rounds: 2, batch: 2, many_pages: 64 };

pub fn run(subject: Subject) -> Result<Finding> {
    let device = &*subject.name.open()?;
    let effort = if subject.quick { QUICK } else { FULL };
    // No stage may use up the time of those after it, however slow the driver is.
    let stage_ends_at = || Instant::now() + subject.time_left() / 4;
    let room = room(device)?;
    let spare = SPARE.min(room / 2);
    let mut stack = PageStack::new(device, room)?;
    let empty = Times::measure(device, stack.as_mut(), room / 2, effort, stage_ends_at())?;
    let Some(mut stack) = stack else {
        let finding =
            Finding::new(Verdict::Skipped, "the device has no virtual memory, so only segments were timed");
        return Ok(empty.add_to(finding, ""));
    };
    let mut finding = empty.add_to(Finding::new(Verdict::Measured, empty.growth()), "");
    finding
        .listings
        .push(("The simulator's default, for comparison:".into(), CostModel::default().to_string()));
    (subject.keep)(&finding)?;

    let (page, start) = (stack.memory().page_size(), Instant::now());
    let fitting = (room - spare).min(stack.addresses_left().saturating_sub(spare)) / page;
    let limit = crowd(&mut stack, effort.many_pages.min(fitting), stage_ends_at())?;
    let alive = stack.pages();
    let limit =
        limit.unwrap_or(if alive < effort.many_pages { ", and there is room for no more" } else { "" });
    finding =
        finding.with("Pages kept alive", format_args!("{alive}, made in {:.2?}{limit}", start.elapsed()));
    (subject.keep)(&finding)?;

    let left = if can_be_filled(device)? { self::room(device)? } else { room - alive * page };
    let crowded = Times::measure(device, Some(&mut stack), left / 2, effort, stage_ends_at())?;
    finding = crowded.add_to(finding, &format!(", with {alive} pages alive"));
    finding.summary += &format!("; with {alive} pages alive, {}", crowded.growth());
    (subject.keep)(&finding)?;

    let start = Instant::now();
    // SAFETY: no work has been queued.
    unsafe { stack.release() }?;
    Ok(finding.with("Unmapping and releasing those", format_args!("{:.2?}", start.elapsed())))
}

/// Maps the smallest pages until `count` are alive, or says why it stopped before.
fn crowd(stack: &mut PageStack, count: u64, ends_at: Instant) -> Result<Option<&'static str>> {
    let page = stack.memory().page_size();
    while stack.pages() < count {
        if Instant::now() >= ends_at {
            return Ok(Some(", and there was time for no more"));
        }
        match stack.push(page, (count - stack.pages()).min(SPARE.div_ceil(page)), &mut unwatched) {
            Err(error) if matches!(error.downcast_ref(), Some(BackendError::OutOfMemory)) => {
                // SAFETY: no work has been queued. This makes room for the pages that are timed.
                unsafe { stack.pop(&mut unwatched) }?;
                return Ok(Some(", and the driver would not give many more"));
            }
            outcome => _ = outcome?,
        }
    }
    Ok(None)
}

/// By size and call, the microseconds for one page or segment in each round.
#[derive(Default)]
struct Times(BTreeMap<u64, BTreeMap<Call, Vec<f64>>>);

impl Times {
    /// Times each size that fits in `room`. After `ends_at`, no further round starts.
    fn measure(
        device: &dyn DeviceBackend,
        mut stack: Option<&mut PageStack>,
        room: u64,
        effort: Effort,
        ends_at: Instant,
    ) -> Result<Self> {
        let info = device.info();
        let count = |size: u64, room: u64| (room.min(4 * GIB) / size).min(effort.batch);
        let mut round = |times: &mut Self| -> Result<()> {
            if let Some(stack) = &mut stack {
                let room = room.min(stack.addresses_left());
                for size in sizes(stack.memory().page_size(), stack.memory().max_page_size().min(room)) {
                    times.time(size, count(size, room), |count, watch| stack.cycle(size, count, watch))?;
                }
            }
            for size in sizes(info.segment_granularity, info.max_segment_size.min(room)) {
                let count = count(size, room).min(info.max_segments);
                times.time(size, count, |count, watch| cycle_segments(device, size, count, watch))?;
            }
            Ok(())
        };
        // The first call of each kind also pays for what the driver sets up once.
        round(&mut Self::default())?;
        let mut times = Self::default();
        for _ in 0..effort.rounds {
            round(&mut times)?;
            if Instant::now() >= ends_at {
                break;
            }
        }
        Ok(times)
    }

    fn time(
        &mut self,
        size: u64,
        count: u64,
        cycle: impl FnOnce(u64, &mut Watcher) -> Result<()>,
    ) -> Result<()> {
        cycle(count, &mut |call, calls| {
            let start = Instant::now();
            calls()?;
            let micros = start.elapsed().as_secs_f64() * 1e6 / count as f64;
            self.0.entry(size).or_default().entry(call).or_default().push(micros);
            Ok(())
        })
    }

    /// The call's median time at each size.
    fn points(&self, call: Call) -> Vec<(u64, f64)> {
        let median = |samples: &Vec<f64>| Spread::of(samples.iter().copied()).median;
        self.0.iter().filter_map(|(&size, calls)| Some((size, median(calls.get(&call)?)))).collect()
    }

    fn cost(&self, call: Call) -> CallCost {
        fit::fit(&self.points(call))
    }

    fn model(&self) -> CostModel {
        CostModel {
            create: self.cost(Call::Create),
            map: self.cost(Call::Map),
            set_access: self.cost(Call::SetAccess),
            unmap: self.cost(Call::Unmap),
            release: self.cost(Call::Release),
            allocate_segment: self.cost(Call::AllocateSegment),
            release_segment: self.cost(Call::ReleaseSegment),
        }
    }

    /// What growth was measured to cost, in the smallest and in the largest pages.
    fn growth(&self) -> String {
        let mut sizes: Vec<u64> = self.points(Call::Create).into_iter().map(|(size, _)| size).collect();
        if sizes.len() > 2 {
            sizes.drain(1..sizes.len() - 1);
        }
        let costs = sizes.into_iter().map(|page| {
            let points =
                [Call::Create, Call::Map, Call::SetAccess].into_iter().flat_map(|call| self.points(call));
            let micros: f64 = points.filter(|&(size, _)| size == page).map(|(_, micros)| micros).sum();
            format!("{:.2} ms a GiB in pages of {}", micros / 1e3 * GIB as f64 / page as f64, size(page))
        });
        match Vec::from_iter(costs).join(" and ") {
            costs if costs.is_empty() => "there was no room to time a page".into(),
            costs => format!("growth costs {costs}"),
        }
    }

    fn add_to(&self, mut finding: Finding, state: &str) -> Finding {
        let mut errors = BTreeMap::new();
        for (&bytes, calls) in &self.0 {
            let times =
                calls.iter().map(|(call, samples)| format!("{call} {}", Spread::of(samples.iter().copied())));
            finding = finding.with(format_args!("{}{state}", size(bytes)), Vec::from_iter(times).join(", "));
            errors.extend(
                calls.keys().map(|&call| (call, fit::worst_error(self.cost(call), &self.points(call)))),
            );
        }
        let has_pages = errors.contains_key(&Call::Create);
        let model = self.model().to_string();
        let lines: Vec<_> = model.lines().filter(|line| has_pages || line.contains("segment")).collect();
        finding.listings.push((format!("The cost model that fits{state}:"), lines.join("\n")));
        let errors: Vec<_> =
            errors.iter().map(|(call, error)| format!("{call} {:.0}%", 100.0 * error)).collect();
        finding.with(format_args!("The fit's worst error{state}"), errors.join(", "))
    }
}

/// From 2 MiB to 1 GiB by doubling, each rounded up to a multiple of `unit`, and none above `most`. A smaller
/// `unit` is a size too, if it is the only one allowed.
fn sizes(unit: u64, most: u64) -> Vec<u64> {
    let mut sizes: Vec<_> = (1..=10).map(|power| (MIB << power).next_multiple_of(unit)).collect();
    if most < sizes[0] {
        sizes = vec![unit];
    }
    sizes.dedup();
    sizes.retain(|&size| size <= most.min(4 * GIB));
    sizes
}

#[cfg(test)]
mod tests {
    use std::thread;
    use std::time::Duration;

    use super::*;
    use crate::checks::on_standin;

    #[test]
    fn a_slow_call_shows_in_its_own_line_of_the_model() {
        let slow_down = |driver: &devheap_standin::Standin| {
            for skip in 0..100 {
                driver.intercept("cuMemSetAccess", skip, || thread::sleep(Duration::from_millis(20)));
            }
        };
        on_standin(slow_down, run, |finding| {
            let micros = |name| {
                let line = finding.listings[0].1.lines().find(|line| line.starts_with(name)).unwrap();
                line.split_whitespace().nth(1).unwrap().parse::<f64>().unwrap()
            };
            // One call opens a batch of two pages.
            assert!(micros("set_access") > 8000.0 && micros("map") < 2000.0, "{finding:#?}");
            assert!(devheap_standin::cuda().outstanding().is_empty());
        });
    }

    #[test]
    fn fewer_pages_are_kept_alive_if_the_driver_refuses() {
        devheap_standin::isolated(|| {
            devheap_standin::cuda().fail_call_to("cuMemCreate", 300, 2);
            let device = devheap::cuda::CudaDevice::open(0).unwrap();
            let mut stack = PageStack::new(&*device, 4 * GIB).unwrap().unwrap();
            let limit = crowd(&mut stack, 1000, Instant::now() + Duration::from_secs(600)).unwrap();
            assert!(limit.unwrap().contains("the driver"));
            assert_eq!((stack.pages(), device.usage().reserved_bytes), (128, SPARE));
            assert!(crowd(&mut stack, 1000, Instant::now()).unwrap().unwrap().contains("time"));
        });
    }

    #[test]
    fn sizes_keep_to_the_devices_limits() {
        assert_eq!(sizes(2 * MIB, u64::MAX), Vec::from_iter((1..=10).map(|power| MIB << power)));
        assert_eq!(sizes(16 * MIB, 40 * MIB), [16 * MIB, 32 * MIB]);
        assert_eq!(sizes(MIB / 16, MIB / 16), [MIB / 16]);
        assert_eq!(sizes(2 * MIB, MIB), [0; 0]);
    }
}
