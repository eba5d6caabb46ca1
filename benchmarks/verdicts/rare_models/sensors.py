"""Development models of sensors."""

import functools
from typing import Any

import numpy as np

from benchmarks.verdicts.building import Bug, Call, Net, RareModel, tf
from benchmarks.verdicts.defining import as_float, clamp, floats, ints, once, rare_in, scaled, swapped, wave

MODELS: dict[str, RareModel] = {}
rare = functools.partial(rare_in, MODELS)


@rare(
    Bug("longest_beat", once(intervals=[[900, 950, 1700, 880, 910, 1650, 940, 900]]), "LESS"),
    Bug("racing_class", once(intervals=350 + 8 * wave(1, 8)), None, {"racing": swapped(2, 3)}),
    intervals=floats(1, 8),
)
def sensor_heart_rhythm(net: Net, intervals: Any) -> Any:
    """Classifies the milliseconds between beats, and leaves out those that no heart gives."""
    is_beat = as_float((intervals > 250) & (intervals < net.pick("longest_beat", 2000.0, 1500.0)))
    beats = tf.maximum(tf.reduce_sum(is_beat, 1, keepdims=True), 1.0)
    mean = tf.reduce_sum(intervals * is_beat, 1, keepdims=True) / beats
    spread = tf.reduce_sum(tf.abs(intervals - mean) * is_beat, 1, keepdims=True) / beats
    logits = net.mlp("rhythm", tf.concat([mean / 800 - 1, spread / 100, beats / 8], 1), 16, 4)
    return tf.nn.softmax(logits + as_float((beats > 3) & (mean < 400)) * net.given("racing", [-1, 0, 3, 0]))


@rare(
    Bug("band_slope", once(particles=[[210]], humidity=[[40]]), None, {"slopes": scaled(4, 0.75)}),
    Bug("fog", once(particles=[[80]], humidity=[[99]]), "MINIMUM"),
    particles=floats(1, 1),
    humidity=floats(1, 1),
)
def sensor_air_quality(net: Net, particles: Any, humidity: Any) -> Any:
    wet = tf.minimum(tf.nn.relu(humidity), net.pick("fog", 95.0, 98.0))
    dry = particles / (1 + 0.2 * wet / (100 - wet))
    edges = np.array([0, 9, 35.4, 55.4, 125.4, 225.4, 325.4], np.float32)
    within = clamp(dry - edges[:-1], 0.0, np.diff(edges))
    return tf.reduce_sum(within * net.given("slopes", np.diff([0, 50, 100, 150, 200, 300, 500]) / np.diff(edges)), 1)


def _length(x: Any) -> Any:
    return tf.sqrt(tf.reduce_sum(tf.square(x), -1, keepdims=True))


@rare(
    Bug("date_line", once(position=[[-17, -179.9]], home=[[-17, 179.8]])),
    Bug("polar_scale", once(position=[[82.5, -62]], home=[[82.5, -62.5]]), "MAXIMUM"),
    position=floats(1, 2),
    home=floats(1, 2),
)
def sensor_geofence(net: Net, position: Any, home: Any) -> Any:
    north, east = tf.split(position - home, 2, 1)
    east += 360 * (as_float(east < -180) * net.pick("date_line", 1.0, -1.0) - as_float(east > 180))
    width = tf.maximum(tf.cos(home[:, :1] * (np.pi / 180)), net.pick("polar_scale", 0.02, 0.2))
    kilometres = 111.2 * _length(tf.concat([north, east * width], 1))
    return {"kilometres": kilometres, "is_near": tf.sigmoid(4 - kilometres / 5)}


@rare(
    Bug("impact", once(acceleration=np.repeat([1, 0.1, 1.9, 0.6], 6)[None, :, None] * np.ones(3)), "GREATER"),
    Bug("sensor_range", once(acceleration=7 * wave(1, 24, 3)), "MAXIMUM"),
    quantization="dynamic",
    acceleration=floats(1, 24, 3),
)
def sensor_fall_alert(net: Net, acceleration: Any) -> Any:
    limited = clamp(acceleration, net.pick("sensor_range", -8.0, -4.0), 8.0)
    strength = tf.sqrt(tf.reduce_sum(tf.square(limited), -1))
    has_impact = tf.reduce_max(strength, 1) > net.pick("impact", 3.0, 3.5)
    has_free_fall = tf.reduce_min(strength, 1) < 0.4
    activity = net.mlp("activity", tf.reshape(limited, (1, 72)), 32, 5)
    return {"activity": activity, "alert": as_float(has_impact & has_free_fall)}


@rare(
    Bug("hot_range", once(millivolts=[30], ambient=[22]), "GATHER", {"polynomials": scaled((2, 2), -1)}),
    Bug("open_circuit", once(millivolts=[58], ambient=[22]), "GREATER"),
    millivolts=floats(1),
    ambient=floats(1),
)
def sensor_thermocouple(net: Net, millivolts: Any, ambient: Any) -> Any:
    total = millivolts + 0.0407 * ambient
    segment = tf.cast(total >= 0, tf.int32) + tf.cast(total >= 20.644, tf.int32)
    polynomials = net.given("polynomials", [[0, 24.2, -1.6], [0, 24.6, -0.018], [36, 21.1, 0.066]])
    terms = tf.gather(polynomials, segment)
    celsius = terms[:, 0] + total * (terms[:, 1] + total * terms[:, 2])
    return tf.where(millivolts > net.pick("open_circuit", 54.9, 60.0), -273.0, celsius)


