//! Reads a definition that a user wrote, and checks that a runner can use it.

use std::path::Path;

use anyhow::{Context, Result, ensure};
use eitri_ir::image::Vision;
use eitri_ir::tensor::Weights;
use eitri_ir::{DRAFT, ENCODE, Extent, Format, Function, Module, Op, STEP, Type, VerifyError, experts};
use eitri_models::{Checkpoint, Config, Definition, read_text};

/// `vision` is asked only if the definition has a tower.
pub fn read(
    file: &Path,
    config: &Config,
    checkpoint: Option<&Checkpoint>,
    vision: impl FnOnce() -> Result<Option<Vision>>,
) -> Result<Definition> {
    let (text, fields) = (read_text(file)?, config.to_json());
    let unusable = || format!("cannot use {}", file.display());
    let module = Module::read(&text, &fields, check).with_context(unusable)?;
    let vocabulary = module.function(STEP).map_or(0, |step| step.ty(step.results[1]).width());
    let vision = module
        .entries()
        .find(|entry| entry.name == ENCODE)
        .map(|encode| fitting_vision(encode, vision()?))
        .transpose()?;
    if let Some(checkpoint) = checkpoint
        && let Err(fault) =
            module.entries().try_for_each(|entry| check_weights(&module, entry, "", checkpoint))
    {
        // Only the parser knows the fault's line.
        Module::read(&text, &fields, |_| Err(fault)).with_context(unusable)?;
    }
    Ok(Definition { module, vocabulary, max_context: config.max_context()?, vision })
}

fn fitting_vision(encode: &Function, vision: Option<Vision>) -> Result<Vision> {
    let vision =
        vision.context("@encode needs a `vision_config` in config.json, and preprocessor_config.json")?;
    let patches = [Type::rows(vision.patch_width())];
    ensure!(
        encode.types(&encode.params) == patches,
        "@encode must take {}, which are the patches of preprocessor_config.json",
        patches[0]
    );
    Ok(vision)
}

/// Whether it names no formats and has no fused ops, which leaves both to the compiler.
pub fn is_plain(module: &Module) -> bool {
    module.functions.iter().all(|function| {
        function.nodes.iter().all(|node| {
            let is_unrounded = node.results.iter().all(|&result| function.ty(result).format() == Format::F32);
            is_unrounded && !node.op.is_fused()
        })
    })
}

fn error(function: &str, node: Option<usize>, place: &str, cause: String) -> VerifyError {
    VerifyError { function: function.into(), place: place.into(), node, cause }
}

fn check(module: &Module) -> Result<(), VerifyError> {
    let step = module.entries().find(|entry| entry.name == STEP);
    let step = step.ok_or_else(|| {
        error(STEP, None, "the model's entry point", "it must exist, and not be called".into())
    })?;
    let results = activations(step, &step.results);
    let [
        hidden @ Type::Rows { format: Format::F32, extent: Extent::Rows, .. },
        Type::Rows { format: Format::F32, extent: Extent::Picked, width: vocabulary },
        Type::Top { .. },
    ] = &results[..]
    else {
        let cause =
            "it must give the hidden vectors, the picked rows' logits, their top k, and then the states";
        return Err(error(STEP, Some(step.nodes.len()), "`return`", cause.into()));
    };
    let has_tower = module.entries().any(|entry| entry.name == ENCODE);
    for entry in module.entries() {
        check_rows(module, entry)?;
        let params = match entry.name.as_str() {
            ENCODE => {
                check_encode(entry, hidden)?;
                continue;
            }
            STEP if has_tower => vec![Type::Tokens, hidden.clone()],
            STEP => vec![Type::Tokens],
            DRAFT => vec![Type::Tokens, hidden.clone()],
            name => return Err(error(name, None, "its header", "nothing calls it; remove it".into())),
        };
        let has_only_kv = entry.name == STEP
            || entry.states(&entry.params).all(|state| matches!(entry.ty(state), Type::Kv { .. }));
        if !entry.types(&entry.params).starts_with(&params)
            || activations(entry, &entry.params) != params
            || !has_only_kv
        {
            let cause = "@step takes tokens, the embeddings of images if there is an @encode, and then states, and @draft takes tokens, hidden vectors and KV caches";
            return Err(error(&entry.name, None, "its parameters", cause.into()));
        }
        if !entry.types(&entry.results).starts_with(&results) || activations(entry, &entry.results) != results
        {
            return Err(error(
                &entry.name,
                Some(entry.nodes.len()),
                "`return`",
                "it must give hidden vectors, logits and a top k as @step does, before any state".into(),
            ));
        }
    }
    for (function, (index, node)) in module
        .functions
        .iter()
        .flat_map(|function| function.nodes.iter().enumerate().map(move |node| (function, node)))
    {
        if matches!(node.op, Op::Embed | Op::EmbedOrInput)
            && function.ty(node.inputs[1]).shape()[0] < *vocabulary
        {
            let cause = format!("the table needs a row for each of the {vocabulary} tokens");
            return Err(error(
                &function.name,
                Some(index),
                &format!("`{}`", function.node_text(node)),
                cause,
            ));
        }
    }
    Ok(())
}

