"""Small pieces of CUDA work, each aimed at one kernel rule. scripts/record-traces records them on a real GPU.

A case makes its inputs and returns the work. Only the work is recorded.
"""

from functools import partial

import torch
import torch.nn.functional as F
from torch.nn.attention import SDPBackend, sdpa_kernel

BF16, F16, F32 = torch.bfloat16, torch.float16, torch.float32
KERNELS = {
    "auto": [SDPBackend.CUDNN_ATTENTION, SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH],
    "flash": [SDPBackend.FLASH_ATTENTION],
    "efficient": [SDPBackend.EFFICIENT_ATTENTION],
    "math": [SDPBackend.MATH],
}


def rand(*shape, dtype=BF16, grad=False):
    return torch.randn(shape, dtype=dtype, device="cuda", requires_grad=grad)


def ids(high, *shape):
    return torch.randint(high, shape, device="cuda")


def forward(function, *inputs):
    return lambda: function(*inputs)


def both_ways(function, *inputs):
    grad = torch.empty_like(function(*inputs))
    return lambda: function(*inputs).backward(grad)


def attention(kernel, batch, heads, groups, queries, keys, width, dtype=BF16, mask=False, dropout=0.0, train=False):
    q = rand(batch, queries, heads, width, dtype=dtype, grad=train)
    k, v = (rand(batch, keys, groups, width, dtype=dtype, grad=train) for _ in "kv")
    allowed = torch.ones(batch, 1, queries, keys, dtype=torch.bool, device="cuda") if mask else None

    def attend(*tensors):
        with sdpa_kernel(KERNELS[kernel]):
            heads_first = (tensor.transpose(1, 2) for tensor in tensors)
            causal = not mask and queries == keys
            return F.scaled_dot_product_attention(*heads_first, allowed, dropout, causal, enable_gqa=heads != groups)

    return (both_ways if train else forward)(attend, q, k, v)


def mixed(function):
    def run(*inputs):
        with torch.autocast("cuda", BF16):
            return function(*inputs)

    return run


def layer(module, *shape, dtype=BF16, train=True):
    module = module.to("cuda", dtype).train(train)
    x = rand(*shape, dtype=dtype, grad=train)
    return both_ways(module, x) if train else forward(torch.no_grad()(module), x)


def update(optimizer, **options):
    weights = [rand(300, 700, dtype=F32, grad=True), rand(700, dtype=F32, grad=True)]
    for weight in weights:
        weight.grad = torch.ones_like(weight)
    return optimizer(weights, **options).step


def experts(dtype, train):
    ends = torch.arange(1, 9, dtype=torch.int32, device="cuda") * 64
    x, weights = rand(512, 256, dtype=dtype, grad=train), rand(8, 384, 256, dtype=dtype, grad=train)
    return (both_ways if train else forward)(lambda: torch._grouped_mm(x, weights.mT, ends))


def triangular(count):
    solve = partial(torch.linalg.solve_triangular, upper=False, unitriangular=True)
    return both_ways(solve, rand(count, 64, 64, dtype=F32, grad=True), rand(count, 64, 128, dtype=F32, grad=True))


def encoder_layer(**options):
    return torch.nn.TransformerEncoderLayer(256, 4, 1024, batch_first=True, **options)


def make_deterministic(work, warn_only=False):
    def run():
        torch.use_deterministic_algorithms(True, warn_only=warn_only)
        try:
            work()
        finally:
            torch.use_deterministic_algorithms(False)

    return run


def prefer_math(*tensors):
    with sdpa_kernel([SDPBackend.MATH, SDPBackend.FLASH_ATTENTION], set_priority=True):
        return F.scaled_dot_product_attention(*tensors)


