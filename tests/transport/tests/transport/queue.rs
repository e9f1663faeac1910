//! The queue's core.

use pinlane::internal::{Putter, Queue, queue_getter};
use pinlane::{ErrorKind, Layout, Map, Subscriber, Value, Wait, unique_name};
use test_support::{Child, PATIENCE, Role, assert_error, pattern};

fn queue(limit: usize) -> (String, Queue) {
    let name = unique_name();
    let queue = Queue::create(&name, limit).unwrap();
    (name, queue)
}

fn putter(name: &str) -> Putter {
    Putter::connect(name, false).unwrap()
}

fn getter(name: &str) -> Subscriber {
    queue_getter(name, false).unwrap()
}

fn put(putter: &mut Putter, seed: u64, wait: impl Into<Wait>) -> pinlane::Result<()> {
    let layout = Layout::of::<u8>([[10, 5000, 70_000][seed as usize % 3]])?;
    let (mut data, mut item) = (putter.memory().reserve(layout, PATIENCE)?, Map::new());
    pattern::fill(data.as_bytes_mut()?, seed);
    item.insert("data", data)?;
    item.insert("seed", Value::Int(seed as i64))?;
    putter.put(&mut Value::Map(item), wait)
}

fn try_get(getter: &mut Subscriber) -> Option<u64> {
    getter.try_recv().unwrap().as_ref().map(pattern::check)
}

#[test]
fn items_outlive_a_killed_putter_and_come_before_a_later_put() {
    let (name, _queue) = queue(0);
    let mut child = Role::new(&[&name], |args| {
        let mut putter = putter(args[0]);
        (0..2000).for_each(|number| putter.put(&mut Value::Int(number), Wait::Never).unwrap());
        put(&mut putter, 2, PATIENCE).unwrap();
        test_support::tell_parent("put");
        test_support::hang();
    })
    .spawn();
    let mut putter = putter(&name);
    assert_eq!(child.hear(), "put");
    let long = vec![7; 100_000];
    putter
        .put(&mut Value::Bytes(long.clone()), PATIENCE)
        .unwrap();
    child.kill();
    assert_eq!(putter.size().unwrap(), 2002);
    let mut getter = getter(&name);
    for number in 0..2000 {
        assert_eq!(
            getter.try_recv().unwrap().unwrap().value().as_int(),
            Some(number)
        );
    }
    let item = getter.recv().unwrap();
    assert!(pattern::check(&item) == 2 && !item.tensor("data").unwrap().is_read_only());
    assert_eq!(getter.recv().unwrap().value().as_bytes(), Some(&long[..]));
    assert_eq!((try_get(&mut getter), putter.size().unwrap()), (None, 0));
}

#[test]
fn whoever_asks_gets_the_oldest_whatever_others_were_offered() {
    let (name, queue) = queue(0);
    let mut putter = putter(&name);
    (0..40).for_each(|seed| put(&mut putter, seed, PATIENCE).unwrap());
    let mut child = Role::new(&[&name], |args| {
        let mut getter = getter(args[0]);
        assert_eq!(try_get(&mut getter), Some(0));
        test_support::tell_parent("got");
        test_support::hang();
    })
    .spawn();
    assert_eq!(child.hear(), "got");
    let mut getters = [getter(&name), getter(&name)];
    for seed in 1..40 {
        assert_eq!(try_get(&mut getters[seed as usize / 3 % 2]), Some(seed));
        if seed == 20 {
            child.kill();
        }
    }
    drop(queue);
    assert_error(getters[0].recv(), ErrorKind::Closed, &[]);
    assert_error(putter.size(), ErrorKind::Closed, &[]);
    assert_error(Putter::connect(&name, false), ErrorKind::NotFound, &[]);
}

#[test]
fn the_limit_counts_the_items_of_all_putters() {
    let (name, _queue) = queue(2);
    let (mut putters, mut getter) = ([putter(&name), putter(&name)], getter(&name));
    for round in 0..20 {
        put(&mut putters[0], round, Wait::Never).unwrap();
        put(&mut putters[1], 100, Wait::Never).unwrap();
        assert_error(
            put(&mut putters[0], 0, Wait::Never),
            ErrorKind::Timeout,
            &["full"],
        );
        assert_eq!(try_get(&mut getter), Some(round));
        put(&mut putters[1], 101, Wait::Never).unwrap();
        assert_eq!(
            [(); 3].map(|()| try_get(&mut getter)),
            [Some(100), Some(101), None]
        );
    }
}

#[test]
fn many_putters_and_getters_pass_each_item_once() {
    for limit in [0, 3] {
        let (name, _queue) = queue(limit);
        let get_all = |args: &[&str]| {
            let mut getter = getter(args[0]);
            while let item = getter.recv_within(PATIENCE).unwrap()
                && !item.value().is_none()
            {
                test_support::tell_parent(&pattern::check(&item).to_string());
            }
        };
        let put_all = |args: &[&str]| {
            let (mut putter, first) = (putter(args[0]), args[1].parse::<u64>().unwrap());
            (first..first + 150).for_each(|seed| put(&mut putter, seed, PATIENCE).unwrap());
        };
        let getters = [(); 3].map(|()| Role::new(&[&name], get_all).spawn());
        let putters = ["0", "150"].map(|first| Role::new(&[&name, first], put_all).spawn());
        putters.into_iter().for_each(Child::finish);
        let mut last = putter(&name);
        (0..3).for_each(|_| last.put(&mut Value::None, PATIENCE).unwrap());
        let output = getters.map(Child::output).concat();
        let mut seeds = Vec::from_iter(output.lines().map(|it| it.parse::<u64>().unwrap()));
        seeds.sort_unstable();
        assert_eq!(seeds, Vec::from_iter(0..300));
    }
}
