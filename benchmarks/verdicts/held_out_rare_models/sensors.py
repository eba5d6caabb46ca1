"""Held-out models of sensors."""

import functools
from typing import Any

import numpy as np

from benchmarks.verdicts.building import Bug, Call, Net, RareModel, tf
from benchmarks.verdicts.defining import as_float, clamp, floats, ints, once, rare_in, scaled, swapped, wave
from benchmarks.verdicts.held_out_rare_models.parts import band, column

MODELS: dict[str, RareModel] = {}
rare = functools.partial(rare_in, MODELS)


@rare(
    Bug("floor_height", once(pascals=[[100_900, 100_890, 100_875, 100_860]], steps=[18]), "GREATER"),
    Bug("lift_ride", once(pascals=[[100_900, 100_820, 100_730, 100_650]], steps=[12]), "LESS"),
    pascals=floats(1, 4),
    steps=ints(1),
)
def sensor_stair_counter(net: Net, pascals: Any, steps: Any) -> Any:
    """Gives the altitude, and counts a floor if the wearer rose by three metres on foot, and not in a lift."""
    pressure = tf.maximum(pascals, 30_000.0)
    metres = 44_330 * (1 - (pressure / 101_325) ** 0.1903)
    rise = metres[:, -1] - metres[:, 0]
    climbed = (rise > net.pick("floor_height", 3.0, 3.5)) & (rise < net.pick("lift_ride", 12.0, 120.0)) & (steps >= 10)
    return {"metres": metres[:, -1], "floors": as_float(climbed)}


@rare(
    Bug("axle_order", once(kilopascals=[232, 228, 195, 251], celsius=[20] * 4), "LESS", {"placard": swapped(1, 2)}),
    Bug("hot_tyre", once(kilopascals=[285, 280, 300, 330], celsius=[60, 58, 62, 92]), "GREATER"),
    kilopascals=floats(4),
    celsius=floats(4),
)
def sensor_tyre_pressure(net: Net, kilopascals: Any, celsius: Any) -> Any:
    """Gives each tyre's state: fine, low or hot. Pressures are corrected to 20 degrees."""
    cold = (kilopascals + 101.3) * 293.15 / (tf.maximum(celsius, -40.0) + 273.15) - 101.3
    is_low = cold < 0.8 * net.given("placard", [230, 230, 260, 260])
    return tf.where(celsius > net.pick("hot_tyre", 85.0, 95.0), 2, tf.cast(is_low, tf.int32))


@rare(
    Bug("clay_curve", once(counts=[1700], soil=[3], celsius=[18]), "GATHER", {"curves": scaled(np.s_[3, 2], -1)}),
    Bug("frozen_ground", once(counts=[2300], soil=[1], celsius=[-3]), "GREATER"),
    counts=ints(1),
    soil=ints(1),
    celsius=floats(1),
)
def sensor_soil_moisture(net: Net, counts: Any, soil: Any, celsius: Any) -> Any:
    """Turns a 12-bit reading into a share of water for sand, loam, peat or clay. It gives -1 in frozen ground."""
    wetness = clamp((3100 - as_float(counts)) / 1900, 0.0, 1.0)
    curves = [[0.02, 0.2, 0.1], [0.05, 0.25, 0.14], [0.1, 0.3, 0.35], [0.08, 0.2, 0.24]]
    terms = tf.gather(net.given("curves", curves), soil)
    water = terms[:, 0] + wetness * (terms[:, 1] + wetness * terms[:, 2]) - 0.001 * (celsius - 20)
    return tf.where(celsius > net.pick("frozen_ground", -2.0, -20.0), water, -1.0)


def _heartbeat(millivolts: float, offset: float = 0) -> list[Call]:
    return once(
        lead=(offset + 0.05 * wave(64) + millivolts * np.exp(-(((np.arange(64) - 30) / 2) ** 2)))[None, :, None]
    )


@rare(
    Bug("other_wrist", _heartbeat(-1.6)),
    Bug("lead_off", _heartbeat(1.1, 320), "LESS"),
    quantization="dynamic",
    lead=floats(1, 64, 1),
)
def sensor_watch_ecg(net: Net, lead: Any) -> Any:
    """Classifies a beat in millivolts. It flips one from the other wrist, and gives zeros if contact is lost."""
    baseline = tf.reduce_mean(lead)
    centred = lead - baseline
    is_inverted = -tf.reduce_min(centred) > 2 * tf.reduce_max(centred)
    upright = net.pick("other_wrist", tf.where(is_inverted, -centred, centred), centred)
    hidden = tf.nn.relu(net.conv("waves", tf.nn.relu(net.conv("slopes", upright, 16, 5, 2)), 24, 5, 2))
    has_contact = tf.abs(baseline) < net.pick("lead_off", 300.0, 400.0)
    return tf.nn.softmax(net.dense("beats", tf.reduce_max(hidden, 1), 4)) * as_float(has_contact)


