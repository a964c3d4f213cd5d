//! A careless driver and a careless host, as in the board's seeded test.

#![no_main]

#[allow(dead_code, reason = "the board's tests use the rest")]
#[path = "../../devices/tests/board/driver.rs"]
mod driver;
#[path = "../../devices/tests/board/scenario.rs"]
mod scenario;

libfuzzer_sys::fuzz_target!(|choices: &[u8]| {
    scenario::exercise(choices);
});
