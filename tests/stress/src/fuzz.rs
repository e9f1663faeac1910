//! What the parsers must do with any bytes. The fuzz targets and a seeded test share this.

use crate::random::{Draw, Rng};
use pinlane::{
    BatchMut, DType, ErrorKind, Layout, Leaf, Map, Ragged, Receiver, Sender, TensorMut, Value,
    faults,
};
use pinlane_loader::{Context, Dataset, DatasetResult, Loader, State};

/// A parser under test.
pub struct Parser {
    /// That of its fuzz target.
    pub name: &'static str,
    /// Panics on a fault, and returns whether the input was accepted.
    pub check: fn(&[u8]) -> bool,
    /// Good inputs to start from.
    pub samples: fn() -> Vec<Vec<u8>>,
}

/// All of them.
pub const PARSERS: [Parser; 3] = [
    Parser {
        name: "manifest",
        check: manifest,
        samples: sample_manifests,
    },
    Parser {
        name: "handshake",
        check: handshake,
        samples: || faults::sample_handshake().into(),
    },
    Parser {
        name: "state",
        check: state,
        samples: sample_states,
    },
];

pub(crate) fn write_corpus() {
    for Parser { name, samples, .. } in PARSERS {
        std::fs::create_dir_all(name).unwrap();
        for (index, sample) in samples().iter().enumerate() {
            std::fs::write(format!("{name}/sample-{index}"), sample).unwrap();
        }
    }
}

/// A number that is likely to break code which expected `word`.
pub(crate) fn extreme(word: u64, rng: &mut Rng) -> u64 {
    match rng.below(6) {
        0 => 0,
        1 => u64::MAX - rng.below(2),
        2 => word ^ 1 << rng.below(64),
        3 => word.wrapping_add(rng.below(129)).wrapping_sub(64),
        4 => rng.any_scale(u64::MAX - 1),
        _ => rng.next_u64(),
    }
}

/// Makes a few small changes.
pub fn mutate(bytes: &mut Vec<u8>, rng: &mut Rng) {
    for _ in 0..1 + rng.any_scale(4) {
        if bytes.is_empty() {
            bytes.push(0);
        }
        let at = rng.index(bytes.len());
        let end = bytes.len().min(at + 1 + rng.any_scale(16) as usize);
        let new = match rng.below(8) {
            0 => Vec::new(),
            1 => bytes[at..end].repeat(2 + rng.any_scale(200) as usize),
            // The greatest varint, and a decimal number.
            2 => [&[0xff; 9][..], &[1]].concat(),
            3 => extreme(1, rng).to_string().into(),
            _ => {
                bytes[at] = extreme(bytes[at].into(), rng) as u8;
                continue;
            }
        };
        let end = if rng.one_in(2) { at + 1 } else { end };
        bytes.splice(at..end, new);
    }
}

/// A tensor of zeros, or one too large to make, which passes for a device's.
struct Blank(Layout);

#[repr(align(64))]
struct Zeros([u8; 4096]);
static ZEROS: Zeros = Zeros([0; 4096]);

impl Leaf for Blank {
    fn layout(&self) -> &Layout {
        &self.0
    }

    fn host_bytes(&self) -> Option<&[u8]> {
        ZEROS.0.get(..self.0.byte_len())
    }
}

/// No tensor that the validator passes may reach outside its block.
pub fn manifest(bytes: &[u8]) -> bool {
    let parsed = faults::parse_manifest(bytes, |layout, place| {
        if layout.shape().contains(&0) {
            assert_eq!((place, layout.byte_len()), (None, 0));
        } else {
            let (offset, block_len) = place.expect("a tensor with bytes has a block");
            let axes = layout.shape().iter().zip(layout.strides());
            let last: u128 = axes
                .map(|(&len, &stride)| (len as u128 - 1) * stride as u128)
                .sum();
            let reach = (last + 1) * layout.dtype().size() as u128;
            assert_eq!(reach, layout.byte_len() as u128, "{layout:?}");
            assert!(offset % 64 == 0 && u128::from(offset) + reach <= block_len.into());
        }
        Blank(layout)
    });
    accepted(parsed, ErrorKind::Protocol)
}

