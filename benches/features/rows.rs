//! The first quarter of each row of a matrix, as one request into a buffer of the reader's.

use std::time::Instant;

use batch_transport::{Request, Selection};
use serde_json::{Value, json};

use crate::OWNER;
use crate::content::Content;
use crate::speed::{micros_since, percentile};
use crate::team::Team;
use crate::terminal::Result;

const ROWS: usize = 4096;
/// The matrices of which each row gives 64 and 512 bytes.
pub const SIZES: [usize; 2] = [ROWS * 64 * 4, ROWS * 512 * 4];

fn median_time(team: &Team, key: u64, length: usize, selection: &Selection) -> Result<f64> {
    let (mut buffer, mut times) = (team.transport.allocate(ROWS * length)?, Vec::new());
    for _ in 0..400 {
        buffer.iter_mut().step_by(4096).for_each(|byte| *byte = !*byte);
        let start = Instant::now();
        let request = Request::new(OWNER, key).select(selection.clone());
        buffer = team.transport.fetch_into(request, buffer).wait()?.buffer;
        times.push(micros_since(start));
        for (row, bytes) in buffer.chunks(length).enumerate() {
            Content::numbered(key).starting_at(row * length * 4).verify(bytes, length)?;
        }
    }
    Ok(percentile(50, times.split_off(100)))
}

pub fn rows(team: &Team, sizes: &[usize]) -> Result<Value> {
    let mut result = json!({ "rows": ROWS });
    for (key, &size) in (0..).zip(sizes) {
        let (stride, count) = ((size / ROWS) as u64, ROWS as u64);
        let length = stride / 4;
        let strided = Selection::strided(0, length, stride, count);
        let listed = Selection::ranges((0..count).map(|row| row * stride..row * stride + length));
        for (name, selection) in [("strided", strided), ("listed", listed)] {
            let time = median_time(team, key, length as usize, &selection)?;
            result[format!("{name}_{length}_us")] = json!(time);
        }
    }
    Ok(result)
}
