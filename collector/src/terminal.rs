//! Writing for people. A closed pipe is no reason to panic.

use std::io::{self, ErrorKind, Write};

/// Spells out control characters, so that a name cannot move the cursor or start a line.
pub fn as_text(text: &str) -> String {
    let mut shown = String::with_capacity(text.len());
    for character in text.chars() {
        if character.is_control() { shown.extend(character.escape_default()) } else { shown.push(character) }
    }
    shown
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
    fn escapes_and_line_breaks_are_spelled_out() {
        assert_eq!(super::as_text("a\x1b[2J\n\u{9b}é"), r"a\u{1b}[2J\n\u{9b}é");
    }
}
