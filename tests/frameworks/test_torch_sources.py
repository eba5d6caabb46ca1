"""A .pt2 file as the source, with the real PyTorch and litert-torch."""

import shutil
import subprocess
import sys
import textwrap

import numpy as np
import pytest
from editing import edited, rescale, scale_weights
from external_lab import TORCH_PRELUDE

from tflite_testing._frameworks.table import load_source
from tflite_testing._inputs.examples import guesses_from_example
from tflite_testing._options.conversion import ConversionOptions
from tflite_testing._options.table import SourceOptions
from tflite_testing._tflite.flatbuffer import Flatbuffer
from tflite_testing._tflite.module_names import module_of_tensor
from tflite_testing._workers.runtimes.install import runtime_python

CONV_NET = """
class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.blocks = nn.ModuleList(nn.Sequential(nn.Conv2d(size, 8, 3), nn.ReLU()) for size in (3, 8))
        self.head = nn.Conv2d(8, 4, 1)

    def forward(self, image):
        for block in self.blocks:
            image = block(image)  # The line of each block.
        return self.head(image)

net, x = Net(), torch.rand(1, 3, 9, 10)
save(net, x)
"""


def line_of(lab, comment):
    lines = (lab.folder / "user_code.py").read_text().splitlines()
    return f"user_code.py:{next(number for number, line in enumerate(lines, 1) if comment in line)}"


def test_a_wrong_weight_is_named_by_its_module_and_line(torch_lab):
    torch_lab.run(CONV_NET + "net.blocks[1][0].weight.data *= 1.01\nconvert(net, x)")
    assert "image is args_0" in torch_lab.passes("model.pt2").out
    tested = torch_lab.fails("mismatch", "model.pt2", tflite_model="model.tflite")
    assert f"CONV_2D, from blocks.1.0 ({line_of(torch_lab, 'each block')})" in tested.out


def test_a_bug_of_the_converter_is_named_each_time_that_it_occurs(torch_lab):
    torch_lab.run("""
        def forward(self, x):
            x = F.interpolate(self.first(x), scale_factor=0.5)  # The first one.
            return F.interpolate(self.second(x), scale_factor=0.5)
        save(Call(forward, first=nn.Conv2d(3, 8, 1), second=nn.Conv2d(8, 8, 1)), torch.randn(1, 3, 16, 16))
    """)
    op = torch_lab.fails("mismatch", "model.pt2").diagnosis["op"]
    assert (op["kernel"], op["origin"]) == ("RESIZE_NEAREST_NEIGHBOR", line_of(torch_lab, "The first one"))


def test_another_kind_of_op_is_named_after_the_node_that_it_replaces(torch_lab):
    torch_lab.run("""
        layers, x = dict(first=nn.Linear(8, 8), second=nn.Linear(8, 4)), torch.randn(1, 8)
        save(Call(lambda self, x: self.second(F.silu(self.first(x))), **layers), x)
        convert(Call(lambda self, x: self.second(F.leaky_relu(self.first(x))), **layers), x)
    """)
    assert "LEAKY_RELU, from silu (" in torch_lab.fails("mismatch", "model.pt2", tflite_model="model.tflite").out


def test_a_quantized_file_with_a_wrong_weight_is_named_by_its_module(torch_lab):
    torch_lab.run(CONV_NET + "net.blocks[1][0].weight.data *= 1.05\nconvert(net, x)")
    theirs = torch_lab.convert("model.tflite", ConversionOptions(quantization="int8"))
    tested = torch_lab.fails("mismatch", "model.pt2", tflite_model=theirs)
    assert f"CONV_2D, from blocks.1.0 ({line_of(torch_lab, 'each block')}), has a wrong constant" in tested.out
    assert "torch.nn.modules" not in tested.out


