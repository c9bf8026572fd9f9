//! Repeated measurements of one figure.

use std::fmt;

/// It prints as `median (least to most)`, with the precision that is asked for.
#[derive(Clone, Copy, Debug)]
pub struct Spread {
    pub median: f64,
    pub least: f64,
    pub most: f64,
}

impl Spread {
    /// With no samples, no figure is a number.
    pub fn of(samples: impl IntoIterator<Item = f64>) -> Self {
        let mut samples = Vec::from_iter(samples);
        samples.sort_by(f64::total_cmp);
        let at = |index: usize| samples.get(index).copied().unwrap_or(f64::NAN);
        let last = samples.len().saturating_sub(1);
        Self { median: (at(last / 2) + at(samples.len() / 2)) / 2.0, least: at(0), most: at(last) }
    }

    /// The ratio of the medians, between the extremes that any two samples give.
    pub fn over(self, other: Self) -> Self {
        Self {
            median: self.median / other.median,
            least: self.least / other.most,
            most: self.most / other.least,
        }
    }

    /// `change` must keep the order of its arguments.
    pub fn map(self, change: impl Fn(f64) -> f64) -> Self {
        Self { median: change(self.median), least: change(self.least), most: change(self.most) }
    }
}

impl fmt::Display for Spread {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (Self { median, least, most }, digits) = (self, f.precision().unwrap_or(1));
        write!(f, "{median:.digits$} ({least:.digits$} to {most:.digits$})")
    }
}

#[cfg(test)]
mod tests {
    use super::Spread;

    #[test]
    fn a_ratio_spans_the_best_and_the_worst_pair() {
        let (ours, theirs) = (Spread::of([8.0, 2.0, 3.0, 5.0]), Spread::of([4.0, 1.0, 2.0]));
        assert_eq!(ours.to_string(), "4.0 (2.0 to 8.0)");
        assert_eq!(format!("{:.2}", ours.over(theirs)), "2.00 (0.50 to 8.00)");
    }
}
