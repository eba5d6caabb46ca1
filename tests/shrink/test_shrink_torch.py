"""`shrink` reduces a .pt2 file to a few lines of PyTorch, or to a small .tflite file if that alone shows the bug."""

import subprocess

import pytest
from editing import edited, rescale, scale_weights
from shrinking import file_names, kernels, shrink

from tflite_testing._options.conversion import ConversionOptions
from tflite_testing._workers.runtimes.install import runtime_python

NET = """
class SecretNet(nn.Module):
    def __init__(self):
        super().__init__()
        block = lambda size: nn.Sequential(nn.Conv2d(size, 6, 3, padding=1), nn.BatchNorm2d(6), nn.ReLU(inplace=True))
        self.secret_stem, self.secret_tail = (nn.Sequential(block(size), block(6), block(6)) for size in (3, 6))
        self.register_buffer("secret_past", torch.zeros(1, 6, 8, 8))

    def forward(self, secret_image):
        x = self.secret_stem(secret_image)
        x = x + torch.tanh(x) * 0.37
        {bug}
        return {{"secret_scores": self.secret_tail(x).flatten(2).transpose(1, 2).sigmoid()}}

save(SecretNet(), torch.rand(1, 3, 8, 8))
"""
TWO_INPUTS = """
modules = dict(table=nn.Embedding(9, 4), first=nn.Conv2d(3, 4, 3), second=nn.Conv2d(4, 4, 3))
net = Call(lambda m, x, ids: m.second(m.first(x).relu() + m.table(ids)[..., None, None]).tanh(), **modules)
save(net, torch.rand(1, 3, 9, 10), torch.tensor([5]))
"""


def shrunk(torch_lab, bug, **flags):
    torch_lab.run(NET.format(bug=bug))
    return shrink(torch_lab, "model.pt2", **flags)


def forward_lines(readme):
    return [line.strip() for line in readme.partition("def forward")[2].partition("return")[0].splitlines()[1:-1]]


def test_a_wrong_conversion_becomes_one_line(torch_lab):
    folder, readme, out = shrunk(torch_lab, "x = F.interpolate(x, scale_factor=0.5)")
    assert forward_lines(readme) == ["t0 = F.interpolate(x0, scale_factor=[0.5, 0.5], mode='nearest')"]
    assert "litert-torch/issues" in readme and "litert-torch 0." in readme and "tensorflow" not in readme
    assert "No weight of the original model remains" in readme and "The inputs are synthetic" in readme
    assert out.splitlines()[2].startswith("  1 op and"), "It starts from the op that the diagnosis names."
    assert file_names(folder) == {"model.tflite"}


@pytest.mark.slow
def test_the_script_exits_0_once_the_bug_is_gone_and_2_for_another_error(torch_lab):
    script = shrunk(torch_lab, "x = F.interpolate(x, scale_factor=0.5)")[0] / "reproduce.py"
    text = script.read_text()
    for other, status in (("t0 = x0[:, :, ::2, ::2]  #", 0), ("t0 = x0.lgamma()  #", 2)):
        script.write_text(text.replace("t0 = F.", other))
        assert subprocess.run([runtime_python("torch"), "-I", script], capture_output=True).returncode == status


@pytest.mark.slow
def test_an_op_that_does_not_convert(torch_lab):
    _, readme, _ = shrunk(torch_lab, "x = torch.lgamma(x + 1)", quantization="int8")
    assert readme.startswith("# lgamma does not convert\n") and forward_lines(readme) == ["t0 = torch.lgamma(x0)"]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("bug", "title", "line"),
    [
        ("x = x.sort(-1)[0]", "sort fails to run", "torch.sort(x0)"),
        ("x = x.scatter_add(3, x.clamp(0, 7).long(), x)", "scatter_add fails to run", "torch.scatter_add("),
        ("x = torch.linalg.inv(x + 9 * torch.eye(8))", "does not convert", "linalg"),
        (
            "x = F.scaled_dot_product_attention(x, x * 2, x, torch.ones(8, 8, dtype=torch.bool).tril(-1))",
            "scaled_dot_product_attention gives a wrong result",
            "F.scaled_dot_product_attention(",
        ),
    ],
    ids=["sort", "scatter_add", "error_that_names_no_op", "masked_row"],
)
def test_other_real_bugs(torch_lab, bug, title, line):
    _, readme, out = shrunk(torch_lab, bug)
    assert title == "does not convert" or out.splitlines()[2].startswith("  1 op and"), "It starts from that op."
    (only,) = forward_lines(readme)
    assert title in readme.splitlines()[0] and line in only


