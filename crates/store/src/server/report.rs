//! Writes the status as JSON, a step of the survey at a time.

use std::time::Instant;

use musterpoint_proto::server::{Budget, Store, Survey};

/// A [`Status`](crate::status::Status) whose JSON is still being written.
pub(super) struct Report {
    survey: Survey,
    json: Vec<u8>,
    /// The index of the array that is open.
    array: usize,
}

/// In the order in which a survey fills them.
const ARRAYS: [&str; 3] = ["jobs", "groups", "waits"];

impl Report {
    pub(super) fn begin(store: &mut Store, now: Instant) -> Self {
        let totals = serde_json::to_string(&store.totals(now)).unwrap_or_default();
        let json = format!(r#"{{"totals":{totals},"{}":["#, ARRAYS[0]).into();
        Self { survey: store.begin_survey(), json, array: 0 }
    }

    /// Gives the report back unless it is complete, and so on its way to those who asked.
    pub(super) fn advance(mut self, store: &mut Store, now: Instant) -> Option<Self> {
        let mut found = store.empty_status(now);
        let is_complete =
            store.run_survey(&mut self.survey, &mut found, &mut { Budget::FULL }, now);

        // Writing these types to a `Vec` cannot fail.
        found.jobs.iter().for_each(|job| _ = serde_json::to_writer(self.next_item(0), job));
        found.groups.iter().for_each(|group| _ = serde_json::to_writer(self.next_item(1), group));
        found.waits.iter().for_each(|wait| _ = serde_json::to_writer(self.next_item(2), wait));
        if !is_complete {
            return Some(self);
        }
        self.open(ARRAYS.len() - 1);
        self.json.extend(format!(r#"],"unlisted_waits":{}}}"#, found.unlisted_waits).bytes());
        self.json.shrink_to_fit();
        store.finish_survey(self.survey, self.json);
        None
    }

    fn open(&mut self, array: usize) {
        while self.array < array {
            self.array += 1;
            self.json.extend(format!(r#"],"{}":["#, ARRAYS[self.array]).bytes());
        }
    }

    fn next_item(&mut self, array: usize) -> &mut Vec<u8> {
        self.open(array);
        if self.json.last() != Some(&b'[') {
            self.json.push(b',');
        }
        &mut self.json
    }
}
