//! A batch with every kind of value, and a text that shows all of it.

use pinlane::{DType, Layout, Leaf, Map, Ragged, Result, Sender, SenderOptions, TensorMut, Value};

use crate::program::PATIENCE;

/// The bytes that C's `fill_pattern` writes.
pub fn pattern(len: usize, seed: usize) -> Vec<u8> {
    (0..len)
        .map(|i| (i * 31 + i / 251 + seed * 7) as u8)
        .collect()
}

pub fn hex(bytes: &[u8]) -> String {
    bytes.iter().map(|byte| format!("{byte:02x}")).collect()
}

pub fn connect(name: &str) -> Result<Sender> {
    SenderOptions::new().timeout(PATIENCE).connect(name)
}

/// What `send_sample.c` sends too.
pub fn sample(sender: &mut Sender, seed: usize) -> Result<Value<TensorMut>> {
    let mut tensor = |layout: Result<Layout>| {
        let mut tensor = sender.reserve(layout?, PATIENCE)?;
        tensor.write_at(0, &pattern(tensor.layout().byte_len(), seed))?;
        Result::<_>::Ok(tensor)
    };
    let mut root = Map::new();
    root.insert("image", tensor(Layout::of::<u8>([2, 3, 100, 4 + seed]))?)?;
    let permuted = Layout::with_strides(DType::F32, [2, 3, 4], &[12, 1, 3]);
    root.insert("permuted", tensor(permuted)?)?;
    root.insert("empty", tensor(Layout::new(DType::F16, [0, 16]))?)?;
    root.insert("scalar", tensor(Layout::of::<f64>([]))?)?;
    let of_dtype = |&dtype| tensor(Layout::new(dtype, [3])).map(Value::Tensor);
    let dtypes: Result<Vec<_>> = DType::ALL.iter().map(of_dtype).collect();
    root.insert("dtypes", dtypes?)?;
    root.insert("foreign", tensor(Layout::of::<u8>([10]))?)?;

    let mut meta = Map::new();
    meta.insert("step", -(seed as i64))?;
    let path = Value::Tagged("path".into(), Box::new("a\0b".into()));
    let plain = vec![
        Value::None,
        true.into(),
        0.25.into(),
        path,
        Value::Bytes(vec![255, 0]),
    ];
    meta.insert("grüß", Value::Tuple(plain))?;
    root.insert("meta", meta)?;

    let mut parts = |shape: &[usize]| {
        let mut offsets = tensor(Layout::of::<i64>([5]))?;
        offsets
            .as_mut_slice()?
            .copy_from_slice(&[0_i64, 1, 1, 4, 5]);
        Result::<_>::Ok((tensor(Layout::of::<i16>(shape))?, offsets))
    };
    let (values, offsets) = parts(&[5])?;
    root.insert("nested", Ragged::nested(2, 2, values, offsets)?)?;
    let (values, offsets) = parts(&[3, 5])?;
    root.insert("embedding", Ragged::embedding(values, offsets)?)?;
    Ok(root.into())
}

fn render_tensor(tensor: &impl Leaf) -> String {
    let layout = tensor.layout();
    let axes = layout.shape().iter().zip(layout.strides());
    let axes: String = axes.map(|(size, step)| format!(" {size}/{step}")).collect();
    let bytes = hex(tensor.host_bytes().unwrap());
    format!("{}{axes} {bytes}", layout.dtype())
}

fn render_ragged<T: Leaf>(ragged: &Ragged<T>) -> String {
    let [values, offsets] = [ragged.values(), ragged.offsets()].map(render_tensor);
    let mut text = format!("{:?} {values}{offsets}", ragged.kind());
    for cell in 0..ragged.rows() * ragged.cols() {
        let elements = ragged.cell::<i16>(cell / ragged.cols(), cell % ragged.cols());
        text.push('|');
        text.extend(elements.unwrap().iter().map(|it| hex(&it.to_ne_bytes())));
    }
    text
}

/// What `print.cpp` prints too.
pub fn render<T: Leaf>(value: &Value<T>) -> String {
    let kind = value.kind_name();
    match value {
        Value::Bool(flag) => format!("{kind} {}", u8::from(*flag)),
        Value::Int(number) => format!("{kind} {number}"),
        Value::Float(number) => format!("{kind} {number}"),
        Value::Str(text) => format!("{kind} {}", hex(text.as_bytes())),
        Value::Bytes(bytes) => format!("{kind} {}", hex(bytes)),
        Value::List(items) | Value::Tuple(items) => {
            let items = items.iter().map(|item| render(item) + ",");
            format!("{kind}({})", items.collect::<String>())
        }
        Value::Map(map) => {
            let items = map
                .iter()
                .map(|(key, item)| format!("{key}={},", render(item)));
            format!("{kind}({})", items.collect::<String>())
        }
        Value::Tagged(tag, inner) => format!("{tag}:{}", render(inner)),
        Value::Tensor(tensor) => render_tensor(tensor),
        Value::Ragged(ragged) => render_ragged(ragged),
        _ => kind.into(),
    }
}
