//! Whether a host map is worth its cost.
//!
//! Showing a page costs as much as apertures save on tens of thousands of instructions. So an address
//! space gets a host map only once it has run for a while, and loses it if it then faults more than it
//! gains. All amounts are in instructions.

/// What an address space runs before its first host map. Each host map that did not pay doubles it.
const FIRST_WAIT: u64 = 30_000_000;
const LONGEST_WAIT: u64 = 64 * FIRST_WAIT;
/// What a new host map may spend on filling itself, and the most that one can save up.
const FIRST_BALANCE: i64 = 150_000_000;
const MOST_BALANCE: i64 = 600_000_000;
/// A fault, with the page that is shown for it; and a system call that takes rights away.
const FAULT: i64 = 16_000;
const CALL: i64 = 3_000;

/// What should become of a host map.
pub(super) enum Change {
    None,
    Open,
    Close,
}

enum State {
    Closed { ran: u64 },
    Open { balance: i64 },
}

/// The gains and costs of one host map.
pub(super) struct Account {
    state: State,
    wait: u64,
}

impl Default for Account {
    fn default() -> Self {
        Self { state: State::Closed { ran: 0 }, wait: FIRST_WAIT }
    }
}

impl Account {
    pub(super) fn is_open(&self) -> bool {
        matches!(self.state, State::Open { .. })
    }

    pub(super) fn open(&mut self) {
        self.state = State::Open { balance: FIRST_BALANCE };
    }

    pub(super) fn close(&mut self) {
        self.state = State::Closed { ran: 0 };
    }

    /// Waits as long as it ever does before the next host map.
    pub(super) fn give_up(&mut self) {
        self.wait = LONGEST_WAIT;
    }

    /// Notes instructions that have run, which count as `waited` while there is no host map.
    pub(super) fn run(&mut self, instructions: u64, waited: u64) -> Change {
        match &mut self.state {
            State::Closed { ran } if *ran < self.wait => *ran += waited,
            State::Closed { ran } => {
                *ran = 0;
                return Change::Open;
            }
            State::Open { balance: ..0 } => {
                self.wait = LONGEST_WAIT.min(2 * self.wait);
                return Change::Close;
            }
            State::Open { balance: MOST_BALANCE.. } => self.wait = FIRST_WAIT,
            State::Open { balance } => *balance += instructions as i64,
        }
        Change::None
    }

    /// Makes a wait longer, if there is no host map yet.
    pub(super) fn put_off(&mut self, instructions: u64) {
        if let State::Closed { ran } = &mut self.state {
            *ran = ran.saturating_sub(instructions);
        }
    }

    pub(super) fn pay_for_fault(&mut self) {
        self.pay(FAULT);
    }

    pub(super) fn pay_for_calls(&mut self, calls: usize) {
        self.pay(calls as i64 * CALL);
    }

    fn pay(&mut self, amount: i64) {
        if let State::Open { balance } = &mut self.state {
            *balance -= amount;
        }
    }
}
