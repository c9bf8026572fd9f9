//! Markdown tables that also line up on a terminal.

use std::fmt;

/// A column of labels, then columns of figures.
pub struct Table {
    /// The header comes first.
    rows: Vec<Vec<String>>,
}

impl Table {
    pub fn new(corner: &str, headings: impl IntoIterator<Item = impl Into<String>>) -> Self {
        let mut table = Self { rows: Vec::new() };
        table.row(corner, headings.into_iter().map(Into::into));
        table
    }

    pub fn row(&mut self, label: &str, cells: impl IntoIterator<Item = String>) {
        self.rows.push([label.replace('|', "\\|")].into_iter().chain(cells).collect());
    }
}

impl fmt::Display for Table {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let width =
            |column: usize| self.rows.iter().map(|row| row[column].chars().count()).fold(1, usize::max);
        let widths: Vec<_> = (0..self.rows[0].len()).map(width).collect();
        for (index, row) in self.rows.iter().enumerate() {
            write!(f, "| {:<1$} |", row[0], widths[0])?;
            for (cell, &width) in row.iter().zip(&widths).skip(1) {
                write!(f, " {cell:>width$} |")?;
            }
            writeln!(f)?;
            if index == 0 {
                let rules: String = widths[1..].iter().map(|width| "-".repeat(width + 1) + ":|").collect();
                writeln!(f, "|{}|{rules}", "-".repeat(widths[0] + 2))?;
            }
        }
        Ok(())
    }
}

pub fn geometric_mean(values: impl ExactSizeIterator<Item = f64>) -> f64 {
    let count = values.len() as f64;
    (values.map(f64::ln).sum::<f64>() / count).exp()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn columns_line_up_and_labels_stay_in_their_cell() {
        let mut table = Table::new("Trace", ["ns"]);
        table.row("a|b", ["123.4".into()]);
        assert_eq!(table.to_string(), "| Trace |    ns |\n|-------|------:|\n| a\\|b  | 123.4 |\n");
    }

    #[test]
    fn the_mean_of_ratios_is_geometric() {
        assert!((geometric_mean([1.0, 2.0, 32.0].into_iter()) - 4.0).abs() < 1e-12);
    }
}
