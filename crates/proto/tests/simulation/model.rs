//! What the store should do, written as plainly as possible and sharing no code with it.

use std::collections::{BTreeMap, BTreeSet, VecDeque};

use crate::network::Speaks;

pub(crate) type Key = Vec<u8>;

#[derive(Debug, Clone)]
pub(crate) enum Op {
    Set(Key, Vec<u8>),
    CompareSet(Key, Vec<u8>, Vec<u8>),
    Get(Key),
    Add(Key, i64),
    Check(Vec<Key>),
    Wait(Vec<Key>, Option<u16>),
    NumKeys,
    Delete(Key),
    Append(Key, Vec<u8>),
    MultiGet(Vec<Key>),
    MultiSet(Vec<(Key, Vec<u8>)>),
    CancelWait,
    Push(Key, Vec<u8>),
    Pop(Key),
    QueueLen(Key),
    ListKeys,
    ListPrefix(Key),
    Barrier(Key, i64, Option<u16>),
    CancelTag(u16),
}

pub(crate) fn int(number: usize) -> Vec<u8> {
    (number as u64).to_le_bytes().into()
}

pub(crate) fn field(bytes: &[u8]) -> Vec<u8> {
    [&int(bytes.len()), bytes].concat()
}

impl Op {
    pub(crate) fn encode(&self) -> Vec<u8> {
        let list = |keys: &[Key]| {
            [int(keys.len())].into_iter().chain(keys.iter().map(|k| field(k))).collect()
        };
        let (opcode, parts): (u8, Vec<Vec<u8>>) = match self {
            Self::Set(key, value) => (1, vec![field(key), field(value)]),
            Self::CompareSet(key, old, new) => (2, vec![field(key), field(old), field(new)]),
            Self::Get(key) => (3, vec![field(key)]),
            Self::Add(key, amount) => (4, vec![field(key), amount.to_le_bytes().into()]),
            Self::Check(keys) => (5, list(keys)),
            Self::Wait(keys, _) => (6, list(keys)),
            Self::NumKeys => (7, vec![]),
            Self::Delete(key) => (8, vec![field(key)]),
            Self::Append(key, value) => (9, vec![field(key), field(value)]),
            Self::MultiGet(keys) => (10, list(keys)),
            Self::MultiSet(pairs) => {
                let fields = pairs.iter().flat_map(|(key, value)| [field(key), field(value)]);
                (11, [int(pairs.len())].into_iter().chain(fields).collect())
            }
            Self::CancelWait => (12, vec![]),
            Self::Push(key, value) => (14, vec![field(key), field(value)]),
            Self::Pop(key) => (15, vec![field(key)]),
            Self::QueueLen(key) => (16, vec![field(key)]),
            Self::ListKeys => (17, vec![]),
            Self::ListPrefix(prefix) => (137, vec![field(prefix)]),
            Self::Barrier(key, size, _) => (18, vec![field(key), size.to_le_bytes().into()]),
            Self::CancelTag(tag) => (132, vec![tag.to_le_bytes().into()]),
        };
        let start = match self {
            Self::Wait(_, Some(tag)) | Self::Barrier(_, _, Some(tag)) => {
                [&[131][..], &tag.to_le_bytes(), &[opcode]].concat()
            }
            _ => vec![opcode],
        };
        [start, parts.concat()].concat()
    }
}

/// A reply. Keys may be listed in any order.
#[derive(Debug)]
pub(crate) enum Reply {
    Bytes(Vec<u8>),
    Keys(BTreeSet<Key>),
}

#[derive(Debug)]
pub(crate) struct Wait {
    pub(crate) client: usize,
    tag: Option<u16>,
    pub(crate) unseen: BTreeSet<Key>,
    /// Whether it stands in a barrier's count.
    is_counted: bool,
}

#[derive(Debug, Default)]
pub(crate) struct Model {
    pub(crate) values: BTreeMap<Key, Vec<u8>>,
    pub(crate) queues: BTreeMap<Key, VecDeque<Vec<u8>>>,
    pub(crate) waits: Vec<Wait>,
    pub(crate) replies: BTreeMap<usize, VecDeque<Reply>>,
}

