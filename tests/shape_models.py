"""One tiny network that has learned every task on `shapes.py`, and heads that give its findings in each layout."""

import numpy as np
import shapes
import torch
from torch import nn
from torch.nn import functional

from deploykit.core.signature import Preprocessing, TensorSpec
from deploykit.data.preprocess import to_input

SIZE, STRIDE = shapes.WIDTH, 8
_CELLS = SIZE // STRIDE
_CENTRES = torch.stack(torch.meshgrid(*[(torch.arange(_CELLS) + 0.5) * STRIDE] * 2, indexing="xy")).flatten(1)
_UNIT = 16  # The network gives lengths in units of this many pixels.
_WIDTHS = {"logits": 2, "box": 4, "oriented": 4, "angle": 1, "keypoints": 2 * shapes.KEYPOINTS}


def _layer(inputs, outputs, stride=1):
    return nn.Sequential(nn.Conv2d(inputs, outputs, 3, stride, 1, bias=False), nn.BatchNorm2d(outputs), nn.ReLU())


class Backbone(nn.Module):
    def __init__(self):
        super().__init__()
        self.fine = nn.Sequential(_layer(3, 8, 2), _layer(8, 16, 2))
        self.coarse = nn.Sequential(_layer(16, 32, 2), _layer(32, 32), _layer(32, 32))
        self.cells = nn.Conv2d(32, sum(_WIDTHS.values()), 1)
        self.pixels = nn.Conv2d(16, 3, 3, padding=1)
        nn.init.constant_(self.cells.bias[:2], -4)

    def forward(self, images):
        """Returns the fields of each cell as batch, numbers and cells, and a map of logits at a quarter of the size."""
        fine = self.fine(images)
        fields = dict(zip(_WIDTHS, self.cells(self.coarse(fine)).flatten(2).split([*_WIDTHS.values()], 1), strict=True))
        for name in ("box", "oriented"):
            offset, size = fields[name].split(2, 1)
            fields[name] = torch.cat([_CENTRES + _UNIT * offset, _UNIT * functional.softplus(size + 1)], 1)
        fields["keypoints"] = _CENTRES.repeat(shapes.KEYPOINTS, 1) + _UNIT * fields["keypoints"]
        return fields, self.pixels(fine)


def as_input(scenes):
    spec = TensorSpec(name="images", shape=(1, 3, SIZE, SIZE))
    return to_input([scene.pixels for scene in scenes], spec, Preprocessing(resize="letterbox"))[0]


def _targets(scenes):
    """Each shape is taught to the cells that lie around its centre."""
    targets = {name: torch.zeros(len(scenes), width, _CELLS**2) for name, width in _WIDTHS.items()}
    for index, scene in enumerate(scenes):
        for shape in scene.shapes:
            top_left, bottom_right = shape.box.reshape(2, 2)
            values = {
                "logits": np.eye(2)[shape.label],
                "box": np.r_[(top_left + bottom_right) / 2, bottom_right - top_left],
                "oriented": np.r_[shape.centre, shape.size],
                "angle": [shape.angle],
                "keypoints": shape.keypoints.ravel(),
            }
            is_near = (_CENTRES - torch.tensor(shape.centre)[:, None]).abs().amax(0) < STRIDE
            for name, value in values.items():
                targets[name][index][:, is_near] = torch.tensor(value).float()[:, None]
    return targets


def trained(steps=400):
    torch.manual_seed(0)
    torch.set_num_threads(1)  # Threads that share a core with another test spin.
    scenes = list(shapes.scenes(512, seed=0, height=SIZE))
    images, targets = torch.from_numpy(as_input(scenes)), _targets(scenes)
    classes = torch.from_numpy(np.array([scene.classes[2::4, 2::4] for scene in scenes])).long()
    network = Backbone().to(memory_format=torch.channels_last)
    optimizer = torch.optim.AdamW(network.parameters())
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.02, total_steps=steps)
    for rows in torch.randint(len(scenes), (steps, 8)):
        fields, pixels = network(images[rows])
        wanted = {name: values[rows] for name, values in targets.items()}
        is_taught = wanted["logits"].amax(1, keepdim=True)
        loss = 10 * functional.binary_cross_entropy_with_logits(fields["logits"], wanted["logits"])
        loss += functional.cross_entropy(pixels, classes[rows])
        for name, unit in {"box": _UNIT, "oriented": _UNIT, "angle": 2, "keypoints": 2 * _UNIT}.items():
            loss += ((fields[name] - wanted[name]).abs() * is_taught).sum() / is_taught.sum() / unit
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        schedule.step()
    return network.to(memory_format=torch.contiguous_format).eval()


