//! The command line, with real processes and files.

mod cli_support;

use std::ffi::OsStr;
use std::fs::{self, File, Permissions};
use std::io::{Read, Write};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::{FileTypeExt, PermissionsExt, symlink};
use std::os::unix::process::ExitStatusExt;
use std::process::{Command, Stdio};

use batch_transport::Address;
use batch_transport::testing::pattern;
use cli_support::{Folder, Running, eventually, fetches, provider};
use rustix::fs::{CWD, Mode, mkfifoat};
use rustix::process::{Pid, Signal, kill_process};
use serde_json::Value;

/// Several pieces of a stream, and a part of one.
const LEN: usize = (9 << 20) + 3;

impl Folder {
    fn with_data(len: usize) -> (Self, Vec<u8>) {
        let (folder, data) = (Self::new(), pattern::bytes(len, 1));
        fs::write(folder.path("data"), &data).unwrap();
        (folder, data)
    }

    fn names(&self) -> Vec<String> {
        let entries = fs::read_dir(self.path("")).unwrap();
        let mut names: Vec<_> =
            entries.map(|entry| entry.unwrap().file_name().display().to_string()).collect();
        names.sort();
        names
    }

    fn mode(&self, name: &str) -> u32 {
        fs::metadata(self.path(name)).unwrap().permissions().mode() & 0o777
    }

    fn bench(&self, arguments: &str) -> Command {
        self.command(&format!("bench --provider {} {arguments}", provider()))
    }
}

/// Checks for a failure that is not a panic or a signal, and whose message has all of `words`.
#[track_caller]
fn fails(command: &mut Command, words: &[&str]) {
    let output = command.output().unwrap();
    let errors = String::from_utf8_lossy(&output.stderr);
    assert!(matches!(output.status.code(), Some(1 | 2)), "{command:?}: {output:?}");
    assert!(output.stdout.is_empty() && !errors.contains("panicked"), "{command:?}: {output:?}");
    assert!(words.iter().all(|word| errors.contains(word)), "{command:?}: {errors}");
}

#[track_caller]
fn stdout_of(command: &mut Command) -> String {
    let output = command.output().unwrap();
    assert!(output.status.success(), "{command:?}: {}", String::from_utf8_lossy(&output.stderr));
    String::from_utf8(output.stdout).unwrap()
}

#[track_caller]
fn json_lines(command: &mut Command) -> Vec<Value> {
    let text = stdout_of(command.arg("--json"));
    text.lines().map(|line| serde_json::from_str(line).unwrap()).collect()
}

fn closed_pipe() -> Stdio {
    std::io::pipe().unwrap().1.into()
}

mod files {
    use super::*;

    #[test]
    fn every_kind_of_file_and_name_arrives_unchanged() {
        let (folder, _) = Folder::with_data(LEN);
        let odd_names =
            [&b"7"[..], b"007", b"two words", b"caf\xe9", b"caf\xe8"].map(OsStr::from_bytes);
        odd_names.iter().for_each(|name| fs::write(folder.path(name), name.as_bytes()).unwrap());
        fs::write(folder.path("empty"), "").unwrap();
        let usual = ["data", "empty", "/proc/version", "/bin/sh"].map(OsStr::new);
        let files = [&usual[..], &odd_names].concat();
        let _server = folder.serve(&files);

        // All at once, since one server has many clients.
        std::thread::scope(|scope| {
            for (at, file) in files.iter().enumerate() {
                let (folder, path) = (&folder, folder.path(file));
                scope.spawn(move || {
                    let (expected, out) = (fs::read(&path).unwrap(), format!("out{at}"));
                    let mut get = folder.get(&format!("-o {out}"));
                    fetches(get.arg(path.file_name().unwrap()), expected.len() as u64);
                    assert!(fs::read(folder.path(out)).unwrap() == expected, "{file:?}");
                });
            }
        });
    }