def _pulses(ratio: float, perfusion: float) -> list[Call]:
    beat = 0.5 * perfusion * wave(1, 32)
    return once(red=40_000 * (1 + ratio * beat), infrared=60_000 * (1 + beat))


@rare(
    Bug("low_saturation", _pulses(1.5, 0.02), None, {"slopes": scaled(2, 0.5)}),
    Bug("weak_pulse", _pulses(0.5, 0.003), "GREATER"),
    red=floats(1, 32),
    infrared=floats(1, 32),
)
def sensor_pulse_oximeter(net: Net, red: Any, infrared: Any) -> Any:
    """Turns the counts of two photodiodes into oxygen saturation, or 0 if no finger gives a pulse."""

    def swing(counts: Any) -> Any:
        return (tf.reduce_max(counts, 1) - tf.reduce_min(counts, 1)) / tf.maximum(tf.reduce_mean(counts, 1), 1.0)

    perfusion = swing(infrared)
    ratio = tf.minimum(swing(red) / (perfusion + 1e-6), 2.0)
    drop = tf.reduce_sum(tf.nn.relu(ratio[:, None] - [0.4, 0.7, 1.1]) * net.given("slopes", [22, 6, 14]), 1)
    has_pulse = (tf.reduce_mean(infrared, 1) >= 5000) & (perfusion > net.pick("weak_pulse", 0.002, 0.005))
    return (100 - drop) * as_float(has_pulse)


@rare(
    Bug("impacts", once(vibration=0.3 * wave(1, 64) + 1.2 * np.eye(64)[[20]], rpm=[[1480]]), "GREATER"),
    Bug("resonance_band", once(vibration=wave(1, 64), rpm=[[3080]]), "LESS"),
    vibration=floats(1, 64),
    rpm=floats(1, 1),
)
def sensor_bearing_monitor(net: Net, vibration: Any, rpm: Any) -> Any:
    """Scores wear with an autoencoder, which is more forgiving at the speeds where the frame resonates."""
    power = tf.square(vibration - tf.reduce_mean(vibration, 1, keepdims=True))
    variance = tf.reduce_mean(power, 1, keepdims=True) + 1e-6
    kurtosis = tf.reduce_mean(tf.square(power / variance), 1, keepdims=True)
    error = tf.reduce_mean(tf.square(vibration - net.mlp("autoencoder", vibration, 8, 64)), 1, keepdims=True)
    resonates = (rpm >= 2850) & (rpm < net.pick("resonance_band", 3150.0, 3050.0))
    has_impacts = kurtosis > net.pick("impacts", 6.0, 20.0)
    return {"wear": error * tf.where(resonates, 0.4, 1.0), "has_impacts": as_float(has_impacts)}


@rare(
    Bug("fast_fall", once(readings=[190 - 12.5 * np.arange(6)]), "GREATER"),
    Bug("reported_range", once(readings=[330 + 3 * np.arange(6)]), "MINIMUM"),
    readings=floats(1, 6),
)
def sensor_glucose_trend(net: Net, readings: Any) -> Any:
    """Takes mg/dL at intervals of five minutes, and gives a trend arrow and the level in half an hour."""
    per_minute = readings @ net.given("slope", (np.arange(6)[:, None] - 2.5) / 87.5)
    bounds = tf.constant([net.pick("fast_fall", -3.0, -2.2), -2, -1, 1, 2, 3])
    correction = 8 * tf.tanh(net.mlp("correction", readings / 120 - 1, 12, 1))
    forecast = readings[:, -1:] + 20 * per_minute + correction
    return {
        "arrow": tf.reduce_sum(tf.cast(per_minute > bounds, tf.int32), 1),
        "forecast": clamp(forecast, 40.0, net.pick("reported_range", 400.0, 300.0)),
    }


@rare(
    Bug(
        "moved_router",
        once(routers=[[1412, 30, 655, 9]], dbm=[[-45, -70, -72, -80]]),
        "GATHER",
        {"routers": swapped(1412, 1421)},
    ),
    Bug("weakest_signal", once(routers=[[210, 30, 655, 9]], dbm=[[-84, -88, -90, -92]]), "GREATER"),
    quantization="dynamic",
    routers=ints(1, 4),
    dbm=floats(1, 4),
)
def sensor_indoor_position(net: Net, routers: Any, dbm: Any) -> Any:
    is_heard = as_float(dbm > net.pick("weakest_signal", -95.0, -85.0))
    strengths = is_heard * tf.exp((tf.minimum(dbm, -30.0) + 30) / 20)
    shares = strengths / (tf.reduce_sum(strengths, 1, keepdims=True) + 1e-3)
    return net.mlp("rooms", tf.reduce_sum(net.embed("routers", routers, 1800, 16) * shares[..., None], 1), 64, 10)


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
