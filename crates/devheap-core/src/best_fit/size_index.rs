//! The holes of one class, ordered by size.

use std::mem::replace;
use std::num::NonZeroU32;

use super::bin::{BINS, Path, bin_of};
use super::node::{Link, NONE, Node, SizeLinks, State};

/// Two levels of bitmaps lead to the next bin that is not empty. A bin is a binary trie on the rest
/// of the size's bits, with a hole at every trie node, and holes of one size are chained behind the
/// one in the trie.
///
/// A bin nearly always holds a single size, which makes every operation a few instructions. At worst
/// it takes one step for each bit of the size, however many holes there are.
///
/// The newest hole waits outside the bins, since the next call often takes it or merges with it. Every answer is the
/// same as if it were in its bin.
#[derive(Debug)]
pub(super) struct SizeIndex {
    /// May be `NONE`, whose size is 0.
    newest: Link,
    filled_words: u32,
    filled_bins: [u64; WORDS],
    roots: [Link; BINS],
}

const WORDS: usize = BINS / 64;

impl SizeIndex {
    pub fn new() -> Self {
        Self { newest: NONE, filled_words: 0, filled_bins: [0; WORDS], roots: [NONE; BINS] }
    }

    #[inline(always)]
    pub fn is_empty(&self) -> bool {
        self.filled_words | self.newest.0 == 0
    }

    /// Indexes a hole whose links are all `NONE`.
    #[inline(always)]
    pub fn insert(&mut self, nodes: &mut [Node], hole: Link) {
        let older = replace(&mut self.newest, hole);
        if older != NONE {
            self.put_in_bin(nodes, older);
        }
    }

    /// Puts the newest hole in its bin.
    #[inline(always)]
    pub fn settle(&mut self, nodes: &mut [Node]) {
        self.insert(nodes, NONE);
    }

    #[inline(always)]
    fn take_newest(&mut self) -> Link {
        replace(&mut self.newest, NONE)
    }

    #[inline(always)]
    fn put_in_bin(&mut self, nodes: &mut [Node], hole: Link) {
        let size = nodes[hole].size;
        let bin = bin_of(size);
        nodes[hole].bin = bin as u16;
        let root = self.roots[bin];
        if root == NONE {
            self.roots[bin] = hole;
            self.filled_bins[bin / 64] |= 1 << (bin % 64);
            self.filled_words |= 1 << (bin / 64);
        } else if nodes[root].size == size {
            chain(nodes, root, hole);
        } else {
            insert_below(nodes, root, hole, size);
        }
    }

    /// Takes a hole out, and leaves its links all `NONE`.
    #[inline(always)]
    pub fn remove(&mut self, nodes: &mut [Node], hole: Link) {
        if hole == self.newest {
            self.take_newest();
            return;
        }
        let node = &nodes[hole];
        let bin = usize::from(node.bin) % BINS;
        if self.roots[bin] == hole && node.by_size.is_alone() {
            self.clear(bin);
        } else if node.by_size.previous != NONE {
            unchain(nodes, hole);
        } else {
            self.remove_from_trie(nodes, bin, hole);
        }
    }

    #[cold]
    #[inline(never)]
    fn remove_from_trie(&mut self, nodes: &mut [Node], bin: usize, head: Link) {
        if nodes[self.newest].size == nodes[head].size {
            // It is the head's heir.
            self.settle(nodes);
        }
        remove_head(nodes, &mut self.roots[bin], head);
    }

    #[inline(always)]
    fn clear(&mut self, bin: usize) {
        self.roots[bin] = NONE;
        self.filled_bins[bin / 64] ^= 1 << (bin % 64);
        self.filled_words ^= u32::from(self.filled_bins[bin / 64] == 0) << (bin / 64);
    }

    /// As [`Self::take`] from the smallest holes that hold `size`. It gives up, with nothing changed, where the
    /// answer depends on a trie or on the order of a chain.
    #[inline(always)]
    pub fn take_quickly(&mut self, nodes: &mut [Node], size: u64, growth: Option<State>) -> Option<Link> {
        let grows = |nodes: &[Node], after: Link| Some(nodes[after].state) == growth;
        let newest = nodes[self.newest];
        if newest.size == size && !grows(nodes, newest.after) {
            return Some(self.take_newest());
        }
        let Some(mut bin) = self.filled_from(bin_of(size)) else {
            return (newest.size >= size).then(|| self.take_newest());
        };
        let mut root = self.roots[bin];
        let Node { size: found, after, by_size, .. } = nodes[root];
        if !by_size.is_leaf() || found < size {
            return None;
        }
        if (size..=found).contains(&newest.size) {
            if newest.size == found || !grows(nodes, newest.after) {
                return Some(self.take_newest());
            }
            // The newest can grow, so the root goes first.
            if by_size.next != NONE {
                return None;
            }
        } else if by_size.next != NONE {
            unchain(nodes, by_size.next);
            return Some(by_size.next);
        } else if grows(nodes, after) {
            if let Some(larger) = self.filled_above(bin) {
                (bin, root) = (larger, self.roots[larger]);
                if !nodes[root].by_size.is_alone() || (found..=nodes[root].size).contains(&newest.size) {
                    return None;
                }
            } else if newest.size > found {
                return Some(self.take_newest());
            }
        }
        self.clear(bin);
        Some(root)
    }

