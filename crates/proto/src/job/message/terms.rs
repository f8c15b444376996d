//! What the nodes of one job must agree on.

use std::fmt;
use std::time::Duration;

use musterpoint_util::Printable;
use serde::{Deserialize, Serialize};
use sha2::{Digest, Sha256};

use super::{NodeCount, Policy};
use crate::wire::MAX_TEXT_LEN;

/// The settings that count for the whole job.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Terms {
    /// How many nodes a round has.
    pub nodes: NodeCount,
    /// How many failures are followed by another round.
    pub max_restarts: u32,
    /// How long nobody must have arrived before a round forms below the maximum.
    pub settle: Duration,
    /// How long a node may be out of reach.
    pub silence: Duration,
    /// What the job does about trouble.
    pub policy: Policy,
    /// Whether the nodes run workers on the round's lease, so that the next round has to wait for that.
    pub has_workers: bool,
    /// What tells the job from others, if nobody has named it.
    pub unnamed: Option<Fingerprint>,
}

/// What a node of a job with no name runs.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Fingerprint {
    script: String,
    /// A digest, since they may be long or secret.
    arguments: [u8; 32],
    /// Nodes that state their ranks often have arguments of their own.
    states_rank: bool,
    /// `None` at a coordinator that knows all its clients to have one owner.
    user: Option<String>,
}

/// Stands for a launcher's script and its arguments.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub struct CommandDigest([u8; 8]);

/// The first thing that two nodes disagree on. Each pair has the newcomer's value first.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[expect(missing_docs, reason = "the messages say it")]
pub enum Difference {
    Launcher,
    /// With whether the newcomer is the one that has named its job.
    Named(bool),
    User([String; 2]),
    Script([String; 2]),
    Arguments,
    NodeCount([NodeCount; 2]),
    Restarts([u32; 2]),
    Settle([Duration; 2]),
    Silence([Duration; 2]),
    /// A flag of the [`Policy`], with its value.
    Flag([String; 2]),
}

impl Terms {
    pub(crate) fn is_valid(&self) -> bool {
        self.unnamed.as_ref().is_none_or(|own| own.text_len() <= 2 * MAX_TEXT_LEN)
            && self.policy.text_len() <= 2 * Policy::MAX_PATTERN_LEN
    }

    pub(crate) fn text_len(&self) -> usize {
        self.unnamed.as_ref().map_or(0, Fingerprint::text_len) + self.policy.text_len()
    }

    pub(super) fn forget_user(&mut self) {
        if let Some(own) = &mut self.unnamed {
            own.user = None;
        }
    }

    /// Why a newcomer with these terms cannot be in a job that has the `other`.
    pub(crate) fn difference(&self, other: &Self) -> Option<Difference> {
        let identity = match (&self.unnamed, &other.unnamed) {
            (Some(own), Some(other)) => own.difference(other),
            (None, None) => None,
            (own, _) => Some(Difference::Named(own.is_none())),
        };
        (pair(self.has_workers, other.has_workers).map(|_| Difference::Launcher))
            .or(identity)
            .or(pair(self.nodes, other.nodes).map(Difference::NodeCount))
            .or(pair(self.max_restarts, other.max_restarts).map(Difference::Restarts))
            .or(pair(self.settle, other.settle).map(Difference::Settle))
            .or(pair(self.silence, other.silence).map(Difference::Silence))
            .or_else(|| {
                let mut flags = self.policy.flags().into_iter().zip(other.policy.flags());
                flags.find_map(|(own, other)| pair(own, other)).map(Difference::Flag)
            })
    }
}

impl Fingerprint {
    /// `script` is a file's name, without its folder.
    pub fn new<'a>(
        user: &str,
        script: &str,
        arguments: impl IntoIterator<Item = &'a [u8]>,
        states_rank: bool,
    ) -> Self {
        let cut = |text: &str| text[..text.floor_char_boundary(MAX_TEXT_LEN)].to_owned();
        let arguments = digest_of(arguments);
        Self { script: cut(script), arguments, states_rank, user: Some(cut(user)) }
    }

    fn text_len(&self) -> usize {
        self.script.len() + self.user.as_ref().map_or(0, String::len)
    }

    fn difference(&self, other: &Self) -> Option<Difference> {
        let users = self.user.clone().zip(other.user.clone());
        let compares_arguments = !(self.states_rank && other.states_rank);
        (users.and_then(|(own, other)| pair(own, other)).map(Difference::User))
            .or(pair(self.script.clone(), other.script.clone()).map(Difference::Script))
            .or((compares_arguments && self.arguments != other.arguments)
                .then_some(Difference::Arguments))
    }
}

impl CommandDigest {
    /// `script` is a file's name, without its folder.
    pub fn new<'a>(script: &'a str, arguments: impl IntoIterator<Item = &'a [u8]>) -> Self {
        let digest = digest_of([script.as_bytes()].into_iter().chain(arguments));
        Self(std::array::from_fn(|at| digest[at]))
    }
}

fn digest_of<'a>(words: impl IntoIterator<Item = &'a [u8]>) -> [u8; 32] {
    // No word can hold a NUL.
    let add = |digest: Sha256, word| digest.chain_update(word).chain_update([0]);
    words.into_iter().fold(Sha256::new(), add).finalize().into()
}

/// Both, if they differ.
fn pair<T: PartialEq>(own: T, other: T) -> Option<[T; 2]> {
    (own != other).then_some([own, other])
}

impl Difference {
    /// A sentence about the newcomer, `own`, and a node of the job.
    pub(super) fn describe(&self, own: impl fmt::Display, other: impl fmt::Display) -> String {
        const NAME_IT: &str = "so they are taken for two jobs. Name yours, with --job (or torchrun's \
            --rdzv-id) on each of its nodes";

        let differ = |verb: &str, [first, second]: [String; 2]| {
            format!("this node ({own}) {verb} {first}, but another ({other}) {verb} {second}")
        };
        let strangers = |verb, texts: &[String; 2]| {
            let texts = texts.each_ref().map(|text| format!("\"{}\"", Printable(text.as_bytes())));
            format!("{}, {NAME_IT}", differ(verb, texts))
        };
        let same = |flags| format!("{}; give every node the same", differ("has", flags));
        let setting = |name: &str, values: [String; 2]| same(values.map(|v| format!("{name} {v}")));
        let time = |time: Duration| format!("{time:?}");
        match self {
            Self::Launcher => {
                format!("of this node ({own}) and another ({other}), only one is a launcher")
            }
            Self::Named(true) => {
                format!(
                    "another node ({other}) has named no job, and so has this name by default; choose another"
                )
            }
            Self::Named(false) => {
                format!(
                    "this node ({own}) has named no job, and another ({other}) has chosen the default's name, {NAME_IT}"
                )
            }
            Self::User(users) => strangers("belongs to", users),
            Self::Script(scripts) => strangers("runs", scripts),
            Self::Arguments => {
                format!(
                    "this node ({own}) and another ({other}) give their script different arguments, {NAME_IT}"
                )
            }
            Self::NodeCount([claimed, actual]) => format!(
                "this node ({own}) says that the job has {claimed} nodes, but another ({other}) says {actual}"
            ),
            Self::Restarts(counts) => {
                let count =
                    |count| if count == u32::MAX { "unlimited".into() } else { format!("{count}") };
                setting("--restarts", counts.map(count))
            }
            Self::Settle(times) => setting("--settle", times.map(time)),
            Self::Silence(times) => setting("--silence", times.map(time)),
            Self::Flag(flags) => {
                same(flags.each_ref().map(|f| Printable(f.as_bytes()).to_string()))
            }
        }
    }
}
