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
    /// A hole's size bin.
    pub bin: u32,
    /// The neighbours by offset. A spare node's `after` is the next spare one.
    pub before: Link,
    pub after: Link,
    /// A hole's place in its class's size index. All `NONE` in any other node.
    pub by_size: SizeLinks,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(super) struct SizeLinks {
    /// The chain of holes with this very size. Only its head, which has no `previous`, is in the trie.
    pub previous: Link,
    pub next: Link,
    pub children: [Link; 2],
}

impl SizeLinks {
    #[inline(always)]
    pub fn is_leaf(&self) -> bool {
        self.children[0].0 | self.children[1].0 == NONE.0
    }

    /// Whether the hole has neither holes of its size nor others below it.
    #[inline(always)]
    pub fn is_alone(&self) -> bool {
        self.children[0].0 | self.children[1].0 | self.next.0 | self.previous.0 == NONE.0
    }
}

impl Node {
    pub const SPARE: Self = Self {
        offset: 0,
        size: 0,
        stamp: 0,
        range: RangeId(0),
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
    /// Each node's state. Most looks at a neighbour end here, and apart they fit the cache.
    states: Vec<State>,
    /// Never `NONE` between calls, so that a split need not grow the vectors halfway.
    first_spare: Link,
}

impl Nodes {
    pub fn new() -> Self {
        Self { all: vec![Node::SPARE; 2], states: vec![State::SPARE; 2], first_spare: Link(1) }
    }

    /// Call [`Self::restock`] after taking a spare node from this.
    #[inline(always)]
    pub fn open(&mut self) -> OpenNodes<'_> {
        let states = &mut self.states[..self.all.len()];
        OpenNodes { nodes: &mut self.all, states, first_spare: &mut self.first_spare }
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
            let more = self.all.len() / 16 + 16;
            self.all.reserve_exact(more);
            self.states.reserve_exact(more);
        }
        self.first_spare =
            Link(self.all.len().try_into().expect("2^32 nodes take more memory than a host has"));
        self.all.push(Node::SPARE);
        self.states.push(State::SPARE);
    }

    /// A link that names no node reads as spare.
    #[inline(always)]
    pub fn state(&self, link: Link) -> State {
        self.states.get(link.0 as usize).copied().unwrap_or(State::SPARE)
    }

    pub fn set_state(&mut self, link: Link, state: State) {
        self.states[link.0 as usize] = state;
    }

    pub fn insert(&mut self, node: Node, state: State) -> Link {
        let link = self.open().take_spare(node, state);
        self.restock();
        link
    }

    /// Puts a node between the neighbours that it names.
    #[inline(always)]
    pub fn insert_between(&mut self, node: Node, state: State) -> Link {
        let mut all = self.open();
        let link = all.take_spare(node, state);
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
        let front = self.insert_between(Node { size, after: link, ..whole }, self.state(link));
        let rest = &mut self[link];
        (rest.offset, rest.size) = (whole.offset + size, whole.size - size);
        front
    }

    /// Cuts all but the first `size` bytes off a node, into a new node with the same state and stamp.
    pub fn split_back(&mut self, link: Link, size: u64) -> Link {
        let whole = self[link];
        let back = Node { offset: whole.offset + size, size: whole.size - size, before: link, ..whole };
        self[link].size = size;
        self.insert_between(back, self.state(link))
    }

    /// Every node that is part of a range.
    pub fn in_use(&self) -> impl Iterator<Item = Link> {
        (0..).map(Link).take(self.all.len()).filter(|&link| self.state(link) != State::SPARE)
    }

    pub fn allocated_bytes(&self) -> usize {
        self.all.capacity() * size_of::<Node>() + self.states.capacity() * size_of::<State>()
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

/// The nodes as slices of one length, which stay in registers and share their bounds checks.
pub(super) struct OpenNodes<'a> {
    pub nodes: &'a mut [Node],
    states: &'a mut [State],
    first_spare: &'a mut Link,
}

impl OpenNodes<'_> {
    #[inline(always)]
    pub fn state(&mut self, link: Link) -> &mut State {
        &mut self.states[link.0 as usize]
    }

    #[inline(always)]
    pub fn take_spare(&mut self, node: Node, state: State) -> Link {
        let link = *self.first_spare;
        *self.first_spare = std::mem::replace(&mut self.nodes[link], node).after;
        *self.state(link) = state;
        link
    }

    #[inline(always)]
    pub fn make_spare(&mut self, link: Link) {
        self.nodes[link].after = std::mem::replace(self.first_spare, link);
        *self.state(link) = State::SPARE;
    }
}
