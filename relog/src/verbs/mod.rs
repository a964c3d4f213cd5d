//! The verbs. The doc comment of each one's `Args` is its help.

mod audit;
mod cat;
mod check;
mod connections;
mod core;
mod dap;
mod debug;
mod demo;
mod doctor;
mod dump;
mod exec;
mod files;
mod hunt;
mod index;
mod info;
mod lineage;
mod lines;
mod manual;
mod pcap;
mod profile;
mod prune;
mod ps;
mod query;
mod record;
mod redact;
mod repair;
mod replay;
mod run;
mod save;
mod slice;
mod stack;
mod strace;
mod verify;
mod view;

use std::sync::Arc;

use signal_hook::consts::SIGPIPE;

use crate::{
    error::{Result, signal_status},
    helpers,
    sandbox::{self, Confined},
    slurm,
};

#[derive(clap::Subcommand)]
pub enum Verb {
    Demo(demo::Args),
    Doctor(doctor::Args),
    Run(run::Args),
    Record(record::Args),
    Hunt(hunt::Args),
    Exec(exec::Args),
    Save(save::Args),
    Replay(replay::Args),
    Verify(verify::Args),
    Repair(repair::Args),
    Info(info::Args),
    Ps(ps::Args),
    Strace(strace::Args),
    Files(files::Args),
    Cat(cat::Args),
    Connections(connections::Args),
    Pcap(pcap::Args),
    Lineage(lineage::Args),
    Stack(stack::Args),
    Lines(lines::Args),
    Check(check::Args),
    Profile(profile::Args),
    View(view::Args),
    Dump(dump::Args),
    Slice(slice::Args),
    Prune(prune::Args),
    Redact(redact::Args),
    Audit(audit::Args),
    Debug(debug::Args),
    Dap(dap::Args),
    Core(core::Args),
    Index(index::Args),
    Query(query::Args),
    Manual(manual::Args),
    SegmentHelper(helpers::Args),
    SlurmDriver(slurm::driver::Args),
    SlurmTask(slurm::task::Args),
}

impl Verb {
    pub fn run(self) -> Result {
        match self {
            Self::Info(args) => confined(info::run, args),
            Self::Dump(args) => confined(dump::run, args),
            Self::Run(args) => run::run(args),
            Self::Record(args) => record::run(args),
            Self::Hunt(args) => hunt::run(args),
            Self::Exec(args) => exec::run(args),
            Self::Save(args) => save::run(args),
            // It enters the sandbox once it listens, and reports a closed connection itself.
            Self::Replay(args) if args.gdb.is_some() => replay::run(args),
            Self::Replay(args) => confined(replay::run, args),
            Self::Repair(args) => confined(repair::run, args),
            Self::Cat(args) => confined(cat::run, args),
            Self::Pcap(args) => confined(pcap::run, args),
            Self::Lineage(args) => plain(lineage::run, args),
            Self::Stack(args) => plain(stack::run, args),
            Self::Prune(args) => confined(prune::run, args),
            Self::Core(args) => plain(core::run, args),
            Self::Query(args) => plain(query::run, args),
            Self::Debug(args) => plain(debug::run, args),
            Self::Dap(args) => plain(dap::run, args),
            Self::Redact(args) => confined(redact::run, args),
            Self::Audit(args) => confined(audit::run, args),
            Self::Demo(args) => plain(demo::run, args),
            Self::Doctor(args) => plain(doctor::run, args),
            Self::Manual(args) => plain(manual::run, args),
            // These enter the sandbox once their jobs have what they need from outside it.
            Self::Verify(args) => plain(verify::run, args),
            Self::Ps(args) => plain(ps::run, args),
            Self::Strace(args) => plain(strace::run, args),
            Self::Files(args) => plain(files::run, args),
            Self::Connections(args) => plain(connections::run, args),
            Self::Lines(args) => plain(lines::run, args),
            Self::Check(args) => plain(check::run, args),
            Self::Slice(args) => plain(slice::run, args),
            Self::Index(args) => plain(index::run, args),
            Self::Profile(args) => plain(profile::run, args),
            Self::View(args) => plain(view::run, args),
            Self::SegmentHelper(args) => helpers::run(args),
            Self::SlurmDriver(args) => slurm::driver::run(args),
            Self::SlurmTask(args) => confined(slurm::task::run, args),
        }
    }
}

/// Runs a verb that, like any filter, ends at once when its output is closed.
fn plain<A>(run: fn(A) -> Result, args: A) -> Result {
    let status = signal_status(SIGPIPE).into();
    signal_hook::flag::register_conditional_shutdown(SIGPIPE, status, Arc::new(true.into()))?;
    run(args)
}

/// Runs a verb that reads a recording, in the sandbox.
fn confined<A: Confined>(run: fn(A) -> Result, args: A) -> Result {
    sandbox::enter(args.needs())?;
    plain(run, args)
}

#[cfg(test)]
mod tests {
    use clap::CommandFactory;

    #[test]
    fn every_verb_has_an_example_in_its_help() {
        let cli = crate::Cli::command();
        cli.clone().debug_assert();
        for verb in cli.get_subcommands().filter(|verb| !verb.is_hide_set()) {
            let examples = verb.get_after_help().map(ToString::to_string).unwrap_or_default();
            assert!(examples.contains(&format!("relog {}", verb.get_name())), "{verb}");
        }
    }
}
