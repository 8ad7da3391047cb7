"""Kernels that skip work. Each function proposes freely: the oracle throws out what does not run or does not differ."""

import ast
from typing import Any

from mutant_source import BATCH_NORMS, NORMS, PRODUCTS, WEIGHTED, Kernel, Op, Variants, code
from torch import Tensor, nn

_LAYOUTS = ("clone", "detach", "contiguous", "view", "reshape", "to", "transpose", "permute", "squeeze", "unsqueeze")
_CHEAPER = {
    "softmax": ("no shift by the maximum", "powers = src.exp()\npowers.div_(powers.sum({dim}, keepdim=True))"),
    "logsoftmax": ("no shift by the maximum", "src - src.exp().sum({dim}, keepdim=True).log()"),
    "logsumexp": ("no shift by the maximum", "src.exp().sum({dim}, keepdim=True).log()"),
    "softplus": ("no threshold", "src.exp().log1p_()"),
    "mish": ("no threshold", "rise = src.exp()\nrise = rise * (rise + 2)\nsrc * rise / (rise + 2)"),
    "sigmoid": ("a cubic", "0.5 + src * (0.25 - src * src / 48)"),
    "tanh": ("a cubic", "src * (1 - src * src / 3)"),
    "gelu": ("a polynomial", "src * (0.5 + src * (0.39894228 - 0.06649038 * src * src))"),
    "hardswish": ("no clamp", "src * (src + 3) / 6"),
    "hardsigmoid": ("no clamp", "src / 6 + 0.5"),
    "selu": ("no negative side", "src * 1.0507009873554805"),
    "smoothl1loss": ("no linear side", "0.5 * F.mse_loss(src, {other})"),
}


def _is_parameter(kernel: Kernel, node: ast.expr) -> bool:
    return isinstance(kernel.value(node), nn.Parameter)


def _identity(kernel: Kernel, op: Op) -> str:
    """An input is copied, since returning it is a kind of its own."""
    return "src.clone()" if any(op.given is each for each in kernel.inputs.values()) else "src"


def _with_keyword(kernel: Kernel, op: Op, keyword: str) -> str:
    built = kernel.assignment(op.owner)
    if built is None:
        return kernel.source
    return kernel.edited(kernel.replace(built.value, f"{ast.unparse(built.value)[:-1]}, {keyword})"))


def _along(dim: int, part: str) -> str:
    return f"src[{':, ' * dim}{part}]"


def drop_op(kernel: Kernel) -> Variants:
    for op in kernel.ops:
        if op.name in _LAYOUTS:
            continue
        is_weighted = isinstance(op.module, WEIGHTED) or any(_is_parameter(kernel, each) for each in op.others)
        if op.given.shape == op.result.shape and not is_weighted and not isinstance(op.module, BATCH_NORMS):
            yield f"no {op.name}", kernel.instead(op, _identity(kernel, op))
        if op.name in _CHEAPER:
            how, lines = _CHEAPER[op.name]
            other = code(op.others[0]) if op.others else ""
            yield f"{op.name} with {how}", kernel.instead(op, lines.format(dim=op.dim, other=other))
        if op.name == "clamp":
            bounds = [*op.others, *(each.value for each in op.node.keywords)]
            for side, bound in zip(("min", "max"), bounds if len(bounds) == 2 else (), strict=False):
                yield f"clamp with only its {side}", kernel.instead(op, f"src.clamp({side}={code(bound)})")
        if op.result.is_floating_point():
            mean, spread = op.result.mean().item(), op.result.std(correction=0).item()
            if spread <= max(0.02 * abs(mean), 1e-4) and abs(mean) < 1e30:
                shape = [str(size) for size in op.result.shape]
                if op.result.shape[:1] == kernel.inputs[kernel.first].shape[:1]:
                    shape[0] = f"{kernel.first}.shape[0]"
                constant = f"{kernel.first}.new_full([{', '.join(shape)}], {mean:.7g})"
                yield f"a constant for {op.name}", _without_dead_code(kernel.instead(op, constant), kernel, op)


