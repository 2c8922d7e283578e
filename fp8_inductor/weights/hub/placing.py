"""transformers' `device_map`, for a model whose sizes are known only once its layers are stored."""

from typing import Any

import torch

_STRATEGIES = ("auto", "balanced", "balanced_low_0", "sequential")


class Placement:
    def __init__(self, model: Any, device_map: Any, max_memory: Any, offload_folder: Any) -> None:
        self._model, self._folder = model, offload_folder
        if isinstance(device_map, str) and device_map in _STRATEGIES:
            from accelerate.utils import get_balanced_memory, infer_auto_device_map

            whole = {"no_split_module_classes": list(model._no_split_modules or ())}
            if device_map != "sequential":
                max_memory = get_balanced_memory(model, max_memory, low_zero=device_map == "balanced_low_0", **whole)
            device_map = infer_auto_device_map(model, max_memory, **whole)
        elif not isinstance(device_map, dict):
            device_map = {"": torch.get_default_device() if device_map is None else device_map}
        self._map: dict[str, Any] = device_map

    def device_of(self, key: str) -> torch.device:
        holders = [path for path in self._map if not path or f"{key}.".startswith(path + ".")]
        if not holders:
            raise ValueError(f"device_map gives no device for {key}")
        place = self._map[max(holders, key=len)]
        return torch.device("cpu" if place == "disk" else place)

    def finish(self) -> None:
        """Moves all that was not loaded straight to its device."""
        place, *others = set(self._map.values())
        if not others and place != "disk":
            self._model.to(place)
            return
        from accelerate import dispatch_model

        skip_keys = self._model._skip_keys_device_placement
        dispatch_model(self._model, self._map, offload_dir=self._folder, skip_keys=skip_keys)
