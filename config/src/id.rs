use std::fmt;
use std::str::FromStr;

use serde::{Deserialize, Serialize};

/// `type` or `type/name`.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
#[serde(try_from = "String")]
pub struct ComponentId(String);

impl ComponentId {
    pub fn as_str(&self) -> &str {
        &self.0
    }

    pub fn kind(&self) -> &str {
        self.0.split_once('/').map_or(&self.0, |(kind, _)| kind)
    }
}

impl FromStr for ComponentId {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let (kind, name) =
            text.split_once('/').map_or((text, None), |(kind, name)| (kind, Some(name.trim())));
        let kind = kind.trim();
        let valid_kind = kind.len() < 64
            && kind.starts_with(|c: char| c.is_ascii_alphabetic())
            && kind.chars().all(|c| c.is_ascii_alphanumeric() || c == '_');
        let is_refused = |c: char| c.is_whitespace() || c.is_control() || "$+<=>^`|~".contains(c);
        match name {
            _ if !valid_kind => Err(format!("`{text}` is no id: its type takes letters, digits and _")),
            None => Ok(Self(kind.to_owned())),
            Some(name) if (1..=1024).contains(&name.len()) && !name.contains(is_refused) => {
                Ok(Self(format!("{kind}/{name}")))
            }
            Some(_) => Err(format!(
                "`{text}` is no id: its name takes 1 to 1024 characters, without spaces or symbols"
            )),
        }
    }
}

impl TryFrom<String> for ComponentId {
    type Error = String;

    fn try_from(text: String) -> Result<Self, String> {
        text.parse()
    }
}

impl fmt::Display for ComponentId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.0)
    }
}
