"""Mistakes in a spec are refused at their line, and no name or docstring can break the CUDA."""

import time

import numpy as np
import pytest
from spec_texts import load_operators
from support import assert_same, f32, normal

import mirgen as mg
from mirgen.backends.cuda.nvrtc import compile_cubin
from mirgen.language.builder import MAX_NODES
from mirgen.plan.targets import DEFAULT_TARGET

SPEC = """\
import numpy as np, mirgen as mg
tokens, other = mg.Dim("tokens"), mg.Dim("other")
hidden = mg.Dim("hidden", static=True)
row, state = mg.Tensor(mg.f32, tokens, hidden), mg.Tensor(mg.f32, tokens, hidden, mutable=True)
@{decorator}
def op({parameters}):
    {body}
"""
DECORATOR_LINE, BODY_LINE = 5, 7
OPERATOR = 'mg.operator(x=row, y=state, variants=[{"hidden": 24}])'
KERNEL = 'mg.kernel(template="own.cu.j2", grid=1, block=32, x=row, variants=[{"hidden": 8}])'


def build(folder, decorator=OPERATOR, parameters="x, y", body="return x"):
    path = folder / "spec.py"
    path.write_text(SPEC.format(decorator=decorator, parameters=parameters, body=body), "utf-8")
    (operator,) = load_operators(path)
    return operator, operator._launcher.listed_variants[0].plan


def refusal(*arguments, **options):
    with pytest.raises(mg.MirgenError) as caught:
        build(*arguments, **options)
    return str(caught.value)


@pytest.mark.parametrize(
    ("body", "message"),
    [
        ("return x + x[:, :5]", "cannot add shapes [tokens, hidden] and [tokens, 5]"),
        ("return mg.concat([x, x[:, None]])", "cannot concat shapes"),
        ("return x.reshape(tokens, 5, -1)", "cannot reshape [tokens, hidden]"),
        ("y.store(x[:, :5])", "cannot broadcast"),
        ("return x if x > 0 else y", "Python cannot branch on it"),
        ("return max(x, y)", "Python cannot branch on it"),
        ("return 0 < x < 1", "Python cannot branch on it"),
        ("return x if tokens > 4 else y", "Python cannot branch on it"),
        ("return sum(x)", "cannot loop over a value"),
        ("return x * float(x)", "no Python number"),
        ("return mg.arange(other)", "unknown dim other"),
        ("return mg.sum(x, axis=2)", "cannot reduce over axis 2"),
        ("return x[1:]", "cannot slice tokens"),
        ("return x[:, 24]", "index 24 is outside"),
        ("return x[:, 3:3]", "is empty"),
        ("return x[x > 0]", "ids must be integers"),
        ("return x[:, [1, 2]]", "cannot index with list"),
        ("return x % 2", "take integers"),
        ("return x ** 0.5", "** takes a whole power"),
        ("return x + np.ones(24)", "pass it as an mg.Tensor"),
        ("return np.ones(24) + x", "pass it as an mg.Tensor"),
        ("return np.exp(x)", "NumPy cannot compute with a value"),
        ("return np.mean(x, axis=-1)", "NumPy cannot compute with a value"),
        ("return x.T", "no .T; use .transpose"),
        ("return x @ y", "no @; mg.matmul"),
        ("return x.float()", "no .float; use .to(type)"),
        ("return x.mean(-1)", "no .mean; use operators and functions"),
        ("return mg.max(x, y)", "mg.maximum"),
        ("return mg.sum(x, dim=-1)", "TypeError"),
        ("return mg.quantize(x, mg.fp8_row, rule='floor')", "rule must be"),
        ("x[:, 0] = 1", "values do not change"),
        ("x.store(y)", "mutable=True"),
        ("y.store(x); y.store(x)", "y is stored twice"),
        ("return x.to(mg.nvfp4)", "use mg.quantize"),
        ("return x.scales", "only a quantized tensor"),
        ("return mg.quantize(x, mg.mxfp4)", "multiple of 32"),
        ("return mg.quantize(x[:, :16], mg.nvfp4)", "needs a global_scale"),
        ("return mg.quantize(x, mg.fp8_row, layout='tiled')", "the layout of fp8_row"),
        ("return mg.quantize(x, mg.Format('odd', mg.e2m1, 3, mg.f32))", "block must be"),
        ("return mg.arange(2**16)[:, None] + mg.arange(2**16)", "more than 2^30"),
        ("return op(x, y)", "calls itself"),
    ],
)
def test_a_mistake_in_the_body_names_its_line(tmp_path, body, message):
    found = refusal(tmp_path, body=body)
    assert found.startswith(f"spec.py:{BODY_LINE}: ")
    assert message in found


