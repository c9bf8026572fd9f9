//! Idle blocks in order of age, overall and within each class.
//!
//! ```text
//! all:        oldest  a1 <-> b1 <-> a2 <-> b2 <-> a3  newest
//! class a:            a1 <--------> a2 <--------> a3  <- newest_of[a]
//! class b:                   b1 <--------> b2         <- newest_of[b]
//! ```
//!
//! Each node is on both lists, so taking it from one end of either unlinks it from both in O(1).

use std::collections::HashMap;

use crate::SizeClass;

#[derive(Clone, Copy, Debug)]
struct Links {
    older: Option<usize>,
    newer: Option<usize>,
}

#[derive(Debug)]
struct Node<T> {
    class: SizeClass,
    block: T,
    overall: Links,
    in_class: Links,
}

#[derive(Debug)]
pub struct IdleBlocks<T> {
    nodes: Vec<Option<Node<T>>>,
    vacant: Vec<usize>,
    oldest: Option<usize>,
    newest: Option<usize>,
    newest_of: HashMap<SizeClass, usize>,
    bytes: u64,
}

impl<T> IdleBlocks<T> {
    pub fn new() -> Self {
        Self {
            nodes: Vec::new(),
            vacant: Vec::new(),
            oldest: None,
            newest: None,
            newest_of: HashMap::new(),
            bytes: 0,
        }
    }

    pub fn len(&self) -> usize {
        self.nodes.len() - self.vacant.len()
    }

    pub fn bytes(&self) -> u64 {
        self.bytes
    }

    pub fn push(&mut self, class: SizeClass, block: T) {
        let index = self.vacant.pop().unwrap_or_else(|| {
            self.nodes.push(None);
            self.nodes.len() - 1
        });
        let overall = Links { older: self.newest.replace(index), newer: None };
        let in_class = Links { older: self.newest_of.insert(class, index), newer: None };
        match overall.older {
            Some(older) => self.node(older).overall.newer = Some(index),
            None => self.oldest = Some(index),
        }
        if let Some(older) = in_class.older {
            self.node(older).in_class.newer = Some(index);
        }
        self.nodes[index] = Some(Node { class, block, overall, in_class });
        self.bytes += class.size();
    }

    pub fn take_newest(&mut self, class: SizeClass, mut accept: impl FnMut(&T) -> bool) -> Option<T> {
        let mut index = *self.newest_of.get(&class)?;
        while !accept(&self.node(index).block) {
            index = self.node(index).in_class.older?;
        }
        Some(self.remove(index).1)
    }

    pub fn take_oldest(&mut self) -> Option<(SizeClass, T)> {
        self.oldest.map(|index| self.remove(index))
    }

    fn remove(&mut self, index: usize) -> (SizeClass, T) {
        let Node { class, block, overall, in_class } = self.nodes[index].take().expect("links lead to nodes");
        match overall.older {
            Some(older) => self.node(older).overall.newer = overall.newer,
            None => self.oldest = overall.newer,
        }
        match overall.newer {
            Some(newer) => self.node(newer).overall.older = overall.older,
            None => self.newest = overall.older,
        }
        if let Some(older) = in_class.older {
            self.node(older).in_class.newer = in_class.newer;
        }
        match (in_class.newer, in_class.older) {
            (Some(newer), older) => self.node(newer).in_class.older = older,
            (None, Some(older)) => _ = self.newest_of.insert(class, older),
            (None, None) => _ = self.newest_of.remove(&class),
        }
        self.vacant.push(index);
        self.bytes -= class.size();
        (class, block)
    }

    fn node(&mut self, index: usize) -> &mut Node<T> {
        self.nodes[index].as_mut().expect("links lead to nodes")
    }
}
