//! No two modules of the controller or of the state crate depend on each other, directly or through others.

use std::{
    collections::{BTreeMap, BTreeSet},
    fs,
    path::Path,
};

use syn::visit::{self, Visit};

/// A path from the crate's root.
type Name = Vec<String>;

#[derive(Default)]
struct Module {
    /// Every path that its code names, as written.
    paths: Vec<Name>,
    /// The path behind each name that it imports, and so may export again.
    imports: BTreeMap<String, Name>,
    defined: BTreeSet<String>,
    /// The types that it gives inherent methods to.
    extended: BTreeSet<String>,
}

impl Module {
    fn add_use(&mut self, mut path: Name, tree: &syn::UseTree) {
        let (name, alias) = match tree {
            syn::UseTree::Path(step) => {
                return self.add_use([path, vec![step.ident.to_string()]].concat(), &step.tree);
            }
            syn::UseTree::Group(group) => {
                return group.items.iter().for_each(|tree| self.add_use(path.clone(), tree));
            }
            syn::UseTree::Glob(_) => return self.paths.push(path),
            syn::UseTree::Name(last) => (&last.ident, &last.ident),
            syn::UseTree::Rename(last) => (&last.ident, &last.rename),
        };
        path.push(name.to_string());
        self.imports.insert(alias.to_string(), path.clone());
        self.paths.push(path);
    }
}

impl Visit<'_> for Module {
    fn visit_item_use(&mut self, item: &syn::ItemUse) {
        self.add_use(Name::new(), &item.tree);
    }

    fn visit_path(&mut self, path: &syn::Path) {
        if path.segments.len() > 1 {
            self.paths.push(path.segments.iter().map(|segment| segment.ident.to_string()).collect());
        }
        visit::visit_path(self, path);
    }

    fn visit_item(&mut self, item: &syn::Item) {
        match item {
            // The only inline modules are tests.
            syn::Item::Mod(_) => return,
            syn::Item::Struct(it) => _ = self.defined.insert(it.ident.to_string()),
            syn::Item::Enum(it) => _ = self.defined.insert(it.ident.to_string()),
            syn::Item::Impl(it) if it.trait_.is_none() => {
                if let syn::Type::Path(of) = &*it.self_ty {
                    self.extended.extend(of.path.segments.last().map(|last| last.ident.to_string()));
                }
            }
            _ => {}
        }
        visit::visit_item(self, item);
    }
}

#[derive(Default)]
struct Crate(BTreeMap<Name, Module>);

impl Crate {
    fn add(&mut self, name: Name, source: &str) {
        self.0.entry(name).or_default().visit_file(&syn::parse_file(source).expect("the source parses"));
    }

    fn read(&mut self, folder: &Path, name: &Name) {
        for path in fs::read_dir(folder).expect("the folder exists").flatten().map(|entry| entry.path()) {
            let stem = path.file_stem().expect("an entry has a name").to_string_lossy().into_owned();
            let own = if matches!(stem.as_str(), "lib" | "mod") {
                name.clone()
            } else {
                [name.clone(), vec![stem]].concat()
            };
            if path.is_dir() {
                self.read(&path, &own);
            } else {
                self.add(own, &fs::read_to_string(path).expect("the source is text"));
            }
        }
    }

    /// The module that defines what `path` names in `module`, following re-exports. `None` for another crate.
    fn resolve(&self, module: &Name, path: &[String]) -> Option<Name> {
        let mut at = module.clone();
        for (place, segment) in path.iter().enumerate() {
            let child = [at.clone(), vec![segment.clone()]].concat();
            match segment.as_str() {
                "crate" => at.clear(),
                "super" => drop(at.pop()),
                "self" => {}
                _ if self.0.contains_key(&child) => at = child,
                // A name that was imported is counted at its `use`.
                _ if place == 0 => return None,
                _ => {
                    return self.0[&at]
                        .imports
                        .get(segment)
                        .and_then(|source| self.resolve(&at, source))
                        .or(Some(at));
                }
            }
        }
        Some(at)
    }

    /// The modules that depend on themselves through others.
    fn in_cycles(&self) -> Vec<String> {
        let uses = |name: &Name| -> Vec<Name> {
            self.0[name]
                .paths
                .iter()
                .filter_map(|path| self.resolve(name, path))
                .filter(|used| used != name)
                .collect()
        };
        let reaches_itself = |name: &&Name| {
            let (mut seen, mut next) = (BTreeSet::new(), uses(name));
            while let Some(used) = next.pop() {
                if seen.insert(used.clone()) {
                    next.extend(uses(&used));
                }
            }
            seen.contains(*name)
        };
        self.0.keys().filter(reaches_itself).map(|name| name.join("::")).collect()
    }
}

#[test]
fn modules_depend_one_way() {
    for name in ["tenon-controller", "tenon-state"] {
        let mut source = Crate::default();
        source.read(&Path::new(env!("CARGO_MANIFEST_DIR")).join("..").join(name).join("src"), &Name::new());
        assert_eq!(source.in_cycles(), [""; 0], "in {name}");
        // A method that one module adds to another's type is a dependency that no path shows.
        for (module, Module { extended, defined, .. }) in &source.0 {
            assert!(
                extended.is_subset(defined),
                "{module:?} in {name} adds methods to another module's type"
            );
        }
    }
}

#[test]
fn a_cycle_is_found_through_a_re_export() {
    let mut source = Crate::default();
    source.add(Name::new(), "pub use a::A;");
    for (name, code) in
        [("a", "fn f() { super::b::g() }"), ("b", "use crate::{A, c};"), ("c", "use std::fs;")]
    {
        source.add(vec![name.to_owned()], code);
    }
    assert_eq!(source.in_cycles(), ["a", "b"]);
}
