//! Items that cannot grow, since a user may match on, build or implement all of their parts.

use std::collections::HashMap;

use public_api::PublicItem;
use rustdoc_types::{Attribute, Crate, GenericBound, Id, ItemEnum, StructKind, Trait, VariantKind};

type Reachable<'a> = HashMap<Id, &'a PublicItem>;

/// Names all the parts of such an item, so that adding one changes its line.
pub fn parts(id: Id, facade: &Crate, reachable: &Reachable) -> Option<String> {
    let item = &facade.index[&id];
    if item.attrs.contains(&Attribute::NonExhaustive) {
        return None;
    }
    let (verb, parts) = match &item.inner {
        ItemEnum::Enum(it) => ("has", it.variants.clone()),
        ItemEnum::Struct(it) => match &it.kind {
            StructKind::Plain { fields, has_stripped_fields: false } => ("has", fields.clone()),
            StructKind::Unit => ("has", Vec::new()),
            _ => return None,
        },
        ItemEnum::Variant(it) => match &it.kind {
            VariantKind::Struct { fields, .. } => ("has", fields.clone()),
            _ => return None,
        },
        ItemEnum::Trait(it) if !is_sealed(it, facade, reachable) => {
            let required = it.items.iter().filter(|id| is_required(&facade.index[id].inner));
            ("requires", required.copied().collect())
        }
        _ => return None,
    };
    let mut names = Vec::from_iter(parts.iter().filter_map(|id| facade.index[id].name.as_deref()));
    names.sort_unstable();
    Some(format!("{verb} only {{{}}}", names.join(", ")))
}

fn is_required(member: &ItemEnum) -> bool {
    match member {
        ItemEnum::Function(function) => !function.has_body,
        ItemEnum::AssocConst { value, .. } => value.is_none(),
        _ => true,
    }
}

/// Whether it needs a trait of ours that users cannot name.
fn is_sealed(it: &Trait, facade: &Crate, reachable: &Reachable) -> bool {
    it.bounds.iter().any(|bound| {
        let GenericBound::TraitBound { trait_: needed, .. } = bound else { return false };
        match facade.index.get(&needed.id).map(|item| &item.inner) {
            Some(ItemEnum::Trait(it)) if reachable.contains_key(&needed.id) => {
                is_sealed(it, facade, reachable)
            }
            _ => facade.paths.get(&needed.id).is_none_or(|summary| summary.path[0].starts_with("devheap")),
        }
    })
}
