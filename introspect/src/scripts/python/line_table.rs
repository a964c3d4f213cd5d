//! The three encodings of the line of each instruction.

/// From which instruction on each line holds. Some instructions have none.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct LineTable(Vec<(i64, Option<u32>)>);

impl LineTable {
    /// Decodes the table of Python 3.`minor`. One that ends badly gives the lines up to there.
    pub fn decode(minor: u8, first_line: i64, bytes: &[u8]) -> Self {
        let mut table = Self::default();
        match minor {
            9 => table.add_starts(first_line, bytes),
            10 => table.add_ranges(first_line, bytes),
            _ => _ = table.add_locations(first_line, &mut bytes.iter().copied()),
        }
        table
    }

    /// The line of the instruction with this index.
    pub fn line(&self, index: i64) -> Option<u32> {
        self.0[..self.0.partition_point(|&(start, _)| start <= index)].last()?.1
    }

    /// The first instruction after this one at which another line starts, or else the last entry's.
    pub fn end_of_line(&self, index: i64) -> Option<i64> {
        let (earlier, later) =
            self.0.split_at(self.0.partition_point(|&(start, _)| start <= index));
        let line = earlier.last()?.1;
        Some(later.iter().find(|(_, other)| *other != line).or(later.last())?.0)
    }

    /// Whether an entry starts at this instruction.
    pub fn starts_at(&self, index: i64) -> bool {
        self.0.binary_search_by_key(&index, |&(start, _)| start).is_ok()
    }

    fn add(&mut self, index: i64, line: Option<i64>) {
        self.0.push((index, line.and_then(|line| line.try_into().ok())));
    }

    /// Pairs of the bytes to a line's start, and the change of line there.
    fn add_starts(&mut self, mut line: i64, bytes: &[u8]) {
        let mut offset = 0;
        self.add(0, Some(line));
        for &[length, change] in bytes.as_chunks().0 {
            offset += i64::from(length);
            line += i64::from(change as i8);
            if change != 0 {
                self.add(offset / 2, Some(line));
            }
        }
    }

    /// Pairs of a range's bytes and its change of line, where -128 means no line.
    fn add_ranges(&mut self, mut line: i64, bytes: &[u8]) {
        let mut offset = 0;
        for &[length, change] in bytes.as_chunks().0 {
            let change = Some(change as i8).filter(|&change| change != i8::MIN);
            line += i64::from(change.unwrap_or(0));
            self.add(offset / 2, change.map(|_| line));
            offset += i64::from(length);
        }
    }

    /// Entries whose first byte is `1KKKKLLL`: a kind, and one less than the length.
    fn add_locations(&mut self, mut line: i64, bytes: &mut impl Iterator<Item = u8>) -> Option<()> {
        const NO_LOCATION: u8 = 15;
        let mut index = 0;
        loop {
            let head = bytes.find(|byte| byte & 0x80 != 0)?;
            let kind = head >> 3 & 15;
            line += match kind {
                10..=12 => i64::from(kind - 10),
                13 | 14 => signed_number(bytes)?,
                _ => 0,
            };
            self.add(index, (kind != NO_LOCATION).then_some(line));
            index += i64::from(head & 7) + 1;
        }
    }
}

/// Six bits a byte, lowest first, while bit 6 says that more follow. The lowest bit is the sign.
fn signed_number(bytes: &mut impl Iterator<Item = u8>) -> Option<i64> {
    let mut number = 0;
    for shift in (0..36).step_by(6) {
        let byte = bytes.next()?;
        number |= i64::from(byte & 63) << shift;
        if byte & 64 == 0 {
            return Some(if number & 1 == 0 { number >> 1 } else { -(number >> 1) });
        }
    }
    None
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn any_bytes_decode_to_a_table_in_order() {
        let mut random = fastrand::Rng::with_seed(1);
        for minor in [9, 10, 11].repeat(200) {
            let bytes: Vec<u8> = (0..random.usize(..200)).map(|_| random.u8(..)).collect();
            let table = LineTable::decode(minor, random.i32(..).into(), &bytes);
            assert!(table.0.is_sorted_by_key(|&(start, _)| start));
            assert_eq!(table.line(-1), None);
        }
    }
}
