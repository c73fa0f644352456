//! CEL expressions that select devices.

use std::{
    cmp::Ordering,
    collections::HashMap,
    fmt,
    hash::{Hash, Hasher},
    panic::{AssertUnwindSafe, catch_unwind},
    sync::{Arc, LazyLock, OnceLock},
};

use cel::{
    Context, DeclarationError, Env, ExecutionError, Program, RuntimeOptions, Value, extensions,
    extractors::This, objects::Opaque,
};
use parking_lot::Mutex;
use rustc_hash::FxHashMap;
use tenon_api::text;

use super::device::{Attribute, Device, thousandths};

/// The API server's limit.
const LONGEST_SOURCE: usize = 10 << 10;
/// Evaluation recurses once for each operator or call of a chain.
const MOST_OPERATORS: usize = 256;
/// The turns of all loops in one evaluation. A device has at most 32 attributes to loop over.
const MOST_ITERATIONS: u64 = 2_000;
const LARGEST_VALUE: f64 = 1e7;
/// An expression at the library's limit of depth can overflow a thread's own stack, which ends the process.
const STACK: usize = 64 << 20;
/// Each real device has an ID of its own, so verdicts would pile up as nodes come and go.
const MOST_VERDICTS: usize = 50_000;

/// Two are equal if their sources are.
pub(super) struct Selector {
    source: String,
    program: OnceLock<Result<Program, String>>,
    /// By the device's fingerprint.
    verdicts: Mutex<FxHashMap<u64, Result<bool, Arc<str>>>>,
}

impl Selector {
    pub fn new(source: &str) -> Self {
        Self { source: source.to_owned(), program: OnceLock::new(), verdicts: Mutex::default() }
    }

    /// Why the expression can select no device at all.
    pub fn problem(&self) -> Option<String> {
        self.program().as_ref().err().map(|cause| self.failure(cause))
    }

    pub fn selects(&self, device: &Device) -> Result<bool, Arc<str>> {
        let mut verdicts = self.verdicts.lock();
        if verdicts.len() >= MOST_VERDICTS {
            verdicts.clear();
        }
        let evaluate = || self.evaluate(device).map_err(|cause| self.failure(&cause).into());
        verdicts.entry(device.fingerprint).or_insert_with(evaluate).clone()
    }

    fn failure(&self, cause: &str) -> String {
        let cause = text::shorten(cause.lines().next().unwrap_or_default(), 200);
        format!("the selector {:?} fails: {cause}", text::shorten(&self.source, 120))
    }

    fn program(&self) -> &Result<Program, String> {
        self.program.get_or_init(|| {
            check_cost(&self.source)?;
            let (env, _) = LIBRARY.as_ref().map_err(ToString::to_string)?;
            without_panic(|| env.compile(&self.source).map_err(|errors| errors.to_string()))
        })
    }

    fn evaluate(&self, device: &Device) -> Result<bool, String> {
        let program = self.program().as_ref().map_err(String::clone)?;
        let mut scope = LIBRARY.as_ref().map_err(ToString::to_string)?.1.new_inner_scope();
        scope.add_variable_from_value("device", value_of(device, &self.source));
        match without_panic(|| program.execute(&scope).map_err(|error| error.to_string()))? {
            Value::Bool(verdict) => Ok(verdict),
            _ => Err("its value is neither true nor false".to_owned()),
        }
    }
}

fn without_panic<T>(work: impl FnOnce() -> Result<T, String>) -> Result<T, String> {
    catch_unwind(AssertUnwindSafe(|| stacker::grow(STACK, work)))
        .unwrap_or_else(|_| Err("the CEL library panicked".to_owned()))
}

/// The library limits loops, but neither depth nor memory. So this bounds both from the text alone, erring high.
fn check_cost(source: &str) -> Result<(), String> {
    let count = |words: &[&str]| words.iter().map(|word| source.matches(word).count()).sum::<usize>();
    let operators = count(&["+", "-", "*", "/", "%", "<", ">", "==", "!", "?", "[", "(", ".", "in"]);
    // A value that has a name can be joined to itself or listed twice, and a replacement can square its length.
    let (joins, names) = (count(&["+", ",", ":"]), count(&["bind", "map", "transform"]) + 1);
    let copies = (joins as f64 / names as f64 + 1.0).powi(names as i32);
    let largest = (source.len() as f64 * copies).powi(1 + count(&["replace", "join", "format"]) as i32);
    if source.len() > LONGEST_SOURCE || operators > MOST_OPERATORS || largest > LARGEST_VALUE {
        return Err("it may cost too much to evaluate".to_owned());
    }
    Ok(())
}

