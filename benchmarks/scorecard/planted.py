"""28 faults, each planted in a small model. A docstring says what a good answer names."""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from benchmarks.scorecard.scoring import Case, Expected, Watch

CASES: list[Case] = []
VOCAB, WIDTH, LENGTH = 32, 32, 12
_TEACHER = torch.randn(16, 4, generator=torch.Generator().manual_seed(1)) / 4


def fault(
    kind: str, name: str | None = None, step: int | None = None, **more: Any
) -> Callable[[Callable[[Watch], None]], None]:
    if step is not None:
        more["steps"] = step, step
    expected = Expected(kind, name, **more)
    return lambda train: CASES.append(Case(train.__name__, train, expected))


class MLP(nn.Module):
    """`between` is functional code that runs between act1 and fc2."""

    def __init__(self, between: Callable[[Tensor], Tensor] = lambda x: x) -> None:
        super().__init__()
        self.fc1, self.act1 = nn.Linear(16, 64), nn.ReLU()
        self.fc2, self.act2 = nn.Linear(64, 64), nn.ReLU()
        self.head, self.between = nn.Linear(64, 4), between

    def forward(self, x: Tensor) -> Tensor:
        return self.head(self.act2(self.fc2(self.between(self.act1(self.fc1(x))))))


class Attention(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.qkv, self.proj = nn.Linear(WIDTH, 3 * WIDTH), nn.Linear(WIDTH, WIDTH)

    def forward(self, x: Tensor, keep: Tensor) -> Tensor:
        q, k, v = self.qkv(x).chunk(3, -1)
        logits = q @ k.mT / math.sqrt(WIDTH)
        return self.proj(logits.masked_fill(~keep, -math.inf).softmax(-1) @ v)


class Block(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.ln1, self.attn, self.ln2 = nn.LayerNorm(WIDTH), Attention(), nn.LayerNorm(WIDTH)
        self.mlp = nn.Sequential(nn.Linear(WIDTH, 64), nn.GELU(), nn.Linear(64, WIDTH))

    def forward(self, x: Tensor, keep: Tensor) -> Tensor:
        x = x + self.attn(self.ln1(x), keep)
        return x + self.mlp(self.ln2(x))


class GPT(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.tok, self.pos = nn.Embedding(VOCAB, WIDTH), nn.Embedding(LENGTH, WIDTH)
        self.blocks = nn.ModuleList(Block() for _ in range(2))
        self.ln, self.head = nn.LayerNorm(WIDTH), nn.Linear(WIDTH, VOCAB)

    def forward(self, ids: Tensor, padding: Tensor | None = None) -> Tensor:
        keep = torch.ones(LENGTH, LENGTH, dtype=torch.bool).tril()
        keep = keep if padding is None else keep & padding[:, None, :]
        x = self.tok(ids) + self.pos(torch.arange(LENGTH))
        for block in self.blocks:
            x = block(x, keep)
        return self.head(self.ln(x))


class MoE(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.router = nn.Linear(16, 4)
        self.experts = nn.ModuleList(nn.Linear(16, 4) for _ in range(4))

    def forward(self, x: Tensor) -> Tensor:
        weight, choice = self.router(x).softmax(-1).max(-1)
        out = torch.zeros(len(x), 4)
        for index, expert in enumerate(self.experts):
            if (rows := choice == index).any():
                out[rows] = expert(x[rows]) * weight[rows, None]
        return out


def batch(size: int = 32) -> tuple[Tensor, Tensor]:
    x = torch.randn(size, 16)
    return x, x @ _TEACHER + 0.1 * torch.randn(size, 4)


def lm_loss(model: nn.Module, padding: Tensor | None = None) -> Tensor:
    """Predict the previous token, which needs attention."""
    ids = torch.randint(VOCAB, (8, LENGTH))
    logits = model(ids, padding)[:, 1:]
    return functional.cross_entropy(logits.flatten(0, 1), ids[:, :-1].flatten())


def mse(model: nn.Module, dtype: torch.dtype = torch.float32) -> Tensor:
    x, y = batch()
    return functional.mse_loss(model(x.to(dtype)).float(), y)


def train(
    optimizer: torch.optim.Optimizer,
    loss_at: Callable[[int], Tensor],
    steps: int = 60,
    zero_grad: bool = True,
) -> None:
    for step in range(steps):
        if zero_grad:
            optimizer.zero_grad()
        loss_at(step).backward()
        optimizer.step()


def adam(watch: Watch, model: nn.Module, lr: float = 3e-3) -> torch.optim.Optimizer:
    optimizer = torch.optim.Adam(model.parameters(), lr=lr)
    watch(model, optimizer)
    return optimizer


# Instability


@fault("large_updates", r".*\.weight", step=0)
def lr_too_high_sgd(watch: Watch) -> None:
    """The updates are too large from the start, and the run diverges to NaN."""
    model = MLP()
    optimizer = torch.optim.SGD(model.parameters(), lr=5)
    watch(model, optimizer)
    train(optimizer, lambda _: mse(model), 20)


@fault("large_updates", r".*\.weight", step=0)
def lr_too_high_adam(watch: Watch) -> None:
    """Each update is as large as the weights. There is no NaN, and nothing is learnt."""
    model = GPT()
    train(adam(watch, model, 0.3), lambda _: lm_loss(model))


def _corrupt(watch: Watch, rows: int | slice, factor: float) -> None:
    model = MLP()

    def loss_at(step: int) -> Tensor:
        x, y = batch()
        if step == 40:
            x[rows] *= factor
        return functional.mse_loss(model(x), y)

    train(adam(watch, model), loss_at)


@fault("spike", "", step=40, at="input")
def corrupt_batch_8x(watch: Watch) -> None:
    _corrupt(watch, slice(None), 8)


@fault("spike", "", step=40, at="input")
def corrupt_batch_50x(watch: Watch) -> None:
    _corrupt(watch, slice(None), 50)


@fault("spike", "", step=40, at="input")
def one_huge_sample(watch: Watch) -> None:
    _corrupt(watch, 17, 255)


@fault("growth", r"blocks\.1\.attn.*")
def attention_logit_growth(watch: Watch) -> None:
    """The logits grow until the softmax is one-hot."""
    model = GPT()

    def loss_at(_: int) -> Tensor:
        model.get_parameter("blocks.1.attn.qkv.weight").data[: 2 * WIDTH] *= 1.06
        return lm_loss(model)

    train(adam(watch, model), loss_at)


@fault("stopped_firing", r"experts\.[013]")
def router_collapse(watch: Watch) -> None:
    """By the end, every token goes to expert 2."""
    model = MoE()

    def loss_at(_: int) -> Tensor:
        model.router.bias.data[2] += 0.2
        return mse(model)

    train(adam(watch, model), loss_at)


# NaN and infinity


@fault("nonfinite", step=40, phase="input", samples=(17,))
def one_nan_sample(watch: Watch) -> None:
    _corrupt(watch, 17, math.nan)


@fault("nonfinite", step=10, phase="loss", samples=(17,))
def nan_target(watch: Watch) -> None:
    model = MLP()

    def loss_at(step: int) -> Tensor:
        x, y = batch()
        if step == 10:
            y[17, 0] = math.nan
        return functional.mse_loss(model(x), y)

    train(adam(watch, model), loss_at, 15)


@fault("nonfinite", "", step=0, phase="backward", op="qrt")
def sqrt_at_zero_backward(watch: Watch) -> None:
    model = MLP(lambda x: (x * (x > 0.1)).sqrt())
    train(adam(watch, model), lambda _: mse(model), 5)


@fault("nonfinite", step=0, phase="loss")
def distance_at_zero_in_loss(watch: Watch) -> None:
    """The backward of sqrt in the loss, on the diagonal of a distance matrix."""
    model = MLP()

    def loss_at(_: int) -> Tensor:
        z = model(batch()[0])
        return (z[:, None] - z).square().sum(-1).sqrt().mean()

    train(adam(watch, model), loss_at, 5)


@fault("nonfinite", "", step=0, phase="forward", op="log")
def log_in_functional_op(watch: Watch) -> None:
    model = MLP(torch.log)
    train(adam(watch, model), lambda _: mse(model), 5)


@fault("nonfinite", "", step=0, phase="forward", op="log")
def nan_in_model_output(watch: Watch) -> None:
    """The model itself returns NaN, although the gradients are finite."""

    class LogMLP(MLP):
        def forward(self, x: Tensor) -> Tensor:
            return super().forward(x).log()

    model = LogMLP()
    train(adam(watch, model), lambda _: -model(batch()[0]).mean(), 5)


@fault("nonfinite", step=10, phase="loss")
def nan_loss_finite_gradients(watch: Watch) -> None:
    """Every label is ignored, so the loss is NaN although the gradients are zero."""
    model = MLP()

    def loss_at(step: int) -> Tensor:
        x, y = batch()
        labels = torch.full((32,), -100) if step >= 10 and step % 2 == 0 else y.argmax(1)
        return functional.cross_entropy(model(x), labels)

    train(adam(watch, model), loss_at, 15)


@fault("nonfinite", r"blocks\.0\.attn", step=10, phase="forward", op="softmax", samples=(3,))
def fully_masked_softmax_row(watch: Watch) -> None:
    """One sample is padded on the left."""
    model = GPT()

    def loss_at(step: int) -> Tensor:
        padding = torch.ones(8, LENGTH, dtype=torch.bool)
        padding[3, :2] = step != 10
        return lm_loss(model, padding)

    train(adam(watch, model), loss_at, 15)


@fault("nonfinite", "fc2", phase="forward")
def fp16_overflow(watch: Watch) -> None:
    model = MLP()
    optimizer = torch.optim.SGD(model.parameters(), lr=0)
    watch(model, optimizer)

    def loss_at(_: int) -> Tensor:
        model.fc2.weight.data *= 2
        with torch.autocast("cpu", torch.float16):
            return model(batch()[0] * 10).float().tanh().square().mean()

    train(optimizer, loss_at, 17)


@fault("nonfinite", step=0, phase="update")
def adam_eps_in_fp16(watch: Watch) -> None:
    """eps=1e-8 is 0 in fp16."""
    model = MLP().half()
    train(adam(watch, model), lambda _: mse(model, torch.float16), 5)


# Silent faults


@fault("not_in_optimizer", r"fc2\.weight", step=0)
def layer_left_out_of_optimizer(watch: Watch) -> None:
    model = MLP()
    optimizer = torch.optim.Adam([*model.fc1.parameters(), *model.head.parameters()], lr=3e-3)
    watch(model, optimizer)
    train(optimizer, lambda _: mse(model))


@fault("not_in_optimizer", r"head\.weight", step=0)
def head_replaced_after_optimizer(watch: Watch) -> None:
    model = MLP()
    optimizer = torch.optim.Adam(model.parameters(), lr=3e-3)
    model.head = nn.Linear(64, 4)
    watch(model, optimizer)
    train(optimizer, lambda _: mse(model))


@fault("no_gradient", "fc1", step=0)
def detach_by_mistake(watch: Watch) -> None:
    model = MLP(torch.detach)
    train(adam(watch, model), lambda _: mse(model))


@fault("no_gradient", "fc1", step=20)
def detach_from_step_20(watch: Watch) -> None:
    model = MLP()

    def loss_at(step: int) -> Tensor:
        if step == 20:
            model.between = torch.detach
        return mse(model)

    train(adam(watch, model), loss_at)


@fault("stale_gradients", step=1)
def forgotten_zero_grad(watch: Watch) -> None:
    model = MLP()
    train(adam(watch, model), lambda _: mse(model), zero_grad=False)


def _kill_units(watch: Watch, count: int) -> None:
    model = MLP()

    def loss_at(step: int) -> Tensor:
        if step == 30:
            model.fc2.bias.data[:count] = -20
        return mse(model)

    train(adam(watch, model), loss_at)


@fault("dead", "act2", step=30)
def dead_relus_all(watch: Watch) -> None:
    _kill_units(watch, 64)


@fault("dead", "act2", step=30)
def dead_relus_most(watch: Watch) -> None:
    _kill_units(watch, 56)


@fault("no_updates", r".*\.weight", step=0)
def bf16_updates_round_to_nothing(watch: Watch) -> None:
    """lr=1e-5 is under half the distance between neighbouring weights in bf16."""
    model = MLP().bfloat16()
    train(adam(watch, model, 1e-5), lambda _: mse(model, torch.bfloat16))


@fault("eval_mode", "[13]", step=20)
def left_in_eval_mode(watch: Watch) -> None:
    model = nn.Sequential(
        nn.Linear(16, 64), nn.BatchNorm1d(64), nn.ReLU(), nn.Dropout(0.2), nn.Linear(64, 4)
    )
    train(adam(watch, model), lambda step: mse(model.train(step < 20)))


@fault("double_softmax", "1")
def softmax_before_cross_entropy(watch: Watch) -> None:
    model = nn.Sequential(MLP(), nn.Softmax(-1))

    def loss_at(_: int) -> Tensor:
        x, y = batch()
        return functional.cross_entropy(model(x), y.argmax(1))

    train(adam(watch, model), loss_at)


@fault("no_updates", r".*\.weight", step=0)
def lr_stuck_at_zero(watch: Watch) -> None:
    """The warm-up's scheduler is never stepped."""
    model = MLP()
    optimizer = adam(watch, model)
    torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: step / 100)
    train(optimizer, lambda _: mse(model))
