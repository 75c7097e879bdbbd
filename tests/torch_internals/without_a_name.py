"""Takes each private name away from torch in turn, in a fork, and uses the library without it."""

import os
import pkgutil
import sys
import traceback
import warnings

import torch
import torch._dynamo
import torch._subclasses.schema_check_mode  # Torch imports it late, and it needs one of the names.
from torch import nn

# With what the library must announce, if anything. Torch's own code goes on using most of them.
EAGER = {
    "torch._C:_current_graph_task_id": "count twice",
    "torch._C:_autograd._get_current_graph_task_keep_graph": "later backward passes",
    "torch._C:_current_autograd_node": None,
    "torch._C:_functorch.is_legacy_batchedtensor": None,
    "torch._C:_len_torch_dispatch_stack": "selectively",
    "torch._C:_is_fwd_grad_enabled": "reentrant",
    "torch._C:_is_tracing": None,
    "torch._C:_are_functorch_transforms_active": None,
    "torch._C:_FunctionBase": None,
    "torch.utils._python_dispatch:_disable_current_modes": "selectively",
    "torch.nn.parallel.data_parallel:parallel_apply": None,
    "torch.fx._symbolic_trace:is_fx_symbolic_tracing": None,
    "torch._subclasses:FakeTensor": None,
    "torch._C:_dynamo.eval_frame.set_code_exec_strategy": None,
    "torch._C:_dynamo.eval_frame._FrameExecStrategy": None,
    "torch._dynamo:reset_code_caches": "may ignore them",
    "torch._higher_order_ops.effects:_EffectType": None,
    "torch.utils._python_dispatch:TorchDispatchMode": None,
    "torch._C:_autograd._get_sequence_nr": None,
    "torch.distributed.distributed_c10d:_get_default_store": None,
    "torch.nn.parallel:DistributedDataParallel._get_active_ddp_module": None,
    # What these cost is in test_missing_serialization_names.py.
    "torch._utils:_rebuild_qtensor": None,
    "torch.nn:Module._apply": None,
    "torch.nn:Module._load_from_state_dict": None,
    "torch.nn.modules.batchnorm:_NormBase": None,
}
COMPILED = {
    "torch._C:_dynamo.eval_frame._FrameAction": "compiled code are not observed",
    "torch._higher_order_ops.effects:_register_effectful_op": "compiled code are not observed",
}


def use_without(name, announced):
    module, _, path = name.partition(":")
    owner, _, attribute = path.rpartition(".")
    owner = pkgutil.resolve_name(f"{module}:{owner}") if owner else sys.modules[module]
    original = getattr(owner, attribute)
    delattr(owner, attribute)
    import pyhookext as hx

    model, x = nn.Sequential(nn.Linear(2, 3), nn.Tanh()), torch.ones(2, requires_grad=True)
    ats = ("output", "grad_input")
    with warnings.catch_warnings(record=True) as told:
        warnings.simplefilter("always")
        with hx.watch(model, at=ats) as mon, hx.capture(model, "1") as acts:
            output = model(x)
            setattr(owner, attribute, original)
            output.sum().backward()
            assert torch.equal(acts["1"], output)
            assert (mon["1"].count, mon.at("grad_input")["0"].count) == (3, 2)
            if name in COMPILED:
                assert torch.equal(torch.compile(model, fullgraph=True, backend="eager")(x), output)
    notices = [str(each.message) for each in told if each.category is hx.Notice]
    assert [announced in x and attribute in x for x in notices] == [True] * bool(announced), notices


def passes_in_a_fork(name, announced):
    if pid := os.fork():
        return os.waitpid(pid, 0)[1] == 0
    try:
        use_without(name, announced)
    except BaseException:
        traceback.print_exc()
        os._exit(1)
    os._exit(0)


if __name__ == "__main__":
    failed = [x for x, told in {**EAGER, **COMPILED}.items() if not passes_in_a_fork(x, told)]
    assert not failed, failed
