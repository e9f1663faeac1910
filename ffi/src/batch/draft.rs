//! A tree that is written in document order, so that C needs no handle for each of its parts.

use std::mem;

use pinlane::limits::{MAX_DEPTH, Tally};
use pinlane::{Layout, Leaf, Map, Ragged, Result, TensorMut, Value};

use crate::boundary::fault;

type Node = Value<TensorMut>;

/// What a container's items become when it ends.
pub(super) enum Container {
    Map,
    List,
    Tuple,
    Tagged(String),
    Nested { rows: usize, cols: usize },
    Embedding,
}

/// A batch's tree while C writes it. A call that fails leaves it as it was.
pub(super) struct Draft {
    root: Node,
    /// Whether one nameless value has taken the place of the root map.
    is_replaced: bool,
    /// The containers that have begun and not ended, each with its items as a map or a list. Each
    /// holds its place with the last item of its parent.
    open: Vec<(Container, Node)>,
    /// The values and bytes so far. The depth is the length of `open`.
    tally: Tally,
}

/// Lets a ragged tensor be checked without giving up its parts.
struct Part<'a>(&'a TensorMut);

impl Leaf for Part<'_> {
    fn layout(&self) -> &Layout {
        self.0.layout()
    }

    fn host_bytes(&self) -> Option<&[u8]> {
        self.0.host_bytes()
    }
}

impl Container {
    fn is_ragged(&self) -> bool {
        matches!(self, Self::Nested { .. } | Self::Embedding)
    }

    fn ragged<T: Leaf>(&self, values: T, offsets: T) -> Result<Ragged<T>> {
        match *self {
            Self::Nested { rows, cols } => Ragged::nested(rows, cols, values, offsets),
            _ => Ragged::embedding(values, offsets),
        }
    }

    fn admits(&self, count: usize, item: &Node) -> bool {
        match self {
            Self::Tagged(_) => count < 1,
            _ => !self.is_ragged() || (count < 2 && item.as_tensor().is_some()),
        }
    }

    fn misuse(&self) -> pinlane::Error {
        match self {
            Self::Tagged(tag) => fault!(InvalidInput, "the tag {tag:?} takes exactly one value"),
            _ => fault!(
                InvalidInput,
                "a ragged tensor takes exactly two tensors: its values, then its offsets"
            ),
        }
    }

    /// Takes the items, but only on success.
    fn finish(&self, items: &mut Node) -> Result<Node> {
        let (
            Self::Tuple | Self::Tagged(_) | Self::Nested { .. } | Self::Embedding,
            Value::List(list),
        ) = (self, &mut *items)
        else {
            return Ok(mem::take(items));
        };
        match (self, list.as_mut_slice()) {
            (Self::Tuple, _) => return Ok(Value::Tuple(mem::take(list))),
            (Self::Tagged(tag), [inner]) => {
                return Ok(Value::Tagged(tag.clone(), mem::take(inner).into()));
            }
            (_, [Value::Tensor(values), Value::Tensor(offsets)]) => {
                self.ragged(Part(values), Part(offsets))?;
            }
            _ => return Err(self.misuse()),
        }
        match (list.pop(), list.pop()) {
            (Some(Value::Tensor(offsets)), Some(Value::Tensor(values))) => {
                Ok(self.ragged(values, offsets)?.into())
            }
            _ => Err(self.misuse()),
        }
    }
}

impl Draft {
    pub fn new() -> Self {
        Self {
            root: Value::Map(Map::new()),
            is_replaced: false,
            open: Vec::new(),
            tally: Tally::new(),
        }
    }

    /// Goes back to an empty map, and frees the tensors.
    #[inline]
    pub fn clear(&mut self) {
        (self.root, self.is_replaced) = (Value::Map(Map::new()), false);
        self.open.clear();
        self.tally = Tally::new();
    }

    /// Lets `send` take the tree, and allocates the next one's map while no batch waits for it.
    #[inline]
    pub fn hand_to(&mut self, send: impl FnOnce(&mut Node) -> Result<()>) -> Result<()> {
        let root = self.finished()?;
        let fields = root.as_map().map_or(0, Map::len);
        send(root)?;
        (self.root, self.is_replaced) = (Value::Map(Map::with_capacity(fields)), false);
        self.tally = Tally::new();
        Ok(())
    }

