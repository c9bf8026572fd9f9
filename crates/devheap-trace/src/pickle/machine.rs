//! The stack machine that turns opcodes into values.

use std::io::Read;

use super::input::Input;
use super::opcode::*;
use super::values::{Shape, Unused};
use super::{Flaw, Id, Problem, Values};
use crate::error::Excerpt;
use crate::limits::{
    MAX_SNAPSHOT_DEPTH, MAX_SNAPSHOT_EVENTS, MAX_SNAPSHOT_GROWTH, SPARE_SNAPSHOT_BYTES,
    SPARE_SNAPSHOT_OPCODES,
};

/// Python adds to a list in batches, but PyTorch's own pickler stacks a whole list up first.
const MAX_STACK: usize = MAX_SNAPSHOT_EVENTS + (1 << 16);

/// Picklers number the memo as they go, so it has no more entries than values were made, give or take these.
const MEMO_SLACK: usize = 1 << 16;

const OPCODES_BETWEEN_CHECKS: usize = 4096;

pub(super) struct Machine<R> {
    input: Input<R>,
    values: Values,
    stack: Vec<Id>,
    /// Where in `stack` each open group of values starts.
    marks: Vec<usize>,
    /// An entry that was never stored is [`Id::GAP`].
    memo: Vec<Id>,
    /// How many opcodes have pushed a value.
    pushes: usize,
}

impl<R: Read> Machine<R> {
    pub(super) fn new(bytes: R) -> Self {
        let (input, values) = (Input::new(bytes), Values::new());
        Self { input, values, stack: Vec::new(), marks: Vec::new(), memo: Vec::new(), pushes: 0 }
    }

    pub(super) fn run(mut self) -> Result<(Values, Id), Problem> {
        let mut opcodes = 0;
        loop {
            for _ in 0..OPCODES_BETWEEN_CHECKS {
                self.recall_run();
                if self.stack.len() > MAX_STACK {
                    return Err(Problem::TooManyItems);
                }
                match self.input.array()? {
                    [STOP] => return self.finish(),
                    [opcode] => self.step(opcode)?,
                }
            }
            opcodes += OPCODES_BETWEEN_CHECKS as u64;
            self.check_costs(opcodes)?;
        }
    }

    /// Stops a file that costs far more memory than its size, or takes time and builds nothing. No snapshot does.
    fn check_costs(&self, opcodes: u64) -> Result<(), Problem> {
        let held_bytes =
            (self.values.held_bytes() + size_of_val(&*self.memo) + size_of_val(&*self.stack)) as u64;
        if held_bytes > SPARE_SNAPSHOT_BYTES + MAX_SNAPSHOT_GROWTH * self.input.position() {
            Err(Problem::TooManyValues)
        } else if opcodes > SPARE_SNAPSHOT_OPCODES + held_bytes {
            Err(Problem::TooManyOpcodes)
        } else {
            Ok(())
        }
    }

    fn finish(self) -> Result<(Values, Id), Problem> {
        let root = self.top()?;
        self.input.finish()?;
        Ok((self.values, root))
    }

    /// Most of a snapshot is runs of references to keys and frames, so they have a loop of their own. It leaves
    /// to `step` one that is damaged or not wholly buffered.
    #[inline]
    fn recall_run(&mut self) {
        let buffered = self.input.buffered();
        let mut rest = buffered;
        loop {
            let (entry, after) = match *rest {
                [BINGET, entry, ref after @ ..] => (entry.into(), after),
                [LONG_BINGET, a, b, c, d, ref after @ ..] => (u32::from_le_bytes([a, b, c, d]), after),
                _ => break,
            };
            let Some(&value) = self.memo.get(entry as usize).filter(|&&value| value != Id::GAP) else {
                break;
            };
            self.stack.push(value);
            rest = after;
        }
        self.input.skip(buffered.len() - rest.len());
    }

