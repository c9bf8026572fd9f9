//! Writes placed intervals out as the host's program.

use super::interval::Interval;
use super::problem::Problem;
use super::schedule::{IssuePoint, schedule};
use super::timing::estimate;
use super::{Action, Kind, Placement, Plan};

/// The order of the actions before an op, ending with the op itself.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Phase {
    Download,
    Evict,
    Arrive,
    Run,
}

pub(super) fn program(problem: &Problem, mut intervals: Vec<Interval>) -> Plan {
    let ops = problem.ops();
    let placement = |interval: &Interval| Placement { tensor: interval.tensor, offset: interval.offset };
    let height = intervals.iter().map(|interval| problem.bytes(interval).end).max().unwrap_or(0);
    let mut start: Vec<_> = intervals
        .extract_if(.., |interval| problem.is_permanent(interval))
        .map(|it| placement(&it))
        .collect();
    intervals.sort_by_key(|interval| interval.first);

    let mut timed = Vec::new();
    let mut add = |IssuePoint { before_op, delay }, phase, action| {
        timed.push(((before_op % ops, phase, delay.to_bits()), action))
    };
    for (interval, moves) in intervals.iter().zip(schedule(problem, &intervals)) {
        add(moves.arrival, Phase::Arrive, Action::Place(placement(interval)));
        if problem.begins_with_upload(interval) {
            add(moves.arrival, Phase::Arrive, Action::Upload(interval.tensor));
        }
        let mut departure = ops + interval.last + 1;
        if let Some(download) = moves.download {
            add(download, Phase::Download, Action::Download(interval.tensor));
            departure = departure.max(download.before_op);
        }
        let crosses_boundary = moves.arrival.before_op / ops < departure / ops;
        let is_persistent = problem.kind(interval.tensor) == Kind::Persistent;
        if is_persistent || !crosses_boundary {
            add(
                IssuePoint { before_op: departure, delay: 0.0 },
                Phase::Evict,
                Action::Evict(interval.tensor),
            );
        }
        if is_persistent && crosses_boundary {
            start.push(placement(interval));
        }
    }
    (0..ops).for_each(|op| add(IssuePoint { before_op: op, delay: 0.0 }, Phase::Run, Action::Run(op)));
    timed.sort_by_key(|&(when, _)| when);
    start.sort_by_key(|placement| (problem.uses[placement.tensor][0], placement.tensor));

    let actions: Vec<Action> = timed.into_iter().map(|(_, action)| action).collect();
    Plan { estimate: estimate(problem, &start, &actions), start, actions, height }
}