def test_against_a_float_file_a_module_is_named_without_its_classes(torch_lab):
    torch_lab.run(CONV_NET + "convert(net, x, path='right.tflite')\nnet.head.weight.data *= 1.01\nconvert(net, x)")
    wrong, _ = edited(torch_lab.folder / "right.tflite", "CONV_2D", 1, scale_weights(1.01))
    tested = torch_lab.fails("mismatch", None, tflite_model=wrong, reference_tflite_model="right.tflite")
    assert tested.diagnosis["op"]["layer"] == "1.0" and "torch.nn.modules" not in tested.out


@pytest.mark.parametrize(
    ("name", "kernel", "module"),
    [
        ("app.Net/app.Block_0/torch.nn.modules.conv.Conv2d_conv_1;2", "CONV_2D", "0.conv_1"),
        ("a.Net/t.LayerNorm_LayerNorm;;a.Net/a.Conv2d_BN_stem/t.Linear_query;", "FULLY_CONNECTED", "stem.query"),
        ("a.Net/t.LayerNorm_LayerNorm;;a.Net/t.Linear_query;", "ADD", "LayerNorm"),
        ("__main__.Net;3", "ADD", "Net"),
        ("model/dense.1/MatMul;model/dense.1/BiasAdd", "FULLY_CONNECTED", None),
        ("layer.0;layer.1", "ADD", None),
    ],
)
def test_a_modules_path_in_a_tensors_name(name, kernel, module):
    assert module_of_tensor(name, kernel) == module


# The interface


def test_nested_arguments_and_results_of_the_users_own_classes(torch_lab):
    torch_lab.run("""
        import dataclasses

        @dataclasses.dataclass
        class Result:
            scores: torch.Tensor
            best: torch.Tensor

        torch.export.register_dataclass(Result, serialized_type_name="only.here.Result")

        class Net(nn.Module):
            def __init__(self):
                super().__init__()
                self.table = nn.Embedding(7, 6)

            def forward(self, ids, pair, doubles, *, shift, unused=None):
                scores = self.table(ids) * (2 if doubles else 1) + pair[0] - pair[1] * shift
                return Result(scores, scores.argmax(-1))

        x = torch.randn(1, 5, 6)
        save(Net(), torch.zeros(1, 5, dtype=torch.long), (x, x + 1), True, shift=x * 2, unused=None)
    """)
    tested = torch_lab.passes("model.pt2")
    assert "ids is args_0 (int32), pair_0 is args_1_0, pair_1 is args_1_1, best is int32" in tested.out
    assert "ids: 0 to 6" in tested.out
    assert [output["name"] for output in tested.report["runs"][0]["outputs"]] == ["scores", "best"]
    torch_lab.passes("model.pt2", quantization="int8", output_layer=["scores"])


TWO_INPUTS = """
class Net(nn.Module):
    def forward(self, left, right):
        return left - 2 * right.exp()

x = torch.randn(1, 6)
save(Net(), right=x, left=x + 1)
"""


def test_input_layer_gives_the_order_of_a_files_arguments(torch_lab):
    torch_lab.run(TWO_INPUTS + "convert(Net(), x, x + 1)")
    assert torch_lab.fails("mismatch", "model.pt2", tflite_model="model.tflite").diagnosis["cause"] == "swapped inputs"
    tested = torch_lab.passes("model.pt2", tflite_model="model.tflite", input_layer=["left", "right"])
    assert "right is args_1, left is args_0" in tested.out


def test_inputs_that_nothing_tells_apart_are_a_usage_error(torch_lab):
    torch_lab.run(TWO_INPUTS + "convert(Call(lambda _, a, b: Net()(a, b)), a=x, b=x + 1)")
    assert "--input_layer=right,left" in torch_lab.refuses("model.pt2", tflite_model="model.tflite")
    torch_lab.passes("model.pt2", tflite_model="model.tflite", input_layer=["left", "right"])


CHANNELS_LAST = """
import litert_torch
convert(litert_torch.to_channel_last_io(net, args=[0], outputs=[0]), x.permute(0, 2, 3, 1))
"""


