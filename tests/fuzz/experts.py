"""Draws a whole expert block from a seed: router, sort, gather, grouped matmuls, masks and combine.

Each step has its usual spellings, and near misses: valid programs that a rewrite of the usual ones would get wrong.
"""

from tests.fuzz.case import Case
from tests.fuzz.draft import Draft

_NEAR_MISS = 0.12  # the chance at each step
_GATES = [
    "F.silu({y}.chunk(2, -1)[0]) * {y}.chunk(2, -1)[1]",
    "(lambda a, b: F.gelu(b) * a)(*{y}.chunk(2, -1))",
    "(lambda a, b: F.silu(a) * b)(*{y}.split([{n}, {n}], 1))",
    "F.silu({y}[:, :{n}]) * {y}[:, {n}:]",
    "({y}[..., 1::2].clamp(-3, 3) + 1) * F.silu({y}[..., ::2].clamp(max=3))",
    "{y}[:, ::2] * {y}[:, 1::2].sigmoid()",
]
_ODD_GATES = [
    "{y}[:, ::2] * {y}[:, {n}:].sigmoid()",
    "{y}[:, 1:{n} + 1] * {y}[:, :{n}].sigmoid()",
    "{y}.chunk(2, -1)[1].tanh()",
    "(lambda a, b: F.silu(a) * b)(*({y} * torch.linspace(0.5, 2, 2 * {n}, device={y}.device)).chunk(2, -1))",
    "(lambda a, b: F.silu(a) * b)(*{y}.view(-1, {n}, 2).unbind(-1))",
]


