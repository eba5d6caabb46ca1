"""A .pt2 file with a known bug of litert-torch gets that bug's name, and its workaround passes."""

import pickle
from pathlib import Path

import pytest

from tflite_testing._frameworks.external.bug_patterns import program_nodes
from tflite_testing._known_bugs import litert_torch
from tflite_testing._known_bugs.catalogue import KNOWN_BUGS, bugs_in
from tflite_testing._known_bugs.known_bug import ObservedFailure

SCRIPT = Path(__file__).parents[2] / "testing/torch_bugs.py"
BUGS = f"import runpy\nbugs = runpy.run_path({str(SCRIPT)!r})\n"
NAMES = [
    bug.name for bug in (*litert_torch.KNOWN_BUGS, *litert_torch.IN_KERNELS) if bug.name != litert_torch.LOST_STATE
]
UNDIAGNOSED = "torch-as-strided-ignores-layout"  # A diagnosis passes arrays from op to op, and so loses their strides.

DEEP_INSIDE = """
class Net(nn.Module):
    def __init__(self, middle):
        super().__init__()
        self.stem, self.middle, self.head = nn.Conv2d(3, 4, 3), middle, nn.Conv2d(4, 2, 1)

    def forward(self, image):
        return self.head(self.middle(self.stem(image).relu()).tanh())

x = torch.rand(1, 3, 10, 10)
"""


def nodes_of(lab, code):
    lab.run(code)
    lab.run("""
        import pickle
        from tflite_testing._frameworks.torch.saved_nodes import saved_nodes
        open("nodes.pickle", "wb").write(pickle.dumps(saved_nodes(torch.export.load("model.pt2"))))
    """)
    return program_nodes(pickle.loads((lab.folder / "nodes.pickle").read_bytes()))


def test_the_pattern_of_as_strided_matches_its_example(torch_lab):
    example = f'example = bugs["EXAMPLES"][{UNDIAGNOSED!r}]'
    nodes = nodes_of(torch_lab, f'{BUGS}{example}\nsave(bugs["Call"](example.as_written), *example.inputs)')
    assert bugs_in(ObservedFailure("mismatch", "none", converter="litert-torch"), nodes) == [UNDIAGNOSED]


@pytest.mark.parametrize("name", [name for name in NAMES if name != UNDIAGNOSED])
def test_an_example_is_named_and_its_workaround_passes(torch_lab, name):
    torch_lab.run(f"""{BUGS}
example = bugs["EXAMPLES"][{name!r}]
save(bugs["Call"](example.as_written), *example.inputs)
save(bugs["Call"](example.workaround), *example.inputs, path="workaround.pt2")
results = [bugs["arrays"](function(*example.inputs)) for function in (example.as_written, example.workaround)]
assert not bugs["difference"](*results)
""")
    tested = torch_lab.fails(KNOWN_BUGS[name].symptoms.partition("|")[0], "model.pt2")
    assert f"a known bug, {name}:" in tested.out and KNOWN_BUGS[name].workaround[:30] in tested.out, tested.out
    torch_lab.passes("workaround.pt2")


def test_a_lost_buffer_is_named_and_explicit_state_passes(torch_lab):
    torch_lab.run(f"""{BUGS}
(x,), module, explicit, _ = bugs["LOST_STATE"]
save(module, x)
save(Call(lambda _, x, total: explicit(x, total)), x=x, total=torch.zeros(3), path="workaround.pt2")
""")
    assert "a known bug, buffer-update-dropped:" in torch_lab.fails("mismatch", "model.pt2").out
    torch_lab.passes("workaround.pt2", feedback={"output_1": "total"}, steps=4)


