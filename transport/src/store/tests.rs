use super::*;
use crate::batch::{DType, Layout, Map};
use crate::unique_name;

#[derive(Clone, Debug, PartialEq)]
struct Array(Layout, Vec<u8>);

impl Leaf for Array {
    fn layout(&self) -> &Layout {
        &self.0
    }

    fn host_bytes(&self) -> Option<&[u8]> {
        Some(&self.1)
    }
}

fn array(layout: Result<Layout>, seed: usize) -> Value<Array> {
    let layout = layout.unwrap();
    let bytes = (0..layout.byte_len()).map(|at| (at + seed) as u8).collect();
    Value::Tensor(Array(layout, bytes))
}

fn bytes(len: usize, seed: usize) -> Value<Array> {
    array(Layout::of::<u8>([len]), seed)
}

fn copied(value: Value<Tensor>) -> Value<Array> {
    value.map(|tensor| Array(tensor.layout().clone(), tensor.as_bytes().unwrap().into()))
}

fn limited(bytes: usize) -> Store {
    let options = StoreOptions::new().memory_limit(bytes);
    options.open(&unique_name()).unwrap()
}

#[test]
fn a_tree_comes_back_as_it_was_and_outlives_its_handle() {
    let mut map = Map::new();
    map.insert("odd", bytes(65, 1)).unwrap();
    map.insert("empty", bytes(0, 0)).unwrap();
    let permuted = Layout::with_strides(DType::F32, [2, 3], &[1, 2]);
    let pair = Value::Tuple(vec![array(permuted, 2), "text".into()]);
    map.insert("pair", pair).unwrap();
    let (tree, store) = (Value::Map(map), limited(1 << 20));
    let last = Store::MAX_LEN as usize - 1;
    assert!(store.insert(0, &Value::<Array>::from("unaligned")).unwrap());
    assert!(store.insert(last, &tree).unwrap());
    let error = store.insert(last + 1, &tree).unwrap_err();
    assert_eq!(error.kind(), ErrorKind::InvalidInput);
    let read = store.get(last).unwrap().unwrap();
    drop(store);
    read.for_each_tensor(|tensor| assert!(tensor.as_ptr().addr().is_multiple_of(64)));
    assert_eq!(copied(read), tree);
}

#[test]
fn the_first_value_stays_and_all_handles_share_the_counts() {
    let store = limited(1 << 20);
    let other = Store::open(store.name()).unwrap();
    assert!(other.get(3).unwrap().is_none());
    assert!(store.insert(3, &bytes(100, 1)).unwrap() && other.insert(3, &bytes(9, 2)).unwrap());
    assert_eq!(copied(other.get(3).unwrap().unwrap()), bytes(100, 1));
    let stats = store.stats();
    assert_eq!((stats.hits, stats.misses, stats.entries), (1, 1, 1));
}

#[test]
fn a_name_is_refused_to_other_data_until_its_last_user_leaves() {
    let name = unique_name();
    let options = StoreOptions::new().memory_limit(1 << 20);
    let open = |identity| options.clone().identity(identity).open(&name);
    let first = open("cats").unwrap();
    first.insert(0, &bytes(1, 0)).unwrap();
    assert_eq!(open("dogs").unwrap_err().kind(), ErrorKind::AlreadyExists);
    drop(first);
    // Another test's joiner may be looking at the old memory for a moment.
    let reopened = std::iter::repeat_with(|| open("dogs"))
        .take(10_000)
        .flatten();
    assert_eq!({ reopened }.next().unwrap().stats().entries, 0);
}

#[test]
fn the_limit_is_used_and_not_passed_and_one_outsized_value_does_not_end_it() {
    let store = limited(1_000_000);
    assert!(!store.insert(999, &bytes(2_000_000, 0)).unwrap() && store.has_room());
    let kept = (0..200).filter(|&at| store.insert(at, &bytes(10_000, at)).unwrap());
    assert_eq!(kept.count(), 97);
    assert!((990_000..=1_000_000).contains(&store.stats().bytes));
}

#[test]
fn threads_that_race_agree_on_every_entry() {
    let store = limited(64 << 20);
    let fill = |thread: usize| {
        let read_back = |key: usize| {
            store.insert(key * 7, &bytes(key, thread)).unwrap();
            copied(store.get(key * 7).unwrap().unwrap())
        };
        (0..1000).map(read_back).collect::<Vec<_>>()
    };
    let seen = std::thread::scope(|scope| {
        let threads = [1, 2, 3].map(|thread| scope.spawn(move || fill(thread)));
        threads.map(|thread| thread.join().unwrap())
    });
    assert!(seen[0] == seen[1] && seen[1] == seen[2]);
    assert_eq!(store.stats().entries, 1000);
}

#[test]
fn a_damaged_entry_is_an_error() {
    let store = limited(1 << 20);
    store.insert(0, &bytes(100, 0)).unwrap();
    let slot = Index::MAIN.slot(&store.space, 0).unwrap();
    let good = slot.load(Relaxed);
    for bad in [1, good - 64, good + 1, 1 << 40, u64::MAX] {
        slot.store(bad, Relaxed);
        assert_eq!(store.get(0).unwrap_err().kind(), ErrorKind::Protocol);
    }
}

#[test]
fn an_audit_is_done_once_and_refuses_other_samples() {
    let store = limited(1 << 20);
    let audit = |token| Audit::new(store.clone(), token);
    assert_eq!(audit(1).probes(2), Some(vec![0, 1]));
    assert_eq!(audit(1).probes(0), Some(vec![]));
    audit(1).confirm(77).unwrap();
    assert_eq!(audit(1).probes(100), None);
    assert_eq!(audit(2).probes(100).unwrap().last(), Some(&99));
    let error = audit(2).confirm(78).unwrap_err();
    assert_eq!(error.kind(), ErrorKind::AlreadyExists);
    audit(2).confirm(77).unwrap();
}

#[test]
fn hits_are_rechecked_twice_an_epoch_unless_that_takes_long() {
    let store = limited(1 << 20);
    store.insert(0, &bytes(1, 0)).unwrap();
    let rechecks = |seconds| {
        let audit = Audit::new(store.clone(), 1);
        let is_rechecked = |_: &usize| {
            store.get(0).unwrap();
            let is_due = audit.wants_recheck();
            if is_due {
                audit.pass_recheck(100, std::time::Duration::from_secs(seconds));
            }
            is_due
        };
        (0..200).filter(is_rechecked).collect::<Vec<_>>()
    };
    assert_eq!(rechecks(0), [0, 51, 102, 153]);
    assert_eq!(rechecks(60), [4]);
}

#[test]
fn an_abandoned_list_is_built_afresh_by_the_next_in_turn() {
    let name = unique_name();
    let [mut first, mut second, mut third] = [0; 3].map(|_| ListBuilder::open(&name).unwrap());
    assert!(first.try_take_turn().unwrap() && !second.try_take_turn().unwrap());
    first.push(&bytes(5, 0)).unwrap();
    first.push(&bytes(5, 0)).unwrap();
    drop(first);
    assert!(second.try_take_turn().unwrap() && third.finished().unwrap().is_none());
    second.push(&bytes(6, 1)).unwrap();
    second.finish().unwrap();
    assert!(!third.try_take_turn().unwrap());
    let list = third.finished().unwrap().unwrap();
    assert_eq!(copied(list.get(0).unwrap().unwrap()), bytes(6, 1));
    assert!(list.len() == 1 && list.get(1).unwrap().is_none());
}