    /// Adds an item to the innermost open container, or else to the root.
    #[inline(always)]
    pub fn add(&mut self, name: Option<&str>, item: Node) -> Result<()> {
        let mut tally = self.tally;
        // A nameless root is counted already, and a ragged tensor's parts are not values.
        let is_child = (self.open.last()).map_or(name.is_some(), |(it, _)| !it.is_ragged());
        tally.add_values(is_child.into())?;
        let text = item.as_str().map(str::as_bytes).or(item.as_bytes());
        tally.add_bytes(name.map_or(0, str::len) + text.map_or(0, <[u8]>::len))?;
        match (name, &mut self.root) {
            (Some(name), Value::Map(map)) if self.open.is_empty() && !self.is_replaced => {
                map.insert(name, item)?;
            }
            _ => self.add_elsewhere(name, item)?,
        }
        self.tally = tally;
        Ok(())
    }

    /// Fails if `len` more bytes would pass the limit of a manifest.
    pub fn check_room_for(&self, len: usize) -> Result<()> {
        { self.tally }.add_bytes(len)
    }

    fn add_elsewhere(&mut self, name: Option<&str>, item: Node) -> Result<()> {
        match (self.open.last_mut(), name) {
            (Some((_, Value::Map(map))), Some(name)) => drop(map.insert(name, item)?),
            (Some((container, Value::List(list))), None) => {
                if !container.admits(list.len(), &item) {
                    return Err(container.misuse());
                }
                list.push(item);
            }
            (Some(_), Some(name)) => {
                let why = "only the items of a map have names";
                return Err(fault!(InvalidInput, "`name` is {name:?}, but {why}"));
            }
            (None, _) if self.is_replaced => {
                let why = "a value without a name is the whole batch";
                return Err(fault!(InvalidInput, "nothing more can be added: {why}"));
            }
            (None, None) if self.root.as_map().is_some_and(Map::is_empty) => {
                (self.root, self.is_replaced) = (item, true);
            }
            _ => {
                return Err(fault!(
                    InvalidInput,
                    "`name` is NULL, but a map's items need one"
                ));
            }
        }
        Ok(())
    }

    pub fn begin(&mut self, name: Option<&str>, container: Container) -> Result<()> {
        // The send would refuse a deeper tree too, but dropping it could overflow the stack.
        if self.open.len() + usize::from(!self.is_replaced) >= MAX_DEPTH && !container.is_ragged() {
            return Err(fault!(
                InvalidInput,
                "a batch may nest at most {MAX_DEPTH} deep"
            ));
        }
        // Until the container ends, a tag holds its place, and so counts against the limit.
        let placeholder = match &container {
            Container::Tagged(tag) => Value::Str(tag.clone()),
            _ => Value::None,
        };
        self.add(name, placeholder)?;
        let items = match container {
            Container::Map => Value::Map(Map::new()),
            _ => Value::List(Vec::new()),
        };
        self.open.push((container, items));
        Ok(())
    }

    pub fn end(&mut self) -> Result<()> {
        let Some((container, items)) = self.open.last_mut() else {
            return Err(fault!(
                InvalidInput,
                "nothing has begun, so nothing can end"
            ));
        };
        let finished = container.finish(items)?;
        self.open.pop();
        let place = match (self.open.last_mut(), &mut self.root) {
            (None, root) if self.is_replaced => Some(root),
            (Some((_, Value::List(list))), _) => list.last_mut(),
            (Some((_, Value::Map(map))), _) | (None, Value::Map(map)) => {
                map.iter_mut().next_back().map(|(_, place)| place)
            }
            _ => None,
        };
        *place.expect("`begin` held a place") = finished;
        Ok(())
    }

    /// The tree, once every container has ended.
    #[inline]
    pub fn finished(&mut self) -> Result<&mut Node> {
        match self.open.len() {
            0 => Ok(&mut self.root),
            count => Err(fault!(
                InvalidInput,
                "{count} container(s) of the batch lack their pinlane_batch_mut_end"
            )),
        }
    }
}
