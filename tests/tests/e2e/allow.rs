//! `--allow` and DHCP. Each test has a world of its own, from which no packet can leave.

use std::{fs, path::PathBuf};

use relog_tests::{Recording, Run, compile, relog, relog_binary, scratch, skip, source};

/// The namespaces of guests/network/world.sh.
struct World {
    folder: PathBuf,
}

impl World {
    fn new() -> Option<Self> {
        // The kernel and busybox cannot be fetched from inside. Memory is checked after them.
        relog!["run", "--memory", "1M"].fails(125, "raise --memory");
        let probe = Self::unshare().args(["ip", "link", "add", "type", "veth"]).output();
        if probe.status != 0 {
            skip(&format!("this user cannot make a network: {}", probe.stderr.trim()));
        }
        (probe.status == 0).then(|| Self { folder: scratch("world") })
    }

    fn unshare() -> Run {
        Run::new("unshare").args("--map-root-user --net --pid --kill-child --mount-proc".split(' '))
    }

    fn relog(&self, words: &str) -> Run {
        let programs = [source("guests/network/world.sh"), compile("network/peer"), relog_binary()];
        Self::unshare().args(programs).args(words.split(' ')).within(&self.folder)
    }

    /// Records a shell script that has the program `reach`.
    fn record(&self, options: &str, script: &str) -> Recording {
        let output = self
            .relog(&format!("record -o vm.rec {options}"))
            .arg(format!("--copy={}:/bin/reach", compile("network/reach").display()))
            .args(["--", "sh", "-c", script])
            .succeeds();
        Recording { path: self.folder.join("vm.rec"), output }
    }

    /// The different lines that the peers have logged.
    fn log(&self) -> Vec<String> {
        let logs = ["near.log", "far.log"].map(|log| fs::read_to_string(self.folder.join(log)));
        let mut lines: Vec<_> = logs.map(Result::unwrap).concat().lines().map(Into::into).collect();
        lines.sort();
        lines.dedup();
        lines
    }
}

#[test]
fn a_guest_reaches_what_was_allowed_and_nothing_else() {
    let Some(world) = World::new() else { return };
    let recording = world.record(
        "--allow 10.0.2.2:7 --allow far.test:7 --allow 192.0.2.2:9",
        "reach tcp 10.0.2.2 7 700; reach udp 10.0.2.2 7 1 50000
        for protocol in tcp udp; do
            reach $protocol far.test 7 2 20000
            reach $protocol 192.0.2.2 9
            reach $protocol far.test 8
            reach $protocol 10.0.2.2 8
        done
        reach tcp private.far.test 7",
    );
    let expected = "\
tcp 10.0.2.2 7: ok
udp 10.0.2.2 7: ok
tcp far.test 7: ok
tcp 192.0.2.2 9: Connection refused
tcp far.test 8: Connection refused
tcp 10.0.2.2 8: Connection refused
udp far.test 7: ok
udp 192.0.2.2 9: Connection refused
udp far.test 8: Connection refused
udp 10.0.2.2 8: Connection refused
tcp private.far.test 7: Name or service not known
";
    assert_eq!(recording.output.text(), expected);
    assert_eq!(world.log(), ["far.test."]);
    let warnings = &recording.output.stderr;
    for refused in ["192.0.2.2:8", "10.0.2.2:8", "private.far.test"] {
        assert_eq!(warnings.matches(refused).count(), 1, "{warnings}");
    }
    assert!(!warnings.contains(":9"), "{warnings}");
    assert_eq!(relog!["replay", recording.path].succeeds().text(), expected);
}

#[test]
fn dhcp_configures_a_guest_and_all_leads_everywhere_but_to_the_host() {
    let Some(world) = World::new() else { return };
    let recording = world.record(
        "--allow all",
        r#"reach tcp far.test 7; reach udp 192.0.2.2 7; reach tcp absent.test 7
        reach tcp 10.0.2.2 8; reach udp 192.0.2.1 8
        nslookup -type=txt far.test | grep -o hey
        printf '#!/bin/sh\n[ $1 != bound ] || echo $ip/$mask $router $dns\n' >/show; chmod +x /show
        ip address flush dev eth0; udhcpc -nq -s /show 2>/dev/null"#,
    );
    let expected = "\
tcp far.test 7: ok
udp 192.0.2.2 7: ok
tcp absent.test 7: Name or service not known
tcp 10.0.2.2 8: Connection refused
udp 192.0.2.1 8: Connection refused
hey
10.0.2.15/24 10.0.2.2 10.0.2.3
";
    assert_eq!(recording.output.text(), expected);
    assert!(!world.log().iter().any(|line| line.contains("reached")), "{:?}", world.log());
}

#[test]
fn a_name_that_leads_nowhere_is_refused_before_boot() {
    let Some(world) = World::new() else { return };
    for (rule, message) in [
        ("absent.test:80", "cannot allow absent.test, for which the host finds no IPv4 address"),
        ("near.test:80", "allow 10.0.2.2:80"),
    ] {
        let output = world.relog(&format!("run --allow {rule} -- true")).fails(125, message);
        assert_eq!(output.stderr.lines().count(), 1, "{output}");
    }
    world.relog("run --allow far.test -- true").fails(125, "it looks like example.com:443");
}
