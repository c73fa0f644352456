use proptest::prelude::*;
use serde_json::{Value, json};

use super::{FieldError, documents, files};

fn objects(bytes: &[u8]) -> Result<Vec<Value>, String> {
    let text = files::decode(bytes, 0).map_err(|error| format!("f{error}"))?;
    let mut found = Vec::new();
    let read = documents::read("f", &text, &mut Default::default(), &mut |object, _| {
        found.push(object);
        Ok(())
    });
    read.map(|()| found).map_err(|error| error.to_string())
}

fn error(text: &str) -> String {
    objects(text.as_bytes()).unwrap_err()
}

#[test]
fn every_way_of_holding_two_objects_gives_the_same_two() {
    let forms = [
        "kind: A\n---\nkind: B\n",
        "%YAML 1.1\n---\n# Source: a.yaml\nkind: A # first\n...\n---\n---\n# nothing\n--- \nnull\n--- {kind: B}",
        "\u{feff}kind: A\r\n\u{feff}---\r\n\u{feff}kind: B\r\n",
        "kind: A\r---\rkind: B\r",
        "items:\n- kind: A\n- kind: List\n  items: [{kind: B}]\nkind: List\n",
        "- kind: A\n- kind: B\n",
        "{\"kind\": \"A\"}\n{\"kind\": \"B\"}\n",
        "{\"kind\": \"A\"}\n---\nkind: B\n",
        "[{\"kind\": \"A\"}, {\"kind\": \"B\"}]",
        "{\n\t\"kind\": \"List\",\n\t\"items\": [{\"kind\": \"A\"}, null, {\"kind\": \"B\"}]}",
    ];
    for form in forms {
        assert_eq!(
            objects(form.as_bytes()),
            Ok(vec![json!({"kind": "A"}), json!({"kind": "B"})]),
            "{form:?}"
        );
    }
}

#[test]
fn utf_16_is_read_with_or_without_a_byte_order_mark() {
    for text in ["\u{feff}kind: é\r\n", "kind: é\r\n"] {
        for order in [u16::to_le_bytes, u16::to_be_bytes] {
            let bytes: Vec<u8> = text.encode_utf16().flat_map(order).collect();
            assert_eq!(objects(&bytes), Ok(vec![json!({"kind": "é"})]));
        }
    }
}

#[test]
fn the_items_of_a_typed_list_take_its_kind() {
    let pod = json!({"apiVersion": "v1", "kind": "Pod", "n": 1});
    for form in [
        "{kind: PodList, apiVersion: v1, items: [{'n': 1}]}",
        "{apiVersion: v1, items: [{'n': 1}], kind: PodList}",
    ] {
        assert_eq!(objects(form.as_bytes()), Ok(vec![pod.clone()]));
    }
}

#[test]
fn anchors_merge_and_a_marker_inside_text_splits_nothing() {
    let found = objects(b"a: &base {x: 1, z: 2}\nb: {<<: *base, z: 3}\nc: |\n  ---\nmode: 0644\n").unwrap();
    assert_eq!(found, [json!({"a": {"x": 1, "z": 2}, "b": {"x": 1, "z": 3}, "c": "---\n", "mode": 420})]);
}

#[test]
fn a_bad_file_gets_its_line_and_cause() {
    assert!(error("kind: A\n---\nkind: B\nspec:\n\tx: 1\n").starts_with("f:5: invalid YAML"));
    assert!(error("kind: A\n---\nkind: B\nkind: C\n").starts_with("f:4: invalid YAML: duplicate"));
    assert!(error("{\"kind\": \"A\"}\n{\"kind\":\n\"B\",}").starts_with("f:3: invalid JSON: trailing comma"));
    assert!(error("kind: A\nname: {{ .Values.name }}\n").ends_with("Render it first"));
    assert_eq!(objects(b"a: b\nc: \xe9\n").unwrap_err(), "f:2: not valid UTF-8; save the file as UTF-8");
    assert_eq!(objects(b"\x1f\x8b\x08\0\0\0").unwrap_err(), "f: not a text file");
}

