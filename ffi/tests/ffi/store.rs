//! A store, shared with C.

use pinlane::{Result, StoreOptions, Tensor, Value, unique_name};

use crate::program::{program, run};

#[test]
#[ignore = "run scripts/test-ffi"]
fn c_and_rust_share_a_store() -> Result<()> {
    let options = StoreOptions::new().memory_limit(1 << 20);
    let store = options.open(&unique_name())?;
    store.insert(0, &Value::<Tensor>::from("from Rust"))?;
    run(&mut program("tests/c/store.c", &[store.name()]));
    let value = store.get(1)?.expect("C has inserted it");
    let tensor = value.get("x").and_then(Value::as_tensor);
    assert_eq!(tensor.map(Tensor::shape), Some(&[5000][..]));
    Ok(())
}
