//! A filter on an attribute, as people write and paste it.

use std::fmt;
use std::str::FromStr;

use profcol_model::keys::SPAN_ID;

use crate::TRACE_ID;

/// `KEY=VALUE` or `KEY!=VALUE`. An empty value stands for a missing attribute.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Condition {
    pub key: String,
    pub(crate) value: String,
    pub(crate) is_wanted: bool,
}

/// Without the spaces and quotes that come along when text is copied.
pub(crate) fn bare(text: &str) -> &str {
    text.trim_matches(|it: char| it.is_whitespace() || "\"'`“”‘’\u{feff}\u{200b}".contains(it))
}

impl Condition {
    pub fn equal(key: &str, value: &str) -> Self {
        Self { key: key.to_owned(), value: bare(value).to_owned(), is_wanted: true }
    }

    /// Takes either case, 64 bits, a UUID or a whole `traceparent`, also after its name.
    pub fn of_trace(text: &str) -> Result<Self, String> {
        let text = bare(text.rsplit(['=', ':']).next().unwrap_or(text).trim_end().trim_end_matches(','))
            .to_lowercase();
        let digits =
            text.split('-').find(|part| part.len() == 32).map_or(text.replace('-', ""), str::to_owned);
        let digits = digits.trim_start_matches("0x");
        if (15..=32).contains(&digits.len()) && digits.bytes().all(|digit| digit.is_ascii_hexdigit()) {
            Ok(Self::equal(TRACE_ID, &format!("{digits:0>32}")))
        } else {
            Err("That is no trace id. One has 32 hexadecimal digits.".to_owned())
        }
    }

    pub(crate) fn admits(&self, value: &str) -> bool {
        (bare(value) == self.value) == self.is_wanted
    }
}

impl FromStr for Condition {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let (key, value) = (text.split_once('=').or_else(|| text.split_once(':')))
            .filter(|(key, _)| !bare(key).is_empty())
            .ok_or(format!("write the filter `{text}` as KEY=VALUE or KEY!=VALUE"))?;
        let value = value.strip_prefix("= ").unwrap_or(value);
        let equal = match bare(key.trim_end_matches('!')) {
            TRACE_ID if !bare(value).is_empty() => {
                Self::of_trace(value).unwrap_or(Self::equal(TRACE_ID, value))
            }
            SPAN_ID => Self::equal(SPAN_ID, &value.to_lowercase()),
            key => Self::equal(key, value),
        };
        Ok(Self { is_wanted: !key.ends_with('!'), ..equal })
    }
}

impl fmt::Display for Condition {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(formatter, "{}{}={}", self.key, if self.is_wanted { "" } else { "!" }, self.value)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_trace_id_is_read_as_people_copy_it() {
        let id = "0af7651916cd43dd8448eb211c80319c";
        for text in [
            " 0AF7651916CD43DD8448EB211C80319C\n",
            "traceparent: 00-0af7651916cd43dd8448eb211c80319c-b7ad6b7169203331-01",
            "0af76519-16cd-43dd-8448-eb211c80319c",
            "\"traceId\": \"0af7651916cd43dd8448eb211c80319c\",",
            &format!("trace_id={}", &id[1..]),
        ] {
            assert_eq!(Condition::of_trace(text), Ok(Condition::equal(TRACE_ID, id)));
        }
        assert!(Condition::of_trace("checkout").is_err());
    }

    #[test]
    fn a_filter_is_read_as_people_write_it() {
        for text in
            ["service = billing ", "service == billing", "service=\"billing\"", "\"service\": \"billing\""]
        {
            assert_eq!(text.parse(), Ok(Condition::equal("service", "billing")), "{text}");
        }
        assert_eq!("url != a=b:c".parse::<Condition>().unwrap().to_string(), "url!=a=b:c");
        assert!("billing".parse::<Condition>().is_err() && "=a".parse::<Condition>().is_err());
    }
}
