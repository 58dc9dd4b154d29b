//! The import structure of `src/`: no import from a higher layer, and no cycle between files.

use std::{
    collections::{BTreeMap, BTreeSet},
    fs,
    path::Path,
};

use syn::{
    UseTree,
    visit::{self, Visit},
};

/// The top-level modules, lowest first. Each may import only those before it.
const LAYERS: [&str; 17] = [
    "error",
    "system",
    "geometry",
    "image",
    "io",
    "preprocess",
    "tiling",
    "graph",
    "import",
    "backend",
    "model",
    "metrics",
    "report",
    "batch",
    "commands",
    "cli",
    "python",
];

/// A path from the crate root, such as `["io", "formats"]`.
type ItemPath = Vec<String>;

/// The paths in one source file, as they are written. Test code is skipped.
#[derive(Default)]
struct SourceFile {
    /// The target of each name that a `use` declares.
    imports: BTreeMap<String, ItemPath>,
    /// Private imports and paths in code. A re-export alone is not a dependency.
    references: Vec<ItemPath>,
}

impl SourceFile {
    fn add_imports(&mut self, tree: &UseTree, prefix: &[String], is_private: bool) {
        let extend = |name: &syn::Ident| [prefix, &[name.to_string()]].concat();
        let (name, target) = match tree {
            UseTree::Path(path) => {
                return self.add_imports(&path.tree, &extend(&path.ident), is_private);
            }
            UseTree::Group(group) => {
                return group
                    .items
                    .iter()
                    .for_each(|item| self.add_imports(item, prefix, is_private));
            }
            UseTree::Name(name) if name.ident == "self" => {
                (prefix[prefix.len() - 1].clone(), prefix.to_vec())
            }
            UseTree::Name(name) => (name.ident.to_string(), extend(&name.ident)),
            UseTree::Rename(rename) => (rename.rename.to_string(), extend(&rename.ident)),
            _ => ("*".into(), [prefix, &["*".into()]].concat()),
        };
        if is_private {
            self.references.push(target.clone());
        }
        self.imports.insert(name, target);
    }
}

impl Visit<'_> for SourceFile {
    fn visit_item_use(&mut self, item: &syn::ItemUse) {
        self.add_imports(&item.tree, &[], matches!(item.vis, syn::Visibility::Inherited));
    }

    fn visit_item_mod(&mut self, item: &syn::ItemMod) {
        if item.ident != "tests" {
            visit::visit_item_mod(self, item);
        }
    }

    fn visit_path(&mut self, path: &syn::Path) {
        self.references
            .push(path.segments.iter().map(|segment| segment.ident.to_string()).collect());
        visit::visit_path(self, path);
    }
}

type Modules = BTreeMap<ItemPath, SourceFile>;

fn parse_modules() -> Modules {
    let root = Path::new(env!("CARGO_MANIFEST_DIR")).join("src");
    let mut modules = Modules::new();
    for entry in walkdir::WalkDir::new(&root) {
        let path = entry.unwrap().into_path();
        let stem = path.strip_prefix(&root).unwrap().with_extension("");
        let is_skipped =
            ["main", "fuzzing", "tests", "testing"].iter().any(|name| stem.ends_with(name));
        if path.extension().is_some_and(|extension| extension == "rs") && !is_skipped {
            let mut file = SourceFile::default();
            file.visit_file(&syn::parse_file(&fs::read_to_string(&path).unwrap()).unwrap());
            let names = stem.iter().map(|name| name.to_str().unwrap().to_owned());
            modules.insert(names.filter(|name| name != "mod" && name != "lib").collect(), file);
        }
    }
    assert!(modules.len() > 100, "found only {} modules", modules.len());
    modules
}

/// Returns the module that defines the item at `path`, as written in `module`, following
/// re-exports. Returns `None` if the path names a module.
fn find_definition(modules: &Modules, module: &[String], path: &[String]) -> Option<ItemPath> {
    let (first, rest) = path.split_first()?;
    let child = [module, &path[..1]].concat();
    match (first.as_str(), modules[module].imports.get(first)) {
        ("crate", _) => find_definition(modules, &[], rest),
        ("self", _) => find_definition(modules, module, rest),
        ("super", _) => find_definition(modules, &module[..module.len() - 1], rest),
        _ if modules.contains_key(&child) && !rest.is_empty() => {
            find_definition(modules, &child, rest)
        }
        (_, Some(target)) if target[0] != *first => {
            find_definition(modules, module, &[target, rest].concat())
        }
        _ => (!modules.contains_key(&child)).then(|| module.to_vec()),
    }
}

fn list_dependencies() -> BTreeMap<ItemPath, BTreeSet<ItemPath>> {
    let modules = parse_modules();
    let list = |(module, file): (&ItemPath, &SourceFile)| {
        let targets =
            file.references.iter().filter_map(|path| find_definition(&modules, module, path));
        (module.clone(), targets.filter(|target| target != module && !target.is_empty()).collect())
    };
    modules.iter().filter(|(module, _)| !module.is_empty()).map(list).collect()
}

#[test]
fn no_module_imports_from_a_higher_layer() {
    let get_layer = |module: &ItemPath| {
        let index = LAYERS.iter().position(|layer| *layer == module[0]);
        index.unwrap_or_else(|| panic!("add {} to LAYERS", module[0]))
    };
    let dependencies = list_dependencies();
    assert!(dependencies.values().map(BTreeSet::len).sum::<usize>() > 500);
    for (module, targets) in dependencies {
        for target in targets {
            assert!(get_layer(&target) <= get_layer(&module), "{module:?} imports {target:?}");
        }
    }
}

#[test]
fn no_files_import_each_other_in_a_cycle() {
    let mut remaining = list_dependencies();
    // Every module of an acyclic graph eventually has no dependency or no dependent left.
    loop {
        let previous = remaining.clone();
        remaining.retain(|module, targets| {
            targets.retain(|target| previous.contains_key(target));
            !targets.is_empty() && previous.values().any(|targets| targets.contains(module))
        });
        if remaining.len() == previous.len() {
            break;
        }
    }
    assert!(remaining.is_empty(), "these modules form cycles: {remaining:?}");
}
