//! Which requests can share a cached block.

/// How a requested size becomes a block's size. Coarser rounding gives more hits and wastes more bytes.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum Rounding {
    /// The size as it is.
    #[default]
    Exact,
    /// The next power of two, which wastes less than half of a block.
    PowerOfTwo,
}

impl Rounding {
    /// The class of the blocks that serve this request, or `None` for a size of 0, which needs none.
    ///
    /// A backing can pad the class's size to its alignment without overflow.
    pub fn classify(self, size: u64, alignment: u64) -> Result<Option<SizeClass>, SizeClassError> {
        if !alignment.is_power_of_two() {
            return Err(SizeClassError::Alignment { alignment });
        }
        let rounded = match self {
            _ if size == 0 => return Ok(None),
            Self::Exact => Some(size),
            Self::PowerOfTwo => size.checked_next_power_of_two(),
        };
        match rounded.filter(|rounded| rounded.checked_next_multiple_of(alignment).is_some()) {
            Some(size) => Ok(Some(SizeClass { size, alignment })),
            None => Err(SizeClassError::Overflow { size, alignment }),
        }
    }
}

/// A rounded size and an alignment. Blocks of one class are interchangeable.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct SizeClass {
    size: u64,
    alignment: u64,
}

impl SizeClass {
    /// The bytes in a block: never 0.
    pub fn size(self) -> u64 {
        self.size
    }

    /// A power of two that divides a block's address.
    pub fn alignment(self) -> u64 {
        self.alignment
    }
}

/// A request that no block can serve.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum SizeClassError {
    /// The alignment is not a power of two.
    #[error("the alignment {alignment} is not a power of two")]
    Alignment {
        /// The requested alignment.
        alignment: u64,
    },
    /// The size, rounded and aligned, does not fit in 64 bits.
    #[error("{size} bytes, rounded and aligned to {alignment}, do not fit in 64 bits")]
    Overflow {
        /// The requested size.
        size: u64,
        /// The requested alignment.
        alignment: u64,
    },
}
