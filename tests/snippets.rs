//! Compiles the Rust in the README and the manual, as documentation tests.

#![cfg_attr(doctest, doc = include_str!("../README.md"))]
#![cfg_attr(doctest, doc = include_str!("../docs/calls.md"))]
#![cfg_attr(doctest, doc = include_str!("../docs/connections.md"))]
#![cfg_attr(doctest, doc = include_str!("../docs/discovery.md"))]
#![cfg_attr(doctest, doc = include_str!("../docs/jobs.md"))]
#![cfg_attr(doctest, doc = include_str!("../docs/operating.md"))]
#![cfg_attr(all(doctest, unix), doc = include_str!("../docs/production.md"))]
#![cfg_attr(doctest, doc = include_str!("../docs/rendezvous.md"))]
#![cfg_attr(doctest, doc = include_str!("../docs/services.md"))]
#![cfg_attr(doctest, doc = include_str!("../docs/store.md"))]
#![cfg_attr(doctest, doc = include_str!("../docs/testing.md"))]
