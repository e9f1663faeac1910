//! The Python literals that a `.npy` header is made of.
//!
//! The crates that parse these need a C toolchain, and refuse the `3L` that Python 2 wrote.

/// Deeper nesting is refused, so that a damaged header cannot exhaust the stack.
const MAX_DEPTH: usize = 64;

#[derive(Debug, PartialEq)]
pub(super) enum Literal {
    Bool(bool),
    Count(usize),
    Str(String),
    Tuple(Vec<Literal>),
    List(Vec<Literal>),
    /// Keys and values in turn.
    Dict(Vec<Literal>),
}

impl Literal {
    pub fn parse(text: &str) -> Option<Self> {
        let mut scanner = Scanner(text);
        let literal = scanner.literal(0)?;
        let padding = |c: char| c.is_whitespace() || c == '\0';
        scanner.0.chars().all(padding).then_some(literal)
    }

    pub fn get(&self, key: &str) -> Option<&Self> {
        let Self::Dict(items) = self else { return None };
        let is_key = |item: &Self| matches!(item, Self::Str(text) if text == key);
        let [_, value] = items.as_chunks().0.iter().rfind(|[key, _]| is_key(key))?;
        Some(value)
    }

    pub fn as_shape(&self) -> Option<Vec<usize>> {
        let count = |item: &Self| match item {
            Self::Count(count) => Some(*count),
            _ => None,
        };
        match self {
            Self::Tuple(items) | Self::List(items) => items.iter().map(count).collect(),
            _ => Some(vec![count(self)?]),
        }
    }
}

/// The text that is left to read.
struct Scanner<'a>(&'a str);

impl Scanner<'_> {
    fn eat(&mut self, token: &str) -> bool {
        let rest = self.0.trim_start().strip_prefix(token);
        rest.inspect(|rest| self.0 = rest).is_some()
    }

    fn literal(&mut self, depth: usize) -> Option<Literal> {
        Some(if self.eat("{") {
            Literal::Dict(self.items("}", depth)?)
        } else if self.eat("(") {
            Literal::Tuple(self.items(")", depth)?)
        } else if self.eat("[") {
            Literal::List(self.items("]", depth)?)
        } else if self.eat("True") {
            Literal::Bool(true)
        } else if self.eat("False") {
            Literal::Bool(false)
        } else if self.eat("'") || self.eat("u'") {
            Literal::Str(self.string('\'')?)
        } else if self.eat("\"") || self.eat("u\"") {
            Literal::Str(self.string('"')?)
        } else {
            let text = self.0.trim_start();
            self.0 = text.trim_start_matches(|c: char| c.is_ascii_digit());
            let count = text[..text.len() - self.0.len()].parse().ok()?;
            self.eat("L");
            Literal::Count(count)
        })
    }

    fn items(&mut self, end: &str, depth: usize) -> Option<Vec<Literal>> {
        (depth < MAX_DEPTH).then_some(())?;
        let mut items = Vec::new();
        while !self.eat(end) {
            items.push(self.literal(depth + 1)?);
            let is_key = end == "}" && items.len() % 2 == 1;
            if !self.eat(if is_key { ":" } else { "," }) {
                return (!is_key && self.eat(end)).then_some(items);
            }
        }
        Some(items)
    }

    fn string(&mut self, quote: char) -> Option<String> {
        let mut string = String::new();
        loop {
            match self.next_char()? {
                '\\' => string.push(self.escape()?),
                c if c == quote => return Some(string),
                c => string.push(c),
            }
        }
    }

    /// The escapes that Python's `repr` writes.
    fn escape(&mut self) -> Option<char> {
        let digits = match self.next_char()? {
            'x' => 2,
            'u' => 4,
            'U' => 8,
            'n' => return Some('\n'),
            'r' => return Some('\r'),
            't' => return Some('\t'),
            c => return matches!(c, '\\' | '\'' | '"').then_some(c),
        };
        let (hex, rest) = self.0.split_at_checked(digits)?;
        self.0 = rest;
        char::from_u32(u32::from_str_radix(hex, 16).ok()?)
    }

    fn next_char(&mut self) -> Option<char> {
        let mut chars = self.0.chars();
        let next = chars.next();
        self.0 = chars.as_str();
        next
    }
}
