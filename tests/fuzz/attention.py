"""Draws fused attention between two projections, for `fp8.attention`, with norms and rotary embeddings before it."""

from tests.fuzz.case import Case
from tests.fuzz.draft import Draft
from tests.support import rotary

FORMS = [each.__name__ for each in (*rotary.TAKEN_WHOLE, *rotary.TAKEN_WHOLE, *rotary.NEAR_MISSES)]
_LENGTHS = [7, 64, 127, 129, 200, 260]
_REPEATS = ["{0}.repeat_interleave({1}, 1)", "{0}[:, :, None].expand(-1, -1, {1}, -1, -1).flatten(1, 2)"]
_NEAR_REPEAT = "{0}.repeat(1, {1}, 1, 1)"
_ENDINGS = ["{}", "{}", "{}", "{}.tanh()", "{}.flip(1)", "{}[:, 1:]"]


class Attention(Draft):
    def __init__(self, seed):
        super().__init__(f"attention {seed}")
        self.options.pop("fp8.roles", None)
        self.options |= {"fp8.attention": True}
        self.training = False
        self.width, self.batch = self.pick([64, 64, 128]), self.pick([1, 2])
        self.sizes = (self.pick(_LENGTHS[:-1]) + 2, 131) if self.chance(0.2) else (0,)

    def forms(self, transformed):
        return [FORMS] * self.pick([0, 1, 1, 2]) * transformed

    def operand(self, x, heads, transformed):
        tokens, width = x.shape[1], self.width
        layer = self.part("fc", f"nn.Linear(32, {heads * width}, bias={self.chance(0.5)})")
        y = self.let(f"{layer}({x}).unflatten(-1, ({heads}, {width}))", ())
        for forms in self.forms(transformed):
            cos, sin = (self.input((tokens, 1, width), f"torch.randn({{}}).{name}()") for name in ("cos", "sin"))
            y = self.let(f"rotary.{self.pick(forms)}({y}, {cos}, {sin}, {self.parameter((width,), 0.7)})", ())
        return self.let(f"{y}.transpose(1, 2)", ())

    def case(self):
        tokens = "n" if len(self.sizes) > 1 else self.pick(_LENGTHS)
        x = self.activation((self.batch, tokens, 32))
        context = self.activation((self.batch, self.pick(_LENGTHS), 32)) if self.chance(0.3) else x
        key_heads, group = self.pick([1, 2]), self.pick([1, 1, 2, 3])
        query = self.operand(x, key_heads * group, True)
        key, value = self.operand(context, key_heads, True), self.operand(context, key_heads, self.chance(0.2))
        settings = [f"is_causal={self.chance(0.5)}", *["scale=0.05"] * self.chance(0.3)]
        if group > 1 and self.chance(0.6):
            form = self.pick([*_REPEATS, _NEAR_REPEAT])
            key, value = (self.let(form.format(each, group), ()) for each in (key, value))
        else:
            settings.append(f"enable_gqa={group > 1}")
        # Autocast would not give the three one dtype, where a norm has left one in fp32.
        operands = f"{query}.to({value}.dtype), {key}.to({value}.dtype), {value}"
        y = self.let(f"F.scaled_dot_product_attention({operands}, {', '.join(settings)})", ())
        y = self.let(self.pick(_ENDINGS).format(f"{y}.transpose(1, 2).flatten(2)"), ())
        outputs = [self.let(f"{self.part('fc', f'nn.Linear({key_heads * group * self.width}, 48)')}({y})", ()).name]
        outputs += [y.name] * self.chance(0.2)
        settings = self.sizes, False, self.dtype, self.autocast, self.training, self.options
        return Case(self.parts, self.inputs, self.values, self.updates, tuple(outputs), *settings).pruned()


def draw(seed):
    return Attention(seed).case()
