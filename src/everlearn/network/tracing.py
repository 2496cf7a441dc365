"""Splitting a model's forward pass into separately callable stages with torch.fx."""

import inspect
import operator
import threading
from collections.abc import Callable, Collection, Iterator
from typing import Any

import timm.layers
import torch
from torch import Tensor, fx, nn
from torch.overrides import TorchFunctionMode

_tracing_lock = threading.RLock()


class _ShallowTracer(fx.Tracer):
    """Traces only into modules that contain a split point, so blocks need not be traceable."""

    traced_func_name = "forward_unsplit"

    def __init__(self, split_names: Collection[str]) -> None:
        # timm's helper functions branch on sizes, so they are leaves too.
        helpers = tuple(filter(inspect.isfunction, vars(timm.layers).values()))
        super().__init__(autowrap_functions=helpers)
        self.split_names, self.thread_id = split_names, threading.get_ident()

    # Tracing patches `nn.Module` for the whole process, so other threads must pass through.
    def call_module(self, module: nn.Module, forward: Any, args: Any, kwargs: Any) -> Any:
        if threading.get_ident() != self.thread_id:
            return forward(*args, **kwargs)
        return super().call_module(module, forward, args, kwargs)

    def getattr(self, name: str, value: Any, parameter_proxy_cache: Any) -> Any:
        if threading.get_ident() != self.thread_id:
            return value
        return super().getattr(name, value, parameter_proxy_cache)

    def is_leaf_module(self, module: nn.Module, name: str) -> bool:
        return not any(split_name.startswith(f"{name}.") for split_name in self.split_names)


def trace_stages(
    root: nn.Module, split_names: Collection[str], output_name: str | None = None
) -> tuple[dict[str, fx.Graph], fx.Graph]:
    """Trace `root.forward_unsplit` into a graph for each of `split_names`, and a final graph.

    The final graph ends at the submodule `output_name`, if given. A split point that other values
    bypass is omitted. The graphs reference the submodules of `root` by name, so parameter names are
    unchanged. Raise ValueError if tracing fails.
    """
    try:
        with _tracing_lock:
            input_node, *nodes = _ShallowTracer([*split_names, output_name or ""]).trace(root).nodes
    except (TypeError, LookupError, AttributeError) as error:  # A Proxy used as an int or key.
        raise ValueError(f"torch.fx can't trace it: {error}") from error
    calls = [node.target if node.op == "call_module" else "" for node in nodes]
    for name in [*split_names, *filter(None, [output_name])]:
        if calls.count(name) != 1:
            raise ValueError(f"{name.partition('.')[2]!r} doesn't run exactly once")
    remaining = dict(
        zip(nodes[: calls.index(output_name) + 1] if output_name else nodes, calls, strict=False)
    )

    graphs, graph = {}, fx.Graph()
    placeholder = graph.placeholder("x")
    copies = {input_node: placeholder}
    batch_sizes: set[fx.Node] = set()
    for node, name in list(remaining.items()):
        del remaining[node]
        for size_node in batch_sizes.intersection(node.all_input_nodes) - copies.keys():
            copies[size_node] = graph.call_method("size", (placeholder, 0))
        copies[node] = graph.node_copy(node, copies.__getitem__)
        if _is_batch_size(node, input_node):
            batch_sizes.add(node)
        internal_nodes = copies.keys() - batch_sizes - {node}
        if name in split_names and not any(
            user in remaining for internal in internal_nodes for user in internal.users
        ):
            graph.output(copies[node])
            graphs[name], graph = graph, fx.Graph()
            placeholder = graph.placeholder("x")
            copies = {node: placeholder}
    if output_name:
        graph.output(copies[node])
    return graphs, graph


def _is_batch_size(node: fx.Node, images: fx.Node) -> bool:
    """Return whether `node` is `images.size(0)` or `images.shape[0]`.

    A later stage can read that value from its own input.
    """
    if node.target is operator.getitem and isinstance(shape := node.args[0], fx.Node):
        reads_shape = (shape.target, shape.args) in [
            ("size", (images,)),
            (getattr, (images, "shape")),
        ]
        return reads_shape and node.args[1:] == (0,)
    return (node.target, node.args) == ("size", (images, 0))


def build_stage_module(graph: fx.Graph) -> fx.GraphModule:
    """Generate `forward(root, x)` from `graph`.

    It looks submodules and tensors up in `root` at each call and holds none. So it stays valid
    after `deepcopy`, `to` and `functional_call`, and its reference cycles keep no weights alive.
    """
    stateless = fx.Graph()
    root = stateless.placeholder("root")
    stateless.output(stateless.graph_copy(graph, {}))
    for node in list(stateless.nodes):
        if node.op in ("call_module", "get_attr"):
            function = _call_submodule if node.op == "call_module" else _get_attribute
            with stateless.inserting_before(node):
                arguments = (root, node.target, *node.args)
                node.replace_all_uses_with(
                    stateless.call_function(function, arguments, node.kwargs)
                )
            stateless.erase_node(node)
    return fx.GraphModule({}, stateless)


def _get_attribute(root: Any, path: str) -> Any:
    for name in path.split("."):
        root = getattr(root, name)
    return root


def _call_submodule(root: nn.Module, path: str, /, *args: Any, **kwargs: Any) -> Any:
    return _get_attribute(root, path)(*args, **kwargs)


class SharedList[T](list[T]):
    """A list of stateless graphs that copies of a model share, since copying recompiles them."""

    def __deepcopy__(self, memo: dict[int, Any]) -> SharedList[T]:
        return self


class ViewAsReshapeMode(TorchFunctionMode):
    """Replaces `view` with `reshape`, since flattening a channels-last tensor by `view` fails."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is Tensor.view and not kwargs and not isinstance(args[1], torch.dtype):
            func = Tensor.reshape
        return func(*args, **kwargs or {})


def prepend_call(graph: fx.Graph, function: Callable[[Tensor], Tensor]) -> None:
    """Make `graph` apply `function` to its input first."""
    (placeholder,) = graph.find_nodes(op="placeholder")
    with graph.inserting_after(placeholder):
        call = graph.call_function(function, (placeholder,))
    placeholder.replace_all_uses_with(call, lambda user: user is not call)


def iter_graph_parameters(root: nn.Module, graph: fx.Graph) -> Iterator[tuple[str, nn.Parameter]]:
    """Yield the named parameters of `root` that `graph` uses."""
    prefixes = tuple(
        f"{node.target}." for node in graph.nodes if node.op in ("call_module", "get_attr")
    )
    return (
        (name, weight)
        for name, weight in root.named_parameters()
        if f"{name}.".startswith(prefixes)
    )
