use proptest::{collection::vec, prelude::*, sample::Index};

use super::{BlockRef, Header, Place, TensorHead, encode_tree, finish, tag};
use crate::{
    DType, ErrorKind, Layout, Leaf, Map, Ragged, Result, Value,
    batch::{
        tests::{Fake, assert_fails, assert_invalid, layouts, seeded},
        wire::Put,
    },
    error::bail,
    limits::{MAX_DEPTH, MAX_MANIFEST_BYTES, MAX_NODES},
};

/// A manifest, and the one arena that its blocks lie in.
struct Sent {
    manifest: Vec<u8>,
    arena: Vec<u8>,
}

/// Puts two tensors in each block.
fn send(value: &Value<Fake>) -> Result<Sent> {
    let (mut manifest, mut arena, mut header) = (Vec::new(), Vec::new(), Header::default());
    let mut placed = 0;
    encode_tree(value, &mut manifest, |tensor| {
        if tensor.layout.is_empty() {
            return Ok(Place::Empty { origin: 0 });
        }
        let start = arena.len().next_multiple_of(64);
        arena.resize(start, 0);
        arena.extend(tensor.host_bytes().unwrap());
        let index = placed / 2;
        placed += 1;
        header.blocks.resize(
            index + 1,
            BlockRef {
                offset: start as u64,
                ..BlockRef::default()
            },
        );
        let block = &mut header.blocks[index];
        block.len = arena.len() as u64 - block.offset;
        Ok(Place::Block {
            index: index as u32,
            offset: start as u64 - block.offset,
        })
    })?;
    finish(&header, &mut manifest)?;
    Ok(Sent { manifest, arena })
}

/// Panics if the validator lets through a tensor that is not inside its block.
fn receive(manifest: &[u8], arena: &[u8]) -> Result<Value<Fake>> {
    let (header, tree) = split(manifest)?;
    decode_tree(&header, tree, |layout, place| {
        assert_eq!(layout.is_empty(), matches!(place, Place::Empty { .. }));
        let Place::Block { index, offset } = place else {
            return Ok(Fake::from_bytes(layout, &[]));
        };
        let block = header.blocks[index as usize];
        let Some(bytes) = arena.get(block.offset as usize..(block.offset + block.len) as usize)
        else {
            bail!(Protocol, "a block leaves its arena");
        };
        assert_eq!((block.offset + offset) % 64, 0);
        let bytes = &bytes[offset as usize..][..layout.byte_len()];
        Ok(Fake::from_bytes(layout, bytes))
    })
}

fn round_trip(value: &Value<Fake>) -> Result<Value<Fake>> {
    send(value).and_then(|sent| receive(&sent.manifest, &sent.arena))
}

fn varints(numbers: &[u64]) -> Vec<u8> {
    let mut bytes = Vec::new();
    numbers.iter().for_each(|&number| bytes.put_varint(number));
    bytes
}

/// A hand-written tensor, after `before`.
fn with_tensor(before: &[u8], dtype: u8, shape: &[u64], block: u32, detail: u64) -> Vec<u8> {
    let (mut bytes, rank) = (before.to_vec(), shape.len() as u8);
    bytes.put_pod(&TensorHead {
        dtype,
        rank,
        hint: 0,
        block,
        detail,
    });
    shape.iter().for_each(|&size| bytes.put_u64(size));
    bytes
}

fn receive_tree(numbers: &[u64]) -> Result<Value<Fake>> {
    receive_bytes(varints(numbers))
}

/// Receives a hand-written tree whose one block is 128 bytes of 0xff.
fn receive_bytes(mut manifest: Vec<u8>) -> Result<Value<Fake>> {
    let mut header = Header::default();
    header.blocks.push(BlockRef {
        len: 128,
        ..BlockRef::default()
    });
    finish(&header, &mut manifest).unwrap();
    receive(&manifest, &[0xff; 128])
}

