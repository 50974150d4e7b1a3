//! A whole job in one process.

use std::sync::Arc;

use crate::{Bootstrap, Config, Result, Transport};

/// Opens a job of `N` connected ranks in this process, with the backend that `config` names.
pub fn open_ranks<const N: usize>(config: &Config) -> Result<[Arc<dyn Transport>; N]> {
    let open = |rank| crate::open(config.clone(), Bootstrap::manual_in_job(rank, N as u32));
    let ranks = (0..N as u32).map(open).collect::<Result<Vec<_>>>()?;
    for from in &ranks {
        for to in ranks.iter().filter(|to| to.rank() != from.rank()) {
            from.connect(to.rank(), &to.address())?;
        }
    }
    Ok(std::array::from_fn(|rank| ranks[rank].clone()))
}
