//! The values of a pickle, each stored once.
//!
//! They must not take much more memory than the file, in which an event can be as little as 40 bytes. So an [`Id`]
//! holds a value's kind, and a small number too, and each other kind has a table with no padding and no allocations.

use super::Problem;
use crate::limits::{MAX_SNAPSHOT_DEPTH, MAX_SNAPSHOT_EVENTS};

/// Names one of the [`Values`]. Two places that share a value hold the same id.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Id(u32);

/// The low bits of an [`Id`], which say what the rest of it is.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Tag {
    /// A place in [`CONSTANTS`].
    Constant,
    /// The number itself.
    SmallNumber,
    /// A place among the wide numbers, as is the next.
    Unsigned,
    Negative,
    /// A place among the strings.
    Text,
    /// A place among the containers, as is the next.
    List,
    Dict,
}

const TAG_BITS: u32 = 3;
const MAX_PAYLOAD: u32 = u32::MAX >> TAG_BITS;

/// The values that need no table. Each kind of unused value is at its discriminant.
const CONSTANTS: [Value<'_>; 7] = [
    Value::None,
    Value::Bool(false),
    Value::Bool(true),
    Value::Unused(Unused::Float),
    Value::Unused(Unused::HugeNumber),
    Value::Unused(Unused::Bytes),
    Value::Unused(Unused::Set),
];

impl Id {
    pub(super) const NONE: Self = Self::new(Tag::Constant, 0);
    pub(super) const FALSE: Self = Self::new(Tag::Constant, 1);
    pub(super) const TRUE: Self = Self::new(Tag::Constant, 2);
    /// Names no value, and so marks a gap in a table of ids.
    pub(super) const GAP: Self = Self::new(Tag::Constant, MAX_PAYLOAD);

    const fn new(tag: Tag, payload: u32) -> Self {
        Self(payload << TAG_BITS | tag as u32)
    }

    pub(super) const fn unused(kind: Unused) -> Self {
        Self::new(Tag::Constant, kind as u32)
    }

    #[inline(always)]
    fn at(tag: Tag, index: usize) -> Result<Self, Problem> {
        if index > MAX_PAYLOAD as usize {
            Err(Problem::TooManyValues)
        } else {
            Ok(Self::new(tag, index as u32))
        }
    }

    #[inline(always)]
    fn tag(self) -> Tag {
        match self.0 % (1 << TAG_BITS) {
            0 => Tag::Constant,
            1 => Tag::SmallNumber,
            2 => Tag::Unsigned,
            3 => Tag::Negative,
            4 => Tag::Text,
            5 => Tag::List,
            _ => Tag::Dict,
        }
    }

    #[inline(always)]
    fn payload(self) -> usize {
        (self.0 >> TAG_BITS) as usize
    }
}

