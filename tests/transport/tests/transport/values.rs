//! What a batch can hold, and that it arrives as it was written.

use crate::*;
use pinlane::{DType, ErrorKind, Layout, Map, Ragged, Strided, TensorMut, Value, Wait, limits};
use test_support::assert_error;

fn patterned(sender: &mut Sender, layout: Layout, seed: u64) -> TensorMut {
    let mut tensor = sender.reserve(layout, PATIENCE).unwrap();
    pattern::fill(tensor.as_bytes_mut().unwrap(), seed);
    tensor
}

fn of<T: pinlane::Element>(sender: &mut Sender, shape: &[usize], elements: &[T]) -> TensorMut {
    let mut tensor = sender
        .reserve(Layout::of::<T>(shape).unwrap(), PATIENCE)
        .unwrap();
    tensor.as_mut_slice().unwrap().copy_from_slice(elements);
    tensor
}

/// The batch that `make` builds in another process.
fn from_child(make: fn(&[&str])) -> Batch {
    let mut receiver = bind(ReceiverOptions::new());
    Role::new(&[receiver.name()], make).run();
    recv(&mut receiver)
}

#[test]
fn every_dtype_arrives_bit_for_bit() {
    let batch = from_child(|args| {
        let mut sender = Sender::connect(args[0]).unwrap();
        let mut fields = Map::new();
        for &dtype in DType::ALL.iter() {
            let tensor = patterned(
                &mut sender,
                Layout::new(dtype, [3, 5]).unwrap(),
                dtype as u64,
            );
            fields.insert(dtype.name(), tensor).unwrap();
        }
        sender.send(fields).unwrap();
    });
    for &dtype in DType::ALL.iter() {
        let tensor = batch.tensor(dtype.name()).unwrap();
        assert_eq!((tensor.dtype(), tensor.shape()), (dtype, &[3, 5][..]));
        assert_eq!(tensor.as_bytes().unwrap().len(), 15 * dtype.size());
        assert!(pattern::matches(tensor.as_bytes().unwrap(), dtype as u64));
        assert_eq!(tensor.as_ptr().addr() % 64, 0);
    }
}

#[test]
fn a_tree_keeps_its_kinds_and_its_order() {
    let batch = from_child(|args| {
        let mut sender = Sender::connect(args[0]).unwrap();
        let mut batch = sender.batch().unwrap();
        batch
            .insert(
                "z",
                Value::Tuple(vec![Value::None, true.into(), (-5).into(), 0.5.into()]),
            )
            .unwrap();
        batch
            .insert(
                "a",
                Value::List(vec!["ü".into(), Value::Bytes(vec![0, 255])]),
            )
            .unwrap();
        let mut scalar = batch.reserve(Layout::of::<f64>([]).unwrap()).unwrap();
        scalar.as_mut_slice().unwrap()[0] = 2.5;
        batch
            .insert("m", Value::Tagged("point".into(), Box::new(scalar.into())))
            .unwrap();
        batch.send().unwrap();
    });
    let Value::Map(fields) = batch.value() else {
        panic!("{batch:?}")
    };
    assert_eq!(Vec::from_iter(fields.keys()), ["z", "a", "m"]);
    let shown = |name| format!("{:?}", fields.get(name).unwrap());
    assert_eq!(shown("z"), "Tuple([None, Bool(true), Int(-5), Float(0.5)])");
    assert_eq!(shown("a"), "List([Str(\"ü\"), Bytes([0, 255])])");
    let Some(Value::Tagged(tag, scalar)) = fields.get("m") else {
        panic!("{batch:?}")
    };
    let scalar = scalar.as_tensor().unwrap();
    assert_eq!(
        (&**tag, scalar.shape(), scalar.as_slice().unwrap()),
        ("point", &[][..], &[2.5][..])
    );
}

