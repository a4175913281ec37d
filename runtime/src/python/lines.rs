//! From a position in bytecode to its line, in the three formats of the line table.

/// `position` is `f_lasti` up to 3.10, and later the offset in bytes. Gives 0 for code without a line.
pub(super) fn line_at(minor: u8, table: &[u8], first_line: u32, position: i32) -> u32 {
    let Ok(position) = u64::try_from(position) else { return first_line };
    let change = match minor {
        ..=9 => Some(in_steps(table, position)),
        10 => in_ranges(table, 2 * position),
        _ => in_locations(table, position / 2),
    };
    change.and_then(|change| u32::try_from(i64::from(first_line).checked_add(change)?).ok()).unwrap_or(0)
}

fn pairs(table: &[u8]) -> impl Iterator<Item = (u64, i8)> {
    table.as_chunks().0.iter().scan(0, |offset, [step, change]| {
        *offset += u64::from(*step);
        Some((*offset, *change as i8))
    })
}

fn in_steps(table: &[u8], offset: u64) -> i64 {
    pairs(table).take_while(|(start, _)| *start <= offset).map(|(_, change)| i64::from(change)).sum()
}

fn in_ranges(table: &[u8], offset: u64) -> Option<i64> {
    let mut line = 0;
    for (end, change) in pairs(table) {
        line += if change == i8::MIN { 0 } else { i64::from(change) };
        if offset < end {
            return (change != i8::MIN).then_some(line);
        }
    }
    None
}

/// Only the first byte of an entry has its top bit set.
fn in_locations(table: &[u8], instruction: u64) -> Option<i64> {
    let (mut line, mut end) = (0, 0);
    for entry in table.chunk_by(|_, next| next & 0x80 == 0) {
        let form = entry[0] >> 3 & 15;
        line += match form {
            10..=12 => i64::from(form - 10),
            13 | 14 => signed_number(&entry[1..]),
            _ => 0,
        };
        end += u64::from(entry[0] & 7) + 1;
        if instruction < end {
            return (form != 15).then_some(line);
        }
    }
    None
}

fn signed_number(bytes: &[u8]) -> i64 {
    let length = bytes.iter().take(6).position(|byte| byte & 0x40 == 0).map_or(0, |last| last + 1);
    let number = bytes[..length].iter().rev().fold(0, |number, byte| number << 6 | i64::from(byte & 63));
    if number & 1 == 1 { -(number >> 1) } else { number >> 1 }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn lines<const N: usize>(minor: u8, table: &[u8], positions: [i32; N]) -> [u32; N] {
        positions.map(|position| line_at(minor, table, 100, position))
    }

    #[test]
    fn lines_go_forwards_backwards_and_missing() {
        assert_eq!(lines(9, &[0, 1, 4, 127, 0, 3, 6, 0xfe], [-1, 2, 4, 10]), [100, 101, 231, 229]);
        assert_eq!(lines(10, &[4, 1, 2, 0x80, 4, 0xff], [1, 2, 3, 5]), [101, 0, 100, 0]);
        let table = [0xd9, 0, 0, 0xf8, 0xe8, 0x43, 0x01, 0x80, 0];
        assert_eq!(lines(12, &table, [-2, 2, 4, 6, 8, 10]), [100, 101, 0, 68, 68, 0]);
    }
}
