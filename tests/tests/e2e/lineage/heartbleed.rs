//! Which rows of a database an over-read has sent to whom.

use std::{collections::BTreeMap, fs};

use relog_tests::Heartbeat;

use super::{items, lineage, range};

/// The cards that some bytes hold, whole or in part.
fn cards(bytes: &[u8]) -> Vec<String> {
    let text = String::from_utf8_lossy(bytes);
    let each =
        text.match_indices("card-").map(|(at, _)| text[at..].split_inclusive(';').next().unwrap());
    let mut cards: Vec<_> = each.map(str::to_owned).collect();
    cards.sort();
    cards
}

#[test]
fn three_connections_of_a_thousand_are_named_with_the_rows_that_left_in_each() {
    let Heartbeat { recording, database, leaks } = Heartbeat::record(1000);
    let (database, place) = (fs::read(database).unwrap(), format!("file:{}", Heartbeat::DATABASE));
    let expected: BTreeMap<_, _> =
        leaks.iter().map(|(id, got)| (format!("sent:{id}"), cards(got))).collect();
    assert_eq!(expected.values().map(Vec::len).collect::<Vec<_>>(), [2, 3, 4]);

    let answer = lineage(&recording.path, &["--from", &place, "--linkage=copy"]);
    let rows = |step: &serde_json::Value| {
        assert_eq!([&step["from"], &step["name"]], [&place, "heartbeat"]);
        assert_eq!(step["frame"]["function"], "answer");
        let bytes = items(&step["carries"]).iter().flat_map(|it| database[range(it)].to_vec());
        (step["to"].as_str().unwrap().to_owned(), cards(&bytes.collect::<Vec<_>>()))
    };
    assert_eq!(items(&answer["steps"]).iter().map(rows).collect::<BTreeMap<_, _>>(), expected);
    assert_eq!(super::places(&answer, "").len(), 3, "{answer:#}");
}
