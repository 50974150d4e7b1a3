//! The choice of provider and devices, and what opening does to the process.

use super::*;
use crate::address::socket_address;
use crate::error::{Error, ErrorKind};
use crate::ofi::providers::Medium;
use crate::ofi::survey::survey;

fn named(provider: &str) -> Config {
    Config { provider: provider.into(), ..Config::default() }
}

/// The provider under test if it is a variant of tcp, and otherwise tcp.
fn sockets() -> Config {
    if provider().medium == Medium::Sockets { config() } else { named("tcp") }
}

fn between_hosts(tcp_interfaces: Result<Vec<String>>) -> Surroundings {
    Surroundings {
        tcp_interfaces,
        remote_networks: Some(Default::default()),
        ..Surroundings::alone()
    }
}

fn refusal(config: &Config) -> Error {
    open_locally(config).err().expect("it should be refused")
}

#[test]
fn auto_takes_the_first_provider_that_opens_by_name_and_says_why_not_the_others() {
    let auto = open_locally(&named("auto")).unwrap();
    let chosen = Provider::AUTOMATIC.into_iter().find_map(|alias| {
        let error = match open_locally(&named(alias)) {
            Ok(fabric) => return Some(fabric.address.provider),
            Err(error) => error,
        };
        assert_eq!(error.kind(), ErrorKind::Unavailable);
        let cause = error.message().strip_prefix(&format!("provider {alias} cannot be used: "));
        assert!(auto.reason.contains(&format!("not {alias} ({})", cause.unwrap())), "{error}");
        None
    });
    assert_eq!(chosen, Some(auto.address.provider));

    let survey = survey(&Config { backend: "fabric".into(), ..named("auto") });
    assert_eq!((survey.choice, survey.reason), (chosen, auto.reason));
    let tcp = survey.providers.iter().find(|provider| provider.name == "tcp").unwrap();
    assert!(tcp.unavailable.is_none() && tcp.devices.contains(&"lo".into()), "{tcp:?}");
}

#[test]
fn unknown_providers_and_interfaces_are_refused_with_the_choices() {
    let error = refusal(&named("tpc"));
    assert_eq!(error.kind(), ErrorKind::InvalidInput);
    assert!(error.message().contains("tpc") && error.message().contains("verbs"), "{error}");

    for interface in ["nope0", "0.0.0.0"] {
        let error = refusal(&Config { interface: vec![interface.into()], ..sockets() });
        assert_eq!(error.kind(), ErrorKind::InvalidInput);
        assert!(error.message().contains("lo (127.0.0.1)"), "{error}");
    }
}

#[test]
fn shm_needs_libfabric_2_and_one_host() {
    let version = open_locally(&named("tcp")).unwrap().address.version;
    match open_locally(&named("shm")) {
        Ok(_) => assert!(version >= (2, 0)),
        Err(error) => assert!(version < (2, 0) && error.message().contains("2.0"), "{error}"),
    }
    let error = open(&named("shm"), &between_hosts(Ok(Vec::new()))).err().unwrap();
    assert!(error.message().contains("other hosts"), "{error}");
}

#[test]
fn named_interfaces_are_one_rail_each_and_override_the_default() {
    let no_default = between_hosts(Err(Error::invalid("no route")));
    let error = open(&sockets(), &no_default).err().unwrap();
    assert!(error.message().contains("no route"), "{error}");

    let interface = ["127.0.0.2", "lo", "127.0.0.1"].map(String::from).into();
    let fabric = open(&Config { interface, ..sockets() }, &no_default).unwrap();
    let ip = |name: &Vec<u8>| socket_address(name).unwrap().ip().to_string();
    assert_eq!(
        fabric.address.rails.iter().map(|it| ip(&it.name)).collect::<Vec<_>>(),
        ["127.0.0.2", "127.0.0.1"]
    );
    assert!(fabric.address.loopback);
    assert_eq!(fabric.nics[0].traits().window, 2..=2);
}

#[test]
fn a_port_is_refused_while_in_use_and_free_again_after_a_close() {
    // An address of its own, so that no other test can take the port in between.
    let config = Config { interface: vec!["127.0.0.77".into()], ..sockets() };
    let first = Pair::on(&config);
    let name = first.owner.nic.name().to_vec();
    let config = Config { port: socket_address(&name).unwrap().port(), ..config };
    assert!(refusal(&config).message().contains("BATCH_TRANSPORT_PORT"), "{}", refusal(&config));

    drop(first.owner);
    // A child that another test is spawning holds every descriptor until it execs.
    until(|| open_locally(&config).is_ok());
    assert_eq!(Pair::on(&config).owner.nic.name(), name);
}

#[test]
fn opening_leaves_signal_handlers_alone() {
    let _connected = Pair::new();
    // Another test may have loaded the library, so this compares with how the process started.
    let status = libfabric_sys::as_guest(|| std::fs::read_to_string("/proc/self/status").unwrap());
    let caught = status.lines().find_map(|line| line.strip_prefix("SigCgt:")).unwrap();
    let caught = u64::from_str_radix(caught.trim(), 16).unwrap();
    for signal in [libc::SIGINT, libc::SIGILL, libc::SIGABRT, libc::SIGTERM] {
        assert_eq!(caught >> (signal - 1) & 1, 0, "signal {signal} has a handler");
    }
}
