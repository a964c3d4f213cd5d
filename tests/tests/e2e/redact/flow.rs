//! The taint engine by itself and under `redact`: exact origins, the linkages, disks and code.

use std::{fs, sync::LazyLock};

use relog_cpu::{VirtAddr, gpr};
use relog_recording::Reader;
use relog_replay::{Replay, Stop};
use relog_taint_engine::{Cell, CellSpan, Linkage, Origin, Policy, TaintedReplay};
use relog_tests::{Mode, Recording, compile, scratch};

use super::{kept, redact, replay, search::Fragments, slice};

const SECRET: &str = "Hn4TzQ8wLr2XcV7k";

static MACHINE: LazyLock<Recording> = LazyLock::new(|| {
    let folder = scratch("flow");
    fs::write(folder.join("secret"), SECRET).unwrap();
    fs::write(folder.join("disk"), [0; 1 << 16]).unwrap();
    Recording::with(Mode::Auto, |record| {
        record
            .arg(format!("--copy={}:/flow", compile("secrets/flow").display()))
            .arg(format!("--copy={}:/literal", compile("secrets/literal").display()))
            .arg(format!("--copy={}:/secret", folder.join("secret").display()))
            .arg(format!("--disk={}", folder.join("disk").display()))
            .args(["--", "sh", "-c", "/literal; /flow; :"])
    })
});

/// Which bytes of the secret each tainted byte of the guest's output is made from.
fn origins_of_output(linkage: Linkage) -> Vec<Vec<u64>> {
    let replay = Replay::open(&Reader::open(&MACHINE.path).unwrap(), 0).unwrap();
    let mut tainted = TaintedReplay::new(replay, Policy { linkage, ..Policy::default() });
    let (mut found, mut is_planted) = (Vec::new(), false);
    loop {
        let stop = tainted.run(u64::MAX).unwrap();
        let (replay, shadow) = tainted.split();
        match stop {
            Stop::Returned if !is_planted => {
                let cpu = replay.cpu();
                let buffer = CellSpan::memory(cpu, VirtAddr(cpu.registers().gpr[gpr::RSI]), 16);
                is_planted = buffer.cells().map(|cell| cell.value(cpu)).eq(SECRET.bytes());
                if is_planted {
                    shadow.number(buffer, Origin(0));
                }
            }
            Stop::Output(output) => {
                let spans = output.ranges.iter().map(|&(at, n)| CellSpan::new(Cell::memory(at), n));
                let labels = spans.flat_map(CellSpan::cells).map(|cell| shadow.label(cell));
                let origins = labels.filter(|it| it.is_tainted()).map(|it| shadow.origins(it));
                found.extend(origins.map(|ranges| ranges.into_iter().flatten().collect()));
            }
            Stop::End => return found,
            _ => {}
        }
    }
}

#[test]
fn each_byte_has_exactly_its_origins_under_each_linkage() {
    let all = [vec![12], vec![7], vec![2], vec![2, 3, 9], vec![4], vec![5]];
    for (linkage, bytes) in
        [(Linkage::Copy, 3), (Linkage::Data, 4), (Linkage::Index, 5), (Linkage::Control, 6)]
    {
        assert_eq!(origins_of_output(linkage), all[..bytes], "{linkage}");
    }
}

#[test]
fn what_comes_back_from_a_disk_or_is_rebuilt_by_branches_goes() {
    let (output, report) = redact(&MACHINE.path, &["--string", SECRET, "--linkage", "control"]);
    assert!(replay(&output).ends_with("stored ***\nmade ***\n"), "{}", replay(&output));
    assert!(kept(&report) > 0.999, "{report}");
}

#[test]
fn an_immediate_goes_and_the_loop_beside_it_stays() {
    let input = slice(&MACHINE.path, &["--process", "literal"]);
    let (output, report) = redact(&input, &["--string", "swordfis"]);
    Fragments::of(["swordfis"]).assert_removed(&input, &output);
    assert_eq!(replay(&output), replay(&input).replace("ord", "***"));
    assert!(kept(&report) > 0.99, "{report}");
}
