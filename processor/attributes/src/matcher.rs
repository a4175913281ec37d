//! `include` and `exclude`.

use profcol_config::{Ignored, Pattern, Unsupported};
use profcol_model::{Attributes, Scope, Value};
use profcol_pipeline::Invalid;
use serde::{Deserialize, Serialize};

use crate::action::from_yaml;

#[derive(Default, Serialize, Deserialize)]
#[serde(default)]
pub(crate) struct MatcherKeys {
    match_type: MatchType,
    services: Vec<String>,
    resources: Vec<Entry>,
    attributes: Vec<Entry>,
    libraries: Vec<Library>,
    regexp: Ignored,
    span_names: Unsupported,
    span_kinds: Unsupported,
    metric_names: Unsupported,
    log_bodies: Unsupported,
    log_severity_texts: Unsupported,
    log_severity_number: Unsupported,
}

#[derive(Clone, Copy, Default, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
enum MatchType {
    #[default]
    Strict,
    Regexp,
}

#[derive(Serialize, Deserialize)]
struct Entry {
    key: String,
    value: Option<serde_json::Value>,
}

#[derive(Serialize, Deserialize)]
struct Library {
    name: String,
    version: Option<String>,
}

enum Expected {
    Anything,
    Equal(Value),
    Like(Pattern),
}

impl Expected {
    fn new(value: Option<Value>, how: MatchType) -> Result<Self, Invalid> {
        Ok(match (value, how) {
            (None, _) => Self::Anything,
            (Some(value), MatchType::Strict) => Self::Equal(value),
            (Some(value), MatchType::Regexp) => {
                Self::Like(value.to_string().try_into().map_err(|message| Invalid::new("", message))?)
            }
        })
    }

    fn holds_for(&self, value: Option<&Value>) -> bool {
        value.is_some_and(|value| match self {
            Self::Anything => true,
            Self::Equal(expected) => expected == value,
            Self::Like(pattern) => pattern.is_match(&value.to_string()),
        })
    }
}

/// One service and one library must match, and all attributes.
pub(crate) struct Matcher {
    services: Vec<Expected>,
    libraries: Vec<(Expected, Expected)>,
    resources: Vec<(String, Expected)>,
    attributes: Vec<(String, Expected)>,
}

impl Matcher {
    pub fn new(keys: &MatcherKeys) -> Result<Self, Invalid> {
        let text = |text: Option<&String>| Expected::new(text.cloned().map(Value::Str), keys.match_type);
        let entries = |list: &[Entry]| -> Result<Vec<_>, Invalid> {
            list.iter()
                .map(|it| {
                    Ok((it.key.clone(), Expected::new(it.value.as_ref().map(from_yaml), keys.match_type)?))
                })
                .collect()
        };
        let count = keys.services.len() + keys.libraries.len() + keys.resources.len() + keys.attributes.len();
        Invalid::unless(count > 0, "", "give `services`, `resources`, `attributes` or `libraries`")?;
        Ok(Self {
            services: keys.services.iter().map(|name| text(Some(name))).collect::<Result<_, _>>()?,
            libraries: keys
                .libraries
                .iter()
                .map(|it| Ok((text(Some(&it.name))?, text(it.version.as_ref())?)))
                .collect::<Result<_, _>>()?,
            resources: entries(&keys.resources)?,
            attributes: entries(&keys.attributes)?,
        })
    }

    pub fn matches(&self, resource: &Attributes, scope: &Scope, own: &Attributes) -> bool {
        let all = |list: &[(String, Expected)], of: &Attributes| {
            list.iter().all(|(key, expected)| expected.holds_for(of.get(key)))
        };
        let is_library = |(name, version): &(Expected, Expected)| {
            name.holds_for(Some(&scope.name.as_str().into()))
                && version.holds_for(Some(&scope.version.as_str().into()))
        };
        (self.services.is_empty()
            || self
                .services
                .iter()
                .any(|name| name.holds_for(resource.get(profcol_model::keys::SERVICE_NAME))))
            && (self.libraries.is_empty() || self.libraries.iter().any(is_library))
            && all(&self.resources, resource)
            && all(&self.attributes, own)
    }
}
