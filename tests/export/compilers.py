"""Compiling exported C, with every warning an error, and running it under the sanitizers."""

import re
import shutil
import subprocess

import numpy as np
import pytest

STRICT = ["-std=c99", "-Wall", "-Wextra", "-pedantic", "-Werror"]
SANITIZED = ["-fsanitize=address,undefined,float-cast-overflow", "-fno-sanitize-recover=all"]
MAIN = """
#include <stdio.h>
#include "net.h"
static net_state state;
static {x} xs[{steps} * net_INPUTS];
static {y} ys[{steps} * net_OUTPUTS];
int main(void) {{
    const size_t steps = fread(xs, net_INPUTS * sizeof *xs, {steps}, stdin);
    net_reset(&state);
    net_step(&state, xs + (steps - 1) * net_INPUTS, ys);
    net_reset(&state);
    net_step(&state, xs, ys);
    net_run(&state, xs + net_INPUTS, ys + net_OUTPUTS, steps - 1);
    {then}
    return fwrite(ys, sizeof ys, 1, stdout) != 1;
}}
"""


def compile_c(compiler, *args):
    if not shutil.which(compiler):
        pytest.skip(f"there is no {compiler}")
    result = subprocess.run([compiler, *STRICT, *map(str, args)], capture_output=True, text=True)
    assert not result.returncode, result.stderr[:3000]


def run_c(source, xs, then="", compiler="gcc", flags=SANITIZED):
    """The ys, (T, outputs), that ``net.c`` gives for xs, (T, ...). ``then`` is more of ``main``."""
    x, y = re.search(r"const (\w+) \*x, (\w+) \*y", source.with_suffix(".h").read_text()).groups()
    x_type, y_type = ({"float": "float32"}.get(name, name.removesuffix("_t")) for name in (x, y))
    main, program = source.with_name("main.c"), source.with_name("main")
    main.write_text(MAIN.format(x=x, y=y, steps=len(xs), then=then))
    compile_c(compiler, *flags, main, source, "-lm", "-o", program)
    # Nothing is allocated, and the leak checker does not start in every container.
    options = {"capture_output": True, "env": {"ASAN_OPTIONS": "detect_leaks=0"}}
    result = subprocess.run([program], input=np.asarray(xs, x_type).tobytes(), **options)
    assert not result.returncode, result.stderr.decode()[:3000]
    return np.frombuffer(result.stdout, y_type).reshape(len(xs), -1)
