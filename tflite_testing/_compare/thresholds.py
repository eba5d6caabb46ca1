"""Every number that a verdict depends on, each with its reason. docs/tolerances.md says how they are used."""

# Floats

# Sound conversions stay under 2e-5 of an output's scale, and one weight tensor that is off by 1% does not.
RELATIVE_TOLERANCE = 1e-4
# Two sound implementations can each be off by the measured noise, in opposite directions.
NOISE_ALLOWANCE = 2

# The audit

# Half a step, and a little for a quantizer that divides by a scale before it rounds that to float32.
CONSTANT_STEPS = 0.51
# A kernel rounds its result, and may round once before: to apply its multiplier, or to look a value up.
KERNEL_STEPS = 1.01
