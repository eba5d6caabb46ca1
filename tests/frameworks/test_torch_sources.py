"""A .pt2 file as the source, with the real PyTorch and litert-torch."""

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
