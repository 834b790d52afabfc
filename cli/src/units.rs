//! Numbers in few characters, for people.

/// A count in at most five characters: `0.4`, `123`, `12.3k`.
pub fn count(value: f64) -> String {
    let (mut value, mut suffix) = (value, "");
    for larger in ["k", "M", "G", "T"] {
        if value >= 999.5 {
            (value, suffix) = (value / 1e3, larger);
        }
    }
    let has_decimal = value < 99.95 && (value.fract() != 0.0 || !suffix.is_empty());
    format!("{value:.*}{suffix}", usize::from(has_decimal))
}

pub fn time(seconds: f64) -> String {
    match seconds {
        ..0.00995 => format!("{:.1} ms", seconds * 1e3),
        ..0.9995 => format!("{:.0} ms", seconds * 1e3),
        ..9.995 => format!("{seconds:.2} s"),
        _ => format!("{seconds:.1} s"),
    }
}

pub fn percent(share: f64) -> String {
    format!("{:.0}%", 100.0 * share)
}

/// What `show` makes of a value, or a dash.
pub fn or_dash(value: Option<f64>, show: fn(f64) -> String) -> String {
    value.map_or("-".to_owned(), show)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn rounding_up_moves_to_the_next_unit() {
        let counts = [0.0, 0.44, 7.0, 99.96, 999.6, 12_340.0, 999_600.0].map(count);
        assert_eq!(counts, ["0", "0.4", "7", "100", "1.0k", "12.3k", "1.0M"]);
        assert_eq!([0.0042, 0.00996, 0.9996, 75.0].map(time), ["4.2 ms", "10 ms", "1.00 s", "75.0 s"]);
    }
}