def test_a_file_with_its_channels_last(torch_lab):
    torch_lab.run(CONV_NET + CHANNELS_LAST)
    tested = torch_lab.passes("model.pt2", tflite_model="model.tflite")
    assert "image is args_0 (channels last), output_0 is channels last" in tested.out
    in_int8 = torch_lab.convert("model.tflite", ConversionOptions(quantization="int8"))
    audit = torch_lab.passes("model.pt2", tflite_model=in_int8).report["runs"][0]["audit"]
    assert audit["wiring"] and audit["constants"] == 6
    wrong, _ = edited(torch_lab.folder / "model.tflite", "CONV_2D", 1, scale_weights(1.01))
    assert torch_lab.fails("mismatch", "model.pt2", tflite_model=wrong).diagnosis["op"]["layer"] == "blocks.1.0"


def test_a_shape_that_hides_the_layout_is_settled_by_the_user(torch_lab):
    torch_lab.run("net, x = nn.Conv2d(4, 4, 1), torch.randn(1, 4, 4, 4)\nsave(net, x)" + CHANNELS_LAST)
    assert "--channels_last=input,output_0" in torch_lab.refuses("model.pt2", tflite_model="model.tflite")
    torch_lab.passes("model.pt2", tflite_model="model.tflite", channels_last=["input", "output_0"])
    wrong, _ = edited(torch_lab.folder / "model.tflite", "CONV_2D", 0, scale_weights(1.01))
    torch_lab.fails("mismatch", "model.pt2", tflite_model=wrong, channels_last=["input", "output_0"])
    assert "Did you mean input" in torch_lab.refuses("model.pt2", channels_last=["inptu"])


def test_a_conversion_puts_the_named_channels_last(torch_lab):
    torch_lab.run(CONV_NET)
    (signature,) = Flatbuffer.read(torch_lab.convert("model.pt2", channels_last=("image",))).signatures().values()
    assert (signature.inputs["args_0"].shape, signature.outputs["output_0"].shape) == ((1, 9, 10, 3), (1, 4, 5, 6))
    torch_lab.passes("model.pt2", channels_last=["image", "output_0"], quantization="int8")


DYNAMIC = """
half = torch.export.Dim("half", min=3, max=20)
save(net, torch.randn(2, 10, 4), dynamic_shapes=[{0: torch.export.Dim("batch", max=5), 1: 2 * half}])
"""


def test_dynamic_sizes_keep_their_bounds_and_ties(torch_lab):
    torch_lab.run("net = nn.Tanh()" + DYNAMIC)
    shapes = [shapes["input"] for shapes in load_source(SourceOptions(torch_lab.folder / "model.pt2")).valid_shapes("")]
    assert shapes == [(2, 10, 4), (1, 6, 4), (3, 14, 4), (5, 40, 4)]
    assert "[2,10,4] [1,6,4] [3,14,4] [5,40,4]" in torch_lab.passes("model.pt2").out


def test_dynamic_sizes_that_do_not_convert_are_fixed_with_a_note(torch_lab):
    torch_lab.run("net = nn.Linear(4, 3)" + DYNAMIC)
    tested = torch_lab.passes("model.pt2")
    assert "does not convert with dynamic sizes" in tested.out and "tested as float32[2,10,4]" in tested.out
    assert "float32[1,8,4]" not in torch_lab.passes("model.pt2", input_layer_shape="1,8,4").out


@pytest.mark.parametrize(
    ("example", "expected"),
    [
        (np.linspace(0, 255, 1000), ([0], [255], "")),
        (np.random.default_rng(0).normal(size=10_000), ([-1.72], [1.74], "")),
        (np.array([1, 1, 1, 0.0]), ([0], [1], "mask")),
        (np.ones(8, "int64"), None),
        (np.array([3, 9, 5]), ([1], [9], "whole")),
        (np.zeros(8), None),
        (np.ones(8), None),
        (np.array([0.3, 0.4]), None),
    ],
)
def test_what_an_example_shows(example, expected):
    guess = guesses_from_example({"x": example}).get("x")
    assert (guess and (guess.low, guess.high, guess.pattern)) == expected


