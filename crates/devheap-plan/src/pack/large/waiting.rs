//! The items that wait for a place, searchable by when they live.

/// The sections `start..end` on a circle: `end` passes the number of sections if the span wraps around.
#[derive(Clone, Copy, Debug, Default)]
pub(super) struct Span {
    pub start: usize,
    pub end: usize,
}

impl Span {
    fn contains(self, other: Self) -> bool {
        self.start <= other.start && other.end <= self.end
    }
}

/// An item's place in the order of a pass. The lowest goes first.
pub(super) type Rank = usize;

const NO_RANK: Rank = Rank::MAX;

#[derive(Clone, Copy, Default)]
struct Node {
    /// A span that contains this one contains all those below the node.
    hull: Span,
    /// A span that does not contain this one, which may run backwards, contains none of them.
    intersection: Span,
    first: Rank,
}

/// A k-d tree of spans, in which each node knows the first rank below it. A search takes O(√n) steps at
/// worst, and usually O(log n).
pub(super) struct Waiting {
    nodes: Vec<Node>,
    leaf_of_item: Vec<usize>,
    leaf_of_rank: Vec<usize>,
}

impl Waiting {
    /// A tree with a leaf for each member, in which no item waits yet.
    pub fn new(spans: &[Span], members: &[usize]) -> Self {
        let nodes = vec![Node::default(); 2 * members.len().next_power_of_two()];
        let mut tree = Self { nodes, leaf_of_item: vec![0; spans.len()], leaf_of_rank: Vec::new() };
        tree.build(1, &mut members.iter().map(|&item| (item, spans[item])).collect::<Vec<_>>());
        tree
    }

    fn build(&mut self, node: usize, spans: &mut [(usize, Span)]) {
        let Some(&(item, first)) = spans.first() else { return };
        let (mut hull, mut intersection) = (first, first);
        for (_, span) in &*spans {
            hull = Span { start: hull.start.min(span.start), end: hull.end.max(span.end) };
            intersection =
                Span { start: intersection.start.max(span.start), end: intersection.end.min(span.end) };
        }
        self.nodes[node] = Node { hull, intersection, first: NO_RANK };
        if spans.len() == 1 {
            self.leaf_of_item[item] = node;
            return;
        }
        let by_start = intersection.start - hull.start > hull.end - intersection.end;
        let middle = spans.len() / 2;
        spans.select_nth_unstable_by_key(middle, |(_, span)| if by_start { span.start } else { span.end });
        let (left, right) = spans.split_at_mut(middle);
        self.build(2 * node, left);
        self.build(2 * node + 1, right);
    }

    /// Makes exactly these items wait, ranked in this order.
    pub fn refill(&mut self, order: &[usize]) {
        self.nodes.iter_mut().for_each(|node| node.first = NO_RANK);
        self.leaf_of_rank = order.iter().map(|&item| self.leaf_of_item[item]).collect();
        for (rank, &leaf) in self.leaf_of_rank.iter().enumerate() {
            let mut node = leaf;
            while node > 0 && self.nodes[node].first == NO_RANK {
                self.nodes[node].first = rank;
                node /= 2;
            }
        }
    }

    pub fn first(&self) -> Option<Rank> {
        Some(self.nodes[1].first).filter(|&rank| rank != NO_RANK)
    }

    /// The first of those that lie inside one of the spans. Counts the nodes that it visits.
    pub fn first_inside(&self, spans: impl Iterator<Item = Span>, visits: &mut u64) -> Option<Rank> {
        Some(spans.fold(NO_RANK, |first, span| self.search(1, span, first, visits)))
            .filter(|&it| it != NO_RANK)
    }

    fn search(&self, node: usize, span: Span, found: Rank, visits: &mut u64) -> Rank {
        *visits += 1;
        let Node { hull, intersection, first } = self.nodes[node];
        if first >= found || !span.contains(intersection) {
            return found;
        }
        if span.contains(hull) {
            return first;
        }
        let sooner = 2 * node + usize::from(self.nodes[2 * node].first != first);
        let found = self.search(sooner, span, found, visits);
        self.search(sooner ^ 1, span, found, visits)
    }

    pub fn remove(&mut self, rank: Rank) {
        let (mut node, mut first) = (self.leaf_of_rank[rank], NO_RANK);
        while node > 0 && self.nodes[node].first == rank {
            self.nodes[node].first = first;
            first = first.min(self.nodes[node ^ 1].first);
            node /= 2;
        }
    }
}
