use proptest::{collection::vec, prelude::*};

use super::{assert_invalid, seeded};
use crate::{Map, Value};

#[test]
fn a_duplicate_key_is_refused_and_changes_nothing() {
    let mut map = Map::<()>::new();
    map.insert("x", 1).unwrap();
    assert_invalid(map.insert("x", 2), "\"x\" appears twice");
    assert_eq!(format!("{map:?}"), r#"{"x": Int(1)}"#);
}

proptest! {
    #![proptest_config(seeded(64))]

    #[test]
    fn a_map_behaves_like_a_list_of_unique_keys(steps in vec((0..4, 0..48_usize), 0..200)) {
        let (mut map, mut model) = (Map::<i32>::new(), Vec::<(String, Value<i32>)>::new());
        for (number, (action, key)) in (0..).zip(steps) {
            let key = "k".repeat(key);
            let position = model.iter().position(|entry| entry.0 == key);
            prop_assert_eq!(map.get(&key), position.map(|position| &model[position].1));
            if action == 0 {
                prop_assert_eq!(map.remove(&key), position.map(|position| model.remove(position).1));
            } else if map.insert(&key, Value::Tensor(number)).is_ok() {
                prop_assert_eq!(position, None);
                model.push((key, Value::Tensor(number)));
            } else {
                prop_assert!(position.is_some());
            }
        }
        let rebuilt = Value::from(map.clone()).map(|tensor| tensor);
        for (key, value) in &model {
            prop_assert_eq!(rebuilt.get(key), Some(value));
        }
        prop_assert_eq!(map.into_iter().collect::<Vec<_>>(), model);
    }
}
