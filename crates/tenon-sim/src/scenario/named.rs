//! Scenarios with names.
pub fn names() -> Vec<&'static str> {
    vec![]
}
pub fn scenario(_: &str, _: u64) -> Option<super::Scenario> {
    None
}
