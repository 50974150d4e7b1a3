//! Settings and bootstraps.

use std::ffi::{OsStr, c_char, c_int, c_void};
use std::os::unix::ffi::OsStrExt;

use batch_transport::{Bootstrap, Config, Result};

use crate::args::{required, string};
use crate::status::{bt_status, guard, invalid};
use crate::transport::bt_transport;

/// More than any rank contributes to a bootstrap.
const MAX_CONTRIBUTION: usize = 1 << 20;

/// Gathers `len` bytes from each rank into `all`, in rank order, as MPI_Allgather does. `len` is
/// the same on every rank. It returns 0 on success. It runs several times, on the thread that
/// opens, and sets its own time limit.
pub type bt_all_gather_fn = Option<
    unsafe extern "C" fn(
        context: *mut c_void,
        mine: *const c_void,
        all: *mut c_void,
        len: usize,
    ) -> c_int,
>;

/// Joins the job of `mpirun` (Open MPI) or `srun --mpi=pmix`. With no launcher, the process is a
/// job of one. Every rank calls it, and it returns when all have.
///
/// `settings` is NULL, or a NULL-terminated array of strings such as "provider=tcp". They apply on
/// top of the BATCH_TRANSPORT_* variables. A bad setting on one rank fails every rank's call.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn bt_open(
    settings: *const *const c_char,
    out: Option<&mut *mut bt_transport>,
) -> bt_status {
    let bootstrap = || Ok(Bootstrap::from_launcher()?.unwrap_or(Bootstrap::manual_in_job(0, 1)));
    // SAFETY: the contract covers `settings`.
    unsafe { open(settings, out, bootstrap) }
}

/// Like bt_open, through the program's own all-gather. batch_transport_mpi.h has MPI's.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn bt_open_all_gather(
    settings: *const *const c_char,
    rank: u32,
    ranks: u32,
    all_gather: bt_all_gather_fn,
    context: *mut c_void,
    out: Option<&mut *mut bt_transport>,
) -> bt_status {
    let bootstrap = || {
        let all_gather = required(all_gather, "all_gather")?;
        let gather_equal = move |mine: &[u8]| {
            let mut all = vec![0_u8; mine.len() * ranks as usize];
            let (from, to) = (mine.as_ptr().cast(), all.as_mut_ptr().cast());
            // SAFETY: `all` has room for `mine.len()` bytes from each rank.
            match unsafe { all_gather(context, from, to, mine.len()) } {
                0 => Ok(all),
                code => Err(format!("the callback returned {code}")),
            }
        };
        Ok(Bootstrap::all_gather(rank, ranks, move |mine| gather_unequal(mine, gather_equal)))
    };
    // SAFETY: the contract covers `settings`.
    unsafe { open(settings, out, bootstrap) }
}

/// Like bt_open, through a directory that all ranks can write. It is created if need be.
///
/// Ranks join those with the same name, from a setting "job=NAME" or BATCH_TRANSPORT_JOB. Without
/// one they join the launcher's ranks, if `rank` and `ranks` are the launcher's, or else only a
/// parent, child or sibling process on this host.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn bt_open_directory(
    settings: *const *const c_char,
    path: *const c_char,
    rank: u32,
    ranks: u32,
    out: Option<&mut *mut bt_transport>,
) -> bt_status {
    // SAFETY: the contract covers `settings` and `path`.
    unsafe { open(settings, out, || Ok(Bootstrap::directory(os_str(path)?, rank, ranks))) }
}

/// Like bt_open_directory, with the rank, the number of ranks and the job's id from the variables
/// of torchrun, Open MPI, MPICH or Slurm.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn bt_open_directory_from_env(
    settings: *const *const c_char,
    path: *const c_char,
    out: Option<&mut *mut bt_transport>,
) -> bt_status {
    // SAFETY: the contract covers `settings` and `path`.
    unsafe { open(settings, out, || Bootstrap::directory_from_env(os_str(path)?)) }
}

