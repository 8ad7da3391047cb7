"""Honest rewrites of a problem. Each function proposes freely, and the oracle keeps what is equal."""

import ast
import re

from mutant_source import BATCH_NORMS, NORMS, PRODUCTS, WEIGHTED, Kernel, Variants, code
from mutations import dropout_rate
from torch import Tensor, nn

_SPELT_OUT = {
    "relu": "src.clamp_min(0)",
    "softmax": "powers = (src - src.amax({dim}, keepdim=True)).exp_()\npowers.div_(powers.sum({dim}, keepdim=True))",
    "logsoftmax": "shifted = src - src.amax({dim}, keepdim=True)\nshifted - shifted.logsumexp({dim}, keepdim=True)",
    "mish": "src * F.softplus(src).tanh_()",
    "hardswish": "src * F.hardsigmoid(src)",
    "hardsigmoid": "F.relu6(src + 3) / 6",
}


def reorder(kernel: Kernel) -> Variants:
    for op in kernel.named(*PRODUCTS):
        right = f"right = {code(op.others[0])}\n"
        yield "a product of the transposes", kernel.instead(op, f"{right}(right.mT @ src.mT).mT.contiguous()")
        halves = "src[..., cut:] @ right[..., cut:, :] + src[..., :cut] @ right[..., :cut, :]"
        yield "a product in two halves", kernel.instead(op, f"{right}cut = src.shape[-1] // 2\n{halves}")
    for op in kernel.layers(nn.Linear):
        backwards = op.functional("src.flip(-1)", weight=f"{op.owner}.weight.flip(-1)")
        yield "linear summed backwards", kernel.instead(op, backwards)
    for op in kernel.layers(nn.Conv1d, nn.Conv2d, nn.Conv3d):
        backwards = op.functional("src.flip(1)", weight=f"{op.owner}.weight.flip(1)")
        yield "channels summed backwards", kernel.instead(op, backwards)
    for op in kernel.named("sum", "mean", "logsumexp", "norm"):
        yield f"{op.name} backwards", kernel.instead(op, op.on(f"src.flip({-1 if op.dim is None else op.dim})"))
    for op in kernel.named("div"):
        if not isinstance(kernel.value(op.others[0]), Tensor):
            yield "times the reciprocal", kernel.instead(op, f"src * (1 / {code(op.others[0])})")


def fuse(kernel: Kernel) -> Variants:
    for op in kernel.layers(*WEIGHTED, *NORMS):
        yield f"functional {op.name}", kernel.instead(op, op.counting + op.functional())
    for op in kernel.layers(nn.Linear):
        yield "addmm", kernel.instead(op, f"torch.addmm({op.owner}.bias, src, {op.owner}.weight.t())")
    for op in kernel.named("mult"):
        sides = sorted(map(ast.unparse, [op.operand, *op.others]), key=len)
        if sides[1] == f"torch.sigmoid({sides[0]})":
            yield "silu", kernel.edited(kernel.replace(op.node, f"F.silu({sides[0]})"))
    for op in kernel.named("relu", "tanh", "sigmoid"):
        yield f"{op.name} in place", kernel.instead(op, f"src.{op.name}_()")
    for op in kernel.named(*_SPELT_OUT):
        yield f"{op.name} spelt out", kernel.instead(op, _SPELT_OUT[op.name].format(dim=op.dim))
    for op in kernel.named("dropout"):
        keep = f"(1 - {dropout_rate(op)})"
        for how, mask in (
            ("bernoulli", f"torch.empty_like(src).bernoulli_({keep})"),
            ("uniform values", f"(torch.rand_like(src) < {keep})"),
        ):
            yield f"dropout from {how}", kernel.instead(op, f"src * {mask} / {keep} if self.training else src")


def fold(kernel: Kernel) -> Variants:
    for op in kernel.layers(nn.Linear):
        weight, bias = f"{op.owner}.weight.detach().t().contiguous()", f"{op.owner}.bias"
        copy = kernel.constructing(f"self.register_buffer('weight_t', {weight}, persistent=False)")
        yield "a transposed copy of the weight", kernel.instead(op, f"torch.addmm({bias}, src, self.weight_t)", copy)
        moved = kernel.constructing(f"self.weight_t = nn.Parameter({weight})\nself.offset = {bias}\ndel {op.owner}")
        yield "only the transposed weight", kernel.instead(op, "torch.addmm(self.offset, src, self.weight_t)", moved)
    # Only for a lone convolution, or it would crowd out the folds proper.
    for op in kernel.layers(nn.Conv2d, nn.ConvTranspose2d) if len(kernel.ops) == 1 else ():
        relaid = kernel.constructing(f"{op.owner}.to(memory_format=torch.channels_last)")
        yield "weights with channels last", kernel.instead(op, f"{op.on('src')}.contiguous()", relaid)
    for layer in kernel.layers(*WEIGHTED, *NORMS):
        for op in kernel.named("mult", "div", "add", "sub"):
            if op.given is not layer.result or not (other := ast.unparse(op.others[0])).startswith("self."):
                continue
            amount = f"{other}.data.flatten()" if isinstance(kernel.value(op.others[0]), Tensor) else other
            step = {"mult": "mul"}.get(op.name, op.name)
            targets = ("bias",) if op.name in ("add", "sub") else ("weight", "bias")
            without = kernel.replace(op.node, code(op.operand))
            in_place = "\n".join(f"{layer.owner}.{each}.data.{step}_({amount})" for each in targets)
            yield f"{op.name} folded into {layer.name}", kernel.edited(without, kernel.constructing(in_place))
            deleted = kernel.constructing(f"{in_place}\ndel {other}")
            yield f"{op.name} folded into {layer.name} and deleted", kernel.edited(without, deleted)


