//! Hands lists and maps to serde so that every error gets a place, also one raised after a value was read.

use serde::de::value::StrDeserializer;
use serde::de::{DeserializeSeed, MapAccess, SeqAccess};

use crate::Error;
use crate::decode::Decoder;

impl Decoder<'_> {
    fn read<'de, S: DeserializeSeed<'de>>(self, seed: S) -> Result<S::Value, Error> {
        seed.deserialize(self.clone()).map_err(|error| self.place(error))
    }
}

pub(crate) struct Items<I>(pub I);

impl<'de, 'a, I: Iterator<Item = Decoder<'a>>> SeqAccess<'de> for Items<I> {
    type Error = Error;

    fn next_element_seed<S: DeserializeSeed<'de>>(&mut self, seed: S) -> Result<Option<S::Value>, Error> {
        self.0.next().map(|item| item.read(seed)).transpose()
    }
}

pub(crate) struct Entries<'a, I> {
    entries: I,
    value: Option<Decoder<'a>>,
}

impl<I> Entries<'_, I> {
    pub fn new(entries: I) -> Self {
        Self { entries, value: None }
    }
}

impl<'de, 'a, I: Iterator<Item = (&'a str, Decoder<'a>)>> MapAccess<'de> for Entries<'a, I> {
    type Error = Error;

    fn next_key_seed<S: DeserializeSeed<'de>>(&mut self, seed: S) -> Result<Option<S::Value>, Error> {
        let Some((key, value)) = self.entries.next() else { return Ok(None) };
        let key = seed.deserialize(StrDeserializer::new(key)).map_err(|error| value.place(error));
        self.value = Some(value);
        key.map(Some)
    }

    fn next_value_seed<S: DeserializeSeed<'de>>(&mut self, seed: S) -> Result<S::Value, Error> {
        self.value.take().ok_or_else(|| Error::new("a value was read before its key"))?.read(seed)
    }
}
