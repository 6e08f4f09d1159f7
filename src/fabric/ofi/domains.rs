//! The domains of one NIC.
//!
//! Most providers get one. On `efa` and `verbs` each replaceable endpoint has another, which closes
//! with it. That lets `fresh.rs` open it and `retired.rs` close it on other threads. It also gets round
//! `efa` of libfabric 1.22 to 2.1, which leaves a closed endpoint's work in its domain's lists and crashes on it.

use super::domain::Domain;
use super::offer::Offer;
use crate::error::{Error, ErrorKind, Result};
use crate::fabric::Endpoint;

/// How many domains are opened ahead of need, where none may be opened later.
pub(super) const RESERVE: usize = 8;

pub(super) struct Domains {
    /// By [`Endpoint`], for those that have a domain to themselves.
    own: [Option<Domain>; 3],
    /// What those are opened from. `None` if the main domain serves every endpoint.
    offers: Option<[Offer; 3]>,
    /// Replacements for the outbound endpoint's domain, if [`Offer::domains_call_accelerator`].
    /// Every other domain is then used again.
    reserve: Option<Vec<Domain>>,
    /// Serves the control endpoint.
    main: Domain,
}

impl Domains {
    pub(super) fn open(offer: &Offer) -> Result<Self> {
        let offers = offer.has_domain_per_endpoint().then(|| Endpoint::ALL.map(|it| offer.sized_for(Some(it))));
        let (mut own, mut reserve) = <([Option<Domain>; 3], _)>::default();
        if let Some(offers) = offers.as_ref().filter(|_| offer.domains_call_accelerator()) {
            for (domain, offer) in own.iter_mut().zip(offers) {
                *domain = Some(Domain::open(offer)?);
            }
            let outbound = &offers[Endpoint::Outbound as usize];
            let count = if offer.domain_lists_work() { RESERVE } else { 0 };
            reserve = Some((0..count).map(|_| Domain::open(outbound)).collect::<Result<_>>()?);
        }
        Ok(Self { own, offers, reserve, main: Domain::open(&offer.sized_for(None))? })
    }

    /// Whether each endpoint has its own.
    pub(super) fn are_separate(&self) -> bool {
        self.offers.is_some()
    }

    /// Whether a domain serves the endpoint that replaces its own.
    pub(super) fn are_used_again(&self) -> bool {
        self.reserve.is_some()
    }

    pub(super) fn has_own(&self, endpoint: Endpoint) -> bool {
        self.own[endpoint as usize].is_some()
    }

    pub(super) fn main(&self) -> &Domain {
        &self.main
    }

    /// The domain of an endpoint that is open. `None` is the control endpoint.
    #[inline]
    pub(super) fn of(&mut self, endpoint: Option<Endpoint>) -> &mut Domain {
        endpoint.and_then(|endpoint| self.own[endpoint as usize].as_mut()).unwrap_or(&mut self.main)
    }

    /// What the next domain of `endpoint` is opened from, if it gets a new one each time.
    pub(super) fn offer_for_new(&self, endpoint: Endpoint) -> Option<&Offer> {
        self.offers.as_ref().filter(|_| self.reserve.is_none()).map(|offers| &offers[endpoint as usize])
    }

    pub(super) fn adopt(&mut self, endpoint: Endpoint, domain: Domain) {
        self.own[endpoint as usize] = Some(domain);
    }

    /// The domain in which `endpoint` is to be opened.
    pub(super) fn serving(&mut self, endpoint: Endpoint) -> Result<&mut Domain> {
        if let (Some(offers), own @ None) = (&self.offers, &mut self.own[endpoint as usize]) {
            *own = Some(match &mut self.reserve {
                Some(reserve) => reserve.pop().ok_or_else(reserve_used_up)?,
                None => Domain::open(&offers[endpoint as usize])?,
            });
        }
        Ok(self.of(Some(endpoint)))
    }

    /// Gives up the domain of an endpoint that is closing, unless it serves others or is to be used again.
    /// `mid_send` says that the provider's software was in the middle of sending user memory.
    pub(super) fn retire(&mut self, endpoint: Endpoint, mid_send: bool) -> Option<Domain> {
        self.own[endpoint as usize].take_if(|it| self.reserve.is_none() || mid_send && it.offer.domain_lists_work())
    }
}

fn reserve_used_up() -> Error {
    let message = format!(
        "with an accelerator in use, efa of libfabric 1.22 survives only {RESERVE} interrupted sends on a rail; \
         upgrade to libfabric 2"
    );
    Error::new(ErrorKind::Limit, message)
}
