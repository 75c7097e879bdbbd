"""Many ways to train, one after another. Each prints a digest of what it has computed."""

import copy
import hashlib
import io
import pickle
import random
import sys

import pytest
import torch
from torch import nn
from torch.optim import LBFGS, SGD, Adam
from torch.optim.swa_utils import AveragedModel

STEPS = 3
SHAPES = {}


def shape(function):
    SHAPES[function.__name__] = function
    return function


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.fc1, self.drop, self.fc2 = nn.Linear(4, 6), nn.Dropout(0.1), nn.Linear(6, 4)

    def forward(self, x):
        return self.fc2(self.drop(self.fc1(x)))


def net(name):
    """Its class gives a model's folder its name."""
    globals().setdefault(name, type(name, (Net,), {}))
    return globals()[name]()


def batch():
    return torch.randn(8, 4)


def train(loss, *optimizers, steps=STEPS):
    for _ in range(steps):
        for each in optimizers:
            each.zero_grad()
        loss(batch()).sum().backward()
        for each in optimizers:
            each.step()


@shape
def optimizer_last():
    model = net("OptimizerLast")
    model(batch()).sum().backward()
    optimizer = SGD(model.parameters(), 0.01)
    optimizer.step()
    train(model, optimizer, steps=STEPS - 1)
    return model


@shape
def distillation():
    class TemperedLoss(nn.Module):
        def __init__(self):
            super().__init__()
            self.temperature = nn.Parameter(torch.ones(()))

        def forward(self, a, b):
            return (a - b).square() * self.temperature

    teacher, student, loss = net("Teacher"), net("Student"), TemperedLoss()
    optimizer = SGD([*student.parameters(), *loss.parameters()], 0.01)
    average = AveragedModel(student)
    for _ in range(STEPS):
        train(lambda x: loss(teacher(x), student(x)), optimizer, steps=1)
        average.update_parameters(student)
        average(batch())
    return student


@shape
def helpers_inside():
    class Distiller(nn.Module):
        def __init__(self):
            super().__init__()
            self.backbone = nn.Linear(4, 4).requires_grad_(False)
            self.online, self.teacher, self.criterion = Net(), nn.Linear(4, 4), nn.MSELoss()
            self.slow = copy.deepcopy(self.online).requires_grad_(False)

        def forward(self, x):
            target = (self.slow(x) + self.teacher(x)).detach()
            return self.criterion(self.online(self.backbone(x)), target)

    model = Distiller()
    train(model, SGD(model.online.parameters(), 0.01))
    return model


@shape
def gan():
    generator, critic = net("Generator"), net("Critic")
    scaler = torch.amp.GradScaler("cpu", init_scale=64)
    turns = [(Adam(x.parameters()), sign) for x, sign in ((critic, 1), (generator, -1))]
    for _ in range(STEPS):
        for optimizer, sign in turns:
            optimizer.zero_grad()
            scaler.scale(sign * critic(generator(batch())).sum()).backward()
            scaler.step(optimizer)
            scaler.update()
    return generator


@shape
def encoder_and_head():
    encoder, head = net("Encoder"), net("Head")
    train(lambda x: head(encoder(x)), SGD([*encoder.parameters(), *head.parameters()], 0.01))
    return encoder


@shape
def two_optimizers():
    model = net("TwoOptimizers")
    first, second = Adam(model.fc1.parameters()), SGD(model.fc2.parameters(), 0.01)
    train(model, first, second, steps=1)
    train(model, first, steps=1)
    train(model, first, second, steps=1)
    return model


@shape
def two_phases():
    model = net("TwoPhases")
    first = Adam(model.fc2.parameters())
    train(model, first, steps=1)
    train(model, SGD(model.parameters(), 0.01), steps=STEPS - 1)
    return model


@shape
def nested_optimizers():
    class Outer(torch.optim.Optimizer):
        def __init__(self, inner):
            super().__init__(inner.param_groups, {})
            self.inner = inner

        def step(self):
            self.inner.step()

    model = net("Nested")
    train(model, Outer(SGD(model.parameters(), 0.01)))
    return model


@shape
def closure():
    model = net("Closure").eval()
    optimizer = LBFGS(model.parameters(), 0.01, max_iter=2)

    def evaluate():
        optimizer.zero_grad()
        (loss := model(torch.ones(8, 4)).square().sum()).backward()
        return loss

    for _ in range(STEPS):
        optimizer.step(evaluate)
    return model


@shape
def parts_called():
    model = net("PartsCalled")
    train(lambda x: model.fc2(model.drop(model.fc1(x))), SGD(model.parameters(), 0.01))
    return model


@shape
def scaled():
    model = net("Scaled")
    optimizer, scaler = SGD(model.parameters(), 0.01), None
    for step in range(STEPS):
        loss = model(batch()).sum()
        scaler = scaler or torch.amp.GradScaler("cpu", init_scale=2.0**127)
        optimizer.zero_grad()
        scaler.scale(loss).backward()
        scaler.step(optimizer)
        scaler.update(None if step else 1024.0)
    return model


@shape
def copied():
    model = net("Copied")
    model, optimizer = copy.deepcopy((model, Adam(model.parameters())))
    train(model, optimizer, steps=1)
    saved = pickle.dumps((model, optimizer))
    assert b"pyhookext" not in saved
    pickle.loads(saved)[0](batch())
    torch.save(copy.deepcopy(model), io.BytesIO())
    torch.jit.script(model)(batch())
    torch.fx.symbolic_trace(model)
    train(model, optimizer, steps=STEPS - 1)
    return model


@shape
def own_monitor():
    import pyhookext as hx

    model = net("OwnMonitor")
    optimizer = SGD(model.parameters(), 0.01)
    with hx.watch(model, optimizer=optimizer) as monitor:
        train(model, optimizer, steps=STEPS - 1)
    train(model, optimizer, steps=1)
    print(monitor["fc1"].count, monitor.history("fc1")["step"])
    return model


@shape
def data_parallel():
    from tests.replicas import Machine

    model = net("Parallel").eval()
    optimizer = SGD(model.parameters(), 0.01)
    with pytest.MonkeyPatch.context() as patch:
        train(Machine("cpu", patch).wrap(model, [0, 1]), optimizer)
    return model


@shape
def compiled_model():
    model = torch.compile(net("CompiledModel"), backend="aot_eager", fullgraph=True)
    train(model, SGD(model.parameters(), 0.01))
    return model


@shape
def compiled_step():
    model, scaler = net("CompiledStep"), torch.amp.GradScaler("cpu")
    optimizer = SGD(model.parameters(), 0.01)

    @torch.compile(backend="aot_eager")
    def step(x):
        scaler.scale(model(x).sum()).backward()

    for _ in range(STEPS):
        optimizer.zero_grad()
        step(batch())
        scaler.step(optimizer)
        scaler.update()
    return model


@shape
def resumed():
    model = net("Resumed")
    optimizer = Adam(model.parameters())
    state = optimizer.state_dict()
    for number, each in enumerate(model.parameters()):
        moments = {"exp_avg": torch.zeros_like(each), "exp_avg_sq": torch.ones_like(each)}
        state["state"][number] = {"step": torch.tensor(2.0), **moments}
    optimizer.load_state_dict(state)
    train(model, optimizer)
    return model


for name in sys.argv[1:] or SHAPES:
    torch.manual_seed(0)
    random.seed(0)
    tensors = [*SHAPES[name]().state_dict().values(), torch.get_rng_state()]
    digest = hashlib.sha256(repr([each.tolist() for each in tensors]).encode()).hexdigest()
    print(name, digest[:16], random.random())
