//! An `unsafe` block writes past an array, and the next use of the pointer behind it crashes.

#[repr(C)]
struct Ledger {
    entries: [u64; 4],
    total: *const u64,
}

fn post(ledger: *mut Ledger, index: usize, amount: u64) {
    // SAFETY: none; the index is not checked, which is the bug.
    unsafe { *ledger.cast::<u64>().add(index) = amount }; // the overflow
}

fn main() {
    let total = 7;
    let mut ledger = Ledger { entries: [0; 4], total: &total };
    for index in 0..=ledger.entries.len() {
        post(&raw mut ledger, index, 8);
    }
    // SAFETY: the pointer is to `total`, unless it has been overwritten.
    let sum = unsafe { *ledger.total }; // the crash
    println!("{sum}");
}
