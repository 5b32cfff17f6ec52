"""The parameters that the model tasks share."""

from typing import Annotated, Any, Literal

from annotated_types import Ge, Le

from orchestrator.params import Batch, Context, Free, GivesUp, Model, Size, WeightsOf, When, WithRanks

from .studies.figquant_lora.figquant import Mode

DEFAULT_TOKENS = 512

ModelName = Annotated[str, Model()]
Weights = Annotated[Literal["pretrained", "random"] | None, WeightsOf("model")]
Dtype = Annotated[
    Literal["bfloat16", "float16", "float32"], GivesUp(dict.fromkeys(("bfloat16", "float16"), "32-bit weights"))
]
Quantization = Annotated[
    Literal["none", "int8", "nf4", "fp4", "figquant"],
    GivesUp(dict.fromkeys(("nf4", "int8", "fp4", "figquant"), "unquantised weights")),
]
FigquantMode = Annotated[Mode, When(quantization="figquant")]
# `all-linear` is the layers that bitsandbytes quantises: every linear one but the output head.
FigquantScope = Annotated[Literal["all-linear", "attention"], When(quantization="figquant")]
# For an architecture that has no sdpa, `sdpa` falls back with a warning, and `auto` without one.
Attention = Literal["sdpa", "eager", "flash_attention_2", "flash_attention_3", "flex_attention", "auto"]
Overrides = dict[str, Any] | None
Count = Annotated[int, Ge(1), Size()]
BatchSize = Annotated[Count, Batch()]
Tokens = Annotated[int, Ge(1), Size(), Context("model")]
# None is one image if the model takes any.
Images = Annotated[int | None, Ge(0), Size()]
ImageSize = Annotated[int | None, Ge(1)]
# None is 10 seconds, or the one length that the model takes.
AudioSeconds = Annotated[int | None, Ge(1), Size()]
# `auto` is the class that the config names, `lm` a language model, and `none` the backbone alone.
Head = Literal["auto", "lm", "none"]
# None reads the whole prompt at once.
PrefillChunk = Annotated[int | None, Ge(1)]
KvBits = Annotated[int, Ge(1), Le(4)]
_Parallel = Literal["ddp", "fsdp", "fsdp-no-reshard", "tp"] | None
TrainingParallel = Annotated[_Parallel, WithRanks("ddp"), Free("fsdp", "fsdp-no-reshard", "ddp")]
InferenceParallel = Annotated[_Parallel, WithRanks("tp"), Free("tp", "ddp")]