@pytest.mark.slow
def test_an_error_is_the_same_wherever_the_converter_locates_it(torch_lab):
    readme = shrunk(torch_lab, "x = x.scatter_add(3, (x > 0.1).long(), x)")[1]
    assert forward_lines(readme) == ["t0 = x1.to(dtype=torch.int64)", "t1 = torch.scatter_add(x0, 3, t0, x0)"]
    assert "litert-torch failed: scatter_add: 'tfl.zeros_like' op" in readme


@pytest.mark.slow
def test_a_lost_update_of_a_buffer(torch_lab):
    _, readme, _ = shrunk(torch_lab, "y = x + self.secret_past; self.secret_past.copy_(x); x = y")
    assert readme.startswith("# The update of a buffer is lost") and "after 1 earlier call" in readme
    assert "self.constant_0.copy_(x0)" in forward_lines(readme) and len(forward_lines(readme)) <= 3


@pytest.mark.parametrize(
    ("quantization", "edit"), [(None, scale_weights(1.05)), ("int8", rescale(1.05))], ids=["float", "int8"]
)
def test_a_wrong_file_with_channels_last_and_int64_shrinks_as_a_file(torch_lab, quantization, edit):
    torch_lab.run(TWO_INPUTS)
    options = ConversionOptions(quantization=quantization, channels_last=("args_0", "output_0"))
    wrong, _ = edited(torch_lab.convert("model.pt2", options), "CONV_2D", 1, edit)
    folder, readme, _ = shrink(torch_lab, "model.pt2", tflite_model=wrong)
    assert file_names(folder) == {"model.tflite", "reference.tflite"} and kernels(folder) == ["CONV_2D"]
    assert "litert-torch" not in readme


def test_the_code_of_a_whole_model_computes_what_the_model_does(torch_lab):
    torch_lab.run("""
        import dataclasses
        from pathlib import Path
        from tflite_testing._frameworks.torch import editor, program
        from tflite_testing._options.table import SourceOptions

        def forward(m, x, ids, gain):
            x = m.norm(x).masked_fill(x > 0.9, -torch.inf).softmax(-1) * gain + m.table(ids).half().float()
            x[:, 1:3] += torch.arange(x.shape[0] * 2).view(-1, 2, 1)
            first, second = x.chunk(2, -1)
            m.total += first.sum((0, 1))
            y = torch.cond(x.sum() > 0, lambda a: a.max(1)[0].sin(), lambda a: a.mean(1), (second,))
            return torch.einsum("bi,i->bi", y, m.total), x[:, ::2].reshape(x.shape[0], -1).bfloat16()

        net = Call(forward, norm=nn.LayerNorm(4), table=nn.Embedding(9, 4))
        net.register_buffer("total", torch.zeros(2))
        batch = {0: torch.export.Dim("batch")}
        save(net, torch.rand(3, 5, 4), torch.ones(3, 5).long(), 1.7, dynamic_shapes=[(batch, batch, None)])
        loaded = program.load(SourceOptions(Path("model.pt2")))
        piece = loaded.piece()
        piece = dataclasses.replace(piece, inputs=dict(zip(("x0", "x1"), piece.inputs.values())))
        samples = [{name: value[:size] for name, value in loaded.describe().example.items()} for size in (3, 2)]
        listing = editor.write(piece, samples, Path("again.pt2")).listing
        assert "torch.embedding(" in listing and "higher_order.cond(" in listing, listing
        assert "[:, 0::2]" in listing and "Dim.AUTO" in listing and "table" not in listing, listing
        assert "the numbers in its code" in {op.hidden for op in piece.ops}
        for sample, actual in zip(samples, editor.run(piece, samples)):
            for expected, value in zip(loaded.run(sample).values(), actual.values(), strict=True):
                np.testing.assert_array_equal(value, expected)
    """)