def test_an_example_of_ones_is_a_mask_only_by_its_name():
    guesses = guesses_from_example(dict.fromkeys(("attention_mask", "input_ids"), np.ones(8, "int64")))
    assert {name: guess.pattern for name, guess in guesses.items()} == {"attention_mask": "mask"}


def test_ids_that_do_not_fit_the_files_int32_fail_unless_the_user_rules_them_out(torch_lab):
    torch_lab.run("""
        net = Call(lambda self, user: self.table(user % 50), table=nn.Embedding(50, 4))
        save(net, torch.randint(10**11, 10**12, (1, 8)))
    """)
    assert "in args_0, which the converter narrowed to int32" in torch_lab.fails("mismatch", "model.pt2").out
    assert "its converter narrowed the input" in torch_lab.refuses("model.pt2", input_data=np.full((2, 1, 8), 10**11))
    torch_lab.passes("model.pt2", input_ranges={"args_0": (0, 10**6)})


def test_another_id_is_no_sign_of_round_off(torch_lab):
    torch_lab.run("save(nn.Embedding(50, 4), torch.randint(50, (1, 8)))")
    assert "unstable" not in torch_lab.passes("model.pt2").out


def test_keys_with_punctuation(torch_lab):
    torch_lab.run("""
        class Net(nn.Module):
            def forward(self, batch):
                return {"p3/8": batch["left-eye"].sin(), "p4.16": batch["left-eye"] + batch["right-eye"]}
        net, batch = Net(), {"left-eye": torch.randn(2, 4)}
        batch["right-eye"], size = torch.randn(2, 4), torch.export.Dim("size", max=8)
        save(net, batch, dynamic_shapes=(dict.fromkeys(batch, {0: size}),))
        convert(net, batch)
    """)
    assert "p3_8 is p3/8" in torch_lab.passes("model.pt2", tflite_model="model.tflite").out


def test_one_of_a_files_signatures(torch_lab):
    torch_lab.run("""
        import litert_torch
        encoder, decoder, x = nn.Linear(4, 3).eval(), nn.Linear(3, 4).eval(), torch.randn(1, 4)
        save(encoder, x)
        both = litert_torch.signature("encode", encoder, (x,)).signature("decode", decoder, (encoder(x).detach(),))
        both.convert().export(os.path.abspath("both.tflite"))
    """)
    assert "name them in signatures" in torch_lab.fails("mismatch", "model.pt2", tflite_model="both.tflite").out
    quantized = torch_lab.convert("both.tflite", ConversionOptions(quantization="int8"))
    for model in ("both.tflite", quantized):
        torch_lab.passes("model.pt2", tflite_model=model, signatures=["encode"])
    assert "has one signature" in torch_lab.refuses("model.pt2", signatures=["encode", "decode"])


def test_the_example_leads_to_a_bug_that_the_default_range_misses(torch_lab):
    torch_lab.run("""
        def net(limit):
            return Call(lambda _, x: (x / 1e4).sin() * torch.sigmoid((x - limit) / 100))
        x = torch.rand(1, 64) * 2e4
        save(net(1e4), x)
        convert(net(1.1e4), x)
    """)
    assert "like the model's example" in torch_lab.fails("mismatch", "model.pt2", tflite_model="model.tflite").out


@pytest.mark.parametrize(
    "limited", ["x.clamp(max=5000)", "torch.where(x > 5000, 0, x)", "x.minimum(torch.tensor(5000.0))"]
)
def test_a_threshold_that_the_file_has_lost(torch_lab, limited):
    torch_lab.run(f"""
        x = torch.rand(1, 4)
        save(Call(lambda _, x: 2 * {limited}), x)
        convert(Call(lambda _, x: 2 * x), x)
    """)
    assert "searched sample" in torch_lab.fails("mismatch", "model.pt2", tflite_model="model.tflite").out


# State and randomness

