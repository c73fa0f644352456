//! `tenon sandbox`: a local cluster with an emulated Azure.

use std::{path::PathBuf, process::ExitCode, time::Duration};

use anyhow::Context;
use tenon_report::output::{BOLD, Format, PLAIN, Page, Report, cost, price};
use tenon_sandbox::{
    EmulatorOptions, Fault, GuestOptions, Handle, Manifests, Options, Sandbox, binaries, parse_duration,
};

use crate::{manifests, signals::interruption};

const DEFAULT_CLASS: &str = include_str!("../../../../config/examples/sandbox-class.yaml");

#[derive(clap::Args)]
pub struct Args {
    #[command(subcommand)]
    command: Command,
}

#[derive(clap::Subcommand)]
enum Command {
    /// Run a sandbox until it is interrupted
    Up(Up),
    /// List the VMs, NICs and disks of a running sandbox
    Resources {
        /// The directory given to `up`
        #[arg(long)]
        dir: PathBuf,
        #[arg(short, long, value_enum, default_value_t)]
        output: Format,
    },
    /// Make something go wrong in a running sandbox, or put it right
    #[command(subcommand_value_name = "FAULT", subcommand_help_heading = "Faults")]
    Inject {
        /// The directory given to `up`
        #[arg(long)]
        dir: PathBuf,
        #[command(subcommand)]
        fault: Fault,
    },
    /// Print the paths of the Kubernetes programs, after fetching them if need be
    Binaries,
}

#[derive(clap::Args)]
struct Up {
    /// Where to keep the kubeconfig, the logs and the cluster's data
    #[arg(long)]
    dir: PathBuf,
    /// Do not start the controller
    #[arg(long)]
    no_controller: bool,
    /// Install no CRD, role or node class
    #[arg(long, requires = "no_controller")]
    no_crds: bool,
    /// The time from a VM's start to its bootstrap script
    #[arg(long, default_value = "2s", value_parser = parse_duration)]
    boot_delay: Duration,
    /// The most that is added to the boot delay at random
    #[arg(long, default_value = "0", value_parser = parse_duration)]
    boot_jitter: Duration,
    /// Turn Azure's rate limits off
    #[arg(long)]
    no_throttling: bool,
    /// Record the writes to the API server, and the controller's reads, in audit.log
    #[arg(long)]
    audit_log: bool,
    /// Feature gates of the Kubernetes programs, such as DRAExtendedResource=true
    #[arg(long, value_name = "GATES")]
    kubernetes_feature_gates: Option<String>,
    /// Put a proxy between the controller and the API server, for the faults that need one
    #[arg(long, conflicts_with = "no_crds")]
    api_proxy: bool,
    /// Boot each VM as a QEMU guest with a real kubelet, from the image in this folder
    #[arg(long, value_name = "DIR")]
    guest_image: Option<PathBuf>,
    /// A file that each guest can read as /dev/nvme0n2
    #[arg(long, value_name = "FILE", requires = "guest_image")]
    guest_data: Option<PathBuf>,
    /// Run the guests with KVM, in place of software emulation
    #[arg(long, requires = "guest_image")]
    guest_kvm: bool,
    /// Flags for `tenon run`
    #[arg(last = true)]
    flags: Vec<String>,
}

#[tokio::main]
pub async fn run(args: Args) -> anyhow::Result<ExitCode> {
    match args.command {
        Command::Up(args) => {
            let interrupted = interruption()?;
            tokio::select! {
                () = interrupted => {}
                outcome = up(args) => outcome?,
            }
        }
        Command::Resources { dir, output } => {
            Inventory(Handle::open(&dir).await?.resources().await?).print(output)?
        }
        Command::Inject { dir, fault } => Handle::open(&dir).await?.inject(fault).await?,
        Command::Binaries => {
            let found = binaries::locate().await?;
            let mut page = Page::default();
            let paths =
                [found.etcd, found.api_server, found.scheduler, found.controller_manager, found.kubectl];
            paths.iter().chain(&found.kubeadm).for_each(|path| _ = page.line(PLAIN, path.display()));
            page.print()?;
        }
    }
    Ok(ExitCode::SUCCESS)
}