@pytest.mark.parametrize(
    ("options", "parameters", "message"),
    [
        ("x=row", "x, y", "takes y, but does not declare it"),
        ("x=row, y=row", "x", "declares y, but does not take it"),
        ("row", "x", "declare each parameter by name"),
        ("x=mg.f32", "x", "x must be an mg.Tensor"),
        ("x=mg.Tensor(float, tokens)", "x", "a Tensor's type is"),
        ("x=mg.Tensor(mg.f32, 'tokens')", "x", "axes are mg.Dim"),
        ("x=row, y=mg.Scalar(mg.i32, max=other)", "x, y", "unknown dim other"),
        ("x=row, y=mg.Tensor(mg.f32, mg.Dim('hidden'))", "x, y", "two different dims"),
        ("x=row, y=mg.Scalar(mg.f32, min=0)", "x, y=-1.0", "the default of y"),
        ("x=row, variants=[{'hiden': 8}]", "x", "'hiden' is not a static dim"),
        ("x=row, variants=[{hidden: 8}]", "x", 'so write "hidden"'),
        ("x=row, schedule=mg.Schedule(threads_per_row=48)", "x", "impossible schedule"),
        ("x=row, schedule=mg.Schedule(threads_per_row=512, rows_per_block=4)", "x", "impossible"),
        ("x=row, schedule=mg.Schedule(vector=3)", "x", "impossible schedule"),
        ("x=mg.Tensor(mg.f32, 8), schedule=mg.Schedule(rows_per_block=33)", "x", "impossible"),
        ("x=row, out=row", "x, out", "'out' has a name that launchers reserve"),
        ("x=row, stream=row", "x, stream", "'stream' has a name that launchers reserve"),
        ("x=mg.Tensor(mg.f32, mg.Dim('a */ b'))", "x", "'a */ b' must be a Python identifier"),
    ],
)
def test_a_mistake_in_the_declaration_names_its_line(tmp_path, options, parameters, message):
    found = refusal(tmp_path, f"mg.operator({options})", parameters)
    assert found.startswith(f"spec.py:{DECORATOR_LINE}: ")
    assert message in found


@pytest.mark.parametrize(
    ("body", "message"),
    [("pass", "returns nothing"), ("return x, y", "not tuple"), ("return {'a b': x}", "'a b'")],
)
def test_a_wrong_result_names_the_operator(tmp_path, body, message):
    found = refusal(tmp_path, body=body)
    assert found.startswith(f"spec.py:{DECORATOR_LINE}: ")
    assert message in found


@pytest.mark.parametrize(
    ("function", "count", "message"),
    [(mg.silu, 1, "mirgen.ops takes arrays"), (mg.matmul, 2, "ops.linear takes arrays")],
)
def test_a_function_of_the_language_refuses_arrays(function, count, message):
    with pytest.raises(mg.MirgenError, match=message):
        function(*[normal(4, 32)] * count)


@pytest.mark.parametrize("kind", [np.float32, np.float64, np.int64])
def test_a_numpy_scalar_may_come_first(kind):
    @mg.operator(x=mg.Tensor(mg.f32, 24))
    def op(x):
        return mg.where(kind(0) < x, kind(2) * x, kind(1) - x)

    x = normal(24, dtype=f32)
    assert_same(op(x), np.where(x > 0, 2 * x, 1 - x))


@pytest.mark.backends("emulator", "cupy")
@pytest.mark.parametrize(
    "names",
    [
        "int float double größe grösse",
        "args block i thread row",
        "load Vector u8 ALIGNED threadIdx",
        "名前 名 NULL linux errno",
        "x_row x x_stride0 uint4 min",
    ],
)
def test_any_name_works(backend, tmp_path, names):
    a, b, scalar, local, dim = names.split()
    tensor = f"mg.Tensor(mg.f32, mg.Dim({dim!r}), 24)"
    decorator = f"mg.operator({a}={tensor}, {b}={tensor}, {scalar}=mg.Scalar(mg.f32))"
    body = f"{local} = {a} - {b}; return {{{a!r}: {local} * {scalar} + mg.max({local})}}"
    operator, plan = build(tmp_path, decorator, f"{a}, {b}, {scalar}", body)
    x, y = normal(3, 24, dtype=f32), normal(3, 24, dtype=f32, seed=1)
    assert_same(backend.run(operator, x, y, 2.0)[0], (x - y) * 2 + (x - y).max(-1, keepdims=True))
    compile_cubin(plan.kernels[0].source, DEFAULT_TARGET)


@pytest.mark.backends("emulator")
def test_docstrings_comments_and_choices_stay_comments(backend, tmp_path):
    text = 'a */ /* """ {{ x }} {% if %} «0» \0helpers\0 \r#error \u2028 ??/\n#error \\'
    decorator = f"mg.operator(x=mg.Tensor(mg.f32, tokens, 8), y=mg.Choice({text!r}))"
    body = f"{text!r}\n    z = x + 1  # */ «1» {{{{ \\\n    return z * 2"
    operator, plan = build(tmp_path, decorator, "x, y", body)
    x = normal(3, 8, dtype=f32)
    assert_same(backend.run(operator, x, text), (x + 1) * 2)
    compile_cubin(plan.kernels[0].source, DEFAULT_TARGET)