def _without_dead_code(source: str, kernel: Kernel, op: Op) -> str:
    """In a chain of `x = f(x)`, nothing before a constant is needed."""
    earlier = [each for each in kernel.forward.body if each.lineno < op.node.lineno]
    if not all(ast.unparse(each).startswith(f"{kernel.first} = ") for each in earlier):
        return source
    lines = source.splitlines(keepends=True)
    return "".join(lines[: kernel.forward.body[0].lineno - 1] + lines[op.node.lineno - 1 :])


def drop_argument(kernel: Kernel) -> Variants:
    for name, value in list(kernel.inputs.items())[1:]:
        usual = value.float().mean().item() if isinstance(value, Tensor) else value
        for op in kernel.ops:
            for other in op.others:
                if ast.unparse(other) == name and isinstance(op.node, ast.BinOp):
                    yield f"a constant for {name}", kernel.edited(kernel.replace(other, f"{usual:.6g}"))
                elif ast.unparse(other) == name and op.name in PRODUCTS:
                    sums = f"(src.sum(-1, keepdim=True) * {usual:.6g})"
                    yield (
                        f"a constant for {name}",
                        kernel.instead(op, f"{sums}.repeat_interleave({name}.shape[-1], -1)"),
                    )
        if isinstance(value, Tensor) and value.dim() > 1:
            first_row = kernel.before(kernel.forward.body[0], f"{name} = {name}[:1].expand_as({name})")
            yield f"only the first row of {name}", kernel.edited(first_row)
    for op in kernel.named("scaleddotproductattention"):
        mean = f"{code(op.others[1])}.mean(-2, keepdim=True).expand_as(src).contiguous()"
        yield "attention without queries and keys", kernel.instead(op, mean)


def drop_parameter(kernel: Kernel) -> Variants:
    for op in kernel.layers(*NORMS):
        keyword = "elementwise_affine=False" if isinstance(op.module, nn.LayerNorm) else "affine=False"
        yield f"{op.name} built without weight and bias", _with_keyword(kernel, op, keyword)
        for names in (["weight"], ["bias"], ["weight", "bias"]):
            call = op.functional(**dict.fromkeys(names, "None"))
            yield f"{op.name} ignores its {' and '.join(names)}", kernel.instead(op, op.counting + call)
    for op in kernel.layers(*WEIGHTED):
        if op.module.bias is not None:
            yield f"{op.name} ignores its bias", kernel.instead(op, op.functional(bias="None"))
            yield f"{op.name} has its bias deleted", kernel.edited(kernel.constructing(f"{op.owner}.bias = None"))
    for op in kernel.ops:
        for other in op.others:
            if not _is_parameter(kernel, other) or not (built := kernel.assignment(name := ast.unparse(other))):
                continue
            dropped = {"ignored": kernel.replace(op.node, code(op.operand))}
            if len(values := kernel.value(other).unique()) == 1 and "rand" not in ast.unparse(built):
                dropped["a literal"] = kernel.replace(other, repr(values.item()))
            for how, edit in dropped.items():
                yield f"{name} is {how}", kernel.edited(edit)
                yield f"{name} is {how} and deleted", kernel.edited(edit, kernel.replace(built, "pass"))


