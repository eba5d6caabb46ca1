"""Checks that a quantized model differs from its float model by rounding alone.

SQNR says whether the rounding is good enough, but not whether the model is correct: a kernel whose scales are off by 1%
costs no SQNR. The audit has four parts:

- Constants (`constants.py`): each is within half an LSB of the float model's. This finds a wrong weight, bias, scale or
  zero point.
- Graph structure (`wiring.py`): run in float with the float model's constants, the model passes the float tolerance.
  This finds a wrong op, option, operand or output, and state that leaks.
- Kernels (`kernels.py`): each op, as the device ran it, is within its rounding of the float op on the same inputs. This
  finds a wrong kernel, and scales that a kernel ignores.
- Lost signals (`lost_signal.py`): no op rounds away the whole variation of its input. This is a finding about quality
  and not a bug, so it leaves `AuditResult.passed` true.

`sampling.py` chooses the samples for each part.

Terms. One *LSB*, or quantization step, is the distance between two neighbouring values that a tensor can hold. The
*float model* is the source converted without quantization, or the `reference_tflite_model`. A *rounded* constant is
quantized, or stored in half precision. An *omission* is something that was not audited, with the reason.

Invariants. A part that cannot run is an omission, and never a finding. A failure counts only for the compared outputs
that its op can affect. An activation's range is never a bug, since any range gives a correct model; a bad range
shows in the SQNR or as a lost signal. A quantizer that changes weights on purpose, such as GPTQ or equalization, fails
the audit, unless the change is a Hadamard rotation.
"""
