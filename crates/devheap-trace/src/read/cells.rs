use std::num::IntErrorKind;

use csv::ByteRecord;

use super::header::{Column, Header};
use crate::Event;
use crate::error::{Excerpt, NumberFlaw, Problem};

#[derive(Clone, Copy)]
enum Action {
    Alloc,
    Free,
    Record,
    Oom,
    Step,
}

/// The event in a row, or none if the row is empty. Cells that its action does not use are ignored.
pub(super) fn event(row: &ByteRecord, header: &Header) -> Result<Option<Event>, Problem> {
    if let Some(stray) = row.iter().skip(header.width).map(bare).find(|cell| !cell.is_empty()) {
        return Err(Problem::StrayCell(Excerpt::new(stray)));
    }
    if row.iter().all(|cell| bare(cell).is_empty()) {
        return Ok(None);
    }
    let cell = |column: Column| {
        row.get(column.index)
            .map(bare)
            .filter(|text| !text.is_empty())
            .ok_or(Problem::MissingCell(column.name))
    };
    let number = |column: Column| {
        let text = cell(column)?;
        whole_number(text).map_err(|flaw| Problem::BadNumber {
            column: column.name,
            text: Excerpt::new(text),
            flaw,
        })
    };
    let word = cell(header.action)?;
    Ok(Some(match action(word).ok_or_else(|| Problem::UnknownAction(Excerpt::new(word)))? {
        Action::Alloc => Event::Alloc {
            id: number(header.id)?,
            size: number(header.size)?,
            stream: number(header.stream)?,
        },
        Action::Free => Event::Free { id: number(header.id)? },
        Action::Record => Event::Record { id: number(header.id)?, stream: number(header.stream)? },
        Action::Oom => Event::Oom { size: number(header.size)?, stream: number(header.stream)? },
        Action::Step => Event::Step,
    }))
}

/// Whether a line holds an action and a number, in whatever columns.
pub(super) fn looks_like_event(row: &ByteRecord) -> bool {
    row.iter().any(|cell| action(bare(cell)).is_some())
        && row.iter().any(|cell| whole_number(bare(cell)).is_ok())
}

/// A cell without its padding. A quote that follows a space is not one to the csv crate, so it goes here.
pub(super) fn bare(cell: &[u8]) -> &[u8] {
    match cell.trim_ascii() {
        [b'"', inner @ .., b'"'] => inner.trim_ascii(),
        cell => cell,
    }
}

fn action(word: &[u8]) -> Option<Action> {
    [("alloc", Action::Alloc), ("free", Action::Free), ("record", Action::Record), ("oom", Action::Oom), ("step", Action::Step)]
        .into_iter()
        .find_map(|(name, action)| word.eq_ignore_ascii_case(name.as_bytes()).then_some(action))
}

fn whole_number(text: &[u8]) -> Result<u64, NumberFlaw> {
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
