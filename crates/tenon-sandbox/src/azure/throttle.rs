//! Azure's rate limits, as token buckets.

use std::collections::HashMap;
use std::time::Duration;

use super::cloud::Cloud;
use super::protocol::{ArmError, Outcome};
use tokio::time::Instant;

/// A bucket's name, its size, and its refill per minute.
#[derive(Clone, Copy)]
struct Limit(&'static str, u32, u32);

const READS: Limit = Limit("x-ms-ratelimit-remaining-subscription-reads", 250, 1500);
const WRITES: Limit = Limit("x-ms-ratelimit-remaining-subscription-writes", 200, 600);
const DELETES: Limit = Limit("x-ms-ratelimit-remaining-subscription-deletes", 200, 600);

#[derive(Default)]
pub(super) struct Buckets(HashMap<(&'static str, String), (f64, Instant)>);

impl Buckets {
    /// Takes a token, and returns how many are left.
    fn take(&mut self, Limit(name, size, per_minute): Limit, resource: &str) -> Outcome<u32> {
        let (size, rate, now) = (f64::from(size), f64::from(per_minute) / 60.0, Instant::now());
        if self.0.len() == self.0.capacity() {
            // Every bucket is full again after five minutes.
            self.0.retain(|_, (_, used)| now - *used < Duration::from_secs(300));
        }
        let (tokens, used) = self.0.entry((name, resource.to_owned())).or_insert((size, now));
        *tokens = (*tokens + (now - *used).as_secs_f64() * rate).min(size);
        *used = now;
        if *tokens < 1.0 {
            return Err(too_many_requests(name, ((1.0 - *tokens) / rate).ceil() as u64));
        }
        *tokens -= 1.0;
        Ok(*tokens as u32)
    }
}

impl Cloud {
    /// Charges a request to its buckets, and returns the header that tells what is left.
    pub fn throttle(&mut self, method: &str, path: &[&str]) -> Outcome<Option<(&'static str, String)>> {
        if !self.options.throttling {
            return Ok(None);
        }
        let general = match method {
            "GET" => READS,
            "DELETE" => DELETES,
            _ => WRITES,
        };
        let remaining = self.buckets.take(general, "")?;
        let change = |name| (Limit(name, 12, 4), Limit(name, 1500, 500));
        let (resource, (each, all)) = match (method, path) {
            ("GET", [.., "operations", id]) => {
                (*id, (Limit("GetOperation", 45, 15), Limit("GetOperation", 15_000, 5000)))
            }
            (_, [_, _, _, "microsoft.compute", "virtualmachines", vm, rest @ ..]) => match method {
                "GET" => (*vm, (Limit("GetVM", 36, 12), Limit("GetVM", 24_000, 8000))),
                "DELETE" => (*vm, change("DeleteVM")),
                "PUT" if rest.is_empty() && !self.vms.contains_key(*vm) => (*vm, change("PutVM")),
                _ => (*vm, change("UpdateVM")),
            },
            _ => {
                let shared = match (method, path) {
                    (_, [.., "microsoft.compute", "virtualmachines"]) => Some(Limit("ListVMs", 900, 300)),
                    ("GET", [_, _, _, "microsoft.network", ..]) => Some(Limit("NetworkReads", 10_000, 2000)),
                    (_, [_, _, _, "microsoft.network", ..]) => Some(Limit("NetworkWrites", 1000, 200)),
                    _ => None,
                };
                shared.map(|limit| self.buckets.take(limit, "")).transpose()?;
                return Ok(Some((general.0, remaining.to_string())));
            }
        };
        self.buckets.take(each, resource)?;
        self.buckets.take(all, "")?;
        Ok(Some((general.0, remaining.to_string())))
    }
}

pub(super) fn too_many_requests(limit: &str, seconds: u64) -> ArmError {
    let message = format!("Too many requests for {limit}. Please try again after '{seconds}' seconds.");
    ArmError { retry_after: Some(seconds), ..ArmError::new(429, "TooManyRequests", message) }
}