@pytest.mark.parametrize("name", ["int", "größe", "load", "signature", "x_stride0"])
def test_a_kernel_refuses_names_that_its_template_could_not_use(tmp_path, name):
    found = refusal(tmp_path, KERNEL.replace("x=row", f"x=row, {name}=row"), f"x, {name}")
    assert found.startswith(f"spec.py:{DECORATOR_LINE}: ")
    assert repr(name) in found


@pytest.mark.parametrize(
    ("template", "message"),
    [
        (None, "spec.py:5: no template 'own.cu.j2'"),
        ("void f() {}", "spec.py:5: own.cu.j2 must open its kernel with {{ signature }}"),
        ("{{ signature }} {\n  {{ hiden }};\n}", "own.cu.j2:2: 'hiden' is undefined"),
        ("{{ signature }} {\n\n{% if %}\n}", "own.cu.j2:3: "),
    ],
)
def test_a_mistake_in_a_template_is_located(tmp_path, template, message):
    if template:
        (tmp_path / "own.cu.j2").write_text(template)
    assert refusal(tmp_path, KERNEL, "x").startswith(message)


@pytest.mark.backends("emulator")
def test_a_compile_error_names_the_templates_line(backend, tmp_path):
    lines = ["{# a", "comment #}", "{{ signature }} {", "{% for n in range(3) %}"]
    lines += ["  int v{{ n }};", "{% endfor %}", "  missing({{ hidden }});", "}"]
    (tmp_path / "own.cu.j2").write_text("\n".join(lines))
    operator, plan = build(tmp_path, KERNEL, "x")
    with pytest.raises(mg.MirgenError, match=r"own\.cu\.j2[(:]7\b"):
        compile_cubin(plan.kernels[0].source, DEFAULT_TARGET)
    with pytest.raises(mg.MirgenError, match=r"own\.cu\.j2:7\b"):
        operator(np.zeros((1, 8), f32))


def chain(folder, step, count):
    """The seconds that it takes to trace and render, and the size of the source."""
    started = time.process_time()
    _, plan = build(
        folder,
        OPERATOR.replace("24", "3072"),
        body=f"for _ in range({count}): x = {step}\n    return x",
    )
    return time.process_time() - started, len(plan.kernels[0].source)


@pytest.mark.parametrize(
    "step", ["x * y + y - 1", "x - mg.max(x) * y", "(x + y)[:, ::-1][:, ::-1]"]
)
def test_five_thousand_nodes_take_linear_time(tmp_path, step, monkeypatch):
    monkeypatch.setenv("MIRGEN_ANY_SIZE", "1")
    small_time, small_size = chain(tmp_path, step, 200)
    large_time, large_size = chain(tmp_path, step, 1700)
    assert large_size < 10 * small_size
    assert large_time < 25 * small_time  # Quadratic growth would give 72.


@pytest.mark.parametrize(
    ("step", "count", "message"),
    [
        ("x + y", 10**9, f"spec.py:{BODY_LINE}: the graph has more than {MAX_NODES:,} nodes"),
        ("x + mg.concat([x[:, 1:], x[:, :1]])", 200, "spec.py:5: op needs too much code"),
        ("x - mg.mean(x)", 3000, "spec.py:5: op needs about .* the limit is 250,000"),
    ],
)
def test_too_large_a_graph_is_refused_quickly(tmp_path, step, count, message):
    started = time.process_time()
    with pytest.raises(mg.MirgenError, match=message):
        chain(tmp_path, step, count)
    assert time.process_time() - started < 15


@pytest.mark.parametrize(
    ("step", "width", "allowed", "refused"),
    [
        (lambda x: mg.where(x == mg.max(x), -np.inf, x), 151_936, 20, 50),
        (mg.gelu_erf, 4096, 20, 400),
    ],
)
@pytest.mark.parametrize("in_epilogue", [False, True])
def test_what_would_compile_for_minutes_is_refused(step, width, allowed, refused, in_epilogue):
    def plan(count):
        tokens = mg.Dim("tokens")

        @mg.operator(x=mg.Tensor(mg.f16, tokens, width), weight=mg.Tensor(mg.f16, width, 64))
        def repeated(x, weight):
            x = mg.matmul(x[:, :64], weight) if in_epilogue else x.to(mg.f32)
            for _ in range(count):
                x = step(x)
            return x

        return repeated._launcher.listed_variants[0].plan

    assert plan(allowed).kernels
    with pytest.raises(mg.MirgenError, match="compiling them would take minutes"):
        plan(refused)


def test_unpacking_the_results_of_a_step_is_explained(tmp_path):
    body = "ids, _ = ops.route(x, 2); return ops.moe_dispatch(ids, 24).counts"
    decorator = OPERATOR.replace("operator", "pipeline")
    message = refusal(tmp_path, decorator, body=f"from mirgen import ops; {body}")
    assert f"spec.py:{BODY_LINE}: moe_dispatch: ids must be a value" in message
    assert "take them by name" in message