/// A look at one value.
#[derive(Clone, Copy, Debug)]
pub(crate) enum Value<'a> {
    None,
    Bool(bool),
    Unsigned(u64),
    Negative(i64),
    /// Python lets a string hold half a surrogate pair, so it need not be UTF-8.
    Text(&'a [u8]),
    /// A list or a tuple.
    List(&'a [Id]),
    /// Keys and values in turn. Of two equal keys, the later counts.
    Dict(&'a [Id]),
    Unused(Unused),
}

/// A kind of value that is stepped over, because nothing in a snapshot that we read has it.
#[derive(Clone, Copy, Debug)]
pub(crate) enum Unused {
    Float = 3,
    HugeNumber,
    Bytes,
    Set,
}

impl Value<'_> {
    /// What it is, for a message.
    pub(crate) fn kind(self) -> &'static str {
        match self {
            Self::None => "None",
            Self::Unsigned(_) => "a number",
            Self::Negative(_) => "a negative number",
            Self::Text(_) => "a string",
            Self::List(_) => "a list",
            Self::Dict(_) => "a dict",
            Self::Bool(_) => "a bool",
            Self::Unused(Unused::Float) => "a float",
            Self::Unused(Unused::HugeNumber) => "a number past 64 bits",
            Self::Unused(Unused::Bytes) => "bytes",
            Self::Unused(Unused::Set) => "a set",
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Shape {
    List,
    Dict,
    Set,
}

/// Where a container's items are. Nearly all are filled in one go, and those share one allocation.
#[derive(Clone, Copy, Debug)]
struct Contents {
    start: u32,
    len: u32,
}

/// In place of a length: the container was filled in several batches, and `start` is its place among those.
const GROWN: u32 = u32::MAX;

/// Every value of a pickle. Each item and each byte of text takes a byte of the file, so 32 bits can count them.
#[derive(Debug)]
pub(crate) struct Values {
    wide_numbers: Vec<u64>,
    /// Every string, one after another.
    text: Vec<u8>,
    /// Where each string starts, and then where the last one ends.
    text_starts: Vec<u32>,
    contents: Vec<Contents>,
    /// For each container, how many levels it has, itself included.
    depths: Vec<u8>,
    packed: Vec<Id>,
    grown: Vec<Vec<Id>>,
    items: u64,
}

impl Values {
    pub(super) fn new() -> Self {
        Self {
            wide_numbers: Vec::new(),
            text: Vec::new(),
            text_starts: vec![0],
            contents: Vec::new(),
            depths: Vec::new(),
            packed: Vec::new(),
            grown: Vec::new(),
            items: 0,
        }
    }

    /// How many items all containers hold together.
    pub(crate) fn items(&self) -> u64 {
        self.items
    }

    /// How many strings, lists and dicts there are.
    pub(crate) fn count(&self) -> usize {
        self.contents.len() + self.text_starts.len() - 1
    }

    /// A number below [`Self::count`] that no other string, list or dict has. The value must be one of those.
    #[inline(always)]
    pub(crate) fn index_of(&self, id: Id) -> usize {
        id.payload() + if id.tag() == Tag::Text { self.contents.len() } else { 0 }
    }

    /// The memory that the tables have filled.
    pub(super) fn held_bytes(&self) -> usize {
        // A container that has grown leaves its first batch behind, and has an allocation of its own.
        const BYTES_PER_GROWN: usize = 64;
        size_of_val(&*self.wide_numbers)
            + self.text.len()
            + size_of_val(&*self.text_starts)
            + size_of_val(&*self.contents)
            + self.depths.len()
            + self.items as usize * size_of::<Id>()
            + self.grown.len() * BYTES_PER_GROWN
    }

    #[inline(always)]
    pub(crate) fn get(&self, id: Id) -> Value<'_> {
        let at = id.payload();
        match id.tag() {
            Tag::Constant => CONSTANTS[at],
            Tag::SmallNumber => Value::Unsigned(at as u64),
            Tag::Unsigned => Value::Unsigned(self.wide_numbers[at]),
            Tag::Negative => Value::Negative(self.wide_numbers[at] as i64),
            Tag::Text => Value::Text(self.text_at(at)),
            Tag::List => Value::List(self.items_at(at)),
            Tag::Dict => Value::Dict(self.items_at(at)),
        }
    }

    /// The value if it is a string. This is quicker than `get`, for the keys of a dict.
    #[inline]
    pub(crate) fn text(&self, id: Id) -> Option<&[u8]> {
        (id.tag() == Tag::Text).then(|| self.text_at(id.payload()))
    }

    #[inline(always)]
    pub(super) fn add_number(&mut self, number: i128) -> Result<Id, Problem> {
        let (tag, bits) = match (u64::try_from(number), i64::try_from(number)) {
            (Ok(small), _) if small <= MAX_PAYLOAD.into() => {
                return Ok(Id::new(Tag::SmallNumber, small as u32));
            }
            (Ok(unsigned), _) => (Tag::Unsigned, unsigned),
            (_, Ok(negative)) => (Tag::Negative, negative as u64),
            _ => return Ok(Id::unused(Unused::HugeNumber)),
        };
        self.wide_numbers.push(bits);
        Id::at(tag, self.wide_numbers.len() - 1)
    }

    pub(super) fn add_text(&mut self, bytes: &[u8]) -> Result<Id, Problem> {
        self.text.extend_from_slice(bytes);
        self.text_starts.push(self.text.len() as u32);
        Id::at(Tag::Text, self.text_starts.len() - 2)
    }

    #[inline(always)]
    pub(super) fn add_empty(&mut self, shape: Shape) -> Result<Id, Problem> {
        let tag = match shape {
            Shape::List => Tag::List,
            Shape::Dict => Tag::Dict,
            Shape::Set => return Ok(Id::unused(Unused::Set)),
        };
        self.contents.push(Contents { start: 0, len: 0 });
        self.depths.push(1);
        Id::at(tag, self.contents.len() - 1)
    }

    /// Adds `items` to `container`, and says whether it was one of this `shape`.
    pub(super) fn extend(&mut self, container: Id, shape: Shape, items: &[Id]) -> Result<bool, Problem> {
        let at = match (shape, container.tag()) {
            (Shape::List, Tag::List) | (Shape::Dict, Tag::Dict) => container.payload(),
            _ => return Ok(shape == Shape::Set && container == Id::unused(Unused::Set)),
        };
        let deepest = items.iter().map(|&item| self.depth(item)).max().unwrap_or(0);
        if usize::from(deepest) >= MAX_SNAPSHOT_DEPTH {
            return Err(Problem::TooDeep);
        }
        if self.items_at(at).len() + items.len() > MAX_SNAPSHOT_EVENTS {
            return Err(Problem::TooManyItems);
        }
        self.depths[at] = self.depths[at].max(deepest + 1);
        self.items += items.len() as u64;
        match self.contents[at] {
            Contents { len: 0, .. } => {
                self.contents[at] = Contents { start: self.packed.len() as u32, len: items.len() as u32 };
                self.packed.extend_from_slice(items);
            }
            Contents { start, len: GROWN } => self.grown[start as usize].extend_from_slice(items),
            Contents { .. } => {
                self.grown.push([self.items_at(at), items].concat());
                self.contents[at] = Contents { start: self.grown.len() as u32 - 1, len: GROWN };
            }
        }
        Ok(true)
    }

    #[inline(always)]
    fn text_at(&self, at: usize) -> &[u8] {
        &self.text[self.text_starts[at] as usize..self.text_starts[at + 1] as usize]
    }

    #[inline(always)]
    fn items_at(&self, at: usize) -> &[Id] {
        match self.contents[at] {
            Contents { start, len: GROWN } => &self.grown[start as usize],
            Contents { start, len } => &self.packed[start as usize..][..len as usize],
        }
    }

    #[inline(always)]
    fn depth(&self, id: Id) -> u8 {
        if matches!(id.tag(), Tag::List | Tag::Dict) { self.depths[id.payload()] } else { 0 }
    }
}
