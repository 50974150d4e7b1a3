//! `bench`: times fetches between processes, through the public API with default settings.

mod content;
mod exchange;
mod generations;
mod idle_owner;
mod launch;
mod plan;
mod report;
mod team;

use std::path::PathBuf;

use batch_transport::{Bootstrap, Config};
use clap::value_parser;
use indicatif::{HumanBytes, ProgressBar};

use self::generations::Generations;
use self::launch::OwnRank;
use self::plan::{Pattern, Plan};
use self::report::{Carried, Report};
use self::team::Team;
use crate::terminal::{self, Result};
use crate::{Network, process};

/// A guard against a slip of the finger. A launcher may start more.
const MAX_OWN_RANKS: u32 = 1024;
/// A batch of this size takes the same path as any larger one.
const PROBE_LEN: usize = 4 << 20;

#[derive(clap::Args)]
#[command(after_help = "\
Examples:
  batch-transport bench --backend socket --size 64,4KiB,64MiB
  batch-transport bench --provider tcp --pattern incast --ranks 16 --json
  mpirun -n 2 --map-by node batch-transport bench --provider verbs --size 1GiB

Under a launcher, its processes are the ranks. Otherwise they are started on this host.")]
pub struct Options {
    #[command(flatten)]
    network: Network,
    /// Bytes per batch, such as 4096, 64KiB or 1G [default: 64 B to 64 MiB for pair, 256MiB for
    /// exchange, 128MiB for broadcast, else 16MiB]
    #[arg(long, value_name = "S[,S...]", value_delimiter = ',', value_parser = parse_size)]
    size: Vec<usize>,
    /// Samples per size [default: enough to move 1 GiB, from 3 to 5000]
    #[arg(long, value_name = "N", value_parser = value_parser!(u32).range(1..))]
    iters: Option<u32>,
    /// Fetches that a reader makes at once from each owner
    #[arg(long, value_name = "N", default_value_t = 1, value_parser = value_parser!(u16).range(1..))]
    window: u16,
    /// Who fetches from whom
    #[arg(long, value_enum, default_value_t = Pattern::Pair)]
    pattern: Pattern,
    /// The number of processes [default: 2 for pair, else 4]
    #[arg(long, value_name = "N", value_parser = value_parser!(u32).range(2..))]
    ranks: Option<u32>,
    /// Include reading every byte in a sample, as the same-host path always does
    #[arg(long)]
    read: bool,
    /// Publish a new batch before each sample of pair, as the other patterns always do
    #[arg(long)]
    replace: bool,
    /// Loop iterations in each step of exchange [default: as long as two transfers]
    #[arg(long, value_name = "N")]
    work: Option<u64>,
    /// Meet in this shared directory, under a launcher without PMIx
    #[arg(long, value_name = "DIR")]
    bootstrap_dir: Option<PathBuf>,
    /// A name for the job in --bootstrap-dir, where the launcher gives it no id
    #[arg(long, value_name = "NAME", requires = "bootstrap_dir")]
    job: Option<String>,
    /// Print a line of JSON per size
    #[arg(long)]
    json: bool,
}

fn parse_size(text: &str) -> std::result::Result<usize, &'static str> {
    let size = parse_size::parse_size(text.trim()).ok().and_then(|size| size.try_into().ok());
    size.ok_or("write a size as bytes or with a unit, such as 4096, 64KiB or 1G")
}

impl Options {
    fn sizes(&self) -> &[usize] {
        match self.pattern {
            _ if !self.size.is_empty() => &self.size,
            Pattern::Pair => &[64, 4 << 10, 64 << 10, 1 << 20, 64 << 20],
            Pattern::Incast | Pattern::AllToAll => &[16 << 20],
            Pattern::Broadcast => &[128 << 20],
            Pattern::Exchange => &[256 << 20],
        }
    }

    fn check(&self, ranks: u32) -> Result {
        let exchange = self.pattern == Pattern::Exchange;
        let mistake = match self.ranks {
            Some(asked) if asked != ranks => {
                format!("--ranks is {asked}, but the launcher started {ranks}")
            }
            _ if ranks < 2 => {
                "a benchmark needs at least 2 ranks, and the launcher started 1".into()
            }
            _ if self.pattern == Pattern::Pair && ranks != 2 => {
                format!("pair takes 2 ranks, not {ranks}; choose another --pattern")
            }
            _ if exchange && self.window > 1 => "exchange fetches one ahead; drop --window".into(),
            _ if !exchange && self.work.is_some() => "--work needs --pattern exchange".into(),
            _ => return Ok(()),
        };
        Err(mistake.into())
    }
}

