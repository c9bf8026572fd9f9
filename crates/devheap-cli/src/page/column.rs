//! A long list of numbers, in a form that is small in the file and quick for a browser to read.

use std::io::{self, Write};

use base64::prelude::{BASE64_STANDARD, Engine};
use flate2::Compression;
use flate2::write::ZlibEncoder;
use serde::ser::{Error, SerializeMap};
use serde::{Serialize, Serializer};

/// Serialized as `{"packed": TEXT}`: the differences between neighbours as little-endian doubles, deflated, in
/// Base64. Values up to 2^53 are exact.
#[derive(Default)]
pub(crate) struct Column(pub(crate) Vec<u64>);

impl Column {
    fn deflated(&self) -> io::Result<Vec<u8>> {
        let mut encoder = io::BufWriter::new(ZlibEncoder::new(Vec::new(), Compression::fast()));
        // The sum as the reader will have it, so that a rounded value does not spoil the later ones.
        let mut sum = 0.0;
        for &value in &self.0 {
            let difference = value as f64 - sum;
            sum += difference;
            encoder.write_all(&difference.to_le_bytes())?;
        }
        encoder.into_inner()?.finish()
    }
}

impl FromIterator<u64> for Column {
    fn from_iter<I: IntoIterator<Item = u64>>(values: I) -> Self {
        Self(Vec::from_iter(values))
    }
}

impl Serialize for Column {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        let mut map = serializer.serialize_map(Some(1))?;
        map.serialize_entry("packed", &BASE64_STANDARD.encode(self.deflated().map_err(S::Error::custom)?))?;
        map.end()
    }
}

/// `y` bytes from time `x` on.
#[derive(Serialize)]
pub(crate) struct Series {
    x: Column,
    y: Column,
}

impl FromIterator<(u64, u64)> for Series {
    fn from_iter<I: IntoIterator<Item = (u64, u64)>>(changes: I) -> Self {
        let (x, y) = changes.into_iter().unzip();
        Self { x: Column(x), y: Column(y) }
    }
}