#[test]
fn empty_tensors_and_empty_batches_need_no_arena() {
    let (mut receiver, mut sender) = pair(ReceiverOptions::new());
    let mut batch = sender.batch().unwrap();
    assert!(batch.tensor::<f32>("none", [0]).unwrap().is_empty());
    assert!(
        batch
            .tensor::<i64>("wide", [1 << 40, 0])
            .unwrap()
            .is_empty()
    );
    batch.send().unwrap();
    sender.send(Value::None).unwrap();

    let batch = recv(&mut receiver);
    assert_eq!(batch.tensor("wide").unwrap().shape(), [1 << 40, 0]);
    assert_eq!(batch.tensor("none").unwrap().as_slice::<f32>().unwrap(), []);
    assert_eq!(
        batch.tensor("none").unwrap().view::<f32>().unwrap().len(),
        0
    );
    assert!(recv(&mut receiver).value().is_none());
    assert_eq!(receiver.stats().arenas, 0);
}

#[test]
fn a_permuted_tensor_keeps_its_strides() {
    let (mut receiver, mut sender) = pair(ReceiverOptions::new());
    let layout = Layout::with_strides(DType::I32, [2, 3], &[1, 2]).unwrap();
    let mut tensor = sender.reserve(layout, PATIENCE).unwrap();
    for (index, element) in tensor.view_mut::<i32>().unwrap().iter_mut().enumerate() {
        *element = index as i32;
    }
    sender.send(tensor).unwrap();

    let value = recv(&mut receiver).into_value();
    let tensor = value.as_tensor().unwrap();
    assert_eq!(tensor.layout().strides(), [1, 2]);
    assert_eq!(tensor.as_bytes().unwrap()[4..8], 3_i32.to_ne_bytes());
    assert_eq!(tensor.to_vec::<i32>().unwrap(), [0, 1, 2, 3, 4, 5]);
    let view = tensor.view::<i32>().unwrap();
    assert_eq!(
        (view[[1, 0]], view.as_ptr().addr()),
        (3, tensor.as_ptr().addr())
    );
    assert_error(
        tensor.as_slice::<i32>(),
        ErrorKind::InvalidInput,
        &["C order", "[1, 2]"],
    );
}

#[test]
fn a_strided_view_sends_only_the_bytes_that_it_reaches() {
    let (mut receiver, mut sender) = pair(ReceiverOptions::new());
    let source: Vec<u8> = (0..16 * MIB).map(|index| (index / MIB) as u8).collect();
    let view = Strided::new(&source, DType::U8, [4], &[-(4 * MIB as isize)], 15 * MIB).unwrap();
    let mut batch = sender.batch().unwrap();
    batch.copy_strided("frames", &view).unwrap();
    batch.send().unwrap();
    let batch = recv(&mut receiver);
    assert_eq!(
        batch.tensor("frames").unwrap().as_slice::<u8>().unwrap(),
        [15, 11, 7, 3]
    );
    assert_eq!(receiver.stats().held_bytes, 64);
}

#[test]
fn both_ragged_layouts_arrive_with_their_cells() {
    let batch = from_child(|args| {
        let mut sender = Sender::connect(args[0]).unwrap();
        let values = of(&mut sender, &[5], &[1_i32, 2, 3, 4, 5]);
        let nested =
            Ragged::nested(2, 2, values, of(&mut sender, &[5], &[0_i64, 2, 2, 3, 5])).unwrap();
        let values = of(&mut sender, &[2, 3], &[1_f32, 2., 3., 4., 5., 6.]);
        let embedding = Ragged::embedding(values, of(&mut sender, &[3], &[0_i64, 1, 3])).unwrap();
        let mut batch = sender.batch().unwrap();
        batch.insert("nested", nested).unwrap();
        batch.insert("embedding", embedding).unwrap();
        batch.send().unwrap();
    });
    let nested = batch.ragged("nested").unwrap();
    assert_eq!(nested.cell::<i32>(0, 1).unwrap(), []);
    assert_eq!(nested.cell::<i32>(1, 1).unwrap(), [4, 5]);
    assert_eq!(
        nested.cell::<i32>(2, 0).unwrap_err().kind(),
        ErrorKind::InvalidInput
    );
    assert_eq!(
        batch
            .ragged("embedding")
            .unwrap()
            .cell::<f32>(1, 1)
            .unwrap(),
        [5., 6.]
    );
}

