"""Shell text for launchers. A user's text must reach a shell only through `quote`."""

def quote(text):
    """Returns `text` as one shell word in which nothing is expanded."""
    return "'" + text.replace("'", "'\\''") + "'"

def _runfiles_path(ctx, file):
    if file.short_path.startswith("../"):
        return file.short_path[len("../"):]
    return ctx.workspace_name + "/" + file.short_path

def runfile(ctx, file):
    """Returns a shell word for the absolute path of `file`, in a script that `write_launcher` writes."""
    return '"$runfiles"/' + quote(_runfiles_path(ctx, file))

# Under --noenable_runfiles there is only a manifest, in which a line that starts with a space has escapes.
_FROM_MANIFEST = r"""if [ ! -e "$runfiles"/{own} ]; then
  manifest=$runfiles/MANIFEST
  [ -f "$manifest" ] || manifest=$self.runfiles_manifest
  [ -f "$manifest" ] || {{ echo "error: $self has no runfiles. Start it through Bazel." >&2; exit 2; }}
  tree=$(mktemp -d "${{TEST_TMPDIR:-${{TMPDIR:-/tmp}}}}/runfiles.XXXXXX") || exit 2
  trap 'rm -rf "$tree"' EXIT
  trap 'exit 130' HUP INT TERM
  while read -r link target; do
    case $link in *\\s*) link=$(printf %s "$link" | sed 's/\\s/ /g') ;; esac
    mkdir -p "$(dirname "$tree/$link")" && ln -s "${{target:-/dev/null}}" "$tree/$link" || exit 2
  done <"$manifest"
  "$tree"/{own} "$@"
  exit
fi"""

def write_launcher(ctx, lines):
    """Writes a rule's executable: a shell script whose `lines` may use `runfile`.

    Args:
      ctx: The rule's context.
      lines: The script's body.

    Returns:
      The script's file.
    """
    script = ctx.actions.declare_file(ctx.label.name)

    # A launcher either has runfiles of its own or is part of another target's. It never trusts an inherited RUNFILES_DIR.
    to_root = "/.." * _runfiles_path(ctx, script).count("/")
    ctx.actions.write(script, "\n".join([
        "#!/bin/sh",
        "case $0 in /*) self=$0 ;; *) self=$PWD/$0 ;; esac",
        "runfiles=$self.runfiles",
        '[ -d "$runfiles" ] || runfiles=$(cd "${self%/*}' + to_root + '" && pwd)',
        _FROM_MANIFEST.format(own = quote(_runfiles_path(ctx, script))),
    ] + lines) + "\n", is_executable = True)
    return script

def merged_runfiles(ctx, targets, files = []):
    """Returns runfiles that hold `files`, and the files and runfiles of `targets`."""
    infos = [target[DefaultInfo] for target in targets]
    runfiles = ctx.runfiles(files, transitive_files = depset(transitive = [info.files for info in infos]))
    return runfiles.merge_all([info.default_runfiles for info in infos if info.default_runfiles])
