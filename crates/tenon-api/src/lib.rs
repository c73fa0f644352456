//! Tenon's cloud-neutral Kubernetes API.
