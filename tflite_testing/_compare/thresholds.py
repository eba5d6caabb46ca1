"""The thresholds that decide whether an output passes, each with its reason."""

# The ranges of synthetic samples

# If the outputs vary by less than this fraction of their magnitude, the test shows little, so other ranges are tried.
ENOUGH_VARIATION = 0.01
# Another input range is used only if it makes the outputs vary this many times as much.
MIN_VARIATION_GAIN = 10
# Leading ops count as normalization if they scale the input down by this factor or more, or centre a positive input.
MIN_DOWNSCALING = 4
# A calibrated range under this fraction of the range that the model's preprocessing expects is a mistake: the model
# was calibrated on data that was preprocessed already.
NARROWEST_CALIBRATION = 1 / 32

# Float outputs

# The allowed error, as a fraction of the output's magnitude. Correct conversions stay under 2e-5, and a model with one
# weight tensor that is off by 1% does not.
RELATIVE_TOLERANCE = 1e-4
# A searched sample's inputs may be 30 times as large as normal ones, and so may its round-off. Its tolerance is this
# many times the usual one, which still catches an error of 1% in a rarely used weight.
SEARCHED_SLACK = 10
# These types cannot resolve the usual tolerance, so they get four units in the last place.
COARSE_TOLERANCES = {"float16": 2.0**-8, "bfloat16": 2.0**-5}
# A small element's tolerance is based on this many times its own magnitude, since it inherits some round-off from its
# larger neighbours.
OWN_SIZE_SLACK = 4
# Kernels that approximate a function are exact to a few units in the last place of 1, even where the function crosses
# zero. So no tolerance is based on less than this fraction of 1, or of the output's magnitude if that is smaller.
SMALLEST_SHARE = 2e-3
# With fewer nonzero values than this, an element or a slice may be small by chance.
MIN_NONZERO_VALUES = 6
# Logits are masked by adding -1e4, -1e9 or the lowest float. A mask does not count towards the output's magnitude.
MASK_MAGNITUDE = 9.9e3
# Such values count as masks only if the largest other value is this many times smaller, and is above 1 / MASK_GAP.
MASK_GAP = 100
# A filler, such as 9999 or 1e6 for "no match", is treated like a mask. It is one exact value, so it is recognized at
# this smaller magnitude and gap, if it is a round number or occurs this often.
FILLER_MAGNITUDE, FILLER_GAP, FILLER_REPEATS = 999, 10, 4

# The reference's numerical sensitivity

# Inputs and weights are perturbed by up to this fraction: 16 units in the last place, which covers the round-off of a
# long sum.
PERTURBATION = 2.0**-19
# The most perturbed runs for one sample. The square root of a difference that cancels is nonzero in only one run in
# seven, and this many runs miss such a value about once in a billion.
MAX_PERTURBED_RUNS = 128
# An error may be this many times the measured sensitivity: two correct implementations can each be off by that much,
# in opposite directions.
NOISE_ALLOWANCE = 2
# On the all-zero sample, a kernel's long sum of equal values can be off by this many times the perturbation's effect.
LONG_SUM_FACTOR = 64
# That allowance ends at this fraction of the output's magnitude, since a wrong epsilon under a logarithm costs more.
MAX_ALL_ZERO_SLACK = 0.05
# Values are "noise-dominated" if their tolerated errors leave less than this SQNR. Correct conversions of a log-mel
# spectrogram and of (x + 1e4) - 1e4 keep about 40 dB or more, chaotic models have 0 dB, and a 5% gain error has 26 dB.
NOISE_DOMINATED_DB = 30.0
# A sample is "lost" if more than this fraction of its values are noise-dominated. A correct conversion of
# (1 - tanh(8x)) * exp(16x) has 38%.
NOISE_DOMINATED_FRACTION = 0.5
# A sample is also lost if this fraction of its noise-dominated elements were noise-dominated in the last such sample
# too, as when one column is chaotic.
SAME_ELEMENTS_FRACTION = 0.75
# Errors this far below the whole output never lose a sample. The zeros of a distance matrix are round-off, at 72 dB.
NEGLIGIBLE_DB = 60.0
# Near ties flip a whole sample now and then. With more than this fraction of samples lost, the output is inconclusive.
MAX_LOST_SAMPLE_FRACTION = 0.25

# Whether the reference repeats itself on one sample

# Threads change a float by less than its tolerance, except where a difference cancels. So an output counts as random if
# RERUN_SHARE of its values change by more than that, or if the RMS of the change is RERUN_ERROR of its magnitude.
RERUN_SHARE = 0.25
RERUN_ERROR = 2e-3
# Round-off flips less than this fraction of the indices in an output.
RERUN_FLIPS = 0.01
# In an integer output of at least this magnitude, round-off may change any value by 1.
FINE_INTEGERS = 100