impl Model {
    /// Gives `false` if the request closes the connection.
    pub(crate) fn apply(&mut self, client: usize, speaks: Speaks, op: &Op) -> bool {
        let applied =
            |rest: Vec<u8>| [&[0][..usize::from(speaks == Speaks::Native)], &rest].concat();
        let (mut written, mut count) = (Vec::new(), usize::MAX);
        let reply = match op.clone() {
            Op::Set(key, value) => {
                return self.apply(client, speaks, &Op::MultiSet(vec![(key, value)]));
            }
            Op::MultiSet(pairs) => {
                written.extend(pairs.iter().map(|(key, _)| key.clone()));
                self.values.extend(pairs);
                Some(applied(vec![]))
            }
            Op::CompareSet(key, expected, desired) => {
                if self.get(&key) == expected {
                    self.values.insert(key.clone(), desired);
                    written.push(key.clone());
                }
                Some(applied(field(self.values.get(&key).unwrap_or(&expected))))
            }
            Op::Append(key, more) => {
                self.values.entry(key.clone()).or_default().extend(more);
                written.push(key);
                Some(applied(vec![]))
            }
            Op::Add(key, amount) => self.add(&key, amount).map(|total| {
                written.push(key);
                applied(total.to_le_bytes().into())
            }),
            Op::Delete(key) => {
                self.waits
                    .iter_mut()
                    .for_each(|wait| wait.is_counted &= !wait.unseen.contains(&key));
                Some(int(self.values.remove(&key).is_some().into()))
            }
            Op::Push(key, item) => {
                self.queues.entry(key.clone()).or_default().push_back(item);
                (written, count) = (vec![key], 1);
                Some(applied(vec![]))
            }
            Op::Pop(key) => Some(self.queues.remove(&key).map_or(int(0), |mut queue| {
                let reply = [int(queue.len()), field(&queue.pop_front().unwrap())].concat();
                self.queues.extend((!queue.is_empty()).then_some((key, queue)));
                reply
            })),
            Op::QueueLen(key) => Some(int(self.queues.get(&key).map_or(0, VecDeque::len))),
            Op::Get(key) => Some(field(self.get(&key))),
            Op::MultiGet(keys) => {
                Some(keys.iter().map(|key| field(self.get(key))).collect::<Vec<_>>().concat())
            }
            Op::Check(keys) => Some(vec![(!keys.iter().all(|key| self.has(key))).into()]),
            Op::NumKeys => Some(int(self.values.len())),
            Op::ListKeys => {
                let keys = Reply::Keys(self.values.keys().cloned().collect());
                self.replies.entry(client).or_default().push_back(keys);
                Some(vec![])
            }
            Op::ListPrefix(prefix) => {
                let keys = self.values.keys().filter(|key| key.starts_with(&prefix)).cloned();
                self.replies.entry(client).or_default().push_back(Reply::Keys(keys.collect()));
                Some(vec![])
            }
            Op::Wait(keys, tag) => {
                let unseen: BTreeSet<_> = keys.into_iter().filter(|key| !self.has(key)).collect();
                Some(self.park(Wait { client, tag, unseen, is_counted: false }))
            }
            Op::Barrier(key, size, tag) => match self.add(&key, 1) {
                Some(arrived) if arrived < size => {
                    Some(self.park(Wait { client, tag, unseen: [key].into(), is_counted: true }))
                }
                Some(_) => {
                    written.push(key);
                    Some(verdict(tag, [0, 0]))
                }
                None => tag.map(|_| verdict(tag, [2, 2])),
            },
            Op::CancelWait => {
                self.cancel(|wait| wait.client == client);
                Some(vec![1])
            }
            Op::CancelTag(tag) => {
                let found = self.cancel(|wait| (wait.client, wait.tag) == (client, Some(tag)));
                Some(if found { verdict(Some(tag), [1, 0]) } else { vec![] })
            }
        };
        if reply.is_none() && speaks == Speaks::PyTorch {
            return false;
        }
        self.reply(client, reply.unwrap_or(vec![2, 2]));
        written.iter().for_each(|key| self.show(key, count));
        true
    }

