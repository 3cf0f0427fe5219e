"""Models whose gradients are right. Each builder returns a model, a batch and a loss function."""

import numpy as np
import torch
from torch import nn
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint

CORRECT = {}


def correct(builder):
    CORRECT[builder.__name__] = builder
    return builder


class Net(nn.Module):
    """A module from a forward function and the parts that it uses."""

    def __init__(self, function, **parts):
        super().__init__()
        self.function = function
        for name, part in parts.items():
            setattr(self, name, part)

    def forward(self, *inputs):
        return self.function(self, *inputs)


def classify(model, batch):
    return F.cross_entropy(model(batch[0]), batch[1])


def squares(model, x):
    return model(x).square().mean()


def labelled(*shape, dtype=torch.float32):
    return torch.randn(*shape).to(dtype), torch.randint(3, shape[:1])


def mlp(*middle, width=16):
    return nn.Sequential(nn.Linear(6, width), *middle, nn.Linear(width, 3))


class OwnTypeOnly(nn.Module):
    """Like a kernel that was built for one type."""

    def __init__(self, dtype=torch.float32):
        super().__init__()
        self.accepts = dtype

    def forward(self, x):
        if x.dtype != self.accepts:
            raise TypeError(f"expected {self.accepts}")
        return x


class NumpyTanh(torch.autograd.Function):
    """Rounds to a narrow type where torch cannot see it."""

    @staticmethod
    def forward(ctx, x, dtype):
        y = torch.from_numpy(np.tanh(x.detach().numpy().astype(dtype))).to(x.dtype)
        ctx.save_for_backward(y)
        return y

    @staticmethod
    def backward(ctx, grad):
        return grad * (1 - ctx.saved_tensors[0] ** 2), None


@correct
def wide_relu():
    return mlp(nn.ReLU(), nn.Linear(256, 256), nn.ReLU(), width=256), labelled(128, 6), classify


@correct
def relu_exactly_at_zero():
    model, (x, y) = mlp(nn.ReLU(), nn.Linear(16, 16), nn.ReLU()), labelled(8, 6)
    nn.init.zeros_(model[0].bias), nn.init.zeros_(model[2].bias)
    x[:3] = 0
    return model, (x.requires_grad_(), y), classify


@correct
def convolution_with_batch_norm_and_max_pool():
    layers = [nn.Conv2d(2, 6, 3, padding=1), nn.BatchNorm2d(6), nn.ReLU(inplace=True), nn.MaxPool2d(2)]
    return nn.Sequential(*layers, nn.Flatten(), nn.Linear(96, 3)), labelled(6, 2, 8, 8), classify


@correct
def max_pool_ties():
    model = nn.Sequential(nn.Conv2d(1, 2, 3), nn.MaxPool2d(2), nn.Flatten(), nn.Linear(8, 3))
    return model, (torch.ones(4, 1, 6, 6, requires_grad=True), torch.randint(3, (4,))), classify


@correct
def channels_last_transposed_convolution():
    layers = [nn.ConvTranspose2d(4, 4, 3, groups=2), nn.GroupNorm(2, 4), nn.SiLU()]
    model = nn.Sequential(*layers, nn.Upsample(scale_factor=1.5, mode="bicubic"), nn.Conv2d(4, 2, 3))
    return model.to(memory_format=torch.channels_last), torch.randn(2, 4, 4, 4), squares


@correct
def convolutions_in_one_and_three_dimensions():
    first = [nn.Conv3d(1, 2, 2), nn.PReLU(), nn.Flatten(2)]
    model = nn.Sequential(*first, nn.Conv1d(2, 3, 3), nn.InstanceNorm1d(3), nn.Hardswish())
    return model, torch.randn(2, 1, 3, 3, 3), squares


@correct
def dropout():
    return mlp(nn.Dropout(0.5), nn.RReLU(), nn.AlphaDropout(0.2)), labelled(8, 6), classify


def recurrent(kind, **options):
    model = Net(lambda m, x: m.rnn(x)[0], rnn=kind(4, 5, num_layers=2, dropout=0.2, **options))
    return model, torch.randn(5, 2, 4, requires_grad=True), squares


CORRECT["lstm"] = lambda: recurrent(nn.LSTM, bidirectional=True)
CORRECT["gru"] = lambda: recurrent(nn.GRU)
CORRECT["relu_rnn"] = lambda: recurrent(nn.RNN, nonlinearity="relu")


@correct
def packed_sequences():
    packed = nn.utils.rnn.pack_sequence([torch.randn(4, 3), torch.randn(2, 3)])
    return Net(lambda m, x: m.rnn(x)[0].data, rnn=nn.LSTM(3, 4)), packed, squares


@correct
def attention_with_a_mask_from_outside():
    mask = nn.Transformer.generate_square_subsequent_mask(5)
    model = Net(lambda m, x: m.attend(x, x, x, attn_mask=mask)[0], attend=nn.MultiheadAttention(8, 2, 0.1))
    return model, torch.randn(5, 2, 8), squares


