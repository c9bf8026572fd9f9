//! What work costs in timed mode, and who has the link between host and device.

use std::cmp::Reverse;
use std::collections::BTreeSet;
use std::num::NonZeroU64;
use std::time::Duration;

use devheap_backend::Priority;

use crate::order::{Point, StreamId};

/// How many times as fast as the link the device fills and copies its own memory.
const DEVICE_SPEEDUP: u128 = 20;
const NANOS_PER_SECOND: u128 = 1_000_000_000;

#[derive(Clone, Copy, Debug)]
pub(crate) enum Direction {
    Up,
    Down,
}

/// What a piece of work takes.
#[derive(Clone, Copy, Debug)]
pub(crate) enum Cost {
    Time(Duration),
    DeviceBytes(u64),
    LinkBytes(Direction, u64),
}

impl Cost {
    pub const NOTHING: Self = Self::Time(Duration::ZERO);

    pub fn nanos(self, link_speed: NonZeroU64) -> u64 {
        let speed = u128::from(link_speed.get());
        let moving = |bytes, speed| (u128::from(bytes) * NANOS_PER_SECOND).div_ceil(speed);
        let nanos = match self {
            Self::Time(duration) => duration.as_nanos(),
            Self::DeviceBytes(bytes) => moving(bytes, speed * DEVICE_SPEEDUP),
            Self::LinkBytes(_, bytes) => moving(bytes, speed),
        };
        nanos.try_into().unwrap_or(u64::MAX)
    }

    pub fn direction(self) -> Option<Direction> {
        if let Self::LinkBytes(direction, _) = self { Some(direction) } else { None }
    }
}

/// One direction of the link, which carries one copy at a time.
#[derive(Debug, Default)]
pub(crate) struct Lane {
    holder: Option<StreamId>,
    /// The copies that wait for nothing else: the most urgent first, and then the first queued.
    line: BTreeSet<(Reverse<Priority>, u64, StreamId)>,
}

impl Lane {
    pub fn join(&mut self, copy: Point, priority: Priority) {
        self.line.insert((Reverse(priority), copy.operation, copy.stream));
    }

    /// Gives a free lane to the first in line.
    pub fn grant(&mut self) -> Option<StreamId> {
        if self.holder.is_some() {
            return None;
        }
        self.holder = self.line.pop_first().map(|(.., stream)| stream);
        self.holder
    }

    /// Takes a copy off the lane, or out of the line.
    pub fn leave(&mut self, copy: Point, priority: Priority) {
        self.holder.take_if(|holder| *holder == copy.stream);
        self.line.remove(&(Reverse(priority), copy.operation, copy.stream));
    }
}