fn accepted<T>(outcome: pinlane::Result<T>, refusal: ErrorKind) -> bool {
    outcome
        .inspect_err(|error| assert_eq!(error.kind(), refusal, "{error}"))
        .is_ok()
}

/// How the link cuts the bytes into reads must make no difference.
pub fn handshake(bytes: &[u8]) -> bool {
    let whole = faults::parse_from_sender(bytes, usize::MAX);
    assert_eq!(
        whole.as_ref().ok(),
        faults::parse_from_sender(bytes, 3).as_ref().ok()
    );
    accepted(whole, ErrorKind::Protocol)
        | accepted(faults::parse_welcome(bytes), ErrorKind::Protocol)
        | accepted(faults::parse_notice(bytes), ErrorKind::Protocol)
}

#[derive(Clone)]
struct Ten;

impl Dataset for Ten {
    fn len(&self) -> usize {
        10
    }

    fn fill(&mut self, indices: &[usize], _: &mut BatchMut<'_>, _: &mut Context) -> DatasetResult {
        assert!(indices.iter().all(|&index| index < 10), "{indices:?}");
        Ok(())
    }
}

fn small_loader() -> Loader {
    Loader::builder()
        .batch_size(2)
        .shuffle(true)
        .no_workers(Ten)
        .unwrap()
}

/// A state that is accepted must survive a round trip, and lead to the end of its epoch.
pub fn state(bytes: &[u8]) -> bool {
    let state = match State::from_json(&String::from_utf8_lossy(bytes)) {
        Ok(state) => state,
        refused => return accepted(refused, ErrorKind::InvalidData),
    };
    assert_eq!(State::from_json(&state.to_json()).unwrap(), state);
    let mut loader = small_loader();
    let is_loaded = accepted(loader.load_state(&state), ErrorKind::InvalidData);
    let rest = std::iter::from_fn(|| loader.next_batch().unwrap());
    assert!(rest.take(6).count() <= 5);
    is_loaded
}

fn sample_states() -> Vec<Vec<u8>> {
    let mut loader = small_loader();
    let mut states: Vec<String> = (0..7)
        .map(|_| {
            loader.next_batch().unwrap();
            loader.state().unwrap().to_json()
        })
        .collect();
    states.push(states[0].replace(r#""ahead":[]"#, r#""ahead":[2,4]"#));
    states.into_iter().map(String::into_bytes).collect()
}

fn sample_manifests() -> Vec<Vec<u8>> {
    let receiver = Receiver::bind(&pinlane::unique_name()).unwrap();
    let mut sender = Sender::connect(receiver.name()).unwrap();
    let mut zeros = |layout: pinlane::Result<Layout>| {
        let mut tensor = sender
            .reserve(layout.unwrap(), pinlane::Wait::Forever)
            .unwrap();
        tensor.as_bytes_mut().unwrap().fill(0);
        tensor
    };
    let offsets = zeros(Layout::of::<i64>([3]));
    let ragged = Ragged::nested(2, 1, zeros(Layout::of::<f32>([0])), offsets).unwrap();
    let mut map = Map::<TensorMut>::new();
    map.insert("image", zeros(Layout::of::<u8>([2, 3, 100, 100])))
        .unwrap();
    map.insert("ragged", ragged).unwrap();
    let scalars = vec![
        Value::None,
        Value::Int(-7),
        Value::Float(0.5),
        Value::from("text"),
    ];
    let values = [
        zeros(Layout::with_strides(DType::F32, [2, 3, 4], &[1, 8, 2])).into(),
        Value::Map(map),
        Value::Tagged("tag".into(), Box::new(Value::Tuple(scalars))),
        Value::List(vec![Value::List(vec![
            Value::Bytes(vec![1; 9]),
            Value::Bool(true),
        ])]),
    ];
    let send = |value| {
        sender.send(value).unwrap();
        sender.last_manifest().to_vec()
    };
    values.map(send).into()
}
