//! `tenon migrate`: Karpenter's pools and classes as manifests for Tenon. It writes nothing to a cluster.

use std::{io::Write, path::PathBuf, process::ExitCode};

use anyhow::ensure;
use tenon_api::text::printable;
use tenon_azure_report::{
    OfflineAzure,
    aks::{AutoProvisioning, ManagedCluster},
    migration::{Finding, Migration},
};
use tenon_report::{
    cluster::{Kinds, Reader, read_cluster, read_files},
    output,
};

use crate::connection::{Connection, block_on};

#[derive(clap::Args)]
pub struct Args {
    /// Read these files, folders or - in place of the cluster
    #[arg(short, long = "filename", value_name = "PATH", num_args = 1.., conflicts_with_all = ["kubeconfig", "context"])]
    files: Vec<PathBuf>,
    /// What `az aks show` prints, or - for standard input. The classes get its subnet, network and kubelet identity
    #[arg(long, value_name = "FILE")]
    cluster: Option<PathBuf>,
    /// The agent pool whose subnet a class gets if it names none [default: the first system pool]
    #[arg(long, value_name = "NAME", requires = "cluster")]
    agent_pool: Option<String>,
    /// What to add to each pool's name, since the old and the new pool live side by side
    #[arg(long, default_value = "-tenon", allow_hyphen_values = true, value_parser = suffix)]
    suffix: String,
    /// yaml has the findings as comments; json has `manifests` and `findings`
    #[arg(short, long, value_enum, default_value_t)]
    output: Format,
    #[command(flatten)]
    connection: Connection,
}

#[derive(Clone, Copy, Default, clap::ValueEnum)]
enum Format {
    #[default]
    Yaml,
    Json,
}

fn suffix(text: &str) -> Result<String, &'static str> {
    let is_valid = text.chars().all(|c| matches!(c, 'a'..='z' | '0'..='9' | '-')) && !text.ends_with('-');
    if is_valid && !text.is_empty() {
        Ok(text.to_owned())
    } else {
        Err("use a-z, 0-9 and -, and do not end with -")
    }
}

pub fn run(args: Args) -> anyhow::Result<ExitCode> {
    ensure!(
        args.cluster.as_ref().is_none_or(|path| !args.files.contains(path)),
        "--cluster and --filename cannot read the same input"
    );
    let read = |path| ManagedCluster::read(path, args.agent_pool.as_deref(), AutoProvisioning::Warn);
    let cluster = args.cluster.as_deref().map(read).transpose()?;
    let (mut migration, kinds) = (Migration::new(args.suffix, cluster), Kinds::of::<OfflineAzure>());
    let reader: &mut Reader = &mut |kind, object, unknown| migration.add(kind, object, unknown);
    if args.files.is_empty() {
        block_on(async {
            let client = args.connection.client().await?;
            for kind in kinds.all().filter(|kind| Migration::reads(kind)) {
                read_cluster(&client, kind, reader, output::warn).await?;
            }
            Ok(())
        })?;
    } else {
        read_files(&kinds, &args.files, "default", reader, output::warn)?;
    }
    let outcome = migration.finish();
    ensure!(
        !(outcome.manifests.is_empty() && outcome.findings.is_empty()),
        "found no NodePool or AKSNodeClass of Karpenter's to convert"
    );

    let mut text = String::new();
    match args.output {
        Format::Json => text = serde_json::to_string_pretty(&outcome)? + "\n",
        Format::Yaml => {
            for Finding { object, field, message } in &outcome.findings {
                // YAML 1.1 parsers end a comment at these separators too.
                let line = printable(&format!("{object}: {field}: {message}"))
                    .replace(['\u{2028}', '\u{2029}'], " ");
                text += &format!("# {line}\n");
                output::warn(line);
            }
            for manifest in &outcome.manifests {
                text += &format!("---\n{}", serde_saphyr::to_string(manifest)?);
            }
        }
    }
    std::io::stdout().write_all(text.as_bytes())?;
    Ok(ExitCode::SUCCESS)
}