class Yolo(nn.Module):
    """It has the outputs of one of Ultralytics' tasks. `fault` harms the masks, keypoints or angles, and no box."""

    def __init__(self, backbone, task, fault=0.0):
        super().__init__()
        self.backbone, self.task, self.fault = backbone, task, fault
        self.names = ["ground", *shapes.NAMES] if task == "semantic" else list(shapes.NAMES)
        if task == "pose":
            self.kpt_shape = [shapes.KEYPOINTS, 3]

    def forward(self, images):
        fields, pixels = self.backbone(images)
        scores = fields["logits"].sigmoid()
        if self.task == "semantic":
            return pixels + torch.tensor([0, 0, -self.fault])[:, None, None]
        if self.task == "obb":
            return torch.cat([fields["oriented"], scores, fields["angle"] + self.fault], 1)
        if self.task == "pose":
            points = fields["keypoints"].unflatten(1, (-1, 2)) + self.fault
            visibilities = scores.amax(1, keepdim=True)[:, None].expand(-1, shapes.KEYPOINTS, -1, -1)
            return torch.cat([fields["box"], scores, torch.cat([points, visibilities], 2).flatten(1, 2)], 1)
        if self.task == "segment":  # A mask is its own class's map, against the background's.
            return torch.cat([fields["box"], scores, scores], 1), pixels[:, 1:] - pixels[:, :1] - self.fault
        return torch.cat([fields["box"], scores], 1)


class OtherDetector(nn.Module):
    """It gives the same boxes and scores as `Yolo` does, in the layout that `layout` names."""

    def __init__(self, backbone, layout):
        super().__init__()
        self.backbone, self.layout = backbone, layout

    def forward(self, images):
        fields, _ = self.backbone(images / 255 if "yolox" in self.layout else images)
        boxes, logits = fields["box"].transpose(1, 2), fields["logits"].transpose(1, 2)
        centres, sizes = boxes.split(2, 2)
        corners = torch.cat([centres - sizes / 2, centres + sizes / 2], 2)
        with_background = torch.cat([torch.zeros_like(logits[..., :1]), logits], 2)
        scores, labels = logits.sigmoid().max(2)
        if self.layout == "ssd":
            return with_background.softmax(2), corners / SIZE
        if self.layout == "background last":
            return boxes / SIZE, with_background.roll(-1, 2)
        if self.layout == "sigmoid logits":
            return logits, boxes
        if self.layout == "corner and size":
            top_left, bottom_right = corners.clamp(0, SIZE).split(2, 2)
            return torch.cat([top_left, bottom_right - top_left], 2), logits.sigmoid()
        if self.layout == "unsorted rows":
            return torch.cat([corners, scores[..., None], labels[..., None].float()], 2)
        if self.layout == "three outputs":
            return labels, corners, scores
        return self._pyramid(boxes, logits)

    def _pyramid(self, boxes, logits):
        """Adds a second level, which finds nothing."""
        objectness = logits.amax(2, keepdim=True).sigmoid()
        scores = logits.sigmoid() if self.layout == "transposed" else torch.cat([objectness, logits.softmax(2)], 2)
        if self.layout == "raw yolox":
            boxes = torch.cat([(boxes[..., :2] - _CENTRES.T) / STRIDE + 0.5, (boxes[..., 2:] / STRIDE).log()], 2)
        cells = torch.cat([boxes, scores], 2)
        nothing = cells[:, : _CELLS**2 // 4] * torch.tensor([1] * 4 + [0] * scores.shape[2])
        return torch.cat([cells, nothing], 1)
