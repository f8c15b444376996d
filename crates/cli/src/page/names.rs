//! The names that have registrations or a lock.

use maud::{Markup, html};
use musterpoint::store::status::{Claimant, Name};
use musterpoint_launcher::report::name_state;

use super::more;

/// This keeps the page's size from growing with the store's.
const NAMES_SHOWN: usize = 50;

pub(super) fn sections(names: &[Name]) -> Markup {
    let mut names = Vec::from_iter(names);
    names.sort_by_key(|name| name.waiter_count == 0);
    html! {
        @for name in names.iter().take(NAMES_SHOWN) { (section(name)) }
        (more(names.len(), NAMES_SHOWN, "more name"))
    }
}

fn section(name: &Name) -> Markup {
    let listed = name.entries.len() + name.waiters.len();
    html! {
        section data-key={ "name " (name.name) } {
            h2 { "Name " (name.name) }
            p .state { (name_state(name)) }
            @if listed > 0 || name.holder.is_some() {
                div .scrolls tabindex="0" { table {
                    thead { tr { th { "Role" } th { "Value" } th { "Host" } th { "Pid" } } }
                    tbody {
                        @if let Some(holder) = &name.holder { (row("holds the lock", holder)) }
                        @for waiter in &name.waiters { (row("waits", waiter)) }
                        @for entry in &name.entries { (row("registered", entry)) }
                    }
                } }
                (more(name.entry_count + name.waiter_count, listed, "other"))
            }
        }
    }
}

fn row(role: &str, claimant: &Claimant) -> Markup {
    html! { tr { td { (role) } td { (claimant.value) } td { (claimant.host) } td { (claimant.pid) } } }
}
