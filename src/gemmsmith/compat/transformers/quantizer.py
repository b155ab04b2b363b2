"""`GemmsmithConfig`, and the quantiser through which Transformers' loader hands us the weights of a `Plan`.

The loader builds the model, places it and loads every plain tensor. It casts what it reads, in ways that differ between
its versions, so we read our weights from the files ourselves, one at a time, when it comes to their keys.
"""

import re
from collections.abc import Iterable, Sequence
from typing import Any

from torch import Tensor
from transformers.core_model_loading import Concatenate, WeightConverter, WeightRenaming
from transformers.integrations.accelerate import get_device
from transformers.quantizers import HfQuantizer, register_quantization_config, register_quantizer
from transformers.utils.quantization_config import QuantizationConfigMixin

from gemmsmith import QuantizedTensor
from gemmsmith.compat.transformers.checkpoints.files import Checkpoint
from gemmsmith.compat.transformers.checkpoints.plan import Plan
from gemmsmith.compat.transformers.converters import head_and_routers
from gemmsmith.compat.transformers.layouts import layout_of
from gemmsmith.compat.transformers.layouts.compressed import OURS
from gemmsmith.compat.transformers.saving import prepare_for_saving
from gemmsmith.formats.table import format_named
from gemmsmith.nn.mlp import share_input_scales
from gemmsmith.nn.state import PARTS


@register_quantization_config(OURS)
class GemmsmithConfig(QuantizationConfigMixin):  # type: ignore[misc]
    """As a `quantization_config`, it makes Transformers quantise a plain checkpoint as it loads, and convert the model.

    The formats are those of `convert`. `ignore` holds glob patterns over layer names, and None means the output head
    and the routers.

    >>> GemmsmithConfig("int4", ignore=["lm_head", "*.down_proj"]).format
    'int4'
    """

    def __init__(
        self,
        format: str | None,
        activation_format: str | None = None,
        ignore: Iterable[str] | None = None,
        *,
        quant_method: str = OURS,
        stored: dict[str, Any] | None = None,
    ) -> None:
        """The last two keywords are not for users. `stored` is the `quantization_config` of a quantised checkpoint."""
        for name, given in (("format", format), ("activation_format", activation_format)):
            if given is not None:
                format_named(given, name)
        patterns = list(ignore) if isinstance(ignore, Iterable) and not isinstance(ignore, str) else ignore
        if patterns is not None and not (isinstance(patterns, list) and all(isinstance(one, str) for one in patterns)):
            raise TypeError(f"ignore must be a list of glob patterns, not {ignore!r}")
        if stored is not None:
            layout_of(stored)
        self.quant_method, self.stored = quant_method, stored
        self.format, self.activation_format, self.ignore = format, activation_format, patterns


@register_quantizer(OURS)
class GemmsmithQuantizer(HfQuantizer):  # type: ignore[misc]
    is_trainable = is_compileable = True

    def __init__(self, quantization_config: GemmsmithConfig, **options: Any) -> None:
        # As for a plain checkpoint, Transformers then reads a tensor only when it is asked for.
        super().__init__(quantization_config, **options | {"pre_quantized": False})
        self._device_map: Any = None
        self._pending: tuple[Any, Sequence[str]] | None = None  # The model and the files, until there is a plan.

    def is_serializable(self) -> bool:
        return True

    def validate_environment(self, *args: Any, device_map: Any = None, **options: Any) -> None:
        """Transformers calls this again once it has worked out an automatic device map."""
        self._device_map = device_map

    def _process_model_before_weight_loading(self, model: Any, checkpoint_files: Any = None, **options: Any) -> None:
        if not checkpoint_files:
            raise ValueError("GemmsmithConfig reads a checkpoint's files; load a state_dict first, and call convert")
        if getattr(model.config, "distributed_config", None) is not None:
            raise ValueError("distributed_config and tp_plan would shard quantised weights; use a device_map")
        self._pending = model, checkpoint_files

    def update_weight_conversions(self, transforms: list[Any], *args: Any) -> list[Any]:
        """This is the first hook that knows how keys are renamed, and it comes before the device map."""
        if not self._pending:
            return transforms
        (model, files), config, self._pending = self._pending, self.quantization_config, None
        ignore = config.ignore
        if ignore is None and (config.format or config.activation_format):
            ignore = head_and_routers(model)
        elif ignore is None:
            ignore = (config.stored or {}).get(OURS, {}).get("ignore", [])
        layout = layout_of(config.stored) if config.stored is not None else None
        plan = Plan(model, Checkpoint(files), layout, transforms, config.format, config.activation_format, ignore)
        return [_Claim(plan), _Load(plan, self), *transforms]

    def device_for(self, name: str) -> Any:
        device = get_device(self._device_map, name) if self._device_map else "cpu"
        if device == "disk":
            raise ValueError(f"device_map puts {name} on the disk, and a quantised weight needs a GPU or the CPU")
        return device

    def _process_model_after_weight_loading(self, model: Any, **options: Any) -> Any:
        if not any(isinstance(weight, QuantizedTensor) for weight in model.parameters()):
            self.remove_quantization_config(model)  # It then trains and saves as any plain model does.
        share_input_scales(model)
        prepare_for_saving(model)
        return model


class _Unrecorded:
    """Transformers copies a transform for each weight, and keeps those that were used, to undo them when saving."""

    def __deepcopy__(self, memo: Any) -> Any:
        return self

    def was_used(self) -> bool:
        return False


class _Claim(_Unrecorded, WeightRenaming):  # type: ignore[misc]
    """Renames each key of the plan to a token that no other renaming changes."""

    def __init__(self, plan: Plan) -> None:
        super().__init__("<gemmsmith>", "<gemmsmith>")
        numbers = {name: number for number, name in enumerate(_targets(plan))}
        self._tokens = {key: f"<gemmsmith:{numbers[name]}>" for key, name in plan.targets.items()}

    def rename_source_key(self, key: str) -> tuple[str, str | None]:
        return self._tokens.get(key, key), None


class _Load(_Unrecorded, WeightConverter):  # type: ignore[misc]
    """Takes the tokens, and loads each weight in the loader's place."""

    def __init__(self, plan: Plan, quantizer: GemmsmithQuantizer) -> None:
        super().__init__("<gemmsmith>", "<gemmsmith>", [Concatenate()])  # It must have an operation, which never runs.
        self._plan, self._quantizer, self._targets = plan, quantizer, _targets(plan)

    def rename_source_key(self, key: str) -> tuple[str, str | None]:
        token = re.search(r"<gemmsmith:(\d+)>", key)
        return (self._targets[int(token[1])], self.source_patterns[0]) if token else (key, None)

    def add_tensor(self, target: str, *others: Any) -> None:
        """Leaves the tensor unread. The loader calls this for every key before it loads any."""
        self._quantizer.device_for(target)

    def convert(self, target: str, loading_info: Any = None, **others: Any) -> dict[str, Tensor]:
        for name in self._plan.names_loaded_with(target):
            weight: Any = self._plan.load(name, self._quantizer.device_for(name))
            weight._is_hf_initialized = True
            loading_info.missing_keys -= {name + suffix for suffix in PARTS}
        return {}


def _targets(plan: Plan) -> Sequence[str]:
    return list(dict.fromkeys(plan.targets.values()))
