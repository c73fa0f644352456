//! Every parser of outside text, on any text and on text that is nearly right.

use std::time::{Duration, Instant};

use jiff::{Timestamp, tz::TimeZone};
use k8s_openapi::apimachinery::pkg::apis::meta::v1::Time;
use proptest::{collection::vec, prelude::*, sample::select, string::string_regex};
use schemars::{JsonSchema, schema_for};
use serde_json::{from_value, json};

use crate::{
    Budget, CapacityBufferSpec, NodeClaim, NodeClaimSpec, NodeClassRef, NodeOverlay, NodeOverlaySpec,
    NodePool, NodeSpec, PlanRecord, Quantity, Record, Resources, Span, SpanOrNever, Window,
    names::annotation, parse_duration, schema, text, validation,
};

const LONGEST: Duration = Duration::from_nanos(i64::MAX as u64);
const MICROS_BY_UNIT: &[(&str, u128)] = &[("µs", 1), ("s", 1_000_000), ("h", 3_600_000_000)];
const NUMBER: &str = r"[-+]?0{0,3}([0-9]{1,3}|[0-9]{0,45}|9{18,20}|9{308,310})(\.[0-9]{0,3}|\.0{0,45}[0-9])?";

fn like(pattern: &str) -> impl Strategy<Value = String> + use<> {
    string_regex(pattern.trim_start_matches('^').trim_end_matches('$')).unwrap()
}

/// Mostly text of the pattern; else that with a character put in or changed, or any text at all.
fn near(pattern: &str) -> impl Strategy<Value = String> + use<> {
    let edit = |(text, at, stray, replaces): (String, prop::sample::Index, char, bool)| {
        let mut chars: Vec<_> = text.chars().collect();
        let at = at.index(chars.len() + 1);
        chars.splice(at..(at + usize::from(replaces)).min(chars.len()), [stray]);
        String::from_iter(chars)
    };
    prop_oneof![
        6 => like(pattern),
        3 => (like(pattern), any::<prop::sample::Index>(), any::<char>(), any::<bool>()).prop_map(edit),
        1 => vec(any::<char>(), 0..24).prop_map(String::from_iter),
    ]
}

/// Text that the type's pattern in the CRDs lets through.
fn admitted<T: JsonSchema>() -> impl Strategy<Value = String> {
    like(schema_for!(T).get("pattern").unwrap().as_str().unwrap())
}

fn quantity_text() -> impl Strategy<Value = String> {
    near(&format!("{NUMBER}([KMGTPE]i|[numkMGTPE]|[eE][-+]?[0-9]{{1,2}}|e-?[0-9]{{0,12}}|e-?214748364[78])?"))
}

fn duration_text() -> impl Strategy<Value = String> {
    near(r"\+?(([0-9]{1,4}|[0-9]{0,45}|9{308,310})(\.[0-9]{0,30})?(ns|us|µs|μs|ms|s|m|h)){1,3}|Never|0")
}

fn schedule_text() -> impl Strategy<Value = String> {
    let field = |value: &str| {
        let part = format!(r"(\*|{value}|{value}-{value})(/([1-9]|0|6553[56]))?");
        format!(r"(\*|\*|{value}|{part}|{part},{part})")
    };
    let (minute, hour, day) = (field("[1-5]?[0-9]"), field("1?[0-9]"), field("([12]?[1-9]|31|L|15W)"));
    let (month, weekday) = (field("([1-9]|jan|DEC)"), field(r"([0-7]|sun|Fri|\?|5L|1#[0-6])"));
    near(&format!("({minute} {hour} {day} {month} {weekday}|@(hourly|midnight|yearly|reboot|every 1h))"))
}

/// From 1970 to 2106.
fn time() -> impl Strategy<Value = Timestamp> {
    any::<u32>().prop_map(|second| Timestamp::from_second(second.into()).unwrap())
}

fn node_spec() -> NodeSpec {
    NodeSpec::new(NodeClassRef::new("g", "K", "n"), Vec::new())
}

fn claim_with(node: NodeSpec, key: &str, value: String) -> NodeClaim {
    let mut claim = NodeClaim::new("c", NodeClaimSpec { node, resources: None });
    claim.metadata.annotations = Some([(key.to_owned(), value)].into());
    claim
}