BUFFERS = """
class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("calls", torch.zeros(1))
        self.register_buffer("scale", torch.full([1], 2.0))

    def forward(self, x):
        with torch.no_grad():
            self.calls += 1
        return {}

save(Net(), torch.randn(1, 8))
"""


def test_a_lost_buffer_fails_although_no_output_shows_it_yet(torch_lab):
    torch_lab.run(BUFFERS.format("torch.where(self.calls > 1e6, -x, x * self.scale)"))
    out = torch_lab.fails("mismatch", "model.pt2").out
    assert "updates calls in each call" in out and "buffer-update-dropped" in out and "scale" not in out


def test_a_buffer_that_no_output_reads_is_no_state(torch_lab):
    torch_lab.run(BUFFERS.format("x * self.scale"))
    torch_lab.passes("model.pt2")


@pytest.mark.parametrize(
    ("line", "is_state"),
    [
        ("self.kept[:, :4] = x", False),
        ("self.kept.copy_(x.repeat(1, 2))", False),
        ("self.kept[:, :4] += x", True),
        ("self.kept[:, :4] = self.kept[:, 4:].clone(); self.kept[:, 4:] = x", True),
    ],
)
def test_a_buffer_that_is_overwritten_before_it_is_read_is_no_state(torch_lab, line, is_state):
    torch_lab.run(f"""
        def forward(self, x):
            {line}
            return self.kept.sin()
        (net := Call(forward)).register_buffer("kept", torch.zeros(1, 8))
        save(net, torch.randn(1, 4))
    """)
    assert load_source(SourceOptions(torch_lab.folder / "model.pt2")).traits("").variables == ("kept",) * is_state
    if "= x" in line and not is_state:
        torch_lab.passes("model.pt2")


@pytest.mark.parametrize(
    ("line", "is_lost"),
    [
        ("cache.copy_(x.tanh() + cache); return cache.sum()", True),
        ("cache[:, 1] = x[:, 0]; return cache.sin()", True),
        ("cache[:, 1] = x[:, 0]; return cache.sin(), cache", False),
        ("cache = cache.clone(); cache[:, 1] = x[:, 0]; return cache.sin()", False),
        ("cache[:, :2] -= 1; cache += x; return cache.sin()", False),
    ],
)
def test_a_cache_that_is_filled_in_place_must_be_returned(torch_lab, line, is_lost):
    torch_lab.run(f"""
        class Net(nn.Module):
            def forward(self, x, cache):
                {line}
        save(Net(), torch.randn(1, 4), torch.randn(1, 4))
    """)
    traits = load_source(SourceOptions(torch_lab.folder / "model.pt2")).traits("")
    assert traits.variables == ("its argument cache",) * is_lost
    if "copy_" in line:
        assert "updates its argument cache" in torch_lab.fails("mismatch", "model.pt2").out


def test_a_batch_norm_in_training_mode_is_named(torch_lab):
    torch_lab.run("""
        net = nn.Sequential(nn.Conv2d(3, 4, 3), nn.BatchNorm2d(4))
        torch.export.save(torch.export.export(net, (torch.randn(1, 3, 6, 7),)), "model.pt2")
    """)
    assert "the batch norm 1 uses the statistics of each batch" in torch_lab.refuses("model.pt2")


def test_a_block_without_gradients_that_pytorch_cannot_load(torch_lab):
    torch_lab.run("""
        def forward(self, x):
            y = x + self.past
            with torch.no_grad():
                self.past[:, 1:] = y[:, :-1]
            return y
        (net := Call(forward)).register_buffer("past", torch.zeros(1, 4))
        save(net, torch.randn(1, 4))
        with torch.no_grad():
            save(net, torch.randn(1, 4), path="advised.pt2")
    """)
    assert "Export the whole model without gradients" in torch_lab.refuses("model.pt2")
    assert "updates past" in torch_lab.fails("mismatch", "advised.pt2").out


