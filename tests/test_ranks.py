"""Real MPI jobs, on loopback."""

import json
import os
import subprocess
from pathlib import Path

import numpy as np
import pytest
import soundfile

import loopgrad as lg
from benchmarks.loopback import MPIEXEC, launch
from tests.support.commands import overridden

EXAMPLES = Path(__file__).parents[1] / "examples"
TRAIN = "train text in.txt --cell gru --hidden 16 --layers 2 --batch 7 --window 64 --dropout 0.2 --epochs 1"
pytestmark = [
    pytest.mark.skipif(not MPIEXEC.exists(), reason="needs mpiexec, from the mpich wheel"),
    pytest.mark.usefixtures("text_file", "command"),
]


def job(ranks, *arguments, **variables):
    return subprocess.run(**launch(ranks, *arguments, **variables), capture_output=True, timeout=900)


def loopgrad(ranks, line):
    return job(ranks, "-m", "loopgrad", *overridden(line.split()))


def assert_same_model(a, b):
    """In the best weights, the latest ones and the optimizer's state."""
    first, second = (lg.flatten(lg.load(path))[0] for path in (a, b))
    np.testing.assert_allclose(first, second, atol=5e-5)


@pytest.mark.slow
@pytest.mark.parametrize(("ranks", "flags"), [(2, ""), (3, "--batch 2 --window 256")])
def test_any_number_of_ranks_gives_the_same_text_model(command, ranks, flags):
    alone = command(f"{TRAIN} {flags} --json --out one").json
    result = loopgrad(ranks, f"{TRAIN} {flags} --json")
    assert result.returncode == 0, result.stderr
    assert json.loads(result.stdout)["value"] == pytest.approx(alone["value"], rel=1e-5)
    assert result.stderr.count("epoch 1/1") == 1 and f"on {ranks} ranks" in result.stderr
    assert sorted(os.listdir()) == ["in.safetensors", "in.txt", "one"]
    assert_same_model("one", "in.safetensors")


@pytest.mark.slow
def test_any_number_of_ranks_gives_the_same_model_for_the_other_recurrent_tasks(command, text):
    rng = np.random.default_rng(0)
    wave = np.sin(np.arange(200) / 3) + rng.normal(0, 0.1, 200)
    Path("series.csv").write_text("y\n" + "".join(f"{y:.3f}\n" if y < 1.1 else "NA\n" for y in wave))
    rows = "".join(f"{line},{'cat' in line}\n" for line in text.splitlines()[:60])
    Path("texts.csv").write_text(f"text,label\n{rows}", encoding="utf-8")
    sound = rng.uniform(-0.5, 0.5, 16_000)
    soundfile.write("in.wav", sound, 8000)
    soundfile.write("out.wav", np.tanh(3 * sound), 8000)
    jobs = {
        "series": "series.csv",
        "sequences": "texts.csv --text text",
        "audio": "in.wav out.wav --window 400",
    }
    lines = [
        f"train {kind} {files} --hidden 8 --epochs 1 --batch 7 --out {kind}" for kind, files in jobs.items()
    ]
    Path("all.py").write_text(
        "import contextlib, sys, loopgrad.cli\n"
        "for line in sys.argv[1:]:\n"
        "    with contextlib.suppress(SystemExit):\n"
        "        loopgrad.cli.main(line.split())\n"
    )
    for line in lines:
        assert command(f"{line}1").status == 0
    for ranks in (2, 3):
        said = job(ranks, "all.py", *(f"{line}{ranks}" for line in lines)).stderr
        assert said.count(f"on {ranks} ranks") == 3, said
        for kind in jobs:
            assert_same_model(f"{kind}1", f"{kind}{ranks}")


@pytest.mark.slow
def test_a_mistake_that_all_ranks_meet_is_said_once():
    result = loopgrad(2, "train text absent.txt")
    assert result.returncode == 1 and result.stderr.count("Error") == 1
    assert result.stderr.endswith("Error: absent.txt: No such file or directory\n")


@pytest.mark.slow
def test_a_rank_that_fails_ends_the_job_and_leaves_a_model_that_resumes(command):
    source = (EXAMPLES / "own_cell.py").read_text()
    trap = (
        "import os\n"
        "from loopgrad.tasks.learner import Learner\n"
        "def step(*args, step=Learner.step):\n"
        "    assert lg.parallel.connect().rank == 0 or not os.path.exists('m'), 'lost'\n"
        "    return step(*args)\n"
        "Learner.step = step\n"
    )
    Path("cell.py").write_text(source + trap)
    flags = "--cell cell.py:MinimalGatedUnit --epochs 3 --out m"
    result = loopgrad(2, f"{TRAIN} {flags}")
    assert result.returncode != 0 and "rank 1 of 2 failed" in result.stderr and "lost" in result.stderr
    assert "Traceback" not in result.stderr
    Path("cell.py").write_text(source)
    resumed = loopgrad(2, f"train text in.txt {flags} --resume --json")
    assert "Resuming after epoch 1" in resumed.stderr
    whole = command(f"{TRAIN} {flags} --out whole --json").json
    assert json.loads(resumed.stdout)["value"] == pytest.approx(whole["value"], rel=1e-4)


@pytest.mark.slow
def test_own_loop_with_unequal_lengths_and_an_uneven_batch():
    one, three = (
        [float(line.split()[-1]) for line in job(ranks, EXAMPLES / "data_parallel.py").stdout.splitlines()]
        for ranks in (1, 3)
    )
    assert len(one) == 6 and one[-1] < one[0] / 5
    np.testing.assert_allclose(three, one, rtol=2e-3)


def test_own_loop_cores_empty_ranks_and_failure():
    Path("own.py").write_text("""
import numpy as np, loopgrad as lg
from loopgrad.runtime.threads import get_threads
with lg.parallel.connect() as world:
    mean = world.average({"g": np.float32([[1, 4, np.nan][world.rank]])}, count=[2, 1, 0][world.rank])
    if world.rank == 0:
        print(mean["g"], mean["g"].dtype, get_threads(), flush=True)
    world.gather(None)
    world.sum(1 / (world.rank - 2))
""")
    result = job(3, "own.py", LOOPGRAD_THREADS="")
    assert result.stdout == f"[2.] float32 {max(1, len(os.sched_getaffinity(0)) // 3)}\n"
    assert (
        result.returncode != 0
        and "rank 2 of 3 failed" in result.stderr
        and "ZeroDivisionError" in result.stderr
    )


@pytest.mark.slow
def test_ensemble_over_seeds():
    result = job(3, "-m", "mpi4py.futures", EXAMPLES / "ensemble.py")
    *members, ensemble = (float(line.split()[-1]) for line in result.stdout.splitlines())
    assert len(set(members)) == 4 and ensemble < np.mean(members), result.stderr
