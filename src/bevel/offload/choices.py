"""The user's lists of what to deny and what to allow."""

from __future__ import annotations

import difflib
from collections.abc import Sequence

from bevel.errors import InputError
from bevel.offload.graphs import HostNode
from bevel.offload.request import OffloadRequest

_BY_TYPE = ("deny_list", "deny_list:layer_type")
_DENIED, ALLOWED = "deny_list:layer_name", "allow_list:layer_name"


def require_one_kind(request: OffloadRequest) -> None:
    denials = [option for option in (*_BY_TYPE, _DENIED) if request.items(option)]
    if denials and request.items(ALLOWED):
        raise InputError(f"{ALLOWED} and {denials[0]} exclude each other. Give only one.")


def apply_lists(nodes: Sequence[HostNode], request: OffloadRequest) -> list[str]:
    """Returns notices. A list of types serves for many models, so an absent one is no error."""
    notices, present = [], {name.lower() for node in nodes for name in node.type_names}
    for option in _BY_TYPE:
        denied = {name.lower() for name in request.items(option)}
        _keep(
            [one for one in nodes if denied & set(map(str.lower, one.type_names))],
            f"{option} has it",
        )
        if absent := [name for name in request.items(option) if name.lower() not in present]:
            notices.append(f"{option}: the graph has no node of the type {', '.join(absent)}.")
    _keep(_named(nodes, request, _DENIED), f"{_DENIED} has it")
    if allowed := set(_named(nodes, request, ALLOWED)):
        others = [node for node in nodes if node not in allowed and not node.is_constant]
        _keep(others, f"{ALLOWED} does not have it")
    return notices


def _keep(nodes: Sequence[HostNode], reason: str) -> None:
    for node in nodes:
        node.reason = reason


def _named(nodes: Sequence[HostNode], request: OffloadRequest, option: str) -> list[HostNode]:
    """ONNX Runtime calls a node that it has fused or copied NAME/SOMETHING."""
    by_name: dict[str, list[HostNode]] = {}
    for node in nodes:
        for name in {node.name, *node.outputs[:1]}:
            by_name.setdefault(name, []).append(node)
    fused = {node.name.rpartition("/")[0]: [node] for node in nodes if node.name.endswith("Fusion")}
    found = []
    for name in request.items(option):
        if not (matches := by_name.get(name) or fused.get(name)):
            close = difflib.get_close_matches(name, list(by_name), 1)
            raise InputError(
                f"{option} has {name!r}, and the graph that {request.host} gives has no such node."
                + (f" Did you mean {close[0]!r}?" if close else " It may have been folded away.")
            )
        found += matches
    return found
