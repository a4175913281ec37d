//! Releases of OTLP renumbered fields without a version anywhere, so the wire types have to tell them apart.

use crate::error::{DecodeError, Result};
use crate::wire::{Fields, Payload};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Layout {
    V1_8,
    V1_9,
    V1_10,
}

impl Layout {
    pub fn name(self) -> &'static str {
        match self {
            Self::V1_8 => "1.8",
            Self::V1_9 => "1.9",
            Self::V1_10 => "1.10",
        }
    }
}

/// Field 2 of a sample is its attributes in 1.10, and its values before.
#[derive(Default)]
struct Evidence {
    /// Whether the first sample that proves anything is one of 1.10.
    proves_current: Option<bool>,
    has_field_2: bool,
    /// Some field 2 does not have one entry for each timestamp, as values would.
    counts_differ: bool,
    has_1_8_profile: bool,
}

/// Gives `None` if the request reads as well in 1.9 as in 1.10, with different meanings.
pub(super) fn detect(request: &[u8]) -> Result<Option<Layout>> {
    let mut evidence = Evidence::default();
    let mut has_dictionary = false;
    let mut has_profile = false;
    let mut fields = Fields::new("ExportProfilesServiceRequest", request);
    while let Some(field) = fields.next()? {
        has_dictionary |= field.number == 2;
        if field.number == 1 {
            each(field.message("ResourceProfiles")?, "ScopeProfiles", |scope| {
                each(scope, "Profile", |profile| {
                    has_profile = true;
                    evidence.profile(profile)
                })
            })?;
        }
    }
    if has_profile && !has_dictionary {
        return Err(DecodeError::Invalid(format!(
            "the request has no dictionary, so it was cut short or {}",
            DecodeError::OldLayout
        )));
    }
    Ok(match evidence.proves_current {
        Some(true) => Some(Layout::V1_10),
        _ if evidence.has_1_8_profile => Some(Layout::V1_8),
        Some(false) => Some(Layout::V1_9),
        None if evidence.has_field_2 && !evidence.counts_differ => None,
        None => Some(Layout::V1_10),
    })
}

/// Visits the messages in field 2.
fn each<'a>(
    mut fields: Fields<'a>,
    name: &'static str,
    mut visit: impl FnMut(Fields<'a>) -> Result<()>,
) -> Result<()> {
    while let Some(field) = fields.next()? {
        if field.number == 2 {
            visit(field.message(name)?)?;
        }
    }
    Ok(())
}

impl Evidence {
    fn profile(&mut self, mut fields: Fields<'_>) -> Result<()> {
        let (mut has_field_9, mut has_field_10) = (false, false);
        while let Some(field) = fields.next()? {
            match (field.number, field.payload) {
                (2, _) if self.proves_current.is_none() => self.sample(field.message("Sample")?)?,
                (3, Payload::Delimited(_)) | (5, Payload::Varint(_)) => return Err(DecodeError::OldLayout),
                (7, Payload::Delimited(id)) => self.has_1_8_profile |= !matches!(id.len(), 0 | 16),
                (8, Payload::Delimited(_)) | (9, Payload::Varint(_)) | (12, _) => self.has_1_8_profile = true,
                (9, _) => has_field_9 = true,
                (10, Payload::Delimited(bytes)) => has_field_10 = !bytes.is_empty(),
                _ => {}
            }
        }
        // From 1.9 on these two are the original payload and its format, which go together.
        self.has_1_8_profile |= has_field_10 && !has_field_9;
        Ok(())
    }

    fn sample(&mut self, mut fields: Fields<'_>) -> Result<()> {
        let (mut entries, mut timestamps) = (0, 0);
        while let Some(field) = fields.next()? {
            match (field.number, field.payload) {
                (2, Payload::Delimited(packed)) => {
                    entries += packed.iter().filter(|byte| **byte < 0x80).count()
                }
                (2, _) => entries += 1,
                (3, Payload::Varint(_)) | (4, Payload::Delimited(_)) => self.proves_current = Some(true),
                (3 | 4, _) => self.proves_current = Some(false),
                (5, Payload::Delimited(packed)) => timestamps += packed.len() / 8,
                (5, _) => timestamps += 1,
                _ => {}
            }
        }
        if entries > 0 && timestamps == 0 {
            self.proves_current.get_or_insert(false);
        }
        self.has_field_2 |= entries > 0;
        self.counts_differ |= entries > 0 && entries != timestamps;
        Ok(())
    }
}
