//! The schema of each version of the format, apart from the types that the program works with.
//!
//! A *wire type* is what a file holds. Postcard writes fields and variants by their order, so a
//! wire type's declaration is its encoding. A *live type* is what the program computes with. It has
//! no serde derive, and reaches a file only through [`ToWire`] and [`FromWire`].
//!
//! - Nothing in [`v1`] ever changes, and it names no live type.
//! - [`v2`] declares what differs, and uses `v1` for the rest.
//! - A conversion names every field and variant on both sides. So a change to a live type does not
//!   compile until someone has decided what it means for old files and for new ones.

mod convert;
mod cpu;
pub mod v1;
pub mod v2;

pub use convert::{FromWire, ToWire};