#[test]
fn a_manifest_longer_than_the_ring_arrives_after_its_sender_is_gone() {
    let batch = from_child(|args| {
        let mut sender = Sender::connect(args[0]).unwrap();
        let mut batch = sender.batch().unwrap();
        for index in 0..20_000_u32 {
            batch
                .copy(&format!("column {index}"), [1], &[index])
                .unwrap();
        }
        batch.insert("text", "x".repeat(3 * MIB)).unwrap();
        batch.send().unwrap();
    });
    for index in 0..20_000_u32 {
        assert_eq!(
            batch
                .tensor(&format!("column {index}"))
                .unwrap()
                .as_slice::<u32>()
                .unwrap(),
            [index]
        );
    }
    assert_eq!(
        batch.value().get("text").unwrap().as_str().unwrap().len(),
        3 * MIB
    );
}

#[test]
fn tensors_may_be_sent_in_any_order_and_by_another_sender() {
    let (mut receiver, mut sender) = pair(ReceiverOptions::new());
    let mut other = Sender::connect(receiver.name()).unwrap();
    let [a, b, c] = [1_u8, 2, 3].map(|byte| of(&mut sender, &[1], &[byte]));
    let stray = of(&mut other, &[1], &[4_u8]);
    sender.send(vec![c.into(), a.into(), stray.into()]).unwrap();
    sender.send(vec![b.into()]).unwrap();
    let mut bytes = Vec::new();
    for _ in 0..2 {
        let batch = recv(&mut receiver);
        batch
            .value()
            .for_each_tensor(|tensor| bytes.extend(tensor.to_bytes().unwrap()));
    }
    assert_eq!(bytes, [3, 1, 4, 2]);
}

#[test]
fn mistakes_are_named_and_leave_the_lane_usable() {
    use ErrorKind::{InvalidInput, NotFound};
    let (mut receiver, mut sender) = pair(ReceiverOptions::new());
    let mut batch = sender.batch().unwrap();
    assert_error(
        batch.tensor::<u64>("huge", [usize::MAX, 2]),
        InvalidInput,
        &[&usize::MAX.to_string()],
    );
    assert_error(batch.copy("short", [4], &[1_u8]), InvalidInput, &["4"]);
    batch.copy("x", [1], &[1_u8]).unwrap();
    assert_error(
        batch.copy("x", [1], &[2_u8]),
        InvalidInput,
        &["\"x\"", "twice"],
    );
    batch.send().unwrap();

    let mut deep = Value::None;
    for _ in 0..=limits::MAX_DEPTH {
        deep = Value::List(vec![deep]);
    }
    assert_error(
        sender.send_within(&mut deep, Wait::Never),
        InvalidInput,
        &["128"],
    );
    assert!(!deep.is_none());

    let batch = recv(&mut receiver);
    assert_error(batch.tensor("y"), NotFound, &["\"y\"", "\"x\""]);
    assert_error(
        batch.tensor("x").unwrap().as_slice::<f32>(),
        InvalidInput,
        &["uint8", "float32"],
    );
    assert_error(batch.ragged("x"), InvalidInput, &["tensor"]);
    pass(&mut receiver, &mut sender, 1, 100);
}

#[test]
fn a_missing_field_says_what_the_batch_is() {
    let (mut receiver, mut sender) = pair(ReceiverOptions::new());
    let tagged = Value::Tagged("python.OrderedDict".into(), Value::None.into());
    for (value, words) in [
        (tagged, ["\"python.OrderedDict\"", "as_tagged"]),
        (Map::new().into(), ["\"x\"", "an empty map"]),
        (Value::Int(1), ["\"x\"", "an int, not a map"]),
    ] {
        sender.send(value).unwrap();
        assert_error(recv(&mut receiver).tensor("x"), ErrorKind::NotFound, &words);
    }
}
