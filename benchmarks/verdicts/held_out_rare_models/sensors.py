"""Held-out models of sensors."""

import functools
from typing import Any

import numpy as np

from benchmarks.verdicts.building import Bug, Call, Net, RareModel, tf
from benchmarks.verdicts.defining import as_float, clamp, floats, once, rare_in, scaled, swapped, wave

MODELS: dict[str, RareModel] = {}
rare = functools.partial(rare_in, MODELS)


@rare(
    Bug("plateau_knot", once(millivolts=[3770], milliamps=[50], celsius=[25]), None, {"shares": swapped(2, 3)}),
    Bug("cold_resistance", once(millivolts=[3600], milliamps=[600], celsius=[-15]), "MAXIMUM"),
    millivolts=floats(1),
    milliamps=floats(1),
    celsius=floats(1),
)
def sensor_fuel_gauge(net: Net, millivolts: Any, milliamps: Any, celsius: Any) -> Any:
    """Gives a cell's charge in percent from the voltage that it would have at rest."""
    ohms = 0.12 * tf.exp(0.03 * (25 - tf.maximum(celsius, net.pick("cold_resistance", -20.0, -5.0))))
    resting = (millivolts + ohms * milliamps)[:, None]
    knots = np.array([3000, 3450, 3680, 3780, 3870, 4020, 4200], np.float32)
    within = clamp((resting - knots[:-1]) / np.diff(knots), 0.0, 1.0)
    return tf.reduce_sum(within * net.given("shares", [3, 9, 28, 20, 22, 18]), 1)


def _reading(counts: int) -> list[Call]:
    return once(data=[list(counts.to_bytes(3, "big", signed=True))], tare=[0])


@rare(
    Bug("sign_extension", _reading(-42_000)),
    Bug("overload", _reading(8_100_000), "GREATER"),
    data=tf.TensorSpec((1, 3), tf.uint8),
    tare=floats(1),
)
def sensor_kitchen_scale(net: Net, data: Any, tare: Any) -> Any:
    """Turns the three bytes of a load cell's signed converter into grams."""
    unsigned = tf.reduce_sum(tf.cast(data, tf.int32) * [65_536, 256, 1], 1)
    signed = tf.where(unsigned >= 2**23, unsigned - net.pick("sign_extension", 2**24, 2**23), unsigned)
    load = as_float(signed) / 2**23
    grams = tf.stack([load, load * tf.abs(load)], 1) @ net.given("calibration", [[5400], [-18]])
    return {"grams": grams[:, 0] - tare, "is_overloaded": as_float(grams[:, 0] > net.pick("overload", 5000.0, 5500.0))}


@rare(
    Bug("disturbed_field", once(field=[[50, 30, -55]], gravity=[[0, 0, 9.8]]), "LESS"),
    Bug("face_down", once(field=[[25, 12, 35]], gravity=[[0.5, 0.3, -9.7]])),
    field=floats(1, 3),
    gravity=floats(1, 3),
)
def sensor_tilt_compass(net: Net, field: Any, gravity: Any) -> Any:
    """Gives north in the plane of a watch's dial, and whether the field in microteslas can be the Earth's."""
    corrected = (field - net.given("hard_iron", [4, -2, 1])) @ net.given("soft_iron", np.eye(3) + 0.03 * wave(3, 3))
    down = gravity * tf.math.rsqrt(tf.reduce_sum(tf.square(gravity), 1, keepdims=True) + 0.01)
    level = (corrected - down * tf.reduce_sum(corrected * down, 1, keepdims=True))[:, :2]
    north = level * tf.math.rsqrt(tf.reduce_sum(tf.square(level), 1, keepdims=True) + 0.01)
    mirror = tf.constant([net.pick("face_down", [-1.0, 1.0], [1.0, -1.0])])
    strength = tf.sqrt(tf.reduce_sum(tf.square(corrected), 1))
    return {
        "north": tf.where(gravity[:, 2:] < -7, north * mirror, north),
        "is_trusted": as_float((strength > 22) & (strength < net.pick("disturbed_field", 67.0, 100.0))),
    }


def _photons(place: int, height: float, ambient: float) -> list[Call]:
    return once(counts=[np.round(ambient + height * np.exp(-0.5 * (np.arange(64) - place) ** 2))])


@rare(
    Bug("cover_glass", _photons(3, 900, 20), None, {"usable": scaled(np.s_[:5], 0)}),
    Bug("pile_up", _photons(12, 9000, 20), "GREATER"),
    counts=tf.TensorSpec((1, 64), tf.int32),
)
def sensor_time_of_flight(net: Net, counts: Any) -> Any:
    """Gives the millimetres to the peak of a histogram of photons, or 0. A bright target seems nearer than it is."""
    photons = tf.nn.relu(as_float(counts))
    ambient = tf.reduce_mean(photons, 1, keepdims=True)
    echo = (photons - ambient) * net.given("usable", np.arange(64) >= 2)
    height = tf.reduce_max(echo, 1)
    millimetres = 37.5 * as_float(tf.argmax(echo, 1)) + 15 * as_float(height > net.pick("pile_up", 4096.0, 16_384.0))
    return millimetres * as_float(height > 10 * tf.sqrt(ambient[:, 0] + 1))


def _load(watts: float) -> list[Call]:
    return once(watts=(150 + 20 * wave(1, 32) + watts * (np.arange(32) >= 12))[..., None])


@rare(
    Bug("heavy_load_channel", _load(7000), "FULLY_CONNECTED", {"appliances_in": scaled(15, 0)}),
    Bug("solar_export", _load(-2500), "MAXIMUM"),
    quantization="dynamic",
    watts=floats(1, 32, 1),
)
def sensor_appliance_meter(net: Net, watts: Any) -> Any:
    """Tells from a home's mains power which appliances run. Solar panels can make the power negative."""
    kilowatts = tf.maximum(watts, net.pick("solar_export", -6000.0, -1000.0)) / 1000
    kernel = np.random.default_rng(5).normal(0, 0.3, (5, 1, 16))
    kernel[..., 15] = 0.5  # Only a load as large as a car's charger gets past this channel's bias.
    edges = tf.nn.conv1d(kilowatts, net.given("edges", kernel), 2, "SAME")
    features = tf.nn.relu(edges + net.given("edges_bias", [0.1, -0.1, 0.2] * 5 + [-10]))
    return net.mlp("appliances", tf.reduce_max(features, 1), 64, 6)
