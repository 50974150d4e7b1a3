//! Runs the conformance suite across the processes of a job, to check your own hardware.
//!
//! ```sh
//! cargo build --release --features testing --example conformance
//! BATCH_TRANSPORT_PROVIDER=verbs mpirun -n 4 --map-by node target/release/examples/conformance
//! ```
//!
//! Under a launcher without PMIx, pass `--directory PATH`, an empty directory that all ranks
//! share. Any other argument keeps only the cases whose names contain it. With a provider named,
//! a case fails unless every byte went through that provider.

use std::process::ExitCode;

use batch_transport::testing::conformance::{self, Path, Suite};
use batch_transport::{Bootstrap, Config};

fn run() -> Result<ExitCode, Box<dyn std::error::Error>> {
    let arguments: Vec<String> = std::env::args().skip(1).collect();
    let (bootstrap, filter) = match &arguments.iter().map(String::as_str).collect::<Vec<_>>()[..] {
        ["--directory", path, filter @ ..] if filter.len() <= 1 => {
            (Bootstrap::directory_from_env(path)?, filter.concat())
        }
        filter if filter.len() <= 1 => {
            (Bootstrap::from_launcher()?.ok_or("start this with mpirun or srun")?, filter.concat())
        }
        _ => return Err("usage: conformance [--directory PATH] [FILTER]".into()),
    };
    let cases: Vec<_> = conformance::cases().filter(|name| name.contains(&filter)).collect();
    if cases.is_empty() {
        return Err(format!("no case's name contains {filter:?}").into());
    }

    // Every rank learns every result, so one reports them.
    let reports = bootstrap.rank().0 == 0;
    let config = Config::from_env()?;
    let path = match (&*config.backend, &*config.provider) {
        ("socket", _) => Some(Path::Socket),
        (backend, "auto") if backend != "fabric" => None,
        _ => Some(Path::Fabric),
    };
    let mut suite = Suite::join(config, bootstrap)?;
    if let Some(path) = path {
        suite = suite.expect_path(path);
    }
    let mut failed = 0;
    for name in &cases {
        let result = suite.run(name);
        failed += usize::from(result.is_err());
        match result {
            Ok(()) if reports => println!("ok     {name}"),
            Err(error) if reports => println!("FAILED {name}: {error}"),
            _ => {}
        }
    }
    if reports {
        println!("{} passed, {failed} failed", cases.len() - failed);
    }
    suite.finish()?;
    Ok(if failed == 0 { ExitCode::SUCCESS } else { ExitCode::FAILURE })
}

fn main() -> ExitCode {
    run().unwrap_or_else(|error| {
        eprintln!("error: {error}");
        ExitCode::FAILURE
    })
}