fn value_of(device: &Device, source: &str) -> Value {
    // Kubernetes gives an empty map for any domain that the device lacks. So each name that the source uses as an
    // index is made one.
    let indices = source
        .split('[')
        .skip(1)
        .filter_map(|rest| rest.trim_start().strip_prefix(['"', '\''])?.split(['"', '\'']).next());
    let by_domain = |entries: Vec<(&String, Value)>| {
        let mut domains: HashMap<&str, HashMap<&str, Value>> =
            indices.clone().map(|name| (name, HashMap::new())).collect();
        for (name, value) in entries {
            let (domain, name) = name.split_once('/').unwrap_or_default();
            domains.entry(domain).or_default().insert(name, value);
        }
        Value::from(domains)
    };
    let attribute = |value: &Attribute| match value {
        Attribute::Int(number) => Value::Int(*number),
        Attribute::Bool(flag) => Value::Bool(*flag),
        Attribute::String(text) => text.as_str().into(),
        Attribute::Version(text) => version(text).unwrap_or(Value::Null),
    };
    let amount = |amount: i64| Value::Opaque(Arc::new(Ordered::Quantity(amount)));
    Value::from(HashMap::from([
        ("driver", device.driver.as_str().into()),
        ("allowMultipleAllocations", Value::Bool(false)),
        ("attributes", by_domain(device.attributes.iter().map(|(name, it)| (name, attribute(it))).collect())),
        ("capacity", by_domain(device.capacity.iter().map(|(name, it)| (name, amount(*it))).collect())),
    ]))
}

/// Kubernetes' two types beyond CEL's own.
#[derive(Debug, PartialEq, Eq)]
enum Ordered {
    /// In thousandths.
    Quantity(i64),
    Version(semver::Version),
}

impl Opaque for Ordered {
    fn runtime_type_name(&self) -> &str {
        if matches!(self, Self::Quantity(_)) { "kubernetes.Quantity" } else { "kubernetes.Semver" }
    }
}

type Outcome<T = Value> = Result<T, ExecutionError>;
type Operand = Arc<dyn Opaque>;

fn version(text: &str) -> Outcome {
    let version =
        semver::Version::parse(text).map_err(|error| ExecutionError::function_error("semver", error))?;
    Ok(Value::Opaque(Arc::new(Ordered::Version(version))))
}

fn quantity(text: &str) -> Outcome {
    let quantity = text.parse().map_err(|error| ExecutionError::function_error("quantity", error))?;
    Ok(Value::Opaque(Arc::new(Ordered::Quantity(thousandths(&quantity)))))
}

fn compare(left: &Operand, right: &Operand) -> Outcome<Ordering> {
    match (left.downcast_ref(), right.downcast_ref()) {
        (Some(Ordered::Quantity(left)), Some(Ordered::Quantity(right))) => Ok(left.cmp(right)),
        (Some(Ordered::Version(left)), Some(Ordered::Version(right))) => Ok(left.cmp_precedence(right)),
        _ => Err(ExecutionError::function_error("compareTo", "it needs two quantities, or two versions")),
    }
}

fn part(name: &str, value: &Operand) -> Outcome {
    let part = match (name, value.downcast_ref()) {
        ("asInteger", Some(Ordered::Quantity(amount))) => (amount % 1000 == 0).then_some(amount / 1000),
        ("major", Some(Ordered::Version(version))) => version.major.try_into().ok(),
        ("minor", Some(Ordered::Version(version))) => version.minor.try_into().ok(),
        ("patch", Some(Ordered::Version(version))) => version.patch.try_into().ok(),
        _ => None,
    };
    part.map(Value::Int)
        .ok_or_else(|| ExecutionError::function_error(name, "it does not apply to this value"))
}

type Library = (Arc<Env>, Context<'static, 'static>);

static LIBRARY: LazyLock<Result<Library, DeclarationError>> = LazyLock::new(|| {
    let mut env = Env::stdlib().with_optional_support(true);
    env.set_options(RuntimeOptions::default().with_max_iterations(MOST_ITERATIONS));
    for extension in
        [extensions::bindings, extensions::strings, extensions::sets, extensions::two_var_comprehensions]
    {
        env.add_extension(extension)?;
    }
    let env = Arc::new(env);
    let mut functions = Context::with_env(env.clone());
    functions.add_function("quantity", |text: Arc<String>| quantity(&text))?;
    functions.add_function("semver", |text: Arc<String>| version(&text))?;
    functions.add_function("compareTo", |This(left): This<Operand>, right: Operand| {
        compare(&left, &right).map(|order| Value::Int(order as i64))
    })?;
    for (name, wanted) in [("isGreaterThan", Ordering::Greater), ("isLessThan", Ordering::Less)] {
        functions.add_function(name, move |This(left): This<Operand>, right: Operand| {
            compare(&left, &right).map(|order| Value::Bool(order == wanted))
        })?;
    }
    for name in ["asInteger", "major", "minor", "patch"] {
        functions.add_function(name, move |This(value): This<Operand>| part(name, &value))?;
    }
    Ok((env, functions))
});

