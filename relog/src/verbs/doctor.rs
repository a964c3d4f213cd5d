//! `relog doctor`.

use std::{fs::File, io::ErrorKind};

use relog_cpu::Profile;
use relog_images::{Cache, Guest, Kernel, find_program};
use relog_vmm::Machine;

use crate::error::{Error, FAILURE, Result};

/// Say what this host offers, and how to fix what it lacks
#[derive(clap::Args)]
#[command(after_help = "Example:\n  relog doctor")]
pub struct Args {}

/// What the host has, or what to do about its lack.
type Finding = std::result::Result<String, String>;

pub fn run(_: Args) -> Result {
    let required = [("processor", processor()), ("default guest", default_guest())];
    let optional = [
        ("KVM", kvm()),
        ("--rootfs", program("mke2fs", "e2fsprogs")),
        ("debug", program("gdb", "gdb")),
    ];
    for (findings, lack) in [(&required[..], "missing"), (&optional[..], "limited")] {
        for (topic, finding) in findings {
            let (verdict, text) =
                finding.as_ref().map_or_else(|fix| (lack, fix), |has| ("ok", has));
            println!("{verdict:<8} {topic:<14} {text}");
        }
    }
    if required.iter().all(|(_, finding)| finding.is_ok()) {
        Ok(())
    } else {
        Err(Error::silent(FAILURE))
    }
}

fn processor() -> Finding {
    match &Profile::host().missing_features()[..] {
        [] => Ok("x86-64-v3".into()),
        missing => Err(format!("guests need x86-64-v3, and this CPU lacks {}", missing.join(", "))),
    }
}

fn default_guest() -> Finding {
    let find = || {
        let cache = Cache::from_environment()?;
        let Kernel { image, .. } = Kernel::find_default(&cache)?;
        Guest { kernel: Some(image.clone()), ..Guest::default() }.prepare(&cache)?;
        Ok(image.display().to_string())
    };
    find().map_err(|error: relog_images::Error| error.to_string())
}

fn kvm() -> Finding {
    let Err(error) = File::options().read(true).write(true).open("/dev/kvm") else {
        Machine::probe_kvm().map_err(|error| error.to_string())?;
        return Ok("user code runs natively while recording".into());
    };
    let fix = match error.kind() {
        ErrorKind::PermissionDenied => {
            "join its group (sudo usermod -aG kvm $USER) and log in again"
        }
        _ => "load the kvm module, or pass the device into this container or VM",
    };
    Err(format!("/dev/kvm: {error}; everything works without it, more slowly. To use it, {fix}"))
}

fn program(name: &str, package: &str) -> Finding {
    let path = find_program(name).ok_or(format!("{name} was not found; install {package}"))?;
    Ok(path.display().to_string())
}