    #[test]
    fn a_range_gives_just_its_bytes() {
        let (folder, data) = Folder::with_data(LEN);
        let _server = folder.serve(&["data"]);
        for (text, range) in [("5..9", 5..9), ("..1KiB", 0..1024), ("3..", 3..LEN), ("7..7", 7..7)]
        {
            let mut get = folder.get(&format!("data -o - --range {text}"));
            assert!(fetches(&mut get, range.len() as u64) == data[range], "{text}");
        }
        fails(&mut folder.get("data -o - --range 0..1GiB"), &["outside", &LEN.to_string()]);
        fails(&mut folder.get("data -o - --range 9..5"), &["ends before it starts"]);
        fails(&mut folder.get("data -o - --range 5-9"), &["START..END"]);
    }

    #[test]
    fn auto_reaches_any_server_and_needs_no_libfabric_without_rdma() {
        let (folder, data) = Folder::with_data(LEN);
        let get = || folder.command("get --address-file addr data -o -");
        // `auto` takes neither for itself.
        for provider in [&provider(), "tcp;ofi_rxm"] {
            let serve = format!("serve --provider {provider} --address-file addr data");
            let _server = folder.await_server(&mut folder.command(&serve));
            assert!(fetches(&mut get(), LEN as u64) == data);
        }

        let missing = ("BATCH_TRANSPORT_LIBFABRIC", "/nonexistent/libfabric.so.1");
        for (options, over_sockets) in [("", 0), ("--backend socket --port 20000-30000 ", LEN)] {
            let serve = format!("serve {options}--address-file addr data");
            let _server = folder.await_server(folder.command(&serve).envs([missing]));
            let output = get().envs([missing, ("BATCH_TRANSPORT_LOG", "info")]).output().unwrap();
            let log = String::from_utf8_lossy(&output.stderr);
            assert!(
                output.stdout == data && log.contains(&format!(" {over_sockets} over sockets")),
                "{log}"
            );
        }
    }

    #[test]
    fn status_shows_a_servers_keys_and_counters_until_it_ends() {
        let (folder, _) = Folder::with_data(100);
        let mut server = folder.serve(&["data"]);
        fetches(&mut folder.get("data -o copy"), 100);
        let status =
            |options: &str| folder.command(&format!("status --address-file addr {options}"));
        let text = stdout_of(&mut status(""));
        for part in [
            "rank 0, ",
            "keys: 1 (100 B)\n  \"data\", version 0, 100 B\n",
            "served 100 B",
            "pending: 0",
        ] {
            assert!(text.contains(part), "{text}");
        }
        let json: Value = serde_json::from_str(&stdout_of(&mut status("--json"))).unwrap();
        assert_eq!(json["pid"], server.0.id());
        assert_eq!(json["total"]["served_bytes"], 100, "a status was counted as a batch");
        let in_a_file = [("BATCH_TRANSPORT_TRACE", "data")];
        fails(folder.get("data -o copy").envs(in_a_file), &["data: not a directory"]);
        server.signal(Signal::STOP);
        fails(&mut status("--timeout 0.5"), &["cannot ask the rank in addr", "stopped"]);
        server.signal(Signal::KILL);
        server.wait();
        fails(status("").env("BATCH_TRANSPORT_LOG", "loud"), &["BATCH_TRANSPORT_LOG", "warn"]);
    }

    #[test]
    fn serve_says_where_it_is_sought_and_what_looks_wrong() {
        let (folder, _) = Folder::with_data(1);
        let serve = |options: &str| {
            folder.command(&format!("serve --interface lo {options} --address-file addr data"))
        };
        let log = File::create(folder.path("log")).unwrap();
        let _server = folder.await_server(serve("--advertise 127.0.0.9:8000").stderr(log));
        eventually("it names its addresses", || {
            fs::read_to_string(folder.path("log")).unwrap().find(" at 127.0.0.9:8000")
        });
        assert!(fs::read_to_string(folder.path("log")).unwrap().contains("the port setting"));
        let settings =
            [("BATCH_TRANSPORT_BACKEND", "socket"), ("BATCH_TRANSPORT_INTERFACE", "nope")];
        fails(folder.command("info").envs(settings), &["nope"]);
    }

