//! From a statement's text to its tree.

use std::cmp::Ordering;

use profcol_config::{Pattern, suggestion};
use profcol_model::Value;

use crate::path::{Field, Level, Path};
use crate::tokens::{Token, tokens};

const MAX_NESTING: usize = 64;
/// Each with the names of its arguments.
const FUNCTIONS: [(&str, &[&str]); 6] = [
    ("IsMatch", &["target", "pattern"]),
    ("set", &["target", "value"]),
    ("delete_key", &["target", "key"]),
    ("delete_matching_keys", &["target", "pattern"]),
    ("keep_keys", &["target", "keys"]),
    ("replace_pattern", &["target", "regex", "replacement"]),
];

/// A condition is one that gives true.
#[derive(Clone, Debug)]
pub(crate) enum Expression {
    Literal(Value),
    Path(Path),
    IsMatch(Box<Expression>, Pattern),
    /// True if the two compare as one of the orders. `None` stands for values that have no order and differ.
    Compare(Box<[Expression; 2]>, &'static [Option<Ordering>]),
    Not(Box<Expression>),
    All(Vec<Expression>),
    Any(Vec<Expression>),
}

#[derive(Debug)]
pub(crate) enum Editor {
    Set(Path, Expression),
    DeleteKey(Level, Expression),
    DeleteMatchingKeys(Level, Pattern),
    KeepKeys(Level, Vec<String>),
    ReplacePattern(Path, Pattern, Expression),
}

#[derive(Debug)]
pub(crate) struct Statement {
    pub editor: Editor,
    pub condition: Option<Expression>,
}

type Result<T> = std::result::Result<T, String>;

pub(crate) struct Parser {
    context: Option<Level>,
    /// The lowest level that the texts so far have named.
    pub level: Level,
}

impl Parser {
    pub fn new(context: Option<Level>) -> Self {
        Self { context, level: context.unwrap_or(Level::Resource) }
    }

    fn whole<T>(&mut self, text: &str, read: impl FnOnce(&mut Reader<'_>) -> Result<T>) -> Result<T> {
        let mut rest = tokens(text)?;
        rest.reverse();
        let mut reader = Reader { parser: self, rest, depth: 0 };
        let result = read(&mut reader)?;
        if reader.rest.is_empty() { Ok(result) } else { Err(reader.unexpected("the end")) }
    }

    pub fn condition(&mut self, text: &str) -> Result<Expression> {
        self.whole(text, |reader| reader.condition())
    }

    pub fn statement(&mut self, text: &str) -> Result<Statement> {
        self.whole(text, |reader| {
            let editor = reader.editor()?;
            Ok(Statement {
                editor,
                condition: reader.skip(&Token::Word("where")).then(|| reader.condition()).transpose()?,
            })
        })
    }
}

struct Reader<'a> {
    parser: &'a mut Parser,
    /// The next token is the last.
    rest: Vec<Token<'a>>,
    depth: usize,
}

impl<'a> Reader<'a> {
    fn skip(&mut self, token: &Token<'a>) -> bool {
        self.rest.pop_if(|next| next == token).is_some()
    }

    fn unexpected(&self, wanted: &str) -> String {
        match self.rest.last() {
            Some(Token::Word(text) | Token::Sign(text)) => format!("expected {wanted}, found `{text}`"),
            Some(Token::Literal(value)) => format!("expected {wanted}, found `{value}`"),
            None => format!("expected {wanted}, found the end"),
        }
    }

    fn expect(&mut self, sign: &'static str) -> Result<()> {
        if self.skip(&Token::Sign(sign)) { Ok(()) } else { Err(self.unexpected(&format!("`{sign}`"))) }
    }

    fn nested<T>(&mut self, read: impl FnOnce(&mut Self) -> Result<T>) -> Result<T> {
        self.depth += 1;
        let result = if self.depth > MAX_NESTING {
            Err(format!("it nests deeper than {MAX_NESTING}"))
        } else {
            read(self)
        };
        self.depth -= 1;
        result
    }

    fn separated<T>(
        &mut self,
        separator: &Token<'a>,
        mut read: impl FnMut(&mut Self) -> Result<T>,
    ) -> Result<Vec<T>> {
        let mut all = vec![read(self)?];
        while self.skip(separator) {
            all.push(read(self)?);
        }
        Ok(all)
    }

    fn condition(&mut self) -> Result<Expression> {
        let all = |reader: &mut Self| reader.separated(&Token::Word("and"), Self::term).map(Expression::All);
        self.separated(&Token::Word("or"), all).map(Expression::Any)
    }

    fn term(&mut self) -> Result<Expression> {
        use Ordering::{Equal, Greater, Less};
        if self.skip(&Token::Word("not")) {
            return Ok(Expression::Not(self.nested(Self::term)?.into()));
        }
        if self.skip(&Token::Sign("(")) {
            let inner = self.nested(Self::condition)?;
            return self.expect(")").map(|()| inner);
        }
        let left = self.value()?;
        let orders: &[_] = match self.rest.last() {
            Some(Token::Sign("==")) => &[Some(Equal)],
            Some(Token::Sign("!=")) => &[Some(Less), Some(Greater), None],
            Some(Token::Sign("<")) => &[Some(Less)],
            Some(Token::Sign("<=")) => &[Some(Less), Some(Equal)],
            Some(Token::Sign(">")) => &[Some(Greater)],
            Some(Token::Sign(">=")) => &[Some(Greater), Some(Equal)],
            _ if matches!(left, Expression::IsMatch(..) | Expression::Literal(Value::Bool(_))) => {
                return Ok(left);
            }
            _ => return Err(self.unexpected("a comparison such as `==`")),
        };
        self.rest.pop();
        Ok(Expression::Compare([left, self.value()?].into(), orders))
    }

