//! The nodes that tile every range. They sit in one vector and link by index.

use std::ops::{Deref, DerefMut, Index, IndexMut};

use super::{Class, RangeId};

/// An index into [`Nodes`].
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(super) struct Link(pub u32);

/// Node 0 is never used, so a missing neighbour can be read and written like any other: it is not a hole.
pub(super) const NONE: Link = Link(0);

/// Spare, a block, or a hole of some class, as one number that compares in one instruction.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct State(u16);

impl State {
    /// Not part of any range, and waiting to be used again.
    pub const SPARE: Self = Self(Class::COUNT);
    pub const BLOCK: Self = Self(Class::COUNT + 1);

    #[inline]
    pub fn hole(class: Class) -> Self {
        Self(class.number())
    }

    #[inline]
    pub fn class(self) -> Option<Class> {
        Class::new(self.0)
    }
}

#[derive(Clone, Copy, Debug)]
pub(super) struct Node {
    pub offset: u64,
    pub size: u64,
    pub stamp: u64,
    pub range: RangeId,
    pub state: State,
    /// A hole's size bin.
    pub bin: u16,
    /// The neighbours by offset. A spare node's `after` is the next spare one.
    pub before: Link,
    pub after: Link,
    /// A hole's place in its class's size index. All `NONE` in any other node.
    pub by_size: SizeLinks,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[repr(C)]
pub(super) struct SizeLinks {
    /// The chain of holes with this very size. Only its head, which has no `previous`, is in the trie.
    pub previous: Link,
    pub next: Link,
    pub children: [Link; 2],
}

impl SizeLinks {
    #[inline(always)]
    pub fn is_leaf(&self) -> bool {
        both(self.children[0], self.children[1]) == 0
    }

    /// Whether the hole has neither holes of its size nor others below it.
    #[inline(always)]
    pub fn is_alone(&self) -> bool {
        both(self.previous, self.next) | both(self.children[0], self.children[1]) == 0
    }
}

/// Two links that lie side by side, in one load.
#[inline(always)]
fn both(first: Link, second: Link) -> u64 {
    u64::from(first.0) | u64::from(second.0) << 32
}

impl Node {
    pub const SPARE: Self = Self {
        offset: 0,
        size: 0,
        stamp: 0,
        range: RangeId(0),
        state: State::SPARE,
        bin: 0,
        before: NONE,
        after: NONE,
        by_size: SizeLinks { previous: NONE, next: NONE, children: [NONE; 2] },
    };

    pub fn end(&self) -> u64 {
        self.offset + self.size
    }
}

impl Index<Link> for [Node] {
    type Output = Node;

    #[inline(always)]
    fn index(&self, link: Link) -> &Node {
        &self[link.0 as usize]
    }
}

impl IndexMut<Link> for [Node] {
    #[inline(always)]
    fn index_mut(&mut self, link: Link) -> &mut Node {
        &mut self[link.0 as usize]
    }
}

#[derive(Debug)]
pub(super) struct Nodes {
    all: Vec<Node>,
    /// Never `NONE` between calls, so that a split need not grow the vector halfway.
    first_spare: Link,
}

impl Nodes {
    pub fn new() -> Self {
        Self { all: vec![Node::SPARE; 2], first_spare: Link(1) }
    }

    /// Call [`Self::restock`] after taking a spare node from this.
    #[inline(always)]
    pub fn open(&mut self) -> OpenNodes<'_> {
        OpenNodes { nodes: &mut self.all, first_spare: &mut self.first_spare }
    }

    #[inline(always)]
    pub fn restock(&mut self) {
        if self.first_spare == NONE {
            self.add_spare();
        }
    }

    #[cold]
    fn add_spare(&mut self) {
        // Doubling would leave up to half of all bookkeeping unused.
        if self.all.len() == self.all.capacity() {
            self.all.reserve_exact(self.all.len() / 16 + 16);
        }
        self.first_spare =
            Link(self.all.len().try_into().expect("2^32 nodes take more memory than a host has"));
        self.all.push(Node::SPARE);
    }

    /// A link that names no node reads as spare.
    #[inline(always)]
    pub fn state(&self, link: Link) -> State {
        self.all.get(link.0 as usize).map_or(State::SPARE, |node| node.state)
    }

    pub fn insert(&mut self, node: Node) -> Link {
        let link = self.open().take_spare();
        self[link] = node;
        self.restock();
        link
    }

    /// Puts a node between the neighbours that it names.
    #[inline(always)]
    pub fn insert_between(&mut self, node: Node) -> Link {
        let mut all = self.open();
        let link = all.take_spare();
        all.nodes[link] = node;
        all.nodes[node.before].after = link;
        all.nodes[node.after].before = link;
        self.restock();
        link
    }

    /// Takes a node out of its range, joining its neighbours.
    pub fn remove(&mut self, link: Link) {
        let Node { before, after, .. } = self[link];
        self.open().make_spare(link);
        self[before].after = after;
        self[after].before = before;
    }

    /// Cuts the first `size` bytes off a node, into a new node with the same state and stamp.
    pub fn split_front(&mut self, link: Link, size: u64) -> Link {
        let whole = self[link];
        let front = self.insert_between(Node { size, after: link, ..whole });
        let rest = &mut self[link];
        (rest.offset, rest.size) = (whole.offset + size, whole.size - size);
        front
    }

    /// Cuts all but the first `size` bytes off a node, into a new node with the same state and stamp.
    pub fn split_back(&mut self, link: Link, size: u64) -> Link {
        let back = self.open().split_back(link, size);
        self.restock();
        back
    }

    /// Every node that is part of a range.
    pub fn in_use(&self) -> impl Iterator<Item = Link> {
        (0..).map(Link).take(self.all.len()).filter(|&link| self.state(link) != State::SPARE)
    }

    pub fn allocated_bytes(&self) -> usize {
        self.all.capacity() * size_of::<Node>()
    }
}

impl Deref for Nodes {
    type Target = [Node];

    #[inline(always)]
    fn deref(&self) -> &[Node] {
        &self.all
    }
}

impl DerefMut for Nodes {
    #[inline(always)]
    fn deref_mut(&mut self) -> &mut [Node] {
        &mut self.all
    }
}

/// The nodes as a slice, whose address and length stay in registers.
pub(super) struct OpenNodes<'a> {
    pub nodes: &'a mut [Node],
    first_spare: &'a mut Link,
}

impl OpenNodes<'_> {
    #[inline(always)]
    fn take_spare(&mut self) -> Link {
        let link = *self.first_spare;
        *self.first_spare = self.nodes[link].after;
        link
    }

    /// See [`Nodes::split_back`]. Copying one field at a time needs few registers.
    #[inline(always)]
    pub fn split_back(&mut self, link: Link, size: u64) -> Link {
        let back = self.take_spare();
        let nodes = &mut *self.nodes;
        nodes[back].size = std::mem::replace(&mut nodes[link].size, size) - size;
        nodes[back].offset = nodes[link].offset + size;
        nodes[back].stamp = nodes[link].stamp;
        nodes[back].range = nodes[link].range;
        nodes[back].state = nodes[link].state;
        let after = std::mem::replace(&mut nodes[link].after, back);
        (nodes[back].before, nodes[back].after) = (link, after);
        nodes[after].before = back;
        back
    }

    #[inline(always)]
    pub fn make_spare(&mut self, link: Link) {
        let node = &mut self.nodes[link];
        (node.state, node.after) = (State::SPARE, std::mem::replace(self.first_spare, link));
    }
}