proptest! {
    #[test]
    fn fuzz_what_a_crd_admits_can_be_read(
        quantity in admitted::<Quantity>(),
        span in admitted::<Span>(),
        or_never in admitted::<SpanOrNever>(),
        value in like(schema::LABEL_VALUE),
    ) {
        prop_assert!(quantity.parse::<Quantity>().is_ok() && span.parse::<Span>().is_ok());
        prop_assert!(SpanOrNever::try_from(or_never).is_ok());
        prop_assert!(validation::is_label_value(&value));
    }

    #[test]
    fn fuzz_a_quantity_survives_storage_and_arithmetic(
        text in quantity_text(),
        name in select(&["cpu", "memory", "x/gpu"][..]),
        replicas: i32,
    ) {
        let Ok(quantity) = text.parse::<Quantity>() else { return Ok(()) };
        prop_assert_eq!(&from_value::<Quantity>(json!(quantity)).unwrap(), &quantity);
        let amount = quantity.amount(name);
        prop_assert!(amount == 0 || (amount < 0) == quantity.is_negative());

        let one = Resources::default().with(name, amount);
        let mut sum: Resources = [&one, &one, &one].into_iter().sum();
        prop_assert_eq!(sum.get(name), amount.saturating_mul(3));
        prop_assert!(one.fits_in(&sum));
        sum -= &one;
        let stored: crate::ResourceList = from_value(json!(sum.to_list())).unwrap();
        prop_assert_eq!(Resources::from(&stored), sum);

        let (percentage, limits) = (Some(replicas), [(name.to_owned(), quantity)].into());
        let buffer = CapacityBufferSpec { percentage, limits, ..CapacityBufferSpec::default() };
        prop_assert!(buffer.size(&one, Some(replicas)) >= Some(0));
    }

    #[test]
    fn fuzz_a_quantity_is_its_number_times_its_suffix_rounded_up(
        number in like(r"[0-9]{1,25}(\.[0-9]{0,25})?"),
        (suffix, factor) in select(&[
            ("n", 1e-9), ("m", 1e-3), ("", 1.0), ("k", 1e3), ("E", 1e18), ("e-20", 1e-20), ("E+7", 1e7),
            ("Ki", 1024.0), ("Ei", (1_u64 << 60) as f64),
        ][..]),
    ) {
        let amount = format!("{number}{suffix}").parse::<Quantity>().unwrap().amount("memory") as f64;
        let exact = (number.parse::<f64>().unwrap() * factor).min(i64::MAX as f64);
        prop_assert!((exact * (1.0 - 1e-12)..=exact * (1.0 + 1e-12) + 1.0).contains(&amount));
    }

    #[test]
    fn fuzz_quantities_keep_the_order_of_their_digits(
        shared in like(r"[0-9]{0,22}\.[0-9]{0,22}"),
        mut tails in [like("[0-9]{6}"), like("[0-9]{6}")],
        suffix in like("([KMGTPE]i|[numkMGTPE]|e-?[0-9]{1,2})?"),
    ) {
        tails.sort();
        let [low, high] = tails.map(|tail| format!("{shared}{tail}{suffix}").parse::<Quantity>().unwrap());
        prop_assert!(["cpu", "memory"].iter().all(|name| low.amount(name) <= high.amount(name)));
    }

    #[test]
    fn fuzz_an_amount_is_spelled_as_it_is_read(
        amount in 0..i64::MAX,
        shift in 0..60_u32,
        name in select(&["cpu", "memory", "pods"][..]),
    ) {
        let amount = amount >> shift << shift;
        let parsed: Quantity = Quantity::of(name, amount).to_string().parse().unwrap();
        prop_assert_eq!(parsed.amount(name), amount);
    }

    #[test]
    fn fuzz_a_duration_keeps_its_spelling_and_can_be_waited_for(text in duration_text(), now in time()) {
        let Ok(span) = from_value::<SpanOrNever>(json!(text)) else { return Ok(()) };
        prop_assert_eq!(json!(span), json!(text));
        let Some(duration) = span.duration() else { return Ok(()) };
        prop_assert!(duration <= LONGEST && Instant::now().checked_add(duration * 256).is_some());
        prop_assert!(!text::duration(duration).is_empty());

        let termination_grace_period = text.parse().ok();
        let node = NodeSpec { expire_after: span, termination_grace_period, ..node_spec() };
        prop_assert!(NodePool::with_defaults("p", node.clone()).template_hash().parse::<u64>().is_ok());
        let mut claim = claim_with(node, annotation::TERMINATION_TIMESTAMP, text);
        claim.metadata.creation_timestamp = Some(Time(now));
        claim.metadata.deletion_timestamp = Some(Time(now));
        prop_assert_eq!([claim.expires_at(), claim.termination_deadline()], [Some(now + duration); 2]);
    }

    #[test]
    fn fuzz_a_duration_is_the_sum_of_its_parts(
        parts in vec((any::<u32>(), 0..32_u32, 0..1000_u64, select(MICROS_BY_UNIT)), 1..4),
    ) {
        let (mut text, mut nanos) = (String::new(), 0_u128);
        for (whole, shift, thousandths, (unit, micros)) in parts {
            text += &format!("{}.{thousandths:03}{unit}", whole >> shift);
            nanos += (u128::from(whole >> shift) * 1000 + u128::from(thousandths)) * micros;
        }
        prop_assert_eq!(parse_duration(&text).unwrap().as_nanos(), nanos.min(LONGEST.as_nanos()));
    }

    #[test]
    fn fuzz_a_budget_grows_with_its_pool_and_no_share_exceeds_it(
        nodes in near(r"[-+]?([0-9]{1,3}|[0-9]{0,22})%?"),
        size in 0..100_000_usize,
    ) {
        let budget = Budget { nodes, ..Budget::default() };
        let mut pool = NodePool::with_defaults("p", node_spec());
        pool.spec.disruption.budgets = vec![budget.clone()];
        prop_assert_eq!(pool.problems().is_empty(), budget.allowance(size).is_ok());
        let Ok(allowed) = budget.allowance(size) else { return Ok(()) };
        prop_assert!(budget.allowance(size + 1).unwrap() >= allowed);
        prop_assert!(allowed <= size || !budget.nodes.ends_with('%'));
    }

    #[test]
    fn fuzz_a_longer_window_is_open_whenever_a_shorter_one_is(
        schedule in schedule_text(),
        time_zone in near("(UTC|Europe/Oslo|australia/lord_howe|Pacific/Kiritimati)"),
        minutes in 0..100_000_u32,
        now in time(),
    ) {
        let open = |duration: &str, time_zone: Option<&str>| {
            let window = json!({"schedule": schedule, "duration": duration, "timeZone": time_zone});
            from_value::<Window>(window).unwrap().is_open(now).ok()
        };
        let short = format!("{minutes}m");
        prop_assert!(open(&short, Some(&time_zone)) <= open("99999999h", Some(&time_zone)));
        let budget: Budget = from_value(json!({"schedule": schedule, "duration": short})).unwrap();
        prop_assert_eq!(budget.is_active(now).ok(), open(&short, None));
    }

    #[test]
    fn fuzz_a_weekly_budget_is_active_just_after_its_hit(
        (minute, hour, weekday) in (0..60_i64, 0..24_i64, 0..8_i64),
        minutes in 0..11_000_i64,
        now in time(),
    ) {
        let (schedule, duration) = (format!("{minute} {hour} * * {weekday}"), format!("{minutes}m"));
        let budget: Budget = from_value(json!({"schedule": schedule, "duration": duration})).unwrap();
        let wall = now.to_zoned(TimeZone::UTC);
        let days = i64::from(wall.weekday().to_sunday_zero_offset()) - weekday;
        let since = (days * 24 + i64::from(wall.hour()) - hour) * 60 + i64::from(wall.minute()) - minute;
        prop_assert_eq!(budget.is_active(now), Ok(since.rem_euclid(7 * 24 * 60) < minutes));
    }

    #[test]
    fn fuzz_an_overlay_leaves_a_price_that_can_be_summed(
        text in near(&format!("({NUMBER}(e-?[0-9]{{1,4}})?|[-+]?(inf|NaN))%?")),
        is_adjustment: bool,
        price in 0.0..1000.0_f64,
    ) {
        let mut spec = NodeOverlaySpec::default();
        *(if is_adjustment { &mut spec.price_adjustment } else { &mut spec.price }) = Some(text);
        if let Ok(change) = NodeOverlay::new("o", spec).validate() {
            prop_assert!((0.0..1e12).contains(&change.unwrap().apply(Some(price)).unwrap()));
        }
    }

    #[test]
    fn fuzz_a_plan_record_is_stored_as_it_was_read(
        json in near(concat!(
            r#"\{("choice":\{"instanceType":"[a-zé]{0,3}","zone":"1","capacityType":"spot"\},)?"#,
            r#"("price":(null|-?[1-9][0-9]{0,20}(\.[0-9]{1,20})?(e-?[0-9]{1,3})?),)?"#,
            r#"("(pods|replaces|later)":\["[a-z]{0,3}"(,"\\u[0d][08][0-9]{2}")?\],)?"#,
            r#"("expects":\{"[a-z/]{0,3}":-?[1-9][0-9]{0,20}\},)?"reserved":(true|false)\}"#,
        )),
    ) {
        let record = claim_with(node_spec(), annotation::PLAN, json).plan();
        let again = claim_with(node_spec(), annotation::PLAN, record.to_json()).plan();
        // The last digit of a float may not survive JSON.
        prop_assert_eq!(again.price.is_some(), record.price.is_some());
        prop_assert_eq!(PlanRecord { price: record.price, ..again }, record);
    }

    #[test]
    fn fuzz_names_have_one_order_and_are_shown_safely(
        mut names in vec(near("[a-]{0,2}(0{0,2}[019]{0,2}[aé-]?){0,3}"), 3),
        bytes in 3..20_usize,
    ) {
        names.sort_by(|a, b| text::natural_order(a, b));
        for (a, b) in [(0, 1), (1, 2), (0, 2)].map(|(a, b)| (&names[a], &names[b])) {
            let order = text::natural_order(a, b);
            prop_assert!(order.is_le() && order.is_eq() == (a == b));
            prop_assert_eq!(text::natural_order(b, a), order.reverse());
        }
        let shown = text::shorten(&text::printable(&names[0]), bytes);
        prop_assert!(shown.len() <= bytes && !shown.contains(char::is_control));
    }
}
