//! An operator's orders to a job, and the coordinator's answers.

use std::collections::BTreeMap;
use std::fmt;

use musterpoint_util::{Printable, cut};
use serde::{Deserialize, Serialize};

use super::{Outcome, RoundId};
use crate::wire::MAX_TEXT_LEN;

/// The most text in the list of drained hosts, which each announcement carries.
const MAX_DRAINS_LEN: usize = 16 << 10;

/// Who has given an order, in its own words.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Operator(String);

/// An order for one job.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Steer {
    /// Its name. Without one, the coordinator must have only one job with nodes.
    pub job: Option<String>,
    /// Who gives it.
    pub by: Operator,
    /// What is to be done.
    pub order: Order,
}

/// What a job is to do. Each may be given again, as to the next coordinator.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub enum Order {
    /// End, with every node.
    Stop,
    /// End this round, or else the newest, and start another.
    Restart(Option<RoundId>),
    /// Give this host's nodes no rank.
    Drain {
        /// Its name, in any case, with or without its domain.
        host: String,
        /// Whether the job may fall below its minimum for that.
        is_forced: bool,
    },
    /// Let this host's nodes have a rank again.
    Undrain(String),
}

/// From the coordinator to an operator.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub enum Answer {
    /// The order is taken, and another answer follows. If that is lost, this is the order to repeat.
    Taken(Box<Steer>),
    /// It has had its effect on the job with this name.
    Done(String, Effect),
    /// It has not had its effect.
    Declined(Objection),
}

/// What an order has done.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub enum Effect {
    /// Every worker has ended, and every node has been told.
    Stopped,
    /// There was nothing left to stop. A job whose nodes have all left has no outcome.
    HadEnded(Option<Outcome>),
    /// This round has begun, with so many nodes.
    Restarted(u64, usize),
    /// This host has no worker any more. With the round that runs without it, if one does.
    Drained(String, Option<(u64, usize)>),
    /// This host is not kept out. With whether it was.
    Undrained(String, bool),
}

/// Why an order is not carried out.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize, thiserror::Error)]
#[expect(missing_docs, reason = "the messages say it")]
pub enum Objection {
    #[error("there is no such job; {}", .0.described("job"))]
    NoSuchJob(Names),
    #[error("name the job; {}", .0.described("job"))]
    WhichJob(Names),
    #[error("there is no such host; {}", .0.described("host"))]
    NoSuchHost(Names),
    #[error("that may be any of several hosts; {}", .0.described("host"))]
    WhichHost(Names),
    #[error(
        "that would leave {left} of the {min} nodes that the job needs, so it would wait for more"
    )]
    BelowMinimum { left: usize, min: usize },
    #[error("the job has ended{}", .0.as_ref().map_or(String::new(), |outcome| format!(": {outcome}")))]
    Ended(Option<Outcome>),
    #[error(
        "the coordinator hears from none of its members, which are dead or cut off from it; the \
         order holds for those that come back"
    )]
    OutOfTouch,
    #[error("the drain was undone before it had its effect")]
    Undone,
    #[error("there are too many drained hosts, or orders under way")]
    TooMany,
}

/// The first few of some names.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Names {
    first: Vec<String>,
    has_more: bool,
}

/// The hosts that operators have drained. Every node keeps a copy, for the next coordinator.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Drains {
    /// Rises with each change.
    pub(crate) version: u64,
    pub(crate) hosts: BTreeMap<String, Operator>,
}

impl Operator {
    const MAX_LEN: usize = 160;

    /// Such as `ada@login-1`.
    pub fn new(text: &str) -> Self {
        Self(cut(text, Self::MAX_LEN))
    }

    pub(super) fn is_valid(&self) -> bool {
        self.len() <= Self::MAX_LEN
    }

    pub(crate) fn len(&self) -> usize {
        self.0.len()
    }
}

impl fmt::Display for Operator {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        Printable(self.0.as_bytes()).fmt(f)
    }
}

impl Steer {
    pub(super) fn is_valid(&self) -> bool {
        let host = match &self.order {
            Order::Drain { host, .. } | Order::Undrain(host) => Some(host),
            Order::Stop | Order::Restart(_) => None,
        };
        self.by.is_valid() && self.job.iter().chain(host).all(|text| text.len() <= MAX_TEXT_LEN)
    }
}

impl fmt::Display for Effect {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let round = |number: u64, size: usize| {
            format!("round {number} runs on {size} node{}", if size == 1 { "" } else { "s" })
        };
        match self {
            Self::Stopped => write!(f, "stopped"),
            Self::HadEnded(Some(outcome)) => write!(f, "had ended already: {outcome}"),
            Self::HadEnded(None) => write!(f, "had ended already: its nodes have all left"),
            Self::Restarted(number, size) => write!(f, "restarted: {}", round(*number, *size)),
            Self::Drained(host, next) => {
                write!(f, "{} is drained; ", Printable(host.as_bytes()))?;
                match next {
                    Some((number, size)) => write!(f, "{} without it", round(*number, *size)),
                    None => write!(f, "the job waits for more nodes"),
                }
            }
            Self::Undrained(host, true) => {
                write!(f, "{} may have a rank again", Printable(host.as_bytes()))
            }
            Self::Undrained(host, false) => {
                write!(f, "{} was not kept out", Printable(host.as_bytes()))
            }
        }
    }
}

impl Names {
    const SHOWN: usize = 20;

    fn described(&self, noun: &str) -> String {
        let quoted = self.first.iter().map(|name| format!("\"{}\"", Printable(name.as_bytes())));
        let (list, more) =
            (Vec::from_iter(quoted).join(", "), if self.has_more { " and more" } else { "" });
        match self.first.len() {
            0 => format!("no {noun} is there"),
            1 => format!("the only {noun} is {list}"),
            _ => format!("the {noun}s are {list}{more}"),
        }
    }
}

impl<T: AsRef<str>> FromIterator<T> for Names {
    fn from_iter<I: IntoIterator<Item = T>>(names: I) -> Self {
        let mut names = names.into_iter().map(|name| name.as_ref().to_owned());
        let first = names.by_ref().take(Self::SHOWN).collect();
        Self { first, has_more: names.next().is_some() }
    }
}

impl Drains {
    /// A copy with a higher version, to be changed.
    pub(crate) fn next_version(&self) -> Self {
        Self { version: self.version.saturating_add(1), hosts: self.hosts.clone() }
    }

    pub(crate) fn text_len(&self) -> usize {
        self.hosts.iter().map(|(host, by)| 2 + host.len() + by.len()).sum()
    }

    pub(crate) fn is_valid(&self) -> bool {
        self.text_len() <= MAX_DRAINS_LEN
    }
}
