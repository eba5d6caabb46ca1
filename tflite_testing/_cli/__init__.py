"""The command line: parses each subcommand's flags, calls the library, and returns an exit status.

Each subcommand is a module with `define_flags(flags)` and `run(flags, arguments)`, and its docstring is the start of
its `--help`. It may also define `on_usage_error`, which `main` calls if the flags do not parse. `python_diff`
implements `tflite_testing.diff` by turning its keyword arguments into the same flags.

Exit status 1 always means a failure of the model, and 2 a usage error or a problem with the machine. The subcommands
import most of the library inside their functions, so that `--help` and a mistyped flag get an answer at once.
"""