/// A sandbox in `dir` that runs this binary as its controller, with the shipped manifests and sizes.
pub fn options(dir: PathBuf) -> anyhow::Result<Options> {
    let sizes = serde_json::from_value(serde_json::to_value(tenon_azure::sizes::builtin())?)?;
    Ok(Options {
        dir,
        azure: EmulatorOptions::new(sizes),
        manifests: Some(Manifests {
            crds: manifests::CRDS.iter().map(|crd| (*crd).to_owned()).collect(),
            roles: manifests::RBAC.to_owned(),
            default_class: DEFAULT_CLASS.to_owned(),
        }),
        controller: std::env::current_exe().context("cannot find the tenon binary")?,
        controller_flags: Vec::new(),
        start_controller: true,
        audit_log: false,
        feature_gates: None,
        api_proxy: false,
        guests: None,
    })
}

async fn up(args: Up) -> anyhow::Result<()> {
    let defaults = options(args.dir)?;
    let sandbox = Sandbox::start(Options {
        azure: EmulatorOptions {
            boot_delay: args.boot_delay,
            boot_jitter: args.boot_jitter,
            throttling: !args.no_throttling,
            ..defaults.azure
        },
        manifests: defaults.manifests.filter(|_| !args.no_crds),
        controller_flags: args.flags,
        start_controller: !args.no_controller,
        audit_log: args.audit_log,
        feature_gates: args.kubernetes_feature_gates,
        api_proxy: args.api_proxy,
        guests: args.guest_image.map(|image| GuestOptions {
            image,
            data_disk: args.guest_data,
            kvm: args.guest_kvm,
        }),
        ..defaults
    })
    .await?;

    let info = sandbox.handle().info();
    let mut page = Page::default();
    page.line(BOLD, "The sandbox is ready. Ctrl-C stops it.");
    page.line(PLAIN, format_args!("  kubeconfig      {}", info.kubeconfig.display()));
    page.line(PLAIN, format_args!("  kubectl         {}", info.kubectl.display()));
    if !args.no_controller {
        page.line(PLAIN, format_args!("  controller log  {}", info.controller_log.display()));
        page.line(PLAIN, format_args!("  metrics         {}", info.metrics_url));
    }
    // A closed standard output is no reason to stop the cluster.
    let _ = page.print();
    Err(sandbox.failure().await)
}

#[derive(serde::Serialize)]
struct Inventory(tenon_sandbox::Resources);

impl Report for Inventory {
    fn write(&self, page: &mut Page) {
        let Self(all) = self;
        let or_dash = |text: &Option<String>| text.clone().unwrap_or_else(|| "-".to_owned());
        let vms = all.vms.iter().map(|vm| {
            let state = format!("{}/{}", vm.provisioning_state, or_dash(&vm.power_state));
            (
                PLAIN,
                [
                    vm.name.clone(),
                    vm.size.clone(),
                    or_dash(&vm.zone),
                    vm.priority.clone(),
                    state,
                    price(vm.price),
                ],
            )
        });
        page.table(["VM", "SIZE", "ZONE", "PRIORITY", "STATE", ">PRICE"], vms);
        page.section(
            PLAIN,
            "NICs without a VM",
            all.nics.iter().filter(|it| it.vm.is_none()).map(|it| &it.name),
        );
        page.section(
            PLAIN,
            "Disks without a VM",
            all.disks.iter().filter(|it| it.vm.is_none()).map(|it| &it.name),
        );
        let (vms, nics, disks) = (all.vms.len(), all.nics.len(), all.disks.len());
        page.gap().line(
            BOLD,
            format_args!("VMs: {vms}, NICs: {nics}, disks: {disks}; {}", cost(all.hourly_cost())),
        );
    }
}
