use std::fmt;

use http::{HeaderMap, HeaderName, HeaderValue};
use profcol_config::Secret;
use profcol_pipeline::Invalid;
use serde::de::{MapAccess, SeqAccess, Visitor};
use serde::{Deserialize, Deserializer, Serialize, Serializer};

/// Headers from the settings: a map, or a list of `{name, value}`.
#[derive(Clone, Debug, Default)]
pub struct Headers(Vec<(String, Secret)>);

impl Headers {
    pub(crate) fn parse(&self, key: &str) -> Result<HeaderMap, Invalid> {
        let mut headers = HeaderMap::new();
        for (name, value) in &self.0 {
            let invalid = |problem| Invalid::new(key, format!("the header `{name}` {problem}"));
            let parsed =
                HeaderName::try_from(name).map_err(|_| invalid("has a name that HTTP does not allow"))?;
            // A value from a file ends in a line break.
            let mut value = HeaderValue::try_from(value.expose().trim())
                .map_err(|_| invalid("has a line break or a control character in its value"))?;
            value.set_sensitive(true);
            if headers.insert(parsed, value).is_some() {
                return Err(invalid("is given twice"));
            }
        }
        Ok(headers)
    }
}

impl Serialize for Headers {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.collect_map(self.0.iter().map(|(name, value)| (name, value)))
    }
}

#[derive(Deserialize)]
struct Pair {
    name: String,
    #[serde(default)]
    value: Secret,
}

impl<'de> Deserialize<'de> for Headers {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        deserializer.deserialize_any(Self::default())
    }
}

impl<'de> Visitor<'de> for Headers {
    type Value = Self;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("a map, or a list of {name, value}")
    }

    fn visit_unit<E>(self) -> Result<Self, E> {
        Ok(self)
    }

    /// The usual message would repeat the text, which may be a secret.
    fn visit_str<E: serde::de::Error>(self, _: &str) -> Result<Self, E> {
        Err(E::invalid_type(serde::de::Unexpected::Other("text"), &self))
    }

    fn visit_map<A: MapAccess<'de>>(mut self, mut entries: A) -> Result<Self, A::Error> {
        while let Some((name, value)) = entries.next_entry::<_, Option<Secret>>()? {
            self.0.push((name, value.unwrap_or_default()));
        }
        Ok(self)
    }

    fn visit_seq<A: SeqAccess<'de>>(mut self, mut items: A) -> Result<Self, A::Error> {
        while let Some(Pair { name, value }) = items.next_element()? {
            self.0.push((name, value));
        }
        Ok(self)
    }
}
