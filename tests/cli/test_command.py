import os
import shutil
import signal
import subprocess
import sys
import unicodedata
from pathlib import Path

import pytest

import loopgrad as lg
from loopgrad.tasks.model_file import load_model
from tests.support.commands import overridden

TRAIN = "train text in.txt --cell gru --hidden 16 --layers 1 --batch 32 --window 16 --epochs 1"
OWN_CELL = Path(__file__).parents[2] / "examples" / "own_cell.py"
pytestmark = pytest.mark.usefixtures("text_file")


def refused(result, *words):
    assert result.status != 0 and result.out == ""
    assert all(word in result.err for word in words), result.err


def test_train_sample_evaluate(command, text):
    trained = command(f"{TRAIN} --epochs 3 --json").json
    assert trained["metric"] == "nats_per_char" and trained["value"] < trained["baseline"]
    assert trained["model"] == "in.safetensors"
    Path("end.txt").write_text(text[len(text) * 9 // 10 :], encoding="utf-8")
    scored = command("evaluate in.safetensors end.txt --json").json
    assert scored.items() <= trained.items() and scored.keys() >= {"value", "baseline", "count"}
    first, again, other = (
        command(f"sample in.safetensors --prompt [b]나는 --length 40 --seed {n}").out for n in (1, 1, 2)
    )
    assert first == again != other
    assert first.startswith("[b]나는") and len(first) == 5 + 40 + 1


def test_without_json_the_score_and_a_sample_go_to_standard_output(command):
    result = command(TRAIN)
    assert result.out.startswith("nats per character") and len(result.out) > 300
    assert "epoch 1/1" in result.err and "in.safetensors" in result.err


def test_a_model_no_better_than_the_baseline_says_so(command):
    assert "no better than the baseline" in command(f"{TRAIN} --lr 30").out


@pytest.mark.slow
def test_a_terminal_gets_a_bar_with_loss_speed_and_time_left(tmp_path):
    result = subprocess.run(
        [sys.executable, "-m", "loopgrad", *TRAIN.split()],
        cwd=tmp_path,
        env=os.environ | {"FORCE_COLOR": "1", "TERM": "xterm", "COLUMNS": "100"},
        capture_output=True,
        encoding="utf-8",
    )
    assert all(word in result.stderr for word in ("━", "loss", "characters/s", "left")), result.stderr


@pytest.mark.quick_cases(2)
@pytest.mark.parametrize(
    ("encode", "flag"),
    [
        (lambda text: text.replace("\n", "\r\n").encode("utf-8-sig"), ""),
        (lambda text: unicodedata.normalize("NFD", text).encode(), ""),
        (lambda text: text.encode("cp949"), "--encoding cp949"),
        (lambda text: text.encode("utf-16"), "--encoding utf-16"),
    ],
)
def test_files_as_people_save_them(command, text, encode, flag):
    clean = command(f"{TRAIN} --json").json["value"]
    Path("in.txt").write_bytes(encode(text))
    assert command(f"{TRAIN} --json {flag}").json["value"] == clean


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"", "empty"),
        (b" \n" * 99, "empty"),
        (b"short", "at least 20"),
        (bytes(range(128)) * 9, "binary"),
        (bytes(range(256)) * 9, "binary"),
        ("나는 밥을 먹는다".encode("cp949") * 9, "--encoding"),
        ("plain words".encode("utf-16-le") * 9, "--encoding"),
    ],
)
def test_bad_text(command, content, cause):
    Path("in.txt").write_bytes(content)
    refused(command(TRAIN), cause)
    assert os.listdir() == ["in.txt"]


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ("--hidden 0", "hidden"),
        ("--hidden 99999999", "16384"),
        ("--hidden 4097 --layers 2", "at most 33,554,432"),
        ("--epochs 0", "epochs"),
        ("--lr nan", "lr"),
        ("--seed -1", "seed"),
        ("--cell lsmt", "rnn, gru, lstm or FILE.py:NAME"),
        ("--cell absent.py:Cell", "absent.py"),
        ("--encoding klingon", "klingon"),
        ("--out absent/m", "does not exist"),
        ("--out .", "folder"),
        ("--out ./in.txt --force", "is an input"),
        ("--report in.txt", ".html"),
        ("--resume", "--out"),
        ("--resume --out absent", "no model at absent"),
        ("--window many", "--window"),
    ],
)
def test_bad_options(command, flags, cause):
    refused(command(f"{TRAIN} {flags}"), cause)
    assert os.listdir() == ["in.txt"]


def test_no_model_is_replaced_unasked(command):
    assert [command(f"{TRAIN} --json").json["model"] for _ in range(2)] == [
        "in.safetensors",
        "in-2.safetensors",
    ]
    before = Path("in.safetensors").read_bytes()
    refused(command(f"{TRAIN} --out in.safetensors --seed 1"), "--force", "--resume")
    assert Path("in.safetensors").read_bytes() == before
    command(f"{TRAIN} --out in.safetensors --seed 1 --force")
    assert load_model("in.safetensors").settings.seed == 1


def test_resume_remembers_the_settings_and_refuses_changes(command, text):
    command(f"{TRAIN} --out m")
    resume = "train text in.txt --out m --resume"
    assert "has finished training" in command(resume).err
    assert command(f"{resume} --epochs 2 --json").json["epochs"] == 2
    before = Path("m").read_bytes()
    refused(command(f"{resume} --hidden 8"), "--hidden 8", "--hidden 16")
    refused(command(f"{resume} --cell lstm"), "gru, not lstm")
    Path("in.txt").write_text(text.replace("cat", "act", 1), encoding="utf-8")
    refused(command(resume), "the data")
    assert Path("m").read_bytes() == before


