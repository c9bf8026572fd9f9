//! The nodes that tile every range. They sit in one vector and link by index.

use std::ops::{Index, IndexMut};

use super::{Class, RangeId};

/// An index into [`Nodes`].
pub(super) type Link = u32;

/// Node 0 is never used, so a missing neighbour can be read like any other: it is not a hole.
pub(super) const NONE: Link = 0;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum State {
    /// Not part of any range, and waiting to be used again.
    Spare,
    Block,
    Hole(Class),
}

#[derive(Clone, Copy, Debug)]
pub(super) struct Node {
    pub offset: u64,
    pub size: u64,
    pub stamp: u64,
    pub range: RangeId,
    pub state: State,
    /// The neighbours by offset. A spare node's `after` is the next spare one.
    pub before: Link,
    pub after: Link,
    /// A hole's place in its class's size index.
    pub by_size: SizeLinks,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(super) struct SizeLinks {
    /// The chain of holes with this very size. Only its head, which has no `previous`, is in the trie.
    pub previous: Link,
    pub next: Link,
    pub children: [Link; 2],
}

impl Node {
    pub const SPARE: Self = Self {
        offset: 0,
        size: 0,
        stamp: 0,
        range: RangeId(0),
        state: State::Spare,
        before: NONE,
        after: NONE,
        by_size: SizeLinks { previous: NONE, next: NONE, children: [NONE; 2] },
    };

    pub fn end(&self) -> u64 {
        self.offset + self.size
    }
}

#[derive(Debug)]
pub(super) struct Nodes {
    all: Vec<Node>,
    first_spare: Link,
}

impl Nodes {
    pub fn new() -> Self {
        Self { all: vec![Node::SPARE], first_spare: NONE }
    }

    #[inline]
    pub fn get(&self, link: Link) -> Option<&Node> {
        self.all.get(link as usize)
    }

    #[inline]
    pub fn insert(&mut self, node: Node) -> Link {
        if self.first_spare == NONE {
            self.add_spare();
        }
        let link = self.first_spare;
        self.first_spare = std::mem::replace(&mut self[link], node).after;
        link
    }

    #[cold]
    fn add_spare(&mut self) {
        // Doubling would leave up to half of all bookkeeping unused.
        if self.all.len() == self.all.capacity() {
            self.all.reserve_exact(self.all.len() / 16 + 16);
        }
        self.first_spare =
            Link::try_from(self.all.len()).expect("2^32 nodes take more memory than a host has");
        self.all.push(Node::SPARE);
    }

    /// Takes a node out of its range, joining its neighbours.
    #[inline]
    pub fn remove(&mut self, link: Link) {
        let next_spare = std::mem::replace(&mut self.first_spare, link);
        let node = &mut self[link];
        let (before, after) = (node.before, node.after);
        (node.state, node.after) = (State::Spare, next_spare);
        self.join(before, after);
    }

    /// Makes two nodes neighbours. Node 0 absorbs the write when one is missing.
    #[inline]
    pub fn join(&mut self, before: Link, after: Link) {
        self[before].after = after;
        self[after].before = before;
    }

    /// Cuts the first `size` bytes off a node, into a new node with the same state and stamp.
    #[inline]
    pub fn split_front(&mut self, link: Link, size: u64) -> Link {
        let whole = self[link];
        let front = self.insert(Node { size, after: link, ..whole });
        self[whole.before].after = front;
        let rest = &mut self[link];
        (rest.offset, rest.size, rest.before) = (whole.offset + size, whole.size - size, front);
        front
    }

    /// Cuts all but the first `size` bytes off a node, into a new node with the same state and stamp.
    pub fn split_back(&mut self, link: Link, size: u64) -> Link {
        let whole = self[link];
        let back =
            self.insert(Node { offset: whole.offset + size, size: whole.size - size, before: link, ..whole });
        self[whole.after].before = back;
        (self[link].size, self[link].after) = (size, back);
        back
    }

    /// Every node that is part of a range.
    pub fn in_use(&self) -> impl Iterator<Item = (Link, &Node)> {
        (0..).zip(&self.all).filter(|(_, node)| node.state != State::Spare)
    }

    pub fn allocated_bytes(&self) -> usize {
        self.all.capacity() * size_of::<Node>()
    }
}

impl Index<Link> for Nodes {
    type Output = Node;

    #[inline]
    fn index(&self, link: Link) -> &Node {
        &self.all[link as usize]
    }
}

impl IndexMut<Link> for Nodes {
    #[inline]
    fn index_mut(&mut self, link: Link) -> &mut Node {
        &mut self.all[link as usize]
    }
}
