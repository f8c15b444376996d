use std::hash::{BuildHasher, RandomState};
use std::sync::Arc;

use futures::stream;
use musterpoint_connector::{EndpointList, ToEndpoint};
use musterpoint_socket::EndpointError;
use musterpoint_socket::internal::{Listing, MAX_ENDPOINTS, Source};

use super::claim::{Handle, Stage};

/// The endpoints that are listed under a name. It is cheap to clone, and stays up to date.
///
/// A connector waits for one under its usual deadline, races them, and follows the list as it
/// changes. Each connector has an order of its own, which spreads clients over the entries.
///
/// ```no_run
/// # async fn run(registry: musterpoint_rendezvous::Registry) -> std::io::Result<()> {
/// let replicas = registry.endpoints("db")?;
/// let stream = musterpoint_connector::connect(&replicas).await?;
/// # Ok(())
/// # }
/// ```
///
/// Anything else that takes endpoints, and an array that has this among others, gets those of the moment.
#[derive(Debug, Clone)]
pub struct NamedEndpoints {
    watch: Arc<Handle>,
    is_of_leader: bool,
}

impl NamedEndpoints {
    pub(super) fn of_entries(watch: Handle) -> Self {
        Self { watch: watch.into(), is_of_leader: false }
    }

    pub(super) fn of_leader(watch: Handle) -> Self {
        Self { watch: watch.into(), is_of_leader: true }
    }

    fn name(&self) -> String {
        let which = if self.is_of_leader { "the leader of" } else { "the name" };
        format!("{which} {:?}", self.watch.name)
    }

    fn listing(&self, order: &RandomState) -> Listing {
        let (store, state) = (&self.watch.backend.store, self.watch.state.borrow());
        let trouble = self.watch.backend.contact.borrow().trouble.clone();
        let Some(set) = &state.set else {
            let remark = match (&state.stage, trouble) {
                (Stage::Refused(refusal), _) => format!("cannot watch it: {refusal}"),
                (_, Some(trouble)) => format!("cannot look it up: {trouble}"),
                (_, None) => format!("{store} has not answered"),
            };
            return Listing { endpoints: None, remark: Some(remark) };
        };
        let (mut endpoints, mut remark) = (Vec::new(), None);
        for entry in set.values().filter(|entry| entry.fence.is_some() == self.is_of_leader) {
            match entry.value.parse::<EndpointList>() {
                Ok(list) => endpoints.extend(Vec::from(list)),
                Err(error) => remark = Some(format!("from {}: {error}", entry.process)),
            }
        }
        endpoints.sort_by_cached_key(|endpoint| order.hash_one(endpoint));
        endpoints.dedup();
        let nobody = if self.is_of_leader { "nobody is elected" } else { "nothing is registered" };
        let remark = (trouble.map(|trouble| format!("the list may be out of date: {trouble}")))
            .or(remark)
            .or_else(|| {
                endpoints.is_empty().then(|| format!("{nobody} under that name at {store}"))
            });
        Listing { endpoints: Some(endpoints), remark }
    }
}

impl ToEndpoint for NamedEndpoints {
    fn to_endpoint_list(&self) -> Result<EndpointList, EndpointError> {
        let listing = self.listing(&RandomState::new());
        match listing.endpoints.as_deref().unwrap_or_default() {
            [] => Err(listing.lack(&self.watch.name)),
            all => all[..all.len().min(MAX_ENDPOINTS)].to_endpoint_list(),
        }
    }

    fn endpoint_source(&self) -> Option<Source> {
        let (mut state, contact) =
            (self.watch.state.clone(), self.watch.backend.contact.subscribe());
        state.mark_changed();
        let start = (self.clone(), state, contact, RandomState::new());
        let listings = stream::unfold(start, |(own, mut state, mut contact, order)| async move {
            tokio::select! {
                biased;
                changed = state.changed() => changed.ok()?,
                _ = contact.changed() => {}
            }
            contact.mark_unchanged();
            Some((own.listing(&order), (own, state, contact, order)))
        });
        Some(Source { name: self.name(), listings: Box::pin(listings) })
    }
}
