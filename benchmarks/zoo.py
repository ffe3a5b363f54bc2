"""Architectures from timm and torchvision, with random weights, exported in FP32 for the default target"""

import timm
import torch
import torchvision
from torch import nn
from torch.nn import functional

import deploykit
from benchmarks.common import WORK, record

FROM_TIMM = """
    convnext_atto edgenext_xx_small efficientnet_b0 efficientvit_b0 fasternet_t1 fastvit_t8 ghostnetv2_100
    inception_next_atto lcnet_050 levit_128s mobilenetv3_small_100 mobileone_s1 mobilevit_xxs regnetx_002
    repghostnet_050 repvgg_a0 repvit_m0_9 starnet_s1 vit_tiny_patch16_224
"""
FROM_TORCHVISION = "mobilenet_v2 resnet18 shufflenet_v2_x0_5 squeezenet1_1"


def _settled(model):
    """With BatchNorm statistics that describe its inputs, as training leaves them."""
    for module in model.modules():
        if isinstance(module, nn.modules.batchnorm._BatchNorm):
            module.momentum = None
            module.reset_running_stats()
            nn.init.uniform_(module.weight, 0.3, 0.8)
            nn.init.normal_(module.bias, std=0.2)
    with torch.no_grad():
        model.train()(functional.interpolate(torch.rand(16, 3, 12, 12), 224, mode="bilinear"))
    return model.eval()


def _merged_by_timm(model):
    if not any(
        hasattr(each, method) for each in model.modules() for method in ("fuse", "reparameterize", "switch_to_deploy")
    ):
        return None
    return sum(isinstance(each, nn.Conv2d) for each in timm.utils.reparameterize_model(model).modules())


def measure():
    for name in (*FROM_TIMM.split(), *FROM_TORCHVISION.split()):
        torch.manual_seed(0)
        arch = f"timm:{name}" if name in FROM_TIMM.split() else f"torchvision.models:{name}"
        model = _settled(timm.create_model(name) if arch.startswith("timm") else torchvision.models.get_model(name))
        torch.save(model.state_dict(), WORK / "zoo.pt")
        result = deploykit.export(
            WORK / "zoo.pt", arch=arch, imgsz=224, mean=0, std=1, precision="fp32", output=WORK / "zoo"
        )
        record(f"{name}: failed checks", sum(not check.passed for check in result.parity.checks), at_most=0)
        if (merged := _merged_by_timm(model)) is not None:
            record("  convolutions, against timm's own merge", result.after.convolutions, at_most=merged)
