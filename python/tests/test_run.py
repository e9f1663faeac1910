"""`pinlane run`."""

import json
import os
import signal
import subprocess
import sys

import pytest

on_unix = pytest.mark.skipif(sys.platform == "win32", reason="it needs signals and exec")
RUN = [sys.executable, "-m", "pinlane", "run"]

# It loads in the main process and in children.
TRAIN = """
import multiprocessing, os, sys
assert "torch" not in sys.modules or __name__ != "__main__"
import torch

class Fatal(torch.utils.data.Dataset):
    def __len__(self):
        return 8

    def __getitem__(self, index):
        if index == 5 and not os.path.exists("died"):
            open("died", "w").close()
            os._exit(9)
        return index

def load(rank):
    context = "fork" if sys.platform == "linux" else None
    loader = torch.utils.data.DataLoader(Fatal(), 2, num_workers=1, multiprocessing_context=context)
    print(rank, torch.cat(list(loader)).tolist(), flush=True)

if __name__ == "__main__":
    load("main")
    child = multiprocessing.get_context(sys.argv[1]).Process(target=load, args=["child"])
    child.start()
    child.join()
    sys.exit(3)
"""


def run(*arguments, **options):
    return subprocess.run([*RUN, *map(str, arguments)], capture_output=True, text=True, **options)


@pytest.mark.parametrize("method", [pytest.param("fork", marks=on_unix), "spawn"])
def test_a_script_and_its_child_load_through_pinlane_with_the_options(tmp_path, method):
    (tmp_path / "train.py").write_text(TRAIN)
    result = run("--on-worker-death", "respawn", "train.py", method, cwd=tmp_path)
    assert result.stdout.splitlines() == [f"{it} {list(range(8))}" for it in ("main", "child")]
    line = "pinlane: DataLoader of Fatal: 4 batches from 1 worker, 4 through shared memory\n"
    assert (result.returncode, result.stderr.count(line)) == (3, 2), result.stderr


def test_importing_pinlane_first_works_and_the_report_can_be_turned_off():
    program = """
import pinlane.torch, torch
list(torch.utils.data.DataLoader([1, 2]))
assert pinlane.torch._install._options.prefetch_epochs
print([it.batches for it in pinlane.torch.reports()])
"""
    options = ["--no-report", "--memory-limit=1G", "--seeding", "batch", "--prefetch-epochs"]
    result = run(*options, "-c", program)
    assert (result.stdout, result.returncode) == ("[2]\n", 0) and "pinlane" not in result.stderr


@pytest.mark.parametrize(
    "program", [["show.py"], ["-m", "show"], ["--", sys.executable, "show.py"]]
)
def test_the_program_sees_what_it_would_see_alone(tmp_path, program):
    (tmp_path / "site").mkdir()
    (tmp_path / "site/sitecustomize.py").write_text("mark = 'theirs'")
    (tmp_path / "show.py").write_text(
        "import json, sitecustomize, sys\n"
        "print(json.dumps([__name__, sys.argv[1:], sys.path, input(), sitecustomize.mark]))\n"
        "sys.exit('on standard error')"
    )
    paths = filter(None, [str(tmp_path / "site"), os.environ.get("PYTHONPATH")])
    settings = {"cwd": tmp_path, "input": "typed\n"}
    settings["env"] = os.environ | {"PYTHONPATH": os.pathsep.join(paths)}
    arguments = ["--help", "--", "--no-report", "a b", ""]
    ours = run(*program, *arguments, **settings)
    command = [sys.executable, *(program[-1:] if "--" in program else program), *arguments]
    alone = subprocess.run(command, capture_output=True, text=True, **settings)
    assert json.loads(ours.stdout) == json.loads(alone.stdout)
    assert (ours.returncode, ours.stderr) == (1, "on standard error\n")


@on_unix
@pytest.mark.parametrize("name", ["SIGTERM", "SIGPIPE"])
def test_a_signal_reaches_the_command_itself(name):
    command = [*RUN, "sh", "-c", "echo $$; exec cat"]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as process:
        assert int(process.stdout.readline()) == process.pid
        process.send_signal(getattr(signal, name))
        assert process.wait() == -getattr(signal, name)


@pytest.mark.parametrize(
    ("arguments", "code", "phrase"),
    [
        ([], 2, "give the script"),
        (["--memory-limit", "much", "x.py"], 2, "512M"),
        (["--prefetch-epochs", "x.py"], 2, "needs --seeding batch"),
        (["--fast", "x.py"], 2, "--fast"),
        (["no-such-command"], 127, "no script or command called no-such-command"),
    ],
)
def test_wrong_usage_is_named(arguments, code, phrase):
    result = run(*arguments)
    assert result.returncode == code and phrase in result.stderr
