/// The bytes that a block or tensor should hold, which differ between ids, versions and positions.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Pattern {
    pub(crate) id: u64,
    /// Tells apart the contents that one id has had. For a block, it is the `alloc` row.
    pub(crate) version: usize,
}

const WORD: usize = size_of::<u64>();

impl Pattern {
    /// Writes the bytes that start at `position`, a multiple of 8.
    pub(crate) fn write(self, position: u64, bytes: &mut [u8]) {
        let word = self.words_from(position);
        let (whole, rest) = bytes.as_chunks_mut::<WORD>();
        whole.iter_mut().enumerate().for_each(|(index, bytes)| *bytes = word(index));
        rest.copy_from_slice(&word(whole.len())[..rest.len()]);
    }

    /// The position of the first wrong byte among those that start at `position`, a multiple of 8.
    pub(crate) fn first_mismatch(self, position: u64, bytes: &[u8]) -> Option<u64> {
        let word = self.words_from(position);
        let (whole, _) = bytes.as_chunks::<WORD>();
        let right_words =
            whole.iter().enumerate().take_while(|&(index, bytes)| *bytes == word(index)).count();
        let start = right_words * WORD;
        let wrong =
            bytes[start..].iter().zip(word(right_words)).position(|(&found, right)| found != right)?;
        Some(position + (start + wrong) as u64)
    }

    fn words_from(self, position: u64) -> impl Fn(usize) -> [u8; WORD] {
        let first = scramble(scramble(self.id) ^ self.version as u64).wrapping_add(position / WORD as u64);
        move |index| scramble(first.wrapping_add(index as u64)).to_le_bytes()
    }
}

/// A bijection that spreads nearby numbers over all 64 bits, and does not keep 0.
fn scramble(value: u64) -> u64 {
    let product = value.wrapping_add(1).wrapping_mul(0x9e37_79b9_7f4a_7c15);
    product ^ (product >> 32)
}