def test_damaged_and_foreign_models(command):
    command(f"{TRAIN} --out m")
    good = Path("m").read_bytes()
    flipped = good[:-9] + bytes([good[-9] ^ 1]) + good[-8:]
    for content in (b"", good[:200], good[:-1], flipped, good.replace(b"gru", b"rnn")):
        Path("m").write_bytes(content)
        refused(command("sample m"), "m is damaged")
    lg.save("m", lg.nn.GRU(2, 3))
    refused(command("evaluate m in.txt"), "not a model")
    refused(command("sample absent"), "absent: No such file")


@pytest.mark.slow
@pytest.mark.filterwarnings("error")
def test_own_cell_trains_compiled_and_is_named_again_to_open(command):
    shutil.copy(OWN_CELL, "cell.py")
    cell = "--cell cell.py:MinimalGatedUnit"
    assert command(f"{TRAIN} --layers 2 {cell} --out m --json").json["beats_baseline"]
    assert b"cell.py" not in Path("m").read_bytes()
    assert len(command(f"sample m --length 9 {cell}").out) == 10
    assert command(f"train text in.txt --out m --resume --epochs 2 {cell} --json").json["epochs"] == 2
    for line in ("sample m", "evaluate m in.txt", "train text in.txt --out m --resume"):
        refused(command(line), "--cell FILE.py:MinimalGatedUnit")
    refused(command(f"{TRAIN} {cell} --out cell.py --force"), "is an input")
    refused(command(f"{TRAIN} --cell cell.py:Other"), "it has MinimalGatedUnit")


def spoiled_cell(old, new):
    """The option for the example's cell with one change, and the line that has it."""
    source = OWN_CELL.read_text()
    Path("cell.py").write_text(source.replace(old, new))
    return "--cell cell.py:MinimalGatedUnit", source[: source.index(old)].count("\n") + 1


@pytest.mark.parametrize(
    ("old", "new", "cause"),
    [
        ("np.tanh(", "np.tnah(", "cell.py, line {line}"),
        ("np.tanh(", "np.tanh((", "line {line}"),
        ("return h, h", "return h, h[:, :2]", "(B, hidden_size)"),
        (", rng):", "):", "__init__"),
    ],
)
def test_mistakes_in_a_cell(command, old, new, cause):
    option, line = spoiled_cell(old, new)
    refused(command(f"{TRAIN} {option}"), cause.format(line=line))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("new", "words"),
    [
        ("np.log(", ["loss became NaN", "log", "step 0", "row 0"]),
        ("np.sqrt(f - f) + np.tanh(", ["gradient is not finite", "sqrt"]),
    ],
)
def test_a_nan_is_traced_to_its_line(command, new, words):
    option, line = spoiled_cell("np.tanh(", new)
    refused(command(f"{TRAIN} {option} --out m"), "epoch 1, batch 1", "cell.py", str(line), *words)
    assert not Path("m").exists()


@pytest.mark.slow
def test_a_run_that_diverges_keeps_the_last_good_model(command):
    command(f"{TRAIN} --out m")
    before = Path("m").read_bytes()
    refused(command(f"{TRAIN} --out m --resume --epochs 2 --lr 1e38"), "epoch 2", "--lr", "from epoch 1")
    assert Path("m").read_bytes() == before


@pytest.mark.slow
@pytest.mark.parametrize("how", [signal.SIGINT, signal.SIGKILL])
def test_ctrl_c_or_a_kill_leaves_a_model_that_resumes(command, how):
    line = f"-m loopgrad {TRAIN} --epochs 100000 --batch 2 --out m"
    with subprocess.Popen(
        [sys.executable, *overridden(line.split())],
        stderr=subprocess.PIPE,
        encoding="utf-8",
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),  # a background job ignores it
    ) as process:
        next(line for line in process.stderr if line.startswith("epoch 1/"))
        process.send_signal(how)
        said = process.stderr.read()
    if how == signal.SIGINT:
        assert process.returncode == 130 and "--resume" in said and "Traceback" not in said
    assert command("train text in.txt --out m --resume --epochs 2 --json").json["epochs"] >= 2


@pytest.mark.slow
def test_no_page_is_written_over_a_model(command, text_file, tmp_path):
    quick = "train text in.txt --hidden 4 --epochs 1"
    assert command(f"{quick} --out m.html").status == 0
    model = (tmp_path / "m.html").read_bytes()
    (tmp_path / "other").write_bytes(model)
    for line in ("explain x*2 x=1 --out", "flow other cat --out", f"{quick} --report"):
        assert "m.html holds a model" in command(f"{line} m.html").err
    assert (tmp_path / "m.html").read_bytes() == model
    assert [command("explain x*2 x=1 --out page.html").status for _ in range(2)] == [0, 0]


def test_a_model_whose_floats_are_marked_as_integers_is_damaged(command, text_file, tmp_path):
    assert command("train text in.txt --hidden 4 --epochs 1 --out m").status == 0
    (tmp_path / "m").write_bytes((tmp_path / "m").read_bytes().replace(b'"F32"', b'"I32"', 1))
    result = command("sample m")
    assert result.status == 1 and "m is damaged" in result.err