    #[inline]
    fn step(&mut self, opcode: u8) -> Result<(), Problem> {
        let Self { input, values, .. } = self;
        let value = match opcode {
            NONE => Id::NONE,
            NEWTRUE => Id::TRUE,
            NEWFALSE => Id::FALSE,
            BINFLOAT => input.array::<8>().map(|_| Id::unused(Unused::Float))?,
            BININT1 => values.add_number(input.unsigned::<1>()?.into())?,
            BININT2 => values.add_number(input.unsigned::<2>()?.into())?,
            BININT => values.add_number(i32::from_le_bytes(input.array()?).into())?,
            LONG1 => values.add_number(input.counted::<1, _>(signed)?)?,
            LONG4 => values.add_number(input.counted::<4, _>(signed)?)?,

            SHORT_BINUNICODE | SHORT_BINSTRING => input.counted::<1, _>(|text| values.add_text(text))??,
            BINUNICODE | BINSTRING => input.counted::<4, _>(|text| values.add_text(text))??,
            BINUNICODE8 => input.counted::<8, _>(|text| values.add_text(text))??,
            SHORT_BINBYTES => input.counted::<1, _>(|_| Id::unused(Unused::Bytes))?,
            BINBYTES => input.counted::<4, _>(|_| Id::unused(Unused::Bytes))?,
            BINBYTES8 | BYTEARRAY8 => input.counted::<8, _>(|_| Id::unused(Unused::Bytes))?,

            EMPTY_LIST | EMPTY_TUPLE => values.add_empty(Shape::List)?,
            EMPTY_DICT => values.add_empty(Shape::Dict)?,
            EMPTY_SET => values.add_empty(Shape::Set)?,
            TUPLE1 => self.collect(Shape::List, Items::Last(1))?,
            TUPLE2 => self.collect(Shape::List, Items::Last(2))?,
            TUPLE3 => self.collect(Shape::List, Items::Last(3))?,
            TUPLE | LIST => self.collect(Shape::List, Items::Marked)?,
            DICT => self.collect(Shape::Dict, Items::Marked)?,
            FROZENSET => self.collect(Shape::Set, Items::Marked)?,

            BINGET => self.recall::<1>()?,
            LONG_BINGET => self.recall::<4>()?,
            DUP => self.top()?,
            _ => return self.rearrange(opcode),
        };
        self.stack.push(value);
        self.pushes += 1;
        Ok(())
    }

    /// Carries out an opcode that pushes nothing.
    #[inline]
    fn rearrange(&mut self, opcode: u8) -> Result<(), Problem> {
        match opcode {
            APPEND => self.add_to_container(Shape::List, Items::Last(1)),
            APPENDS => self.add_to_container(Shape::List, Items::Marked),
            SETITEM => self.add_to_container(Shape::Dict, Items::Last(2)),
            SETITEMS => self.add_to_container(Shape::Dict, Items::Marked),
            ADDITEMS => self.add_to_container(Shape::Set, Items::Marked),

            MEMOIZE => self.remember(self.memo.len()),
            BINPUT => self.input.unsigned::<1>().and_then(|entry| self.remember(entry as usize)),
            LONG_BINPUT => self.input.unsigned::<4>().and_then(|entry| self.remember(entry as usize)),

            MARK if self.marks.len() == MAX_SNAPSHOT_DEPTH => Err(Problem::TooDeep),
            MARK => {
                self.marks.push(self.stack.len());
                Ok(())
            }
            POP if self.stack.len() > self.floor() => self.discard(Items::Last(1)),
            POP | POP_MARK => self.discard(Items::Marked),

            PROTO => match self.input.array()? {
                [0..=5] => Ok(()),
                [protocol] => Err(Problem::UnknownProtocol(protocol)),
            },
            // A frame's length is only a hint for buffering.
            FRAME => self.input.array::<8>().map(drop),
            _ => Err(self.refusal(opcode)?),
        }
    }