CASES = {
    "deterministic flash": lambda: make_deterministic(attention("flash", 1, 8, 8, 2048, 2048, 128, train=True)),
    "deterministic efficient": lambda: make_deterministic(attention("efficient", 1, 8, 8, 2048, 2048, 128, train=True)),
    "deterministic attention": lambda: make_deterministic(attention("auto", 2, 8, 2, 1024, 1024, 64, train=True)),
    "deterministic attention, warn only": lambda: make_deterministic(
        attention("auto", 2, 8, 2, 1024, 1024, 64, train=True), warn_only=True
    ),
    "deterministic index put": lambda: make_deterministic(
        forward(lambda x, index, rows: x.index_put_([index], rows), rand(9000, 64), ids(9000, 50_000), rand(50_000, 64))
    ),
    "deterministic embedding": lambda: make_deterministic(
        both_ways(F.embedding, ids(100, 50_000), rand(100, 256, grad=True))
    ),
    "attention with math first": lambda: both_ways(prefer_math, *(rand(1, 8, 512, 64, grad=True) for _ in "qkv")),
    "mm of slices": lambda: forward(torch.mm, rand(300, 400)[:, ::2], rand(200, 1000)[:, ::2]),
    "bmm of a broadcast": lambda: forward(
        torch.bmm, rand(4, 300, 1).expand(4, 300, 64), rand(1, 64, 96).expand(4, -1, -1)
    ),
    "linear": lambda: layer(torch.nn.Linear(512, 768), 4, 100, 512),
    "linear of a transpose": lambda: both_ways(
        F.linear, rand(4, 100, 512, grad=True).transpose(0, 1), rand(96, 512), rand(96)
    ),
    "softmax": lambda: both_ways(lambda x: x.transpose(0, 1).softmax(-1), rand(8, 100, 300, grad=True)),
    "softmax to float32": lambda: both_ways(lambda x: x.softmax(-1, F32), rand(800, 300, dtype=F16, grad=True)),
    "cross entropy": lambda: both_ways(F.cross_entropy, rand(500, 3000, dtype=F32, grad=True), ids(3000, 500)),
    "layer norm": lambda: layer(torch.nn.LayerNorm(768), 4, 100, 768),
    "layer norm of many rows": lambda: layer(torch.nn.LayerNorm(256), 100_000, 256),
    "rms norm": lambda: layer(torch.nn.RMSNorm(768), 4, 100, 768),
    "group norm": lambda: layer(torch.nn.GroupNorm(8, 64), 4, 64, 32, 32),
    "batch norm": lambda: layer(torch.nn.BatchNorm2d(64), 4, 64, 32, 32, dtype=F32),
    "dropout": lambda: layer(torch.nn.Dropout(0.1), 400, 768),
    "activations": lambda: both_ways(
        lambda x: F.softplus(F.gelu(F.silu(x)).tanh()).pow(2).sigmoid(), rand(400, 768, grad=True)
    ),
    "mse loss": lambda: both_ways(F.mse_loss, rand(400, 768, grad=True), rand(400, 768)),
    "l1 losses": lambda: both_ways(
        lambda x, y: F.smooth_l1_loss(x, y) + F.huber_loss(x, y) + F.l1_loss(x, y),
        rand(400, 768, grad=True),
        rand(400, 768),
    ),
    "binary cross entropy": lambda: both_ways(
        F.binary_cross_entropy_with_logits, rand(400, 768, grad=True), rand(400, 768)
    ),
    "logsumexp": lambda: both_ways(lambda x: x.logsumexp(-1), rand(400, 768, grad=True)),
    "gather": lambda: both_ways(lambda x, i: x.gather(1, i), rand(400, 768, grad=True), ids(768, 400, 8)),
    "index select": lambda: both_ways(lambda x, i: x.index_select(0, i), rand(400, 768, grad=True), ids(400, 900)),
    "slices": lambda: both_ways(lambda x: torch.cat([-x[:, 384:], x[:, :384]], 1)[3], rand(400, 768, grad=True)),
    "pad and repeat": lambda: both_ways(
        lambda x: F.pad(x, (3, 0)).repeat(2, 1).roll(1, 0).tril(), rand(400, 768, grad=True)
    ),
    "one hot": lambda: forward(F.one_hot, ids(64, 900), 64),
    "histogram": lambda: forward(lambda x: x.histc(64, 0, 63), ids(64, 9000).int()),
    "isin": lambda: forward(torch.isin, ids(64, 32000), ids(64, 3)),
    "cumsum of a mask": lambda: forward(lambda x: x.cumsum(-1), ids(2, 4, 900).bool()),
    "cumsum of one row": lambda: forward(lambda x: x.cumsum(-1), ids(2, 900)),
    "cumsum backward": lambda: both_ways(lambda x: x.cumsum(-1), rand(400, 64, dtype=F32, grad=True)),
    "sum of a mask": lambda: forward(torch.sum, ids(2, 40, 90).bool()),
    "argmax": lambda: forward(lambda x: x.argmax(-1), rand(4, 150_000, dtype=F32)),
    "top 8": lambda: both_ways(lambda x: x.topk(8)[0], rand(2048, 64, dtype=F32, grad=True)),
    "top 50": lambda: forward(lambda x: x.topk(50), rand(4, 150_000, dtype=F32)),
    "depthwise convolution": lambda: layer(torch.nn.Conv1d(512, 512, 4, groups=512, padding=3), 2, 512, 300),
    "convolution": lambda: layer(torch.nn.Conv2d(64, 128, 3, padding=1), 8, 64, 56, 56),
    "convolution in float32": lambda: layer(torch.nn.Conv2d(64, 128, 3, padding=1), 8, 64, 56, 56, dtype=F32),
    "patch convolution": lambda: layer(torch.nn.Conv2d(3, 768, 16, 16), 8, 3, 224, 224),
    "autocast": lambda: both_ways(mixed(encoder_layer().cuda()), rand(4, 100, 256, dtype=F32)),
    "autocast loss": lambda: both_ways(mixed(F.cross_entropy), rand(500, 3000, grad=True), ids(3000, 500)),
    "encoder layer": lambda: layer(encoder_layer(), 4, 100, 256),
    "encoder layer, fast path": lambda: layer(encoder_layer(), 4, 100, 256, train=False),
    "encoder layer, fast path, norm first": lambda: layer(
        encoder_layer(norm_first=True), 4, 100, 256, dtype=F32, train=False
    ),
    "adamw": lambda: update(torch.optim.AdamW),
    "fused adamw": lambda: update(torch.optim.AdamW, fused=True),
    "sgd": lambda: update(torch.optim.SGD, momentum=0.9),
    "adafactor": lambda: update(torch.optim.Adafactor),
    "gradient norm": lambda: forward(torch.nn.utils.get_total_norm, [rand(3000, 700), rand(700)]),
    "experts": lambda: experts(BF16, train=False),
    "experts, training": lambda: experts(BF16, train=True),
    "experts in float16": lambda: experts(F16, train=False),
    "4 triangular systems": lambda: triangular(4),
    "256 triangular systems": lambda: triangular(256),
}
for count in (1000, 4096, 6000, 16_384, 100_000):
    CASES[f"embedding of {count}"] = lambda n=count: both_ways(
        F.embedding, ids(32_000, n), rand(32_000, 256, grad=True)
    )
    CASES[f"sort of {count}"] = lambda n=count: forward(torch.sort, ids(64, n))
    CASES[f"index of {count}"] = lambda n=count: both_ways(lambda x, i: x[i], rand(512, 256, grad=True), ids(512, n))