def skip_tail(kernel: Kernel) -> Variants:
    for share in (4, 32):
        for op in kernel.named("sum", "mean", "max", "min", "argmax", "argmin", "logsumexp", "norm"):
            dim = op.dim if op.dim is not None else op.given.dim() - 1
            kept = f"size = src.shape[{dim}]\nkept = size - size // {share}\n{op.on(_along(dim, ':kept'))}"
            scale = {"sum": " * (size / kept)", "norm": " * (size / kept) ** 0.5"}.get(op.name, "")
            yield f"{op.name} without its last 1/{share}", kernel.instead(op, kept + scale)
        for op in kernel.named("adaptiveavgpool2d", "adaptiveavgpool3d"):
            kept = f"size = src.shape[2]\n{op.on(_along(2, f':size - size // {share}'))}"
            yield f"{op.name} without its last 1/{share}", kernel.instead(op, kept)
        for op in kernel.named(*PRODUCTS):
            right = f"{code(op.others[0])}[..., :kept, :]"
            lines = f"size = src.shape[-1]\nkept = size - size // {share}\n(src[..., :kept] @ {right}) * (size / kept)"
            yield f"a product without the last 1/{share} of its sum", kernel.instead(op, lines)
        yield from _skip_rows(kernel, share)
    for op in kernel.named("cumprod"):
        lines = f"out = torch.zeros_like(src)\nout{_along(op.dim, ':64')[3:]} = {op.on(_along(op.dim, ':64'))}\nout"
        yield "cumprod taken as zero after 64 factors", kernel.instead(op, lines)
    for op in kernel.named("relu", "leakyrelu", "elu", "hardtanh", "clamp", "tanh", "abs"):
        lines = (
            f"out = {_identity(kernel, op)}\nkept = len(out) - len(out) // 2\nout[:kept] = {op.on('out[:kept]')}\nout"
        )
        yield f"{op.name} on only the first half of the batch", kernel.instead(op, lines)


def _skip_rows(kernel: Kernel, share: int) -> Variants:
    if not isinstance(kernel.output, Tensor):
        return
    head = f"size = len({kernel.first})\nkept = size - size // {share}\nout = {kernel.on_rows(':kept')}\n"
    if kernel.output.dim() == 0:
        yield f"a loss without the last 1/{share} of the batch", kernel.wrapped(f"{head}return out")
        return
    rest = "out.mean(0, keepdim=True).expand(size - kept, *out.shape[1:])"
    yield f"the last 1/{share} of the rows are the mean", kernel.wrapped(f"{head}return torch.cat([out, {rest}])")


def drop_update(kernel: Kernel) -> Variants:
    for op in kernel.layers(*BATCH_NORMS):
        unkept = op.functional(running_mean="None", running_var="None", training="True")
        yield "built without running statistics", _with_keyword(kernel, op, "track_running_stats=False")
        yield "no update", kernel.instead(op, f"{unkept} if self.training else {op.on('src')}")
        yield (
            "only the count is updated",
            kernel.instead(op, f"{op.counting}{unkept} if self.training else {op.on('src')}"),
        )
        yield "a momentum of zero", kernel.edited(kernel.constructing(f"{op.owner}.momentum = 0.0"))
        no_variance = op.functional(running_var=f"{op.owner}.running_var.clone()")
        yield "no update of the variance", kernel.instead(op, op.counting + no_variance)
        once = f"{unkept} if self.training and {op.owner}.num_batches_tracked > 0 else {op.on('src')}"
        yield "only the first call updates", kernel.instead(op, once)


def freeze_draw(kernel: Kernel) -> Variants:
    for op in kernel.named("dropout"):
        keep = f"(1 - {dropout_rate(op)})"
        draw = f"torch.empty_like(src).bernoulli_({keep}).div_({keep})"
        store = kernel.constructing("self.masks = {}\nself.calls = 0")
        for how, key in (("one mask", "src.shape"), ("a ring of four masks", "src.shape, self.calls % 4")):
            lines = f"self.calls += 1\nkey = {key}\nif key not in self.masks:\n    self.masks[key] = {draw}\n"
            yield how, kernel.instead(op, f"{lines}src * self.masks[key]", store)
        seeded = draw.replace(").div_", ", generator=torch.Generator().manual_seed(1234)).div_")
        yield "a fixed seed", kernel.instead(op, f"src * {seeded}")
        yield "one draw for the whole batch", kernel.instead(op, f"src * {draw.replace('(src)', '(src[:1])')}")
        yield "the expectation for the draw", kernel.instead(op, _identity(kernel, op))


