use std::time::Duration;

const UNITS: [(&str, u128); 8] = [
    ("h", 3_600_000_000_000),
    ("m", 60_000_000_000),
    ("s", 1_000_000_000),
    ("ms", 1_000_000),
    ("us", 1_000),
    ("ns", 1),
    ("µs", 1_000),
    ("μs", 1_000),
];

/// Go has no such unit, so it is read and never written.
const DAY: (&str, u128) = ("d", 24 * UNITS[0].1);

/// Reads Go's syntax, such as `1h30m` or `1.5s`, and days.
pub fn parse_duration(text: &str) -> Result<Duration, String> {
    if text.starts_with('-') {
        return Err(format!("the duration `{text}` is negative"));
    }
    nanoseconds(text.strip_prefix('+').unwrap_or(text))
        .and_then(|nanos| i64::try_from(nanos).ok())
        .map(|nanos| Duration::from_nanos(nanos as u64))
        .ok_or_else(|| {
            format!("`{text}` is no duration; write a number and a unit, such as 500ms, 5s or 1h30m")
        })
}

fn nanoseconds(mut text: &str) -> Option<u128> {
    if text == "0" {
        return Some(0);
    }
    let in_number = |c: char| c.is_ascii_digit() || c == '.';
    let mut total: u128 = 0;
    loop {
        let (number, rest) = text.split_at(text.find(|c| !in_number(c))?);
        let (unit, rest) = rest.split_at(rest.find(in_number).unwrap_or(rest.len()));
        let (_, scale) = UNITS.iter().chain([&DAY]).find(|(name, _)| *name == unit)?;
        let (whole, fraction) = number.split_once('.').unwrap_or((number, ""));
        let digits: u128 = format!("{whole}{fraction}").parse().ok()?;
        total =
            total.checked_add(digits.checked_mul(*scale)? / 10u128.checked_pow(fraction.len() as u32)?)?;
        if rest.is_empty() {
            return Some(total);
        }
        text = rest;
    }
}

pub fn format_duration(duration: Duration) -> String {
    let mut left = duration.as_nanos();
    let mut text = String::new();
    for (unit, scale) in UNITS {
        if left >= scale {
            text += &format!("{}{unit}", left / scale);
            left %= scale;
        }
    }
    if text.is_empty() { "0s".to_owned() } else { text }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn go_durations_are_read_and_written() {
        for (text, millis) in [
            ("0", 0),
            ("1.5s", 1500),
            ("+1h30m", 5_400_000),
            (".5m", 30_000),
            ("2000µs", 2),
            ("7d1h", 608_400_000),
        ] {
            let duration = Duration::from_millis(millis);
            assert_eq!(parse_duration(text), Ok(duration));
            assert_eq!(parse_duration(&format_duration(duration)), Ok(duration));
        }
        for text in ["", "5", "1w", "s", "1.2.3s", "5 s", "-1s", "9999999999h", "1s5"] {
            assert!(parse_duration(text).is_err(), "{text}");
        }
    }
}
