//! Reading and writing keys.

use bytes::{Buf, Bytes};
use musterpoint_proto::kv::reply::{Shape, Values};
use musterpoint_proto::wire::{Fields, YES, op};

use super::Client;
use super::features::Feature;
use crate::error::{Cause, Error};

/// Each of these is [cancel safe and has a deadline](Self#deadlines-and-cancel-safety).
impl Client {
    /// Stores `value` under `key`.
    pub async fn set(&self, key: impl AsRef<[u8]>, value: impl AsRef<[u8]>) -> Result<(), Error> {
        let request = self.keyed(op::SET, key.as_ref(), &[value.as_ref()])?;
        self.timed(self.write(request, Shape::fixed(0))).await.map(drop)
    }

    /// Stores every pair. Our server applies all of them at once, or none.
    pub async fn multi_set(
        &self,
        pairs: impl IntoIterator<Item = (impl AsRef<[u8]>, impl AsRef<[u8]>)>,
    ) -> Result<(), Error> {
        let request = self.listed(op::MULTI_SET, pairs.into_iter().map(|(k, v)| (k, Some(v))))?;
        self.timed(self.write(request, Shape::fixed(0))).await.map(drop)
    }

    /// Adds `value` to the end of `key`'s value, and creates the key if need be.
    pub async fn append(
        &self,
        key: impl AsRef<[u8]>,
        value: impl AsRef<[u8]>,
    ) -> Result<(), Error> {
        let request = self.keyed(op::APPEND, key.as_ref(), &[value.as_ref()])?;
        self.timed(self.write(request, Shape::fixed(0))).await.map(drop)
    }

    /// Adds to a counter, which starts at 0 and reads as decimal text, and gives the new total.
    ///
    /// # Errors
    ///
    /// [`Refused`](crate::ErrorKind::Refused) if the value is not a number. PyTorch's server closes
    /// the connection instead.
    pub async fn add(&self, key: impl AsRef<[u8]>, amount: i64) -> Result<i64, Error> {
        self.timed(self.add_untimed(key.as_ref(), amount)).await
    }

    /// Stores `desired` if the value is `expected`, and gives the value that is stored afterwards.
    ///
    /// An absent key counts as empty, both for `expected` and in the result.
    ///
    /// ```no_run
    /// # async fn run(store: musterpoint_store::Client) -> std::io::Result<()> {
    /// let is_leader = store.compare_set("leader", "", "node-3").await? == "node-3";
    /// # Ok(())
    /// # }
    /// ```
    pub async fn compare_set(
        &self,
        key: impl AsRef<[u8]>,
        expected: impl AsRef<[u8]>,
        desired: impl AsRef<[u8]>,
    ) -> Result<Bytes, Error> {
        let (key, expected, desired) = (key.as_ref(), expected.as_ref(), desired.as_ref());
        // For a key that stays absent, the server answers with `expected`. That tells it from one
        // that was set, unless the two values are the same, and then there is nothing to write.
        if expected == desired && !expected.is_empty() {
            return Ok(self.try_get(key).await?.unwrap_or_default());
        }
        let request = self.keyed(op::COMPARE_SET, key, &[expected, desired])?;
        let value = self.timed(self.write(request, ONE_VALUE)).await?.slice(8..);
        Ok(if value == expected { Bytes::new() } else { value })
    }

    /// Removes `key`, and tells whether it was there.
    pub async fn delete(&self, key: impl AsRef<[u8]>) -> Result<bool, Error> {
        let request = self.keyed(op::DELETE_KEY, key.as_ref(), &[])?;
        Ok(self.timed(self.call(request, Shape::fixed(8))).await?.get_i64_le() != 0)
    }

    /// Gives the value of `key`, waiting until there is one.
    pub async fn get(&self, key: impl AsRef<[u8]>) -> Result<Bytes, Error> {
        let (key, deadline) = (key.as_ref(), self.deadline());
        match self.with_grace(deadline, self.fetch(key)).await? {
            Some(value) => Ok(value),
            // Boxed so that the usual call, which finds its key, is a small future.
            None => Ok(Box::pin(self.await_values(&[key], deadline)).await?.swap_remove(0)),
        }
    }

    /// Gives the value of `key` if there is one now.
    pub async fn try_get(&self, key: impl AsRef<[u8]>) -> Result<Option<Bytes>, Error> {
        self.timed(self.fetch(key.as_ref())).await
    }

