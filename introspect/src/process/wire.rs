//! How process events are stored in an excerpt.

use relog_recording::wire::v1;
use relog_recording::{mirror, mirror_newtypes};
use serde_bytes::ByteBuf;

use super::{
    Change, ExitStatus, Mapping, ProcessEvent, ProcessId, Program, Rights, Signal, SpaceId, Text,
    Tid,
};

mirror_newtypes!(Tid = u32, SpaceId = u64, Text = ByteBuf);

mirror! {
    struct ProcessEvent = v1::ProcessEvent { process, change }
    struct ProcessId = v1::ProcessId { pid, birth }
    enum Change = v1::Change {
        Started { parent, name, program, threads, since },
        ThreadStarted(thread),
        ThreadNamed(thread, name),
        ThreadExited(thread),
        Running { thread, space },
        Exec { caller, name, program },
        Renamed(name),
        Mappings { range, mappings },
        Signal(signal),
        CpuTime(nanos),
        Exited(status),
    }
    struct Program = v1::Program { path, argv, auxv }
    struct Mapping = v1::Mapping { range, rights, path, offset, build_id }
    struct Rights = v1::Rights { read, write, execute, shared }
    struct Signal = v1::Signal { thread, number, code, address, handled }
    enum ExitStatus = v1::ExitStatus { Code(code), Killed(signal) }
}
