"""Every threshold of a verdict, with its reason. docs/tolerances.md, audit.md and inputs.md say how each is used."""

# The ranges of synthetic samples

# Outputs that move by less than this share of themselves show little, and another range is tried.
ENOUGH_VARIATION = 0.01
# It must move them this many times as far.
CLEARLY_MORE = 10
# A front shrinks its input at least this much, or else it moves a positive one to zero. Any other is arithmetic.
LEAST_SHRINKING = 4
# A file that covers less than this share of a front's range was calibrated on the front's results by mistake.
NARROWEST_CALIBRATION = 1 / 32

# Floats

# Sound conversions stay under 2e-5 of an output's scale, and one weight tensor that is off by 1% does not.
RELATIVE_TOLERANCE = 1e-4
# Four units in the last place: these types cannot resolve the usual tolerance.
COARSE_TOLERANCES = {"float16": 2.0**-8, "bfloat16": 2.0**-5}
# A small value is held to this many times its own size, since it inherits some round-off from larger neighbours.
OWN_SIZE_SLACK = 4
# Kernels that approximate a function are exact to a few units in the last place of 1, also where it crosses zero. So no
# value is held to less than this share of 1, or of its output's scale if that is smaller.
SMALLEST_SHARE = 2e-3
# With fewer values other than zero, a place or a slice may be small by chance.
FEWEST_VALUES = 6
# Logits are banned by adding -1e4, -1e9 or the lowest float. Such a mask is no part of the scale.
MASK_MAGNITUDE = 9.9e3
# What survives beside a mask is at least this many times smaller than it, and no more than that smaller than 1.
MASK_GAP = 100

# The reference's own noise

# Inputs and weights move by up to this share: 16 units in the last place, which covers the round-off of a long sum.
PERTURBATION = 2.0**-19
# The root of a difference that cancels is other than zero in one draw in seven. This many miss one such in a billion.
MOST_DRAWS = 128
# Two sound implementations can each be off by the measured noise, in opposite directions.
NOISE_ALLOWANCE = 2
# On the all-zero sample, a kernel's long sum of equal values is off by this many times what that nudge does.
LONG_SUM = 64
# And a wrong floor under a logarithm by more than this share.
MOST_ZERO_SHARE = 0.05
# Values are drowned if their tolerated errors leave less than this SQNR. Correct conversions of a log-mel front end
# and of (x + 1e4) - 1e4 keep about 40 dB or more, chaotic ones have 0 dB, and a gain that is off by 5% gives 26 dB.
DROWNED_DB = 30.0
# A sample is lost if more than this share of its values are drowned. A correct (1 - tanh(8x)) * exp(16x) has 38%.
DROWNED_VALUES = 0.5
# Or if this share of them lie where the sample before had its own, as in one chaotic column.
SAME_ELEMENTS = 0.75
# Unless they are this far below the whole output. The zeros of a distance matrix are all round-off, at 72 dB.
NEGLIGIBLE_DB = 60.0
# Near ties flip a whole sample now and then. With more than this share of samples lost, the output was not compared.
DROWNED_SAMPLES = 0.25

# Two runs of the reference on one sample

# Threads change a float by less than its tolerance, except where a difference cancels. So an output is random if this
# share of its values change by more, or if the RMS of the change is this share of its size.
RERUN_SHARE = 0.25
RERUN_ERROR = 2e-3
# Round-off flips fewer than this share of indices. It may move any integer by 1 in an output of this size.
RERUN_FLIPS = 0.01
FINE_INTEGERS = 100

# The audit

# Half a step, and a little for a quantizer that divides by a scale before it rounds that to float32.
CONSTANT_LSB = 0.51
# An int32 bias has finer steps than float32, so a constant may be off by four units in its last place too.
CONSTANT_ROUND_OFF = 2.0**-21
# A kernel rounds its result, and may round once before: to apply its multiplier, or to look a value up.
KERNEL_LSB = 1.01

# The quality of a quantized output

# Sound conversions of ResNet-18, MobileNetV2 and MiniLM lie above these, and ruined ones near 0 dB.
FLOORS_DB = {"float16": 35.0} | dict.fromkeys(("dynamic", "int8", "int16x8"), 15.0)
# An unmeasured output passes on its audit. Without one it needs this much: an error of half its signal gives 6 dB.
LEAST_UNAUDITED_DB = 9.0
# A part of the samples or of the values is judged too, and a sound one can be this much noisier than the whole.
PART_SLACK_DB = 6.0
# Hard inputs lie far from what a model is made for.
HARD_INPUT_SLACK_DB = 10.0
# One sample is judged by itself only if it is all noise.
RUINED_DB = 1.0
# A part with fewer values can be bad by chance.
FEWEST_VALUES_IN_PART = 64
# A slice this much smaller than the largest has lost four bits to it, and is a part of its own.
SMALL_SHARE = 1 / 16
# One below this share may be nothing but the round-off of a cancellation.
DUST_SHARE = 1e-5
# Along a longer axis the slices are of one kind, and some are small by chance. They count together, if there are as
# many as one in this many.
SHORT_AXIS = 32
# A sound quantized model picks another index in 2% to 20% of places. One that agrees in fewer than this share of the
# places off the background, or disagrees in about twice this share of all, is no better than a guess.
QUANTIZED_DISAGREEMENT = 0.25
# How far each figure may fall below its baseline. A scale that is off by a tenth costs about 1 dB.
BASELINE_MARGINS = {"sqnr_db": 0.5, "agreement": 0.02}
# The same, for a baseline that an earlier release recorded on other synthetic samples. The change of samples alone
# lowered 5 of 108 SQNRs of the benchmark's correct models by more than this.
OTHER_SAMPLES_MARGINS = {"sqnr_db": 3.0, "agreement": 0.1}
# An accuracy may fall below its baseline by this many samples' worth: another CPU may break a near tie the other way.
BASELINE_SAMPLES = 1.5
# A tensor within this factor of the largest float16 gets a warning: inputs twice as large may square to past it.
FLOAT16_HEADROOM = 4

# Op tests

# A quantized case is a few ops, each of which may be off by a step.
CASE_STEPS = 3
# The share of an output's span that rounding may cost. 8-bit weights cost about 0.3%, and 8-bit inputs as much again.
CASE_SHARES = {"int8": CASE_STEPS / 255, "int16x8": 0.002, "8-bit weights": 0.01, "dynamic": 0.02, "float16": 0.002}
# Some kernels fix their output's scale, so a model's own step counts too; but a wrong scale must not excuse itself.
COARSEST_STEP = 1 / 16
# With fewer values, a wrong distribution cannot be told from a right one.
FEWEST_RANDOM_VALUES = 2000
# A sound generator fails one check in this many.
FALSE_ALARM_ODDS = 1e9
