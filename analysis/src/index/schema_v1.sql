CREATE TABLE recording (
    path     BLOB NOT NULL,
    identity BLOB NOT NULL
) STRICT;
CREATE TABLE modules (
    space      INTEGER NOT NULL,
    start      INTEGER NOT NULL,
    offset     INTEGER NOT NULL,
    path       BLOB NOT NULL,
    build_id   BLOB NOT NULL,
    is_program INTEGER NOT NULL,
    UNIQUE (space, start, path)
) STRICT;
CREATE TABLE epochs (
    epoch INTEGER PRIMARY KEY,
    start INTEGER NOT NULL,
    end   INTEGER NOT NULL,
    time  INTEGER NOT NULL
) STRICT;
CREATE TABLE slices (
    epoch INTEGER PRIMARY KEY REFERENCES epochs,
    slice BLOB NOT NULL
) STRICT;
CREATE TABLE written (
    space INTEGER NOT NULL,
    page  INTEGER NOT NULL,
    epoch INTEGER NOT NULL REFERENCES epochs,
    runs  BLOB NOT NULL,
    PRIMARY KEY (space, page, epoch)
) STRICT, WITHOUT ROWID;
CREATE TABLE executed (
    space INTEGER NOT NULL,
    page  INTEGER NOT NULL,
    epoch INTEGER NOT NULL REFERENCES epochs,
    runs  BLOB NOT NULL,
    PRIMARY KEY (space, page, epoch)
) STRICT, WITHOUT ROWID;
CREATE TABLE outside_writes (
    position INTEGER NOT NULL,
    space    INTEGER NOT NULL,
    address  INTEGER NOT NULL,
    value    BLOB NOT NULL
) STRICT;
CREATE INDEX outside_writes_in_order ON outside_writes (position);
