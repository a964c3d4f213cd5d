//! `relog lineage`.

mod dot;
mod json;
mod story;

use std::{
    ffi::OsString,
    io::{self, Write},
    ops::Range,
    os::unix::ffi::OsStringExt,
    path::PathBuf,
};

use clap::builder::{OsStringValueParser, TypedValueParser};
use relog_analysis::{
    io::Unseen,
    lineage::{self, Linkage, Place, Query, Selection, Way},
};
use relog_introspect::Text;

use crate::{
    error::{About, Result},
    frames::SysrootArgs,
    input,
    progress::Progress,
    sandbox::{self, Confined, Needs},
    text::print_json,
    units, unseen,
};

/// Tell where some bytes came from, or where they went
#[derive(clap::Args)]
#[command(
    group = clap::ArgGroup::new("way").required(true),
    after_help = "A PLACE is stdin, stdout, stderr, file:PATH, received:ID, sent:ID or memory:P:TARGET.\n\n\
                  Examples:\n  relog lineage vm.rec --of file:/srv/report --matching 297519\n  \
                  relog lineage vm.rec --from file:/srv/users.db --linkage copy\n  \
                  relog lineage vm.rec --from received:3 --bytes 190..195 --dot | dot -Tsvg >flow.svg"
)]
pub struct Args {
    /// The recording
    file: PathBuf,
    /// Look backwards, for what these bytes were made from
    #[arg(long, value_name = "PLACE", group = "way", value_parser = place())]
    of: Option<Place>,
    /// Look forwards, for what was made from these bytes
    #[arg(long, value_name = "PLACE", group = "way", value_parser = place())]
    from: Option<Place>,
    /// Only these bytes of the place, such as 0..100 or 4096..
    #[arg(long, value_name = "A..B", value_parser = units::bytes)]
    bytes: Option<Range<u64>>,
    /// Only the bytes that spell this text, which the place must have once
    #[arg(long, value_name = "TEXT", conflicts_with = "bytes", allow_hyphen_values = true, value_parser = text())]
    matching: Option<Text>,
    /// The place as it was at a time, a clock time or a position [default: in the end]
    #[arg(long, value_name = "TIME", value_parser = units::when)]
    at: Option<units::When>,
    /// What counts: copy, data (computing too), index (looking up too) or control (branching too)
    #[arg(long, default_value_t)]
    linkage: Linkage,
    #[command(flatten)]
    sysroot: SysrootArgs,
    /// Print an object with the places and the steps
    #[arg(long)]
    json: bool,
    /// Print a graph for Graphviz
    #[arg(long, conflicts_with = "json")]
    dot: bool,
}

fn place() -> impl TypedValueParser<Value = Place> {
    OsStringValueParser::new().try_map(|text| Place::try_from(Text(text.into_vec())))
}

fn text() -> impl TypedValueParser<Value = Text> {
    OsStringValueParser::new().try_map(|text: OsString| match text.is_empty() {
        true => Err("the text is empty; leave out --matching for all the bytes"),
        false => Ok(Text(text.into_vec())),
    })
}

impl Confined for Args {
    fn needs(&self) -> Needs {
        Needs::of_reader(&self.file).reads_programs().temporary_files()
    }
}

pub fn run(args: Args) -> Result {
    let (file, stacks) = (&args.file, args.sysroot.stacks()?);
    sandbox::enter(args.needs())?;
    let recording = input::open(file)?;
    let mut stacks = stacks.with_root_of(recording.header());
    let way = if args.of.is_some() { Way::Backwards } else { Way::Forwards };
    let all = Selection::Range(args.bytes.unwrap_or(0..u64::MAX));
    let query = Query {
        place: args.of.or(args.from).expect("clap requires one"),
        selection: args.matching.map_or(all, Selection::Matching),
        at: args.at.map(|when| when.within(&recording)).transpose().usage_about(file)?,
        way,
        linkage: args.linkage,
    };

    let progress = Progress::over("finding the bytes", &recording);
    let survey = lineage::locate(&recording, query, &mut |time| progress.set(time)).about(file)?;
    drop(progress);
    let progress = Progress::over("following them", &recording);
    let lineage = lineage::follow(&recording, &survey, &mut stacks, &mut |time| progress.set(time));
    drop(progress);
    let lineage = lineage.about(file)?;

    // The answer names the gaps that matter.
    unseen::warn(file, &Unseen { gaps: Vec::new(), ..lineage.unseen });
    if args.json {
        return print_json(&json::object(&lineage, args.linkage));
    }
    let text =
        if args.dot { dot::graph(&lineage) } else { story::tell(&lineage, way, args.linkage) };
    Ok(io::stdout().write_all(text.as_bytes())?)
}
