"""Builds the network that `--arch` names around a bare state dict."""

import ast
import math
import pkgutil
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import product
from typing import Any, NamedTuple

import torch
from torch import nn

from deploykit.core.choices import Interpolation, Resize, TaskName
from deploykit.core.errors import DeploykitError, listing
from deploykit.core.optional import imported
from deploykit.core.signature import Preprocessing
from deploykit.models.mobileone import VARIANTS, MobileOne
from deploykit.models.pfld import PFLDGhostOne
from deploykit.sources.source import Hints, as_pair

StateDict = Mapping[str, torch.Tensor]
Builder = Callable[[StateDict], tuple[nn.Module, Hints]]
# At most this many prefixes are stripped from the keys. It is set by judgement: a Lightning module around DataParallel
# adds two, and each further try builds the networks again.
_MOST_WRAPPERS = 3
# The usual evaluation on ImageNet crops 224 pixels out of 256. It is also timm's default.
_IMAGENET_CROP_FRACTION = 0.875
_IMAGENET = Preprocessing(
    resize=Resize.CROP,
    mean=(0.485, 0.456, 0.406),
    std=(0.229, 0.224, 0.225),
    crop_fraction=_IMAGENET_CROP_FRACTION,
    interpolation=Interpolation.BILINEAR,
)
_TIMM_CROP_MODES = {"center": Resize.CROP, "squash": Resize.SQUASH}


def _is_fused(state: StateDict) -> bool:
    """Returns whether the MobileOne blocks were saved with their branches already merged."""
    return any(".reparam_conv." in key for key in state)


def _mobileone(variant: str, state: StateDict) -> tuple[nn.Module, Hints]:
    classes = len(state["linear.weight"])
    model = MobileOne(variant, classes, fused=_is_fused(state))
    return model, Hints(size=(224, 224), task=TaskName.CLASSIFY, preprocessing=_IMAGENET)


def _pfld_ghostone(state: StateDict) -> tuple[nn.Module, Hints]:
    # The last convolution has 128 channels at a width of 1, and its kernel covers the whole map at a stride of 16.
    channels, _, kernel_size, _ = state["conv8.0.weight"].shape
    width = channels / 128
    size = 16 * kernel_size
    landmarks = len(state["fc.weight"]) // 2
    model = PFLDGhostOne(width, size, landmarks, fused=_is_fused(state))
    preprocessing = Preprocessing(mean=(0.5,), std=(0.5,), bgr=True)
    return model, Hints(size=(size, size), task=TaskName.LANDMARKS, preprocessing=preprocessing)


BUILT_IN: dict[str, Builder] = {
    "pfld_ghostone": _pfld_ghostone,
    **{f"mobileone_{variant}": partial(_mobileone, variant) for variant in VARIANTS},
}
_ARCH_CHOICES = f"Give --arch one of {', '.join(BUILT_IN)}, timm:NAME, or module:callable with --code."


class _Call(NamedTuple):
    """What `--arch` names, and the arguments that follow it in brackets."""

    name: str
    arguments: list[Any]
    keywords: dict[str, Any]

    @classmethod
    def parse(cls, arch: str) -> "_Call":
        """Reads the arguments as Python literals. Nothing in them is run."""
        name, bracket, rest = arch.strip().partition("(")
        if not bracket:
            return cls(name, [], {})
        try:
            call = ast.parse(f"_({rest}", mode="eval").body
            if not (isinstance(call, ast.Call) and isinstance(call.func, ast.Name)):
                raise ValueError("more follows the closing bracket")
            keywords = {str(each.arg): ast.literal_eval(each.value) for each in call.keywords}
            return cls(name.strip(), [ast.literal_eval(each) for each in call.args], keywords)
        except (SyntaxError, ValueError, TypeError) as error:
            raise DeploykitError(
                f"The arguments in --arch {arch} cannot be read.",
                """Give only numbers, quoted text and lists, as in --arch "nets:Net(10, act='relu')".""",
            ) from error


def _timm(call: _Call, state: StateDict) -> tuple[nn.Module, Hints]:
    timm = imported("timm", "Run `pip install timm`.")
    name = call.name.removeprefix("timm:")
    if not timm.is_model(name):
        raise DeploykitError(f"timm has no model called {name}.", "Choose a name from `timm.list_models()`.")
    config = timm.create_model(name).pretrained_cfg

    def weight_of(role: str) -> torch.Tensor | None:
        layer = config.get(role)
        if isinstance(layer, tuple | list):
            layer = layer[0]
        return state.get(f"{layer}.weight")

    classifier = weight_of("classifier")
    classes = None if classifier is None else len(classifier)
    stem = weight_of("first_conv")
    is_grey = stem is not None and stem.shape[1] == 1
    channels = 1 if is_grey else 3
    # The weights come from the checkpoint, so nothing may be downloaded.
    keywords = {"num_classes": classes, "in_chans": channels} | call.keywords | {"pretrained": False}
    model = _built(call, lambda: timm.create_model(name, *call.arguments, **keywords))
    size = as_pair(call.keywords.get("img_size")) or tuple(config["input_size"][1:])
    return model, Hints(size=size, task=TaskName.CLASSIFY, preprocessing=_timm_preprocessing(config, channels))


