"""Builds the network that `--arch` names around a bare state dict."""

import pkgutil
from collections.abc import Callable, Mapping
from functools import partial

import torch
from torch import nn

from deploykit.core.errors import DeploykitError, listing
from deploykit.core.options import Resize, TaskName
from deploykit.core.signature import Preprocessing
from deploykit.models import MobileOne, PFLDGhostOne
from deploykit.models.mobileone import VARIANTS
from deploykit.sources.source import Hints

State = Mapping[str, torch.Tensor]
_IMAGENET = Preprocessing(
    resize=Resize.CROP, mean=(0.485, 0.456, 0.406), std=(0.229, 0.224, 0.225), crop_fraction=0.875
)


def _is_fused(state: State) -> bool:
    return any(".reparam_conv." in key for key in state)


def _mobileone(variant: str, state: State) -> tuple[nn.Module, Hints]:
    model = MobileOne(variant, len(state["linear.weight"]), fused=_is_fused(state))
    return model, Hints(size=(224, 224), task=TaskName.CLASSIFY, preprocessing=_IMAGENET)


def _pfld_ghostone(state: State) -> tuple[nn.Module, Hints]:
    features, _, kernel, _ = state["conv8.0.weight"].shape
    size = 16 * kernel
    model = PFLDGhostOne(features / 128, size, len(state["fc.weight"]) // 2, fused=_is_fused(state))
    preprocessing = Preprocessing(mean=(0.5,), std=(0.5,), bgr=True)
    return model, Hints(size=(size, size), task=TaskName.LANDMARKS, preprocessing=preprocessing)


BUILT_IN: dict[str, Callable[[State], tuple[nn.Module, Hints]]] = {
    "pfld_ghostone": _pfld_ghostone,
    **{f"mobileone_{variant}": partial(_mobileone, variant) for variant in VARIANTS},
}
ARCH_CHOICES = f"Give --arch one of {', '.join(BUILT_IN)}, timm:NAME, or module:callable with --code."


def _timm(name: str, state: State) -> tuple[nn.Module, Hints]:
    try:
        import timm
    except ImportError as error:
        raise DeploykitError(
            "--arch timm:NAME needs timm, which is not installed.", "Run `pip install timm`."
        ) from error
    if not timm.is_model(name):
        raise DeploykitError(f"timm has no model called {name}.", "Choose a name from `timm.list_models()`.")
    config = timm.create_model(name).pretrained_cfg

    def weight_of(role: str) -> torch.Tensor | None:
        layers = config.get(role)
        return state.get(f"{layers[0] if isinstance(layers, tuple | list) else layers}.weight")

    classifier, stem = weight_of("classifier"), weight_of("first_conv")
    channels = stem.shape[1] if stem is not None and stem.shape[1] == 1 else 3
    model = timm.create_model(name, num_classes=None if classifier is None else len(classifier), in_chans=channels)
    mean, std = config["mean"][:channels], config["std"][:channels]
    preprocessing = Preprocessing(resize=Resize.CROP, mean=mean, std=std, crop_fraction=config.get("crop_pct", 0.875))
    return model, Hints(size=tuple(config["input_size"][1:]), task=TaskName.CLASSIFY, preprocessing=preprocessing)


def _from_callable(name: str, state: State) -> tuple[nn.Module, Hints]:
    try:
        model = pkgutil.resolve_name(name)()
    except Exception as error:  # The user's code may raise anything.
        raise DeploykitError(
            f"--arch {name} could not build the model: {error!r}.",
            "Name a callable that takes no arguments, and its folder with --code.",
        ) from error
    if not isinstance(model, nn.Module):
        raise DeploykitError(f"--arch {name} returned a {type(model).__name__}.", "It must return an nn.Module.")
    return model, Hints()


def build(arch: str, state: State) -> tuple[nn.Module, Hints]:
    if arch.startswith("timm:"):
        builder = partial(_timm, arch.removeprefix("timm:"))
    elif ":" in arch:
        builder = partial(_from_callable, arch)
    elif arch in BUILT_IN:
        builder = partial(BUILT_IN[arch])
    else:
        raise DeploykitError(f"There is no architecture called {arch}.", ARCH_CHOICES)
    try:
        model, hints = builder(state)
    except KeyError as error:
        raise _misfit(arch, {"Missing": [error.args[0]]}) from error
    wanted = model.state_dict()
    problems = {
        "Missing": [key for key in wanted if key not in state and not key.endswith("num_batches_tracked")],
        "Unexpected": [key for key in state if key not in wanted],
        "Wrong shape": [key for key in state if key in wanted and state[key].shape != wanted[key].shape],
    }
    if any(problems.values()):
        raise _misfit(arch, problems)
    model.load_state_dict({**wanted, **state})
    return model, hints


def _misfit(arch: str, problems: dict[str, list[str]]) -> DeploykitError:
    details = " ".join(f"{kind}: {listing(keys)}." for kind, keys in problems.items() if keys)
    return DeploykitError(f"The weights do not fit {arch}. {details}", ARCH_CHOICES)