    #[test]
    fn out_keeps_its_mode_and_links_devices_and_fifos_stay_what_they_are() {
        let (folder, data) = Folder::with_data(100);
        let _server = folder.serve(&["data"]);
        fs::write(folder.path("older"), "old").unwrap();
        fs::set_permissions(folder.path("older"), Permissions::from_mode(0o750)).unwrap();
        for (link, target) in [("link", "older"), ("dangling", "new")] {
            symlink(target, folder.path(link)).unwrap();
            fetches(&mut folder.get(&format!("data -o {link}")), 100);
            assert!(folder.path(link).is_symlink());
            assert_eq!(fs::read(folder.path(target)).unwrap(), data);
        }
        assert_eq!((folder.mode("older"), folder.mode("new")), (0o750, folder.mode("data")));

        let fifo = folder.path("fifo");
        mkfifoat(CWD, &fifo, Mode::RWXU).unwrap();
        let mut both_ends = File::options().read(true).write(true).open(&fifo).unwrap();
        fetches(&mut folder.get("data -o fifo"), 100);
        assert!(fs::metadata(&fifo).unwrap().file_type().is_fifo());
        let mut received = [0; 100];
        both_ends.read_exact(&mut received).unwrap();
        assert_eq!(received[..], data);

        // A link of our own, so that a mistake could not replace the host's /dev/stdout.
        symlink("/proc/self/fd/1", folder.path("stdout")).unwrap();
        let log = File::options().append(true).open(folder.path("new")).unwrap();
        fetches(folder.get("data -o stdout").stdout(log), 100);
        assert_eq!(fs::read(folder.path("new")).unwrap(), data.repeat(2));

        let full = File::options().write(true).open("/dev/full").unwrap();
        fails(folder.get("data -o -").stdout(full), &["cannot write", "No space"]);
        fails(folder.get("data -o -").stdout(closed_pipe()), &["cannot write", "Broken pipe"]);
        for out in [".", "absent/", "absent/out"] {
            fails(&mut folder.get(&format!("data -o {out}")), &["cannot write", out]);
        }
    }

    #[test]
    fn an_older_out_survives_errors_and_signals_and_nothing_else_is_left() {
        let (folder, _) = Folder::with_data(100);
        let server = folder.serve(&["data"]);
        fs::write(folder.path("out"), "old").unwrap();
        let untouched = || {
            assert_eq!(fs::read_to_string(folder.path("out")).unwrap(), "old");
            assert_eq!(folder.names(), ["addr", "data", "out"]);
        };
        fails(&mut folder.get("absent -o out"), &["\"absent\"", "name of a served file"]);
        untouched();

        server.signal(Signal::STOP);
        fails(&mut folder.get("data -o out --timeout 0.3"), &["\"data\"", "no progress"]);
        untouched();
        let here = folder.path("").canonicalize().unwrap();
        for signal in [Signal::INT, Signal::TERM, Signal::KILL] {
            let mut get = Running::start(&mut folder.get("data -o out --timeout 300"));
            eventually("get has opened its output", || {
                let open = fs::read_dir(format!("/proc/{}/fd", get.0.id())).unwrap();
                let mut open = open.flatten().flat_map(|fd| fs::read_link(fd.path()));
                open.find(|file| file.starts_with(&here) && !file.ends_with("addr"))
            });
            get.signal(signal);
            assert_eq!(get.wait().signal(), Some(signal.as_raw()));
            untouched();
        }
    }

    #[test]
    fn serve_ends_on_a_signal_without_waiting_for_a_reader_who_then_fails() {
        let (folder, _) = Folder::with_data(48 << 20);
        for signal in [Signal::INT, Signal::TERM] {
            let mut server = folder.serve(&["data"]);
            let mut get =
                Running::start(folder.get("data -o - --timeout 2").stdout(Stdio::piped()));
            let mut pipe = get.0.stdout.take().unwrap();
            pipe.read_exact(&mut [0]).unwrap();
            server.signal(signal);
            assert_eq!(server.wait().code(), Some(0));
            std::io::copy(&mut pipe, &mut std::io::sink()).unwrap();
            assert_eq!(get.wait().code(), Some(1));
        }
    }