    fn value(&mut self) -> Result<Expression> {
        match self.rest.pop() {
            Some(Token::Literal(value)) => Ok(Expression::Literal(value)),
            Some(Token::Sign("[")) if self.skip(&Token::Sign("]")) => {
                Ok(Expression::Literal(Value::Array(Vec::new())))
            }
            Some(Token::Sign("[")) => {
                let items =
                    self.separated(&Token::Sign(","), |reader| literal(reader.nested(Self::value)?))?;
                self.expect("]").map(|()| Expression::Literal(Value::Array(items)))
            }
            Some(Token::Word(name)) if self.rest.last() == Some(&Token::Sign("(")) => {
                let mut arguments = self.nested(|reader| reader.arguments(name))?.into_iter();
                match (name, arguments.next(), arguments.next()) {
                    ("IsMatch", Some(target), Some(regex)) => {
                        Ok(Expression::IsMatch(target.into(), pattern(regex)?))
                    }
                    _ => Err(format!("`{name}` gives no value")),
                }
            }
            Some(Token::Word(path)) => self.path(path).map(Expression::Path),
            other => {
                self.rest.extend(other);
                Err(self.unexpected("a value"))
            }
        }
    }

    fn path(&mut self, name: &str) -> Result<Path> {
        let field = Field::find(name, self.parser.context)?;
        self.parser.level = self.parser.level.max(field.level());
        if !matches!(field, Field::Attributes(_)) || !self.skip(&Token::Sign("[")) {
            return Ok(Path { field, key: None });
        }
        let key = text(self.nested(Self::value)?)?;
        self.expect("]")?;
        if self.rest.last() == Some(&Token::Sign("[")) {
            return Err("profcol's OTTL cannot index into an attribute".to_owned());
        }
        Ok(Path { field, key: Some(key) })
    }

    fn arguments(&mut self, function: &str) -> Result<Vec<Expression>> {
        let Some((_, names)) = FUNCTIONS.into_iter().find(|(name, _)| *name == function) else {
            return Err(format!(
                "profcol's OTTL has no function `{function}`; {}",
                suggestion(function, FUNCTIONS.map(|it| it.0))
            ));
        };
        self.expect("(")?;
        let mut position = 0;
        let mut given = self.separated(&Token::Sign(","), |reader| {
            let mut place = Some(position);
            if let [.., Token::Sign("="), Token::Word(label)] = reader.rest[..] {
                place = names.iter().position(|name| *name == label);
                reader.rest.truncate(reader.rest.len() - 2);
            }
            position += 1;
            Ok((place, reader.value()?))
        })?;
        self.expect(")")?;
        given.sort_by_key(|(place, _)| *place);
        if !given.iter().map(|(place, _)| *place).eq((0..names.len()).map(Some)) {
            return Err(format!("`{function}` takes the arguments {}", names.join(", ")));
        }
        Ok(given.into_iter().map(|(_, value)| value).collect())
    }

    fn editor(&mut self) -> Result<Editor> {
        let Some(&Token::Word(name)) = self.rest.last() else {
            return Err(self.unexpected("a function such as `set`"));
        };
        self.rest.pop();
        let mut arguments = self.arguments(name)?.into_iter();
        let mut next = || arguments.next().unwrap_or(Expression::Literal(Value::Empty));
        Ok(match name {
            "set" => Editor::Set(writable(next())?, next()),
            "delete_key" => Editor::DeleteKey(map(next())?, next()),
            "delete_matching_keys" => Editor::DeleteMatchingKeys(map(next())?, pattern(next())?),
            "keep_keys" => Editor::KeepKeys(map(next())?, texts(next())?),
            "replace_pattern" => Editor::ReplacePattern(writable(next())?, pattern(next())?, next()),
            _ => return Err(format!("`{name}` edits nothing")),
        })
    }
}

fn literal(expression: Expression) -> Result<Value> {
    if let Expression::Literal(value) = expression { Ok(value) } else { Err("expected a literal".to_owned()) }
}

fn text(expression: Expression) -> Result<String> {
    if let Value::Str(text) = literal(expression)? {
        Ok(text)
    } else {
        Err("expected a string in double quotes".to_owned())
    }
}

fn texts(expression: Expression) -> Result<Vec<String>> {
    let Value::Array(items) = literal(expression)? else {
        return Err("expected a list of strings".to_owned());
    };
    items.into_iter().map(|item| text(Expression::Literal(item))).collect()
}

fn pattern(expression: Expression) -> Result<Pattern> {
    text(expression)?.try_into()
}

fn map(expression: Expression) -> Result<Level> {
    match expression {
        Expression::Path(Path { field: Field::Attributes(level), key: None }) => Ok(level),
        _ => Err("the target must be a whole map, such as resource.attributes".to_owned()),
    }
}

fn writable(expression: Expression) -> Result<Path> {
    match expression {
        Expression::Path(path)
            if path.key.is_some() || matches!(path.field, Field::ScopeName | Field::ScopeVersion) =>
        {
            Ok(path)
        }
        _ => Err("profcol's OTTL can write one attribute, `scope.name` or `scope.version`".to_owned()),
    }
}
