//! Writing for people. A closed pipe is no reason to panic.

use std::io::{self, ErrorKind, Write};

use profcol_analysis::FunctionWeight;
use unicode_width::{UnicodeWidthChar, UnicodeWidthStr};

/// Spells out control characters, so that a name cannot move the cursor or start a line.
pub fn as_text(text: &str) -> String {
    let mut shown = String::with_capacity(text.len());
    for character in text.chars() {
        if character.is_control() { shown.extend(character.escape_default()) } else { shown.push(character) }
    }
    shown
}

/// As text, in at most `width` columns.
pub fn fitted(text: &str, width: usize) -> String {
    let (text, mut used) = (as_text(text), 0);
    if text.width() <= width {
        return text;
    }
    let fits = |character: &char| {
        used += character.width().unwrap_or(0);
        used < width
    };
    text.chars().take_while(fits).chain((width > 0).then_some('…')).collect()
}

/// As text, in exactly `width` columns.
pub fn padded(text: &str, width: usize) -> String {
    let text = fitted(text, width);
    format!("{text}{}", " ".repeat(width.saturating_sub(text.width())))
}

/// A function's name, and where its heaviest line is.
pub fn function_at(FunctionWeight { name, file, line, .. }: &FunctionWeight<'_>, width: usize) -> String {
    let place = (*line > 0).then(|| format!("  {}:{line}", file.rsplit('/').next().unwrap_or(file)));
    fitted(name, width) + &fitted(&place.unwrap_or_default(), width)
}

/// A value of a type that is written `KIND/UNIT`.
pub fn amount(value: f64, value_type: &str) -> String {
    let scales: &[_] = match value_type.rsplit('/').next() {
        Some("nanoseconds") => &[(1e9, " s"), (1e6, " ms"), (1e3, " µs"), (1.0, " ns")],
        Some("bytes") => {
            &[(1024.0 * 1024.0 * 1024.0, " GiB"), (1024.0 * 1024.0, " MiB"), (1024.0, " KiB"), (1.0, " B")]
        }
        Some("millionths") => return (value.round() / 1e6).to_string(),
        _ => &[],
    };
    let (size, name) = scales.iter().find(|(size, _)| value.abs() >= *size).unwrap_or(&(1.0, ""));
    format!("{}{name}", (100.0 * value / size).round() / 100.0)
}

pub fn url_of(endpoint: &str) -> String {
    let anywhere = ["0.0.0.0:", "[::]:", ":"].iter().find_map(|host| endpoint.strip_prefix(host));
    anywhere.map_or(format!("http://{endpoint}/"), |port| format!("http://localhost:{port}/"))
}

/// Writes a line to stderr.
pub fn say(line: &str) {
    let _ = writeln!(io::stderr(), "{line}");
}

pub fn print(text: &str) -> io::Result<()> {
    let mut stdout = io::stdout();
    match stdout.write_all(text.as_bytes()).and_then(|()| stdout.flush()) {
        Err(error) if error.kind() == ErrorKind::BrokenPipe => Ok(()),
        result => result,
    }
}

#[cfg(test)]
mod tests {
    #[test]
    fn wide_characters_count_twice() {
        assert_eq!(["日本語", "ab", "a\n"].map(|text| super::padded(text, 4)), ["日… ", "ab  ", r"a\n "]);
    }

    #[test]
    fn escapes_and_line_breaks_are_spelled_out() {
        assert_eq!(super::as_text("a\x1b[2J\n\u{9b}é"), r"a\u{1b}[2J\n\u{9b}é");
    }
}
