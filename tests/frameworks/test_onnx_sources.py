"""An .onnx file as the source, with the real ONNX Runtime and onnx2tf."""

CONV_NET = '''
net = """(float[1,3,9,10] image) => (float[1,4,5,6] out) {
    [first] a = Conv(image, w1, b1)
    b = Relu(a)
    ["/block/second"] c = Conv(b, w2, b2)
    d = Relu(c)
    out = Conv(d, w3)
}"""
weights = random(w1=(8, 3, 3, 3), b1=(8,), w2=(8, 8, 3, 3), b2=(8,), w3=(4, 8, 1, 1))
save(net, weights)
'''


def test_a_wrong_weight_is_named_by_its_node(onnx_lab):
    onnx_lab.run(CONV_NET + "save(net, weights | {'w2': weights['w2'] * 1.01}, 'wrong.onnx')\nconvert('wrong.onnx')")
    onnx_lab.passes("model.onnx")
    tested = onnx_lab.fails("mismatch", "model.onnx", tflite_model="wrong_float32.tflite")
    assert "CONV_2D, from /block/second (an ONNX Conv node)" in tested.out
