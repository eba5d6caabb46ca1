"""Makes a converted model available as a `.tflite` file, the extension that apps and other tools expect."""

load(":source_files.bzl", "is_missing_source_file")

def _symlink_impl(ctx):
    ctx.actions.symlink(output = ctx.outputs.out, target_file = ctx.file.model)

_symlink = rule(implementation = _symlink_impl, attrs = {"model": attr.label(allow_single_file = True), "out": attr.output()})

def offer_as_tflite(stem, helper):
    """Declares `<stem>.tflite` as a link to `<stem>.fb`, unless the package already has a file or rule of that name."""
    out = stem + ".tflite"
    if is_missing_source_file(out) and not native.existing_rule(out):
        _symlink(name = stem + "_as_tflite", model = stem + ".fb", out = out, **helper)
