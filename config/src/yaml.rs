//! YAML text to a tree that remembers its lines.

use std::collections::{HashMap, HashSet};
use std::sync::Arc;

use saphyr_parser::{Event, Parser, ScalarStyle, StrInput};

use crate::node::{Kind, Node, Origin, merge_entry};
use crate::{Error, MAX_BYTES};

pub(crate) const MAX_DEPTH: usize = 64;
const MAX_KEYS: usize = 10_000;
/// What a value counts against the size limit, besides its text. Aliases count each time they are used.
const NODE_BYTES: usize = 16;

pub(crate) fn parse(text: &str, source: &str) -> Result<Node, Error> {
    let origin = Origin { source: Arc::from(source), line: 1 };
    let mut reader = Reader { parser: Parser::new_from_str(text), origin, anchors: HashMap::new(), bytes: 0 };
    let mut document = Node::new(Kind::Null, &reader.origin);
    loop {
        match reader.next()? {
            Event::StreamEnd => return Ok(document),
            Event::StreamStart | Event::DocumentStart(..) | Event::DocumentEnd | Event::Nothing => {}
            event => match (reader.node(event, 0)?, &document.kind) {
                (Node { kind: Kind::Null, .. }, _) => {}
                (first, Kind::Null) => document = first,
                (second, _) => {
                    let message = "a second document follows `---`; give each its own --config";
                    return Err(Error::new(message).at(&second.origin, ""));
                }
            },
        }
    }
}

struct Reader<'a> {
    parser: Parser<'a, StrInput<'a>>,
    origin: Origin,
    anchors: HashMap<usize, (Node, usize)>,
    bytes: usize,
}

impl<'a> Reader<'a> {
    fn error(&self, message: impl Into<String>) -> Error {
        Error::new(message).at(&self.origin, "")
    }

    fn next(&mut self) -> Result<Event<'a>, Error> {
        match self.parser.next_event() {
            None => Ok(Event::StreamEnd),
            Some(Ok((event, span))) => {
                self.origin.line = span.start.line();
                Ok(event)
            }
            Some(Err(error)) => {
                self.origin.line = error.marker().line();
                Err(self.error(format!("invalid YAML: {}", error.info())))
            }
        }
    }

    fn count(&mut self, bytes: usize) -> Result<(), Error> {
        self.bytes += bytes;
        match self.bytes {
            ..=MAX_BYTES => Ok(()),
            _ => Err(self.error(format!("with its aliases the document is over {} MiB", MAX_BYTES >> 20))),
        }
    }

    fn node(&mut self, event: Event<'a>, depth: usize) -> Result<Node, Error> {
        let too_deep = |reader: &Self| reader.error(format!("nested deeper than {MAX_DEPTH} levels"));
        if depth > MAX_DEPTH {
            return Err(too_deep(self));
        }
        let (origin, bytes_before) = (self.origin.clone(), self.bytes);
        self.count(NODE_BYTES)?;
        let (kind, anchor) = match event {
            Event::Alias(anchor) => {
                let (node, bytes) = self
                    .anchors
                    .get(&anchor)
                    .cloned()
                    .ok_or_else(|| self.error("an alias is inside its own anchor"))?;
                if depth + height(&node) > MAX_DEPTH {
                    return Err(too_deep(self));
                }
                return self.count(bytes).map(|()| node);
            }
            Event::Scalar(text, style, anchor, tag) => {
                self.count(text.len())?;
                let quoted = style != ScalarStyle::Plain || tag.is_some_and(|tag| tag.suffix == "str");
                let is_null = !quoted && matches!(&*text, "" | "~" | "null" | "Null" | "NULL");
                (if is_null { Kind::Null } else { Kind::Scalar { text: text.into_owned(), quoted } }, anchor)
            }
            Event::SequenceStart(anchor, ..) => (self.list(depth + 1)?, anchor),
            Event::MappingStart(anchor, ..) => (self.map(depth + 1)?, anchor),
            _ => return Err(self.error("invalid YAML: a value is missing")),
        };
        let node = Node::new(kind, &origin);
        if anchor != 0 {
            self.anchors.insert(anchor, (node.clone(), self.bytes - bytes_before));
        }
        Ok(node)
    }

    fn list(&mut self, depth: usize) -> Result<Kind, Error> {
        let mut items = Vec::new();
        loop {
            match self.next()? {
                Event::SequenceEnd => return Ok(Kind::List(items)),
                event => items.push(self.node(event, depth)?),
            }
        }
    }

    fn map(&mut self, depth: usize) -> Result<Kind, Error> {
        let (mut entries, mut inherited, mut written) = (Vec::new(), Vec::new(), HashSet::new());
        loop {
            let key = match self.next()? {
                Event::MappingEnd => break,
                Event::Scalar(key, ..) => key.into_owned(),
                _ => return Err(self.error("a key must be plain text")),
            };
            if !written.insert(key.clone()) {
                return Err(self.error(format!("the key `{key}` is given twice")));
            }
            if written.len() > MAX_KEYS {
                return Err(self.error(format!("a map has over {MAX_KEYS} keys")));
            }
            self.count(key.len())?;
            let origin = self.origin.clone();
            let event = self.next()?;
            let value = Node { origin, ..self.node(event, depth + key.matches("::").count())? };
            match (&*key, value.kind) {
                ("<<", Kind::List(maps)) => inherited.extend(maps),
                ("<<", kind) => inherited.push(Node { kind, ..value }),
                (_, kind) => {
                    let (key, value) = nest(&key, Node { kind, ..value });
                    merge_entry(&mut entries, key, value);
                }
            }
        }
        for parent in inherited {
            let Kind::Map(defaults) = parent.kind else {
                return Err(Error::new("`<<` takes a map or a list of maps").at(&parent.origin, ""));
            };
            entries.extend(defaults.into_iter().filter(|(key, _)| written.insert(key.clone())));
        }
        Ok(Kind::Map(entries))
    }
}

fn height(node: &Node) -> usize {
    match &node.kind {
        Kind::List(items) => 1 + items.iter().map(height).max().unwrap_or(0),
        Kind::Map(entries) => 1 + entries.iter().map(|(_, value)| height(value)).max().unwrap_or(0),
        Kind::Null | Kind::Scalar { .. } => 0,
    }
}

/// `a::b: 1` is short for `a: {b: 1}`.
fn nest(key: &str, value: Node) -> (String, Node) {
    match key.split_once("::") {
        None => (key.to_owned(), value),
        Some((outer, inner)) => {
            let origin = value.origin.clone();
            (outer.to_owned(), Node::new(Kind::Map(vec![nest(inner, value)]), &origin))
        }
    }
}
