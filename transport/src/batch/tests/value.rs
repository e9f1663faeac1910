use super::{Fake, assert_invalid};
use crate::{Map, Ragged, Value, error::bail};

/// A tree with every kind of container, whose tensors have 1 to 5 elements in manifest order.
fn tree() -> Value<Fake> {
    let tensor = |len| Fake::vector(&vec![0_u8; len]);
    let ragged = Ragged::nested(1, 3, tensor(3), Fake::vector(&[0_i64, 1, 1, 3])).unwrap();
    let mut map = Map::new();
    map.insert("z", Value::Tensor(tensor(1))).unwrap();
    map.insert(
        "tagged",
        Value::Tagged("point".into(), Box::new(Value::Tensor(tensor(2)))),
    )
    .unwrap();
    map.insert("pair", Value::Tuple(vec![ragged.into(), "text".into()]))
        .unwrap();
    map.insert("a", vec![Value::None, 1.5.into(), Value::Tensor(tensor(5))])
        .unwrap();
    map.into()
}

#[test]
fn every_walk_meets_the_tensors_in_the_same_order() {
    let (mut seen, mut tree) = (Vec::new(), tree());
    tree.for_each_tensor(|tensor| seen.push(tensor.layout.len()));
    let note = |tensor: &mut Fake| {
        seen.push(tensor.layout.len());
        Ok(())
    };
    tree.try_for_each_tensor_mut(note).unwrap();
    let lens = tree.map(|tensor| {
        seen.push(tensor.layout.len());
        tensor.layout.len()
    });
    lens.for_each_tensor(|&len| seen.push(len));
    assert_eq!(seen, [1, 2, 3, 4, 5].repeat(4));
}

#[test]
fn mapping_changes_nothing_but_tensors() {
    assert_eq!(
        tree().map(Box::new).try_map(|tensor| Ok(*tensor)).unwrap(),
        tree()
    );
}

#[test]
fn a_failure_ends_a_walk() {
    let mut calls = 0;
    let result = tree().try_map(|tensor| {
        calls += 1;
        match tensor.layout.len() {
            3 => bail!(InvalidInput, "three"),
            len => Ok(len),
        }
    });
    assert_invalid(result, "three");
    assert_eq!(calls, 3);
    assert_invalid(
        tree().for_each_ragged(|ragged| bail!(InvalidInput, "{} cells", ragged.cols())),
        "3 cells",
    );
}

#[test]
fn accessors_answer_only_for_their_own_kind() {
    let tree = tree();
    let (pair, list) = (tree.get("pair").unwrap(), tree.get("a").unwrap());
    assert_eq!(pair.at(1).and_then(Value::as_str), Some("text"));
    assert_eq!(
        list.at(1).map(|item| (item.as_float(), item.as_int())),
        Some((Some(1.5), None))
    );
    assert_eq!(
        [tree.at(0), tree.get("missing"), list.get("a"), list.at(3)],
        [None; 4]
    );
    assert_eq!(
        [&tree, pair, list].map(Value::kind_name),
        ["map", "tuple", "list"]
    );
}
