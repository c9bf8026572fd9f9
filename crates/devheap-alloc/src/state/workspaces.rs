//! Who has each byte of a workspace, or whose work may still touch it.
//!
//! To the arenas a workspace is one live block. Its parts have entries in the table of uses, and nothing else,
//! until it is closed: then the block is cut up, and each part gets a piece of its own.

use std::collections::BTreeMap;

use devheap_backend::Span;
use slab::Slab;
use smallvec::SmallVec;

use super::arena::IN_BOOKS;
use super::uses::{Fences, UsesKey};
use super::{Lease, Request, State, Wanted};
use crate::{InvalidRequest, Result};

#[derive(Clone, Copy, Debug)]
pub(crate) struct WorkspaceKey(usize);

#[derive(Clone, Copy, Debug)]
pub(crate) struct PartKey {
    pub uses: UsesKey,
    workspace: WorkspaceKey,
    offset: u64,
}

#[derive(Debug, Default)]
pub(super) struct Workspaces {
    open: Slab<Books>,
    /// The blocks of the parts that have outlived their workspace.
    orphans: BTreeMap<UsesKey, Lease>,
}

#[derive(Debug)]
struct Books {
    lease: Lease,
    request: Request,
    wanted: Wanted,
    /// By offset. They tile the workspace.
    stretches: BTreeMap<u64, Stretch>,
}

#[derive(Clone, Debug)]
struct Stretch {
    end: u64,
    tenant: Tenant,
}

#[derive(Clone, Debug)]
enum Tenant {
    Part { uses: UsesKey, len: u64 },
    Former(Fences),
}

impl State {
    pub fn open_workspace(&mut self, lease: Lease, request: Request, wanted: Wanted) -> (WorkspaceKey, Span) {
        self.admit(&lease, request.len, &request, &wanted);
        let (span, key) = (self.span(&lease, request.len), self.entry_key(&lease));
        let whole = Stretch { end: request.len, tenant: Tenant::Former(self.uses.fences(key)) };
        let books = Books { lease, request, wanted, stretches: BTreeMap::from([(0, whole)]) };
        (WorkspaceKey(self.workspaces.open.insert(books)), span)
    }

    pub fn place_part(&mut self, workspace: WorkspaceKey, offset: u64, len: u64) -> Result<Option<PartKey>> {
        let (books, alignment) = (&mut self.workspaces.open[workspace.0], self.settings.alignment);
        let end = offset.saturating_add(len);
        if end > books.request.len {
            return Err(InvalidRequest::OutOfBounds { start: offset, end, len: books.request.len }.into());
        } else if !offset.is_multiple_of(alignment) {
            return Err(InvalidRequest::Misaligned { offset, alignment }.into());
        } else if len == 0 {
            return Ok(None);
        }
        let end = end.next_multiple_of(alignment);

        let (mut former, mut covered, mut above) = (Fences::default(), SmallVec::<[u64; 8]>::new(), None);
        for (&start, stretch) in books.stretches.range(..end).rev().take_while(|(_, it)| it.end > offset) {
            let Tenant::Former(fences) = &stretch.tenant else {
                return Err(InvalidRequest::Occupied { offset: start.max(offset) }.into());
            };
            former.extend(fences.iter().filter(|&fence| !self.timelines.has_passed(fence)));
            covered.push(start);
            if stretch.end > end {
                above = Some(stretch.clone());
            }
        }
        for start in covered {
            if start > offset {
                books.stretches.remove(&start);
            } else if start < offset {
                books.stretches.get_mut(&start).expect(IN_BOOKS).end = offset;
            }
        }
        books.stretches.extend(above.map(|above| (end, above)));
        let uses = self.uses.insert_after(&former);
        books.stretches.insert(offset, Stretch { end, tenant: Tenant::Part { uses, len } });
        Ok(Some(PartKey { uses, workspace, offset }))
    }

    /// Ends a part of `len` bytes, and returns whether the outbox is due.
    pub fn vacate_part(&mut self, part: PartKey, len: u64) -> bool {
        if let Some(lease) = self.workspaces.orphans.remove(&part.uses) {
            return self.give_back(lease, len);
        }
        let stretches = &mut self.workspaces.open[part.workspace.0].stretches;
        stretches.get_mut(&part.offset).expect(IN_BOOKS).tenant = Tenant::Former(self.uses.fences(part.uses));
        self.uses.remove_key(part.uses);
        false
    }

    pub fn close_workspace(&mut self, workspace: WorkspaceKey) {
        let Books { lease, request, wanted, stretches } = self.workspaces.open.remove(workspace.0);
        self.dismiss(&lease, request.len);
        let (mut rest, mut pieces) = (Some(lease), join_vacant(stretches).into_iter().peekable());
        while let Some((start, Stretch { end, tenant })) = pieces.next() {
            let piece = match pieces.peek() {
                Some(_) => rest.as_mut().map(|rest| self.split(rest, end - start)),
                None => rest.take(),
            };
            let piece = piece.expect(IN_BOOKS);
            let (uses, len) = match &tenant {
                Tenant::Part { uses, len } => (*uses, *len),
                Tenant::Former(fences) => (self.uses.insert_after(fences), end - start),
            };
            self.attach_entry(&piece, uses);
            self.admit(&piece, len, &request, &wanted);
            match tenant {
                Tenant::Part { .. } => drop(self.workspaces.orphans.insert(uses, piece)),
                Tenant::Former(_) => drop(self.give_back(piece, len)),
            }
        }
    }
}

fn join_vacant(stretches: BTreeMap<u64, Stretch>) -> Vec<(u64, Stretch)> {
    let mut joined: Vec<(u64, Stretch)> = Vec::new();
    for (start, stretch) in stretches {
        match (joined.last_mut(), &stretch.tenant) {
            (Some((_, Stretch { end, tenant: Tenant::Former(below) })), Tenant::Former(fences)) => {
                below.extend(fences.iter());
                *end = stretch.end;
            }
            _ => joined.push((start, stretch)),
        }
    }
    joined
}