def test_a_source_with_state_starts_again_after_a_reset(torch_lab):
    torch_lab.run(BUFFERS.format("x * self.calls"))
    source, x = load_source(SourceOptions(torch_lab.folder / "model.pt2")), {"x": np.ones((1, 8), "float32")}
    first = [source.run("", x)["output_0"][0, 0] for _ in range(3)]
    source.reset()
    assert [*first, source.run("", x)["output_0"][0, 0]] == [1, 2, 3, 1]


def test_state_as_an_argument_is_tested_with_feedback(torch_lab):
    torch_lab.run("""
        class Net(nn.Module):
            def forward(self, x, past):
                return {"y": x + past.sum(), "new_past": past / 2 + x}
        save(Net(), torch.randn(1, 8), torch.zeros(1, 8))
    """)
    torch_lab.passes("model.pt2", feedback={"new_past": "past"})


def test_dropout_that_was_left_on_is_named(torch_lab):
    torch_lab.run("""
        net, x = nn.Sequential(nn.Linear(8, 8), nn.Dropout()), torch.randn(1, 8)
        torch.export.save(torch.export.export(net.train(), (x,)), "model.pt2")
        convert(net, x)
    """)
    out = torch_lab.fails("mismatch", "model.pt2", tflite_model="model.tflite").out
    assert "dropout (in 1)" in out and "model.eval()" in out


# Models that PyTorch has quantized

PT2E = """
import litert_torch
from litert_torch.quantize import pt2e_quantizer, quant_config
from torchao.quantization.pt2e.quantize_pt2e import convert_pt2e, prepare_pt2e

config = pt2e_quantizer.get_symmetric_quantization_config(is_per_channel=True)
quantizer = pt2e_quantizer.PT2EQuantizer().set_global(config)
prepared = prepare_pt2e(torch.export.export(net.eval(), (x,)).module(), quantizer)
for _ in range(20):
    prepared(torch.rand_like(x))
rounded = convert_pt2e(prepared, fold_quantize=False)
torch.export.save(torch.export.export(rounded, (x,)), "rounded.pt2")
converted = litert_torch.convert(rounded, (x,), quant_config=quant_config.QuantConfig(pt2e_quantizer=quantizer))
converted.export(os.path.abspath("model.tflite"))
"""


def test_a_file_from_pytorchs_own_quantizer_is_audited(torch_lab):
    torch_lab.run(CONV_NET + PT2E)
    wrong, op = edited(torch_lab.folder / "model.tflite", "CONV_2D", 1, rescale(1.03))
    for source in ("model.pt2", "rounded.pt2"):
        audit = torch_lab.passes(source, tflite_model="model.tflite").report["runs"][0]["audit"]
        assert (audit["constants"], audit["wiring"], audit["not_audited"]) == (6, True, [])
        assert f"{op}, from" in torch_lab.fails("mismatch", source, tflite_model=wrong).out


# Errors of the converter, and other Pythons


@pytest.mark.parametrize(
    "mask",
    [
        "self.causal",
        "(1 - seen[:, None].float()) * torch.finfo(torch.float32).min",
        pytest.param("torch.zeros(1, 1, 4).masked_fill(~seen[:, None], -1e9)", marks=pytest.mark.slow),
    ],
)
def test_int8_leaves_a_mask_in_float(torch_lab, mask):
    torch_lab.run(f"""
        def attend(self, x, seen):
            seen = seen | (torch.arange(4) == 0)
            return self.out((self.query(x) @ x.mT + {mask}).softmax(-1) @ x)
        net = Call(attend, query=nn.Linear(8, 8), out=nn.Linear(8, 4))
        net.register_buffer("causal", nn.Transformer.generate_square_subsequent_mask(4))
        save(net, torch.randn(1, 4, 8), torch.tensor([[True, True, False, True]]))
    """)
    kernels = torch_lab.passes("model.pt2", quantization="int8").report["quantized_kernels"]
    assert "FULLY_CONNECTED (int8)" in kernels and "SOFTMAX (int8)" not in kernels
    if "causal" in mask:
        tested = torch_lab.fails("run", "model.pt2", quantization_recipe="static_wi8_ai8", delegate="none")
        assert tested.diagnosis["known_fault"] == "quantizer-rounds-mask"


