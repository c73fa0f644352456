//! QEMU's command lines, tuned to use little CPU under emulation.

use std::path::Path;
use std::process::Command;

use anyhow::{Context, Result, ensure};

use super::{GuestOptions, Ports};
use crate::azure::Machine;

/// `norandmaps` matters most: QEMU translates a program again for each address that it is loaded at.
const KERNEL_FLAGS: &str = "root=/dev/nvme0n1 rw rootwait rootflags=noinit_itable console=ttyS0 quiet panic=-1 \
    norandmaps mitigations=off init_on_alloc=0 audit=0 apparmor=0 cryptomgr.notests no_timer_check tsc=reliable \
    systemd.journald.forward_to_console=1";

/// Makes a disk of the VM's size, which holds only its changes to the image.
pub(super) async fn create_disk(options: &GuestOptions, machine: &Machine, disk: &Path) -> Result<()> {
    let mut command = tokio::process::Command::new("qemu-img");
    command.args(["create", "-f", "qcow2", "-F", "raw", "-b"]).arg(options.image.join("disk")).arg(disk);
    let output =
        command.arg(format!("{}G", machine.disk_gib)).output().await.context("cannot run qemu-img")?;
    ensure!(output.status.success(), "qemu-img failed: {}", String::from_utf8_lossy(&output.stderr));
    Ok(())
}

/// The guest has the processors and the memory of the VM's size. Its console is standard output.
pub(super) fn qemu(
    options: &GuestOptions,
    ports: &Ports,
    machine: &Machine,
    disk: &Path,
    agent_port: u16,
) -> Result<Command> {
    let Machine { hostname, size, .. } = machine;
    ensure!(size.arch == "amd64", "{} is {}, and guests are amd64", size.name, size.arch);
    let mut command = Command::new("qemu-system-x86_64");
    command.args(["-nodefaults", "-no-user-config", "-no-reboot", "-display", "none", "-serial", "stdio"]);
    command.args(match options.kvm {
        true => ["-accel", "kvm", "-cpu", "host"],
        false => ["-accel", "tcg", "-cpu", "qemu64"],
    });
    command.args(["-smp", &size.vcpus_available.to_string(), "-m", &size.memory_mib.to_string()]);

    let azure_ports = ports.azure.iter().map(u16::to_string).collect::<Vec<_>>().join(",");
    command.arg("-kernel").arg(options.image.join("kernel")).arg("-append").arg(format!(
        "{KERNEL_FLAGS} systemd.hostname={hostname} systemd.setenv=API_PORT={} systemd.setenv=HOST_PORTS={azure_ports}",
        ports.api_server
    ));

    command.args(["-device", "nvme,serial=tenon"]);
    let data_disk = options.data_disk.as_deref().map(|file| (file, "format=raw,readonly=on"));
    for (number, (file, format)) in (1..).zip([(disk, "format=qcow2")].into_iter().chain(data_disk)) {
        // A comma in an option's value is written twice.
        let file = file.to_str().context("a disk's path is not UTF-8")?.replace(',', ",,");
        command.arg("-drive").arg(format!("id=disk{number},if=none,cache=unsafe,{format},file={file}"));
        command.arg("-device").arg(format!("nvme-ns,drive=disk{number},nsid={number}"));
    }

    command.args(["-netdev", &network(ports), "-device", "virtio-net-pci,netdev=net,romfile="]);
    command.arg("-chardev").arg(format!("socket,id=agent,host=127.0.0.1,port={agent_port}"));
    command.args(["-device", "virtio-serial-pci", "-device", "virtserialport,chardev=agent"]);
    Ok(command)
}

/// `restrict=on` drops every packet but those to a forwarded port. A forward to `tcp:` would carry only one
/// connection, so each gets a socat.
fn network(ports: &Ports) -> String {
    let forwards = ports.azure.iter().chain([&ports.api_server]);
    forwards.fold("user,id=net,restrict=on,ipv6=off".to_owned(), |all, port| {
        format!("{all},guestfwd=tcp:10.0.2.100:{port}-cmd:socat - TCP:127.0.0.1:{port}")
    })
}
