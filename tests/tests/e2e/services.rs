//! A soak of real servers: each is recorded and verified again and again, and a file that fails is kept.

use std::{env, fs, path::Path, time::Duration};

use relog_tests::relog;
use relog_tests::workloads::{SERVICES, Suite};

const LIMIT: Duration = Duration::from_secs(1800);
const DEFAULT_ROUNDS: u32 = 25;

#[test]
#[ignore = "takes hours"]
fn every_recording_of_a_service_verifies() {
    let rounds = env::var("RELOG_SOAK_ROUNDS")
        .map_or(DEFAULT_ROUNDS, |rounds| rounds.parse().expect("RELOG_SOAK_ROUNDS is a number"));
    // Unlike a scratch folder, this outlives the next run of the tests.
    let folder = Path::new(env!("CARGO_TARGET_TMPDIR")).join("failed-services");
    fs::create_dir_all(&folder).unwrap();
    let mut kept = Vec::new();
    for round in 1..=rounds {
        for service in SERVICES {
            let file = folder.join(format!("{service}-{}-{round}.rec", std::process::id()));
            let record = Suite::Services.in_guest(relog!["record", "-o", file], service);
            let runs = [record, relog!["verify", file]];
            let failure =
                runs.into_iter().map(|run| run.limit(LIMIT).output()).find(|it| it.status != 0);
            match failure {
                Some(failure) => {
                    eprintln!("{}: {}", file.display(), failure.stderr);
                    kept.push(file);
                }
                None => fs::remove_file(file).unwrap(),
            }
        }
        eprintln!("round {round} of {rounds}: {} failed so far", kept.len());
    }
    assert!(kept.is_empty(), "these failed: {kept:#?}");
}
