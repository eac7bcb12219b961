//! What `tests/bench` runs. Like a scenario, it panics at the first answer that is wrong.

mod answers;
mod commands;
mod compare;
mod figures;
mod fleet;
mod host;
mod http2;
mod load;
mod memory;
mod salt;
mod servers;
mod sign;
mod simulator;
mod store;
mod timing;
mod usage;

use std::fs;
use std::path::PathBuf;

use anyhow::Context;
use certmine_common::program;
use clap::{Parser, ValueEnum};
use figures::Figures;

/// With thousands of agents on one heap, glibc's allocator would take a fifth of their time.
#[global_allocator]
static ALLOCATOR: mimalloc::MiMalloc = mimalloc::MiMalloc;

/// Measures certmine beside its peers. docs/performance.md has the method.
#[derive(Parser)]
#[command(name = "tests/bench")]
#[command(after_help = "CERTMINE_BINARIES names a directory of ready programs, such as \
                        target/release, to use instead of building them.")]
struct Options {
    /// All of them by default
    suites: Vec<Suite>,
    /// Print one JSON object at the end, and the progress on standard error
    #[arg(long)]
    json: bool,
    /// Draw the comparisons with the peers, in SVG
    #[arg(long, value_name = "FILE")]
    chart: Option<PathBuf>,
    /// Leave the peers out
    #[arg(long, value_parser = ["certmine"])]
    only: Option<String>,
    /// A figure is the median of this many runs
    #[arg(long, default_value_t = 3, value_parser = size(1, 100))]
    rounds: usize,
    /// How long each run of signing lasts
    #[arg(long, default_value_t = 2, value_parser = size(1, 60))]
    seconds: usize,
    /// How many agents sign at once
    #[arg(long, default_value_t = 64, value_parser = size(1, 1024))]
    connections: usize,
    /// The sizes of the simulated fleets
    #[arg(long, default_value = "100,15000", value_delimiter = ',', value_parser = size(1, 50_000))]
    agents: Vec<usize>,
    /// How many certificates the store is filled with; a tenth of them is revoked
    #[arg(long, default_value_t = 1_000_000, value_parser = size(10, 10_000_000))]
    certificates: usize,
    /// How many real agents confirm a change
    #[arg(long, default_value_t = 100, value_parser = size(1, 1000))]
    hosts: usize,
}

#[derive(Clone, Copy, PartialEq, ValueEnum)]
enum Suite {
    /// Certificates a second, beside Vault and cfssl
    Sign,
    /// Memory, a mine change, a restart, a rotation and every command, with simulated agents
    Fleet,
    /// Signing, starting, searching and revoking in a full store
    Store,
    /// `apply`, a mine change and memory on real agents, beside Salt
    Host,
}

fn size(least: u64, most: u64) -> clap::builder::RangedU64ValueParser<usize> {
    clap::builder::RangedU64ValueParser::new().range(least..=most)
}

impl Options {
    fn has_peers(&self) -> bool {
        self.only.is_none()
    }
}

fn main() -> anyhow::Result<()> {
    let options = Options::parse();
    // Some of the peers listen on every interface.
    let routes = fs::read_to_string("/proc/self/net/route")?;
    anyhow::ensure!(routes.lines().count() <= 1, "this needs the namespace that tests/bench makes");

    let mut figures = Figures::new(options.json);
    let is_chosen = |suite: &&Suite| options.suites.is_empty() || options.suites.contains(suite);
    for suite in Suite::value_variants().iter().filter(is_chosen) {
        match suite {
            Suite::Sign => sign::run(&options, &mut figures),
            Suite::Fleet => fleet::run(&options, &mut figures),
            Suite::Store => store::run(&options, &mut figures),
            Suite::Host => host::run(&options, &mut figures),
        }
    }
    compare::add_ratios(&mut figures);
    if options.json {
        program::print_json(&figures.to_json())?;
    }
    if let Some(file) = &options.chart {
        fs::write(file, compare::chart(&figures))
            .with_context(|| format!("cannot write {}", file.display()))?;
    }
    Ok(())
}
