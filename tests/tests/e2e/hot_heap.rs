//! A guest that writes more memory than one pause may hash or copy, and what `info` says of it.

use std::io::{Read, Write};

use relog_machine::event::{Action, Check};
use relog_machine::log::Checkpoint;
use relog_recording::Reader;
use relog_tests::{compile, connect, free_address, kvm_opens, relog, scratch};

/// The check that ends each batch.
fn checks(recording: &Reader) -> Vec<(u64, Check)> {
    let batches = Checkpoint::before(recording, 0).unwrap().batches().map(Result::unwrap);
    let last = |mut batch: relog_machine::event::Batch| match batch.events.pop().unwrap().action {
        Action::Check(check) => (batch.time, check),
        other => panic!("a batch ends with {other:?}"),
    };
    batches.map(last).collect()
}

#[test]
fn checks_rotate_and_checkpoints_brake_and_the_recording_is_exact() {
    let (folder, address) = (scratch("hot-heap"), free_address());
    let file = folder.join("vm.rec");
    let mut recorder = relog!["record", "-o", file, "--memory=384M", "--checkpoint-every=2s"]
        .env("RUST_LOG", "relog_vmm::log=debug")
        .arg(format!("--publish={address}:7"))
        .arg(format!("--copy={}:/hot-heap", compile("hot_heap").display()))
        .args(["--", "/hot-heap", "200", "7"])
        .spawn();
    recorder.wait_for("listening");
    let mut stream = connect(address);
    let filling = recorder.stderr().len();
    recorder.wait_until("a braked checkpoint and a check of a range", |recorder| {
        stream.write_all(b"?").and_then(|()| stream.read_exact(&mut [0])).unwrap();
        recorder.stderr()[filling..].contains("braked=true")
            && checks(&Reader::open(&file).unwrap()).iter().any(|(_, it)| it.frames.is_some())
    });
    drop(stream);
    recorder.wait().with_status(0);
    relog!["verify", file].succeeds();

    let recording = Reader::open(&file).unwrap();
    let checks = checks(&recording);
    let whole: Vec<_> = checks.iter().filter(|it| it.1.frames.is_none()).map(|it| it.0).collect();
    assert!(recording.states().iter().skip(1).all(|state| whole.contains(&state.time)));
    assert_eq!(checks.last().unwrap().1.frames, None);

    let info = relog!["info", file, "--json"].json();
    let time = |activity: &str| info["time"][activity].as_f64().unwrap();
    let parts = ["user", "kernel", "checks", "checkpoints"].map(time);
    assert!(parts.iter().all(|&seconds| seconds > 0.0), "{info}");
    let translator = info["translator_seconds"].as_f64().unwrap();
    assert!((parts.iter().sum::<f64>() - translator).abs() < 1e-3, "{info}");
    assert_eq!(info["time"]["kvm"], info["kvm_seconds"]);
    let reason = if kvm_opens() { "large-writes" } else { "no-kvm" };
    let mut kept_out = info["kept_out"].as_array().unwrap().iter();
    assert!(kept_out.any(|it| it["name"] == "hot-heap" && it["reason"] == reason), "{info}");
    assert!(relog!["info", file].succeeds().text().contains("\nkept out "));
}
