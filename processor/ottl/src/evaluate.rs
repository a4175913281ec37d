//! Runs statements on one resource, scope, profile or sample.

use std::cmp::Ordering;

use profcol_model::{Attributes, Dictionary, Profile, Scope, Value};

use crate::parse::{Editor, Expression, Statement};
use crate::path::{Field, Level, Path};

/// A replacement that is run for each sample could otherwise double a resource's attribute each time.
const MAX_REPLACED_BYTES: usize = 1 << 20;

/// The fields of a profile that can only be read.
#[derive(Default)]
pub(crate) struct Facts(Vec<(Field, Value)>);

impl Facts {
    pub fn of(profile: &Profile, dictionary: &Dictionary) -> Self {
        let (text, id) = (|index| Value::from(dictionary.string(index)), profile.id.unwrap_or_default());
        Self(vec![
            (Field::Time, Value::Int(profile.time_unix_nano as i64)),
            (Field::Duration, Value::Int(profile.duration_nano as i64)),
            (Field::Period, Value::Int(profile.period)),
            (Field::SampleType, text(profile.sample_type.kind)),
            (Field::SampleUnit, text(profile.sample_type.unit)),
            (Field::PeriodType, text(profile.period_type.kind)),
            (Field::PeriodUnit, text(profile.period_type.unit)),
            (Field::Id, Value::Bytes(id.into())),
            (Field::IdString, hex::encode(id).into()),
            (Field::OriginalFormat, profile.original_format.as_str().into()),
            (Field::DroppedAttributes, Value::Int(profile.dropped_attributes.into())),
        ])
    }
}

/// The parts below a statement's level are empty, and no path of it names them.
pub(crate) struct Subject<'a> {
    pub resource: &'a mut Attributes,
    pub scope: &'a mut Scope,
    pub facts: &'a Facts,
    pub profile: &'a mut Attributes,
    pub sample: &'a mut Attributes,
}

impl Subject<'_> {
    fn map(&mut self, level: Level) -> &mut Attributes {
        match level {
            Level::Resource => self.resource,
            Level::Scope => &mut self.scope.attributes,
            Level::Profile => self.profile,
            Level::Sample => self.sample,
        }
    }

    fn read(&mut self, path: &Path) -> Value {
        match (path.field, &path.key) {
            (Field::Attributes(level), Some(key)) => self.map(level).get(key).cloned().unwrap_or_default(),
            (Field::Attributes(level), None) => Value::Map(self.map(level).clone()),
            (Field::ScopeName, _) => self.scope.name.as_str().into(),
            (Field::ScopeVersion, _) => self.scope.version.as_str().into(),
            (field, _) => self
                .facts
                .0
                .iter()
                .find(|(known, _)| *known == field)
                .map(|(_, value)| value.clone())
                .unwrap_or_default(),
        }
    }

    fn write(&mut self, path: &Path, value: Value) -> Result<(), String> {
        match (path.field, &path.key, value) {
            (_, _, Value::Empty) => {}
            // A map that is put into itself doubles.
            (_, _, Value::Map(_)) => return Err("profcol's OTTL cannot set a map".to_owned()),
            (Field::Attributes(level), Some(key), value) => self.map(level).set(key, value),
            (Field::ScopeName, _, Value::Str(text)) => self.scope.name = text,
            (Field::ScopeVersion, _, Value::Str(text)) => self.scope.version = text,
            _ => return Err("a scope's name and version must be strings".to_owned()),
        }
        Ok(())
    }

    pub fn holds(&mut self, condition: &Expression) -> bool {
        self.value(condition) == Value::Bool(true)
    }

    fn value(&mut self, expression: &Expression) -> Value {
        Value::Bool(match expression {
            Expression::Literal(value) => return value.clone(),
            Expression::Path(path) => return self.read(path),
            Expression::IsMatch(target, pattern) => match self.value(target) {
                Value::Empty => false,
                value => pattern.is_match(&value.to_string()),
            },
            Expression::Compare(sides, orders) => {
                orders.contains(&order(&self.value(&sides[0]), &self.value(&sides[1])))
            }
            Expression::Not(inner) => !self.holds(inner),
            Expression::All(terms) => terms.iter().all(|term| self.holds(term)),
            Expression::Any(terms) => terms.iter().any(|term| self.holds(term)),
        })
    }

    pub fn run(&mut self, statement: &Statement) -> Result<(), String> {
        if statement.condition.as_ref().is_some_and(|condition| !self.holds(condition)) {
            return Ok(());
        }
        match &statement.editor {
            Editor::Set(path, value) => {
                let value = self.value(value);
                self.write(path, value)?;
            }
            Editor::DeleteKey(level, key) => {
                let key = self.value(key);
                self.map(*level).retain(|name| key.as_str() != Some(name));
            }
            Editor::DeleteMatchingKeys(level, pattern) => {
                self.map(*level).retain(|name| !pattern.is_match(name))
            }
            Editor::KeepKeys(level, keys) => {
                self.map(*level).retain(|name| keys.iter().any(|key| key == name))
            }
            Editor::ReplacePattern(path, pattern, replacement) => {
                let Value::Str(text) = self.read(path) else { return Ok(()) };
                let Value::Str(replacement) = self.value(replacement) else {
                    return Err("the replacement is no string".to_owned());
                };
                let (mut replaced, mut end) = (String::new(), 0);
                for groups in pattern.captures_iter(&text) {
                    let found = groups.get_match();
                    let most =
                        replacement.len() + replacement.matches('$').count().saturating_mul(found.len());
                    if replaced.len() + most + text.len() - found.end() > MAX_REPLACED_BYTES {
                        return Err("a replacement would make a text of over 1 MiB".to_owned());
                    }
                    replaced += &text[end..found.start()];
                    groups.expand(&replacement, &mut replaced);
                    end = found.end();
                }
                self.write(path, (replaced + &text[end..]).into())?;
            }
        }
        Ok(())
    }
}

fn order(left: &Value, right: &Value) -> Option<Ordering> {
    match (left, right) {
        (Value::Int(a), Value::Int(b)) => a.partial_cmp(b),
        (Value::Double(a), Value::Double(b)) => a.partial_cmp(b),
        (Value::Int(a), Value::Double(b)) => (*a as f64).partial_cmp(b),
        (Value::Double(a), Value::Int(b)) => a.partial_cmp(&(*b as f64)),
        (Value::Str(a), Value::Str(b)) => a.partial_cmp(b),
        (Value::Bool(a), Value::Bool(b)) => a.partial_cmp(b),
        (Value::Bytes(a), Value::Bytes(b)) => a.partial_cmp(b),
        _ => (left == right).then_some(Ordering::Equal),
    }
}
