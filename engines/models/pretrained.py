"""timm's pretrained networks, which are fetched once."""

import logging
from typing import Any

from torch import nn

log = logging.getLogger(__name__)


def origin(name: str) -> str:
    """A few, Xception's among them, are on GitHub and not on Hugging Face."""
    import timm

    if repository := timm.get_pretrained_cfg_value(name, "hf_hub_id"):
        return f"https://huggingface.co/{repository}"
    return timm.get_pretrained_cfg_value(name, "url")


def from_the_hub(name: str, **options: Any) -> nn.Module:
    """Left to itself, timm asks Hugging Face for a newer file at every load, and offline waits for it."""
    import timm
    from huggingface_hub import try_to_load_from_cache
    from safetensors.torch import load_file

    repository = timm.get_pretrained_cfg_value(name, "hf_hub_id")
    if repository and isinstance(cached := try_to_load_from_cache(repository, "model.safetensors"), str):
        options["pretrained_cfg_overlay"] = {"state_dict": load_file(cached)}
    else:
        log.info("The weights of %s come from %s", name, origin(name))
    return timm.create_model(name, pretrained=True, **options)