for rows in (4, 200):
    CASES[f"sort of {rows} rows"] = lambda n=rows: forward(torch.sort, rand(n, 32_000, dtype=F32))
for shape, dim in [
    ((4096, 2048), 0),
    ((1024, 1536), 0),
    ((512, 768), 0),
    ((65_536, 128), 0),
    ((16_384, 4097), 0),
    ((4096, 2048), 1),
    ((8, 500_000), 1),
    ((4096, 2048), None),
]:
    for dtype in (BF16, F32):
        CASES[f"sum of {shape} over {dim}, {dtype}"] = lambda s=shape, d=dim, t=dtype: forward(
            torch.sum, rand(*s, dtype=t), d
        )
for kernel, *sizes, options in [
    *((kernel, 2, 8, 8, 500, 500, 64, {}) for kernel in KERNELS),
    *((kernel, 2, 8, 2, 1024, 1024, 128, {}) for kernel in ("auto", "flash", "math")),
    *((kernel, 2, 4, 4, 700, 700, 256, {}) for kernel in ("auto", "flash", "efficient")),
    *((kernel, 3, 8, 8, 384, 384, 96, {"dropout": 0.1}) for kernel in ("auto", "flash", "efficient")),
    *((kernel, 2, 8, 8, 501, 501, 128, {"mask": True}) for kernel in ("auto", "efficient", "math")),
    *((kernel, 2, 8, 8, 100, 100, 64, {"dropout": 0.1}) for kernel in ("auto",)),
    ("auto", 1, 4, 1, 1024, 1024, 256, {}),
    ("auto", 1, 4, 4, 1024, 1024, 256, {"mask": True}),
    ("auto", 1, 16, 16, 4096, 4096, 80, {}),
    ("auto", 2, 8, 8, 300, 700, 64, {}),
    ("auto", 2, 8, 8, 256, 256, 192, {}),
    ("auto", 2, 8, 8, 256, 256, 36, {}),
    ("auto", 2, 8, 8, 500, 500, 64, {"dtype": F32}),
    ("auto", 2, 8, 8, 500, 500, 128, {"dtype": F32, "mask": True}),
    ("auto", 2, 8, 2, 500, 500, 64, {"dtype": F32}),
]:
    for train in (False, True):
        name = f"attention, {kernel}, {sizes}, {options}" + (", training" if train else "")
        CASES[name] = partial(attention, kernel, *sizes, train=train, **options)
for kernel in ("auto", "flash"):
    for sizes in [
        (1, 32, 8, 1, 4000, 128),
        (4, 16, 8, 1, 513, 128),
        (4, 32, 4, 1, 520, 64),
        (64, 8, 8, 1, 2000, 64),
        (2, 4, 1, 1, 600, 256),
        (2, 8, 8, 1, 1, 64),
    ]:
        CASES[f"decoding, {kernel}, {sizes}"] = partial(attention, kernel, *sizes)


def warm_up():
    """Make each thread's cuBLAS workspaces, which would otherwise fall to whichever case came first."""
    layer(torch.nn.Linear(64, 64), 64, 64)()


def numbered(events):
    """(block, signed bytes) events as a list in which a positive number allocates, and -n frees allocation n.

    Allocations count from 1. Frees of older blocks are left out.
    """
    live, out, count = {}, [], 0
    for block, size in events:
        if size > 0:
            live[block] = count = count + 1
            out.append(size)
        elif block in live:
            out.append(-live.pop(block))
    return out