#[test]
fn input_past_a_limit_is_refused() {
    assert_eq!(
        files::decode(std::io::empty(), 5 << 30).unwrap_err().to_string(),
        ": larger than the limit of 4 GiB"
    );
    let level = |n: usize| format!("a{n}: &a{n} [{}]\n", format!("*a{},", n - 1).repeat(10));
    let bomb = "a0: &a0 x\n".to_owned() + &(1..12).map(level).collect::<String>();
    assert!(error(&bomb).contains("aliases expand past the limit"), "{}", error(&bomb));

    let small = "---\na0: &a0 x\n".to_owned() + &(1..5).map(level).collect::<String>();
    assert_eq!(objects(small.repeat(10).as_bytes()).map(|all| all.len()), Ok(10));
    assert!(error(&small.repeat(100)).contains("aliases expand past the limit"));
    let long = format!("---\na: &a {}\nb: [{}]\n", "x".repeat(10_000), "*a,".repeat(1000));
    assert!(
        objects(long.as_bytes()).is_ok() && error(&long.repeat(8)).contains("aliases expand past the limit")
    );
}

#[test]
fn a_field_is_found_in_its_document_and_item() {
    let yaml = "kind: A\n---\nitems:\n- kind: B\n  spec: {}\n- kind: C\n  # note\n  spec:\n    list:\n    - a\n    - b\n";
    let json = "{\"kind\": \"A\"}\n{\"items\": [\n{\"kind\": \"B\"},\n{\"kind\": \"C\", \"spec\": {\"list\": [1,\n2]}}]}";
    for (text, expected) in [(yaml, ["f:1", "f:5", "f:11"]), (json, ["f:1", "f:3", "f:5"])] {
        let mut places = Vec::new();
        documents::read("f", text, &mut Default::default(), &mut |_, origin| {
            places.push(origin.locate(&FieldError::new("spec.list[1]", "").field));
            Ok(())
        })
        .unwrap();
        assert_eq!(places, expected);
    }
}

/// Text that a parser could take for something else.
const TRICKY: &str = r#"(---|\.\.\.|\n|\r|[ \t#:'"%&*!|>{}\[\],~-]|yes|null|0644|0x1f|1e3|1_0|\x{feff}|\x{85}|\x{2028}|\PC){0,4}"#;

fn any_object() -> impl Strategy<Value = Value> {
    let leaf = prop_oneof![
        4 => TRICKY.prop_map(Value::from),
        1 => any::<i64>().prop_map(Value::from),
        1 => any::<Option<bool>>().prop_map(Value::from),
    ];
    let tree = leaf.prop_recursive(3, 12, 3, |inner| {
        prop_oneof![
            prop::collection::vec(inner.clone(), 0..3).prop_map(Value::from),
            prop::collection::btree_map("[a-z./-]{1,4}", inner, 0..3).prop_map(Value::from_iter),
        ]
    });
    tree.prop_map(|spec| json!({"kind": "A", "spec": spec}))
}

fn encoded(text: &str, encoding: usize) -> Vec<u8> {
    let marked = format!("\u{feff}{text}");
    match encoding {
        0 => text.into(),
        1 => marked.replace('\n', "\r\n").into(),
        2 => marked.encode_utf16().flat_map(u16::to_le_bytes).collect(),
        _ => marked.encode_utf16().flat_map(u16::to_be_bytes).collect(),
    }
}

proptest! {
    #[test]
    fn fuzz_objects_survive_every_form_and_encoding(
        all in prop::collection::vec(any_object(), 1..4),
        form in 0..4,
        encoding in 0..4_usize,
    ) {
        let yaml = |value: &Value| format!("---\n{}", serde_saphyr::to_string(value).unwrap());
        let list = json!({"items": all, "kind": "List"});
        let text = match form {
            0 => all.iter().map(|object| format!("{object}\n")).collect(),
            1 => all.iter().map(yaml).collect(),
            2 => format!("{list:#}"),
            _ => yaml(&list),
        };
        prop_assert_eq!(objects(&encoded(&text, encoding)), Ok(all), "{:?}", text);
    }

    #[test]
    fn fuzz_any_bytes_are_read_or_refused_by_name(
        pieces in prop::collection::vec(
            prop_oneof![TRICKY, r#"\n *(- )?(items|kind|<<|"a"): (List|&a |\*a|\{"|!!binary )?"#], 0..12),
        encoding in 0..4_usize,
        damage in prop::option::weighted(0.2, any::<(prop::sample::Index, u8)>()),
    ) {
        let mut bytes = encoded(&pieces.concat(), encoding);
        if let Some((at, byte)) = damage {
            bytes.insert(at.index(bytes.len() + 1), byte);
        }
        if let Err(error) = objects(&bytes) {
            prop_assert!(error.starts_with("f:"), "{error}");
        }
    }
}
