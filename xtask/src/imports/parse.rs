//! Reads a library's modules, with the names that each defines and the paths that it mentions. Tests are left out.

use std::collections::{BTreeMap, BTreeSet};

use anyhow::{Context, Result, anyhow};
use proc_macro2::{Ident, TokenStream, TokenTree};
use syn::visit::{self, Visit};
use syn::{Attribute, Item, ItemMod, UseTree};

/// Takes a path relative to `src`. `None` if there is no such file.
pub type ReadFile<'a> = &'a dyn Fn(&str) -> Option<String>;
/// The segments of a Rust path. A module's path leaves out `crate`.
pub type Path = Vec<String>;
pub type Modules = BTreeMap<Path, Module>;

#[derive(Default)]
pub struct Module {
    pub file: String,
    pub defined: BTreeSet<String>,
    /// What each `use` binds to a name, public or not: a child can see both.
    pub imports: BTreeMap<String, Path>,
    /// The `a::b` of each `use a::b::*`.
    pub globs: Vec<Path>,
    pub mentions: Vec<Mention>,
}

pub struct Mention {
    pub path: Path,
    pub line: usize,
    pub is_in_use: bool,
}

pub fn library(read: ReadFile) -> Result<Modules> {
    let mut modules = Modules::new();
    add_file(&mut modules, read, Path::new(), &["lib.rs".into()])?;
    Ok(modules)
}

/// Reads the first of `candidates` that exists.
fn add_file(modules: &mut Modules, read: ReadFile, path: Path, candidates: &[String]) -> Result<()> {
    let found = candidates.iter().find_map(|file| Some((file, read(file)?)));
    let (file, text) = found.with_context(|| format!("cannot read {}", candidates.join(" or ")))?;
    let parsed = syn::parse_file(&text).map_err(|cause| anyhow!("{file}:{}: {cause}", cause.span().start().line))?;
    if is_test_only(&parsed.attrs) { Ok(()) } else { add_module(modules, read, path, file, &parsed.items) }
}

fn add_module(modules: &mut Modules, read: ReadFile, path: Path, file: &str, items: &[Item]) -> Result<()> {
    let mut module = Module { file: file.into(), ..Module::default() };
    for item in items {
        let (attributes, name) = attributes_and_name(item);
        if is_test_only(attributes) {
            continue;
        }
        let Item::Mod(ItemMod { ident, content, .. }) = item else {
            module.defined.extend(name.map(Ident::to_string));
            module.visit_item(item);
            continue;
        };
        let child = [path.as_slice(), &[ident.to_string()]].concat();
        let stem = child.join("/");
        match content {
            Some((_, items)) => add_module(modules, read, child, file, items)?,
            None => add_file(modules, read, child, &[format!("{stem}.rs"), format!("{stem}/mod.rs")])?,
        }
    }
    modules.insert(path, module);
    Ok(())
}

fn is_test_only(attributes: &[Attribute]) -> bool {
    let mut lists = attributes.iter().filter_map(|attribute| attribute.meta.require_list().ok());
    lists.any(|list| list.path.is_ident("cfg") && list.tokens.to_string() == "test")
}

fn attributes_and_name(item: &Item) -> (&[Attribute], Option<&Ident>) {
    match item {
        Item::Const(it) => (&it.attrs, Some(&it.ident)),
        Item::Enum(it) => (&it.attrs, Some(&it.ident)),
        Item::Fn(it) => (&it.attrs, Some(&it.sig.ident)),
        Item::Impl(it) => (&it.attrs, None),
        Item::Macro(it) => (&it.attrs, it.ident.as_ref()),
        Item::Mod(it) => (&it.attrs, None),
        Item::Static(it) => (&it.attrs, Some(&it.ident)),
        Item::Struct(it) => (&it.attrs, Some(&it.ident)),
        Item::Trait(it) => (&it.attrs, Some(&it.ident)),
        Item::Type(it) => (&it.attrs, Some(&it.ident)),
        Item::Union(it) => (&it.attrs, Some(&it.ident)),
        Item::Use(it) => (&it.attrs, None),
        _ => (&[], None),
    }
}

impl Module {
    fn add_use(&mut self, prefix: &[String], tree: &UseTree) {
        let extended =
            |ident: &Ident| if ident == "self" { prefix.to_vec() } else { [prefix, &[ident.to_string()]].concat() };
        let (path, alias, span) = match tree {
            UseTree::Path(it) => return self.add_use(&[prefix, &[it.ident.to_string()]].concat(), &it.tree),
            UseTree::Group(it) => return it.items.iter().for_each(|tree| self.add_use(prefix, tree)),
            UseTree::Name(it) => (extended(&it.ident), extended(&it.ident).pop(), it.ident.span()),
            UseTree::Rename(it) => (extended(&it.ident), Some(it.rename.to_string()), it.ident.span()),
            UseTree::Glob(it) => (prefix.to_vec(), None, it.star_token.span),
        };
        match alias {
            Some(alias) => _ = self.imports.entry(alias).or_insert_with(|| path.clone()),
            None => self.globs.push(path.clone()),
        }
        self.mentions.push(Mention { path, line: span.start().line, is_in_use: true });
    }

    fn add_mention(&mut self, segments: &[&Ident]) {
        let Some(first) = segments.first() else { return };
        let path = segments.iter().map(ToString::to_string).collect();
        self.mentions.push(Mention { path, line: first.span().start().line, is_in_use: false });
    }

    /// syn does not parse the arguments of macros and attributes, so this looks for names joined by `::`.
    fn add_paths_in(&mut self, tokens: &TokenStream) {
        let tokens: Vec<TokenTree> = tokens.clone().into_iter().collect();
        let (mut segments, mut colons) = (Vec::new(), 0);
        for token in &tokens {
            match token {
                TokenTree::Punct(it) if it.as_char() == ':' => {
                    colons += 1;
                    continue;
                }
                TokenTree::Ident(it) if colons == 2 => segments.push(it),
                _ => {
                    self.add_mention(&std::mem::take(&mut segments));
                    match token {
                        TokenTree::Ident(it) => segments.push(it),
                        TokenTree::Group(it) => self.add_paths_in(&it.stream()),
                        _ => {}
                    }
                }
            }
            colons = 0;
        }
        self.add_mention(&segments);
    }
}

impl Visit<'_> for Module {
    fn visit_item_use(&mut self, item: &syn::ItemUse) {
        self.add_use(&[], &item.tree);
    }

    fn visit_impl_item_fn(&mut self, function: &syn::ImplItemFn) {
        if !is_test_only(&function.attrs) {
            visit::visit_impl_item_fn(self, function);
        }
    }

    fn visit_path(&mut self, path: &syn::Path) {
        self.add_mention(&path.segments.iter().map(|segment| &segment.ident).collect::<Vec<_>>());
        visit::visit_path(self, path);
    }

    fn visit_macro(&mut self, call: &syn::Macro) {
        self.visit_path(&call.path);
        self.add_paths_in(&call.tokens);
    }

    fn visit_meta_list(&mut self, list: &syn::MetaList) {
        self.visit_path(&list.path);
        self.add_paths_in(&list.tokens);
    }

    /// `pub(in crate::a)` imports nothing.
    fn visit_visibility(&mut self, _: &syn::Visibility) {}
}
