//! The supported API, as wrappers of the workspace's own types.
//!
//! A program that compiled against a release must compile, and do the same, against every later
//! one. So no signature, field or trait implementation here names a type of another relog crate,
//! and a change behind a wrapper is made up for in the wrapper. Whatever is added here is promised
//! for good.

pub mod error;
pub mod processes;
pub mod relogger;
pub mod replay;
pub mod stop;
pub mod unobserved;

#[cfg(test)]
mod tests {
    /// Cargo compiles the example with the tests. That proves something only while it is the very
    /// program that was released, so a new example goes into a new file.
    #[test]
    fn the_example_is_the_released_one() {
        let example = include_bytes!("../../examples/drop_process.rs");
        assert_eq!(xxhash_rust::xxh3::xxh3_64(example), 0xd085_ee1f_4211_0b7e);
    }
}
