use crate::SizeClass;

/// The allocator behind an [`LruPool`](crate::LruPool).
pub trait Backing {
    /// What owns or names a block. The pool only stores it, so the memory can be a device's.
    type Block;
    /// Why an allocation failed.
    type Error;

    /// Allocates a block with the class's size and alignment.
    fn allocate(&mut self, class: SizeClass) -> Result<Self::Block, Self::Error>;

    /// Takes back a block that was allocated with this class.
    fn release(&mut self, class: SizeClass, block: Self::Block);

    /// Whether releasing blocks could cure this error. If not, the pool keeps its idle blocks and
    /// does not retry.
    fn is_out_of_memory(&self, _error: &Self::Error) -> bool {
        true
    }
}

pub(super) type Observer<T> = Box<dyn FnMut(SizeClass, &T) + Send>;

/// A backing, and those who are told of its calls.
pub(super) struct Observed<B: Backing> {
    pub backing: B,
    pub on_allocate: Vec<Observer<B::Block>>,
    pub on_release: Vec<Observer<B::Block>>,
}

impl<B: Backing> Observed<B> {
    pub fn allocate(&mut self, class: SizeClass) -> Result<B::Block, B::Error> {
        let block = self.backing.allocate(class)?;
        self.on_allocate.iter_mut().for_each(|observer| observer(class, &block));
        Ok(block)
    }

    pub fn release(&mut self, blocks: Vec<(SizeClass, B::Block)>) {
        for (class, block) in blocks {
            self.on_release.iter_mut().for_each(|observer| observer(class, &block));
            self.backing.release(class, block);
        }
    }
}
