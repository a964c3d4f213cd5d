//! The command's environment, working directory and user.

use std::fs;

use relog_tests::{relog, scratch};

#[test]
fn the_command_gets_its_variables_folder_and_user() {
    let folder = scratch("settings");
    let file = "\u{feff}# comment\r\n\r\nFROM_FILE=a b=c\r\n  OVERRIDDEN=file\r\nPASSED_ON\r\n";
    fs::write(folder.join("env"), file).unwrap();
    let script =
        "id; pwd; env | grep -v '^[SP][HW]' | sort >/dev/stdout; touch /etc/passwd || httpd -p 80";
    let output = relog!["run", "--env", "OVERRIDDEN=flag", "--env-file", "env", "--env", "EMPTY="]
        .args(["--env", "UNSET_ON_THE_HOST", "--env", "PATH=/bin", "--workdir", "/new/folder"])
        .args(["--user", "nobody", "--", "sh", "-c", script])
        .env("PASSED_ON", "host")
        .env("NOT_PASSED_ON", "host")
        .within(&folder)
        .succeeds();
    let expected = "uid=65534(nobody) gid=65534(nogroup) groups=65534(nogroup)\n/new/folder\nEMPTY=\n\
                    FROM_FILE=a b=c\nHOME=/\nOVERRIDDEN=flag\nPASSED_ON=host\nPATH=/bin\n";
    assert_eq!(output.text(), expected);
    assert!(output.stderr.contains("Permission denied"), "{output}");
}

#[test]
fn a_bad_setting_is_refused_before_boot() {
    let folder = scratch("bad-settings");
    fs::write(folder.join("shell"), "A=1\nexport B=hunter2\n").unwrap();
    for (options, message) in [
        (&["--env", "=1"][..], "NAME=VALUE"),
        (&["--env-file", "absent"], "absent: No such file"),
        (&["--env-file", "shell"], "shell: line 2"),
        (&["--workdir", "srv"], "must start with /"),
        (&["--user", "a:b:c"], "1000:staff"),
        (&["--user", "web"], "has no user web"),
        (&["--user", "0:web"], "has no group web"),
        (&["--user", "0", "--cmdline", "root=/dev/vda"], "need a command"),
    ] {
        // No guest could boot in this much memory, which is checked last.
        let run = relog!["run", "--memory", "1M"].args(options).within(&folder);
        assert!(!run.fails(125, message).stderr.contains("hunter2"));
    }
}
