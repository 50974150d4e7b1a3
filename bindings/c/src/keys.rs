//! The list of a rank's own keys.

use std::ptr;

use batch_transport::Key;

use crate::request::{bt_key, bt_key_int};
use crate::status::{bt_status, field, free, give};
use crate::transport::{bt_transport, inner};

/// The keys that a rank had at one moment. It may outlive its transport.
pub struct bt_key_list {
    keys: Vec<bt_key>,
    /// What the keys point to.
    _names: Vec<Vec<u8>>,
}

/// Adds to `names` what the result points to.
pub(crate) fn to_c(key: &Key, names: &mut Vec<Vec<u8>>) -> bt_key {
    match key {
        Key::Int(number) => bt_key_int(*number),
        Key::Name(name) => {
            names.push([&name[..], b"\0"].concat());
            bt_key { name: names[names.len() - 1].as_ptr().cast(), name_len: name.len(), number: 0 }
        }
    }
}

/// Gives the keys that this rank has published and not removed, in order: integers, then names.
#[unsafe(no_mangle)]
pub extern "C" fn bt_keys(
    transport: Option<&bt_transport>,
    out: Option<&mut *mut bt_key_list>,
) -> bt_status {
    give(out, || {
        let mut names = Vec::new();
        let keys = inner(transport)?.keys().iter().map(|key| to_c(key, &mut names)).collect();
        Ok(bt_key_list { keys, _names: names })
    })
}

/// The array of keys, valid until the list is freed. A zero byte follows each name. NULL for NULL.
#[unsafe(no_mangle)]
pub extern "C" fn bt_key_list_data(list: Option<&bt_key_list>) -> *const bt_key {
    field(list, ptr::null(), |list| list.keys.as_ptr())
}

/// How many keys there are. 0 for NULL.
#[unsafe(no_mangle)]
pub extern "C" fn bt_key_list_len(list: Option<&bt_key_list>) -> usize {
    field(list, 0, |list| list.keys.len())
}

/// Frees the list.
#[unsafe(no_mangle)]
pub extern "C" fn bt_key_list_free(list: Option<Box<bt_key_list>>) {
    free(list);
}