    #[test]
    fn the_address_file_is_one_private_line_that_appears_only_when_all_is_loaded() {
        let folder = Folder::new();
        mkfifoat(CWD, folder.path("slow"), Mode::RWXU).unwrap();
        let stale = Address::from_bytes("stale").to_string();
        fs::write(folder.path("addr"), &stale).unwrap();
        let start = || {
            let serve = format!("serve --provider {} --address-file addr slow", provider());
            let server = Running::start(&mut folder.command(&serve));
            (server, File::create(folder.path("slow")).unwrap())
        };
        let address = || fs::read_to_string(folder.path("addr")).unwrap();

        let (mut interrupted, pipe) = start();
        interrupted.signal(Signal::TERM);
        assert_eq!((interrupted.wait().code(), address()), (Some(0), stale.clone()));
        drop(pipe);

        let (_server, mut pipe) = start();
        pipe.write_all(b"piped").unwrap();
        drop(pipe);
        let line =
            eventually("the address is written", || Some(address()).filter(|text| *text != stale));
        assert_eq!((line.find('\n'), folder.mode("addr")), (Some(line.len() - 1), 0o600));

        fs::write(folder.path("addr"), format!("\u{feff} {}\r\n\r\n", line.trim())).unwrap();
        assert_eq!(fetches(&mut folder.get("slow -o -"), 5), b"piped");
        let utf16 =
            format!("\u{feff}{line}").encode_utf16().flat_map(u16::to_le_bytes).collect::<Vec<_>>();
        fs::write(folder.path("addr"), utf16).unwrap();
        assert_eq!(fetches(&mut folder.get("slow -o -"), 5), b"piped");
        fs::write(folder.path("addr"), &line[..line.len() - 9]).unwrap();
        fails(&mut folder.get("slow -o -"), &["addr", "damaged"]);
    }

    fn serve_until_written(folder: &Folder, address_file: &str) -> Running {
        let text = || fs::read_to_string(folder.path(address_file)).unwrap_or_default();
        let before = text();
        let server = Running::start(
            &mut folder.command(&format!("serve --address-file {address_file} data")),
        );
        eventually("the address is written", || (text() != before).then_some(()));
        server
    }

    #[test]
    fn a_server_that_ends_empties_its_own_address_and_no_other() {
        let (folder, data) = Folder::with_data(100);
        let end = |mut server: Running| {
            server.signal(Signal::TERM);
            assert!(server.wait().success());
        };
        let get = || folder.command("get --address-file addr data -o -");
        end(serve_until_written(&folder, "addr"));
        fails(&mut get(), &["addr", "is empty"]);

        let [first, second] = [(); 2].map(|()| serve_until_written(&folder, "addr"));
        end(first);
        assert_eq!(get().output().unwrap().stdout, data);
        fs::write(folder.path("addr"), "notes").unwrap();
        end(second);
        assert_eq!(fs::read(folder.path("addr")).unwrap(), b"notes");
    }

    #[test]
    fn the_address_may_go_to_a_fifo_or_be_added_to_stdout() {
        let (folder, _) = Folder::with_data(100);
        mkfifoat(CWD, folder.path("fifo"), Mode::RWXU).unwrap();
        let _server = Running::start(&mut folder.command("serve --address-file fifo data"));
        fs::read_to_string(folder.path("fifo")).unwrap().parse::<Address>().unwrap();

        symlink("/proc/self/fd/1", folder.path("stdout")).unwrap();
        for name in ["-", "stdout"] {
            fs::write(folder.path("log"), "older\n").unwrap();
            let log = File::options().append(true).open(folder.path("log")).unwrap();
            let mut serve = folder.command(&format!("serve --address-file {name} data"));
            let mut server = Running::start(serve.stdout(log));
            let log = || fs::read_to_string(folder.path("log")).unwrap();
            eventually("the address is added", || log().starts_with("older\nbt-").then_some(()));
            server.signal(Signal::TERM);
            assert!(server.wait().success() && log().lines().count() == 2);
        }
    }

    #[test]
    fn healthy_commands_print_no_warnings() {
        let (folder, _) = Folder::with_data(LEN);
        for provider in ["auto", &provider()] {
            let command = |arguments| folder.command(&format!("{arguments} --provider {provider}"));
            let mut server = folder
                .await_server(command("serve --address-file addr data").stderr(Stdio::piped()));
            for arguments in [
                "get --address-file addr data -o out",
                "bench --size 64,2MiB --iters 2",
                "bench --size 200KB --iters 2 --pattern all-to-all --ranks 6",
            ] {
                let output = command(arguments).output().unwrap();
                assert!(output.status.success() && output.stderr.is_empty(), "{output:?}");
            }
            server.signal(Signal::TERM);
            assert!(server.wait().success());
            let said = std::io::read_to_string(server.0.stderr.take().unwrap()).unwrap();
            assert!(said.contains("serving 1 file") && said.lines().count() == 1, "{said}");
        }
    }
}

