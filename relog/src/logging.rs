//! Logs and warnings, on standard error.

use std::{fmt, io};

use tracing::{Event, Level, Subscriber, level_filters::LevelFilter};
use tracing_subscriber::{
    EnvFilter,
    fmt::{FmtContext, FormatEvent, FormatFields, format::Writer},
    registry::LookupSpan,
};

/// Starts logging. By default there are warnings, and on a terminal notes about slow first steps.
pub fn start(verbosity: u8) {
    let default = match verbosity {
        0 if io::IsTerminal::is_terminal(&io::stderr()) => "warn,relog_images=info",
        0 => "warn",
        1 => "debug",
        _ => "trace",
    };
    let filter = EnvFilter::try_from_default_env().unwrap_or_else(|_| default.into());
    tracing_subscriber::fmt()
        .log_internal_errors(false)
        .with_env_filter(filter)
        .with_writer(io::stderr)
        .event_format(Line)
        .init();
}

/// The option that makes another relog log as much as this one.
pub fn present_option() -> Option<&'static str> {
    match LevelFilter::current() {
        LevelFilter::TRACE => Some("-vv"),
        LevelFilter::DEBUG => Some("-v"),
        _ => None,
    }
}

/// One line, with no time: the vCPU's thread may not read the clock.
struct Line;

impl<S, N> FormatEvent<S, N> for Line
where
    S: Subscriber + for<'a> LookupSpan<'a>,
    N: for<'a> FormatFields<'a> + 'static,
{
    fn format_event(
        &self,
        context: &FmtContext<'_, S, N>,
        mut line: Writer<'_>,
        event: &Event<'_>,
    ) -> fmt::Result {
        match *event.metadata().level() {
            Level::ERROR | Level::INFO => write!(line, "relog: ")?,
            Level::WARN => write!(line, "relog: warning: ")?,
            _ => write!(line, "{}: ", event.metadata().target())?,
        }
        context.format_fields(line.by_ref(), event)?;
        writeln!(line)
    }
}
