//! A local cluster with an Azure emulator and simulated kubelets.
