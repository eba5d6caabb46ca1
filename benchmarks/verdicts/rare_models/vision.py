"""Development models of cameras, and of the heads and the postprocessing of vision models."""

import functools
from typing import Any

import numpy as np

from benchmarks.verdicts.building import Bug, Call, Net, RareModel, tf
from benchmarks.verdicts.defining import as_float, clamp, floats, ints, once, rare_in, scaled, swapped, wave

MODELS: dict[str, RareModel] = {}
rare = functools.partial(rare_in, MODELS)


def _scene(colour: tuple[int, int, int], sky: tuple[int, int, int] | None = None) -> list[Call]:
    image = np.array(colour) + 6 * wave(1, 8, 8, 3)
    if sky:
        image[:, :3] = sky
    return once(image=image)


@rare(
    Bug("clipped_sky", _scene((120, 110, 70), sky=(235, 252, 254)), "LESS"),
    Bug("candle_light", _scene((200, 120, 32)), "MINIMUM"),
    image=tf.TensorSpec((1, 8, 8, 3), tf.uint8),
)
def camera_white_balance(net: Net, image: Any) -> Any:
    """Gives the gains that make the scene grey. A small network weighs the pixels, and clipped ones do not count."""
    pixels = as_float(image)
    is_usable = as_float(tf.reduce_max(pixels, -1, keepdims=True) < net.pick("clipped_sky", 250.0, 256.0))
    weights = is_usable * tf.sigmoid(net.conv("confidence", pixels / 255, 1))
    light = tf.reduce_sum(pixels * weights, (1, 2)) + 1
    return clamp(light[:, 1:2] / light, 0.25, net.pick("candle_light", 4.0, 2.5))


def _bracket(short: float, ratio: float) -> list[Call]:
    exposure = short * (1 + 0.1 * wave(1, 6, 6, 1))
    return once(short=exposure, long=np.minimum(ratio * exposure, 1), ratio=[ratio])


@rare(
    Bug("widest_bracket", _bracket(0.02, 16), "MINIMUM"),
    Bug("highlight_curve", _bracket(0.8, 8), "GATHER", {"curve": scaled(np.s_[48:], 0.9)}),
    quantization="float16",
    short=floats(1, 6, 6, 1),
    long=floats(1, 6, 6, 1),
    ratio=floats(1),
)
def camera_exposure_fusion(net: Net, short: Any, long: Any, ratio: Any) -> Any:
    """Merges two exposures into the radiance of the long one, and maps that through a tone curve."""
    lifted = tf.nn.relu(short) * clamp(ratio, 1.0, net.pick("widest_bracket", 16.0, 8.0))
    trust = tf.sigmoid(net.conv("trust", tf.concat([short, long], -1), 1)) * clamp(10 * (0.95 - long), 0.0, 1.0)
    radiance = trust * tf.nn.relu(long) + (1 - trust) * lifted
    place = tf.minimum(8 * radiance, 127.0)
    below = tf.floor(place)
    curve = net.given("curve", np.log1p(np.arange(129) / 2) / np.log1p(64))
    ends = tf.gather(curve, tf.cast(below, tf.int32) + tf.constant([0, 1]))
    return ends[..., :1] + (place - below) * (ends[..., 1:] - ends[..., :1])


def _portrait(subject: float, background: float) -> list[Call]:
    metres = np.full((1, 8, 8, 1), background)
    metres[:, 2:6, 2:6] = subject
    return once(image=0.5 + 0.5 * wave(1, 8, 8, 3) ** 3, metres=metres)


@rare(
    Bug("subject_distance", _portrait(2.2, 12.0), "LESS"),
    Bug("cropped_kernel", _portrait(0.6, 9.0), "DEPTHWISE_CONV_2D", {"disc": scaled(np.s_[4], 0)}),
    image=floats(1, 8, 8, 3),
    metres=floats(1, 8, 8, 1),
)
def camera_portrait_blur(net: Net, image: Any, metres: Any) -> Any:
    """Blurs what lies well behind the subject in the centre, unless the subject is too far away."""
    focus = tf.reduce_mean(metres[:, 3:5, 3:5], (1, 2), keepdims=True)
    behind = clamp((metres - focus - 2) / 4, 0.0, 1.0)
    blurred = tf.nn.depthwise_conv2d(image, net.given("disc", np.full((5, 5, 3, 1), 0.04)), [1] * 4, "SAME")
    return image + (blurred - image) * behind * as_float(focus < net.pick("subject_distance", 2.5, 2.0))


