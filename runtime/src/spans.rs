//! The active span, from the section of a chain that uses `ebpf/bpf/spans.h`.

use profcol_abi::SpanRecord;

use crate::{Findings, Options, Resolved, Span, SpanFault};

impl Options {
    /// Turning a language off also keeps BPF out of its SDK's objects.
    pub(crate) fn reads_sdk_of(&self, language: &str) -> bool {
        !self.ignores_sdks && !self.disabled.iter().any(|name| name == language)
    }
}

/// The digits are Latin-1 or UTF-16.
fn from_digits(words: &[u64]) -> Result<[u64; 3], SpanFault> {
    let units: &[u8] = bytemuck::cast_slice(words);
    let digits: Vec<_> = units.iter().step_by(if units.len() > 48 { 2 } else { 1 }).copied().collect();
    let mut ids = [0; 3];
    hex::decode_to_slice(digits, bytemuck::bytes_of_mut(&mut ids)).map_err(|_| SpanFault::Invalid)?;
    Ok(ids)
}

pub(crate) fn offer(findings: Findings<'_>, into: &mut Resolved) {
    let Some((record, words)) = findings.section else { return };
    let ids = match record {
        _ if record == SpanRecord::None as u16 => return,
        _ if record == SpanRecord::Ids as u16 => words.try_into().map_err(|_| SpanFault::Invalid),
        _ if record == SpanRecord::Digits as u16 => from_digits(words),
        _ if record == SpanRecord::Invalid as u16 => Err(SpanFault::Invalid),
        _ => Err(SpanFault::Unreadable),
    };
    // Zeros are how the SDKs write that there is no span.
    if ids != Ok([0; 3]) {
        into.offer_span(ids.and_then(|ids| Span::from_words(&ids)));
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn of_text(text: &[u8]) -> Option<Result<Span, SpanFault>> {
        let words: Vec<_> = text.as_chunks().0.iter().map(|word| u64::from_ne_bytes(*word)).collect();
        let mut resolved = Resolved::default();
        offer(
            Findings { section: Some((SpanRecord::Digits as u16, &words)), raw_frames: &[] },
            &mut resolved,
        );
        resolved.span
    }

    #[test]
    fn digits_give_whole_ids_or_none() {
        let narrow = "0a".repeat(16) + &"Fb".repeat(8);
        let wide: Vec<_> = narrow.encode_utf16().flat_map(u16::to_le_bytes).collect();
        let span = Some(Ok(Span { trace_id: Some([10; 16]), span_id: [0xfb; 8] }));
        assert_eq!([of_text(narrow.as_bytes()), of_text(&wide)], [span; 2]);
        assert_eq!(of_text(&[b'0'; 48]), None);
        for bad in ["0a".repeat(16) + &"0".repeat(16), "x".repeat(48), "1".repeat(40)] {
            assert_eq!(of_text(bad.as_bytes()), Some(Err(SpanFault::Invalid)));
        }
    }
}
