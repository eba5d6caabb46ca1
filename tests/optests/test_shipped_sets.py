import dataclasses
from pathlib import Path

import flatbuffers
import numpy as np
import pytest

from tflite_testing._optests.archive.cases import Variant
from tflite_testing._optests.archive.zip_file import new_archive
from tflite_testing._optests.define import registry
from tflite_testing._optests.generate import building, tasks
from tflite_testing._tflite.flatbuffer import BUILTIN_NAMES, DTYPE_NAMES, schema


def sound_cases(file):
    """The first cases of each set of a family, less those with a known failure."""
    for name in registry.load([file]):
        task = tasks.Task((file,), (Variant(name, name, {}),))
        keys = list(building.run_task(task)[0].listing.numbers)
        for case in building.run_task(dataclasses.replace(task, keys=tuple(keys[len(keys) // 4 :][:3])))[0].built:
            if case.model and all(one.device for one in case.known_failures):
                yield case


def change_a_constant(model):
    """Moves a constant that an op reads. int32 comes last, since one unit of a quantized bias is no fault."""
    graph = model.subgraphs[0]
    operands = [graph.tensors[index] for op in graph.operators or () for index in op.inputs if index >= 0]
    for dtype in ("float32", "int8", "int32"):
        for tensor in operands:
            buffer = model.buffers[tensor.buffer]
            if DTYPE_NAMES[tensor.type] == dtype and buffer.data is not None and len(buffer.data):
                buffer.data = (np.frombuffer(buffer.data.tobytes(), dtype) + (64 if dtype == "int8" else 1)).view(
                    np.uint8
                )
                return True
    return False


def change_an_opcode(model):
    """To an op that takes the same operands, so that only the values tell."""
    twins = {"ADD": "MAXIMUM", "ABS": "NEG", "LOGICAL_AND": "LOGICAL_OR", "EQUAL": "NOT_EQUAL", "RELU": "ABS"}
    twins |= {
        "MAX_POOL_2D": "AVERAGE_POOL_2D",
        "SELECT": "ADD_N",
        "CAST": "ZEROS_LIKE",
        "RANDOM_UNIFORM": "RANDOM_STANDARD_NORMAL",
    }
    for code in model.operatorCodes or ():
        if twin := twins.get(BUILTIN_NAMES[max(code.builtinCode, code.deprecatedBuiltinCode)]):
            code.builtinCode = getattr(schema.BuiltinOperator, twin)
            code.deprecatedBuiltinCode, code.version = min(code.builtinCode, 127), 1
            return True
    return False


def run_case(cli, path, case):
    with new_archive(path, "") as writer:
        writer.add(path.stem, case)
    return cli("run", path)


@pytest.mark.parametrize("file", registry.shipped_files(), ids=lambda file: file.stem)
def test_a_bug_planted_in_a_flatbuffer_turns_its_family_failing(cli, tmp_path, file):
    for case in sound_cases(file):
        model = schema.ModelT.InitFromPackedBuf(case.model, 0)
        if change_a_constant(model) or change_an_opcode(model):
            break
    else:
        pytest.fail("Add an op of this family to change_an_opcode.")
    assert run_case(cli, tmp_path / "sound.zip", case).status == 0
    builder = flatbuffers.Builder()
    builder.Finish(model.Pack(builder), b"TFL3")
    # Without its expected kernels, since that check would catch any other opcode before it ran.
    checks = dataclasses.replace(case.checks, kernels=None)
    planted = dataclasses.replace(case, model=bytes(builder.Output()), checks=checks)
    assert run_case(cli, tmp_path / "planted.zip", planted).status == 1, case.key


def test_starlarks_list_of_sets_is_fresh(tf):
    from scripts import op_test_list

    assert op_test_list.LIST.read_text() == op_test_list.render(), "Run ./run_tests refresh"


def test_every_set_of_upstream_is_shipped(tf):
    wanted = set(Path(__file__).with_name("upstream_sets.txt").read_text().split())
    assert wanted - registry.load(registry.shipped_files()).keys() == set()
