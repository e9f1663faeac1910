use super::assert_fails;
use crate::{
    ErrorKind::Protocol,
    batch::wire::{Put, Reader},
};

#[test]
fn what_is_put_is_read_back() {
    let numbers = || {
        (0..64)
            .flat_map(|bit| [(1 << bit) - 1, 1 << bit])
            .chain([u64::MAX])
    };
    let mut bytes = Vec::new();
    bytes.put_u32(0x0102_0304);
    bytes.put_str("é");
    numbers().for_each(|number| bytes.put_varint(number));
    assert_eq!(bytes[..5], [4, 3, 2, 1, 2]);

    let mut reader = Reader::new(&bytes);
    assert_eq!(
        (
            u32::from_le_bytes(reader.pod().unwrap()),
            reader.str().unwrap()
        ),
        (0x0102_0304, "é")
    );
    numbers().for_each(|number| assert_eq!(reader.varint().unwrap(), number));
    reader.finish().unwrap();
}

#[test]
fn malformed_bytes_are_protocol_errors() {
    assert_fails(
        Reader::new(&[0; 7]).u64(),
        Protocol,
        "8 bytes wanted, 7 left",
    );
    assert_fails(Reader::new(&[0x80]).varint(), Protocol, "cut short");
    assert_fails(
        Reader::new(&[0xff; 11]).varint(),
        Protocol,
        "more than 64 bits",
    );
    assert_fails(
        Reader::new(&[0x80, 2]).varint_as::<u8>(),
        Protocol,
        "256 is too large",
    );
    assert_fails(
        Reader::new(&[2, 0, 0, 0]).count(2),
        Protocol,
        "4 bytes wanted, 3 left",
    );
    assert_fails(Reader::new(&[1, 0xff]).str(), Protocol, "UTF-8");
    assert_fails(Reader::new(&[0, 0]).finish(), Protocol, "2 bytes follow");
}
