//! The values of a pickle, each stored once.

use std::ops::Range;
use std::sync::Arc;

use super::Problem;
use crate::limits::{MAX_SNAPSHOT_DEPTH, MAX_SNAPSHOT_EVENTS, MAX_SNAPSHOT_MEMORY_BYTES};

/// What the system allocator adds to a small allocation, roughly.
const ALLOCATION_OVERHEAD: usize = 16;

/// Names one of the [`Values`]. Two places that share a value hold the same id.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Id(u32);

impl Id {
    pub(super) const NONE: Self = Self(0);

    /// Below [`Values::count`].
    pub(crate) fn index(self) -> usize {
        self.0 as usize
    }
}

/// A look at one value.
#[derive(Clone, Copy, Debug)]
pub(crate) enum Value<'a> {
    None,
    Unsigned(u64),
    Negative(i64),
    Text(&'a Arc<str>),
    /// A list or a tuple.
    List(&'a [Id]),
    /// Keys and values in turn. Of two equal keys, the later counts.
    Dict(&'a [Id]),
    Unused(Unused),
}

/// A kind of value that is stepped over, because nothing in a snapshot that we read has it.
#[derive(Clone, Copy, Debug)]
pub(crate) enum Unused {
    Bool,
    Float,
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
            Self::Unused(Unused::Bool) => "a bool",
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

#[derive(Clone, Copy, Debug)]
enum Node {
    None,
    Unsigned(u64),
    Negative(i64),
    Text(u32),
    Container { shape: Shape, depth: u8, contents: u32 },
    Unused(Unused),
}

/// A container's items. Nearly all are filled in one go, and those share one allocation.
#[derive(Debug)]
enum Contents {
    Packed(Range<usize>),
    Grown(Vec<Id>),
}

impl Contents {
    #[inline]
    fn items<'a>(&'a self, packed: &'a [Id]) -> &'a [Id] {
        match self {
            Self::Packed(range) => &packed[range.clone()],
            Self::Grown(items) => items,
        }
    }

    fn extend(&mut self, more: &[Id], packed: &mut Vec<Id>) {
        match self {
            Self::Packed(range) if range.start == range.end => {
                *range = packed.len()..packed.len() + more.len();
                packed.extend_from_slice(more);
            }
            Self::Packed(range) => *self = Self::Grown([&packed[range.clone()], more].concat()),
            Self::Grown(items) => items.extend_from_slice(more),
        }
    }
}

/// Every value of a pickle. The limit on memory keeps each table's length within 32 bits.
#[derive(Debug)]
pub(crate) struct Values {
    nodes: Vec<Node>,
    texts: Vec<Arc<str>>,
    contents: Vec<Contents>,
    packed: Vec<Id>,
    items: u64,
    held_bytes: u64,
}

impl Values {
    pub(super) fn new() -> Self {
        Self {
            nodes: vec![Node::None],
            texts: Vec::new(),
            contents: Vec::new(),
            packed: Vec::new(),
            items: 0,
            held_bytes: 0,
        }
    }

    /// How many values there are.
    pub(crate) fn count(&self) -> usize {
        self.nodes.len()
    }

    /// How many items all containers hold together.
    pub(crate) fn items(&self) -> u64 {
        self.items
    }

    #[inline(always)]
    pub(crate) fn get(&self, id: Id) -> Value<'_> {
        match self.nodes[id.index()] {
            Node::None => Value::None,
            Node::Unsigned(number) => Value::Unsigned(number),
            Node::Negative(number) => Value::Negative(number),
            Node::Text(text) => Value::Text(&self.texts[text as usize]),
            Node::Container { shape, contents, .. } => match shape {
                Shape::List => Value::List(self.contents[contents as usize].items(&self.packed)),
                Shape::Dict => Value::Dict(self.contents[contents as usize].items(&self.packed)),
                Shape::Set => Value::Unused(Unused::Set),
            },
            Node::Unused(kind) => Value::Unused(kind),
        }
    }

    /// The value if it is a string. This is quicker than `get`, for the keys of a dict.
    #[inline]
    pub(crate) fn text(&self, id: Id) -> Option<&str> {
        if let Node::Text(text) = self.nodes[id.index()] { Some(&self.texts[text as usize]) } else { None }
    }

    #[inline(always)]
    pub(super) fn add_number(&mut self, number: i128) -> Result<Id, Problem> {
        let node = u64::try_from(number).map(Node::Unsigned).or(i64::try_from(number).map(Node::Negative));
        self.add(node.unwrap_or(Node::Unused(Unused::HugeNumber)))
    }

    /// Python lets a string hold half a surrogate pair, so bytes that are not UTF-8 are no error.
    pub(super) fn add_text(&mut self, bytes: &[u8]) -> Result<Id, Problem> {
        let text = String::from_utf8_lossy(bytes);
        self.hold(2 * size_of::<Arc<str>>() + ALLOCATION_OVERHEAD + text.len())?;
        self.texts.push(text.into());
        self.add(Node::Text(self.texts.len() as u32 - 1))
    }

    pub(super) fn add_unused(&mut self, kind: Unused) -> Result<Id, Problem> {
        self.add(Node::Unused(kind))
    }

    #[inline(always)]
    pub(super) fn add_empty(&mut self, shape: Shape) -> Result<Id, Problem> {
        self.hold(size_of::<Contents>())?;
        self.contents.push(Contents::Packed(0..0));
        self.add(Node::Container { shape, depth: 1, contents: self.contents.len() as u32 - 1 })
    }

    /// Adds `items` to `container`, and says whether it was one of this `shape`.
    pub(super) fn extend(&mut self, container: Id, shape: Shape, items: &[Id]) -> Result<bool, Problem> {
        self.hold(size_of_val(items))?;
        let deepest = items.iter().map(|&item| self.depth(item)).max().unwrap_or(0);
        let (depth, contents) = match &mut self.nodes[container.index()] {
            Node::Container { shape: actual, depth, contents } if *actual == shape => {
                (depth, &mut self.contents[*contents as usize])
            }
            _ => return Ok(false),
        };
        if usize::from(deepest) >= MAX_SNAPSHOT_DEPTH {
            return Err(Problem::TooDeep);
        }
        if contents.items(&self.packed).len() + items.len() > MAX_SNAPSHOT_EVENTS {
            return Err(Problem::TooManyItems);
        }
        *depth = (deepest + 1).max(*depth);
        contents.extend(items, &mut self.packed);
        self.items += items.len() as u64;
        Ok(true)
    }

    /// Counts memory against the limit, before it is taken.
    #[inline]
    pub(super) fn hold(&mut self, bytes: usize) -> Result<(), Problem> {
        self.held_bytes += bytes as u64;
        if self.held_bytes > MAX_SNAPSHOT_MEMORY_BYTES { Err(Problem::TooManyValues) } else { Ok(()) }
    }

    #[inline(always)]
    fn add(&mut self, node: Node) -> Result<Id, Problem> {
        self.hold(size_of::<Node>())?;
        self.nodes.push(node);
        Ok(Id(self.nodes.len() as u32 - 1))
    }

    fn depth(&self, id: Id) -> u8 {
        if let Node::Container { depth, .. } = self.nodes[id.index()] { depth } else { 0 }
    }
}
