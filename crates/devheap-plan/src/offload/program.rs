//! Writes placed stays out as the host's program.

use super::problem::Problem;
use super::schedule::{Moment, schedule};
use super::stay::Stay;
use super::timing::estimate;
use super::{Action, Kind, Placement, Plan};

/// The order of a slot's actions: bytes are saved, given up, given out and used.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Phase {
    Download,
    Evict,
    Arrive,
    Run,
}

pub(super) fn program(problem: &Problem, mut stays: Vec<Stay>) -> Plan {
    let ops = problem.ops();
    let placement = |stay: &Stay| Placement { tensor: stay.tensor, offset: stay.offset };
    let height = stays.iter().map(|stay| problem.bytes(stay).end).max().unwrap_or(0);
    let mut start: Vec<_> =
        stays.extract_if(.., |stay| problem.is_permanent(stay)).map(|it| placement(&it)).collect();
    stays.sort_by_key(|stay| stay.first);

    let mut timed = Vec::new();
    let mut add =
        |Moment { slot, delay }, phase, action| timed.push(((slot % ops, phase, delay.to_bits()), action));
    for (stay, moves) in stays.iter().zip(schedule(problem, &stays)) {
        add(moves.arrival, Phase::Arrive, Action::Place(placement(stay)));
        if problem.begins_with_upload(stay) {
            add(moves.arrival, Phase::Arrive, Action::Upload(stay.tensor));
        }
        let mut departure = ops + stay.last + 1;
        if let Some(download) = moves.download {
            add(download, Phase::Download, Action::Download(stay.tensor));
            departure = departure.max(download.slot);
        }
        let crosses_boundary = moves.arrival.slot / ops < departure / ops;
        let is_persistent = problem.kind(stay.tensor) == Kind::Persistent;
        if is_persistent || !crosses_boundary {
            add(Moment { slot: departure, delay: 0.0 }, Phase::Evict, Action::Evict(stay.tensor));
        }
        if is_persistent && crosses_boundary {
            start.push(placement(stay));
        }
    }
    (0..ops).for_each(|op| add(Moment { slot: op, delay: 0.0 }, Phase::Run, Action::Run(op)));
    timed.sort_by_key(|&(when, _)| when);
    start.sort_by_key(|placement| (problem.uses[placement.tensor][0], placement.tensor));

    let actions: Vec<Action> = timed.into_iter().map(|(_, action)| action).collect();
    Plan { estimate: estimate(problem, &start, &actions), start, actions, height }
}