mod mistakes {
    use super::*;

    #[test]
    fn serve_refuses_to_replace_a_data_file_before_it_reads_any() {
        let (folder, data) = Folder::with_data(100);
        // Reading this would never end.
        mkfifoat(CWD, folder.path("slow"), Mode::RWXU).unwrap();
        symlink("data", folder.path("link")).unwrap();
        fs::write(folder.path("hosts"), "bt-node1\n").unwrap();
        for name in ["data", "link", "hosts", "absent/addr", "."] {
            let mut serve = folder.command(&format!("serve --address-file {name} slow"));
            assert_eq!(Running::start(serve.stderr(Stdio::null())).wait().code(), Some(1));
        }
        fails(
            &mut folder.command("serve --address-file data hosts"),
            &["data", "holds no address"],
        );
        assert_eq!(fs::read(folder.path("data")).unwrap(), data);
    }

    #[test]
    fn serve_refuses_to_write_its_address_over_a_disk() {
        use rustix::fs::{FileType, makedev, mknodat};
        let (folder, _) = Folder::with_data(100);
        // Only root may make one. No driver has the number 0.
        let disk = folder.path("disk");
        if mknodat(CWD, disk, FileType::BlockDevice, Mode::RWXU, makedev(0, 1)).is_ok() {
            fails(&mut folder.command("serve --address-file disk data"), &["block device"]);
        }
    }

    #[test]
    fn serve_spares_a_file_that_appears_while_it_loads() {
        let folder = Folder::new();
        mkfifoat(CWD, folder.path("slow"), Mode::RWXU).unwrap();
        let mut server = Running::start(&mut folder.command("serve --address-file addr slow"));
        let pipe = File::create(folder.path("slow")).unwrap();
        fs::write(folder.path("addr"), "notes").unwrap();
        drop(pipe);
        assert_eq!(server.wait().code(), Some(1));
        assert_eq!(fs::read(folder.path("addr")).unwrap(), b"notes");
    }

    #[test]
    fn get_spares_the_address_file_and_the_first_match_of_a_pattern() {
        let (folder, data) = Folder::with_data(100);
        let _server = folder.serve(&["data"]);
        fs::write(folder.path("before"), "old").unwrap();
        fails(&mut folder.get("data -o ./addr"), &["it is the address file"]);
        fails(&mut folder.get("-o before data"), &["pattern", "put the key before -o"]);
        assert_eq!(fs::read(folder.path("before")).unwrap(), b"old");
        for (arguments, out) in [("-o new data", "new"), ("data -o before", "before")] {
            fetches(&mut folder.get(arguments), 100);
            assert_eq!(fs::read(folder.path(out)).unwrap(), data);
        }
    }

    #[test]
    fn each_is_named_and_leaves_nothing_behind() {
        let (folder, _) = Folder::with_data(100);
        fs::create_dir(folder.path("sub")).unwrap();
        fs::write(folder.path("sub/data"), "").unwrap();
        let cases: [(&str, &[&str]); 18] = [
            ("serve --address-file addr absent", &["cannot read absent"]),
            ("serve --address-file addr /proc/self/mem", &["cannot read /proc/self/mem"]),
            ("serve --address-file addr sub", &["sub is a directory"]),
            ("serve --address-file addr data sub/data", &["sub/data", "same name"]),
            ("serve --address-file data data", &["also the address file"]),
            ("serve --address-file absent/addr data", &["cannot write", "absent/addr"]),
            ("serve --address-file addr --provider pigeon data", &["pigeon", "tcp"]),
            ("serve --address-file addr --provider tcp --interface nic9 data", &["nic9"]),
            ("get --address-file absent data -o out", &["absent", "No such file"]),
            ("get --address-file data data -o out", &["not an address"]),
            ("get --address-file data data -o out --timeout -1", &["timeout must be"]),
            ("bench --provider pigeon", &["pigeon", "failed"]),
            ("bench --size 64,lots", &["lots", "64KiB"]),
            ("bench --size 3TiB", &["cannot allocate"]),
            ("bench --iters 0", &["--iters"]),
            ("bench --ranks 3", &["pair takes 2 ranks"]),
            ("bench --pattern exchange --window 2", &["--window"]),
            ("bench --pattern incast --ranks 99999", &["launcher"]),
        ];
        for (arguments, words) in cases {
            fails(&mut folder.command(arguments), words);
            assert_eq!(folder.names(), ["data", "sub"], "{arguments}");
        }
        let misspelt = ("BATCH_TRANSPORT_CHUNKS", "1");
        fails(folder.command("info").envs([misspelt]), &[misspelt.0, "unknown setting"]);
        fails(folder.command("info").stdout(closed_pipe()), &["cannot write to stdout"]);
    }
}

