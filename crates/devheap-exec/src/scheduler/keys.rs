use std::collections::HashMap;

use crate::runtime::Slot;
use crate::{Error, Result, Tensor};

/// The tensors that have been declared.
#[derive(Debug, Default)]
pub(super) struct Keys(pub HashMap<u64, Known>);

#[derive(Debug)]
pub(super) struct Known {
    pub slot: Slot,
    pub tensor: Tensor,
    /// Whether the plan may name its slot.
    pub is_planned: bool,
}

impl Keys {
    pub fn get(&self, key: u64) -> Result<&Known> {
        self.0.get(&key).ok_or_else(|| Error::invalid(format!("the key {key} has not been declared")))
    }
}