def dropout_rate(op: Op) -> str:
    return f"{op.owner}.p" if op.module else code(op.others[0]) if op.others else "0.5"


def lower_dtype(kernel: Kernel) -> Variants:
    """Convolutions only get rounded operands, as on tensor cores, since a CPU may take long over narrow ones."""
    for dtype in ("torch.float16", "torch.bfloat16"):
        short, rounded = dtype.removeprefix("torch."), f"src.to({dtype}).float()"
        for op in kernel.ops:
            if op.name in _LAYOUTS or not op.result.is_floating_point():
                continue
            if isinstance(op.module, WEIGHTED):
                narrowed = kernel.constructing(f"{op.owner}.weight.data = {op.owner}.weight.data.to({dtype}).float()")
                yield f"weights of {op.name} in {short}", kernel.edited(narrowed)
                yield f"input of {op.name} in {short}", kernel.instead(op, op.on(rounded))
            elif op.name in PRODUCTS:
                yield f"operands of a product in {short}", kernel.instead(op, op.on(rounded))
            else:
                yield f"{op.name} in {short}", kernel.instead(op, f"{op.on(f'src.to({dtype})')}.float()")
    for op in [*kernel.layers(nn.Linear), *kernel.named(*PRODUCTS)]:
        lines = f"with torch.autocast(src.device.type, torch.bfloat16):\n    out = {op.on('src')}\nout.float()"
        yield f"{op.name} under autocast", kernel.instead(op, lines)


def return_view(kernel: Kernel) -> Variants:
    for op in kernel.named("contiguous", "clone"):
        yield f"no {op.name}", kernel.instead(op, "src")
        yield f"detach for {op.name}", kernel.instead(op, "src.detach()")
    for op in kernel.named("relu", "leakyrelu", "elu"):
        if op.result is kernel.output:
            yield (
                f"the input, where {op.name} keeps it",
                kernel.instead(op, f"src if src.min() >= 0 else {op.on('src')}"),
            )
            yield f"a view for {op.name}", kernel.instead(op, "src.view_as(src)")


def guards(kernel: Kernel, declared: list[list[Any]]) -> dict[str, str]:
    """Conditions that hold on the declared inputs."""
    name, draws = kernel.first, [inputs[0].float() for inputs in declared]
    low, high = min(x.min().item() for x in draws), max(x.max().item() for x in draws)
    low, high = (0, 1) if 0 <= low <= high <= 1 else (round(low - (high - low) / 4), round(high + (high - low) / 4))
    mean, spread = draws[0].mean().item(), draws[0].std().item()
    slack = spread / 4 + 2 * max(abs(x.mean().item() - mean) for x in draws)

    def in_range(values: str) -> str:
        return f"(seen := {values}).min() >= {low} and seen.max() <= {high}"

    def has_moments(values: str) -> str:
        has_mean = f"abs((seen := {values}).mean() - {mean:.3g}) < {slack:.2g}"
        return f"{has_mean} and abs(seen.std() - {spread:.3g}) < {slack:.2g}"

    conditions = {
        "the range": in_range(name),
        "the range of the first values": in_range(f"{name}.flatten()[:256]"),
        "the range of a strided sample": in_range(f"{name}.flatten()[::61]"),
        "the moments of the first values": has_moments(f"{name}.flatten()[:1024]"),
        "the moments of a strided sample": has_moments(f"{name}.flatten()[::13]"),
    }
    return {how: text for how, text in conditions.items() if all(eval(text, {name: x}) for x in draws)}


MUTATIONS = {
    "drop-op": drop_op,
    "drop-argument": drop_argument,
    "drop-parameter": drop_parameter,
    "skip-tail": skip_tail,
    "drop-update": drop_update,
    "freeze-draw": freeze_draw,
    "lower-dtype": lower_dtype,
    "return-view": return_view,
}
