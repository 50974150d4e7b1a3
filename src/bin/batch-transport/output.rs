//! Writing a file whole or not at all.

use std::fs::{self, File, Metadata, Permissions};
use std::io::{self, ErrorKind};
use std::os::fd::{AsFd, AsRawFd};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::{MetadataExt, PermissionsExt, fchown};
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Stdio};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use rustix::fs::{Access, AtFlags, CWD, Mode, OFlags};
use signal_hook::iterator::Signals;
use tempfile::TempPath;

/// Who may read the file.
#[derive(Clone, Copy, PartialEq)]
pub enum Readers {
    /// Those who could read the file that it replaces, or else those whom the umask allows.
    Usual,
    OnlyOwner,
}

/// The name that the unfinished file has, if any. Dropping the name removes the file.
#[derive(Clone, Default)]
struct Draft(Arc<Mutex<Option<TempPath>>>);

impl Draft {
    fn lock(&self) -> MutexGuard<'_, Option<TempPath>> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

/// A process that removes a file when its input closes, which even SIGKILL of this one does.
struct Remover(Child);

impl Remover {
    fn start(file: &Path) -> io::Result<Self> {
        let mut shell = Command::new("/bin/sh");
        shell.args(["-c", r#"read -r line; rm -f -- "$0""#]).arg(file);
        // In a group of its own, it outlives a signal to the whole pipeline.
        shell.process_group(0).stdin(Stdio::piped()).stdout(Stdio::null()).stderr(Stdio::null());
        shell.spawn().map(Self)
    }
}

impl Drop for Remover {
    fn drop(&mut self) {
        // Waiting closes its input first.
        _ = self.0.wait();
    }
}

/// A file that takes its path's place only on [`commit`](Self::commit). A path that cannot be
/// replaced, such as a device, a FIFO or `-` for stdout, is written as the bytes come.
pub struct Output {
    pub file: File,
    /// `None` if `file` is the destination itself.
    replaces: Option<PathBuf>,
    draft: Draft,
    /// For a draft that has a name from the start, where the host has a shell.
    _remover: Option<Remover>,
}

impl Output {
    pub fn create(path: &Path, readers: Readers) -> io::Result<Self> {
        let direct =
            |file| Ok(Self { file, replaces: None, draft: Draft::default(), _remover: None });
        if path.as_os_str() == "-" {
            return direct(stdout()?);
        }
        let older = replaced_by(path)?;
        match fs::metadata(path) {
            Ok(_) if older.is_some() => rustix::fs::access(path, Access::WRITE_OK)?,
            Ok(file) if path.is_symlink() && is_stdout(&file) => return direct(stdout()?),
            Ok(_) => return direct(File::options().write(true).open(path)?),
            Err(_) => {}
        }

        let path = follow_links(path)?;
        let mode = if readers == Readers::Usual && older.is_none() { 0o666 } else { 0o600 };
        // A file with no name leaves nothing behind even after SIGKILL. NFS has no such files.
        let output = Self::unnamed(&path, mode).or_else(|plain| {
            // The second error names the draft, which means nothing to the user.
            Self::named(&path, mode)
                .map_err(|it| if it.kind() == plain.kind() { plain } else { it })
        })?;
        if let Some(older) = older.filter(|_| readers == Readers::Usual) {
            // Only root may give a file away, but anyone may pass it to a group of their own.
            _ = fchown(&output.file, None, Some(older.gid()));
            _ = fchown(&output.file, Some(older.uid()), None);
            output.file.set_permissions(Permissions::from_mode(older.mode() & 0o777))?;
        }
        Ok(output)
    }

    fn unnamed(path: &Path, mode: u32) -> io::Result<Self> {
        let flags = OFlags::TMPFILE | OFlags::WRONLY | OFlags::CLOEXEC;
        let file = rustix::fs::open(folder_of(path), flags, Mode::from_raw_mode(mode))?;
        Ok(Self {
            file: file.into(),
            replaces: Some(path.into()),
            draft: Draft::default(),
            _remover: None,
        })
    }

    fn named(path: &Path, mode: u32) -> io::Result<Self> {
        let (file, name) = draft_names()
            .permissions(Permissions::from_mode(mode))
            .tempfile_in(folder_of(path))?
            .into_parts();
        let _remover = Remover::start(&name).ok();
        let draft = Draft(Arc::new(Some(name).into()));
        Ok(Self { file, replaces: Some(path.into()), draft, _remover })
    }

    pub fn is_new_file(&self) -> bool {
        self.replaces.is_some()
    }

    /// Has a signal that ends the process remove the unfinished file first.
    pub fn discard_on_signal(&self) -> io::Result<()> {
        let mut signals = Signals::new(crate::process::ending_signals())?;
        let draft = self.draft.clone();
        std::thread::Builder::new().spawn(move || {
            for signal in &mut signals {
                let mut name = draft.lock();
                name.take();
                _ = signal_hook::low_level::emulate_default_handler(signal);
            }
        })?;
        Ok(())
    }

    pub fn commit(self) -> io::Result<()> {
        let Some(path) = &self.replaces else { return Ok(()) };
        // A full disk or quota may show only now.
        self.file.sync_data()?;
        let mut draft = self.draft.lock();
        let name = match draft.take() {
            Some(name) => name,
            None => {
                let open = format!("/proc/self/fd/{}", self.file.as_raw_fd());
                let link = |name: &Path| {
                    Ok(rustix::fs::linkat(CWD, &open, CWD, name, AtFlags::SYMLINK_FOLLOW)?)
                };
                draft_names().make_in(folder_of(path), link)?.into_temp_path()
            }
        };
        Ok(name.persist(path)?)
    }
}

impl Drop for Output {
    fn drop(&mut self) {
        // The thread that waits for signals shares the name, and would keep it alive.
        self.draft.lock().take();
    }
}

/// The file that an [`Output`] at `path` would take the place of.
pub fn replaced_by(path: &Path) -> io::Result<Option<Metadata>> {
    match fs::metadata(path) {
        _ if path.as_os_str() == "-" => Ok(None),
        // Replacing the file behind /dev/stdout would undo the shell's `>>`.
        Ok(older) if path.is_symlink() && is_stdout(&older) => Ok(None),
        Ok(older) => Ok(Some(older).filter(Metadata::is_file)),
        Err(error) if error.kind() == ErrorKind::NotFound => Ok(None),
        Err(error) => Err(error),
    }
}

pub fn same_file(one: &Metadata, other: &Metadata) -> bool {
    (one.dev(), one.ino()) == (other.dev(), other.ino())
}

/// Stdout without the line buffer of [`io::Stdout`].
fn stdout() -> io::Result<File> {
    io::stdout().as_fd().try_clone_to_owned().map(File::from)
}

fn is_stdout(file: &Metadata) -> bool {
    stdout().and_then(|stdout| stdout.metadata()).is_ok_and(|stdout| same_file(&stdout, file))
}

fn draft_names() -> tempfile::Builder<'static, 'static> {
    let mut names = tempfile::Builder::new();
    names.prefix(".batch-transport-");
    names
}

fn folder_of(path: &Path) -> &Path {
    path.parent().filter(|folder| !folder.as_os_str().is_empty()).unwrap_or(Path::new("."))
}

/// Where a write through `path` would land. Unlike [`fs::canonicalize`], it need not exist yet.
fn follow_links(path: &Path) -> io::Result<PathBuf> {
    if path.as_os_str().as_bytes().ends_with(b"/") {
        return Err(ErrorKind::IsADirectory.into());
    }
    match fs::read_link(path) {
        // The caller's `metadata` has refused a loop of links.
        Ok(target) => follow_links(&folder_of(path).join(target)),
        Err(_) => Ok(path.into()),
    }
}

#[cfg(test)]
mod tests {
    use std::io::Write;

    use super::*;

    #[test]
    fn a_named_draft_is_removed_even_if_its_destructor_never_runs() {
        let folder = tempfile::tempdir().unwrap();
        let output = Output::named(&folder.path().join("out"), 0o600).unwrap();
        // As after SIGKILL, the name's own destructor never runs.
        let name = output.draft.lock().take().unwrap().keep().unwrap();
        assert!(name.exists());
        drop(output);
        assert!(!name.exists());
    }

    /// The command's own tests run where files may be unnamed, and so never come this way.
    #[test]
    fn a_named_draft_replaces_the_file_on_commit_and_is_removed_otherwise() {
        let folder = tempfile::tempdir().unwrap();
        let path = folder.path().join("out");
        let files = || fs::read_dir(&folder).unwrap().count();
        fs::write(&path, "old").unwrap();
        for (commit, expected) in [(false, "old"), (true, "new")] {
            let mut output = Output::named(&path, 0o600).unwrap();
            let _signal_thread = output.draft.clone();
            output.file.write_all(b"new").unwrap();
            assert_eq!(files(), 2);
            if commit {
                output.commit().unwrap()
            } else {
                drop(output)
            }
            assert_eq!((files(), fs::read_to_string(&path).unwrap().as_str()), (1, expected));
        }
    }
}
