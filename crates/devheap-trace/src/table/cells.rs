use std::num::IntErrorKind;

use csv::ByteRecord;

use super::header::Column;
use crate::error::{Excerpt, NumberFlaw, Problem};

/// A row's cells, which are given without their padding.
pub(crate) struct Row<'a> {
    pub(super) cells: &'a ByteRecord,
    /// The line on which it begins, counted from 1.
    pub(crate) line: u64,
    /// Whether a line ending follows it. Only a file's last row can lack one.
    pub(crate) is_ended: bool,
}

impl Row<'_> {
    /// The cell in a column, unless it is empty or left out.
    pub(crate) fn get(&self, column: Column) -> Option<&[u8]> {
        self.cells.get(column.index?).map(bare).filter(|text| !text.is_empty())
    }

    pub(crate) fn text(&self, column: Column) -> Result<&[u8], Problem> {
        self.get(column).ok_or(Problem::MissingCell(column.name))
    }

    pub(crate) fn number(&self, column: Column) -> Result<u64, Problem> {
        self.parsed(column, whole_number)
    }

    pub(crate) fn parsed<T>(
        &self,
        column: Column,
        parse: impl FnOnce(&[u8]) -> Result<T, NumberFlaw>,
    ) -> Result<T, Problem> {
        let text = self.text(column)?;
        parse(text).map_err(|flaw| Problem::BadNumber { column: column.name, text: Excerpt::new(text), flaw })
    }

    pub(crate) fn cells(&self) -> impl Iterator<Item = &[u8]> {
        self.cells.iter().map(bare)
    }

    /// How many cells it has, empty ones included.
    pub(crate) fn width(&self) -> usize {
        self.cells.len()
    }

    /// How many cells hold a whole number.
    pub(crate) fn numbers(&self) -> usize {
        self.cells().filter(|cell| whole_number(cell).is_ok()).count()
    }

    pub(super) fn is_empty(&self) -> bool {
        self.cells().all(<[u8]>::is_empty)
    }

    /// Refuses text past the header's last column, which is most often the end of a number such as `1,024`.
    pub(super) fn fits(&self, width: usize) -> Result<(), Problem> {
        match self.cells.iter().skip(width).map(bare).find(|cell| !cell.is_empty()) {
            Some(stray) => Err(Problem::StrayCell(Excerpt::new(stray))),
            None => Ok(()),
        }
    }
}

/// What a cell means, if it is one of `words` in any case.
pub(crate) fn keyword<T: Copy>(cell: &[u8], words: &[(&str, T)]) -> Option<T> {
    words.iter().find_map(|&(word, meaning)| cell.eq_ignore_ascii_case(word.as_bytes()).then_some(meaning))
}

/// A cell without its padding. A quote that follows a space is not one to the csv crate, so it goes here.
pub(super) fn bare(cell: &[u8]) -> &[u8] {
    match cell.trim_ascii() {
        [b'"', inner @ .., b'"'] => inner.trim_ascii(),
        cell => cell,
    }
}

pub(crate) fn signed_number(text: &[u8]) -> Result<i64, NumberFlaw> {
    let number = match text {
        [b'-', digits @ ..] => -i128::from(whole_number(digits)?),
        _ => whole_number(text)?.into(),
    };
    number.try_into().map_err(|_| NumberFlaw::Overflows)
}

pub(crate) fn whole_number(text: &[u8]) -> Result<u64, NumberFlaw> {
    let text = str::from_utf8(text).map_err(|_| NumberFlaw::NotANumber)?;
    // pandas writes a column with empty cells as floats. Three zeros could be thousands instead.
    let digits = text.strip_suffix(".0").or_else(|| text.strip_suffix(".00")).unwrap_or(text);
    let parsed = match digits.strip_prefix("0x").or_else(|| digits.strip_prefix("0X")) {
        Some(hex) => u64::from_str_radix(hex, 16),
        None => digits.parse().or_else(|error| written_out(text).map_or(Err(error), |digits| digits.parse())),
    };
    parsed.map_err(|error| {
        let is_float = text.parse::<f64>().is_ok() && text.contains(|c: char| c.is_ascii_digit());
        let is_separator = |c: char| c.is_whitespace() || ".,'_".contains(c);
        if *error.kind() == IntErrorKind::PosOverflow {
            NumberFlaw::Overflows
        } else if is_float && text.starts_with('-') {
            NumberFlaw::Negative
        } else if is_float && text.contains(['e', 'E']) {
            NumberFlaw::Exponent
        } else if text.chars().all(|c| c.is_ascii_digit() || is_separator(c)) {
            NumberFlaw::Separator
        } else {
            NumberFlaw::NotANumber
        }
    })
}

/// The digits of a number such as `1.024E+03`, if every one of them is there. A spreadsheet shortens
/// 154435584 to `1.54E+08`, so zeros that the exponent would add cannot be trusted.
fn written_out(text: &str) -> Option<String> {
    let (mantissa, exponent) = text.split_once(['e', 'E'])?;
    let (whole, fraction) = mantissa.split_once('.').unwrap_or((mantissa, ""));
    let (shifted, rest) = fraction.split_at_checked(exponent.parse().ok()?)?;
    rest.bytes().all(|digit| digit == b'0').then(|| format!("{whole}{shifted}"))
}