def _timm_preprocessing(config: Mapping[str, Any], channels: int) -> Preprocessing | None:
    """Returns what timm evaluates the model with, or None for a way of resizing that deploykit does not have."""
    resize = _TIMM_CROP_MODES.get(config.get("crop_mode") or "center")
    interpolation = config.get("interpolation") or "bicubic"
    if resize is None or interpolation not in (Interpolation.BILINEAR, Interpolation.BICUBIC):
        return None
    return Preprocessing(
        resize=resize,
        mean=config["mean"][:channels],
        std=config["std"][:channels],
        crop_fraction=config.get("crop_pct") or _IMAGENET_CROP_FRACTION,
        interpolation=Interpolation(interpolation),
    )


def _from_callable(call: _Call, state: StateDict) -> tuple[nn.Module, Hints]:
    return _built(call, lambda: pkgutil.resolve_name(call.name)(*call.arguments, **call.keywords)), Hints()


def _built(call: _Call, construct: Callable[[], object]) -> nn.Module:
    try:
        model = construct()
    except Exception as error:  # The user's code may raise anything.
        raise DeploykitError(
            f"--arch {call.name} could not build the model: {error!r}.",
            f'Give any arguments as in --arch "{call.name}(num_classes=10)", and your own code with --code.',
        ) from error
    if not isinstance(model, nn.Module):
        raise DeploykitError(f"--arch {call.name} returned a {type(model).__name__}.", "It must return an nn.Module.")
    return model


def _builder(arch: str) -> Builder:
    call = _Call.parse(arch)
    if call.name.startswith("timm:"):
        return partial(_timm, call)
    if ":" in call.name:
        return partial(_from_callable, call)
    if call.name not in BUILT_IN:
        raise DeploykitError(f"There is no architecture called {call.name}.", _ARCH_CHOICES)
    if call.arguments or call.keywords:
        raise DeploykitError(f"--arch {call.name} takes no arguments, since the weights show its sizes.", "Drop them.")
    return BUILT_IN[call.name]


def _without_prefixes(saved: StateDict) -> Iterator[StateDict]:
    """Yields the state dict as it was saved, and then without each prefix that a wrapper may have added to its keys.

    DataParallel and Lightning add such prefixes. The one from torch.compile can lie at any depth, and always goes.
    """
    state = {key.replace("_orig_mod.", ""): value for key, value in saved.items()}
    for _ in range(_MOST_WRAPPERS + 1):
        yield state
        prefixes = Counter(key.partition(".")[0] for key in state)
        prefix, count = prefixes.most_common(1)[0]
        stripped = {key.removeprefix(f"{prefix}."): value for key, value in state.items()}
        is_on_most_keys = count > len(state) / 2
        keys_collide = len(stripped) < len(state)
        if not is_on_most_keys or keys_collide:
            return
        state = stripped


@dataclass(frozen=True)
class _Mismatch:
    """The keys in which a state dict differs from a network's own."""

    missing: list[str]
    unexpected: list[str] = field(default_factory=list)
    wrong_shape: list[str] = field(default_factory=list)
    was_built: bool = True  # This is false if the state dict did not even give the network's sizes.

    @classmethod
    def between(cls, state: StateDict, wanted: StateDict) -> "_Mismatch":
        return cls(
            missing=[key for key in wanted if key not in state and not key.endswith("num_batches_tracked")],
            unexpected=[key for key in state if key not in wanted],
            wrong_shape=[key for key in state if key in wanted and state[key].shape != wanted[key].shape],
        )

    @property
    def size(self) -> float:
        if not self.was_built:
            return math.inf
        return len(self.missing) + len(self.unexpected) + len(self.wrong_shape)

    def __str__(self) -> str:
        kinds = [("Missing", self.missing), ("Unexpected", self.unexpected), ("Wrong shape", self.wrong_shape)]
        return " ".join(f"{kind}: {listing(keys)}." for kind, keys in kinds if keys)


def build(arch: str | None, saved: StateDict) -> tuple[nn.Module, Hints]:
    """Builds the architecture, and loads the weights into it. They must fit key for key.

    With no `arch`, it builds whichever built-in architecture the keys fit.
    """
    names = [arch] if arch else list(BUILT_IN)
    mismatches = []
    for state, name in product(_without_prefixes(saved), names):
        try:
            model, hints = _builder(name)(state)
        except (KeyError, ValueError) as error:  # The tensors that show the sizes are absent, or are something else.
            mismatches.append(_Mismatch(missing=[str(error.args[0])], was_built=False))
            continue
        wanted = model.state_dict()
        mismatch = _Mismatch.between(state, wanted)
        if mismatch.size == 0:
            model.load_state_dict({**wanted, **state})
            if not arch:
                hints = replace(hints, notes=(f"The keys are those of --arch {name}.",))
            return model, hints
        mismatches.append(mismatch)
    if arch is None:
        raise DeploykitError("The file holds weights but no network, and they fit no built-in one.", _ARCH_CHOICES)
    closest = min(mismatches, key=lambda mismatch: mismatch.size)
    raise DeploykitError(f"The weights do not fit {arch}. {closest}", _ARCH_CHOICES)
