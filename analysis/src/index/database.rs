//! Creating the SQLite file, and opening one that may have come from anywhere.

use std::ffi::OsString;
use std::fs::File;
use std::os::unix::ffi::OsStringExt;
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};

use rusqlite::{Connection, ErrorCode, OpenFlags};

use super::{IndexError, Result};

const SCHEMA: &str = include_str!("schema.sql");
/// What the first release wrote. It must never change.
const RELEASED_SCHEMA: &str = include_str!("schema_v1.sql");
const APPLICATION_ID: i32 = i32::from_be_bytes(*b"RLGX");
const VERSION: i32 = 1;
/// A recording's end holds its summary and last fingerprints, with their checksums.
const IDENTITY_BYTES: u64 = 256;

/// Fills the empty file at `path` with empty tables, in a transaction that [`commit`] ends.
pub fn create(path: &Path, recording: &Path) -> Result<Connection> {
    let database = Connection::open_with_flags(path, OpenFlags::SQLITE_OPEN_READ_WRITE)?;
    // A build that fails leaves no output, so there is nothing for a journal to protect.
    database.execute_batch(&format!(
        "PRAGMA page_size = 16384; PRAGMA journal_mode = OFF; PRAGMA synchronous = OFF;
         PRAGMA application_id = {APPLICATION_ID}; PRAGMA user_version = {VERSION};
         BEGIN; {SCHEMA}"
    ))?;
    let absolute = std::path::absolute(recording)?.into_os_string().into_vec();
    database.execute("INSERT INTO recording VALUES (?, ?)", (absolute, identity(recording)?))?;
    Ok(database)
}

pub fn commit(database: Connection) -> Result {
    database.execute_batch("COMMIT")?;
    Ok(database.close().map_err(|(_, error)| error)?)
}

/// A view in a table's place could run for ever. Tables that the user added do no harm.
fn has_known_tables(database: &Connection) -> Result<bool> {
    let mut listing = database.prepare("SELECT sql FROM sqlite_schema WHERE sql IS NOT NULL")?;
    let defined: Vec<String> =
        listing.query_map([], |row| row.get(0))?.collect::<rusqlite::Result<_>>()?;
    let is_defined = |statement| defined.iter().any(|each| each == statement);
    Ok([SCHEMA, RELEASED_SCHEMA].iter().any(|it| it.split_terminator(";\n").all(is_defined)))
}

pub fn open(path: &Path) -> Result<Connection> {
    // SQLite's own errors do not say why a file cannot be opened, and it would wait on a pipe.
    if !path.metadata()?.is_file() {
        return Err(IndexError::NotAnIndex);
    }
    let database = Connection::open_with_flags(path, OpenFlags::SQLITE_OPEN_READ_ONLY)?;
    let pragma = |name| database.pragma_query_value(None, name, |row| row.get::<_, i32>(0));
    match pragma("application_id") {
        Ok(APPLICATION_ID) => {}
        Err(error) if error.sqlite_error_code() != Some(ErrorCode::NotADatabase) => {
            return Err(error.into());
        }
        _ => return Err(IndexError::NotAnIndex),
    }
    if pragma("user_version")? != VERSION || !has_known_tables(&database)? {
        return Err(IndexError::OtherSchema);
    }

    let (path, stored): (Vec<u8>, Vec<u8>) =
        database.query_row("SELECT path, identity FROM recording", [], |row| row.try_into())?;
    let recording = PathBuf::from(OsString::from_vec(path));
    // The index needs nothing from its recording, so one that has gone is no error.
    if recording.is_file() && identity(&recording).is_ok_and(|found| found != stored) {
        return Err(IndexError::Stale(recording));
    }
    Ok(database)
}

fn identity(recording: &Path) -> std::io::Result<Vec<u8>> {
    let file = File::open(recording)?;
    let length = file.metadata()?.len();
    let mut tail = vec![0; length.min(IDENTITY_BYTES) as usize];
    file.read_exact_at(&mut tail, length.saturating_sub(IDENTITY_BYTES))?;
    Ok([&length.to_le_bytes()[..], &tail].concat())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_tables_of_the_first_release_are_known_and_a_view_is_not() {
        for schema in [SCHEMA, RELEASED_SCHEMA] {
            let database = Connection::open_in_memory().unwrap();
            database.execute_batch(schema).unwrap();
            assert!(has_known_tables(&database).unwrap());
            database.execute_batch("DROP TABLE modules; CREATE VIEW modules AS SELECT 1").unwrap();
            assert!(!has_known_tables(&database).unwrap());
        }
    }
}