class Mixture(Draft):
    def __init__(self, seed):
        super().__init__(f"experts {seed}")
        self.dtype, self.autocast = self.weighted({("bfloat16", ""): 3, ("float32", "bfloat16"): 1})
        self.training = self.training or self.chance(0.5)
        for key in ("fp8.target", "fp8.gemm_backend"):  # which may rule the grouped matmuls out
            self.options.pop(key, None)
        self.tokens = self.pick([1, 2, 5, 16, 21, 37, 70])
        self.sizes = (self.tokens, self.pick([3, self.tokens + 5])) if self.tokens > 1 and self.chance(0.12) else (0,)
        self.rows = "n" if len(self.sizes) > 1 else self.tokens
        self.experts = self.pick([3, 4, 8])
        self.choices = self.pick([k for k in (1, 2, 2, 3, 4, 8) if k <= self.experts])
        self.width, self.inner = self.pick([16, 32, 48, 144]), self.pick([16, 32, 80])
        self.elsewhere = self.chance(0.3)  # some rows are another rank's
        self.masks, self.turned, self.biased = self.elsewhere or self.chance(0.3), self.chance(0.3), self.chance(0.3)

    def say(self, text):
        return self.let(text, ()).name

    def either(self, usual, odd, **names):
        return self.say(self.pick(odd if self.chance(_NEAR_MISS) else usual).format(**names))

    def route(self):
        """No two logits of a token are equal, so that every dtype makes the same choices."""
        shape = self.rows, self.experts + 2 * self.elsewhere
        logits = self.input(shape, "(torch.rand({}).argsort(-1) / 4).requires_grad_()")
        top = self.say(f"{logits}.topk({self.choices})")
        self.weights = self.say(f"{top}[0].softmax(-1)")
        flat = self.say(f"{top}[1].flatten()")
        # What a near miss gives depends on the order of equal ids, which only a stable sort fixes.
        if self.chance(0.5):
            both = self.say(f"{flat}.sort(stable=True)")
            self.ids, self.order = self.say(f"{both}[0]"), self.say(f"{both}[1]")
        else:
            self.order = self.say(f"{flat}.argsort(stable=True)")
            self.ids = self.say(f"{flat}[{self.order}]")
        counts = [
            "torch.histc({i}.float(), {e}, 0, {e} - 1)",
            "({i}[:, None] == torch.arange({e}, device={i}.device)).sum(0)",
        ]
        counted = self.pick(counts[:1] + counts).format(i=self.pick([self.ids, flat]), e=self.experts)
        self.ends = self.say(f"{counted}.cumsum(0, dtype=torch.int32)")

    def hide(self, y):
        """Zeros in the rows of other ranks. Near misses hide more, or with something else."""
        if not self.masks:
            return y
        usual = ["{y}.masked_fill(({i} >= {e})[:, None], 0)", "torch.where({i}.unsqueeze(1) < {e}, {y}, 0)"]
        usual += [usual[0], "{y}.masked_fill((torch.arange(len({y}), device={y}.device) >= {ends}[-1])[:, None], 0)"]
        odd = ["{y}.masked_fill(({i} >= {e} - 1)[:, None], 0)", "{y}.masked_fill(({i} >= {e})[:, None], 0.5)"]
        odd.append("{y}.masked_fill((({i} >= {e}) | ({i} == 1))[:, None], 0)")
        return self.either(usual, odd, y=y, i=self.ids, e=self.experts, ends=self.ends)

    def token_of_each_row(self):
        usual = ["{p} // {k}", "{p} // {k}", "{p}.div({k}, rounding_mode='trunc').int().long()"]
        usual.append("torch.arange({t}, device={p}.device).repeat_interleave({k})[{p}]")
        odd = [
            "{p} % {t}",
            "{p}.roll(1) // {k}",
            "{p} // ({k} + 1)",
            "({p} // {k}).clamp(min=1)",
            "{p}.argsort() // {k}",
        ]
        return self.either(usual, odd, p=self.order, k=self.choices, t=f"len({self.weights})")

    def dispatch(self, x):
        usual = ["{x}[{i}]", "{x}[{i}]", "{x}.index_select(0, {i})", "{x}.gather(0, {i}[:, None].expand(-1, {w}))"]
        usual.append("{x}.repeat_interleave({k}, 0)[{p}]")
        odd = ["{x}[{i} - len({x})]", "{x}.repeat({k}, 1)[{p}]", "{x}[{i}] * {weights}.flatten()[{p}, None]"]
        odd.append("{x}.gather(0, ({i}[:, None] + torch.arange({w}, device={x}.device)) % len({x}))")
        names = {"i": self.token_of_each_row(), "p": self.order, "k": self.choices, "w": self.width}
        return self.hide(self.either(usual, odd, x=x, weights=self.weights, **names))

    def project(self, x, inputs, outputs):
        shape = (self.experts, *((inputs, outputs) if self.turned else (outputs, inputs)))
        weight = self.parameter(shape, inputs**-0.5)
        if self.chance(0.1):
            self.parts[weight.removeprefix("self.")] += ".requires_grad_(False)"
        narrow = ".bfloat16()" * bool(self.autocast)
        x = f"{x}{narrow or f'.to({weight}.dtype)'}.contiguous()"
        y = self.say(f"F.grouped_mm({x}, {weight}{narrow}{'.mT' * (not self.turned)}, offs={self.ends})")
        if self.biased:
            ids = f"{self.ids}.clamp(max={self.experts - 1})" if self.masks else self.ids
            odd = ["{y} + {b}[{i}.flip(0)]", "{y} + {b}[{i}.clamp(min=1)]", "{y} + {b}[({i} - 2).sort()[0]]"]
            y = self.either(["{y} + {b}[{i}]"], odd, y=y, b=self.parameter((self.experts, outputs), 0.3), i=ids)
        return self.hide(y)

    def activate(self, x):
        kind = self.weighted({"joined": 4, "apart": 1, "plain": 1})
        y = self.project(x, self.width, self.inner * (2 if kind == "joined" else 1))
        if kind == "joined":
            return self.either(_GATES, _ODD_GATES, y=y, n=self.inner)
        return self.say(
            f"F.silu({y}) * {self.project(x, self.width, self.inner)}" if kind == "apart" else f"F.gelu({y})"
        )

    def unsort(self, y):
        numbers = "torch.arange(len({p}), device={p}.device)"
        usual = ["{y}[{p}.argsort()]", "torch.empty_like({y}).index_put(({p},), {y})"]
        usual += [
            f"{{y}}[torch.empty_like({{p}}).{put}]"
            for put in (f"index_put(({{p}},), {numbers})", f"scatter(0, {{p}}, {numbers})")
        ]
        usual += ["torch.zeros_like({y}).index_copy(0, {p}, {y})", "torch.ones_like({y}).index_add(0, {p}, {y})"]
        odd = ["{y}[{p}]", "{y}[{p}.argsort(descending=True)]", "{y}[{p}.flip(0).argsort()]"]
        odd += [f"{{y}}[torch.zeros_like({{p}}).index_put(({{p}},), {numbers} // 2)]"]
        odd += [
            "torch.zeros_like({y}).index_add(0, {p} // 2, {y})",
            "torch.zeros_like({y}).index_put(({p}[1:],), {y}[1:])",
        ]
        return self.either(usual, odd, y=y, p=self.order)

    def combine(self, y, base):
        y = self.say(y + self.pick(["", "", f".to(torch.promote_types({y}.dtype, torch.float32))"]))
        kind = self.weighted({"scatter": 2, "weights first": 2, "weights last": 2})
        if kind != "weights last":
            odd = ["{y} * {w}.flatten()[:, None]", "{y} * {w}.flatten()[{p}, None] * {w}.flatten()[:, None]", "{y}"]
            y = self.either(["{y} * {w}.flatten()[{p}, None]"], odd, y=y, w=self.weights, p=self.order)
            y = self.hide(y) if self.chance(0.3) else y
        if kind == "scatter":
            usual = ["{b}.index_add(0, {i}, {y})", "{b}.scatter_add(0, {i}[:, None].expand_as({y}), {y})"]
            usual.append("{b} + torch.zeros_like({b}).index_put(({i},), {y}, accumulate=True)")
            odd = ["{b}.index_add(0, {i}, {y}, alpha=2)", "{b}.index_add(0, {i}[1:], {y}[1:])"]
            return self.either(usual, odd, b=base, i=self.token_of_each_row(), y=f"{y}.to({base}.dtype)")
        odd = ["{y}.view({k}, -1, {n}).transpose(0, 1)", "{y}.view(-1, {n}, {k}).mT"]
        y = self.either(["{y}.view(-1, {k}, {n})"], odd, y=self.unsort(y), k=self.choices, n=self.width)
        if kind == "weights last" and self.chance(0.3):
            usual = ["torch.einsum('tk,tkn->tn', {w}, {y})", "({w}[:, None] @ {y})[:, 0]"]
            odd = ["({w}[:, None].expand(-1, 2, -1) @ {y}).sum(1)", "({y}.mT @ {w}[..., None])[..., 0]"]
            return self.say(f"{base} + {self.either(usual, odd, y=y, w=f'{self.weights}.to({y}.dtype)')}")
        if kind == "weights last":
            odd = ["{y} * {w}[:, :1, None]", "{y} * {w}[0, :, None]", "{y} * {w}[..., None] * {b}[:, None].sigmoid()"]
            y = self.either(["{y} * {w}[..., None]", "{w}.unsqueeze(2) * {y}"], odd, y=y, w=self.weights, b=base)
        odd = [
            "{b} + {y}.mean(1)",
            "{b} + {y}.sum(1) + {y}[:, 0]",
            "{b} + {y}.sum(1) * {y}.sum(2).sum(1, True).sigmoid()",
        ]
        return self.either(["{b} + {y}.sum(1)", "{y}.sum(-2).to({b}.dtype) + {b}"], odd, y=y, b=base)

    def case(self):
        shape = self.rows, self.width
        x = self.state(shape) if self.chance(0.08) else self.activation(shape)
        x = self.say(self.pick([f"{x}", f"F.rms_norm({x}, [{self.width}])", f"{x}.tanh() * 2"]))
        self.route()
        base = f"{x} * 0.25"
        if self.chance(0.3):
            shared = self.part("fc", f"nn.Linear({self.width}, {self.width})")
            base = f"{shared}({x}){self.pick(['', f' * {x}[:, :1].sigmoid()'])}"
        y = self.project(self.activate(self.dispatch(x)), self.inner, self.width)
        outputs = [self.combine(y, self.say(base)), *[y] * self.chance(0.1)]
        dynamic = len(self.sizes) > 1 and self.chance(0.3)
        settings = self.sizes, dynamic, self.dtype, self.autocast, self.training, self.options
        return Case(self.parts, self.inputs, self.values, self.updates, tuple(outputs), *settings).pruned()


def draw(seed):
    return Mixture(seed).case()