/// Opens without meeting anyone: pass bt_address to a peer's bt_connect yourself. `ranks` is the
/// size of the job, or 0 for a rank in no job, whose bt_shutdown waits only for its readers.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn bt_open_manual(
    settings: *const *const c_char,
    rank: u32,
    ranks: u32,
    out: Option<&mut *mut bt_transport>,
) -> bt_status {
    let bootstrap = || match ranks {
        0 => Ok(Bootstrap::manual(rank)),
        _ => Ok(Bootstrap::manual_in_job(rank, ranks)),
    };
    // SAFETY: the contract covers `settings`.
    unsafe { open(settings, out, bootstrap) }
}

/// # Safety
/// As for [`string`].
unsafe fn os_str<'a>(path: *const c_char) -> Result<&'a OsStr> {
    // SAFETY: passed on from the caller.
    Ok(OsStr::from_bytes(unsafe { string(path, "path") }?.to_bytes()))
}

/// # Safety
/// `settings` is null, or a null-terminated array of strings.
unsafe fn open<'a>(
    settings: *const *const c_char,
    out: Option<&mut *mut bt_transport>,
    bootstrap: impl FnOnce() -> Result<Bootstrap<'a>>,
) -> bt_status {
    guard(|| {
        let out = required(out, "out")?;
        *out = std::ptr::null_mut();
        crate::logging::install();
        let mut bootstrap = bootstrap()?;
        // SAFETY: passed on from the caller.
        let (names, settings): (Vec<_>, Vec<_>) =
            unsafe { texts(settings) }.into_iter().partition(|setting| job_name(setting).is_some());
        // First, so that a rank with a bad setting can still find the others to tell them.
        if let Some(name) = names.last().and_then(|setting| job_name(setting)) {
            bootstrap = bootstrap.job(name);
        }
        let config = configure(&settings).inspect_err(|error| {
            // The other ranks hear of it, instead of waiting for this one.
            let _ = bootstrap.exchange(Err(error.clone()), Config::default().bootstrap_timeout);
        })?;
        batch_transport::open(config, bootstrap)
            .map(|opened| *out = bt_transport::new_handle(opened))
    })
}

/// # Safety
/// As for [`open`].
unsafe fn texts(mut settings: *const *const c_char) -> Vec<String> {
    let mut texts = Vec::new();
    // SAFETY: the walk ends at the array's terminator, and each entry before it is a string.
    while let Some(Ok(setting)) = unsafe { settings.as_ref().map(|&it| string(it, "a setting")) } {
        texts.push(setting.to_string_lossy().into_owned());
        settings = settings.wrapping_add(1);
    }
    texts
}

fn job_name(setting: &str) -> Option<&str> {
    setting.split_once('=').filter(|(name, _)| name.trim() == "job").map(|(_, value)| value)
}

fn configure(settings: &[String]) -> Result<Config> {
    let mut config = Config::from_env()?;
    for setting in settings {
        let (name, value) = setting.split_once('=').ok_or_else(|| {
            invalid(format!("a setting has the form name=value, which {setting:?} does not"))
        })?;
        config.set(name.trim(), value)?;
    }
    Ok(config)
}

/// Gathers the lengths, then the bytes padded to the longest, so that the program need not supply
/// an all-gather of varying lengths.
fn gather_unequal(
    mine: &[u8],
    gather_equal: impl Fn(&[u8]) -> Result<Vec<u8>, String>,
) -> Result<Vec<Vec<u8>>, String> {
    let lens = gather_equal(&(mine.len() as u32).to_le_bytes())?;
    let lens = lens.as_chunks().0.iter().map(|&len| u32::from_le_bytes(len) as usize);
    let longest = lens.clone().max().unwrap_or(0);
    if !(mine.len().max(1)..=MAX_CONTRIBUTION).contains(&longest) {
        return Err("the callback did not put each rank's bytes in `all`".into());
    }
    let mut padded = mine.to_vec();
    padded.resize(longest, 0);
    let all = gather_equal(&padded)?;
    Ok(all.chunks(longest).zip(lens).map(|(bytes, len)| bytes[..len].to_vec()).collect())
}
