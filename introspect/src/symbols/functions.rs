//! The names of functions, for looking up many addresses.

use std::ops::Range;

/// Functions that do not overlap, in address order.
pub struct Functions(pub Vec<(Range<u64>, String)>);

impl Functions {
    /// The function that holds `address`.
    pub fn name_at(&self, address: u64) -> Option<&str> {
        let after = self.0.partition_point(|(range, _)| range.start <= address);
        let (range, name) = self.0.get(after.checked_sub(1)?)?;
        range.contains(&address).then_some(name)
    }
}