def test_a_converters_error_is_short_and_has_no_path(torch_lab, monkeypatch):
    torch_lab.run("""
        def forward(_, x):
            return torch.special.zeta(x, x)  # The zeta function.
        save(Call(forward), torch.randn(3, 3))
    """)
    monkeypatch.chdir("/")
    tested = torch_lab.fails("convert", torch_lab.folder / "model.pt2")
    (finding,) = tested.report["findings"]
    assert line_of(torch_lab, "The zeta function") in finding["message"] and len(finding["message"]) < 400
    (log,) = torch_lab.folder.glob("report_*/*.log")
    assert str(torch_lab.folder) not in log.read_text() and "/site-packages" not in log.read_text()


def test_a_python_without_pytorch_gets_the_command_that_installs_it(torch_lab):
    torch_lab.run(CONV_NET)
    assert "-m pip install litert-torch" in torch_lab.refuses("model.pt2", framework_python=sys.executable)
    assert "not an executable" in torch_lab.refuses("model.pt2", framework_python="missing")
    assert "cannot run a PyTorch model" in torch_lab.refuses("model.pt2", framework_python=shutil.which("false"))


def test_a_module_and_a_program_in_the_users_own_python(torch_lab):
    (torch_lab.folder / "test_mine.py").write_text(
        TORCH_PRELUDE
        + textwrap.dedent("""
        import tflite_testing
        net, x = nn.Sequential(nn.Linear(8, 8), nn.GELU()).eval(), torch.randn(1, 8)
        result = tflite_testing.diff(model=net, example_inputs=(x,), input_data=torch.randn(9, 1, 8))
        assert result, result
        halving = Call(lambda _, x: F.interpolate(x, scale_factor=0.5))
        result = tflite_testing.diff(model=torch.export.export(halving, (torch.randn(1, 2, 8, 8),)))
        assert not result and "RESIZE_NEAREST_NEIGHBOR" in str(result), result
        import collections
        Pair = collections.namedtuple("Pair", "first second")
        result = tflite_testing.diff(model=Call(lambda _, x: Pair(x.sin(), x.cos())), example_inputs=x)
        assert result and "second" in str(result), result
        def smooth(self, x):
            self.level = 0.9 * self.level + x
            return self.level
        smoother = Call(smooth, level=torch.zeros(1, 8))
        for keywords in ({"model": net}, {"model": smoother, "example_inputs": x}):
            try:
                tflite_testing.diff(**keywords)
            except ValueError as error:
                print(error)
        assert not smoother.level.any()
        """)
    )
    done = subprocess.run([runtime_python("torch"), "-B", "test_mine.py"], capture_output=True, text=True)
    assert done.returncode == 0 and "example_inputs=" in done.stdout, done.stdout + done.stderr
    assert "It keeps state in self.level," in done.stdout


def test_ties_in_a_top_k_may_break_either_way_but_a_wrong_score_fails(torch_lab):
    torch_lab.run("""
        def forward(self, image):  # On a black image, and behind the ReLU, many places have the same score.
            scores, places = self.head(image).relu().flatten(1).topk(40, sorted=False)
            return scores, places, image.flatten(2)[:, 0].gather(1, places)
        net, x = Call(forward, head=nn.Conv2d(3, 1, 1)), torch.randn(1, 3, 8, 8)
        save(net, x)
        net.head.weight.data[0, 0] *= 1.05
        convert(net, x)
    """)
    torch_lab.passes("model.pt2")
    assert "CONV_2D, from head" in torch_lab.fails("mismatch", "model.pt2", tflite_model="model.tflite").out


