//! `serve` and `get` past 32-bit lengths. It takes 4 GiB of memory and 4 GiB of disk.

mod cli_support;

use std::fs::File;
use std::os::unix::fs::FileExt;
use std::process::Command;

use batch_transport::testing::pattern;
use cli_support::{Folder, fetches};
use rustix::process::Signal;

#[test]
fn a_file_of_four_gib_and_one_byte_arrives_unchanged() {
    const LEN: u64 = (1 << 32) + 1;
    let folder = Folder::new();
    // Sparse, but marked with its offset in every MiB, so that no piece can pass for another.
    let file = File::create(folder.path("large")).unwrap();
    let mut mark = [0; 64];
    for offset in (0..LEN).step_by(1 << 20).map(|start| start.saturating_sub(32)) {
        pattern::fill(&mut mark, 1, offset);
        file.write_all_at(&mark, offset).unwrap();
    }
    file.set_len(LEN).unwrap();

    let mut server = folder.serve(&["large"]);
    fetches(&mut folder.get("large -o copy"), LEN);
    let tail = fetches(&mut folder.get("large -o - --range 4294967290.."), 7);
    server.signal(Signal::TERM);
    assert!(server.wait().success());

    assert_eq!(pattern::verify(&tail, 1, LEN - 7), Ok(()));
    let same = Command::new("cmp").args([folder.path("large"), folder.path("copy")]).status();
    assert!(same.unwrap().success());
}
