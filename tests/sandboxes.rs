//! `auto` in containers and hardened services: it works, or names the cause. It needs root.

#![allow(unsafe_code)]

mod support;

use std::os::unix::fs::PermissionsExt;

use batch_transport::{Bootstrap, ErrorKind};
use support::*;

/// Fails every later `socket` call for this family, as systemd's `RestrictAddressFamilies` does.
fn forbid_sockets(_: &mut Local, family: u32) {
    let step = |code: u32, k, jf| libc::sock_filter { code: code as u16, jt: 0, jf, k };
    let load = |offset| step(libc::BPF_LD | libc::BPF_W | libc::BPF_ABS, offset, 0);
    let unless = |value, skip| step(libc::BPF_JMP | libc::BPF_JEQ | libc::BPF_K, value, skip);
    let give = |verdict| step(libc::BPF_RET | libc::BPF_K, verdict, 0);
    let (call, first_argument) = (load(0), load(16));
    let mut steps = [
        call,
        unless(libc::SYS_socket as u32, 3),
        first_argument,
        unless(family, 1),
        give(libc::SECCOMP_RET_ERRNO | libc::EAFNOSUPPORT as u32),
        give(libc::SECCOMP_RET_ALLOW),
    ];
    let program = libc::sock_fprog { len: steps.len() as u16, filter: steps.as_mut_ptr() };
    // SAFETY: the program is valid for the call, which copies it.
    let set = unsafe { libc::prctl(libc::PR_SET_SECCOMP, libc::SECCOMP_MODE_FILTER, &program) };
    assert_eq!(set, 0);
}

fn without(family: i32) -> Process {
    let process = Launch::new().start();
    process.run_with(family as u32, forbid_sockets);
    process
}

/// A process for which `path` is an empty directory.
fn hiding(path: &str) -> Process {
    let process = Launch::under("unshare --mount").start();
    process
        .run_with(path.to_owned(), |_, path| _ = os::run(&format!("mount -t tmpfs none {path}")));
    process
}

/// User 0 in a container of its own, and `user` outside it.
fn rootless(user: u32) -> Process {
    let process = Launch::new().start();
    process.run_with(user, |_, user| {
        // SAFETY: the calls have no preconditions, and this process has one thread.
        unsafe {
            assert_eq!((libc::setgid(user), libc::setuid(user)), (0, 0));
            libc::prctl(libc::PR_SET_DUMPABLE, 1);
            assert_eq!(libc::unshare(libc::CLONE_NEWUSER), 0);
        }
        std::fs::write("/proc/self/uid_map", format!("0 {user} 1")).unwrap();
    });
    process
}

/// Has the ranks meet through this process, since they may share no directory. Gives each one's
/// paths after a fetch from the next, or its error.
fn ring<const N: usize>(ranks: &[Process; N]) -> [String; N] {
    let directory = tempfile::tempdir().unwrap();
    std::fs::set_permissions(&directory, PermissionsExt::from_mode(0o777)).unwrap();
    let join = |rank: &mut Local, (number, count, directory): (u32, u32, String)| {
        let mut round = 0;
        let all_gather = |mine: &[u8]| {
            round += 1;
            let file = |rank| format!("{directory}/{round}.{rank}");
            std::fs::write(file(number) + ".new", mine)?;
            std::fs::rename(file(number) + ".new", file(number))?;
            eventually(|| (0..count).all(|rank| std::fs::exists(file(rank)).unwrap()));
            (0..count).map(|rank| std::fs::read(file(rank))).collect::<std::io::Result<_>>()
        };
        let opened = rank.open("", Bootstrap::all_gather(number, count, all_gather));
        opened.and_then(|()| rank.ring()).map_or_else(|it| it.to_string(), |()| rank.paths())
    };
    let mut numbers = 0..;
    let path = directory.path().display().to_string();
    let running = ranks
        .each_ref()
        .map(|it| it.spawn((numbers.next().unwrap(), N as u32, path.clone()), join));
    running.map(Running::finish)
}

const SHARED: &str = "shared 2097152";
const SOCKET: &str = "socket 2097152";

#[test]
fn ranks_that_only_seem_to_be_one_user_take_the_network_and_the_rest_share_pages() {
    let ranks = [Launch::new().start(), rootless(4322), rootless(4322)];
    assert_eq!(ring(&ranks), [SOCKET, SHARED, SOCKET]);
}

#[test]
fn a_rootless_container_that_connects_by_hand_takes_the_network_or_is_told_why_not() {
    let owner = Launch::new().start().opened(0, None, "");
    owner.put_allocated(1, LONG, 1);
    let reader = rootless(4322).opened(1, None, "");
    reader.connect(&owner);
    assert_eq!(reader.run_with((1, 1), Local::fetch_and_keep), SOCKET);

    let host_only = rootless(4322).opened(1, None, "backend=host");
    assert_has(&host_only.refusal_of(0, owner.address()), "run as different users");
}

#[test]
fn a_rank_with_no_unix_sockets_takes_the_network_and_says_why() {
    let ranks = [without(libc::AF_UNIX), Launch::new().start(), Launch::new().start()];
    assert_eq!(ring(&ranks), [SOCKET, SHARED, SOCKET]);
    assert_has(&ranks[0].run(|rank| rank.info().reason.clone()), "cannot listen on a Unix socket");
}

#[test]
fn ranks_that_cannot_list_their_interfaces_work_on_one_host() {
    assert_eq!(ring(&[libc::AF_NETLINK; 2].map(without)), [SHARED; 2]);
    let ranks = [libc::AF_NETLINK; 2].map(without);
    ranks[0].run_with(libc::AF_UNIX as u32, forbid_sockets);
    assert_eq!(ring(&ranks), [SOCKET; 2]);
}

#[test]
fn a_rank_that_cannot_list_its_interfaces_names_the_cause_between_hosts() {
    let ranks = [new_host(), new_host()];
    ranks.iter().for_each(|rank| rank.run_with(libc::AF_NETLINK as u32, forbid_sockets));
    ring(&ranks).iter().for_each(|error| assert_has(error, "AF_NETLINK"));
}

#[test]
fn ranks_that_see_little_or_none_of_proc_share_pages() {
    let ranks = [hiding("/proc/sys"), hiding("/proc"), Launch::new().start()];
    assert_eq!(ring(&ranks), [SHARED; 3]);
}

#[test]
fn a_rank_with_neither_unix_sockets_nor_tcp_names_both() {
    let rank = without(libc::AF_INET);
    rank.run_with(libc::AF_UNIX as u32, forbid_sockets);
    rank.run(|rank| {
        let error = rank.open("", Bootstrap::manual(0)).unwrap_err();
        assert_eq!(error.kind(), ErrorKind::Unavailable);
        ["127.0.0.1", "Unix socket"].iter().for_each(|it| assert_has(error.message(), it));
    });
}
