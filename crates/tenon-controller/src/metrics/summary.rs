//! Quantiles of recent durations.

use std::{collections::VecDeque, fmt, time::Duration};

use tokio::time::Instant;

use super::page::Page;

const QUANTILES: [f64; 5] = [0.0, 0.5, 0.9, 0.99, 1.0];
const WINDOW: Duration = Duration::from_secs(600);
const MOST_KEPT: usize = 1024;

#[derive(Clone, Default)]
pub struct Summary {
    recent: VecDeque<(Instant, f64)>,
    sum: f64,
    count: u64,
}

impl Summary {
    pub fn observe(&mut self, value: f64) {
        if self.recent.len() == MOST_KEPT {
            self.recent.pop_front();
        }
        self.recent.push_back((Instant::now(), value));
        self.sum += value;
        self.count += 1;
    }

    pub fn write(&self, page: &mut Page, labels: &[(&str, &str)]) -> fmt::Result {
        let recent = self.recent.iter().filter(|(at, _)| at.elapsed() < WINDOW);
        let mut values: Vec<f64> = recent.map(|(_, value)| *value).collect();
        values.sort_by(f64::total_cmp);
        for quantile in QUANTILES {
            let rank = (quantile * values.len() as f64).ceil() as usize;
            let value = values.get(rank.saturating_sub(1)).copied().unwrap_or(f64::NAN);
            page.sample(&[labels, &[("quantile", &quantile.to_string())]].concat(), value)?;
        }
        page.part("_sum", labels, self.sum)?;
        page.part("_count", labels, self.count as f64)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn quantiles_are_of_the_latest_values_and_totals_of_all() {
        let (mut summary, mut text) = (Summary::default(), String::new());
        (1..=2048).for_each(|value| summary.observe(value.into()));
        summary.write(&mut Page::new(&mut text), &[]).unwrap();
        let values: Vec<_> = text.lines().filter_map(|line| line.split(' ').nth(1)).collect();
        assert_eq!(values, ["1025", "1536", "1946", "2038", "2048", "2098176", "2048"]);
    }
}