impl PartialEq for Selector {
    fn eq(&self, other: &Self) -> bool {
        self.source == other.source
    }
}

impl Eq for Selector {}

impl Hash for Selector {
    fn hash<H: Hasher>(&self, hasher: &mut H) {
        self.source.hash(hasher);
    }
}

impl fmt::Debug for Selector {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.source.fmt(f)
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    fn verdict(source: &str) -> Result<bool, Arc<str>> {
        let attributes = [
            ("product", Attribute::String("NVIDIA A100".into())),
            ("compute", Attribute::Version("8.0.0".into())),
            ("example.com/lanes", Attribute::Int(16)),
        ];
        Selector::new(source).selects(&Device::new("gpu", attributes, [("memory", "80Gi".parse().unwrap())]))
    }

    #[test]
    fn the_expressions_that_drivers_and_users_write_are_evaluated() {
        for source in [
            "device.driver == 'gpu' && device.attributes['gpu'].product.lowerAscii().matches('^.*a100.*$')",
            "device.capacity['gpu'].memory.isGreaterThan(quantity('40Gi'))",
            "device.capacity['gpu'].memory.compareTo(quantity('81920Mi')) == 0",
            "device.capacity['gpu'].memory == quantity('80Gi')",
            "device.attributes['gpu'].compute.isLessThan(semver('10.0.0')) && device.attributes['gpu'].compute.major() == 8",
            "cel.bind(own, device.attributes[\"example.com\"], own.lanes > 8 && has(own.lanes))",
            "!('model' in device.attributes['other.example.com'])",
            "device.attributes['gpu'].?absent.orValue(true)",
        ] {
            assert_eq!(
                (verdict(source), verdict(&format!("!({source})"))),
                (Ok(true), Ok(false)),
                "{source}"
            );
        }
    }

    #[test]
    fn an_expression_that_fails_or_costs_too_much_says_so() {
        let loops =
            (0..6).fold("true".to_owned(), |inner, n| format!("[0,1,2,3,4,5,6,7,8,9].all(x{n}, {inner})"));
        let doubling = |twice| {
            (0..30).fold("size(s) > 0".to_owned(), |inner, _| format!("cel.bind(s, {twice}, {inner})"))
        };
        for (source, cause) in [
            ("device.attributes['gpu'].absent == 1".to_owned(), "absent"),
            ("device.driver".to_owned(), "neither true nor false"),
            ("device.driver ==".to_owned(), "Syntax error"),
            ("quantity('lots') == quantity('1')".to_owned(), "lots"),
            (loops, "budget"),
            (format!("cel.bind(s, 'x', {})", doubling("s + s")), "cost too much"),
            (format!("cel.bind(s, 'x', {})", doubling("[s, s]")), "cost too much"),
            (format!("{}1 == 1", "1+".repeat(5000)), "cost too much"),
        ] {
            assert!(verdict(&source).unwrap_err().contains(cause), "{:?}", verdict(&source));
        }
    }

    #[test]
    fn the_deepest_expressions_that_pass_the_limit_fit_the_stack() {
        let most = MOST_OPERATORS - 1;
        for source in [format!("{}1 > 0", "1+".repeat(90)), format!("{}true", "true && ".repeat(1200))] {
            assert_eq!(verdict(&source), Ok(true));
        }
        for source in
            [format!("{}1 > 0", "1+".repeat(most)), format!("{}true{}", "(".repeat(most), ")".repeat(most))]
        {
            assert!(verdict(&source).unwrap_err().contains("Recursion limit"), "{:?}", verdict(&source));
        }
    }

    proptest! {
        #[test]
        fn no_source_makes_the_library_panic(source in "(device|\\.|\\[|\\]|'gpu'|attributes|[-+*/%()!?:<, ]|0|9223372036854775807|é|\")*") {
            prop_assert!(verdict(&source).err().is_none_or(|cause| !cause.contains("panicked")));
        }
    }
}
