//! A call's cost as a fixed part and a part for each MiB, from its times at several sizes.

use devheap::sim::CallCost;

const MIB: f64 = (1 << 20) as f64;

/// The line through `(bytes, microseconds)` with the least squared relative error and no negative part.
/// With absolute errors, the largest size would decide the cost of the smallest.
pub fn fit(points: &[(u64, f64)]) -> CallCost {
    // Each point asks that `micros * u + micros_per_mib * v` be 1.
    let terms = || timed(points).map(|(mib, micros)| (1.0 / micros, mib / micros));
    let sum = |term: fn(f64, f64) -> f64| terms().map(|(u, v)| term(u, v)).sum::<f64>();
    let (u, v) = (sum(|u, _| u), sum(|_, v| v));
    let (uu, uv, vv) = (sum(|u, _| u * u), sum(|u, v| u * v), sum(|_, v| v * v));
    let determinant = uu * vv - uv * uv;
    let (fixed, per_mib) = ((u * vv - v * uv) / determinant, (v * uu - u * uv) / determinant);
    match terms().count() {
        0 => CallCost::default(),
        count if count == 1 || per_mib < 0.0 => CallCost::new(u / uu, 0.0),
        _ if fixed < 0.0 => CallCost::new(0.0, v / vv),
        _ => CallCost::new(fixed, per_mib),
    }
}

/// How far the line is from the point that it suits least, as a share of that point's time.
pub fn worst_error(cost: CallCost, points: &[(u64, f64)]) -> f64 {
    let errors = timed(points).map(|(mib, micros)| (cost.micros + cost.micros_per_mib * mib) / micros - 1.0);
    errors.map(f64::abs).fold(0.0, f64::max)
}

/// In MiB, and without the calls that were too short for the clock.
fn timed(points: &[(u64, f64)]) -> impl Iterator<Item = (f64, f64)> {
    points.iter().filter(|(_, micros)| *micros > 0.0).map(|&(bytes, micros)| (bytes as f64 / MIB, micros))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn points(micros: impl Fn(f64) -> f64) -> Vec<(u64, f64)> {
        (1..=10).map(|power| (1 << 20 << power, micros(f64::from(1 << power)))).collect()
    }

    #[test]
    fn a_line_is_found_again() {
        let points = points(|mib| 60.0 + 0.04 * mib);
        assert_eq!(fit(&points).to_string(), CallCost::new(60.0, 0.04).to_string());
        assert!(worst_error(fit(&points), &points) < 1e-9);
    }

    #[test]
    fn a_slow_largest_page_barely_moves_the_smallest_and_shows_as_an_error() {
        let points = points(|mib| if mib < 1024.0 { 30.0 } else { 3000.0 });
        let cost = fit(&points);
        assert!((cost.micros - 30.0).abs() < 1.0 && worst_error(cost, &points) > 0.9, "{cost}");
    }

    #[test]
    fn no_part_is_negative_or_no_number() {
        assert_eq!(fit(&points(|mib| 100.0 - 0.05 * mib)).micros_per_mib, 0.0);
        assert_eq!(fit(&points(|mib| mib - 1.0)).micros, 0.0);
        assert_eq!(fit(&[(2 << 20, 8.0), (4 << 20, 0.0)]), CallCost::new(8.0, 0.0));
        assert_eq!(fit(&[]), CallCost::default());
    }
}
