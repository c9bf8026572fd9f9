//! The distinct stacks of a snapshot.
//!
//! Strings, frames and stacks are each numbered by their contents, whether or not the pickle shares them. One
//! that it does share is looked at once, so the work is bounded by the file's size.

use std::hash::Hash;
use std::num::NonZeroU32;
use std::sync::Arc;

use foldhash::{HashMap, HashMapExt};

use super::Problem;
use super::record::Field;
use crate::Frame;
use crate::limits::MAX_SNAPSHOT_FRAMES;
use crate::pickle::{Id, Value, Values};

/// The index of the stack with no frames.
pub(super) const EMPTY: u32 = 0;

pub(super) struct Stacks<'a> {
    values: &'a Values,
    /// For each string, dict and list of the pickle, its number among the texts, the frames or the stacks, once
    /// it is known, and plus one. Most stay `None`, whose untouched zeros take no memory.
    numbers: Vec<Option<NonZeroU32>>,
    /// PyTorch gives each event a list of its own, but of the same frames as many others.
    stack_of_frames: HashMap<&'a [Id], u32>,
    texts: Distinct<&'a [u8], Arc<str>>,
    frames: Distinct<(u32, u64, u32), Arc<Frame>>,
    stacks: Distinct<Vec<u32>, Vec<Arc<Frame>>>,
    frames_in_stacks: usize,
}

impl<'a> Stacks<'a> {
    pub(super) fn new(values: &'a Values) -> Self {
        Self {
            values,
            numbers: vec![None; values.count()],
            stack_of_frames: HashMap::new(),
            texts: Distinct::starting_with(b"", "".into()),
            frames: Distinct { numbers: HashMap::new(), items: Vec::new() },
            stacks: Distinct::starting_with(Vec::new(), Vec::new()),
            frames_in_stacks: 0,
        }
    }

    /// The index of the stack in a list of frames, which may be absent.
    pub(super) fn index_of(&mut self, frames: &Field<'_>) -> Result<u32, Problem> {
        let items = frames.items()?;
        self.once(frames, |this| {
            let Some(Value::List(ids)) = frames.id().map(|id| this.values.get(id)) else { return Ok(EMPTY) };
            if let Some(&stack) = this.stack_of_frames.get(ids) {
                return Ok(stack);
            }
            let key = items.map(|frame| this.frame(&frame)).collect::<Result<Vec<_>, _>>()?;
            let stack = this.stacks.number(key, |key| {
                this.frames_in_stacks += key.len();
                key.iter().map(|&frame| this.frames.get(frame)).collect()
            });
            if this.frames_in_stacks > MAX_SNAPSHOT_FRAMES {
                return Err(Problem::TooManyFrames);
            }
            this.stack_of_frames.insert(ids, stack);
            Ok(stack)
        })
    }

    pub(super) fn finish(self) -> Vec<Vec<Arc<Frame>>> {
        self.stacks.items
    }

    fn frame(&mut self, frame: &Field<'_>) -> Result<u32, Problem> {
        let read = |this: &mut Self| {
            let [file, line, name] = frame.fields(["filename", "line", "name"])?;
            // Frames of native code have no line, or a negative one.
            let line = if let Value::Unsigned(line) = line.value() { line } else { 0 };
            let key = (this.text(&file)?, line, this.text(&name)?);
            let texts = &this.texts;
            let make = |&(file, line, name): &_| {
                Arc::new(Frame { file: texts.get(file), line, name: texts.get(name) })
            };
            Ok(this.frames.number(key, make))
        };
        if let Value::Dict(_) = frame.value() { self.once(frame, read) } else { read(self) }
    }

    fn text(&mut self, field: &Field<'_>) -> Result<u32, Problem> {
        field.optional(Field::text)?;
        let Some(text) = field.id().and_then(|id| self.values.text(id)) else { return Ok(EMPTY) };
        self.once(field, |this| Ok(this.texts.number(text, |text| String::from_utf8_lossy(text).into())))
    }

    /// Numbers a value, of a kind that the caller has checked, the first time that it is met.
    fn once(
        &mut self,
        field: &Field<'_>,
        number: impl FnOnce(&mut Self) -> Result<u32, Problem>,
    ) -> Result<u32, Problem> {
        let Some(index) = field.id().map(|id| self.values.index_of(id)) else { return Ok(EMPTY) };
        if let Some(known) = self.numbers[index] {
            return Ok(known.get() - 1);
        }
        let number = number(self)?;
        self.numbers[index] = NonZeroU32::new(number + 1);
        Ok(number)
    }
}

/// Items that are numbered in the order in which their keys first appear.
struct Distinct<K, T> {
    numbers: HashMap<K, u32>,
    items: Vec<T>,
}

impl<K: Eq + Hash, T: Clone> Distinct<K, T> {
    fn starting_with(key: K, empty: T) -> Self {
        Self { numbers: HashMap::from_iter([(key, EMPTY)]), items: vec![empty] }
    }

    fn number(&mut self, key: K, make: impl FnOnce(&K) -> T) -> u32 {
        *self.numbers.entry(key).or_insert_with_key(|key| {
            self.items.push(make(key));
            self.items.len() as u32 - 1
        })
    }

    fn get(&self, number: u32) -> T {
        self.items[number as usize].clone()
    }
}
