"""`tflite-testing llm`, as a Bazel tool."""

from tflite_testing._cli.main import run_program

if __name__ == "__main__":
    run_program("llm")