mod info {
    use super::*;

    #[test]
    fn shows_the_library_the_providers_and_the_choice() {
        let folder = Folder::new();
        let [info] = &json_lines(&mut folder.command("info"))[..] else { panic!("not one line") };
        let providers = info["providers"].as_array().unwrap();
        let tcp = providers.iter().find(|provider| provider["name"] == "tcp").unwrap();
        assert!(tcp["unavailable"].is_null() && tcp["devices"][0].is_string(), "{tcp}");
        assert!(fs::exists(info["libfabric_path"].as_str().unwrap()).unwrap());

        let text = stdout_of(&mut folder.command("info"));
        for field in ["libfabric", "libfabric_path", "choice", "reason"] {
            assert!(text.contains(info[field].as_str().unwrap()), "{field} in {text}");
        }
        assert!(text.contains("share pages") && text.contains("locked memory"), "{text}");
    }

    #[test]
    fn says_what_is_missing_and_what_still_works_without_libfabric() {
        let folder = Folder::new();
        let missing = ("BATCH_TRANSPORT_LIBFABRIC", "/nonexistent/libfabric.so.1");
        let text = stdout_of(folder.command("info").envs([missing]));
        assert!(text.contains(missing.1) && text.contains("share pages"), "{text}");
        let info = &json_lines(folder.command("info").envs([missing]))[0];
        assert!(info["libfabric"].is_null() && info["libfabric_error"].is_string(), "{info}");
    }
}

mod bench {
    use super::*;

    #[test]
    fn every_pattern_reports_each_size_as_carried_by_the_provider() {
        let folder = Folder::new();
        for (pattern, ranks, window, fetches) in [
            ("pair", 2, 3, 3),
            ("incast", 3, 2, 4),
            ("broadcast", 3, 2, 4),
            ("all-to-all", 3, 1, 6),
            ("exchange", 3, 1, 6),
        ] {
            let options = format!("--pattern {pattern} --ranks {ranks} --window {window}");
            let results =
                json_lines(&mut folder.bench(&format!("{options} --iters 4 --size 0,1,100KiB")));
            assert_eq!(results.len(), 3);
            for (result, size) in results.iter().zip([0, 1, 102_400]) {
                let number = |name: &str| result[name].as_f64().unwrap();
                let counts = ["size", "iters", "window", "ranks"].map(number);
                assert_eq!(counts, [size, 4, window, ranks].map(f64::from), "{result}");
                assert_eq!([&result["pattern"], &result["path"]], [pattern, "fabric"]);
                assert!(result["provider"].is_string() && result["libfabric"].is_string());
                assert_eq!(result["verified"], true);

                let bytes = f64::from(fetches * size);
                assert!(number("fabric_bytes") >= 5.0 * bytes, "{result}");
                assert_eq!(number("shared_bytes") + number("copied_bytes"), 0.0);
                assert!((number("gbps") * number("median_us") * 1e3 - bytes).abs() < 0.01);
                assert!(["fastest_us", "median_us", "p99_us"].map(number).is_sorted(), "{result}");
                assert!(number("fastest_us") > 0.0 && number("peak_rss_bytes") > 0.0);
                assert_eq!(result["blocked_share"].is_number(), pattern == "exchange");
            }
        }
        assert!(folder.names().is_empty());
    }

