//! What a [`MachineModel`] decides outside the processor: the rule of the clock, and the devices.

use relog_cpu::MachineModel;
use relog_devices::{Board, BoardState, InvalidState};

use crate::event::CLOCK_STEP;

/// The clock's units in a nanosecond. Each tick takes one.
pub(crate) const QUARTERS: u64 = 4;

/// How far the clock moves other than by ticks, in its own units.
pub(crate) struct ClockRule {
    /// For each read of it.
    pub per_read: u64,
    /// For each step of a correction.
    pub per_step: u64,
}

impl ClockRule {
    pub fn of(model: MachineModel) -> Self {
        match model {
            MachineModel::V1 | MachineModel::V2 => {
                Self { per_read: 16 * QUARTERS, per_step: CLOCK_STEP * QUARTERS }
            }
        }
    }
}

/// The devices of a model, in a saved state.
pub(crate) fn restore_board(model: MachineModel, state: BoardState) -> Result<Board, InvalidState> {
    match model {
        MachineModel::V1 => Board::restore_model_1(state),
        MachineModel::V2 => Board::restore(state),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_clock_rule_of_model_1_never_changes() {
        let rule = ClockRule::of(MachineModel::V1);
        assert_eq!((QUARTERS, rule.per_read, rule.per_step), (4, 64, 65_536));
    }
}