    #[cold]
    fn refusal(&mut self, opcode: u8) -> Result<Problem, Problem> {
        let import =
            |module: &[u8], name: &[u8]| Problem::AsksToImport(Excerpt::new(&[module, name].join(&b'.')));
        let text = |id| self.values.text(id).unwrap_or(b"?");
        Ok(match (opcode, &self.stack[..]) {
            (GLOBAL | INST, _) => import(&self.input.start_of_line()?, &self.input.start_of_line()?),
            (STACK_GLOBAL, &[.., module, name]) => import(text(module), text(name)),
            (STACK_GLOBAL, _) => Problem::AsksTo("import something (STACK_GLOBAL)"),
            _ => {
                request_of(opcode).map_or_else(|| self.damaged(Flaw::UnknownOpcode(opcode)), Problem::AsksTo)
            }
        })
    }

    fn collect(&mut self, shape: Shape, items: Items) -> Result<Id, Problem> {
        let start = self.start_of(items)?;
        let container = self.values.add_empty(shape)?;
        self.move_into(container, shape, start)?;
        Ok(container)
    }

    #[inline(always)]
    fn add_to_container(&mut self, shape: Shape, items: Items) -> Result<(), Problem> {
        let start = self.start_of(items)?;
        self.move_into(self.below(start)?, shape, start)
    }

    #[inline(always)]
    fn move_into(&mut self, container: Id, shape: Shape, start: usize) -> Result<(), Problem> {
        let items = &self.stack[start..];
        if shape == Shape::Dict && !items.len().is_multiple_of(2) {
            return Err(self.damaged(Flaw::LoneKey));
        }
        if !self.values.extend(container, shape, items)? {
            return Err(self.damaged(Flaw::WrongContainer));
        }
        self.stack.truncate(start);
        Ok(())
    }

    fn discard(&mut self, items: Items) -> Result<(), Problem> {
        self.start_of(items).map(|start| self.stack.truncate(start))
    }

    #[inline]
    fn remember(&mut self, entry: usize) -> Result<(), Problem> {
        if entry > self.pushes + MEMO_SLACK {
            return Err(self.damaged(Flaw::StrayMemo(entry)));
        }
        let value = self.top()?;
        while entry > self.memo.len() {
            self.memo.push(Id::GAP);
        }
        match self.memo.get_mut(entry) {
            Some(known) => *known = value,
            None => self.memo.push(value),
        }
        Ok(())
    }

    #[inline]
    fn recall<const N: usize>(&mut self) -> Result<Id, Problem> {
        let entry = self.input.unsigned::<N>()? as usize;
        self.memo
            .get(entry)
            .copied()
            .filter(|&value| value != Id::GAP)
            .ok_or_else(|| self.damaged(Flaw::UnknownMemo(entry)))
    }

    /// Where `items` start in the stack. Their mark, if they have one, is closed.
    #[inline(always)]
    fn start_of(&mut self, items: Items) -> Result<usize, Problem> {
        match items {
            Items::Marked => self.marks.pop().ok_or_else(|| self.damaged(Flaw::MissingMark)),
            Items::Last(count) if self.stack.len() - self.floor() >= count => Ok(self.stack.len() - count),
            Items::Last(_) => Err(self.damaged(Flaw::MissingValue)),
        }
    }

    fn top(&self) -> Result<Id, Problem> {
        self.below(self.stack.len())
    }

    fn below(&self, place: usize) -> Result<Id, Problem> {
        self.stack[self.floor()..place].last().copied().ok_or_else(|| self.damaged(Flaw::MissingValue))
    }

    /// Opcodes reach no lower than the open mark.
    fn floor(&self) -> usize {
        self.marks.last().copied().unwrap_or(0)
    }

    #[cold]
    fn damaged(&self, flaw: Flaw) -> Problem {
        Problem::Damaged { at: self.input.position(), flaw }
    }
}

/// The values at the top of the stack that an opcode takes.
#[derive(Clone, Copy)]
enum Items {
    Last(usize),
    Marked,
}

/// A number in little-endian two's complement. One that does not fit comes out as the largest.
#[inline]
fn signed(bytes: &[u8]) -> i128 {
    match bytes {
        [] => 0,
        // A copy into a wider array would be a call, and stall the load after it.
        [low @ .., high] if low.len() < 16 => {
            low.iter().rfold((*high as i8).into(), |number: i128, &byte| number << 8 | i128::from(byte))
        }
        _ => i128::MAX,
    }
}
