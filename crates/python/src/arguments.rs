//! Python's values as ours, with errors that say what is expected.

use std::time::Duration;

use musterpoint::acceptor::Cidr;
use musterpoint::socket::internal::{Url, destinations, host_and_port};
use musterpoint::store::internal::allowed_by_variable;
use musterpoint::{EndpointList, Security};
use pyo3::exceptions::{PyTypeError, PyValueError};
use pyo3::prelude::*;
use pyo3::types::{PyByteArray, PyBytes, PyMemoryView, PyString};

/// `bytes`, `bytearray` or `memoryview`.
pub(crate) struct Value(pub(crate) Vec<u8>);

/// The same, or a `str`.
pub(crate) struct Key(pub(crate) Vec<u8>);

/// Any iterable of keys, or a single one.
pub(crate) struct Keys(pub(crate) Vec<Vec<u8>>);

/// A number of seconds. `math.inf` is for ever.
#[derive(Clone, Copy)]
pub(crate) struct Seconds(pub(crate) Duration);

/// A rank or a size.
#[derive(Clone, Copy)]
pub(crate) struct Count(pub(crate) usize);

fn bytes_of(object: &Bound<'_, PyAny>) -> Option<PyResult<Vec<u8>>> {
    if let Ok(bytes) = object.cast::<PyBytes>() {
        Some(Ok(bytes.as_bytes().into()))
    } else if let Ok(array) = object.cast::<PyByteArray>() {
        Some(Ok(array.to_vec()))
    } else if object.is_instance_of::<PyMemoryView>() {
        Some(PyByteArray::from(object).map(|array| array.to_vec()))
    } else {
        None
    }
}

fn key_of(object: &Bound<'_, PyAny>) -> Option<PyResult<Vec<u8>>> {
    match object.cast::<PyString>() {
        Ok(text) => Some(text.to_cow().map(|text| text.into_owned().into_bytes())),
        Err(_) => bytes_of(object),
    }
}

fn wrong_type<T>(object: &Bound<'_, PyAny>, expected: &str) -> PyResult<T> {
    Err(PyTypeError::new_err(format!("{expected}, not {}", object.get_type().name()?)))
}

impl FromPyObject<'_, '_> for Value {
    type Error = PyErr;

    fn extract(object: Borrowed<'_, '_, PyAny>) -> PyResult<Self> {
        bytes_of(&object).unwrap_or_else(|| wrong_type(&object, "a value must be bytes")).map(Self)
    }
}

impl FromPyObject<'_, '_> for Key {
    type Error = PyErr;

    fn extract(object: Borrowed<'_, '_, PyAny>) -> PyResult<Self> {
        let key = key_of(&object);
        key.unwrap_or_else(|| wrong_type(&object, "a key must be str or bytes")).map(Self)
    }
}

impl FromPyObject<'_, '_> for Keys {
    type Error = PyErr;

    fn extract(object: Borrowed<'_, '_, PyAny>) -> PyResult<Self> {
        let keys = match key_of(&object) {
            Some(only) => vec![only?],
            None => (object.try_iter()?.map(|key| Ok(key?.extract::<Key>()?.0)))
                .collect::<PyResult<_>>()?,
        };
        Ok(Self(keys))
    }
}

impl FromPyObject<'_, '_> for Seconds {
    type Error = PyErr;

    fn extract(object: Borrowed<'_, '_, PyAny>) -> PyResult<Self> {
        match object.extract::<f64>() {
            Ok(seconds) if seconds >= 0.0 => {
                Ok(Self(Duration::try_from_secs_f64(seconds).unwrap_or(Duration::MAX)))
            }
            Ok(seconds) => Err(invalid(format!("a time must be 0 s or more, not {seconds}"))),
            // PyTorch's users are used to giving a `timedelta`.
            Err(_) => match object.extract() {
                Ok(duration) => Ok(Self(duration)),
                Err(_) => wrong_type(&object, "a time must be a number of seconds"),
            },
        }
    }
}

impl FromPyObject<'_, '_> for Count {
    type Error = PyErr;

    fn extract(object: Borrowed<'_, '_, PyAny>) -> PyResult<Self> {
        let number: i64 = object.extract()?;
        let negative = |_| invalid(format!("a rank or a count cannot be {number}"));
        number.try_into().map(Self).map_err(negative)
    }
}

pub(crate) fn is_etcd(text: &str) -> bool {
    Url::is_meant(text, "etcd")
}

pub(crate) fn destination(text: &str) -> PyResult<EndpointList> {
    if is_etcd(text) {
        return Err(invalid("only a job or a registry can use etcd; give a store's own address"));
    }
    destinations(text).map_err(invalid)
}

/// With none, `MUSTERPOINT_ALLOW` is checked, and left to the store.
pub(crate) fn blocks(texts: &[String]) -> PyResult<Option<Vec<Cidr>>> {
    match texts {
        [] => allowed_by_variable().map(|_| None).map_err(invalid),
        _ => texts.iter().map(|text| text.parse().map(Some).map_err(invalid)).collect(),
    }
}

/// `MASTER_ADDR` and `MASTER_PORT` as one address.
#[pyfunction]
pub(crate) fn master(host: &str, port: Option<&str>) -> PyResult<String> {
    let master = host_and_port(host, port, 29500).map(|endpoint| endpoint.to_string());
    master.map_err(|error| invalid(format!("MASTER_ADDR and MASTER_PORT: {error}")))
}

/// From the variables that PyTorch and the command read.
pub(crate) fn security() -> PyResult<Security> {
    Security::from_env().map_err(invalid)
}

pub(crate) fn invalid(message: impl ToString) -> PyErr {
    PyValueError::new_err(message.to_string())
}
