"""Python environments, for a MODULE.bazel file. The default one needs only `bazel_dep`."""

load("//private:runtimes.bzl", "declare_runtimes")
load("//private/environment:repository.bzl", "DEFAULT_ENVIRONMENT", "ENVIRONMENT_ATTRIBUTES", "declare_environment")

def _tflite_impl(module_ctx):
    declared_by = {}
    for module in module_ctx.modules:
        for tag in module.tags.environment:
            if tag.name == DEFAULT_ENVIRONMENT and not module.is_root:
                continue
            if tag.name in declared_by:
                fail("tflite.environment: the name %r is declared twice, in the modules %r and %r. Rename one." % (
                    tag.name,
                    declared_by[tag.name],
                    module.name,
                ))
            declared_by[tag.name] = module.name
            declare_environment(name = tag.name, **{key: getattr(tag, key) for key in ENVIRONMENT_ATTRIBUTES})
    if DEFAULT_ENVIRONMENT not in declared_by:
        declare_environment(name = DEFAULT_ENVIRONMENT)
    declare_runtimes()

_NAME = attr.string(
    default = DEFAULT_ENVIRONMENT,
    doc = "The repository's name, for `use_repo`. If the root module omits it, the tag replaces the default environment.",
)

tflite = module_extension(
    implementation = _tflite_impl,
    tag_classes = {"environment": tag_class(attrs = {"name": _NAME} | ENVIRONMENT_ATTRIBUTES)},
    doc = "Declares Python environments, as `tflite_environment` does in a WORKSPACE file.",
)
