//! The batch that the tests send: nested, ragged, and different for each number.

use pinlane::{Batch, Layout, Map, Ragged, Result, Tensor, TensorMut, Value};

#[derive(Clone, Copy, Debug)]
pub struct Sample {
    pub number: u64,
    /// The size of its one large tensor, `image`.
    pub bytes: usize,
}

impl Sample {
    /// The layout and bytes of each tensor, in manifest order.
    fn tensors(self) -> [(Layout, Vec<u8>); 5] {
        let of_bytes = |len, salt| (Layout::of::<u8>([len]).unwrap(), self.pattern(len, salt));
        let offsets = [0i64, 2, 7].iter().flat_map(|offset| offset.to_ne_bytes());
        [
            of_bytes(self.bytes, 0),
            of_bytes(100, 1),
            of_bytes(0, 2),
            of_bytes(7, 3),
            (Layout::of::<i64>([3]).unwrap(), offsets.collect()),
        ]
    }

    /// Never zero, and with a period that no block size is a multiple of.
    fn pattern(self, len: usize, salt: u64) -> Vec<u8> {
        let byte = |i: u64| ((self.number * 7 + salt * 31 + i) % 251 + 1) as u8;
        let period: Vec<u8> = (0..len.min(251) as u64).map(byte).collect();
        let mut bytes = period.repeat(len.div_ceil(251));
        bytes.truncate(len);
        bytes
    }

    pub fn image(self) -> Vec<u8> {
        self.pattern(self.bytes, 0)
    }

    /// Builds the batch from tensors that `make` fills.
    pub fn build(
        self,
        mut make: impl FnMut(Layout, &[u8]) -> Result<TensorMut>,
    ) -> Result<Value<TensorMut>> {
        let [image, label, empty, values, offsets] =
            self.tensors().map(|(layout, bytes)| make(layout, &bytes));
        let mut map = Map::new();
        map.insert("number", Value::Int(self.number as i64))?;
        map.insert("image", Value::Tensor(image?))?;
        map.insert("pair", Value::Tuple(vec![label?.into(), empty?.into()]))?;
        map.insert(
            "ragged",
            Value::from(Ragged::nested(2, 1, values?, offsets?)?),
        )?;
        Ok(map.into())
    }

    #[track_caller]
    pub fn check(self, batch: &Batch) {
        self.check_with(batch, Tensor::to_bytes).unwrap();
    }

    /// Panics on a wrong byte. Only `read` can make it fail.
    #[track_caller]
    pub fn check_with(
        self,
        batch: &Batch,
        read: impl Fn(&Tensor) -> Result<Vec<u8>>,
    ) -> Result<()> {
        assert_eq!(number_of(batch), self.number);
        let received = tensors_of(batch);
        assert_eq!(received.len(), self.tensors().len());
        for (tensor, (layout, bytes)) in received.into_iter().zip(self.tensors()) {
            assert_eq!(*tensor.layout(), layout);
            assert!(
                read(tensor)? == bytes,
                "wrong bytes in {tensor:?} of {self:?}"
            );
        }
        Ok(())
    }
}

pub fn number_of(batch: &Batch) -> u64 {
    batch.value().get("number").and_then(Value::as_int).unwrap() as u64
}

pub fn tensors_of(batch: &Batch) -> Vec<&Tensor> {
    let mut tensors = Vec::new();
    batch.value().for_each_tensor(|tensor| tensors.push(tensor));
    tensors
}