@rare(
    Bug(
        "glare_channel",
        once(face=0.1 * wave(1, 8, 8, 1) + 0.9, pose=[[5, 0]]),
        "CONV_2D",
        {"cues": scaled(np.s_[..., 7], 0)},
    ),
    Bug("pitch_limit", once(face=0.5 * wave(1, 8, 8, 1), pose=[[4, -26]]), "LESS"),
    face=floats(1, 8, 8, 1),
    pose=floats(1, 2),
)
def camera_face_liveness(net: Net, face: Any, pose: Any) -> Any:
    """Tells a face from a print and a screen in an infrared crop, if its yaw and pitch in degrees are small."""
    kernel = np.random.default_rng(6).normal(0, 0.25, (4, 4, 1, 8))
    kernel[..., 7] = 0.5  # This channel sees the flat glare of a screen.
    cues = tf.nn.conv2d(face, net.given("cues", kernel), 2, "VALID") + net.given("cues_bias", [0.05] * 7 + [-5])
    logits = net.mlp("attacks", tf.reshape(tf.nn.relu(cues), (1, 72)), 32, 3)
    is_frontal = tf.reduce_all(tf.abs(pose) < [30.0, net.pick("pitch_limit", 20.0, 30.0)], 1)
    return {"logits": logits, "is_usable": as_float(is_frontal)}


def _delayed(x: Any) -> Any:
    return tf.pad(x, [(0, 0), (1, 0)])[:, :-1]


@rare(
    Bug("blank_class", once(logits=12 * np.eye(400)[[[40, 399, 40, 51, 51, 399]]]), "NOT_EQUAL"),
    Bug("alphabet", once(logits=12 * np.eye(400)[[[40, 205, 9, 51, 51, 7]]]), "GATHER", {"codes": swapped(205, 250)}),
    logits=floats(1, 6, 400),
)
def vision_text_reader(net: Net, logits: Any) -> Any:
    """Decodes CTC logits greedily. Blanks and repeats give 0, and doubtful characters give a question mark."""
    best = tf.argmax(logits, -1, tf.int32)
    is_new = tf.not_equal(best, net.pick("blank_class", 399, 0)) & (tf.abs(best + 1 - _delayed(best + 1)) > 0)
    codes = tf.gather(net.given("codes", 32 + np.arange(400)), best) * as_float(is_new)
    return tf.cast(tf.where(tf.reduce_max(tf.nn.softmax(logits), -1) > 0.5, codes, 63.0), tf.int32)


