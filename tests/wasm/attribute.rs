//! A `#[test]` that Node can run. A test crate takes it, in place of the built-in one, with
//! `#[macro_use] extern crate penstock_test_wasm`.

pub use wasm_bindgen_test::wasm_bindgen_test as test;
