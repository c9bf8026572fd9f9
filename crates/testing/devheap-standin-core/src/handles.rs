//! Opaque handles whose values come back as soon as they are free, as a real driver's do.

use crate::{Outcome, violation};

const STRIDE: u64 = 16;

/// The live objects of one kind.
#[derive(Debug)]
pub struct Handles<T> {
    kind: &'static str,
    base: u64,
    dead_code: i32,
    slots: Vec<Option<T>>,
    vacant: Vec<usize>,
}

impl<T> Handles<T> {
    /// Tables with different `tag`s share no value. An unknown handle is answered with `dead_code`.
    pub fn new(kind: &'static str, tag: u64, dead_code: i32) -> Self {
        Self { kind, base: tag << 32, dead_code, slots: Vec::new(), vacant: Vec::new() }
    }

    /// Issues a handle, by preference the one that died last.
    pub fn insert(&mut self, value: T) -> u64 {
        let index = self.vacant.pop().unwrap_or_else(|| {
            self.slots.push(None);
            self.slots.len() - 1
        });
        self.slots[index] = Some(value);
        self.base + index as u64 * STRIDE
    }

    fn index(&self, handle: u64) -> Outcome<usize> {
        let offset = handle.wrapping_sub(self.base);
        let index = (offset / STRIDE) as usize;
        if offset.is_multiple_of(STRIDE) && self.slots.get(index).is_some_and(Option::is_some) {
            return Ok(index);
        }
        Err(violation(self.dead_code, format!("{handle:#x} is not a live {}", self.kind)))
    }

    /// The object behind a live handle.
    pub fn get(&mut self, handle: u64) -> Outcome<&mut T> {
        let index = self.index(handle)?;
        Ok(self.slots[index].as_mut().expect("the slot is live"))
    }

    /// Ends a live handle.
    pub fn remove(&mut self, handle: u64) -> Outcome<T> {
        let index = self.index(handle)?;
        self.vacant.push(index);
        Ok(self.slots[index].take().expect("the slot is live"))
    }

    /// Ends every handle that `doomed` picks, and says how many that was.
    pub fn remove_where(&mut self, doomed: impl Fn(&T) -> bool) -> usize {
        let before = self.vacant.len();
        for (index, slot) in self.slots.iter_mut().enumerate() {
            if slot.take_if(|value| doomed(value)).is_some() {
                self.vacant.push(index);
            }
        }
        self.vacant.len() - before
    }

    /// The handle of the first object that `wanted` picks.
    pub fn find(&self, wanted: impl Fn(&T) -> bool) -> Option<u64> {
        let index = self.slots.iter().position(|slot| slot.as_ref().is_some_and(&wanted))?;
        Some(self.base + index as u64 * STRIDE)
    }

    /// The live objects.
    pub fn values(&self) -> impl Iterator<Item = &T> {
        self.slots.iter().flatten()
    }

    /// How many handles are live.
    pub fn count(&self) -> usize {
        self.slots.len() - self.vacant.len()
    }
}