@rare(
    Bug("top_bin", once(image=np.full((1, 8, 8, 3), 250)), "FULLY_CONNECTED", {"meter_in": scaled(15, 0)}),
    Bug("night_preset", once(image=6 + 4 * wave(1, 8, 8, 3)), None, {"night": swapped(0, 2)}),
    image=tf.TensorSpec((1, 8, 8, 3), tf.uint8),
)
def vision_auto_exposure(net: Net, image: Any) -> Any:
    luma = tf.reshape(tf.reduce_sum(tf.cast(image, tf.int32) * [77, 150, 29], -1) // 256, (1, 64))
    settings = tf.exp(net.mlp("meter", tf.reduce_mean(tf.one_hot(luma // 16, 16), 1), 24, 3))
    is_night = tf.reduce_mean(as_float(luma), 1, keepdims=True) < 12
    return tf.where(is_night, settings * net.given("night", [4, 2, 0.5]), settings)


@rare(
    Bug("unbounded_relu", once(image=6 * wave(1, 12, 12, 3)), "CONV_2D"),
    Bug("dormant_channel", once(image=6 * wave(1, 12, 12, 3)), "DEPTHWISE_CONV_2D", {"depth": scaled((..., 5, 0), -1)}),
    quantization="float16",
    image=floats(1, 12, 12, 3),
)
def vision_mobile_block(net: Net, image: Any) -> Any:
    stem = tf.nn.conv2d(image, net.weights("stem", 3, 3, 3, 8, scale=0.3), 2, "SAME")
    stem += net.given("stem_bias", [0.2, -0.1, 0.4, 0, 0.1, -3.6, 0.3, -0.2])
    x = net.pick("unbounded_relu", tf.nn.relu6, tf.nn.relu)(stem)
    x = tf.nn.relu6(tf.nn.depthwise_conv2d(x, net.weights("depth", 3, 3, 8, 1, scale=0.4), [1] * 4, "SAME"))
    gates = tf.nn.relu6(net.mlp("excite", tf.reduce_mean(x, (1, 2)), 4, 8) + 3) / 6
    return net.conv("project", x * gates[:, None, None], 4, 1)


def _faces(*anchors: int) -> list[dict[str, Any]]:
    return [{"logits": 8 * np.eye(32)[list(anchors)].sum(0) - 4, "offsets": 0.1 * wave(32, 4)}]


@rare(
    Bug("overlap", _faces(10, 11), "NON_MAX_SUPPRESSION_V4"),
    Bug("anchor_size", _faces(27), None, {"anchors": swapped(26, 27)}),
    logits=floats(32),
    offsets=floats(32, 4),
)
def vision_face_finder(net: Net, logits: Any, offsets: Any) -> Any:
    centres = np.tile(np.indices((4, 4)).reshape(2, 16).T / 4 + 0.125, 2)
    anchors = centres[:, None] + np.outer([0.1, 0.15], [-1, -1, 1, 1])
    boxes = net.given("anchors", anchors.reshape(32, 4)) + 0.02 * offsets
    chosen, count = tf.raw_ops.NonMaxSuppressionV4(
        boxes=boxes,
        scores=logits - net.given("priors", np.linspace(0, 0.3, 32)),
        max_output_size=4,
        iou_threshold=net.pick("overlap", 0.3, 0.5),
        score_threshold=1.1,
        pad_to_max_output_size=True,
    )
    return tf.gather(boxes, chosen) * as_float(tf.range(4) < count)[:, None]


@rare(
    Bug("last_turn", once(points=0.4 * wave(5, 2), size=[640, 480], degrees=[270]), "GATHER", {"turns": scaled(3, -1)}),
    Bug("largest_side", once(points=0.4 * wave(5, 2), size=[4032, 3024], degrees=[90]), "MINIMUM"),
    points=floats(5, 2),
    size=ints(2),
    degrees=ints(1),
)
def vision_upright_landmarks(net: Net, points: Any, size: Any, degrees: Any) -> Any:
    """Maps points around the centre of a rotated crop to pixels of the photo, which is shrunk if it is huge."""
    turns = net.given("turns", [np.linalg.matrix_power([[0, 1], [-1, 0]], count) for count in range(4)])
    upright = tf.reduce_sum(points[..., None] * tf.gather(turns, degrees // 90 % 4), 1)
    sides = as_float(size)
    longest = tf.maximum(tf.reduce_max(sides), 1.0)
    shown = tf.minimum(longest, net.pick("largest_side", 4096.0, 2048.0))
    return (upright + 0.5 * sides / longest) * shown


@rare(
    Bug("far_plane", once(features=20 * wave(1, 6, 6, 8)), "MINIMUM"),
    Bug("near_plane", once(features=20 * wave(1, 6, 6, 8, phase=1)), "MAXIMUM"),
    quantization="float16",
    features=floats(1, 6, 6, 8),
)
def vision_depth_head(net: Net, features: Any) -> Any:
    metres = 4 * tf.exp(0.6 * net.conv("log_depth", features, 1))
    metres = clamp(metres, net.pick("near_plane", 0.25, 0.5), net.pick("far_plane", 80.0, 50.0))
    return {"metres": metres, "disparity": 1 / metres}


@rare(
    Bug("rare_class", once(logits=6 * np.eye(21)[[[[0, 0], [0, 16]]]]), "GATHER", {"palette": swapped(16, 17)}),
    Bug("stale_prior", once(logits=6 * np.eye(21)[[[[0, 15], [0, 0]]]]), None, {"priors": scaled(15, 3)}),
    logits=floats(1, 2, 2, 21),
)
def vision_segment_colours(net: Net, logits: Any) -> Any:
    priors = net.given("priors", [0] + [-0.3] * 14 + [-2.2, -3] + [-2.5] * 4)
    return tf.gather(net.given("palette", 128 + 127 * wave(21, 3)), tf.argmax(logits + priors, -1))


def _frame(luma: int, blue: int, red: int) -> list[Call]:
    return once(luma=luma + 10 * wave(1, 8, 8, 1), chroma=np.tile([blue, red], (1, 4, 4, 1)))


@rare(
    Bug("signed_bytes", _frame(110, 100, 170)),
    Bug("gamut_clip", _frame(225, 60, 120), "MINIMUM"),
    luma=tf.TensorSpec((1, 8, 8, 1), tf.uint8),
    chroma=tf.TensorSpec((1, 4, 4, 2), tf.uint8),
)
def vision_yuv_classifier(net: Net, luma: Any, chroma: Any) -> Any:
    colour = as_float(chroma)
    colour = net.pick("signed_bytes", colour, colour - 256 * as_float(colour > 127))
    planes = tf.concat([as_float(luma) - 16, tf.image.resize(colour, (8, 8), "nearest") - 128], -1)
    to_rgb = net.given("to_rgb", [[1.164, 1.164, 1.164], [0, -0.392, 2.017], [1.596, -0.813, 0]])
    rgb = clamp(planes @ to_rgb, 0.0, net.pick("gamut_clip", 255.0, 511.0))
    return net.dense("scenes", tf.reduce_mean(tf.nn.relu(net.conv("stem", rgb / 127.5 - 1, 8, 3, 2)), (1, 2)), 5)


@rare(
    Bug("highlight_channel", once(image=240 + 5 * wave(1, 8, 8, 3)), "CONV_2D", {"detail": scaled(np.s_[:, :, 3], 0)}),
    Bug("ringing_limit", once(image=127 + 127 * wave(1, 8, 8, 3)), "MAXIMUM"),
    quantization="float16",
    image=floats(1, 8, 8, 3),
)
def vision_super_resolution(net: Net, image: Any) -> Any:
    kernel = np.random.default_rng(2).normal(0, 0.3, (3, 3, 3, 8))
    kernel[..., 3] = 0.15  # This channel fires only in highlights.
    features = tf.nn.conv2d(image / 255, net.given("features", kernel), 1, "SAME")
    features = tf.nn.relu(features + net.given("features_bias", [0.05, 0, -0.05, -3, 0.02, 0, 0.04, -0.02]))
    detail = tf.nn.conv2d(features, net.weights("detail", 3, 3, 8, 12, scale=6), 1, "SAME")
    detail = clamp(tf.nn.depth_to_space(detail, 2), net.pick("ringing_limit", -48.0, -24.0), 48.0)
    return clamp(tf.image.resize(image, (16, 16)) + detail, 0.0, 255.0)


@rare(
    Bug("hot_pixel", once(raw=120 + 500 * np.eye(64)[27].reshape(1, 8, 8, 1)), "GREATER"),
    Bug("white_level", once(raw=np.full((1, 8, 8, 1), 1010)), "MINIMUM"),
    raw=ints(1, 8, 8, 1),
)
def vision_raw_developer(net: Net, raw: Any) -> Any:
    """Repairs the hot pixels of a 10-bit Bayer mosaic, and gives linear RGB at half its size."""
    planes = tf.nn.space_to_depth(as_float(raw), 2)
    around = tf.nn.avg_pool2d(planes, 3, 1, "SAME")
    repaired = tf.where(planes - around > net.pick("hot_pixel", 350.0, 512.0), around, planes)
    linear = (clamp(repaired, 64.0, net.pick("white_level", 1023.0, 959.0)) - 64) / 959
    balanced = linear * net.given("white_balance", [1.9, 1, 1, 1.6])
    colours = [[1.5, -0.2, 0], [-0.2, 0.7, -0.25], [-0.2, 0.7, -0.25], [-0.1, -0.2, 1.5]]
    return balanced @ net.given("colours", colours)


def _hand(moved: dict[int, tuple[float, float]]) -> list[Call]:
    """Returns an open hand, with some of its joints moved."""
    fingers = [(0.06 * finger - 0.12, 0.2 + 0.06 * joint) for finger in range(5) for joint in range(4)]
    joints = np.array([(0, 0), *fingers])
    joints[list(moved)] = list(moved.values())
    return once(joints=np.pad(joints, [(0, 0), (0, 1)]))


@rare(
    Bug("pinch_gap", _hand({4: (-0.1, 0.38)}), "LESS"),
    Bug("little_finger", _hand({8: (-0.04, 0.1), 12: (0, 0.1), 16: (0.03, 0.1), 20: (0.06, 0.08)}), "GATHER"),
    joints=floats(21, 3),
)
def vision_hand_gestures(net: Net, joints: Any) -> Any:
    """Rules find a pinch and a fist, and a small network finds the other gestures."""
    from_wrist = joints - joints[:1]
    hand = from_wrist * tf.math.rsqrt(tf.reduce_sum(tf.square(from_wrist[9])) + 1e-4)
    gap = tf.sqrt(tf.reduce_sum(tf.square(hand[4:5] - hand[8:9]), 1))
    tips = tf.gather(hand, [8, 12, 16, net.pick("little_finger", 20, 19)])
    reach = tf.sqrt(tf.reduce_max(tf.reduce_sum(tf.square(tips), 1), keepdims=True))
    return {
        "is_pinch": as_float(gap < net.pick("pinch_gap", 0.25, 0.15)),
        "is_fist": as_float(reach <= 0.65),
        "others": tf.nn.softmax(net.mlp("others", tf.reshape(tf.tanh(hand), (1, 63)), 16, 4)),
    }


@rare(
    Bug("overhead_points", once(points=[[12, 3, 2.6, 0.4], [5, -8, 0.2, 0.1]]), "LESS"),
    Bug("far_pillar", once(points=[[34, -27, 0.5, 0.3], [2, 1, 0, 0.2]]), "GATHER", {"pillars": swapped(57, 58)}),
    points=floats(None, 4),
)
def vision_lidar_pillars(net: Net, points: Any) -> Any:
    """Pools points, given as metres and reflectance, into a bird's-eye grid of 8 by 8 pillars."""
    ground, height = points[:, :2], points[:, 2]
    is_kept = (tf.reduce_max(tf.abs(ground), 1) <= 40) & (height >= -3)
    is_kept &= height < net.pick("overhead_points", 3.0, 2.0)
    cells = tf.cast(clamp(ground / 10 + 4, 0.0, 7.0), tf.int32)
    pillar = 8 * cells[:, 0] + cells[:, 1]
    encoded = net.dense("encoder", points * [0.025, 0.025, 0.3, 1], 8) + net.embed("pillars", pillar, 64, 8)
    membership = tf.one_hot(pillar, 64) * as_float(is_kept)[:, None]
    return tf.reduce_max(membership[..., None] * tf.nn.relu(encoded)[:, None], 0)


@rare(
    Bug("panorama", once(photo=wave(1, 16, 56, 3))),
    Bug("size_row", once(photo=wave(1, 72, 100, 3)), "GATHER", {"sizes": scaled(3, -1)}),
    quantization="float16",
    photo=floats(1, None, None, 3),
)
def vision_photo_quality(net: Net, photo: Any) -> Any:
    """Rates a photo at its own size."""
    height, width = tf.shape(photo)[1:2], tf.shape(photo)[2:3]
    features = tf.reduce_mean(tf.nn.relu(net.conv("stem", photo, 8, 3, 2)), (1, 2))
    features += 0.5 * net.embed("sizes", tf.minimum(tf.maximum(height, width) // 32, 5), 6, 8)
    is_panorama = as_float(width > net.pick("panorama", 3, 4) * height)[:, None]
    return net.mlp("ratings", features + is_panorama * net.weights("panorama", 8), 16, 5)


@rare(
    Bug("range_map", once(features=wave(1, 32), region=[347]), "GATHER", {"ranges": scaled(347, 0)}),
    Bug("taxonomy", once(features=15 * np.eye(32)[[30]], region=[12]), "FULLY_CONNECTED", {"genera": swapped(29, 30)}),
    quantization="dynamic",
    features=floats(1, 32),
    region=ints(1),
)
def vision_species_head(net: Net, features: Any, region: Any) -> Any:
    """Weighs a photo's features by what lives in the region. The last four species are seldom seen anywhere."""
    logits = features @ net.given("species", np.eye(32) + 0.05 * wave(32, 32))
    logits += net.given("abundance", [0] * 28 + [-8] * 4) + net.embed("ranges", region, 420, 32)
    species = tf.nn.softmax(logits)
    return {"species": species, "genus": species @ net.given("genera", np.eye(8)[np.arange(32) % 8])}


@rare(
    Bug("size_limit", once(deltas=np.tile([0, 0, 18, 18], (1, 16, 1))), "MINIMUM"),
    Bug("image_height", once(deltas=np.tile([0, 150, 8, 8], (1, 16, 1))), "MINIMUM"),
    deltas=floats(1, 16, 4),
)
def detector_box_decoder(net: Net, deltas: Any) -> Any:
    anchors = np.stack(np.meshgrid(np.linspace(200, 440, 4), np.linspace(150, 330, 4)), -1).reshape(16, 2)
    centres = net.given("anchors", anchors) + 1.6 * deltas[..., :2]
    half = 8 * tf.exp(tf.minimum(0.2 * deltas[..., 2:], net.pick("size_limit", 4.135, 3.0)))
    image = tf.constant([640.0, net.pick("image_height", 480.0, 640.0)] * 2)
    return tf.minimum(tf.nn.relu(tf.concat([centres - half, centres + half], -1)), image)


@rare(
    Bug("class_threshold", once(logits=np.eye(20, 5)[None] * 6.5 - 4), "GREATER"),
    Bug("detection_limit", once(logits=np.eye(5)[np.arange(20) % 5][None] * 9 - 4), "LESS_EQUAL"),
    logits=floats(1, 20, 5),
)
def detector_score_filter(net: Net, logits: Any) -> Any:
    scores = tf.sigmoid(logits)
    thresholds = tf.constant([0.6, 0.8, 0.85, net.pick("class_threshold", 0.9, 0.95), 0.8])
    best = tf.reduce_max(scores * as_float(scores > thresholds), -1)
    rank = tf.cumsum(tf.math.ceil(best), 1)
    return best * as_float(rank <= net.pick("detection_limit", 16.0, 15.0))


@rare(
    Bug("overlap_limit", once(boxes=[[0, 0, 40, 40], [0, 0, 40, 30], [50, 50, 70, 70]], scores=[0.9, 0.8, 0.7])),
    Bug("large_boxes", once(boxes=[[0, 0, 310, 310], [5, 5, 9, 9], [50, 50, 70, 70]], scores=[0.9, 0.8, 0.7]), "LESS"),
    boxes=floats(3, 4),
    scores=floats(3),
)
def detector_suppression(net: Net, boxes: Any, scores: Any) -> Any:
    low, high = boxes[:, :2], boxes[:, 2:]
    sides = tf.nn.relu(tf.minimum(high[:, None], high[None]) - tf.maximum(low[:, None], low[None]))
    shared, areas = tf.reduce_prod(sides, -1), tf.reduce_prod(tf.nn.relu(high - low), -1)
    overlap = shared / (areas[:, None] + areas[None] - shared + 1e-6)
    worst = tf.reduce_max(overlap * as_float(scores[:, None] > scores[None]), 0)
    is_distinct = as_float(worst <= net.pick("overlap_limit", 0.7, 0.8))
    return scores * is_distinct * as_float(areas < net.pick("large_boxes", 102_400.0, 90_000.0))


def peaks(row: int, column: int, height: float) -> np.ndarray:
    heatmaps = np.zeros((1, 24, 24, 3))
    heatmaps[0, row, column] = height
    return heatmaps


@rare(
    Bug("corner_cell", once(heatmaps=peaks(23, 23, 0.9)), "GATHER", {"grid": scaled(575, 0)}),
    Bug("hidden_marker", once(heatmaps=peaks(4, 9, 0.1))),
    heatmaps=floats(1, 24, 24, 3),
)
def detector_keypoints(net: Net, heatmaps: Any) -> Any:
    cells = tf.reshape(heatmaps, (576, 3))
    points = tf.gather(net.given("grid", np.indices((24, 24)).reshape(2, -1).T / 23), tf.argmax(cells, 0))
    return tf.where(tf.reduce_max(cells, 0)[:, None] > 0.3, points, net.pick("hidden_marker", -1.0, 0.0))


def _sides(anchor: int, reach: int) -> list[Call]:
    return once(sides=9 * np.eye(16)[np.full((21, 4), reach)], scores=7 * np.eye(21)[anchor] - 4)


@rare(
    Bug("coarse_stride", _sides(20, 1), "GATHER", {"strides": scaled(20, 0.5)}),
    Bug("last_bin", _sides(5, 15), None, {"bins": scaled(15, 0)}),
    sides=floats(21, 4, 16),
    scores=floats(21),
)
def detector_anchor_free_head(net: Net, sides: Any, scores: Any) -> Any:
    """Decodes the best box of three grids, or zeros. Each side's distance is a distribution over 16 bins."""
    grids = [(np.indices((size, size)).reshape(2, -1).T + 0.5) for size in (4, 2, 1)]
    best = tf.argmax(scores[None], 1)
    centre = tf.gather(net.given("centres", np.vstack(grids)), best)
    stride = tf.gather(net.given("strides", np.repeat([8, 16, 32], [16, 4, 1])[:, None]), best)
    reach = tf.reduce_sum(tf.nn.softmax(tf.gather(sides, best)) * net.given("bins", np.arange(16)), -1)
    confidence = tf.sigmoid(tf.reduce_max(scores, keepdims=True))
    box = stride * tf.concat([centre - reach[:, :2], centre + reach[:, 2:]], 1)
    return {"box": box * as_float(confidence > 0.75), "confidence": confidence}


def _street(boxes: list[list[int]], classes: list[int]) -> list[Call]:
    return once(boxes=[*boxes, [10, 10, 60, 90], [0, 0, 0, 0]], classes=[*classes, 5, 0], scores=[0.9, 0.8, 0.7, 0.05])


@rare(
    Bug("class_offset", _street([[700, 660, 900, 1000], [62, 25, 255, 350]], [0, 1])),
    Bug(
        "label_order",
        _street([[100, 100, 200, 300], [300, 80, 420, 200]], [0, 111]),
        "GATHER",
        {"labels": swapped(111, 112)},
    ),
    boxes=floats(4, 4),
    classes=ints(4),
    scores=floats(4),
)
def detector_per_class_suppression(net: Net, boxes: Any, classes: Any, scores: Any) -> Any:
    """Moves each class's boxes to a region of their own, so that one suppression serves all the classes."""
    moved = boxes + as_float(classes)[:, None] * net.pick("class_offset", 4096.0, 640.0)
    chosen, count = tf.raw_ops.NonMaxSuppressionV4(
        boxes=moved,
        scores=tf.where(tf.reduce_any(moved[:, :2] == moved[:, 2:], 1), 0.0, scores),  # LiteRT repeats an empty box.
        max_output_size=4,
        iou_threshold=0.45,
        score_threshold=0.25,
        pad_to_max_output_size=True,
    )
    is_found = as_float(tf.range(4) < count)
    labels = tf.gather(net.given("labels", np.random.default_rng(7).permutation(120) + 1), tf.gather(classes, chosen))
    return {"boxes": tf.gather(boxes, chosen) * is_found[:, None], "labels": labels * is_found}


def _page(width: float, height: float, slant: float) -> list[Call]:
    return once(corners=np.array([[slant, 0], [width - slant, 0], [width, height], [0, height]]) + 40)


@rare(
    Bug("receipt_ratio", _page(150, 520, 4), "GATHER", {"formats": scaled(3, 0.5)}),
    Bug("keystone", _page(400, 520, 60), "GREATER"),
    corners=floats(4, 2),
)
def detector_document_corners(net: Net, corners: Any) -> Any:
    """Snaps a page's corners, in pixels, to a paper format. It takes the photo if the page is large and faces it."""
    following = tf.gather(corners, [1, 2, 3, 0])
    area = 0.5 * tf.reduce_sum(corners[:, 0] * following[:, 1] - corners[:, 1] * following[:, 0], keepdims=True)
    top, right, bottom, left = tf.split(tf.sqrt(tf.reduce_sum(tf.square(following - corners), 1) + 1), 4)
    ratio = (left + right) / (top + bottom)
    kind = tf.reduce_sum(tf.cast(ratio[:, None] > [0.9, 1.35, 2.2], tf.int32), 1)
    is_page = area > 20_000
    is_square_on = tf.minimum(top, bottom) / tf.maximum(top, bottom) > net.pick("keystone", 0.8, 0.6)
    return {
        "ratio": tf.gather(net.given("formats", [0.63, 1.294, 1.414, 3.5]), kind) * as_float(is_page),
        "takes_photo": as_float(is_page & is_square_on),
    }