@pytest.mark.parametrize(
    ("middle", "name"),
    [
        ("nn.Upsample(scale_factor=0.5)", "torch-nearest-takes-other-pixels"),
        ("lambda x: F.interpolate(x, (13, 13))", "torch-nearest-takes-other-pixels"),
        (
            "lambda x: (1 - x.transpose(2, 3)).flatten(2).unflatten(2, (4, 16))",
            "torch-operands-swapped-after-transpose",
        ),
        ("nn.ConvTranspose2d(4, 4, 4, stride=2, padding=1, output_padding=1)", "torch-output-padding-is-zero"),
        ("nn.Upsample(scale_factor=1.3, mode='bilinear')", "torch-bilinear-ignores-scale"),
    ],
)
def test_a_bug_deep_inside_is_named(torch_lab, middle, name):
    torch_lab.run(f"{DEEP_INSIDE}save(Net({middle}), x)")
    tested = torch_lab.fails("mismatch", "model.pt2")
    assert tested.diagnosis["known_fault"] == name and KNOWN_BUGS[name].workaround[:30] in tested.out, tested.out


def test_a_product_with_a_constant_is_named_under_a_recipe_and_passes_in_our_int8(torch_lab):
    torch_lab.run("save(Call(lambda self, x: x @ self.w, w=nn.Parameter(torch.randn(2, 8, 6))), torch.randn(2, 5, 8))")
    assert "quantizer-matmul-per-channel" in torch_lab.diff("model.pt2", quantization_recipe="static_wi8_ai8").out
    torch_lab.passes("model.pt2", quantization="int8")


def test_a_wrong_weight_beside_a_pattern_is_not_a_known_bug(torch_lab):
    torch_lab.run("""
        def attend(self, x, bias):
            y = self.project(x)
            y = F.scaled_dot_product_attention(y, y, y, bias)
            return y.sin()

        net = Call(attend, project=nn.Linear(8, 8))
        inputs = torch.randn(1, 2, 4, 8), torch.randn(4, 4)
        save(net, *inputs)
        net.project.weight.data *= 1.05
        convert(net, *inputs)
    """)
    tested = torch_lab.fails("mismatch", "model.pt2", tflite_model="model.tflite")
    assert "from project" in tested.out and "known bug" not in tested.out


def test_patterns_leave_correct_uses_alone(torch_lab):
    nodes = nodes_of(
        torch_lab,
        """
        def correct(self, x):
            y = F.interpolate(x, scale_factor=3)[..., :4, :4]
            y = F.interpolate(F.max_pool2d(y, 2), scale_factor=2, mode="bilinear")
            y = (y - 1).topk(4, dim=3)[0].transpose(2, 3) / 2
            y = F.scaled_dot_product_attention(y, y, y, torch.ones(4, 4, dtype=torch.bool).tril())
            return F.scaled_dot_product_attention(y, y, y, is_causal=True) @ self.only_one

        save(Call(correct, only_one=torch.randn(4, 4).t()), torch.randn(1, 2, 3, 3))
    """,
    )
    assert bugs_in(ObservedFailure("mismatch", "none", converter="litert-torch"), nodes) == []


def test_a_bug_of_one_converter_does_not_explain_another_converter(torch_lab):
    nodes = nodes_of(torch_lab, "save(Call(lambda _, x: F.interpolate(x, (2, 2))[None]), torch.randn(1, 1, 4, 4))")
    assert bugs_in(ObservedFailure("mismatch", "none", converter="litert-torch"), nodes)
    assert not bugs_in(ObservedFailure("mismatch", "none", converter="onnx2tf"), nodes)
    error = "broadcastable shapes within the rank"
    assert KNOWN_BUGS["five-axes-refused"].could_cause(ObservedFailure("convert", "none", error))
    assert not bugs_in(ObservedFailure("convert", "none", error, converter="litert-torch"), nodes)
    assert not any(bug.could_cause(ObservedFailure("mismatch", "none")) for bug in litert_torch.KNOWN_BUGS)


def test_converting_leaves_the_infinities_of_the_reference_alone(torch_lab):
    torch_lab.run("""
        net = Call(lambda self, x: x + self.limits)
        net.register_buffer("limits", torch.tensor([1.0, -torch.inf]))
        save(net, torch.randn(2))
    """)
    assert "expected -inf" in torch_lab.fails("mismatch", "model.pt2", diagnose=False).out
