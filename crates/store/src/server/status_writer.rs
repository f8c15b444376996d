//! Writes the status as JSON, one bounded step at a time, so that a long one delays no client.

use std::io;
use std::time::Instant;

use musterpoint_proto::server::{Budget, StatusScan, Store};
use serde::Serialize;
use serde_json::ser::{CompactFormatter, Formatter};

use crate::status::Status;

/// The arrays of a [`Status`], in the order in which a scan fills them.
const ARRAYS: [&str; 4] = ["jobs", "groups", "names", "waits"];
const INFALLIBLE: &str = "a status has only text for keys, and is written to memory";

/// A [`Status`] whose JSON is still being written.
pub(super) struct StatusWriter {
    scan: StatusScan,
    json: Vec<u8>,
    /// The index of the array that is open, and whether that has no item yet.
    array: usize,
    is_array_empty: bool,
}

impl StatusWriter {
    pub(super) fn begin(store: &mut Store, now: Instant) -> Self {
        let (totals, scan) = (store.totals(now), store.begin_scan());
        let mut writer = Self { scan, json: Vec::new(), array: 0, is_array_empty: true };
        writer.write_start(&totals).expect(INFALLIBLE);
        writer
    }

    /// Writes one step. Gives `None` once the JSON is complete and has been handed to the store.
    pub(super) fn advance(mut self, store: &mut Store, now: Instant) -> Option<Self> {
        let mut found = store.empty_status(now);
        let is_complete = store.run_scan(&mut self.scan, &mut found, &mut { Budget::FULL }, now);
        self.write_step(&found).expect(INFALLIBLE);
        if !is_complete {
            return Some(self);
        }
        self.write_end(&found).expect(INFALLIBLE);
        self.json.shrink_to_fit();
        store.finish_scan(self.scan, self.json);
        None
    }

    fn write_start(&mut self, totals: &impl Serialize) -> io::Result<()> {
        CompactFormatter.begin_object(&mut self.json)?;
        self.write_key("totals", true)?;
        serde_json::to_writer(&mut self.json, totals)?;
        self.write_key(ARRAYS[0], false)?;
        CompactFormatter.begin_array(&mut self.json)
    }

    fn write_step(&mut self, found: &Status) -> io::Result<()> {
        found.jobs.iter().try_for_each(|job| self.write_item(0, job))?;
        found.groups.iter().try_for_each(|group| self.write_item(1, group))?;
        found.names.iter().try_for_each(|name| self.write_item(2, name))?;
        found.waits.iter().try_for_each(|wait| self.write_item(3, wait))
    }

    fn write_end(&mut self, found: &Status) -> io::Result<()> {
        self.open_array(ARRAYS.len() - 1)?;
        CompactFormatter.end_array(&mut self.json)?;
        self.write_key("unlisted_waits", false)?;
        serde_json::to_writer(&mut self.json, &found.unlisted_waits)?;
        self.write_key("is_cut_short", false)?;
        serde_json::to_writer(&mut self.json, &found.is_cut_short)?;
        CompactFormatter.end_object(&mut self.json)
    }

    fn write_item(&mut self, array: usize, item: &impl Serialize) -> io::Result<()> {
        self.open_array(array)?;
        let is_first = std::mem::take(&mut self.is_array_empty);
        CompactFormatter.begin_array_value(&mut self.json, is_first)?;
        Ok(serde_json::to_writer(&mut self.json, item)?)
    }

    /// Closes the arrays before this one, which may be empty.
    fn open_array(&mut self, array: usize) -> io::Result<()> {
        while self.array < array {
            (self.array, self.is_array_empty) = (self.array + 1, true);
            CompactFormatter.end_array(&mut self.json)?;
            self.write_key(ARRAYS[self.array], false)?;
            CompactFormatter.begin_array(&mut self.json)?;
        }
        Ok(())
    }

    fn write_key(&mut self, key: &str, is_first: bool) -> io::Result<()> {
        CompactFormatter.begin_object_key(&mut self.json, is_first)?;
        serde_json::to_writer(&mut self.json, key)?;
        CompactFormatter.begin_object_value(&mut self.json)
    }
}