@pytest.mark.parametrize(
    "body", ["x.cumsum(1)", "torch.where(x > 0, x, torch.tensor([-0.1, -0.4]))", "x.maximum(torch.tensor([0.1, 0.4]))"]
)
def test_int8_takes_a_model_with_nothing_to_quantize_or_with_a_broadcast_constant(torch_lab, body):
    torch_lab.run(f"save(Call(lambda self, x: {body}), torch.randn(1, 6, 3, 2))")
    torch_lab.passes("model.pt2", quantization="int8")


def test_an_op_that_the_converter_folded_differently_keeps_its_module(torch_lab):
    torch_lab.run("""
        def forward(self, x):  # The converter folds the norm only into a layer that has a bias.
            x = self.norm(x)
            return self.out(self.query(x) * self.value(x).tanh()) + x
        layers = {name: nn.Linear(40, 40) for name in ("query", "value", "out")}
        net, x = Call(forward, norm=nn.LayerNorm(40), **layers), torch.randn(5, 40)
        nn.init.uniform_(net.norm.weight, 0.5, 2), nn.init.uniform_(net.norm.bias, -1, 1)
        save(net, x)
        net.value.bias.data *= 0
        convert(net, x)
    """)
    wrong = torch_lab.convert("model.tflite", ConversionOptions(quantization="dynamic"))
    assert "FULLY_CONNECTED, from value (" in torch_lab.fails("mismatch", "model.pt2", tflite_model=wrong).out


def test_a_norm_that_is_folded_into_the_wrong_op_is_named_too(torch_lab):
    torch_lab.run("""
        net, x = nn.Sequential(nn.LayerNorm(16), nn.Linear(16, 8)), torch.randn(1, 5, 16)
        nn.init.uniform_(net[0].weight, 0.5, 2)
        save(net, x)
        net[0].weight.data *= 1.01
        convert(net, x)
    """)
    tested = torch_lab.fails("mismatch", "model.pt2", tflite_model="model.tflite")
    assert tested.diagnosis["op"]["layer"] == "1" and "The converter folded 0 into this op" in tested.out


def test_a_norm_is_named_too_where_only_one_of_its_readers_has_it_folded_in(torch_lab):
    torch_lab.run("""
        layers = dict(norm=nn.LayerNorm(16), query=nn.Linear(16, 8), key=nn.Linear(16, 8, bias=False))
        net, x = Call(lambda m, x: (lambda y: m.query(y) * m.key(y))(m.norm(x)), **layers), torch.randn(1, 5, 16)
        nn.init.uniform_(net.norm.weight, 0.5, 2)
        nn.init.uniform_(net.norm.bias, 0.5, 1)
        save(net, x)
        net.norm.bias.data *= 0
        convert(net, x)
    """)
    tested = torch_lab.fails("mismatch", "model.pt2", tflite_model="model.tflite")
    assert tested.diagnosis["op"]["layer"] == "query" and "The converter folded norm into this op" in tested.out


def test_a_wrong_transpose_is_not_put_on_the_layer_before_it(torch_lab):
    torch_lab.run("""
        project, x = nn.Linear(8, 16), torch.randn(3, 4, 8)
        heads = lambda *order: Call(lambda m, x: m.project(x).view(3, 4, 4, 4).permute(order).tanh(), project=project)
        save(nn.Sequential(heads(0, 2, 1, 3)), x)
        convert(nn.Sequential(heads(0, 2, 3, 1)), x)
    """)
    op = torch_lab.fails("mismatch", "model.pt2", tflite_model="model.tflite").diagnosis["op"]
    assert (op["kernel"], op["layer"]) == ("TRANSPOSE", "0")


def test_an_activation_that_became_a_part_of_the_wrong_op_is_named_too(torch_lab):
    torch_lab.run("""
        first, last, x = nn.Linear(8, 8), nn.Linear(8, 4), torch.randn(1, 8)
        save(nn.Sequential(first, nn.Tanh(), last), x)
        convert(nn.Sequential(first, nn.Hardtanh(), last), x)
    """)
    assert "The converter folded 1 into" in torch_lab.fails("mismatch", "model.pt2", tflite_model="model.tflite").out
