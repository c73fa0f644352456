//! Karpenter's flags that have no effect in Tenon. They are accepted so that its settings carry over.

use clap::{ArgAction::Set, builder::BoolishValueParser};

#[derive(clap::Args)]
pub struct InertFlags {
    /// Tenon has no garbage collector to tune
    #[arg(long, env, default_value = "-1", allow_negative_numbers = true)]
    memory_limit: i64,
    /// Tenon's concurrency does not depend on its CPU request
    #[arg(long, env, default_value = "1000", allow_negative_numbers = true)]
    cpu_requests: i64,
    /// Tenon has no webhook to serve
    #[arg(long, env, default_value = "")]
    karpenter_service: String,
    /// A failure to log always goes to stderr
    #[arg(long, env, default_value = "stderr")]
    log_error_output_paths: String,
    /// A standby always keeps its index warm
    #[arg(long, env, action = Set, value_parser = BoolishValueParser::new(), num_args = 0..=1, default_value = "true", default_missing_value = "true")]
    disable_controller_warmup: bool,
    /// Resource claims are always planned for
    #[arg(long, env, action = Set, value_parser = BoolishValueParser::new(), num_args = 0..=1, default_value = "true", default_missing_value = "true")]
    ignore_dra_requests: bool,
    /// Tenon serves no profiles. True logs a warning
    #[arg(long, env, action = Set, value_parser = BoolishValueParser::new(), num_args = 0..=1, default_value = "false", default_missing_value = "true")]
    enable_profiling: bool,
}

impl InertFlags {
    /// Warns of each flag that asks for a feature that Tenon lacks.
    pub fn warn(&self) {
        if self.enable_profiling {
            tracing::warn!("--enable-profiling has no effect: Tenon serves no profiles");
        }
    }
}
