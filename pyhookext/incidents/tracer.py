"""Sees every op of a step, forward and backward, and follows the non-finite values among them."""

from types import FrameType
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from pyhookext import torch_internals
from pyhookext.errors import UnsupportedError
from pyhookext.hooks.tensors import suffixed_arguments, suffixed_tensors
from pyhookext.incidents import samples
from pyhookext.incidents.attribution import Attribution, NonFiniteInput, OpCall
from pyhookext.incidents.model_call import ModelCall
from pyhookext.incidents.provenance import Holder, Link, Origin, Part, Place, Provenance
from pyhookext.incidents.values import Counts, count_nonfinite, real_values
from pyhookext.torch_internals import tracing
from pyhookext.torch_internals.modes import EagerDispatchMode
from pyhookext.torch_internals.tracing import pytree
from pyhookext.wrappers import join, named_layers

# Their results are whatever the memory held.
_UNINITIALISED = (
    "empty", "empty_like", "empty_strided", "empty_permuted", "new_empty", "new_empty_strided"
)  # fmt: skip
# An in-place op on a view makes further nodes after its own.
_NODES_PER_OP = 4


class Symptom(NamedTuple):
    """Non-finite values in something that must be finite."""

    # Such as "the loss".
    what: str
    link: Link
    # Of the parameter, if it is one.
    parameter: str | None = None


