"""Torch-Pruning on yolo11n_partial, in a process of its own: `torch_pruning_peer.py SOURCE OUTPUT DATA SHARE SECONDS`.

It follows that library's own recipe: prune by group magnitude to SHARE of the multiply-adds, and fine-tune with the
model's training code, on the labels, until SECONDS have passed in all.
"""

import shutil
import sys
import time
from pathlib import Path

import torch
import torch_pruning as tp
from ultralytics import YOLO
from ultralytics.models.yolo.detect import DetectionTrainer

SIZE = 256


def fixed_layers(model):
    """The layers whose widths are written into some forward, which Torch-Pruning cannot change."""
    for module in model.modules():
        kind = type(module).__name__
        if kind == "BottleNeckPartial":
            yield from (module.cv1, module.cv2, module.bn)
        elif kind in ("C3k2", "C2PSA"):
            yield module.cv1
        elif kind in ("Attention", "DFL"):
            yield module
        elif kind == "Detect":
            yield from (branch[-1] for branch in (*module.cv2, *module.cv3))


def prune(model, share):
    example = torch.rand(1, 3, SIZE, SIZE)
    pruner = tp.pruner.BasePruner(
        model.eval().requires_grad_(),
        example,
        importance=tp.importance.GroupMagnitudeImportance(p=2),
        pruning_ratio=0.9,
        iterative_steps=45,
        round_to=16,
        ignored_layers=list(fixed_layers(model)),
        output_transform=lambda outputs: outputs[0],
    )
    work, _ = tp.utils.count_ops_and_params(model, example)
    for _ in range(pruner.iterative_steps):
        pruner.step()
        if tp.utils.count_ops_and_params(model, example)[0] <= share * work:
            break


def main(source, output, data, share, seconds):
    deadline = time.monotonic() + float(seconds)
    model = YOLO(source).model.float()
    prune(model, float(share))
    settings = {"model": source, "data": data, "imgsz": SIZE, "project": Path(output).with_suffix(""), "exist_ok": True}
    # A short run needs a step on every batch, and has no time for a warm-up or for mosaics.
    settings |= {"batch": 8, "nbs": 8, "optimizer": "AdamW", "lr0": 0.002, "warmup_epochs": 0, "mosaic": 0}
    settings |= {"time": (deadline - time.monotonic()) / 3600, "val": False, "plots": False, "amp": False}
    trainer = DetectionTrainer(overrides=settings)
    trainer.model = model
    trainer.train()
    shutil.move(YOLO(trainer.last).export(format="onnx", imgsz=SIZE), output)


if __name__ == "__main__":
    main(*sys.argv[1:])
