use super::assert_invalid;
use crate::{Bool, DType};

#[test]
fn every_dtype_comes_back_from_its_number_name_and_dlpack_code() {
    for (code, &dtype) in DType::ALL.iter().enumerate() {
        assert_eq!(DType::from_code(code as u8), Some(dtype));
        assert_eq!(dtype.to_string().parse::<DType>().unwrap(), dtype);
        let (kind, bits) = dtype.to_dlpack();
        assert_eq!(DType::from_dlpack(kind, bits), Some(dtype));
    }
}

#[test]
fn dlpack_codes_are_those_of_its_header() {
    use DType::*;
    let codes = [
        I32, U8, F16, BF16, Complex128, Bool, F8E3M4, F8E4M3Fn, F8E5M2, F8E8M0Fnu,
    ]
    .map(DType::to_dlpack);
    let expected = [
        (0, 32),
        (1, 8),
        (2, 16),
        (4, 16),
        (5, 128),
        (6, 8),
        (7, 8),
        (10, 8),
        (12, 8),
        (14, 8),
    ];
    assert_eq!(codes, expected);
}

#[test]
fn unknown_dtypes_are_refused() {
    assert_eq!(DType::from_code(DType::ALL.len() as u8), None);
    assert_eq!(DType::from_dlpack(2, 128), None);
    assert_invalid(
        "float".parse::<DType>(),
        "\"float\"; expected one of bool, uint8",
    );
}

#[test]
fn any_byte_but_zero_is_true() {
    let bools: [Bool; 3] = bytemuck::cast([0_u8, 1, 200]);
    assert_eq!(bools, [false, true, true].map(Bool::from));
}
