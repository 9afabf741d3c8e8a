"""The precisions, apart from the manifest so that the command line can list them without loading pydantic."""

from typing import Literal, get_args

Precision = Literal["fp32", "bf16", "fp16", "int8"]
PrecisionChoice = Literal["auto", Precision]
PRECISION_CHOICES: tuple[PrecisionChoice, ...] = get_args(PrecisionChoice)
