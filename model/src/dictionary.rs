use std::num::NonZeroU64;

use crate::{
    AttributeIndex, FunctionIndex, LinkIndex, LocationIndex, MappingIndex, Ragged, StackIndex, StringIndex,
    Value,
};

/// Strings stored end to end.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Strings {
    text: String,
    ends: Vec<usize>,
}

impl Strings {
    pub fn len(&self) -> usize {
        self.ends.len()
    }

    pub fn is_empty(&self) -> bool {
        self.ends.is_empty()
    }

    pub fn get(&self, position: usize) -> &str {
        let start = position.checked_sub(1).map_or(0, |previous| self.ends[previous]);
        &self.text[start..self.ends[position]]
    }

    pub fn iter(&self) -> impl ExactSizeIterator<Item = &str> {
        (0..self.len()).map(|position| self.get(position))
    }

    /// Checks all as one text, which is several times faster. Bytes that are no UTF-8 are replaced.
    #[doc(hidden)]
    pub fn from_bytes(all: &[&[u8]]) -> Self {
        let ends = all.iter().scan(0, |end, bytes| {
            *end += bytes.len();
            Some(*end)
        });
        let mut strings = Self { text: String::new(), ends: Vec::with_capacity(all.len()) };
        strings.ends.extend(ends);
        match String::from_utf8(all.concat()) {
            Ok(text) if strings.ends.iter().all(|end| text.is_char_boundary(*end)) => strings.text = text,
            _ => {
                strings.ends.clear();
                all.iter().for_each(|bytes| strings.push(&String::from_utf8_lossy(bytes)));
            }
        }
        strings
    }

    pub fn push(&mut self, text: &str) {
        self.text.push_str(text);
        self.ends.push(self.text.len());
    }
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub struct Mapping {
    pub start: u64,
    pub limit: u64,
    pub file_offset: u64,
    pub filename: StringIndex,
    pub attributes: Vec<AttributeIndex>,
    /// The file's number in this process's executable store. It is never encoded or decoded, so a peer
    /// cannot make us read a file.
    #[doc(hidden)]
    pub local_file: Option<NonZeroU64>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub struct Function {
    pub name: StringIndex,
    pub system_name: StringIndex,
    pub filename: StringIndex,
    pub start_line: i64,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub struct Line {
    pub function: FunctionIndex,
    pub line: i64,
    pub column: i64,
}

/// One row of the location columns.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub struct Location<'a> {
    pub mapping: MappingIndex,
    pub address: u64,
    /// The innermost inlined function comes first.
    pub lines: &'a [Line],
    pub attributes: &'a [AttributeIndex],
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub struct Link {
    pub trace_id: [u8; 16],
    pub span_id: [u8; 8],
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub struct Attribute {
    pub key: StringIndex,
    pub value: Value,
    pub unit: StringIndex,
}

/// The tables that the samples of one batch point into.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Dictionary {
    pub strings: Strings,
    pub mappings: Vec<Mapping>,
    pub functions: Vec<Function>,
    pub links: Vec<Link>,
    pub attributes: Vec<Attribute>,
    /// Each stack has its leaf first.
    pub stacks: Ragged<LocationIndex>,
    #[doc(hidden)]
    pub location_addresses: Vec<(MappingIndex, u64)>,
    #[doc(hidden)]
    pub location_lines: Ragged<Line>,
    #[doc(hidden)]
    pub location_attributes: Ragged<AttributeIndex>,
}

impl Default for Dictionary {
    /// Every table holds its empty entry.
    fn default() -> Self {
        let mut dictionary = Self::without_entries();
        dictionary.strings.push("");
        dictionary.mappings.push(Mapping::default());
        dictionary.functions.push(Function::default());
        dictionary.links.push(Link::default());
        dictionary.attributes.push(Attribute::default());
        dictionary.stacks.end_row();
        dictionary.push_location(Location::default());
        dictionary
    }
}

impl Dictionary {
    /// For decoders, which read the empty entries too.
    #[doc(hidden)]
    pub fn without_entries() -> Self {
        Self {
            strings: Strings::default(),
            mappings: Vec::new(),
            functions: Vec::new(),
            links: Vec::new(),
            attributes: Vec::new(),
            stacks: Ragged::default(),
            location_addresses: Vec::new(),
            location_lines: Ragged::default(),
            location_attributes: Ragged::default(),
        }
    }

    pub fn string(&self, index: StringIndex) -> &str {
        self.strings.get(index.position())
    }

    pub fn mapping(&self, index: MappingIndex) -> &Mapping {
        &self.mappings[index.position()]
    }

    pub fn function(&self, index: FunctionIndex) -> &Function {
        &self.functions[index.position()]
    }

    pub fn link(&self, index: LinkIndex) -> &Link {
        &self.links[index.position()]
    }

    pub fn attribute(&self, index: AttributeIndex) -> &Attribute {
        &self.attributes[index.position()]
    }

    pub fn stack(&self, index: StackIndex) -> &[LocationIndex] {
        self.stacks.row(index.position())
    }

    pub fn location(&self, index: LocationIndex) -> Location<'_> {
        let (mapping, address) = self.location_addresses[index.position()];
        Location {
            mapping,
            address,
            lines: self.location_lines.row(index.position()),
            attributes: self.location_attributes.row(index.position()),
        }
    }

    pub fn locations(&self) -> impl ExactSizeIterator<Item = Location<'_>> {
        (0..self.location_addresses.len() as u32).map(|position| self.location(LocationIndex(position)))
    }

    #[doc(hidden)]
    pub fn push_location(&mut self, location: Location<'_>) {
        self.location_addresses.push((location.mapping, location.address));
        self.location_lines.push_row(location.lines);
        self.location_attributes.push_row(location.attributes);
    }

    /// The names and values of `attributes`.
    pub fn entries<'a>(
        &'a self,
        attributes: &'a [AttributeIndex],
    ) -> impl Iterator<Item = (&'a str, &'a Value)> {
        attributes.iter().filter(|index| index.is_set()).map(|index| {
            let attribute = self.attribute(*index);
            (self.string(attribute.key), &attribute.value)
        })
    }

    pub fn find<'a>(&'a self, attributes: &'a [AttributeIndex], key: &str) -> Option<&'a Value> {
        self.entries(attributes).find(|(name, _)| *name == key).map(|(_, value)| value)
    }

    pub fn heap_bytes(&self) -> usize {
        self.strings.text.len()
            + size_of_val(&self.strings.ends[..])
            + size_of_val(&self.mappings[..])
            + size_of_val(&self.functions[..])
            + size_of_val(&self.links[..])
            + self.attributes.iter().map(|a| size_of::<Attribute>() + a.value.heap_bytes()).sum::<usize>()
            + self.stacks.heap_bytes()
            + size_of_val(&self.location_addresses[..])
            + self.location_lines.heap_bytes()
            + self.location_attributes.heap_bytes()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn halves_of_a_character_do_not_join_across_strings() {
        let read = |all: &[&[u8]]| Strings::from_bytes(all).iter().map(str::to_owned).collect::<Vec<_>>();
        assert_eq!(read(&[b"", "é".as_bytes(), b"a"]), ["", "é", "a"]);
        assert_eq!(read(&[b"a\xc3", b"\xa9b"]), ["a\u{fffd}", "\u{fffd}b"]);
    }
}