class Tracer(EagerDispatchMode):
    supports_higher_order_operators = True

    def __init__(self, model: nn.Module, outermost: FrameType, alone: bool = False) -> None:
        """Lines from `outermost` outward do not count. No other rank runs along if `alone`."""
        super().__init__()  # type: ignore[no-untyped-call]
        self.layout, self.symptoms = samples.BatchLayout(model), list[Symptom]()
        self.call: ModelCall | None = None
        self._named = dict(named_layers(model))
        self._names = {id(module): name for name, module in reversed(self._named.items())}
        self._outermost, self._alone = outermost, alone
        self._provenance = Provenance(self._discover)
        self._holders: dict[int, tuple[Any, Holder]] = {}
        self._forward_places: dict[int, Place] = {}
        self._place = Place("")
        self.has_run = self._past_backward = False

    def enter_model(self, call: ModelCall, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        self.call, self._place = call, Place("", call=call)
        for _, tensor in suffixed_arguments(args, kwargs):
            self.declare(tensor, Holder("input"))
            for part, values in self._parts(tensor):
                origin = part.link.origin
                if origin.place.name is None and origin.input_of is None:
                    origin.input_of, origin.samples = call, self._samples(part, values, outer=True)

    def leave_model(self, output: Any) -> None:
        """The output's rows tell the samples best, unless layers mix them."""
        for _, tensor in suffixed_tensors(output):
            for part, values in self._parts(tensor):
                origin, found = part.link.origin, self._samples(part, values, outer=True)
                is_better = found and (len(found) < len(values) or origin.samples is None)
                if is_better and origin.input_of is None:
                    origin.samples = found

    def declare(self, tensor: Tensor, holder: Holder) -> None:
        """Say what a tensor from before the trace is."""
        with torch_internals.without_dispatch_modes():
            if (values := real_values(tensor)) is not None:
                storage = values.untyped_storage()
                self._holders[id(storage)] = storage, holder

    def require_finite(
        self, what: str, tensor: Any, parameter: str | None = None, but_masks: bool = False
    ) -> None:
        for part, _ in self._parts(tensor):
            if not (but_masks and part.link.origin.is_mask):
                self.symptoms.append(Symptom(what, part.link, parameter))

    def require_finite_gradients(self) -> None:
        for name, holder, tensor in reversed(self._tensors_of_model()):
            if holder == "gradient":
                self.require_finite(f"the gradient of {name!r}", tensor, name)

    def require_finite_updates(self) -> None:
        """A parameter that was spoilt before, and did no harm, is no symptom."""
        for name, holder, tensor in self._tensors_of_model():
            for part, _ in self._parts(tensor) if holder == "parameter" else ():
                if part.link.previous or not part.link.origin.holder:
                    self.symptoms.append(Symptom(f"the parameter {name!r}", part.link, name))

    def __torch_dispatch__(
        self, op: Any, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        call, self.has_run = OpCall(op, args, kwargs or {}), True
        leaves = pytree.tree_leaves((args, kwargs))
        tensors = [each for each in leaves if isinstance(each, Tensor)]
        if any(map(torch_internals.has_own_dispatch, tensors)):
            return NotImplemented  # The subclass comes back with the plain tensors inside it.
        if self._alone and "c10d" in getattr(op, "namespace", ""):
            raise UnsupportedError("the model communicates with other ranks")
        if any(each.requires_grad for each in tensors):
            number = tracing.next_node_number() - 1
            if number not in self._forward_places:
                self._forward_places[number] = self._locate(op)
        if tracing.is_seeding_backward(op):
            self._place, self._past_backward = self._locate(op), True
            self.require_finite("the loss", args[0])
        if op is torch.ops.aten.lift_fresh.default:
            return self._run(call, [])
        if getattr(op, "is_view", False) or torch.Tag.inplace_view in getattr(op, "tags", ()):
            return op(*args, **call.kwargs)
        return self._run(call, tensors)

    def _run(self, call: OpCall, tensors: list[Tensor]) -> Any:
        """Inputs are read only if an output is not finite, or if the op is about to change them."""
        inputs, overwritten = None, {}
        written = tracing.written_arguments(*call)
        if written and (inputs := self._nonfinite_inputs(call, tensors)):
            leaves = pytree.tree_leaves(written)
            overwritten = {id(x): x.clone() for x in leaves if isinstance(x, Tensor)}
        result = call.op(*call.args, **call.kwargs)
        outputs = call.outputs(result)
        if tracing.op_name(call.op) in _UNINITIALISED:
            for each in outputs:
                origin = Origin(self._locate(call.op), Counts(), each.dtype)
                self._provenance.write(each, [Part(Link(origin, origin.place, origin.counts))])
        elif any(counts := list(map(count_nonfinite, outputs))):
            inputs = self._nonfinite_inputs(call, tensors) if inputs is None else inputs
            self._place = self._locate(call.op)
            attribution = Attribution(call, self._place, inputs, overwritten)
            for index, (output, held) in enumerate(zip(outputs, counts, strict=True)):
                if held:
                    self._mark(output, attribution.parts(index, output, held))
        return result

    def _nonfinite_inputs(self, call: OpCall, tensors: list[Tensor]) -> dict[int, NonFiniteInput]:
        found = {}
        for tensor in tensors:
            if (values := real_values(tensor)) is not None and (counts := count_nonfinite(values)):
                self._place = self._locate(call.op)
                parts = self._provenance.parts(values)
                found[id(tensor)] = NonFiniteInput(counts, parts, sum(counts) == values.numel())
        return found

    def _mark(self, output: Tensor, parts: list[Part]) -> None:
        self._provenance.write(output, parts)
        for part in parts:
            origin = part.link.origin
            is_weight = origin.holder and origin.holder.role in ("parameter", "buffer", "gradient")
            if origin.samples is None and not (origin.is_mask or is_weight):
                origin.samples = self._samples(part, output)

    def _samples(self, part: Part, values: Tensor, outer: bool = False) -> tuple[int, ...] | None:
        call = self.call if outer else self._place.call
        if (dim := self.layout.dim(values, call, outer)) is None:
            return None
        with torch_internals.without_dispatch_modes():
            rows = samples.by_sample(part.elements(values), dim).any(1)
            return samples.places(rows.tolist())

    def _parts(self, tensor: Any) -> list[tuple[Part, Tensor]]:
        with torch_internals.without_dispatch_modes():
            values = real_values(tensor)
            if values is None or not count_nonfinite(values):
                return []
            return [(part, values) for part in self._provenance.parts(values)]

    def _locate(self, op: Any) -> Place:
        name, file, line, recomputing, in_optimizer = tracing.caller(self._names, self._outermost)
        place = Place(tracing.op_name(op), "forward", name, file, line, self.call)
        if (node := torch_internals.running_backward_node()) is not None:
            number = tracing.node_number(node)
            earlier = (self._forward_places.get(number - x) for x in range(_NODES_PER_OP))
            forward = next(filter(None, earlier), Place("", call=self.call))
            place = place._replace(name=forward.name if name is None else name, call=forward.call)
            if not recomputing:
                place = place._replace(stage="backward")
            # A custom backward and a hook have a line of their own.
            if file is None:
                op_name = place.op if recomputing else tracing.node_op(node)
                place = place._replace(op=op_name, file=forward.file, line=forward.line)
        elif name is None and (self._past_backward or in_optimizer) and not torch.is_grad_enabled():
            place = place._replace(stage="update")
        if place.file is None and place.call:
            place = place._replace(file=place.call.caller.file, line=place.call.caller.line)
        return place

    def _discover(self, values: Tensor) -> Link:
        storage, counts = values.untyped_storage(), count_nonfinite(values)
        owned = (
            Holder(role, name)
            for name, role, tensor in self._tensors_of_model()
            if (own := real_values(tensor)) is not None and _overlap(own, values)
        )
        holder = next(owned, self._holders.get(id(storage), (None, Holder("unknown")))[1])
        is_mask = counts.may_be_a_mask and holder.role in ("input", "buffer", "unknown")
        origin = Origin(self._place, counts, values.dtype, holder, is_mask)
        link = Link(origin, self._place, counts)
        if holder.role in ("output_gradient", "unknown"):
            origin.samples = self._samples(Part(link), values, outer=self._place.name is None)
        return link

    def _tensors_of_model(self) -> list[tuple[str, Any, Tensor]]:
        """The name, the role and the tensor of each parameter, gradient and buffer."""
        found: list[tuple[str, Any, Tensor]] = []
        for name, module in self._named.items():
            parameters, buffers = tracing.tensor_tables(module)
            gradients = {
                key: x.grad for key, x in parameters.items() if x is not None and x.is_leaf
            }
            tables = {"parameter": parameters, "gradient": gradients, "buffer": buffers}
            for role, table in tables.items():
                found += [(join(name, key), role, x) for key, x in table.items() if x is not None]
        return found


def _overlap(a: Tensor, b: Tensor) -> bool:
    """Whether `b` starts inside `a`. The weights of a recurrent layer may share one storage."""
    inside = 0 <= b.data_ptr() - a.data_ptr() < a.numel() * a.element_size()
    return inside and a.device == b.device
