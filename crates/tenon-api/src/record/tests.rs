use serde_json::json;

use super::*;
use crate::TemplateMetadata;

fn holding<R: Record>(json: impl ToString) -> ObjectMeta {
    let annotations = Some([(R::ANNOTATION.to_owned(), json.to_string())].into());
    ObjectMeta { annotations, ..ObjectMeta::default() }
}

/// The stored JSON after `change` has been made to the record in it.
fn edited<R: Record>(json: &Value, change: impl FnOnce(&mut R)) -> Option<Value> {
    let mut metadata = holding::<R>(json);
    let mut record = R::read(&metadata).valid().unwrap();
    change(&mut record);
    record.write(&mut metadata);
    stored_json::<R>(&metadata).map(|json| serde_json::from_str(json).unwrap())
}

#[test]
fn a_record_is_absent_valid_or_unreadable() {
    assert_eq!(RolloutRecord::read(&ObjectMeta::default()), Stored::Absent);
    let read = |json| RolloutRecord::read(&holding::<RolloutRecord>(json));
    assert_eq!(read(r#"{"replaced":2}"#), Stored::Valid(RolloutRecord { replaced: 2, ..Default::default() }));
    let later_reason = r#"{"halt":{"fault":"New","message":"","until":"2027-01-15T08:00:00Z"}}"#;
    for json in ["", "{", r#"{"replaced":-1}"#, later_reason] {
        assert!(matches!(read(json), Stored::Unreadable(_)), "{json}");
    }
}

#[test]
fn records_of_the_first_release_are_read_whole_and_written_byte_for_byte() {
    fn survives<R: Record>(json: &str) {
        let mut metadata = holding::<R>(json);
        let record = R::read(&metadata).valid().unwrap();
        assert_eq!(record.to_json(), json);
        record.write(&mut metadata);
        assert_eq!(metadata, holding::<R>(json));
    }
    survives::<PlanRecord>(concat!(
        r#"{"choice":{"instanceType":"D2","zone":"1","capacityType":"spot"},"price":0.25,"pods":["u"],"#,
        r#""reserved":true,"replaces":["old"],"expects":{"default/ReplicaSet/web":2},"catalogSize":40,"#,
        r#""at":"2027-01-15T08:00:00.5Z","why":"1 pod"}"#,
    ));
    survives::<DisruptionRecord>(concat!(
        r#"{"command":"0123456789ab","reason":"Drifted","since":"2027-01-15T08:00:00Z","place":1,"#,
        r#""queued":true,"replacements":["new"],"revision":"7"}"#,
    ));
    survives::<RolloutRecord>(concat!(
        r#"{"revision":"7","replaced":1,"lastReplacedAt":"2027-01-15T08:00:00Z","failures":2,"#,
        r#""halt":{"fault":"PodsNotReady","message":"no","until":"2027-01-15T09:00:00Z","generation":3},"#,
        r#""moves":{"a":{"since":"2027-01-15T08:00:00Z","ready":{"default/web":3}}},"#,
        r#""drained":{"a":"2027-01-15T08:00:00Z"},"#,
        r#""consolidating":{"since":"2027-01-15T08:00:00Z","demand":[1,2],"cost":3},"#,
        r#""setback":{"demand":[1,2],"count":1,"until":"2027-01-15T09:00:00Z"}}"#,
    ));
    survives::<LaunchHistory>(concat!(
        r#"{"revision":"1/1/x","failedRounds":2,"lastFailure":"2027-01-15T08:00:00Z","#,
        r#""reason":"BootstrapFailed","message":"exit 50","recent":[true,false]}"#,
    ));
    survives::<TemplateMetadata>("{}");
    survives::<TemplateMetadata>(r#"{"labels":{"team":"a"},"annotations":{}}"#);
    survives::<DaemonOverhead>(r#"{"cpu":"250m","pods":"2"}"#);
}

#[test]
fn a_write_keeps_unknown_fields_and_drops_known_ones_that_were_cleared() {
    let stored = json!({"later": {"a": [1]}, "replaced": 1, "failures": 2});
    let after = edited(&stored, |record: &mut RolloutRecord| (record.replaced, record.failures) = (2, 0));
    assert_eq!(after, Some(json!({"later": {"a": [1]}, "replaced": 2})));
}

#[test]
fn a_nested_object_keeps_its_unknown_fields_only_while_it_is_unchanged() {
    let at = "2027-01-15T08:00:00Z";
    let moved = json!({"since": at, "ready": {}, "later": 2});
    let halt = json!({"fault": "PodsNotReady", "message": "", "until": at, "generation": 1, "later": 1});
    let stored = json!({"halt": halt, "moves": {"a": moved, "b": moved}});

    let after = edited(&stored, |record: &mut RolloutRecord| drop(record.moves.remove("a")));
    assert_eq!(after, Some(json!({"halt": halt, "moves": {"b": moved}})));

    let after = edited(&stored, |record: &mut RolloutRecord| record.halt.as_mut().unwrap().message.push('x'));
    let after = after.unwrap();
    assert_eq!((after["halt"].get("later"), &after["moves"]), (None, &stored["moves"]));
}

#[test]
fn writing_an_unchanged_record_with_unknown_fields_changes_nothing() {
    let before = holding::<RolloutRecord>(r#"{"revision":"7","later":1}"#);
    let mut after = before.clone();
    RolloutRecord::read(&before).or_default().write(&mut after);
    assert_eq!(after, before);
}

#[test]
fn an_empty_rollout_record_is_removed_unless_a_later_release_has_something_in_it() {
    let clear = |record: &mut RolloutRecord| *record = RolloutRecord::default();
    assert_eq!(edited(&json!({"replaced": 1}), clear), None);
    assert_eq!(edited(&json!({"replaced": 1, "later": 1}), clear), Some(json!({"later": 1})));
}
