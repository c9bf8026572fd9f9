//! A trace's last step, as something that can be played again and again.

use std::collections::{BTreeMap, HashMap};

use devheap_trace::Row;

pub(super) struct LastStep<'a> {
    /// All that comes before it.
    pub(super) lead_in: &'a [Row],
    /// With the `step` row that ends it.
    pub(super) rows: &'a [Row],
    /// The slot of each block that it leaves to the next step, and the slot in which it finds that block's twin.
    handovers: Vec<(usize, usize)>,
}

/// The size and stream of the block in each slot.
type Live = BTreeMap<u32, (u64, u16)>;

impl<'a> LastStep<'a> {
    /// `None` with fewer than two `step` rows.
    pub(super) fn of(rows: &'a [Row]) -> Option<Self> {
        let mut ends = (0..rows.len()).rev().filter(|&at| rows[at] == Row::Step).map(|at| at + 1);
        let (end, start) = (ends.next()?, ends.next()?);
        let (lead_in, rows) = rows[..end].split_at(start);

        let ((before, _), (left, inherited)) = (survivors(lead_in), survivors(rows));
        let mut twins = HashMap::<_, Vec<_>>::new();
        inherited.into_iter().for_each(|slot| twins.entry(before[&slot]).or_default().push(slot as usize));
        let handover = |(slot, block)| Some((slot as usize, twins.get_mut(&block)?.pop()?));
        Some(Self { lead_in, rows, handovers: left.into_iter().filter_map(handover).collect() })
    }

    /// Puts what the step has left where it will look for it the next time.
    pub(super) fn carry_over<T>(&self, slots: &mut [Option<T>]) {
        let carried = Vec::from_iter(self.handovers.iter().map(|&(from, to)| (to, slots[from].take())));
        carried.into_iter().for_each(|(to, block)| slots[to] = block);
    }
}

/// The blocks that the rows allocate and leave live, and the slots of the older ones that they free.
fn survivors(rows: &[Row]) -> (Live, Vec<u32>) {
    let (mut live, mut older) = (Live::new(), Vec::new());
    for &row in rows {
        match row {
            Row::Alloc { slot, size, stream } => _ = live.insert(slot, (size, stream)),
            Row::Free { slot } if live.remove(&slot).is_none() => older.push(slot),
            _ => {}
        }
    }
    (live, older)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_block_that_outlives_the_step_takes_its_twins_slot() {
        let alloc = |slot, size| Row::Alloc { slot, size, stream: 0 };
        let rows: [&[Row]; 3] = [
            &[alloc(0, 64), alloc(1, 8), Row::Step],
            &[alloc(2, 8), alloc(3, 16), Row::Free { slot: 1 }, Row::Step],
            &[Row::Free { slot: 0 }],
        ];
        let trace = rows.concat();
        let step = LastStep::of(&trace).unwrap();
        assert_eq!([step.lead_in, step.rows], rows[..2]);

        let mut slots = [Some("weight"), None, Some("loss"), Some("leak")];
        step.carry_over(&mut slots);
        assert_eq!(slots, [Some("weight"), Some("loss"), None, Some("leak")]);
        assert!(LastStep::of(rows[0]).is_none());
    }
}
