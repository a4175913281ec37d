use std::hash::{BuildHasher, Hash};

use foldhash::fast::RandomState;
use hashbrown::HashTable;
use hashbrown::hash_table::Entry;

use crate::{
    Attribute, AttributeIndex, Dictionary, Function, FunctionIndex, Link, LinkIndex, Location, LocationIndex,
    Mapping, MappingIndex, StackIndex, StringIndex, Value, ValueType,
};

/// Finds the position of an entry in one table, without a second copy of the entries.
#[derive(Default)]
struct Positions {
    table: HashTable<(u32, u32)>,
    hasher: RandomState,
    indexed: usize,
}

impl Positions {
    /// Gives the position of `wanted`, which is `len` if the caller has to append it.
    #[inline]
    fn position<K: Hash + Eq>(&mut self, wanted: K, len: usize, entry_at: impl Fn(usize) -> K) -> usize {
        // A table that came ready-made is only hashed once something is added to it.
        while self.indexed < len {
            self.find_or_note(entry_at(self.indexed), self.indexed, &entry_at);
            self.indexed += 1;
        }
        let position = self.find_or_note(wanted, len, &entry_at);
        self.indexed += usize::from(position == len);
        position
    }

    #[inline]
    fn find_or_note<K: Hash + Eq>(
        &mut self,
        key: K,
        position: usize,
        entry_at: &impl Fn(usize) -> K,
    ) -> usize {
        // The short hash is kept, so that growing the table never reads the entries again.
        let short = self.hasher.hash_one(&key) as u32;
        let widen = |short: u32| u64::from(short) << 32 | u64::from(short);
        let is_equal = |&(hash, at): &(u32, u32)| hash == short && entry_at(at as usize) == key;
        match self.table.entry(widen(short), is_equal, |&(hash, _)| widen(hash)) {
            Entry::Occupied(found) => found.get().1 as usize,
            Entry::Vacant(free) => {
                free.insert((short, position as u32));
                position
            }
        }
    }

    fn intern<T: Hash + Eq, I: From<u32>>(&mut self, entries: &mut Vec<T>, entry: T) -> I {
        let position = self.position(&entry, entries.len(), |at| &entries[at]);
        if position == entries.len() {
            entries.push(entry);
        }
        I::from(position as u32)
    }
}

/// Adds entries to a dictionary, giving equal entries one index.
#[derive(Default)]
pub struct DictionaryBuilder {
    dictionary: Dictionary,
    strings: Positions,
    mappings: Positions,
    functions: Positions,
    links: Positions,
    attributes: Positions,
    stacks: Positions,
    locations: Positions,
}

impl From<Dictionary> for DictionaryBuilder {
    fn from(dictionary: Dictionary) -> Self {
        Self { dictionary, ..Self::default() }
    }
}

impl DictionaryBuilder {
    pub fn dictionary(&self) -> &Dictionary {
        &self.dictionary
    }

    pub fn finish(self) -> Dictionary {
        self.dictionary
    }

    pub fn string(&mut self, text: &str) -> StringIndex {
        let strings = &mut self.dictionary.strings;
        let position = self.strings.position(text, strings.len(), |at| strings.get(at));
        if position == strings.len() {
            strings.push(text);
        }
        StringIndex(position as u32)
    }

    pub fn stack(&mut self, locations: &[LocationIndex]) -> StackIndex {
        let stacks = &mut self.dictionary.stacks;
        // Numbers are hashed and compared many at a time, and indices one by one.
        let numbers = bytemuck::cast_slice::<_, u32>;
        let position = self.stacks.position(numbers(locations), stacks.len(), |at| numbers(stacks.row(at)));
        if position == stacks.len() {
            stacks.push_row(locations);
        }
        StackIndex(position as u32)
    }

    pub fn location(&mut self, location: Location<'_>) -> LocationIndex {
        let dictionary = &mut self.dictionary;
        let len = dictionary.location_addresses.len();
        let position =
            self.locations.position(location, len, |at| dictionary.location(LocationIndex(at as u32)));
        if position == len {
            dictionary.push_location(location);
        }
        LocationIndex(position as u32)
    }

    pub fn mapping(&mut self, mapping: Mapping) -> MappingIndex {
        self.mappings.intern(&mut self.dictionary.mappings, mapping)
    }

    pub fn function(&mut self, function: Function) -> FunctionIndex {
        self.functions.intern(&mut self.dictionary.functions, function)
    }

    pub fn link(&mut self, link: Link) -> LinkIndex {
        self.links.intern(&mut self.dictionary.links, link)
    }

    pub fn attribute(&mut self, key: &str, value: impl Into<Value>) -> AttributeIndex {
        self.attribute_with_unit(key, value.into(), "")
    }

    pub fn attribute_with_unit(&mut self, key: &str, value: Value, unit: &str) -> AttributeIndex {
        let attribute = Attribute { key: self.string(key), value, unit: self.string(unit) };
        self.attributes.intern(&mut self.dictionary.attributes, attribute)
    }

    pub fn value_type(&mut self, kind: &str, unit: &str) -> ValueType {
        ValueType { kind: self.string(kind), unit: self.string(unit) }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn empty_entries_are_at_zero_and_equal_entries_share_an_index() {
        let mut builder = DictionaryBuilder::default();
        assert_eq!(builder.string(""), StringIndex::UNSET);
        assert_eq!(builder.stack(&[]), StackIndex::UNSET);
        assert_eq!(builder.location(Location::default()), LocationIndex::UNSET);
        let not_a_number = builder.attribute("k", Value::Double(f64::NAN));
        assert_ne!(builder.attribute("k", 1), not_a_number);
        assert_eq!(builder.attribute("k", Value::Double(f64::NAN)), not_a_number);
    }

    #[test]
    fn a_resumed_dictionary_finds_its_old_entries() {
        let mut builder = DictionaryBuilder::default();
        let old: Vec<_> = (0..1000).map(|n| builder.string(&n.to_string())).collect();
        let mut resumed = DictionaryBuilder::from(builder.finish());
        assert_eq!(resumed.string("new"), StringIndex(1001));
        assert_eq!((0..1000).map(|n| resumed.string(&n.to_string())).collect::<Vec<_>>(), old);
    }
}