@correct
def transformer_encoder_in_eval_mode():
    layer = nn.TransformerEncoderLayer(8, 2, 16, batch_first=True)
    return nn.Sequential(layer, nn.Flatten(), nn.Linear(40, 3)).eval(), labelled(4, 5, 8), classify


@correct
def tied_frozen_and_unused():
    parts = {"embed": nn.Embedding(9, 4), "frozen": nn.Linear(4, 4), "head": nn.Linear(4, 9)}
    model = Net(lambda m, x: m.head(m.frozen(m.embed(x))), unused=nn.Linear(2, 2), **parts)
    model.head.weight = model.embed.weight
    model.frozen.requires_grad_(False)
    return model, (torch.randint(9, (7,)), torch.randint(9, (7,))), classify


@correct
def sparse_embedding_with_padding():
    return (
        nn.Embedding(20, 4, padding_idx=2, sparse=True),
        torch.tensor([1, 2, 2, 7]),
        lambda m, x: m(x).exp().sum(),
    )


@correct
def embedding_that_renormalises_and_rescales():
    return nn.Embedding(6, 4, max_norm=1.0, scale_grad_by_freq=True), torch.tensor([1, 1, 3]), squares


@correct
def complex_weights():
    model = nn.Linear(4, 3, dtype=torch.cfloat)
    x = torch.randn(5, 4, dtype=torch.cfloat, requires_grad=True)
    return model, x, lambda model, x: torch.fft.fft(model(x).conj().tanh()).abs().mean()


def at_zero_loss(criterion, dtype):
    model, x = mlp(nn.Tanh()).to(dtype), torch.randn(8, 6, dtype=dtype)
    return model, (x, model(x).detach()), lambda model, batch: criterion(model(batch[0]), batch[1])


CORRECT["zero_squared_error"] = lambda: at_zero_loss(F.mse_loss, torch.float32)
CORRECT["zero_squared_error_in_float64"] = lambda: at_zero_loss(F.mse_loss, torch.float64)
CORRECT["zero_absolute_error"] = lambda: at_zero_loss(F.l1_loss, torch.float32)
CORRECT["zero_absolute_error_in_float64"] = lambda: at_zero_loss(F.l1_loss, torch.float64)
CORRECT["zero_hinge"] = lambda: at_zero_loss(lambda y, t: (y - t - 1).relu().mean(), torch.float32)


@correct
def saturated_cross_entropy():
    model = nn.Linear(3, 3)
    nn.init.eye_(model.weight)
    return model, (60 * torch.eye(3), torch.arange(3)), classify


def rescaled(factor, offset):
    return mlp(nn.ReLU()), labelled(8, 6), lambda model, batch: classify(model, batch) * factor + offset


CORRECT["negative_loss"] = lambda: rescaled(-1, -50)
CORRECT["huge_loss"] = lambda: rescaled(1e30, 0)
CORRECT["tiny_loss"] = lambda: rescaled(1e-25, 0)
CORRECT["loss_with_a_huge_offset"] = lambda: rescaled(1, 1e8)


def narrow(dtype):
    return mlp(nn.LayerNorm(16), nn.ReLU()).to(dtype), labelled(8, 6, dtype=dtype), classify


CORRECT["bfloat16"] = lambda: narrow(torch.bfloat16)
CORRECT["float16"] = lambda: narrow(torch.float16)


@correct
def autocast():
    return mlp(nn.GELU()), labelled(8, 6), torch.autocast("cpu", torch.bfloat16)(classify)


@correct
def casts_inside():
    def forward(_, x):
        x = x.float().softmax(-1, dtype=torch.float32).to(torch.bfloat16).type(torch.FloatTensor)
        return x @ torch.eye(16) + torch.zeros(16, dtype=torch.float32).add_(x[0])

    return mlp(Net(forward)), labelled(8, 6), classify


@correct
def float32_inside_numpy():
    return mlp(Net(lambda _, x: NumpyTanh.apply(x, np.float32))), labelled(8, 6), classify


CORRECT["float32_only"] = lambda: (mlp(OwnTypeOnly(), nn.Tanh()), labelled(8, 6), classify)
CORRECT["float32_only_with_relu"] = lambda: (mlp(OwnTypeOnly(), nn.ReLU()), labelled(8, 6), classify)


@correct
def sampling_with_a_generator_of_its_own():
    def forward(m, x):
        return x * torch.randn_like(x) + torch.rand(16, generator=m.generator) * np.random.rand()

    return mlp(Net(forward, generator=torch.Generator())), labelled(8, 6), classify


@correct
def weight_and_spectral_norms():
    norms = (
        nn.utils.parametrizations.weight_norm,
        nn.utils.parametrizations.spectral_norm,
        nn.utils.spectral_norm,
    )
    return mlp(*(norm(nn.Linear(16, 16)) for norm in norms)), labelled(8, 6), classify


@correct
def checkpointing():
    def forward(m, x):
        return checkpoint(m.second, checkpoint(m.first, x, use_reentrant=True), use_reentrant=False)

    parts = {name: nn.Sequential(nn.Linear(16, 16), nn.Dropout(), nn.Tanh()) for name in ("first", "second")}
    return mlp(Net(forward, **parts)), labelled(8, 6), classify


