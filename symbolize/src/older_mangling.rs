//! Rewrites the newer forms of mangled C++ names, which no library for Rust reads, into older ones.
//!
//! A constraint or a module then counts differently among the parts that a name can refer back to. So later references
//! that might be affected become `...`, and never another type.

/// They stand for `@` and `:`, which an identifier cannot hold.
const MODULE: &str = "$module$";
const PARTITION: &str = "$partition$";

/// The length of the next piece. It has to keep names and numbers apart, and nothing more.
fn piece_len(rest: &[u8]) -> usize {
    let digits = |from: usize| rest[from..].iter().take_while(|byte| byte.is_ascii_digit()).count();
    let len = match rest {
        [b'1'..=b'9', ..] => {
            let length = str::from_utf8(&rest[..digits(0)]).ok().and_then(|text| text.parse().ok());
            digits(0).saturating_add(length.unwrap_or(0))
        }
        [b'S', after @ ..] => {
            let id =
                after.iter().take_while(|byte| byte.is_ascii_digit() || byte.is_ascii_uppercase()).count();
            if after.get(id) == Some(&b'_') { id + 2 } else { 2 }
        }
        [b'T', b'a'..=b'z', ..] | [b'C' | b'D', b'0'..=b'9', ..] => 2,
        [b'L', b'a'..=b'z', b'n', ..] => 3 + digits(3),
        [b'L', b'a'..=b'z', ..] | [b'D', b'v' | b'F', ..] | [b'U', b't', ..] | [b'T', b'L', ..] => {
            2 + digits(2)
        }
        [b'E' | b'p', ..] if rest.get(1 + digits(1)) == Some(&b'_') && digits(1) == 1 && rest[1] < b'2' => {
            1 + digits(1)
        }
        [b'T' | b'A', ..] => 1 + digits(1),
        _ => 1,
    };
    len.min(rest.len())
}

/// Of `S_`, `S0_` and so on.
fn reference(piece: &str) -> Option<usize> {
    match piece.strip_prefix('S')?.strip_suffix('_')? {
        "" => Some(0),
        id => usize::from_str_radix(id, 36).ok()?.checked_add(1),
    }
}

pub(crate) fn rewritten(mut rest: &str) -> Option<String> {
    let (mut older, mut module, mut highest, mut is_shifted) = (String::new(), String::new(), None, false);
    let mut separator = None;
    while !rest.is_empty() {
        let piece;
        (piece, rest) = rest.split_at_checked(piece_len(rest.as_bytes()))?;
        let name = piece.trim_start_matches(|it: char| it.is_ascii_digit());
        match (piece, reference(piece)) {
            // The declarations of a template's parameters.
            ("Ty", _) => {}
            ("Tp", _) if rest.starts_with("Ty") => {}
            ("Tt", _) if rest.starts_with("Ty") => rest = rest.trim_start_matches("Ty").strip_prefix('E')?,
            ("Tk", _) => (older, is_shifted) = (older + "Tn", true),
            ("W", _) => (separator, is_shifted) = (Some(if module.is_empty() { MODULE } else { "." }), true),
            ("P", _) if separator.is_some() => separator = Some(PARTITION),
            (_, Some(number)) if is_shifted && Some(number) > highest => older += "3...",
            (_, Some(number)) => (older, highest) = (older + piece, highest.max(Some(number))),
            _ if separator.is_some() => module += &format!("{}{name}", separator.take()?),
            _ if !module.is_empty() && name.len() < piece.len() => {
                older += &format!("{}{name}{}", name.len() + module.len(), std::mem::take(&mut module));
            }
            _ => older += piece,
        }
    }
    Some(older)
}

/// Writes the modules of a rewritten name as compilers do.
pub(crate) fn with_modules(text: &str) -> String {
    text.replace(MODULE, "@").replace(PARTITION, ":")
}

/// Up to its first `requires`, which no name shows, with enough to end whatever is open there.
pub(crate) fn without_requirements(name: &str) -> Option<String> {
    let mut end = 0;
    while *name.as_bytes().get(end)? != b'Q' {
        end += piece_len(&name.as_bytes()[end..]);
    }
    Some(format!("{}EEEE", name.get(..end)?))
}
