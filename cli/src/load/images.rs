//! The built-in dataset.

use pinlane::{DType, Error, ErrorKind, Result};
use pinlane_loader::{BatchMut, Collate, Context, Dataset, DatasetResult, Rng};

use super::report::Field;

const SHAPE: [usize; 3] = [3, 224, 224];
const IMAGE_BYTES: usize = SHAPE[0] * SHAPE[1] * SHAPE[2];
/// Sample `i` shows picture `i % PICTURES`, on every machine.
const PICTURES: usize = 256;
const CLASSES: usize = 1000;

/// The workers' sources together are this many times the largest cache.
const CACHE_FACTOR: usize = 4;
/// Assumed where the system does not tell, and the least that a worker is taken to have to itself.
const USUAL_CACHE: usize = 32 << 20;

/// Image-shaped noise with labels. The pictures are stored several times over and the copies take
/// turns, so that every byte is read from memory and none from a cache.
pub(super) struct Images {
    len: usize,
    copies: usize,
    source: Vec<u8>,
    served: usize,
}

fn cache_bytes() -> Option<usize> {
    let size = std::fs::read_to_string("/sys/devices/system/cpu/cpu0/cache/index3/size").ok()?;
    let kibibytes: usize = size.trim().strip_suffix('K')?.parse().ok()?;
    kibibytes.checked_mul(1024)
}

impl Images {
    const FIELDS: [&str; 2] = ["image", "label"];

    pub fn fields() -> Vec<Field> {
        let [image, label] = Self::FIELDS;
        let field = |name: &str, dtype: DType, shape: &[usize]| Field {
            name: name.into(),
            dtype: dtype.name().into(),
            shape: shape.into(),
        };
        vec![
            field(image, DType::U8, &SHAPE),
            field(label, DType::I64, &[]),
        ]
    }

    pub fn new(len: usize, workers: usize) -> Result<Self> {
        let cache = (cache_bytes().unwrap_or(0) / workers.max(1)).max(USUAL_CACHE);
        let copies = (CACHE_FACTOR * cache).div_ceil(PICTURES * IMAGE_BYTES);
        let copies = copies.min(len.div_ceil(PICTURES)).max(1);
        let (mut source, bytes) = (Vec::new(), copies * PICTURES * IMAGE_BYTES);
        source.try_reserve_exact(bytes).map_err(|_| {
            let why = format!("cannot allocate {bytes} bytes for the built-in images");
            Error::new(ErrorKind::OutOfMemory, why)
        })?;
        // Each picture is another window on the same noise.
        let mut rng = Rng::new(0);
        let words = std::iter::repeat_with(|| rng.next_u64().to_le_bytes());
        let noise: Vec<u8> = words.flatten().take(IMAGE_BYTES + PICTURES).collect();
        for picture in (0..PICTURES).cycle().take(copies * PICTURES) {
            source.extend_from_slice(&noise[picture..][..IMAGE_BYTES]);
        }
        Ok(Self {
            len,
            copies,
            source,
            served: 0,
        })
    }
}

impl Dataset for Images {
    fn len(&self) -> usize {
        self.len
    }

    fn fill(&mut self, indices: &[usize], batch: &mut BatchMut, _: &mut Context) -> DatasetResult {
        let [image, label] = Self::FIELDS;
        let pictures = indices.iter().map(|index| {
            let copy = self.served / PICTURES % self.copies;
            self.served = self.served.wrapping_add(1);
            &self.source[(copy * PICTURES + index % PICTURES) * IMAGE_BYTES..][..IMAGE_BYTES]
        });
        batch.stack(image, SHAPE, pictures)?;
        batch.stack(label, [], indices.iter().map(|i| [(i % CLASSES) as i64]))?;
        Ok(())
    }
}