    /// Takes out a hole of this head's size. If it is the only one and `growth` follows it, a larger one goes first.
    /// The index is [settled](Self::settle).
    #[inline(always)]
    pub fn take(&mut self, nodes: &mut [Node], head: Link, growth: Option<State>) -> Link {
        let Node { after, by_size, .. } = nodes[head];
        let mut hole = head;
        if by_size.next != NONE {
            // The hole behind the head was freed last, and taking it leaves the trie as it is.
            hole = by_size.next;
        } else if Some(nodes[after].state) == growth {
            let larger = self.next_larger(nodes, head);
            hole = if larger == NONE { head } else { larger };
        }
        self.remove(nodes, hole);
        hole
    }

    /// The head of the chain of the smallest holes in the bins that hold `size`.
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
    fn next_larger(&self, nodes: &[Node], head: Link) -> Link {
        let node = &nodes[head];
        let bin = usize::from(node.bin) % BINS;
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
        let Some(bin) = self.filled_above(bin) else { return NONE };
        let root = self.roots[bin];
        if nodes[root].by_size.is_leaf() { root } else { extreme_below(nodes, root, SMALLER) }
    }

    #[inline(always)]
    fn filled_from(&self, bin: usize) -> Option<usize> {
        self.first_filled(bin / 64, !0 << (bin % 64))
    }

    #[inline(always)]
    fn filled_above(&self, bin: usize) -> Option<usize> {
        self.first_filled(bin / 64, !1 << (bin % 64))
    }

    /// The first bin with a hole, among the `wanted` ones of this word and all those of later words.
    #[inline(always)]
    fn first_filled(&self, mut word: usize, wanted: u64) -> Option<usize> {
        let mut bins = self.filled_bins[word] & wanted;
        if bins == 0 {
            word = NonZeroU32::new(self.filled_words & (!1 << word))?.trailing_zeros() as usize;
            bins = self.filled_bins[word];
        }
        Some((word * 64 + bins.trailing_zeros() as usize) % BINS)
    }

    pub fn largest(&self, nodes: &[Node]) -> Link {
        let Some(word) = self.filled_words.checked_ilog2() else { return self.newest };
        let bin = word * 64 + self.filled_bins[word as usize].ilog2();
        let largest = extreme_below(nodes, self.roots[bin as usize], LARGER);
        if nodes[self.newest].size > nodes[largest].size { self.newest } else { largest }
    }

    /// The holes that hold `size`, smallest first.
    #[inline]
    pub fn ascending<'a>(&'a self, nodes: &'a [Node], size: u64) -> impl Iterator<Item = Link> + 'a {
        let some = |link| (link != NONE).then_some(link);
        let mut in_bins = self.smallest_holding(nodes, size);
        let mut newest = some(self.newest).filter(|_| nodes[self.newest].size >= size);
        std::iter::from_fn(move || {
            // Among the holes of its size, the newest comes right after the head.
            let node = &nodes[in_bins];
            let is_past = (node.size, node.by_size.previous != NONE) > (nodes[self.newest].size, false);
            newest.take_if(|_| in_bins == NONE || is_past).or_else(|| {
                let hole = some(in_bins)?;
                in_bins = some(node.by_size.next).unwrap_or_else(|| self.smallest_beyond(nodes, node.size));
                Some(hole)
            })
        })
    }
}

const SMALLER: usize = 0;
const LARGER: usize = 1;

#[cold]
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
    chain(nodes, at, hole);
}

/// Puts a hole right behind the head of its size.
#[inline(always)]
fn chain(nodes: &mut [Node], head: Link, hole: Link) {
    let next = replace(&mut nodes[head].by_size.next, hole);
    (nodes[hole].by_size.previous, nodes[hole].by_size.next) = (head, next);
    nodes[next].by_size.previous = hole;
}

/// Removes a hole that is not the head of its chain.
#[inline(always)]
fn unchain(nodes: &mut [Node], hole: Link) {
    let links = &mut nodes[hole].by_size;
    let (previous, next) = (replace(&mut links.previous, NONE), replace(&mut links.next, NONE));
    nodes[previous].by_size.next = next;
    nodes[next].by_size.previous = previous;
}

/// Removes a chain's head that shares its bin. Its heir is the next of its size, or else any leaf below it.
fn remove_head(nodes: &mut [Node], root: &mut Link, hole: Link) {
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
