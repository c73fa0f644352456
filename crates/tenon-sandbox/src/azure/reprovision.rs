//! A VM that Azure moves to another host. An ephemeral OS disk does not move with it.

use anyhow::{Result, ensure};

use super::cloud::Cloud;
use super::guest::Guest;
use crate::support::spawn_until;

impl Cloud {
    /// The VM stays running, and boots a fresh disk with the custom data and the scripts that it was first given.
    pub fn reprovision(&mut self, key: &str) -> Result<()> {
        let (guest, cloud, stop) = (Guest::new(&self.stop), self.this.clone(), self.stop.clone());
        let vm = self.vm(key)?;
        vm.check_not_deleting()?;
        ensure!(vm.power == Some("running"), "{key} is not running");
        ensure!(vm.spec.os_disk.ephemeral, "{key} has a managed OS disk, which would move with it");
        std::mem::replace(&mut vm.guest, guest.clone()).power_off();
        for script in vm.extensions.values().filter_map(|extension| extension.script.clone()) {
            // How Azure reports a second run is not known, so its outcome is shown nowhere.
            spawn_until(&stop, guest.clone().run_extension(cloud.clone(), key.to_owned(), Some(script)));
        }
        self.boot(key);
        Ok(())
    }
}