/// Finds each weight in the checkpoint while it is still known which node names it.
fn check_weights(
    module: &Module,
    function: &Function,
    prefix: &str,
    checkpoint: &Checkpoint,
) -> Result<(), VerifyError> {
    for (index, node) in function.nodes.iter().enumerate() {
        match &node.op {
            Op::Call { function: callee, scope } => {
                let callee = module.function(callee).expect("the verifier found every callee");
                check_weights(module, callee, &format!("{prefix}{scope}"), checkpoint)?;
            }
            Op::Weight { name } => {
                let leaf = Op::Weight { name: format!("{prefix}{name}") };
                find_weight(&leaf, function.ty(node.results[0]), checkpoint)
                    .map_err(|cause| error(&function.name, Some(index), &format!("{name:?}"), cause))?;
            }
            _ => {}
        }
    }
    Ok(())
}

fn find_weight(leaf: &Op, ty: &Type, checkpoint: &Checkpoint) -> Result<(), String> {
    for (member, ty) in experts::members(leaf, ty) {
        let Op::Weight { name } = member else { continue };
        match checkpoint.find(&name, &ty) {
            Ok(_) => {}
            Err(error) if checkpoint.has(&name) => return Err(error.to_string()),
            Err(_) => {
                return Err(format!(
                    "weight `{name}` is not in the checkpoint; check its spelling and its scopes"
                ));
            }
        }
    }
    Ok(())
}

fn check_encode(encode: &Function, hidden: &Type) -> Result<(), VerifyError> {
    let embeddings = Type::Rows { format: Format::F32, extent: Extent::Groups, width: hidden.width() };
    if encode.types(&encode.results) == [embeddings.clone()] {
        return Ok(());
    }
    Err(error(ENCODE, Some(encode.nodes.len()), "`return`", format!("it must give {embeddings}")))
}

/// The rows of `encode` are patches and those of other entry points are tokens, and some ops suit only one kind.
fn check_rows(module: &Module, entry: &Function) -> Result<(), VerifyError> {
    let flat = module.inline(entry);
    for node in flat.nodes.iter().filter(|node| !node.op.is_leaf()) {
        let needs_patches = matches!(node.op, Op::AddGrid | Op::PatchAttention(_) | Op::Merge);
        let needs_tokens = matches!(node.op, Op::Rope(_) | Op::Pick | Op::Route { .. });
        let cause = match entry.name.as_str() {
            _ if node.op == Op::Commit => "only the compiler writes this op",
            ENCODE if needs_tokens => "its rows must be tokens, and those of @encode are patches",
            STEP | DRAFT if needs_patches => "its rows must be patches, as those of @encode are",
            _ => continue,
        };
        return Err(error(&entry.name, None, &format!("`{}`", node.op.name()), cause.into()));
    }
    Ok(())
}

fn activations(function: &Function, values: &[eitri_ir::Value]) -> Vec<Type> {
    function.types(values).into_iter().filter(|ty| !ty.is_state()).collect()
}