pub fn run(options: &Options) -> Result {
    let mut config = options.network.config()?;
    let own_ranks = options.ranks.unwrap_or(if options.pattern == Pattern::Pair { 2 } else { 4 });
    let bootstrap = match (OwnRank::current()?, &options.bootstrap_dir) {
        (Some(me), _) => {
            if options.pattern == Pattern::Pair {
                me.bind_to_core(own_ranks, &mut config)?;
            }
            Some(me.bootstrap(own_ranks))
        }
        (None, Some(folder)) => {
            let bootstrap = Bootstrap::directory_from_env(folder.clone())?;
            Some(match &options.job {
                Some(name) => bootstrap.job(name),
                None => bootstrap,
            })
        }
        (None, None) => Bootstrap::from_launcher()?,
    };
    options.check(bootstrap.as_ref().and_then(Bootstrap::ranks).unwrap_or(own_ranks))?;
    match bootstrap {
        Some(bootstrap) => run_rank(options, config, bootstrap),
        None if own_ranks <= MAX_OWN_RANKS => launch::run_ranks(own_ranks),
        None => Err(format!("more than {MAX_OWN_RANKS} ranks need a launcher").into()),
    }
}

fn run_rank(options: &Options, config: Config, bootstrap: Bootstrap<'_>) -> Result {
    let carrier = if config.backend == "socket" { &config.backend } else { &config.provider };
    let carrier = Some(carrier.clone()).filter(|name| name != "auto");
    let mut team = Team::open(config, bootstrap)?;
    let mut generations = Generations::default();

    for (at, &size) in options.sizes().iter().enumerate() {
        let path = probe(&mut team, options.pattern, &mut generations, size)?;
        let plan = Plan {
            pattern: options.pattern,
            ranks: team.ranks,
            size,
            window: options.window.into(),
            iters: options.iters,
            read: options.read || path.same_host,
            work: options.work,
        };
        let report = measure(&mut team, &plan, &mut generations, options.replace || path.mapped)?;
        if !team.reports() {
            continue;
        }
        if let Some(name) = &carrier {
            report.require_carrier(name)?;
        }
        let result = report.to_json(&plan, team.transport.info(), path);
        match (options.json, at) {
            (true, _) => terminal::print(result)?,
            (false, 0) => terminal::print(report::heading() + "\n" + &report::as_row(&result))?,
            (false, _) => terminal::print(report::as_row(&result))?,
        }
    }
    Ok(team.transport.shutdown()?)
}

/// The ways that the job's batches travel. Across hosts, `auto` may use both.
#[derive(Clone, Copy)]
struct Path {
    fabric: bool,
    socket: bool,
    same_host: bool,
    /// Whether a reader maps the owner's pages, which it could do once for many samples.
    mapped: bool,
}

/// Finds the path by fetching once from every owner.
fn probe(
    team: &mut Team,
    pattern: Pattern,
    generations: &mut Generations,
    size: usize,
) -> Result<Path> {
    generations.publish(team, pattern, size.clamp(1, PROBE_LEN))?;
    team.barrier()?;
    let before = Carried::so_far(&*team.transport);
    for owner in pattern.owners(team.rank, team.ranks) {
        team.transport.request(owner, pattern.key(team.rank)).wait()?;
    }
    let Carried { fabric, socket, shared, copied, .. } =
        Carried::so_far(&*team.transport).since(before);
    let all = team.all_gather([fabric, socket, shared + copied, shared])?;
    let [fabric, socket, same_host, mapped] =
        [0, 1, 2, 3].map(|way| all.iter().any(|bytes| bytes[way] > 0));
    Ok(Path { fabric, socket, same_host, mapped })
}

fn measure(
    team: &mut Team,
    plan: &Plan,
    generations: &mut Generations,
    replaces: bool,
) -> Result<Report> {
    let bar = match team.reports() {
        true => terminal::count_bar(HumanBytes(plan.size as u64), plan.iters() as u64),
        false => ProgressBar::hidden(),
    };
    process::reset_peak_memory();
    let measured = if plan.pattern == Pattern::Pair && !replaces {
        generations.advance();
        idle_owner::measure(team, plan, generations.content(0), &bar)?
    } else {
        generations::measure(team, plan, generations, &bar)?
    };
    Report::gather(team, measured)
}