#[track_caller]
fn assert_refused<T>(result: Result<T>, words: &str) {
    assert_fails(result, ErrorKind::Protocol, words);
}

fn trees() -> impl Strategy<Value = Value<Fake>> {
    let tensor = (layouts(), any::<u8>()).prop_map(|(layout, byte)| {
        let bytes = vec![byte; layout.byte_len()];
        Value::Tensor(Fake::from_bytes(layout, &bytes))
    });
    let ragged = (any::<bool>(), 0..4_usize, 0..4_usize).prop_map(|(nested, first, second)| {
        let len = first + second;
        let offsets = Fake::vector(&[0, first as i64, len as i64]);
        let ragged = match nested {
            true => Ragged::nested(2, 1, Fake::vector(&vec![1.5_f32; len]), offsets),
            false => Ragged::embedding(Fake::new(&[3, len], &vec![7_u8; 3 * len]), offsets),
        };
        ragged.unwrap().into()
    });
    let leaf = prop_oneof![
        1 => Just(Value::None),
        1 => any::<bool>().prop_map(Value::Bool),
        1 => any::<i64>().prop_map(Value::Int),
        1 => any::<f64>().prop_map(Value::Float),
        1 => ".{0,8}".prop_map(Value::Str),
        1 => vec(any::<u8>(), 0..8).prop_map(Value::Bytes),
        4 => tensor,
        2 => ragged,
    ];
    leaf.prop_recursive(4, 24, 5, |inner| {
        let map = prop::collection::btree_map(".{0,3}", inner.clone(), 0..5).prop_map(|entries| {
            let mut map = Map::new();
            for (key, value) in entries.into_iter().rev() {
                map.insert(key, value).unwrap();
            }
            Value::Map(map)
        });
        prop_oneof![
            map,
            vec(inner.clone(), 0..5).prop_map(Value::List),
            vec(inner.clone(), 0..5).prop_map(Value::Tuple),
            (".{0,3}", inner).prop_map(|(tag, value)| Value::Tagged(tag, Box::new(value))),
        ]
    })
}

proptest! {
    #![proptest_config(seeded(256))]

    #[test]
    fn a_tree_arrives_as_it_was_sent(tree in trees()) {
        prop_assert_eq!(round_trip(&tree).unwrap(), tree);
    }

    #[test]
    fn every_truncation_is_noticed(tree in trees()) {
        let Sent { manifest, arena } = send(&tree).unwrap();
        let tree_len = split(&manifest).unwrap().1.len();
        for len in 0..tree_len {
            assert_refused(receive(&[&manifest[..len], &manifest[tree_len..]].concat(), &arena), "");
        }
        for len in 0..manifest.len() {
            if let Err(error) = receive(&manifest[..len], &arena) {
                prop_assert_eq!(error.kind(), ErrorKind::Protocol);
            }
        }
    }

    #[test]
    fn damage_gives_a_sound_tree_or_a_protocol_error(
        tree in trees(),
        trials in vec(vec((any::<Index>(), prop_oneof![0..16_u8, any::<u8>()], any::<bool>()), 1..4), 32),
    ) {
        let sent = send(&tree).unwrap();
        for edits in trials {
            let mut manifest = sent.manifest.clone();
            for (at, byte, insert) in edits {
                let at = at.index(manifest.len());
                if insert { manifest.insert(at, byte) } else { manifest[at] = byte }
            }
            match receive(&manifest, &sent.arena) {
                Ok(value) => value.for_each_ragged(Ragged::validate).unwrap(),
                Err(error) => prop_assert_eq!(error.kind(), ErrorKind::Protocol),
            }
        }
    }
}

fn split(bytes: &[u8]) -> Result<(Header, &[u8])> {
    let mut header = Header::default();
    super::split(bytes, &mut header).map(|tree| (header, tree))
}