    #[test]
    fn on_one_host_each_large_sample_maps_and_reads_a_new_generation() {
        let results = json_lines(&mut Folder::new().command("bench --iters 3 --size 64,2MiB"));
        for result in &results {
            assert_eq!([&result["path"], &result["provider"]], ["same-host", "host"]);
            assert!(result["read"] == true && result["fabric_bytes"] == 0, "{result}");
        }
        let large = |name: &str| results[1][name].as_f64().unwrap();
        assert!(large("shared_bytes") >= f64::from(4 * (2 << 20)));
        assert!(large("publish_and_fetch_us") > large("median_us"));
    }

    #[test]
    fn the_table_has_a_heading_and_a_row_for_each_size() {
        let table = stdout_of(&mut Folder::new().bench("--iters 2 --size 64,4KiB --read"));
        let [heading, _, row] = table.lines().collect::<Vec<_>>()[..] else { panic!("{table}") };
        assert!(heading.contains("median") && row.contains("4.00 KiB"), "{table}");
        assert!(row.contains("libfabric") && row.contains("every byte read"), "{table}");
    }

    #[test]
    fn a_launchers_processes_are_the_ranks() {
        let folder = Folder::new();
        let launched = |rank: u32, more: &str| {
            let mut bench = folder.bench(&format!("--bootstrap-dir . --pattern incast {more}"));
            bench.env("PMI_SIZE", "3").env("PMI_RANK", rank.to_string());
            bench
        };
        fails(&mut launched(0, "--ranks 5"), &["the launcher started 3"]);
        let mut stranger = launched(0, "--job other");
        fails(
            stranger.env("BATCH_TRANSPORT_BOOTSTRAP_TIMEOUT", "0.1"),
            &["agree on the job's name"],
        );
        let small = "--size 64 --iters 2";
        let others = [0, 1].map(|rank| Running::start(&mut launched(rank, small)));
        assert_eq!(json_lines(&mut launched(2, small))[0]["ranks"], 3);
        assert!(others.into_iter().all(|mut rank| rank.wait().success()));
    }

    /// A run that would take hours, and its two ranks once they have opened their transports.
    fn long_run(folder: &Folder) -> (Running, Vec<Pid>) {
        let parent = Running::start(&mut folder.bench("--size 64 --iters 4000000000"));
        let ranks = eventually("both ranks have a polling thread", || {
            let pids = fs::read_dir("/proc").unwrap().flatten();
            let pids =
                pids.filter_map(|entry| Pid::from_raw(entry.file_name().to_str()?.parse().ok()?));
            let is_child = |pid: &Pid| status(*pid, "PPid") == Some(parent.0.id().to_string());
            let ranks: Vec<_> = pids.filter(is_child).collect();
            let open = ranks.iter().all(|&rank| status(rank, "Threads").is_some_and(|n| n != "1"));
            (ranks.len() == 2 && open).then_some(ranks)
        });
        (parent, ranks)
    }

    fn status(pid: Pid, name: &str) -> Option<String> {
        let text = fs::read_to_string(format!("/proc/{}/status", pid.as_raw_nonzero())).ok()?;
        text.lines().find_map(|line| Some(line.strip_prefix(name)?.strip_prefix(":\t")?.into()))
    }

    fn await_death(ranks: &[Pid]) {
        let dead = |&rank: &Pid| status(rank, "State").is_none_or(|state| state.starts_with('Z'));
        eventually("the ranks end", || ranks.iter().all(dead).then_some(()));
    }

    #[test]
    fn ranks_die_with_their_parent_and_a_dead_rank_fails_the_run() {
        let folder = Folder::new();
        let (mut parent, ranks) = long_run(&folder);
        kill_process(ranks[0], Signal::KILL).unwrap();
        assert_eq!(parent.wait().code(), Some(1));
        await_death(&ranks);

        for signal in [Signal::TERM, Signal::KILL] {
            assert!(folder.names().is_empty());
            let (mut parent, ranks) = long_run(&folder);
            parent.signal(signal);
            assert_eq!(parent.wait().signal(), Some(signal.as_raw()));
            await_death(&ranks);
        }
    }
}