    pub(crate) fn cancel(&mut self, is_meant: impl Fn(&Wait) -> bool) -> bool {
        let cancelled: Vec<_> = self.waits.extract_if(.., |wait| is_meant(wait)).collect();
        for wait in cancelled.iter().filter(|wait| wait.is_counted) {
            self.add(wait.unseen.first().unwrap(), -1);
        }
        !cancelled.is_empty()
    }

    /// Takes the replies that `client` is owed off `received`, as far as they are whole.
    pub(crate) fn check(&mut self, client: usize, received: &mut Vec<u8>) {
        let (replies, mut rest) = (self.replies.entry(client).or_default(), &received[..]);
        while let Some(reply) = replies.front() {
            let len = match reply {
                Reply::Bytes(bytes) => bytes.len(),
                Reply::Keys(keys) => 8 + keys.iter().map(|key| 8 + key.len()).sum::<usize>(),
            };
            let Some(mut got) = rest.split_off(..len) else { break };
            match replies.pop_front().unwrap() {
                Reply::Bytes(bytes) => {
                    assert!(got == bytes, "{:?}, not {:?}", start(got), start(&bytes))
                }
                Reply::Keys(mut keys) => {
                    assert_eq!(got.split_off(..8).unwrap(), int(keys.len()));
                    while let Some(len) = got.split_off(..8) {
                        let len = u64::from_le_bytes(len.try_into().unwrap()) as usize;
                        assert!(keys.remove(got.split_off(..len).unwrap()), "a key too many");
                    }
                }
            }
        }
        assert!(rest.is_empty() || !replies.is_empty(), "nobody asked for {:?}", start(rest));
        received.drain(..received.len() - rest.len());
    }

    fn reply(&mut self, client: usize, bytes: Vec<u8>) {
        self.replies.entry(client).or_default().push_back(Reply::Bytes(bytes));
    }

    fn get(&self, key: &Key) -> &[u8] {
        self.values.get(key).map_or(&[], |value| value)
    }

    fn has(&self, key: &Key) -> bool {
        self.values.contains_key(key) || self.queues.contains_key(key)
    }

    fn add(&mut self, key: &Key, amount: i64) -> Option<i64> {
        let text = self.values.get(key).map_or(&b"0"[..], |text| text.trim_ascii_start());
        let sign = usize::from(text.starts_with(b"-") || text.starts_with(b"+"));
        let digits = text[sign..].iter().take_while(|byte| byte.is_ascii_digit()).count();
        let before: i64 = str::from_utf8(&text[..sign + digits]).ok()?.parse().ok()?;
        self.values.insert(key.clone(), before.wrapping_add(amount).to_string().into());
        Some(before.wrapping_add(amount))
    }

    fn park(&mut self, wait: Wait) -> Vec<u8> {
        if wait.unseen.is_empty() {
            return verdict(wait.tag, [0, 0]);
        }
        self.waits.push(wait);
        vec![]
    }

    fn show(&mut self, key: &Key, count: usize) {
        let waiting = self.waits.iter_mut().filter(|wait| wait.unseen.contains(key));
        waiting.take(count).for_each(|wait| _ = wait.unseen.remove(key));
        for wait in self.waits.extract_if(.., |wait| wait.unseen.is_empty()).collect::<Vec<_>>() {
            self.reply(wait.client, verdict(wait.tag, [0, 0]));
        }
    }
}

fn verdict(tag: Option<u16>, verdict: [u8; 2]) -> Vec<u8> {
    tag.map_or(vec![verdict[0]], |tag| [tag.to_le_bytes(), verdict].concat())
}

fn start(bytes: &[u8]) -> &[u8] {
    &bytes[..bytes.len().min(40)]
}