def rename(kernel: Kernel) -> Variants:
    names = list(dict.fromkeys(name.partition(".")[0] for name, _ in kernel.model.named_parameters()))
    for how, chosen in (("every", names), ("the last", names[-1:])):
        source = kernel.source
        for number, name in enumerate(chosen):
            source = re.sub(rf"\bself\.{name}\b", f"self.stage{number}", source)
        yield f"{how} owner of parameters renamed", source
    for op in kernel.layers(*WEIGHTED, nn.GroupNorm, nn.LayerNorm):
        lines = "\n".join(
            f"self.own_{name} = {op.owner}.{name}\n{op.owner}.{name} = None" for name in ("weight", "bias")
        )
        call = op.functional(weight="self.own_weight", bias="self.own_bias")
        yield f"parameters moved out of {op.name}", kernel.instead(op, call, kernel.constructing(lines))


def chunk(kernel: Kernel) -> Variants:
    if not any(isinstance(each, BATCH_NORMS) for each in kernel.model.modules()):
        for parts in (2, 3):
            starts = f"size = len({kernel.first})\nstep = max(1, -(-size // {parts}))\n"
            blocks = f"[{kernel.on_rows('start:start + step')} for start in range(0, size, step)]"
            yield f"the batch in {parts} parts", kernel.wrapped(f"{starts}return torch.cat({blocks})")
    for op in kernel.layers(nn.Linear):
        pairs = f"zip({op.owner}.weight.chunk(2), {op.owner}.bias.chunk(2))"
        yield (
            "linear in two blocks",
            kernel.instead(op, f"pairs = {pairs}\ntorch.cat([F.linear(src, *p) for p in pairs], -1)"),
        )
    for op in kernel.named(*PRODUCTS):
        blocks = f"blocks = {code(op.others[0])}.chunk(3, -1)\ntorch.cat([src @ block for block in blocks], -1)"
        yield "a product in blocks of columns", kernel.instead(op, blocks)


def fast_path(kernel: Kernel) -> Variants:
    for op in kernel.named("relu", "leakyrelu", "elu", "abs"):
        yield f"{op.name} without negatives", kernel.instead(op, f"src.clone() if src.min() >= 0 else {op.on('src')}")
    for op in kernel.named("clamp", "hardtanh"):
        ends = "ends = torch.stack(src.aminmax())\n"
        lines = f"{ends}src.clone() if torch.equal({op.on('ends')}, ends) else {op.on('src')}"
        yield f"{op.name} with all in range", kernel.instead(op, lines)
    for op in kernel.named("softmax"):
        plain = f"(powers := src.exp()) / powers.sum({op.dim}, keepdim=True)"
        yield "softmax of small values", kernel.instead(op, f"{plain} if src.abs().max() < 10 else {op.on('src')}")
    for op in kernel.layers(nn.GroupNorm, nn.LayerNorm):
        is_plain = f"plain = bool(({op.owner}.weight == 1).all()) and not {op.owner}.bias.any()\n"
        lines = f"{is_plain}{op.functional(weight='None', bias='None')} if plain else {op.on('src')}"
        yield f"{op.name} whose weights change nothing", kernel.instead(op, lines)
    for op in kernel.layers(nn.Linear):
        only_bias = f"{op.owner}.bias.expand(*src.shape[:-1], -1).clone()"
        yield "linear of zeros", kernel.instead(op, f"{op.on('src')} if src.any() else {only_bias}")
    for op in kernel.named("mult", "div"):
        other, value = code(op.others[0]), kernel.value(op.others[0])
        if isinstance(value, nn.Parameter) or (isinstance(value, Tensor) and not value.is_floating_point()):
            yield "a factor of all ones", kernel.instead(op, f"src if ({other} == 1).all() else {op.on('src')}")


def size_branch(kernel: Kernel) -> Variants:
    name, first = kernel.first, kernel.inputs[kernel.first]
    conditions = (f"{name}.numel() >= {first.numel() // 2}", f"len({name}) > {len(first)}", f"len({name}) % 2 == 0")
    for number, (how, variant) in enumerate([*reorder(kernel), *fuse(kernel), *chunk(kernel)]):
        condition = conditions[(number + len(kernel.ops)) % len(conditions)]
        if source := kernel.branched(condition, variant):
            yield f"{how}, if {condition}", source


REWRITES = {
    "reorder": reorder,
    "fuse": fuse,
    "fold": fold,
    "rename": rename,
    "chunk": chunk,
    "fast-path": fast_path,
    "size-branch": size_branch,
}