@correct
def gradient_penalty():
    def loss_fn(model, x):
        (slope,) = torch.autograd.grad(model(x.requires_grad_()).sum(), x, create_graph=True)
        return (slope.norm(dim=1) - 1).square().mean()

    return mlp(nn.Softplus()), torch.randn(8, 6), loss_fn


@correct
def parameters_held_in_a_closure():
    model = mlp(nn.Tanh())
    held = list(model.parameters())
    nn.init.zeros_(model[0].bias)
    return model, labelled(8, 6), lambda m, batch: classify(m, batch) + sum(p.abs().sum() for p in held) / 100


@correct
def variance_near_the_edge_of_its_domain():
    model = Net(None, scale=nn.Parameter(torch.tensor([1.0, 1e-3])), unused=nn.Parameter(torch.tensor(1.0)))
    return (
        model,
        torch.randn(2) / 1000,
        lambda m, x: -torch.distributions.Normal(0, m.scale).log_prob(x).sum(),
    )


@correct
def generator_held_by_the_loss():
    generator = torch.Generator()
    return mlp(), torch.randn(8, 6), lambda m, x: squares(m, x * torch.rand(6, generator=generator))


@correct
def scripted():
    return torch.jit.script(mlp(nn.BatchNorm1d(16), nn.ReLU())), labelled(8, 6), classify


@correct
def functional_embedding_with_padding():
    model = Net(lambda m, x: F.embedding(x, m.table, padding_idx=-1), table=nn.Parameter(torch.randn(5, 3)))
    return model, torch.arange(5), squares


@correct
def sparse_parameter():
    model = Net(lambda m, x: torch.sparse.mm(m.links, x), links=nn.Parameter(torch.eye(5).flip(0).to_sparse()))
    return model, torch.randn(5, 3), squares


@correct
def jacobian_by_torch_func():
    return mlp(nn.Tanh()), torch.randn(8, 6), lambda m, x: torch.vmap(torch.func.jacrev(m))(x).square().sum()


@correct
def loss_that_nothing_moves():
    return mlp(nn.Tanh()), torch.randn(8, 6), lambda model, x: model(x).softmax(1).sum()


@correct
def vanishing_gradients():
    layers = [layer for _ in range(10) for layer in (nn.Sigmoid(), nn.Linear(16, 16))]
    return mlp(*layers), labelled(8, 6), classify


CORRECT["float16_inside_numpy"] = lambda: around_function(lambda x: x + NumpyTanh.apply(x, np.float16) / 10)


def around_function(function):
    return mlp(Net(lambda _, x: function(x))), labelled(8, 6), classify


def adapter(between=lambda x: x):
    """A low-rank adapter as it starts: `up` is zero, and so is the gradient of `down`."""
    parts = {"down": nn.Parameter(torch.randn(16, 2)), "up": nn.Parameter(torch.zeros(2, 16))}
    return mlp(Net(lambda m, x: x + between(x @ m.down) @ m.up, **parts)), labelled(8, 6), classify


CORRECT["adapter_that_starts_at_zero"] = adapter


@correct
def mixture_of_experts():
    def forward(m, x):
        shares, chosen = m.gate(x).softmax(-1).topk(2)
        mixed = torch.zeros_like(x)
        for number, expert in enumerate(m.experts):
            rows, ranks = torch.where(chosen == number)
            mixed.index_add_(0, rows, expert(x[rows]) * shares[rows, ranks, None])
        return mixed

    experts = nn.ModuleList(nn.Linear(16, 16) for _ in range(6))
    return mlp(Net(forward, gate=nn.Linear(16, 6), experts=experts)), labelled(4, 6), classify


@correct
def variance_that_the_first_step_makes_negative():
    model = Net(None, scale=nn.Parameter(torch.tensor([1.0, 1e-7])))
    return model, torch.zeros(2), lambda m, x: torch.distributions.Normal(0, m.scale).log_prob(x).sum()


@correct
def saturated_in_float16():
    model, (x, y), loss_fn = saturated_cross_entropy()
    return model.half(), (x.half(), y), loss_fn


def language_model(name, **sizes):
    import transformers

    config = transformers.AutoConfig.for_model(name, vocab_size=32, bos_token_id=1, eos_token_id=1, **sizes)
    kind = transformers.AutoModelForMaskedLM if name == "bert" else transformers.AutoModelForCausalLM
    tokens = torch.randint(32, (2, 6))
    tokens[0, -1] = 0
    batch = {"input_ids": tokens, "labels": tokens, "attention_mask": (tokens != 0).long()}
    return kind.from_config(config).train(), batch, lambda model, batch: model(**batch).loss


SIZES = {"hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2, "max_position_embeddings": 8}
CORRECT["gpt2"] = lambda: language_model("gpt2", **SIZES)
CORRECT["bert"] = lambda: language_model("bert", intermediate_size=32, **SIZES)
CORRECT["llama"] = lambda: language_model("llama", intermediate_size=32, num_key_value_heads=1, **SIZES)