    /// Gives the values of `keys` in order, waiting until all are there.
    pub async fn multi_get(
        &self,
        keys: impl IntoIterator<Item = impl AsRef<[u8]>>,
    ) -> Result<Vec<Bytes>, Error> {
        let (keys, deadline) = (owned(keys), self.deadline());
        match self.with_grace(deadline, self.fetch_if_all_present(&keys)).await? {
            Some(values) => Ok(values),
            None => Ok(self.await_values(&keys, deadline).await?),
        }
    }

    /// Whether all of `keys` are there now. A queue that holds something counts.
    pub async fn check(
        &self,
        keys: impl IntoIterator<Item = impl AsRef<[u8]>>,
    ) -> Result<bool, Error> {
        self.timed(self.check_untimed(&owned(keys))).await
    }

    /// The number of keys in the whole store, whatever this client's prefix.
    pub async fn num_keys(&self) -> Result<u64, Error> {
        Ok(self.timed(self.call(vec![op::NUM_KEYS], Shape::fixed(8))).await?.get_u64_le())
    }

    /// The keys under this client's prefix, without it, in sorted order.
    ///
    /// # Errors
    ///
    /// [`Unsupported`](crate::ErrorKind::Unsupported) on a PyTorch server older than 2.10.
    pub async fn list_keys(&self) -> Result<Vec<Bytes>, Error> {
        self.list_keys_with_prefix([]).await
    }

    /// Like [`list_keys`](Self::list_keys), for those that begin with `prefix`, which stays on them.
    ///
    /// On our server, the cost follows the answer, apart from a short time after its first such
    /// listing. PyTorch's sends every key.
    ///
    /// # Errors
    ///
    /// As for [`list_keys`](Self::list_keys).
    pub async fn list_keys_with_prefix(
        &self,
        prefix: impl AsRef<[u8]>,
    ) -> Result<Vec<Bytes>, Error> {
        let prefix = prefix.as_ref();
        // Every key begins with a slash, and listing them all needs no order at the server.
        let is_selective = self.shared.dialect.is_native && self.prefix.len() + prefix.len() > 1;
        let listing = async {
            self.require(Feature::ListKeys).await?;
            let request = if is_selective {
                self.keyed(op::LIST_PREFIX, prefix, &[])?
            } else {
                vec![op::LIST_KEYS]
            };
            self.call(request, Shape::values(Values::Counted)).await
        };
        let reply = self.timed(listing).await?;
        let ours = Fields(&reply[8..]).filter_map(|key| key.strip_prefix(&self.prefix[..]));
        let wanted = ours.filter(|key| key.starts_with(prefix));
        let mut keys: Vec<_> = wanted.map(|key| reply.slice_ref(key)).collect();
        keys.sort_unstable();
        Ok(keys)
    }

    pub(super) async fn add_untimed(&self, key: &[u8], amount: i64) -> Result<i64, Cause> {
        let mut request = self.keyed(op::ADD, key, &[])?;
        request.extend(amount.to_le_bytes());
        Ok(self.write(request, Shape::fixed(8)).await?.get_i64_le())
    }

    pub(super) async fn check_untimed(&self, keys: &[impl AsRef<[u8]>]) -> Result<bool, Cause> {
        Ok(self.call(self.key_list(op::CHECK, keys)?, Shape::fixed(1)).await?[0] == YES)
    }

    pub(super) async fn fetch(&self, key: &[u8]) -> Result<Option<Bytes>, Cause> {
        let mut value = self.call(self.keyed(op::GET, key, &[])?, ONE_VALUE).await?;
        value.advance(8);
        if !value.is_empty() {
            return Ok(Some(value));
        }
        Ok(Box::pin(self.fetch_if_all_present(&[key])).await?.and_then(|mut values| values.pop()))
    }

    /// An absent key reads as empty, so the read goes between two checks. With only one, another
    /// client could set or delete the key between the check and the read.
    pub(super) async fn fetch_if_all_present(
        &self,
        keys: &[impl AsRef<[u8]>],
    ) -> Result<Option<Vec<Bytes>>, Cause> {
        let check = self.key_list(op::CHECK, keys)?;
        let request = [&check[..], &[op::MULTI_GET], &check[1..], &check].concat();
        let shape = Shape { head: 1, tail: 1, ..Shape::values(Values::Exactly(keys.len())) };
        let reply = self.call(request, shape).await?;
        let [YES, values @ .., YES] = &reply[..] else { return Ok(None) };
        Ok(Some(Fields(values).map(|value| reply.slice_ref(value)).collect()))
    }
}

const ONE_VALUE: Shape = Shape::values(Values::Exactly(1));

pub(super) fn owned(keys: impl IntoIterator<Item = impl AsRef<[u8]>>) -> Vec<Bytes> {
    keys.into_iter().map(|key| Bytes::copy_from_slice(key.as_ref())).collect()
}
