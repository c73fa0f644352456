//! `tenon commitments import`.

use std::{io::Write, path::PathBuf, process::ExitCode};

use jiff::Timestamp;
use tenon_azure_report::commitments::Import;
use tenon_report::output;

#[derive(clap::Subcommand)]
pub enum Action {
    /// Print a Commitment for each reservation and savings plan in Azure's JSON listings. Contacts nothing
    Import {
        /// The listings, or - for standard input
        #[arg(value_name = "PATH", required_unless_present = "filename")]
        files: Vec<PathBuf>,
        /// The same, as in other commands
        #[arg(short, long, value_name = "PATH", num_args = 1..)]
        filename: Vec<PathBuf>,
        /// Keep only the reservations of this region
        #[arg(long, value_name = "REGION", value_parser = crate::source::region)]
        location: Option<String>,
        /// The percentage of each that this cluster may use
        #[arg(long, value_name = "PERCENT", default_value_t = 100, value_parser = clap::value_parser!(u8).range(1..=100))]
        share: u8,
    },
}

pub fn run(Action::Import { files, filename, location, share }: Action) -> anyhow::Result<ExitCode> {
    let import = Import { region: location, share: f64::from(share) / 100.0, now: Timestamp::now() };
    std::io::stdout().write_all(import.run(&[files, filename].concat(), output::warn)?.as_bytes())?;
    Ok(ExitCode::SUCCESS)
}
