"""PyTorch files that are no .pt2, that this PyTorch cannot load, or that would run code."""

import json
import zipfile

import pytest

from tflite_testing._core.errors import RequestError
from tflite_testing._frameworks.table import OpenSource, load_source
from tflite_testing._options.table import SourceOptions

EXPORT = "torch.export.save(torch.export.export(model.eval(), (example_input,))"
NET = "net, x = nn.Linear(4, 3), torch.randn(2, 4)\n"
DYNAMIC = NET + "save(net, x, dynamic_shapes=[{0: torch.export.Dim('batch')}])\n"
LEAVES_A_MARK = """
import io, pathlib, pickle

class Marking:
    def __reduce__(self):
        return pathlib.Path.touch, (pathlib.Path("mark").absolute(),)

torch.save(((x,), {}, Marking()), "marking.pt")
"""


def rewritten(path, changes):
    """Copies an archive. Each change is by the end of a part's name: new bytes, or a function that edits its JSON."""
    with zipfile.ZipFile(path) as archive, zipfile.ZipFile(result := path.with_name("changed.pt2"), "w") as copy:
        for name in archive.namelist():
            content, change = archive.read(name), next((changes[end] for end in changes if name.endswith(end)), None)
            if callable(change):
                change(data := json.loads(content))
            copy.writestr(name, json.dumps(data) if callable(change) else change or content)
    return result


@pytest.mark.parametrize(
    ("code", "words"),
    [
        ("torch.save(net.state_dict(), 'model')", "model.load_state_dict(torch.load('model'))"),
        ("torch.save(net.state_dict(), 'model', _use_new_zipfile_serialization=False)", "holds only weights"),
        ("import safetensors.torch as s; s.save_file(net.state_dict(), 'model')", "safetensors.torch.load_file"),
        ("torch.save(net, 'model')", "is a pickled module"),
        ("torch.jit.trace(net, x).save('model')", "is TorchScript"),
        ("os.mkdir('model'); open('model/model.safetensors', 'w').close()", "from_pretrained('model')"),
    ],
)
def test_another_format_gets_the_line_that_exports_it(torch_lab, code, words):
    torch_lab.run(NET + code)
    assert words in (said := torch_lab.refuses("model")) and EXPORT in said


def test_a_file_is_told_by_its_content(torch_lab):
    torch_lab.run(NET + "save(net, x)")
    path = (torch_lab.folder / "model.pt2").rename(torch_lab.folder / "modèle 1.bin")
    torch_lab.passes(path)
    (damaged := torch_lab.folder / "damaged.pt2").write_bytes(path.read_bytes()[:1000])
    assert "is damaged" in torch_lab.refuses(damaged)


def test_a_file_from_a_newer_pytorch(torch_lab):
    torch_lab.run(NET + "save(net, x)")

    def newer(program):
        program["torch_version"], program["schema_version"]["major"] = "3.1.0", 99

    said = torch_lab.refuses(rewritten(torch_lab.folder / "model.pt2", {"model.json": newer}))
    assert "which PyTorch 3.1.0 saved" in said and "--framework_python" in said and EXPORT in said


def test_an_op_of_the_users_own_needs_its_file(torch_lab):
    (torch_lab.folder / "my_ops.py").write_text(
        "import torch\n"
        "torch.library.define('mine::twice', '(Tensor x) -> Tensor')\n"
        "torch.library.impl('mine::twice', 'default', lambda x: x * 2)\n"
    )
    torch_lab.run(NET + "exec(open('my_ops.py').read())\nsave(Call(lambda _, x: torch.ops.mine.twice(x)), x)")
    torch_lab.run(NET + "convert(Call(lambda _, x: x + x), x)")
    assert "ops of mine" in torch_lab.refuses("model.pt2", tflite_model="model.tflite")
    torch_lab.passes("model.pt2", tflite_model="model.tflite", py_srcs=["my_ops.py"])


def test_an_example_that_is_a_pickled_object_is_left_out(torch_lab):
    torch_lab.run(NET + "save(net, x)" + LEAVES_A_MARK)
    marking = (torch_lab.folder / "marking.pt").read_bytes()
    tested = torch_lab.passes(rewritten(torch_lab.folder / "model.pt2", {"sample_inputs/model.pt": marking}))
    assert "(the default)" in tested.out and not (torch_lab.folder / "mark").exists()


def test_a_pickled_weight_is_loaded_only_when_that_is_allowed(torch_lab):
    torch_lab.run(NET + "save(net, x)" + LEAVES_A_MARK)
    changes = {
        "weights_config.json": lambda config: config["config"]["weight"].update(use_pickle=True),
        "weight_0": (torch_lab.folder / "marking.pt").read_bytes(),
    }
    path = rewritten(torch_lab.folder / "model.pt2", changes)
    assert "allow_unsafe_torch" in torch_lab.refuses(path) and not (torch_lab.folder / "mark").exists()
    torch_lab.refuses(path, allow_unsafe_torch=True)
    assert (torch_lab.folder / "mark").exists()


def first_node(program):
    return program["graph_module"]["graph"]["nodes"][0]


def batch_size(program):
    return program["graph_module"]["graph"]["tensor_values"]["input"]["sizes"][0]["as_expr"]


@pytest.mark.parametrize(
    ("change", "words"),
    [
        (lambda program: batch_size(program).update(expr_str="print(1)"), "the expression 'print(1)'"),
        (lambda program: batch_size(program).update(expr_str="Add('print(1)')"), "the expression"),
        (lambda program: program.update(guards_code=["L['input'].cpu()"]), "the expression"),
        (lambda program: first_node(program).update(target="torch.os.getpid"), "the op 'torch.os.getpid'"),
        (lambda program: first_node(program).update(target="torch.ops.aten.from_file.default"), "the op"),
        (lambda program: first_node(program)["inputs"][0].update(arg={"as_operator": "_operator.call"}), "the op"),
        (lambda program: first_node(program)["outputs"][0]["as_tensor"].update(name="a = 1; b"), "the name"),
    ],
)
def test_text_that_pytorch_would_run_is_refused(torch_lab, change, words):
    torch_lab.run(DYNAMIC)
    OpenSource(SourceOptions(torch_lab.folder / "model.pt2"))
    with pytest.raises(RequestError, match="could run code") as refusal:
        OpenSource(SourceOptions(rewritten(torch_lab.folder / "model.pt2", {"model.json": change})))
    assert words in str(refusal.value)


def test_quotes_in_an_argument_do_not_reach_the_guards(torch_lab):
    torch_lab.run("""
        class Net(nn.Module):
            def forward(self, batch, mode):
                return next(iter(batch.values())).sin()
        save(Net(), {'the "x"': torch.randn(4)}, "plain", path="key.pt2")
        save(Net(), {"x": torch.randn(4)}, "it's", path="string.pt2")
    """)
    assert load_source(SourceOptions(torch_lab.folder / "key.pt2")).example("") is None
    assert "could run code" in torch_lab.refuses("string.pt2")


def test_the_guards_of_an_ordinary_model_are_kept(torch_lab):
    torch_lab.run("""
        net = Call(lambda _, x: x[:, ::2] + x[:, 1::2] if x.shape[1] % 4 == 0 else x)
        save(net, torch.randn(1, 8), dynamic_shapes=[({1: torch.export.Dim.DYNAMIC},)])
    """)
    with zipfile.ZipFile("model.pt2") as archive:
        assert json.loads(archive.read("model/models/model.json"))["guards_code"]
    torch_lab.passes("model.pt2")
