"""Re-parameterisable blocks and PConv spellings, written from their papers' descriptions."""

import torch
from torch import nn
from torch.nn import functional

C = 16


class Net(nn.Module):
    """A module whose forward is `function(self, x)`, with the other arguments as its parts."""

    def __init__(self, function, **parts):
        super().__init__()
        self.function = function
        for name, part in parts.items():
            setattr(self, name, part)

    def forward(self, x):
        return self.function(self, x)


def branches(*modules):
    return Net(lambda m, x: sum(branch(x) for branch in m.each), each=nn.ModuleList(modules))


def conv(kernel=3, inputs=C, outputs=C, *, padding=None, bias=False, dilation=1, **options):
    sides = kernel if isinstance(kernel, tuple) else (kernel, kernel)
    padding = tuple(side // 2 * dilation for side in sides) if padding is None else padding
    return nn.Conv2d(inputs, outputs, kernel, padding=padding, bias=bias, dilation=dilation, **options)


def bn(channels=C):
    return nn.BatchNorm2d(channels, eps=1e-3)


def cb(*arguments, **options):
    layer = conv(*arguments, **options)
    return nn.Sequential(layer, bn(layer.out_channels))


def dw(kernel=3, **options):
    return cb(kernel, groups=C, **options)


def seq(*modules):
    return nn.Sequential(*modules)


def per_channel(channels=C):
    return nn.Parameter(torch.rand(1, channels, 1, 1) + 0.5)


def with_border(x, fill):
    x = functional.pad(x, [1, 1, 1, 1])
    fill = fill.view(1, -1, 1, 1)
    x[:, :, :1, :] = fill
    x[:, :, -1:, :] = fill
    x[:, :, :, :1] = fill
    x[:, :, :, -1:] = fill
    return x


def bn_and_pad(error=0.0):
    def forward(m, x):
        shift = m.bn.bias - m.bn.running_mean * m.bn.weight / (m.bn.running_var + m.bn.eps).sqrt()
        return with_border(m.bn(x), shift.detach() + error)

    return Net(forward, bn=bn())


def diverse_branch(groups=1):
    return branches(
        cb(groups=groups),
        cb(1, groups=groups),
        seq(conv(1, groups=groups), bn_and_pad(), cb(padding=0, groups=groups)),
        seq(conv(1, groups=groups), bn_and_pad(), nn.AvgPool2d(3, 1), bn()),
    )


def edge_branch(stencil):
    def forward(m, x):
        kernel = m.scale.view(C, 1, 1, 1) * torch.tensor(stencil).float()
        return functional.conv2d(with_border(m.mix(x), m.mix.bias), kernel, m.offset.flatten(), groups=C)

    return Net(forward, mix=conv(1, bias=True), scale=per_channel(), offset=per_channel())


def edge_oriented():
    sobel, laplacian = [[1, 0, -1], [2, 0, -2], [1, 0, -1]], [[0, 1, 0], [1, -4, 1], [0, 1, 0]]
    expand = Net(
        lambda m, x: m.b(with_border(m.a(x), m.a.bias)),
        a=conv(1, C, 2 * C, bias=True),
        b=conv(3, 2 * C, padding=0, bias=True),
    )
    edges = map(edge_branch, (sobel, list(zip(*sobel, strict=True)), laplacian))
    return branches(conv(bias=True), expand, *edges, nn.Identity())


def detail_enhanced():
    def forward(m, x):
        taps = m.central.weight.flatten(2)
        central = torch.cat([taps[..., :4], taps[..., 4:5] - taps.sum(2, keepdim=True), taps[..., 5:]], 2)
        angular = m.angular.weight.flatten(2) - m.angular.weight.flatten(2)[..., [3, 0, 1, 6, 4, 2, 7, 8, 5]]
        column = m.horizontal.weight
        horizontal = torch.cat([column, torch.zeros_like(column), -column], 3)
        kernel = m.plain.weight + (central + angular).view(C, C, 3, 3) + horizontal + horizontal.transpose(2, 3)
        return functional.conv2d(x, kernel, m.plain.bias + m.central.bias, padding=1)

    return Net(forward, plain=conv(bias=True), central=conv(bias=True), angular=conv(), horizontal=conv((3, 1)))


def cropped(module, rows, columns):
    return Net(lambda m, x: m.inner(x[:, :, rows, columns]), inner=module)


def mobileone(kernel=3, *, identity=True, **options):
    extra = [cb(1, **options)] * (kernel > 1) + [bn()] * identity
    return branches(*(cb(kernel, **options) for _ in range(3)), *extra)


def ghostone():
    return Net(
        lambda m, x: torch.cat([u := m.primary(x).relu(), m.cheap(u).relu()], 1),
        primary=mobileone(1),
        cheap=mobileone(groups=C),
    )


def lcnet():
    affine = {"a": nn.Parameter(torch.tensor([1.3])), "c": nn.Parameter(torch.tensor([0.2]))}
    return Net(
        lambda m, x: m.next(m.a * functional.hardswish(m.a * m.mix(x) + m.c) + m.c),
        mix=mobileone(5, groups=C),
        next=mobileone(1),
        **affine,
    )


INNER, ALL = slice(1, -1), slice(None)
# Each block, and the operators that must be all that is left of it.
MERGING = {
    "RepVGG": (lambda: seq(branches(cb(), cb(1), bn()), nn.ReLU()), "Conv Relu"),
    "RepVGG, grouped": (lambda: branches(cb(groups=4), cb(1, groups=4), bn()), "Conv"),
    "RepVGG, strided": (lambda: branches(cb(stride=2), cb(1, stride=2)), "Conv"),
    "QARepVGG": (lambda: seq(branches(cb(), conv(1), nn.Identity()), bn()), "Conv"),
    "QARepVGG v2": (lambda: seq(branches(cb(), conv(1), nn.Identity(), nn.AvgPool2d(3, 1, 1)), bn()), "Conv"),
    "MobileOne, depthwise": (lambda: mobileone(groups=C), "Conv"),
    "MobileOne, pointwise": (lambda: mobileone(1), "Conv"),
    "MobileOne, strided": (lambda: mobileone(identity=False, stride=2), "Conv"),
    "GhostOne": (ghostone, "Conv Relu Conv Relu Concat"),
    "RepGhost": (lambda: seq(cb(1), nn.ReLU(), branches(dw(), bn(), nn.Identity())), "Conv Relu Conv"),
    "RepGhost, linear": (lambda: seq(cb(1), branches(dw(), bn())), "Conv Conv"),
    "DBB": (diverse_branch, "Conv"),
    "DBB, grouped": (lambda: diverse_branch(2), "Conv"),
    "ACNet": (lambda: branches(cb(), cb((3, 1)), cb((1, 3))), "Conv"),
    "ACNet, unpadded": (
        lambda: branches(
            cb(padding=0), cropped(cb((3, 1), padding=0), ALL, INNER), cropped(cb((1, 3), padding=0), INNER, ALL)
        ),
        "Conv",
    ),
    "RepLKNet": (
        lambda: Net(
            lambda m, x: x + m.inner(x), inner=seq(bn(), cb(1), nn.ReLU(), branches(dw(13), dw(5)), nn.ReLU(), cb(1))
        ),
        "Conv Relu Conv Relu Conv Add",
    ),
    "UniRepLKNet": (
        lambda: seq(branches(dw(13), *(dw(k, dilation=r) for k, r in ((5, 1), (7, 2), (3, 3), (3, 4), (3, 5)))), bn()),
        "Conv",
    ),
    "RepMixer": (
        lambda: Net(
            lambda m, x: x + m.scale * (m.mix(x) - m.norm(x)), mix=mobileone(groups=C), norm=bn(), scale=per_channel()
        ),
        "Conv",
    ),
    "RepViT, early": (lambda: branches(dw(), dw(1), nn.Identity()), "Conv"),
    "RepViT": (lambda: seq(branches(dw(), conv(1, groups=C, bias=True), nn.Identity()), bn()), "Conv"),
    "RepViT's heads": (
        lambda: Net(
            lambda m, x: m.heads(x.mean((2, 3))) / 2,
            heads=branches(*(seq(nn.BatchNorm1d(C), nn.Linear(C, 5)) for _ in range(2))),
        ),
        "ReduceMean Gemm",
    ),
    "YOLOv7 implicit": (
        lambda: Net(lambda m, x: m.m * m.conv(m.a + x), conv=conv(1, bias=True), a=per_channel(), m=per_channel()),
        "Conv",
    ),
    "RepConvN": (lambda: seq(branches(cb(), cb(1)), nn.SiLU()), "Conv Sigmoid Mul"),
    "RepVGGDW": (lambda: seq(branches(dw(7), dw(3)), nn.SiLU()), "Conv Sigmoid Mul"),
    "YOLO-NAS": (
        lambda: Net(
            lambda m, x: m.bn(m.a(x) + m.alpha * m.b(x) + x),
            a=cb(),
            b=conv(1, bias=True),
            bn=bn(),
            alpha=nn.Parameter(torch.tensor([0.7])),
        ),
        "Conv",
    ),
    "LCNetV3": (lcnet, "Conv HardSwish Conv"),
    "ECB": (edge_oriented, "Conv"),
    "DEConv": (detail_enhanced, "Conv"),
}

P = C // 4


def pconv(function, inner=None, part=P):
    return Net(function, conv=inner or conv(3, part, part))


def by_split(m, x):
    head, tail = x.split([P, C - P], 1)
    return torch.cat([m.conv(head), tail], 1)


def by_slices(m, x):
    part = next(layer for layer in m.modules() if isinstance(layer, nn.Conv2d)).in_channels
    return torch.cat([m.conv(x[:, :part]), x[:, part:]], 1)


def by_chunk(m, x):
    head, *rest = x.chunk(4, 1)
    return torch.cat([m.conv(head), *rest], 1)


def by_assignment(m, x):
    x = x.clone()
    x[:, :P] = m.conv(x[:, :P])
    return x


def in_place_with_residual(m, x):
    x[:, :P, :, :] = m.conv(x[:, :P, :, :])
    return x + x.relu()


def partial_bottleneck():
    return Net(lambda m, x: x + m.inner(x), inner=seq(pconv(by_slices), bn(), nn.SiLU(), cb(), nn.SiLU()))


def partial_stage():
    def forward(m, x):
        kept, worked = m.enter(x).chunk(2, 1)
        return m.leave(torch.cat([kept, worked, first := m.a(worked), m.b(first)], 1))

    return Net(
        forward,
        enter=seq(cb(1, C, 2 * C), nn.SiLU()),
        a=partial_bottleneck(),
        b=partial_bottleneck(),
        leave=cb(1, 4 * C),
    )


# Each spelling, and the channels that each of its PConvs convolves.
PCONVS = {
    "split": (lambda: pconv(by_split), [(0, P)]),
    "slices": (lambda: pconv(by_slices), [(0, P)]),
    "negative bounds": (lambda: pconv(lambda m, x: torch.cat([m.conv(x[:, : P - C]), x[:, P - C :]], -3)), [(0, P)]),
    "chunk": (lambda: pconv(by_chunk), [(0, P)]),
    "assignment": (lambda: pconv(by_assignment), [(0, P)]),
    "in place": (lambda: pconv(in_place_with_residual, conv(5, P, P, bias=True)), [(0, P)]),
    "tail": (
        lambda: pconv(lambda m, x: torch.cat([x[:, :-P], m.conv(x[:, -P:])], 1), conv(7, P, P, groups=P)),
        [(C - P, C)],
    ),
    "middle": (
        lambda: pconv(lambda m, x: torch.cat([x[:, :P], m.conv(x[:, P : 2 * P]), x[:, 2 * P :]], 1)),
        [(P, 2 * P)],
    ),
    "reordered": (lambda: pconv(lambda m, x: torch.cat([x[:, P:], m.conv(x[:, :P])], 1)), [(0, P)]),
    "BatchNorm inside": (lambda: pconv(by_split, cb(3, P, P)), [(0, P)]),
    "activation inside": (lambda: pconv(by_split, seq(cb(3, P, P), nn.SiLU())), [(0, P)]),
    "branches inside": (lambda: pconv(by_split, branches(cb(3, P, P), cb(1, P, P), nn.Identity())), [(0, P)]),
    "two in a row": (lambda: seq(pconv(by_split), pconv(by_split)), [(0, P), (0, P)]),
    "odd ratio": (lambda: pconv(by_slices, part=7), [(0, 7)]),
    "shortcut": (lambda: Net(lambda m, x: x + m.inner(x), inner=pconv(by_split)), [(0, P)]),
    "FasterNet": (
        lambda: Net(
            lambda m, x: x + m.scale * m.inner(x),
            inner=seq(pconv(by_split), cb(1, C, 2 * C), nn.GELU(), conv(1, 2 * C)),
            scale=per_channel(),
        ),
        [(0, P)],
    ),
    "first 3x3 of each bottleneck": (partial_stage, [(0, P), (0, P)]),
}


def pinwheel():
    def forward(m, x):
        pads = ((3, 0, 1, 0), (0, 3, 0, 1), (0, 1, 3, 0), (1, 0, 0, 3))
        arms = [arm(functional.pad(x, pad)) for arm, pad in zip((m.row, m.row, m.column, m.column), pads, strict=True)]
        return m.join(torch.cat(arms, 1))

    row, column = (seq(cb(kernel, C, P, padding=0), nn.SiLU()) for kernel in ((1, 3), (3, 1)))
    return Net(forward, row=row, column=column, join=cb(2, padding=0))


def inpainting():
    def forward(m, x):
        seen = functional.conv2d(torch.ones_like(x[:, :1]), torch.ones(1, 1, 3, 3), padding=1)
        return m.conv(x) * (9 / seen) + m.bias

    return Net(forward, conv=conv(), bias=per_channel())


LOOK_ALIKES = {
    "pinwheel": pinwheel,
    "inpainting": inpainting,
    "Ghost": ghostone,
    "C2f": lambda: pconv(lambda m, x: torch.cat([*(halves := x.chunk(2, 1)), m.conv(halves[1])], 1), part=C // 2),
    "overlapping slices": lambda: pconv(lambda m, x: torch.cat([m.conv(x[:, :P]), x[:, P - 1 : -1]], 1)),
    "strided slices": lambda: pconv(lambda m, x: torch.cat([m.conv(x[:, ::2]), x[:, 1::2]], 1), part=C // 2),
}
