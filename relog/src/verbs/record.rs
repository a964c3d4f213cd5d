//! `relog record`.

use std::{
    fs::File, io::IsTerminal, os::unix::fs::FileTypeExt, path::Path, sync::Arc, thread,
    time::Duration,
};

use relog_images::{Boot, Start};
use relog_introspect::{KernelInfo, Profile, running_process_name};
use relog_recording::{Header, Level, Origin};
use relog_vmm::{
    host::scratch_folder,
    log::{self, KeepLast},
};

use crate::{
    error::{About, Error, Result},
    guest::{self, GuestArgs, Session},
    kernel_info::{KernelInfoArgs, Supplements},
    output::{Draft, OutputArgs},
    sandbox::Needs,
    saving::{Trigger, Windows, incident_watch},
    units,
    window_folder::WindowFolder,
};

/// Run a guest and record it
#[derive(clap::Args)]
#[command(after_help = "Examples:
  relog record -o vm.rec -- sh -c 'date; head -c 8 /dev/urandom | xxd'
  relog record -o web.rec --rootfs debian --publish 8080:80 --keep-last 5m -- nginx -g 'daemon off;'")]
pub struct Args {
    #[command(flatten)]
    output: OutputArgs,
    /// How often to store the machine's state, from which later replays can start
    #[arg(long, value_name = "TIME", default_value = "10s", value_parser = units::duration)]
    checkpoint_every: u64,
    /// Keep only the end of the run; SIGUSR1 saves it as OUT.1, OUT.2, ... while the guest runs on
    #[arg(long, value_name = "TIME", value_parser = units::duration)]
    keep_last: Option<u64>,
    /// Also save the window by itself after these incidents, five in a row at most
    #[arg(long, value_name = "WHAT", value_enum, value_delimiter = ',', requires = "keep_last")]
    save_on: Vec<Trigger>,
    #[command(flatten)]
    kernel_info: KernelInfoArgs,
    #[command(flatten)]
    guest: GuestArgs,
}

pub fn run(args: Args) -> Result {
    guest::exit(record(&args))
}

fn record(args: &Args) -> Result<u8> {
    let (output, mut inputs) = (&args.output, args.guest.inputs());
    inputs.extend(args.kernel_info.files.iter().map(|file| file.as_path()));
    let streaming = is_stream(&output.path);
    if streaming {
        output.check_apart_from_standard_streams()?;
        if !args.save_on.is_empty() {
            return Err(Error::usage("--save-on saves beside the output, which must be a file"));
        }
    } else {
        output.check(&inputs)?;
    }
    let (supplements, mut folder) = (args.kernel_info.read()?, None);
    let prepare = || {
        folder = args.keep_last.map(|_| window_folder(&output.path)).transpose()?;
        Ok(needs(output, folder.as_ref()))
    };
    let (mut session, header) =
        Session::open(&args.guest, prepare, |boot| header(boot, &supplements))?;

    if let Ok(profile) = Profile::decode(&header.kernel_profile) {
        let name = move |ram: &_| running_process_name(&profile, ram).map(|name| name.0);
        session.machine.name_processes(Box::new(name));
    }

    let watch = (!args.save_on.is_empty()).then(|| incident_watch(&header, &args.save_on));
    let watch = watch.transpose()?;

    let window = folder.as_ref().filter(|_| !streaming);
    let drafts = window.map_or_else(|| output.drafts_folder(), |window| window.path().into());
    let mut draft =
        (!streaming).then(|| output.create_unguarded_in(&drafts, &inputs)).transpose()?;
    let file = match &draft {
        Some(draft) => draft.file()?,
        None => open_stream(&output.path)?,
    };
    let options = log_options(args, folder.as_ref());
    let saver = session.machine.record(file, header, options).about(&output.path)?;
    // A file that grows as the guest runs gets its name now, so that it outlives a killed relog.
    draft.take_if(|_| saver.is_none()).map(|draft| draft.commit()).transpose()?;

    session.saver.clone_from(&saver);
    let windows = saver.clone().map(|saver| Windows::new(saver, &output.path, &drafts));
    let status = thread::scope(|scope| {
        if let Some((windows, watch)) = windows.as_ref().zip(watch) {
            let reports = windows.watch(&mut session.machine, watch);
            scope.spawn(|| windows.save_incidents(reports));
        }
        session.run(|| match &windows {
            Some(windows) => windows.save_now(),
            None => tracing::warn!("SIGUSR1 saves a window only with --keep-last"),
        })
    });
    let committed = match folder.as_ref().filter(|_| saver.is_some_and(|saver| saver.is_saved())) {
        Some(folder) => draft.map_or(Ok(()), Draft::commit).inspect(|()| folder.discard()),
        None => Ok(()),
    };
    status.and_then(|status| committed.map(|()| status))
}

/// The header for a recording of a guest that boots from this.
pub(super) fn header(boot: &Boot, supplements: &Supplements) -> Result<Header> {
    let mut header = Header::new(Level::Machine, Origin::Original);
    if let Start::Command(words) = &boot.start {
        header.command = words.iter().map(|word| word.as_encoded_bytes().into()).collect();
    }
    header.root.clone_from(&boot.root_folder);
    supplements.describe(KernelInfo::of_image(&boot.vmlinux), &mut header)?;
    Ok(header)
}

/// What the recorder needs beside its guest's devices.
fn needs(output: &OutputArgs, window: Option<&WindowFolder>) -> Needs {
    let needs = window.iter().fold(Needs::nothing(), |needs, window| needs.fills(window.path()));
    match (is_stream(&output.path), window) {
        (false, None) => needs.writes(output),
        (false, Some(_)) => needs.commits(output),
        (true, None) => needs.changes(&output.path),
        // Windows are saved beside it, and their folder may be on another disk.
        (true, Some(_)) => needs.changes(&output.path).writes(output),
    }
}

fn window_folder(output: &Path) -> Result<WindowFolder> {
    if is_stream(output) {
        WindowFolder::create(&scratch_folder().join(format!("relog-{}", std::process::id())))
    } else {
        WindowFolder::create(output)
    }
}

fn open_stream(path: &Path) -> Result<File> {
    let file = File::options().write(true).open(path).about(path)?;
    // /dev/tty is another name for the terminal that the guest prints on.
    if file.is_terminal() {
        return Err(Error::usage(format_args!(
            "{} is a terminal; choose another output",
            path.display()
        )));
    }
    Ok(file)
}

/// Whether a path is a pipe or a device such as /dev/null, which is written and not replaced.
fn is_stream(path: &Path) -> bool {
    path.metadata()
        .is_ok_and(|file| file.file_type().is_fifo() || file.file_type().is_char_device())
}

fn log_options(args: &Args, folder: Option<&WindowFolder>) -> log::Options {
    let name = args.output.path.display().to_string();
    log::Options {
        checkpoint_every: Some(Duration::from_nanos(args.checkpoint_every)),
        keep_last: args.keep_last.zip(folder).map(|(window, folder)| KeepLast {
            window: Duration::from_nanos(window),
            folder: folder.path().into(),
        }),
        on_stop: Arc::new(move |error| {
            tracing::error!("{name}: recording stopped: {error}; the guest runs on");
        }),
    }
}
