"""What each precision's name means."""

from dataclasses import dataclass, replace


@dataclass(frozen=True, kw_only=True)
class PrecisionSpec:
    half_type: str | None = None  # a torch dtype
    tf32: bool = False
    loss_scale: str | float | None = None  # the default; None where the loss is never scaled
    casts_model: bool = False  # else autocast casts each operation's operands
    master_weights: bool = False
    counterpart: str | None = None  # for Apex's levels: the precision that does the same in plain PyTorch


PRECISIONS = {
    "fp32": PrecisionSpec(),
    "tf32": PrecisionSpec(tf32=True),
    "amp-fp16": PrecisionSpec(half_type="float16", loss_scale="dynamic"),
    "amp-bf16": PrecisionSpec(half_type="bfloat16"),
    "bf16": PrecisionSpec(half_type="bfloat16", casts_model=True),
    "amp-o2": PrecisionSpec(half_type="float16", loss_scale="dynamic", casts_model=True, master_weights=True),
    "amp-o3": PrecisionSpec(half_type="float16", casts_model=True),
}
PRECISIONS |= {
    f"apex-o{level}": replace(PRECISIONS[name], counterpart=name, loss_scale=PRECISIONS[name].loss_scale or 1.0)
    for level, name in enumerate(("fp32", "amp-fp16", "amp-o2", "amp-o3"))
}

BY_TYPE_OF_WEIGHTS = {"bfloat16": "bf16", "float16": "amp-o3"}  # for a model that comes in a half type
AMP_BY_DEVICE_TYPE = {"cuda": "amp-fp16", "cpu": "amp-bf16"}
