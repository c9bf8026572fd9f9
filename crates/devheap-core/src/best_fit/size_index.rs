//! The holes of one class, ordered by size.

use super::bin::{BINS, Path, bin_of};
use super::node::{Link, NONE, Node, SizeLinks};

/// Two levels of bitmaps lead to the next bin that is not empty. A bin is a binary trie on the rest
/// of the size's bits, with a hole at every trie node, and holes of one size are chained behind the
/// one in the trie.
///
/// A bin nearly always holds a single size, which makes every operation a few instructions. At worst
/// it takes one step for each bit of the size, however many holes there are.
#[derive(Debug)]
pub(super) struct SizeIndex {
    filled_words: u32,
    filled_bins: [u64; WORDS],
    roots: [Link; BINS],
}

const WORDS: usize = BINS / 64;

impl SizeIndex {
    pub fn new() -> Self {
        Self { filled_words: 0, filled_bins: [0; WORDS], roots: [NONE; BINS] }
    }

    #[inline(always)]
    pub fn is_empty(&self) -> bool {
        self.filled_words == 0
    }

    /// Indexes a hole of this size, whose links are all `NONE`.
    #[inline(always)]
    pub fn insert(&mut self, nodes: &mut [Node], hole: Link, size: u64) {
        let bin = bin_of(size);
        nodes[hole].bin = bin as u32;
        let root = self.roots[bin];
        if root == NONE {
            self.roots[bin] = hole;
            self.filled_bins[bin / 64] |= 1 << (bin % 64);
            self.filled_words |= 1 << (bin / 64);
        } else {
            insert_below(nodes, root, hole, size);
        }
    }

    /// Takes a hole out, and leaves its links all `NONE`.
    #[inline(always)]
    pub fn remove(&mut self, nodes: &mut [Node], hole: Link) {
        let node = &nodes[hole];
        let bin = node.bin as usize % BINS;
        if node.by_size.is_alone() && self.roots[bin] == hole {
            self.roots[bin] = NONE;
            self.filled_bins[bin / 64] ^= 1 << (bin % 64);
            if self.filled_bins[bin / 64] == 0 {
                self.filled_words ^= 1 << (bin / 64);
            }
        } else {
            remove_shared(nodes, &mut self.roots[bin], hole);
        }
    }

    /// The head of the chain of the smallest holes that hold `size`.
    #[inline(always)]
    pub fn smallest_holding(&self, nodes: &[Node], size: u64) -> Link {
        let bin = bin_of(size);
        let root = self.roots[bin];
        if root != NONE {
            let found = if nodes[root].size == size { root } else { search_below(nodes, root, size) };
            if found != NONE {
                return found;
            }
        }
        self.smallest_above(nodes, bin)
    }

    /// The head of the chain of the smallest holes that are larger than this head.
    #[inline(always)]
    pub fn next_larger(&self, nodes: &[Node], head: Link) -> Link {
        let node = &nodes[head];
        let bin = node.bin as usize % BINS;
        if self.roots[bin] == head && node.by_size.is_leaf() {
            self.smallest_above(nodes, bin)
        } else {
            self.smallest_beyond(nodes, node.size)
        }
    }

    #[inline(never)]
    fn smallest_beyond(&self, nodes: &[Node], size: u64) -> Link {
        size.checked_add(1).map_or(NONE, |size| self.smallest_holding(nodes, size))
    }

    #[inline(always)]
    fn smallest_above(&self, nodes: &[Node], bin: usize) -> Link {
        let mut word = bin / 64;
        let mut bins = self.filled_bins[word] & (!1 << (bin % 64));
        if bins == 0 {
            let words = self.filled_words & (!1 << word);
            if words == 0 {
                return NONE;
            }
            word = words.trailing_zeros() as usize;
            bins = self.filled_bins[word];
        }
        let root = self.roots[(word * 64 + bins.trailing_zeros() as usize) % BINS];
        if nodes[root].by_size.is_leaf() { root } else { extreme_below(nodes, root, SMALLER) }
    }

    pub fn largest(&self, nodes: &[Node]) -> Link {
        let Some(word) = self.filled_words.checked_ilog2() else { return NONE };
        let bin = word * 64 + self.filled_bins[word as usize].ilog2();
        extreme_below(nodes, self.roots[bin as usize], LARGER)
    }

    /// The holes that hold `size`, smallest first.
    pub fn ascending<'a>(&'a self, nodes: &'a [Node], size: u64) -> impl Iterator<Item = Link> + 'a {
        let some = |link| (link != NONE).then_some(link);
        std::iter::successors(some(self.smallest_holding(nodes, size)), move |&hole| {
            let node = &nodes[hole];
            some(node.by_size.next).or_else(|| some(self.smallest_beyond(nodes, node.size)))
        })
    }
}

const SMALLER: usize = 0;
const LARGER: usize = 1;

#[inline(never)]
fn insert_below(nodes: &mut [Node], root: Link, hole: Link, size: u64) {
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

/// Removes a hole that shares its bin. The heir of a chain's head is the next of its size, or else any leaf
/// below it.
#[inline(never)]
fn remove_shared(nodes: &mut [Node], root: &mut Link, hole: Link) {
    let SizeLinks { previous, next, .. } = nodes[hole].by_size;
    if previous != NONE {
        nodes[hole].by_size = SizeLinks::default();
        nodes[previous].by_size.next = next;
        nodes[next].by_size.previous = previous;
        return;
    }
    let heir = match next {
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
    nodes[hole].by_size = SizeLinks::default();
}

fn detach_leaf(nodes: &mut [Node], top: Link) -> Link {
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
#[inline(never)]
fn search_below(nodes: &[Node], root: Link, size: u64) -> Link {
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
#[inline(never)]
fn extreme_below(nodes: &[Node], top: Link, side: usize) -> Link {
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
