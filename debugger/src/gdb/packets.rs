//! The packets that gdbstub does not know, or does not pass on.

use std::collections::BTreeSet;
use std::rc::Rc;

use relog_cpu::VirtAddr;
use relog_introspect::Tid;

use super::condition::Conditions;
use super::connection::PACKET_SIZE;
use super::inspect::ThreadView;
use super::target::Target;
use crate::Result;

/// What the server adds to gdbstub's list of features.
pub(super) const FEATURES: &str = ";ConditionalBreakpoints+;QPassSignals+;exec-events+";

fn number(text: &str) -> Option<u64> {
    u64::from_str_radix(text, 16).ok()
}

fn numbers(list: &str) -> Option<BTreeSet<u64>> {
    list.split(';').filter(|it| !it.is_empty()).map(number).collect()
}

/// The thread of `TID` or `pPID.TID`, unless it stands for any or all.
fn thread(text: &str) -> Option<Tid> {
    let id = number(text.rsplit('.').next()?)?.try_into().ok()?;
    Some(Tid(id)).filter(|_| id != 0)
}

fn status(outcome: Option<()>) -> Option<String> {
    Some(outcome.map_or("E01", |()| "OK").into())
}

impl Target {
    /// Looks at a packet before gdbstub does, and returns the answer if it is to be ours.
    pub fn answer(&mut self, body: &str) -> Result<Option<String>> {
        let (name, arguments) = body.split_once([':', ';']).unwrap_or((body, ""));
        Ok(match name {
            "qGetTLSAddr" => {
                Some(self.tls_address(arguments).map_or("E01".into(), |it| format!("{it:x}")))
            }
            "qSupported" => {
                self.is_gdb = arguments.split(';').any(|it| it == "exec-events+");
                self.session.stops_at_forks = self.is_gdb && arguments.contains("fork-events+");
                None
            }
            "QPassSignals" => status(numbers(arguments).map(|it| self.passed_signals = it)),
            "D" => return self.detach_from_fork(number(arguments)),
            _ if name.starts_with(['Z', 'z']) => self.note_breakpoint(name, arguments),
            _ => self.answer_short(body),
        })
    }

    /// The same for those whose arguments follow their letters at once.
    fn answer_short(&mut self, body: &str) -> Option<String> {
        if let Some((_, length)) = body.strip_prefix('m').and_then(|rest| rest.split_once(',')) {
            // gdbstub would go on answering for as long as it is asked to.
            return number(length).is_none_or(|it| it > PACKET_SIZE as u64).then(|| "E01".into());
        } else if let Some(id) = body.strip_prefix("Hc") {
            self.choose_for_step_back(thread(id));
        } else if let Some(id) = body.strip_prefix("Hg") {
            let pid = id.strip_prefix('p').and_then(|id| number(id.split('.').next()?));
            self.is_in_child = self.child.is_some_and(|child| pid == Some(child.into()));
        }
        None
    }

    fn tls_address(&self, arguments: &str) -> Option<u64> {
        let [id, offset, module] = arguments.split(',').collect::<Vec<_>>()[..] else {
            return None;
        };
        self.tls_block(thread(id)?, number(module)?)?.checked_add(number(offset)?)
    }

    fn note_breakpoint(&mut self, head: &str, conditions: &str) -> Option<String> {
        // gdb takes its breakpoints out of a new child, which never had any.
        if self.is_in_child {
            return status(Some(()));
        }
        let ["Z0" | "Z1" | "z0" | "z1", address, _] = head.split(',').collect::<Vec<_>>()[..]
        else {
            return None;
        };
        let address = VirtAddr(number(address)?);
        self.session.conditions.remove(&address);
        let conditions = Conditions::parse(conditions)?;
        let modules = self.modules.clone();
        let test = move |session: &_, thread| {
            conditions.may_hold(&ThreadView::new(session, &modules, thread))
        };
        self.session.conditions.insert(address, Rc::new(test));
        self.session.breakpoints.insert(address);
        status(Some(()))
    }

    /// After a fork, gdb lets go of the process that it does not follow.
    fn detach_from_fork(&mut self, pid: Option<u64>) -> Result<Option<String>> {
        let Some((child, pid)) = self.child.zip(pid) else { return Ok(None) };
        (self.child, self.is_in_child) = (None, false);
        if pid != u64::from(child) {
            if !self.session.follow_child()? {
                tracing::warn!("process {child} is not in this slice; cut one with --children");
                return Ok(status(None));
            }
            self.start_afresh();
        }
        Ok(status(Some(())))
    }
}