# The audit. One LSB is the distance between two neighbouring quantized values.

# A constant may be off by half an LSB, plus a little for a quantizer that divides by a scale before it rounds that
# scale to float32.
CONSTANT_LSB = 0.51
# An int32 bias is finer than float32, so a constant may also be off by four units in the last place of float32.
CONSTANT_ROUND_OFF = 2.0**-21
# A kernel rounds its result, and may round once before that: to apply its multiplier, or to look a value up.
KERNEL_LSB = 1.01
# An activation that is the same for every sample has lost its signal if, in float, an element typically varies by this
# fraction of the activation's range, which is four LSBs of int8, and by LOST_SIGNAL_SHARE of its own value.
LOST_SIGNAL_RANGE = 4 / 255
LOST_SIGNAL_SHARE = 0.1

# The quality of a quantized output

# The default minimum SQNR. Correct conversions of ResNet-18, MobileNetV2 and MiniLM lie above these, and badly degraded
# ones near 0 dB.
DEFAULT_MIN_SQNR_DB = {"float16": 35.0} | dict.fromkeys(("dynamic", "int8", "int16x8"), 15.0)
# An output with an inconclusive SQNR passes on its audit. Without an audit of the graph structure it needs this SQNR.
# For comparison, an error of half the signal gives 6 dB.
MIN_UNAUDITED_DB = 9.0
# Subsets of the samples and of the elements are checked too. In a correct model, one can be this much noisier than the
# whole output.
PART_SLACK_DB = 6.0
# Edge cases and the all-zero sample may be this far under the minimum, since they are far from what a model is for.
EDGE_CASE_SLACK_DB = 10.0
# A softmax is saturated if its largest probability averages more than this, as a trained classifier's does on synthetic
# inputs. Each near tie between two classes then costs several dB, so a correct int8 model can have under 7 dB. Its SQNR
# is inconclusive if it picks the reference's class in this fraction of the samples.
SATURATED_SOFTMAX = 0.9
# A single sample fails only under this SQNR, where it is all noise.
ALL_NOISE_DB = 1.0
# A subset with fewer values than this can be bad by chance.
MIN_VALUES_IN_PART = 64
# A slice under this fraction of the largest one has lost four bits to their shared scale, so it is checked separately.
SMALL_SHARE = 1 / 16
# A slice under this fraction may be nothing but the round-off of a cancellation, and is not checked separately.
ROUND_OFF_FRACTION = 1e-5
# Along an axis longer than this, the slices are of one kind, and some are small by chance. The small ones are then
# checked together, and only if at least one slice in this many is small.
SHORT_AXIS = 32
# The fraction of indices that may differ: a correct quantized model picks another index in 2% to 20% of the elements.
# A model is no better than a guess if it disagrees in about twice this fraction, or if it agrees in less than this
# fraction of the elements where the reference does not give its commonest answer.
QUANTIZED_DISAGREEMENT = 0.25
# Two rows of a top-k are the same row if their RMS difference is under this fraction of the spread between the rows.
SAME_ROW_DISTANCE = 0.25
# How far each figure may fall below its baseline. A scale that is off by a tenth costs about 1 dB.
BASELINE_MARGINS = {"sqnr_db": 0.5, "agreement": 0.02}
# The margins for a baseline that an earlier release recorded on other synthetic samples. The change of samples alone
# lowered 5 of the 108 SQNRs of the benchmark's correct models by more than this.
OTHER_SAMPLES_MARGINS = {"sqnr_db": 3.0, "agreement": 0.1}
# An accuracy may fall below its baseline by this many samples' worth: another CPU may break a near tie the other way.
BASELINE_SAMPLES = 1.5
# A tensor within this factor of the largest float16 gets a warning: inputs twice as large may overflow when squared.
FLOAT16_HEADROOM = 4

# Op tests

# The allowed error of a quantized case, in LSBs. A case has a few ops, and each may be off by one LSB.
CASE_STEPS = 3
# The fraction of an output's range that rounding may cost. 8-bit weights cost about 0.3%, and so do 8-bit inputs.
CASE_SHARES = {"int8": CASE_STEPS / 255, "int16x8": 0.002, "8-bit weights": 0.01, "dynamic": 0.02, "float16": 0.002}
# Some kernels fix their output's scale, so the model's own scale can widen the tolerance. It counts only up to this
# fraction of the output's range, or else a wrong scale would allow its own error.
COARSEST_STEP = 1 / 16
# With fewer values than this, a wrong random distribution cannot be told from the right one.
MIN_RANDOM_VALUES = 2000
# A correct random generator fails one check in this many.
FALSE_ALARM_ODDS = 1e9