fn decode_tree<T: crate::Leaf>(
    header: &Header,
    tree: &[u8],
    leaf: impl FnMut(Layout, Place) -> Result<T>,
) -> Result<Value<T>> {
    let mut root = Value::None;
    super::decode_tree(header, tree, &mut root, leaf).map(|()| root)
}

#[test]
fn extreme_numbers_keep_their_bits() {
    for int in [i64::MIN, -1, 0, i64::MAX] {
        assert_eq!(round_trip(&int.into()).unwrap().as_int(), Some(int));
    }
    for bits in [0x7ff8_0000_0000_1234, 1 << 63, f64::INFINITY.to_bits()] {
        let float = round_trip(&f64::from_bits(bits).into()).unwrap().as_float();
        assert_eq!(float.map(f64::to_bits), Some(bits));
    }
}

#[test]
fn a_header_arrives_as_it_was_sent_unless_it_is_unsound() {
    let resend = |block| {
        let header = Header {
            ticket: u64::MAX,
            devices: vec![[7; 16]],
            blocks: vec![block; 5].into(),
            note: "why".into(),
        };
        let mut manifest = b"tree".to_vec();
        finish(&header, &mut manifest)?;
        split(&manifest).map(|parts| assert_eq!(parts, (header, &b"tree"[..])))
    };
    let block = BlockRef {
        slot: u32::MAX,
        origin: 1,
        offset: 1 << 40,
        len: 1 << 33,
    };
    resend(block).unwrap();
    assert_refused(resend(BlockRef { origin: 2, ..block }), "device 2 of 1");
    assert_refused(
        resend(BlockRef {
            len: u64::MAX,
            ..block
        }),
        "has no end",
    );
}

#[test]
fn a_reused_header_keeps_nothing_of_the_last_one() {
    let mut received = Header::default();
    for parts in (0..16).rev() {
        let has = |part: usize| parts >> part & 1;
        let header = Header {
            ticket: has(0) as u64,
            devices: vec![[7; 16]; has(1)],
            blocks: vec![BlockRef::default(); has(2)].into(),
            note: "why".repeat(has(3)),
        };
        let mut manifest = b"tree".to_vec();
        finish(&header, &mut manifest).unwrap();
        assert_eq!(super::split(&manifest, &mut received).unwrap(), b"tree");
        assert_eq!(received, header);
    }
}

#[test]
fn a_tensor_must_lie_aligned_inside_its_block() {
    let bytes = |len, block, detail| {
        receive_bytes(with_tensor(
            &[tag::TENSOR],
            DType::U8 as u8,
            &[len],
            block,
            detail,
        ))
    };
    assert_eq!(
        bytes(64, 1, 64).unwrap(),
        Value::Tensor(Fake::vector(&[0xff_u8; 64]))
    );
    assert_refused(bytes(65, 1, 64), "leaves its block of 128 bytes");
    assert_refused(bytes(64, 1, u64::MAX - 63), "leaves its block");
    assert_refused(bytes(8, 1, 8), "not aligned");
    assert_refused(bytes(8, 2, 0), "block 1 of 1");
    assert_refused(bytes(8, 0, 0), "has no block");
    assert_refused(bytes(0, 1, 0), "has a block");
    assert_refused(bytes(0, 0, 1), "device 1 of 0");
    assert_refused(bytes(u64::MAX, 1, 0), "spans more than");
}

#[test]
fn a_layouts_hint_arrives_and_is_no_part_of_equality() {
    let plain = Layout::with_strides(DType::U8, [2, 2], &[1, 2]).unwrap();
    for hint in [0, 1, 255] {
        let sent = Fake::from_bytes(plain.clone().with_hint(hint), &[1, 2, 3, 4]);
        let received = round_trip(&Value::Tensor(sent)).unwrap();
        let layout = &received.as_tensor().unwrap().layout;
        assert_eq!((layout, layout.hint()), (&plain, hint));
    }
}

