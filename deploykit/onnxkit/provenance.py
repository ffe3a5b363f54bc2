"""Where each node came from. It is kept on the node, so it survives rewriting and saving."""

import re
from dataclasses import dataclass
from itertools import takewhile

import onnx_ir as ir

from deploykit.onnxkit.nodes import name_of, unused_name

MODULES_KEY, PCONVS_KEY = "deploykit.modules", "deploykit.pconvs"


@dataclass(frozen=True)
class Origin:
    modules: frozenset[str] = frozenset()
    pconvs: frozenset[str] = frozenset()  # The blocks whose spatial convolution this is.

    def __or__(self, other: "Origin") -> "Origin":
        return Origin(self.modules | other.modules, self.pconvs | other.pconvs)

    @property
    def plain(self) -> "Origin":
        """For a node that helps a PConv's convolution, and is not that convolution."""
        return Origin(self.modules)

    @property
    def module(self) -> str:
        """The innermost module that holds them all."""
        levels = zip(*(path.split(".") for path in self.modules), strict=False)
        return ".".join(names[0] for names in takewhile(lambda names: len(set(names)) == 1, levels))

    @property
    def label(self) -> str:
        """As `module`, but a run of numbered stages is `model.10-13`, since their container is the whole network."""
        inner = {path.removeprefix(self.module).lstrip(".").partition(".")[0] for path in self.modules}
        if self.module and all(map(str.isdecimal, inner)):
            return f"{self.module}.{min(inner, key=int)}-{max(inner, key=int)}"
        return self.module or min(self.modules, default="")


def origin_of(node: ir.Node) -> Origin:
    return Origin(*(frozenset(node.metadata_props.get(key, "").splitlines()) for key in (MODULES_KEY, PCONVS_KEY)))


def set_origin(node: ir.Node, origin: Origin) -> None:
    for key, names in ((MODULES_KEY, origin.modules), (PCONVS_KEY, origin.pconvs)):
        if names:
            node.metadata_props[key] = "\n".join(sorted(names))


def label(node: ir.Node) -> str:
    """What to call a node in a message."""
    return origin_of(node).label or node.name or node.op_type


def module_path(node: ir.Node) -> str:
    """The path that PyTorch's exporters leave: `/model.4/m/m.0/cv1/Conv` is `model.4.m.0.cv1`."""
    if scopes := re.findall(r"'([^']*)'", node.metadata_props.get("pkg.torch.onnx.name_scopes", "")):
        return str(scopes[max(len(scopes) - 2, 0)])
    name = node.name or ""
    if not name.startswith("/"):
        return name  # Another exporter's file: the node's name is all that there is to go by.
    path: list[str] = []
    for scope in name.split("/")[1:-1]:
        if path and scope.startswith(f"{path[-1]}."):  # A numbered child repeats its container's name.
            path.pop()
        path.append(scope)
    return ".".join(path)


def stamp(graph: ir.Graph) -> None:
    """Gives each node a unique name, and the path of its module."""
    taken: set[str] = set()
    for node in graph:
        if not origin_of(node).modules and (path := module_path(node)):
            set_origin(node, Origin(frozenset({path})))
        # trtexec names layers in lists that are split at commas and colons.
        node.name = unused_name(
            re.sub(r"[\s,:*'\"]", "_", node.name or f"{node.op_type}_{name_of(node.outputs[0])}"), taken
        )
        taken.add(node.name)


def restore(graph: ir.Graph, earlier: ir.Graph) -> None:
    """Copies origins from `earlier`, after a library has rebuilt the graph without them."""
    origins = {node.name: origin_of(node) for node in earlier}
    for node in graph:
        set_origin(node, origins.get(node.name, Origin()))
    stamp(graph)
