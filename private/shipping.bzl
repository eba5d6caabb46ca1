"""Offers a converted model under the extension that apps and other tools expect."""

load(":source_files.bzl", "is_missing_source_file")

def _twin_impl(ctx):
    ctx.actions.symlink(output = ctx.outputs.out, target_file = ctx.file.model)

_twin = rule(implementation = _twin_impl, attrs = {"model": attr.label(allow_single_file = True), "out": attr.output()})

def offer_as_tflite(stem, helper):
    """Declares `<stem>.tflite`, the bytes of `<stem>.fb`, unless the package has a source file or a rule of that name already."""
    out = stem + ".tflite"
    if is_missing_source_file(out) and not native.existing_rule(out):
        _twin(name = stem + "_as_tflite", model = stem + ".fb", out = out, **helper)