#[test]
fn a_malformed_tree_is_refused_with_its_cause() {
    let [list, map] = [tag::LIST, tag::MAP].map(u64::from);
    let (uint8, int64) = (DType::U8 as u8, DType::I64 as u8);
    let tensor = |dtype, shape| receive_bytes(with_tensor(&[tag::TENSOR], dtype, shape, 1, 0));
    assert_refused(receive_tree(&[99]), "unknown kind 99");
    assert_refused(receive_tree(&[0, 0]), "1 bytes follow");
    assert_refused(tensor(99, &[]), "unknown dtype 99");
    assert_refused(tensor(uint8, &[1; 65]), "65 axes");
    assert_refused(
        receive_tree(&[map, 2, 1, 97, 0, 1, 97, 0]),
        "\"a\" appears twice",
    );
    let values = with_tensor(&[tag::NESTED, 0, 0], uint8, &[0], 0, 0);
    assert_refused(
        receive_bytes(with_tensor(&values, int64, &[1], 1, 0)),
        "offset is -1",
    );
    assert_refused(
        receive_tree(&[list, 1].repeat(MAX_DEPTH + 1)),
        "nested deeper",
    );
    assert_refused(
        receive_tree(&[list, MAX_NODES as u64]),
        "the limit is 16777216",
    );
    // Each of these lists alone could fit in the bytes that follow it.
    assert_refused(
        receive_tree(&[list, 90].repeat(100)),
        "announces 271 values in 200 bytes",
    );
}

#[test]
fn a_failure_to_make_a_tensor_keeps_its_kind() {
    let sent = send(&Value::Tensor(Fake::vector(&[1_u8]))).unwrap();
    let (header, tree) = split(&sent.manifest).unwrap();
    let result = decode_tree::<Fake>(&header, tree, |_, _| bail!(OutOfMemory, "full"));
    assert_fails(result, ErrorKind::OutOfMemory, "full");
}

#[test]
fn a_ragged_tensor_that_was_spoilt_is_refused_by_the_sender() {
    let mut ragged =
        Ragged::nested(1, 1, Fake::vector(&[1_u8]), Fake::vector(&[0_i64, 1])).unwrap();
    ragged.values_mut().layout = Layout::of::<u8>([0]).unwrap();
    assert_invalid(send(&ragged.into()), "the values end at 0");
}

#[test]
fn an_oversized_manifest_is_refused_before_it_is_copied() {
    // Zeroed memory that is never touched costs nothing.
    let huge = Value::<Fake>::Bytes(vec![0; MAX_MANIFEST_BYTES + 1]);
    let mut out = Vec::new();
    assert_invalid(
        encode_tree(&huge, &mut out, |_| unreachable!()),
        "put large data in tensors",
    );
    assert!(out.capacity() < 1024);
    assert_refused(split(huge.as_bytes().unwrap()), "the limit is 1073741824");
}

#[test]
fn the_deepest_tree_fits_a_small_stack_and_a_deeper_one_is_refused() {
    let wrappers: [fn(Value<Fake>) -> Value<Fake>; 3] = [
        |inner| Value::List(vec![inner]),
        |inner| Value::Tagged("tag".into(), Box::new(inner)),
        |inner| {
            let mut map = Map::new();
            map.insert("key", inner).unwrap();
            map.into()
        },
    ];
    let check = move || {
        for wrap in wrappers {
            let leaf = Value::Tensor(Fake::vector(&[1_u8]));
            let deepest = (0..MAX_DEPTH).fold(leaf, |inner, _| wrap(inner));
            let mut received = round_trip(&deepest).unwrap().map(|tensor| tensor);
            received.for_each_tensor(|tensor| assert_eq!(tensor.layout.len(), 1));
            received.try_for_each_tensor_mut(|_| Ok(())).unwrap();
            assert!(received == deepest);
            assert_invalid(send(&wrap(deepest)), "limit of 128 levels");
        }
    };
    std::thread::Builder::new()
        .stack_size(256 << 10)
        .spawn(check)
        .unwrap()
        .join()
        .unwrap();
}
