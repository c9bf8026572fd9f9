//! Telling which column a header's cell means.

/// What a header may call a column, in any case. The usual name comes first.
pub(crate) type Names = &'static [&'static str];

/// What people put between the words of a name, or around its unit.
const PUNCTUATION: [char; 9] = [' ', '_', '-', '.', '/', '(', ')', '[', ']'];

/// Names shorter than this are one letter away from too many ordinary words, as `gaps` is from `maps`.
const SHORTEST_MISSPELT_NAME: usize = 5;

/// The name that the cell is, in any case.
pub(super) fn exact(cell: &[u8], names: Names) -> Option<&'static str> {
    names.iter().copied().find(|name| cell.eq_ignore_ascii_case(name.as_bytes()))
}

/// The name that the cell is, but for its punctuation and a unit: `Buffer ID`, or `Size (bytes)` but not `Size (KiB)`.
pub(crate) fn respelt(cell: &[u8], names: Names) -> Option<&'static str> {
    let squeeze = |text: &str| text.replace(PUNCTUATION, "").to_lowercase();
    let cell = squeeze(str::from_utf8(cell).ok()?);
    let units = units_of(&squeeze(names[0]));
    let is_unit = |rest: &str| rest.is_empty() || units.contains(&rest);
    names.iter().copied().find(|name| cell.strip_prefix(&squeeze(name)).is_some_and(is_unit))
}

/// How a header may write the unit that a column has anyway. A usual name has the same unit in every format.
fn units_of(usual_name: &str) -> &'static [&'static str] {
    match usual_name {
        "size" | "alignment" | "offset" | "hint" => &["b", "byte", "bytes", "inbytes"],
        "start" | "end" => &["us", "µs", "micros", "microseconds"],
        _ => &[],
    }
}

/// Whether a word of the cell contains one of the names, or is one typing error away from it. So `min_alignment`,
/// `Offset (KiB)`, `ofset` and `alignedTo` resemble a column, and `assignment` does not.
pub(crate) fn resembles(cell: &[u8], names: Names) -> bool {
    let is_near = |word: &str, name: &str| match name.len() {
        SHORTEST_MISSPELT_NAME.. => word.contains(name) || strsim::osa_distance(word, name) == 1,
        _ => word.trim_end_matches('s') == name.trim_end_matches('s'),
    };
    let cell = String::from_utf8_lossy(cell).to_lowercase();
    cell.split(|c: char| !c.is_alphabetic()).any(|word| names.iter().any(|name| is_near(word, name)))
}
