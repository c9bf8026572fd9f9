//! The holes of one class, ordered by size.

use super::bin::{Bin, LEVELS, Path, SLOTS};
use super::node::{Link, NONE, Nodes, SizeLinks};

/// Two levels of bitmaps lead to the next bin that is not empty. A bin is a binary trie on the rest
/// of the size's bits, with a hole at every trie node, and holes of one size are chained behind the
/// one in the trie.
///
/// A bin nearly always holds a single size, which makes every operation a few instructions. At worst
/// it takes one step for each bit of the size, however many holes there are.
#[derive(Debug)]
pub(super) struct SizeIndex {
    filled_levels: u64,
    filled_slots: [u32; LEVELS],
    roots: [[Link; SLOTS]; LEVELS],
}

impl SizeIndex {
    pub fn new() -> Box<Self> {
        Box::new(Self { filled_levels: 0, filled_slots: [0; LEVELS], roots: [[NONE; SLOTS]; LEVELS] })
    }

    #[inline(always)]
    pub fn insert(&mut self, nodes: &mut Nodes, hole: Link) {
        let node = &mut nodes[hole];
        node.by_size = SizeLinks::default();
        let Bin { level, slot } = Bin::of(node.size);
        let root = self.roots[level][slot];
        if root == NONE {
            self.roots[level][slot] = hole;
            self.filled_slots[level] |= 1 << slot;
            self.filled_levels |= 1 << level;
        } else {
            insert_below(nodes, root, hole);
        }
    }

    #[inline(always)]
    pub fn remove(&mut self, nodes: &mut Nodes, hole: Link) {
        let node = &nodes[hole];
        let SizeLinks { previous, next, children } = node.by_size;
        if previous != NONE {
            nodes[previous].by_size.next = next;
            nodes[next].by_size.previous = previous;
            return;
        }
        let Bin { level, slot } = Bin::of(node.size);
        let root = &mut self.roots[level][slot];
        if *root == hole && next | children[0] | children[1] == NONE {
            *root = NONE;
            self.filled_slots[level] &= !(1 << slot);
            self.filled_levels &= !(u64::from(self.filled_slots[level] == 0) << level);
        } else {
            remove_below(nodes, root, hole);
        }
    }

    /// The head of the chain of the smallest holes that hold `size`.
    #[inline(always)]
    pub fn smallest_holding(&self, nodes: &Nodes, size: u64) -> Link {
        if self.filled_levels == 0 {
            return NONE;
        }
        let Bin { mut level, slot } = Bin::of(size);
        let root = self.roots[level][slot];
        if root != NONE {
            let found = if nodes[root].size == size { root } else { search_below(nodes, root, size) };
            if found != NONE {
                return found;
            }
        }
        let mut slots = self.filled_slots[level] & (!1 << slot);
        if slots == 0 {
            let levels = self.filled_levels & (!1 << level);
            if levels == 0 {
                return NONE;
            }
            level = levels.trailing_zeros() as usize;
            slots = self.filled_slots[level];
        }
        extreme_below(nodes, self.roots[level][slots.trailing_zeros() as usize % SLOTS], SMALLER)
    }

    pub fn largest(&self, nodes: &Nodes) -> Link {
        let Some(level) = self.filled_levels.checked_ilog2() else { return NONE };
        let slot = self.filled_slots[level as usize].ilog2();
        extreme_below(nodes, self.roots[level as usize][slot as usize], LARGER)
    }

    /// The holes that hold `size`, smallest first.
    pub fn ascending<'a>(&'a self, nodes: &'a Nodes, size: u64) -> impl Iterator<Item = Link> + 'a {
        let some = |link| (link != NONE).then_some(link);
        std::iter::successors(some(self.smallest_holding(nodes, size)), move |&hole| {
            let node = &nodes[hole];
            some(node.by_size.next).or_else(|| some(self.smallest_holding(nodes, node.size.checked_add(1)?)))
        })
    }
}

const SMALLER: usize = 0;
const LARGER: usize = 1;

#[inline]
fn insert_below(nodes: &mut Nodes, root: Link, hole: Link) {
    let size = nodes[hole].size;
    let (mut at, mut path) = (root, Path::of(size));
    while nodes[at].size != size {
        let child = &mut nodes[at].by_size.children[path.turn()];
        if *child == NONE {
            *child = hole;
            return;
        }
        at = *child;
    }
    let next = std::mem::replace(&mut nodes[at].by_size.next, hole);
    nodes[hole].by_size = SizeLinks { previous: at, next, children: [NONE; 2] };
    nodes[next].by_size.previous = hole;
}

/// Removes the head of a chain. Its heir is the next of its size, or else any leaf below it.
fn remove_below(nodes: &mut Nodes, root: &mut Link, hole: Link) {
    let heir = match nodes[hole].by_size.next {
        NONE => detach_leaf(nodes, hole),
        next => next,
    };
    if heir != NONE {
        nodes[heir].by_size.previous = NONE;
        nodes[heir].by_size.children = nodes[hole].by_size.children;
    }
    let mut path = Path::of(nodes[hole].size);
    let mut place = root;
    while *place != hole {
        let parent = *place;
        place = &mut nodes[parent].by_size.children[path.turn()];
    }
    *place = heir;
}

fn detach_leaf(nodes: &mut Nodes, top: Link) -> Link {
    let (mut at, mut parent) = (top, None);
    while let Some(side) = nodes[at].by_size.children.iter().position(|&child| child != NONE) {
        parent = Some((at, side));
        at = nodes[at].by_size.children[side];
    }
    let Some((parent, side)) = parent else { return NONE };
    nodes[parent].by_size.children[side] = NONE;
    at
}

/// The best fit is on the size's own path, or else the least of the last larger subtree that it passed.
fn search_below(nodes: &Nodes, root: Link, size: u64) -> Link {
    let (mut at, mut path) = (root, Path::of(size));
    let (mut best, mut larger_subtree) = (NONE, NONE);
    let improves = |hole: Link, best: Link| {
        nodes[hole].size >= size && (best == NONE || nodes[hole].size < nodes[best].size)
    };
    while at != NONE {
        if improves(at, best) {
            best = at;
        }
        let (children, side) = (nodes[at].by_size.children, path.turn());
        if side == SMALLER && children[LARGER] != NONE {
            larger_subtree = children[LARGER];
        }
        at = children[side];
    }
    if larger_subtree == NONE {
        return best;
    }
    let least = extreme_below(nodes, larger_subtree, SMALLER);
    if improves(least, best) { least } else { best }
}

/// The smallest or largest hole of a subtree, which lies on the path that keeps to that side.
#[inline(always)]
fn extreme_below(nodes: &Nodes, top: Link, side: usize) -> Link {
    let (mut at, mut best) = (top, top);
    loop {
        let children = nodes[at].by_size.children;
        if children == [NONE; 2] {
            return best;
        }
        at = if children[side] != NONE { children[side] } else { children[1 - side] };
        if (nodes[at].size > nodes[best].size) == (side == LARGER) {
            best = at;
        }
    }
}