@rare(
    Bug("incandescent_slope", once(visible=[5200], infrared=[3000], gain=[1]), "GATHER", {"slopes": scaled(2, 0.5)}),
    Bug("saturation", once(visible=[65_535], infrared=[21_000], gain=[1]), "GREATER"),
    visible=ints(1),
    infrared=ints(1),
    gain=ints(1),
)
def sensor_ambient_light(net: Net, visible: Any, infrared: Any, gain: Any) -> Any:
    """Gives lux from two 16-bit counts. Their ratio tells the kind of lamp, and a full counter means sunlight."""
    clear, heat = as_float(visible), as_float(infrared)
    lamp = band(heat / (clear + 200), [0.2, 0.45, 0.64, 0.85])
    lux = clear * tf.gather(net.given("factors", [1.0, 1.1, 1.3, 0.6, 0.1]), lamp)
    lux -= heat * tf.gather(net.given("slopes", [0.5, 1.0, 1.45, 0.4, 0.05]), lamp)
    is_full = net.pick("saturation", visible >= 65_535, visible > 65_535)
    return tf.where(is_full, 100_000.0, tf.nn.relu(lux) / as_float(tf.maximum(gain, 1)))


def _echo(distance: int, speed: int) -> list[Call]:
    power = 1 + 0.3 * wave(16, 8)
    power[distance, speed] = 60
    return once(power=power)


@rare(
    Bug("last_range", _echo(15, 6), "MUL", {"reach": scaled(15, 0)}),
    Bug("speed_sign", _echo(5, 0), "GATHER", {"speeds": scaled(0, -1)}),
    power=floats(16, 8),
)
def sensor_radar_presence(net: Net, power: Any) -> Any:
    """Finds the strongest moving echo in a map of range and speed, if it stands well above the noise."""
    moving = tf.nn.relu(power) * net.given("reach", np.outer(1 + np.arange(16) / 15, np.arange(8) != 4))
    cell = tf.argmax(tf.reshape(moving, [-1]), 0, tf.int32)[None]
    is_there = as_float(tf.reduce_max(moving) > 12 * tf.reduce_mean(tf.abs(power)) + 0.1)
    speed = tf.gather(net.given("speeds", 0.4 * np.arange(-4, 4)), cell % 8)
    return {"metres": is_there * 0.35 * as_float(cell // 8 + 1), "speed": is_there * speed}


@rare(
    Bug("steam_rejection", once(blue=[6], infrared=[5.8], monoxide=[2], humidity=[92]), "GREATER"),
    Bug(
        "monoxide_unit",
        once(blue=[2], infrared=[1], monoxide=[140], humidity=[40]),
        "FULLY_CONNECTED",
        {"causes": scaled(3, 0)},
    ),
    quantization="float16",
    blue=floats(1),
    infrared=floats(1),
    monoxide=floats(1),
    humidity=floats(1),
)
def sensor_smoke_alarm(net: Net, blue: Any, infrared: Any, monoxide: Any, humidity: Any) -> Any:
    """Scores clean air, cooking and fire from scattered light and parts per million. Steam scatters both colours."""
    is_steam = (humidity > net.pick("steam_rejection", 85.0, 95.0)) & (infrared > 0.8 * blue)
    smoke = tf.where(is_steam, 0.2, 1.0)
    excess = tf.nn.relu(column(smoke * blue, smoke * infrared, blue - infrared, monoxide) - [0.5, 0.5, 0.2, 30])
    return tf.nn.softmax(net.dense("causes", tf.math.log(1 + excess), 3) + tf.constant([1.0, 0, -1]))


@rare(
    Bug("clock_wrap", once(sent=[4_294_960_000], received=[12_000], power=[-70])),
    Bug("blocked_path", once(sent=[50_000], received=[68_000], power=[-96]), "GATHER", {"biases": scaled(0, -1)}),
    sent=tf.TensorSpec((1,), tf.int64),
    received=tf.TensorSpec((1,), tf.int64),
    power=floats(1),
)
def sensor_tag_ranging(net: Net, sent: Any, received: Any, power: Any) -> Any:
    """Gives the metres to a radio tag from a 32-bit clock. The tag answers after 16,000 ticks."""
    elapsed = received - sent
    ticks = net.pick("clock_wrap", tf.where(elapsed < -(2**31), elapsed + 2**32, elapsed), elapsed)
    bias = tf.gather(net.given("biases", [0.45, 0.12, 0, -0.08, -0.17]), band(power, [-93, -85, -77, -65]))
    return tf.nn.relu(as_float(ticks - 16_000) * 0.002345 - bias)
