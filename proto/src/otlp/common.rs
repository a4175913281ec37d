//! Decodes the messages that all signals share.

use profcol_model::{Attributes, EntityRef, Resource, Scope, Strings, Value};

use crate::error::{DecodeError, Result};
use crate::limits::{Budget, MAX_VALUE_DEPTH};
use crate::wire::Field;

/// References to the string table are resolved here, so that no later change of the dictionary breaks them.
pub(super) struct Inline<'a> {
    pub strings: &'a Strings,
    pub budget: &'a mut Budget,
}

impl Inline<'_> {
    fn referenced(&mut self, field: Field<'_>) -> Result<String> {
        let (index, len): (u32, _) = (field.index()?, self.strings.len());
        if index as usize >= len {
            return Err(DecodeError::Index { table: "string", index: (index as i32).into(), len });
        }
        let text = self.strings.get(index as usize);
        self.budget.spend(text.len())?;
        Ok(text.to_owned())
    }

    pub fn value(&mut self, field: Field<'_>, depth: usize) -> Result<Value> {
        if depth > MAX_VALUE_DEPTH {
            return Err(DecodeError::Nesting(MAX_VALUE_DEPTH));
        }
        self.budget.spend(size_of::<Value>())?;
        let mut value = Value::Empty;
        let mut fields = field.message("AnyValue")?;
        while let Some(field) = fields.next()? {
            value = match field.number {
                1 => Value::Str(field.text()?.into()),
                2 => Value::Bool(field.unsigned()? != 0),
                3 => Value::Int(field.signed()?),
                4 => Value::Double(f64::from_bits(field.fixed64()?)),
                5 => Value::Array(self.list(field, |inline, item| inline.value(item, depth + 1))?),
                6 => {
                    Value::Map(Attributes(self.list(field, |inline, entry| inline.entry(entry, depth + 1))?))
                }
                7 => Value::Bytes(field.bytes()?.into()),
                8 => Value::Str(self.referenced(field)?),
                _ => continue,
            };
        }
        Ok(value)
    }

    fn list<T>(
        &mut self,
        field: Field<'_>,
        read: impl Fn(&mut Self, Field<'_>) -> Result<T>,
    ) -> Result<Vec<T>> {
        let (mut items, mut fields) = (Vec::new(), field.message("a list of values")?);
        while let Some(field) = fields.next()? {
            if field.number == 1 {
                items.push(read(self, field)?);
            }
        }
        Ok(items)
    }

    fn entry(&mut self, field: Field<'_>, depth: usize) -> Result<(String, Value)> {
        self.budget.spend(size_of::<(String, Value)>())?;
        let (mut key, mut value) = (String::new(), Value::Empty);
        let mut fields = field.message("KeyValue")?;
        while let Some(field) = fields.next()? {
            match field.number {
                1 => key = field.text()?.into(),
                2 => value = self.value(field, depth)?,
                3 if key.is_empty() => key = self.referenced(field)?,
                _ => {}
            }
        }
        Ok((key, value))
    }

    pub fn resource(&mut self, field: Field<'_>, resource: &mut Resource) -> Result<()> {
        let mut fields = field.message("Resource")?;
        while let Some(field) = fields.next()? {
            match field.number {
                1 => resource.attributes.0.push(self.entry(field, 0)?),
                2 => resource.dropped_attributes = field.index()?,
                3 => resource.entities.push(self.entity(field)?),
                _ => {}
            }
        }
        Ok(())
    }

    fn entity(&mut self, field: Field<'_>) -> Result<EntityRef> {
        self.budget.spend(size_of::<EntityRef>())?;
        let (mut entity, mut fields) = (EntityRef::default(), field.message("EntityRef")?);
        while let Some(field) = fields.next()? {
            self.budget.spend(size_of::<String>())?;
            match field.number {
                1 => entity.schema_url = field.text()?.into(),
                2 => entity.kind = field.text()?.into(),
                3 => entity.id_keys.push(field.text()?.into()),
                4 => entity.description_keys.push(field.text()?.into()),
                _ => {}
            }
        }
        Ok(entity)
    }

    pub fn scope(&mut self, field: Field<'_>, scope: &mut Scope) -> Result<()> {
        let mut fields = field.message("InstrumentationScope")?;
        while let Some(field) = fields.next()? {
            match field.number {
                1 => scope.name = field.text()?.into(),
                2 => scope.version = field.text()?.into(),
                3 => scope.attributes.0.push(self.entry(field, 0)?),
                4 => scope.dropped_attributes = field.index()?,
                _ => {}
            }
        }
        Ok(())
    }
}

/// An id of `N` bytes. An empty one is all zeros.
pub(super) fn id<const N: usize>(field: Field<'_>, what: &'static str) -> Result<[u8; N]> {
    match field.bytes()? {
        [] => Ok([0; N]),
        bytes => bytes.try_into().map_err(|_| DecodeError::Length { what, found: bytes.len(), expected: N }),
    }
}
