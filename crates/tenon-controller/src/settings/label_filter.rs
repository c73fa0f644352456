//! Label selectors as kubectl takes them.

use std::str::FromStr;

use tenon_api::{Labels, Operator, Requirement, validation::is_label_key};

/// A label selector in kubectl's syntax. An empty one matches everything.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct LabelFilter(Vec<Requirement>);

impl LabelFilter {
    pub fn matches(&self, labels: &Labels) -> bool {
        self.0.iter().all(|requirement| requirement.matches(labels))
    }
}

impl FromStr for LabelFilter {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let mut in_set = false;
        let terms = text.split(|c| {
            in_set = c == '(' || (in_set && c != ')');
            c == ',' && !in_set
        });
        let parse = |term: &str| filter_term(term).ok_or_else(|| format!("{term:?} is not a label selector"));
        terms.map(str::trim).filter(|term| !term.is_empty()).map(parse).collect::<Result<_, _>>().map(Self)
    }
}

fn filter_term(term: &str) -> Option<Requirement> {
    let (key, operator, values) = if let Some((head, set)) = term.split_once('(') {
        let (key, word) = head.trim().split_once(' ')?;
        let operator =
            [("in", Operator::In), ("notin", Operator::NotIn)].into_iter().find(|o| o.0 == word.trim())?;
        (key, operator.1, set.strip_suffix(')')?.split(',').collect())
    } else if let Some((key, value)) = term.split_once("!=") {
        (key, Operator::NotIn, vec![value])
    } else if let Some((key, value)) = term.split_once("==").or(term.split_once('=')) {
        (key, Operator::In, vec![value])
    } else {
        term.strip_prefix('!')
            .map_or((term, Operator::Exists, vec![]), |key| (key, Operator::DoesNotExist, vec![]))
    };
    let requirement = Requirement::new(key.trim(), operator, values.into_iter().map(str::trim));
    let values_are_valid =
        requirement.values.iter().all(|value| tenon_api::validation::is_label_value(value));
    (is_label_key(&requirement.key) && values_are_valid).then_some(requirement)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn selectors_read_as_kubectl_reads_them() {
        let labels = Labels::from([("team".into(), "a".into()), ("tier".into(), "web".into())]);
        let matches = |text: &str| text.parse::<LabelFilter>().map(|filter| filter.matches(&labels)).ok();
        for text in ["", "team=a", "team == a, tier", "team in (b, a),tier!=db,!old", "old notin (x)"] {
            assert_eq!(matches(text), Some(true), "{text}");
        }
        for text in ["team=b", "team=a,!tier", "team notin (a,b)"] {
            assert_eq!(matches(text), Some(false), "{text}");
        }
        for text in ["team in (a", "team is (a)", "=a", "a b", "a=b=c"] {
            assert_eq!(matches(text), None, "{text}");
        }
    }
}
