//! The controller's logs: one JSON object on each line.

use std::{fs::OpenOptions, io, sync::Arc};

use anyhow::Context;
use tracing::Level;
use tracing_subscriber::{
    filter::Targets,
    fmt::writer::{BoxMakeWriter, MakeWriterExt},
    prelude::*,
};

#[derive(clap::Args)]
#[group(id = "logging")]
pub struct Args {
    /// The least important lines to log: debug, info, warn or error
    #[arg(long, env, default_value = "info", value_parser = level)]
    log_level: Level,
    /// Where logs go, separated by commas: stdout, stderr or files
    #[arg(long, env, default_value = "stdout", value_delimiter = ',')]
    log_output_paths: Vec<String>,
}

impl Args {
    pub fn install(&self) -> anyhow::Result<()> {
        let mut writer = BoxMakeWriter::new(io::sink);
        for path in &self.log_output_paths {
            writer = BoxMakeWriter::new(writer.and(open(path)?));
        }
        // Only Tenon's own crates log. Libraries log request bodies at debug level, and those can hold secrets.
        let filter = Targets::new().with_target("tenon", self.log_level);
        let format = tracing_subscriber::fmt::layer()
            .json()
            .flatten_event(true)
            .with_current_span(true)
            .with_span_list(false)
            .with_target(false)
            .with_writer(writer);
        Ok(tracing_subscriber::registry().with(format).with(filter).try_init()?)
    }
}

/// An empty level is Karpenter's way to ask for the default.
fn level(text: &str) -> Result<Level, &'static str> {
    match text {
        "debug" => Ok(Level::DEBUG),
        "info" | "" => Ok(Level::INFO),
        "warn" => Ok(Level::WARN),
        "error" => Ok(Level::ERROR),
        _ => Err("must be debug, info, warn or error"),
    }
}

fn open(path: &str) -> anyhow::Result<BoxMakeWriter> {
    Ok(match path {
        "stdout" | "" => BoxMakeWriter::new(io::stdout),
        "stderr" => BoxMakeWriter::new(io::stderr),
        _ => {
            let file = OpenOptions::new().create(true).append(true).open(path);
            BoxMakeWriter::new(Arc::new(file.with_context(|| format!("cannot open the log file {path}"))?))
        }
    })
}
