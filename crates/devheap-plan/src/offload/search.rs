//! Tries a few settings of the planner, one change at a time, and keeps the best plan.

use super::pace::pace;
use super::place::place;
use super::problem::Problem;
use super::program::program;
use super::select::{Ranking, select};
use super::squeeze::squeeze;
use super::stay::Stay;
use super::{Action, Plan};

/// Trials times the step's ops and tensors: a small step can afford more of them.
const EFFORT: usize = 120_000;
const MIN_TRIALS: usize = 7;

/// A step this close to its pure compute time ends the search.
const GOOD_ENOUGH: f64 = 1.003;

/// What a second of copying costs even when it is hidden, so that no plan copies more to gain nothing.
const COPY_COST: f64 = 0.005;

#[derive(Clone, Copy, PartialEq)]
struct Settings {
    /// The share of the budget that is left for copies in flight and for holes.
    reserve: f64,
    ranking: Ranking,
    /// The share of each download's trail that packing respects. The rest may stall an op, which is free
    /// while the link is the bottleneck.
    trail: f64,
}

/// Those that most often help come first.
const CHANGES: &[fn(&mut Settings)] = &[
    |it| it.reserve = 0.02,
    |it| it.ranking.clean_weight = 4.0,
    |it| it.reserve = 0.06,
    |it| it.trail = 0.6,
    |it| it.reserve = 0.15,
    |it| it.reserve = 0.007,
    |it| it.ranking.clean_weight = 16.0,
    |it| it.reserve = 0.035,
    |it| it.ranking.size_exponent = 0.25,
    |it| it.trail = 0.3,
    |it| it.reserve = 0.4,
    |it| it.ranking.clean_weight = 1.0,
    |it| it.trail = 1.0,
    |it| it.reserve = 0.0,
];

pub(super) fn search(problem: &Problem) -> Plan {
    let mut settings =
        Settings { reserve: 0.0, ranking: Ranking { clean_weight: 1.0, size_exponent: 0.0 }, trail: 1.0 };
    let chosen = choose(problem, settings);
    let stays = place(problem, chosen.clone());
    let all_fits = nothing_leaves(problem, &stays);
    let mut best = program(problem, stays);

    let compute: f64 = (0..problem.ops()).map(|op| problem.op_seconds(op)).sum();
    let trials = (EFFORT / (problem.ops() + problem.sizes.len())).max(MIN_TRIALS);
    let mut tried = vec![settings];
    for change in CHANGES.iter().chain(CHANGES) {
        if all_fits || tried.len() == trials || best.estimate.as_secs_f64() <= GOOD_ENOUGH * compute {
            break;
        }
        let mut changed = settings;
        change(&mut changed);
        if !tried.contains(&changed) {
            tried.push(changed);
            let plan = program(problem, place(problem, choose(problem, changed)));
            if cost(problem, &plan) < cost(problem, &best) {
                (best, settings) = (plan, changed);
            }
        }
    }
    let only_offsets_failed = !all_fits && nothing_leaves(problem, &chosen);
    let squeezed = only_offsets_failed.then(|| squeeze(problem, &chosen)).flatten();
    let squeezed = squeezed.map(|stays| program(problem, stays));
    squeezed.filter(|plan| cost(problem, plan) < cost(problem, &best)).unwrap_or(best)
}

/// Whether the only tensors that leave are those that are marked to.
fn nothing_leaves(problem: &Problem, stays: &[Stay]) -> bool {
    stays.iter().all(|stay| problem.is_marked(stay.tensor) || problem.is_whole(stay))
}

fn cost(problem: &Problem, plan: &Plan) -> f64 {
    let copy_seconds = plan.actions.iter().map(|action| match *action {
        Action::Upload(tensor) => problem.upload_seconds(tensor),
        Action::Download(tensor) => problem.download_seconds(tensor),
        _ => 0.0,
    });
    plan.estimate.as_secs_f64() + COPY_COST * copy_seconds.sum::<f64>()
}

/// Stays with their margins, but no offsets yet.
fn choose(problem: &Problem, settings: Settings) -> Vec<Stay> {
    let budget = problem.limits.budget;
    let reserve = (budget as f64 * settings.reserve) as u64;
    let mut stays = select(problem, budget - reserve, settings.ranking);
    if problem.limits.copies_overlap {
        pace(problem, &mut stays, budget - reserve / 2);
        stays.iter_mut().for_each(|stay| stay.trail = (stay.trail as f64 * settings.trail).ceil() as usize);
    }
    stays
}
