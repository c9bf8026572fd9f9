//! Typed access to a pickle's dicts and lists, with errors that say where.

use std::cell::Cell;
use std::fmt;

use super::Problem;
use crate::pickle::{Id, Value, Values};

/// The keys that may be looked at beyond those in the file: enough for one event, repeated a million times.
/// PyTorch repeats none, and each repeat takes 2 bytes in the file but about 200 here.
const SPARE_KEYS: u64 = 20_000_000;

pub(super) struct Reader<'a> {
    values: &'a Values,
    /// A small file can refer to one huge dict a million times.
    keys_left: Cell<u64>,
}

impl<'a> Reader<'a> {
    pub(super) fn new(values: &'a Values) -> Self {
        Self { values, keys_left: Cell::new(values.items() + SPARE_KEYS) }
    }

    pub(super) fn root(&self, id: Id) -> Field<'_> {
        Field { reader: self, id: Some(id), parent: None, step: Step::Key("") }
    }
}

/// A place in the pickle, and the value there if it has one.
#[derive(Clone, Copy)]
pub(super) struct Field<'a> {
    reader: &'a Reader<'a>,
    id: Option<Id>,
    parent: Option<&'a Field<'a>>,
    step: Step,
}

#[derive(Clone, Copy)]
enum Step {
    Key(&'static str),
    Index(usize),
}

impl<'a> Field<'a> {
    /// The value's id, unless it is absent or `None`.
    #[inline(always)]
    pub(super) fn id(&self) -> Option<Id> {
        self.id.filter(|_| !matches!(self.value(), Value::None))
    }

    #[inline(always)]
    pub(super) fn value(&self) -> Value<'a> {
        let Some(id) = self.id else { return Value::None };
        self.reader.values.get(id)
    }

    /// This field, or `other` if this one is absent or `None`.
    pub(super) fn or(self, other: Self) -> Self {
        if self.id().is_some() { self } else { other }
    }

    /// Reads the value with `read`, unless it is absent or `None`.
    #[inline(always)]
    pub(super) fn optional<T>(&self, read: fn(&Self) -> Result<T, Problem>) -> Result<Option<T>, Problem> {
        self.id().map(|_| read(self)).transpose()
    }

    /// These entries of a dict, found in one pass.
    #[inline(always)]
    pub(super) fn fields<const N: usize>(&self, keys: [&'static str; N]) -> Result<[Field<'_>; N], Problem> {
        let Value::Dict(entries) = self.value() else { return Err(self.is_not("a dict")) };
        let Reader { values, keys_left } = self.reader;
        keys_left.set(keys_left.get().checked_sub(entries.len() as u64 / 2).ok_or(Problem::TooRepetitive)?);
        let mut fields = keys.map(|key| self.child(None, Step::Key(key)));
        for entry in entries.chunks_exact(2) {
            if let Some(key) = values.text(entry[0])
                && let Some(wanted) = keys.iter().position(|wanted| wanted.as_bytes() == key)
            {
                fields[wanted].id = Some(entry[1]);
            }
        }
        Ok(fields)
    }

    /// The items of a list. One that is absent has none.
    pub(super) fn items(&self) -> Result<impl ExactSizeIterator<Item = Field<'_>>, Problem> {
        let items = match self.value() {
            Value::List(items) => items,
            Value::None => &[],
            _ => return Err(self.is_not("a list")),
        };
        Ok(items.iter().enumerate().map(|(index, &id)| self.child(Some(id), Step::Index(index))))
    }

    #[inline(always)]
    pub(super) fn text(&self) -> Result<&'a [u8], Problem> {
        if let Value::Text(text) = self.value() { Ok(text) } else { Err(self.is_not("a string")) }
    }

    #[inline(always)]
    pub(super) fn number(&self) -> Result<u64, Problem> {
        match self.value() {
            Value::Unsigned(number) => Ok(number),
            _ => Err(self.is_not("a whole number from 0 to 2^64 - 1")),
        }
    }

    /// An address or a stream. PyTorch passes some through a signed type, which makes high ones negative.
    #[inline(always)]
    pub(super) fn pointer(&self) -> Result<u64, Problem> {
        if let Value::Negative(pointer) = self.value() { Ok(pointer as u64) } else { self.number() }
    }

    fn child(&self, id: Option<Id>, step: Step) -> Field<'_> {
        Field { reader: self.reader, id, parent: Some(self), step }
    }

    #[cold]
    fn is_not(&self, expected: &'static str) -> Problem {
        let path = Path(self.path());
        match self.id {
            Some(_) => Problem::WrongKind { path, found: self.value().kind(), expected },
            None => Problem::Missing(path),
        }
    }

    fn path(&self) -> String {
        match (self.parent.map(Field::path).unwrap_or_default(), self.step) {
            (above, Step::Index(index)) => format!("{above}[{index}]"),
            (above, Step::Key(key)) if above.is_empty() => key.to_owned(),
            (above, Step::Key(key)) => format!("{above}.{key}"),
        }
    }
}

/// The way to a value, as in `device_traces[0][12].size`. It holds no text from the file.
#[derive(Debug)]
pub(crate) struct Path(String);

impl fmt::Display for Path {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "`{}`", self.0)
    }
}
