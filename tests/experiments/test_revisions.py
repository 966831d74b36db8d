"""What a revision's command sees and leaves. Most scripts take no step, and `watch` then shows what they printed."""

import os
import signal
import subprocess
import sys
import tempfile
import venv
from contextlib import closing
from pathlib import Path

import pytest
from made_up import result
from markdown_it import MarkdownIt

import ignite_bench
from ignite_bench.cli.main import main
from ignite_bench.common.git import revision_of
from ignite_bench.experiments.revisions.checkouts import Checkouts
from ignite_bench.experiments.revisions.repository import Repository
from ignite_bench.experiments.scripts.checkout import script_of
from ignite_bench.options.scripts import WatchOptions

TRAINS = """\
import time, torch
from model import PAUSE
model = torch.nn.Linear(2, 1)
optimizer = torch.optim.SGD(model.parameters(), 0.1)
while True:
    model(torch.ones(4, 2)).sum().backward()
    optimizer.step()
    time.sleep(PAUSE)
"""
FINDER = """\
import sys
from importlib.util import spec_from_file_location
class Finder:
    def find_spec(name, path, target=None):
        return spec_from_file_location(name, {file!r}) if name == "shop" else None
sys.meta_path.append(Finder)
"""


def git(*words, folder="."):
    settings = ["-c", "user.name=test", "-c", "user.email=test", "-c", "protocol.file.allow=always"]
    line = ["git", "--no-optional-locks", "-C", folder, *settings, *words]
    return subprocess.run(line, check=True, capture_output=True, text=True).stdout.strip()


def write(files, folder="."):
    for name, text in files.items():
        Path(folder, name).parent.mkdir(parents=True, exist_ok=True)
        Path(folder, name).write_text(text)


def commit(files, folder="."):
    write(files, folder)
    git("init", "--initial-branch=main", folder=folder)
    git("add", "--all", folder=folder)
    git("commit", "--message=Change", folder=folder)
    return git("rev-parse", "HEAD", folder=folder)


def everything(folder):
    return {path: path.is_file() and path.read_bytes() for path in folder.rglob("*") if "__pycache__" not in path.parts}


@pytest.fixture(autouse=True)
def project(tmp_path, monkeypatch):
    for name in ("home/my project", "temporary"):
        (tmp_path / name).mkdir(parents=True)
    monkeypatch.chdir(tmp_path / "home/my project")
    monkeypatch.setenv("TMPDIR", str(tmp_path / "temporary"))
    monkeypatch.setattr(tempfile, "tempdir", None)
    monkeypatch.setenv("PATH", os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]]))
    return Path.cwd()


def printed(command, revision, **options):
    with pytest.raises(ignite_bench.RunError, match="ended before any optimizer step") as raised:
        ignite_bench.watch(command, revisions=revision, quiet=True, **options)
    return [line.strip() for line in str(raised.value).splitlines() if line.startswith("  ")]


def environment_with(path_line, files=None):
    """An ignored one within the project, as most have."""
    venv.create(".venv")
    [site] = Path(".venv").resolve().glob("lib/*/site-packages")
    write({"project.pth": f"{path_line}\n", **(files or {})}, site)


def test_each_revision_has_its_own_files_and_the_users_data_and_all_stays_as_it_was(project, monkeypatch):
    old = commit({"run/a.txt": "old\n", "gone.txt": "", ".gitignore": "*.bin\ndata/\n", "data/README": ""})
    git("tag", "v1")
    commit({"run/a.txt": "new\n"})
    write({"run/a.txt": "stashed\n"})
    git("stash")
    write({"run/a.txt": "edited\n", "data/x/y.bin": "data\n", "run/z.bin": "beside\n", "../shared/s": "outside\n"})
    Path("gone.txt").unlink()
    monkeypatch.chdir("run")
    monkeypatch.setenv("GIT_INDEX_FILE", str(project / ".git/index"))  # as within a hook
    before = everything(project.parent)
    command = f"cat a.txt ../data/x/y.bin z.bin ../../shared/s '{project}/run/a.txt'; ls ../*.txt 2>/dev/null"
    command += "; git describe --tags --dirty --abbrev=0; echo changed > ../data/x/y.bin; git add --all; rm z.bin"
    assert printed(command, old) == ["old", "data", "beside", "outside", "old", "../gone.txt", "v1"]
    assert printed(command, ".") == ["edited", "data", "beside", "outside", "edited", "v1-dirty"]
    assert everything(project.parent) == before
    assert not list(Path(tempfile.gettempdir()).glob("ignite_bench-*"))


def test_submodules_are_at_their_own_commits_also_one_that_has_since_been_removed(tmp_path, capsys):
    library, inner = tmp_path / "library", tmp_path / "inner"
    commit({"depth.txt": "inner\n"}, inner)
    commit({"version.txt": "1\n"}, library)
    git("submodule", "add", inner, "inner", folder=library)
    commit({}, library)
    commit({"a": ""})
    git("submodule", "add", "--name", "named", library, "lib")
    git("submodule", "update", "--init", "--recursive")
    first = commit({})
    commit({"version.txt": "2\n"}, "lib")
    commit({})
    write({"lib/version.txt": "3\n"})
    git("config", "submodule.recurse", "true")
    before, command = everything(Path.cwd()), "cat lib/version.txt lib/inner/depth.txt"
    assert [printed(command, each) for each in (first, "main", ".")] == [[number, "inner"] for number in "123"]
    assert everything(Path.cwd()) == before
    git("rm", "--force", "lib")
    assert printed(command, first) == ["1", "inner"]
    Path(".git/modules").rename(tmp_path / "modules")
    assert (printed("ls lib; echo", first), "stay empty: lib" in capsys.readouterr().err) == ([], True)


@pytest.mark.parametrize("install", ["path", "finder", "links", "variable"])
def test_each_revision_imports_its_own_code_however_the_project_is_installed(install, project, monkeypatch):
    code = "import shop.parts, library; print(shop.VERSION, shop.parts.VERSION); import shop.later"
    files = {".gitignore": ".venv\nbuild\n", "setup.py": "", "train.py": code, "src/shop/later.py": ""}
    old = commit(files | dict.fromkeys(("src/shop/__init__.py", "src/shop/parts.py"), "VERSION = 'old'"))
    write(dict.fromkeys(("src/shop/__init__.py", "src/shop/parts.py"), "VERSION = 'new'"))
    Path("build/shop").mkdir(parents=True)
    for file in Path("src/shop").iterdir():
        Path("build/shop", file.name).symlink_to(file.resolve())
    line = {"path": project / "src", "finder": "import finder", "links": project / "build"}.get(install, "")
    environment_with(line, {"finder.py": FINDER.format(file=str(project / "src/shop/__init__.py")), "library.py": ""})
    if install == "variable":
        monkeypatch.setenv("PYTHONPATH", str(project / "src"))
    assert [printed(".venv/bin/python train.py", each) for each in (old, ".")] == [["old old"], ["new new"]]
    Path("src/shop/later.py").unlink()
    without = commit({})
    git("checkout", old, "src/shop/later.py")
    with pytest.raises(ignite_bench.RunError, match=r"ModuleNotFoundError: No module named 'shop\.later'"):
        ignite_bench.watch(".venv/bin/python train.py", revisions=without)


def test_an_installed_copy_or_a_file_of_the_working_tree_is_refused_but_no_library_of_the_same_name(project):
    package = dict.fromkeys(("shop/__init__.py", "shop/parts.py"), "")
    commit(package | {".gitignore": ".venv\n", "setup.py": "", "data/__init__.py": "", "data/own.py": "", "x/a": ""})
    commit({"solo.py": ""})
    record = {"s.dist-info/RECORD": "solo.py,,", "s.dist-info/direct_url.json": project.as_uri(), "solo.py": ""}
    environment_with("", package | record | {"data/__init__.py": "print('library')"})
    with pytest.raises(ignite_bench.ConfigError, match=r"site-packages/solo\.py, and not"):
        ignite_bench.watch("cd x; ../.venv/bin/python -c 'import solo'", revisions="main")
    write({"x/copy.py": "import shop", "x/other.py": "import data"})
    write({"x/by_path.py": f"import runpy; runpy.run_path('{project}/shop/parts.py')"})
    for name, file in (("copy", "site-packages/shop/__init__.py"), ("by_path", "project/shop/parts.py")):
        with pytest.raises(ignite_bench.ConfigError, match=f"{file}, and not the revision's own.*pip install -e"):
            ignite_bench.watch(f".venv/bin/python x/{name}.py", revisions="main")
    assert printed(".venv/bin/python x/other.py", "main") == ["library"]


def test_a_file_that_is_read_by_its_whole_path_is_refused_if_the_revision_has_another(project):
    script = f"import sys; print(open('{project}/' + sys.argv[1]).read())"
    log = f"file = '{project}/edited.yaml'; open(file, 'a').write('er'); print(open(file).read())"
    commit({"read.py": script, "log.py": log, "same.yaml": "same", "edited.yaml": "old", ".gitignore": "data"})
    write({"edited.yaml": "new", "data/labels.csv": "labels"})
    assert printed("python read.py same.yaml; python read.py data/labels.csv", "main") == ["same", "labels"]
    assert printed("python read.py edited.yaml", ".") == ["new"]
    assert printed("python log.py", "main") == ["newer"]
    with pytest.raises(ignite_bench.ConfigError, match=r"project/edited\.yaml, and not the revision's own.*relative"):
        ignite_bench.watch("python read.py edited.yaml", revisions="main")


def test_untracked_code_runs_with_the_revisions_modules_and_hides_none_of_them():
    commit({"model.py": "print('old')", "only_then.py": ""})
    git("rm", "model.py", "only_then.py")
    write({"bench.py": "import model, only_then", "model/__init__.py": "print('new')"})
    assert printed("python bench.py", "main") == ["old"]


def test_new_code_is_part_of_the_change_and_no_revision_finds_what_is_left_of_a_package():
    script = "import glob, importlib.util as u; print(glob.glob('plugins/*.py'), bool(u.find_spec('fast')))"
    commit({"train.py": script, "plugins/README": "", ".gitignore": "__pycache__"})
    write({"plugins/slow.py": "", "fast/__pycache__/x.pyc": ""})
    assert [printed("python train.py", each) for each in ("main", ".")] == [["[] False"], ["['plugins/slow.py'] False"]]


def test_no_way_leads_to_todays_configuration_and_edits_that_git_does_not_show_are_raced(project, monkeypatch):
    commit({"config": "old", ".gitignore": "scratch"})
    git("update-index", "--skip-worktree", "config")
    script = "import pathlib; print((pathlib.Path(__file__).resolve().parents[1] / 'config').read_text())"
    write({"config": "new", "scratch/b.py": script})
    assert [printed("python scratch/b.py", each) for each in ("main", ".")] == [["old"], ["new"]]
    monkeypatch.setenv("PROJECT", str(project))
    with pytest.raises(ignite_bench.ConfigError, match="each revision would get the same"):
        ignite_bench.watch("train --config=$PROJECT/config", revisions="main")


def test_what_the_user_edits_meanwhile_reaches_no_checkout():
    commits = [commit({"a": str(number)}) for number in range(2)]
    write({"a": "edited", "bench.py": "first"})
    with closing(Checkouts(Repository(), WatchOptions(commands=("python bench.py",)), print)) as checkouts:
        checkouts.get(".")
        write({"a": "later", "bench.py": "later"})
        assert [(checkouts.get(each).top / "bench.py").read_text() for each in commits] == ["first", "first"]
        checkouts.keep_latest(1)
        assert (checkouts.get(".").top / "a").read_text() == "edited"


def test_a_build_imports_the_revisions_code_and_the_libraries_of_an_environment_in_the_tree(project, monkeypatch):
    commit({"src/version.py": "print('old')", ".gitignore": ".venv"})
    write({"src/version.py": "print('new')"})
    environment_with(project / "src", {"library.py": ""})
    monkeypatch.setenv("PATH", os.pathsep.join([str(project / ".venv/bin"), os.environ["PATH"]]))
    assert printed("cat built", "main", setup="python -c 'import library, version' > built") == ["old"]


def test_a_build_stays_in_its_checkout_and_what_it_does_elsewhere_is_undone(project):
    old = commit({"kernel.c": "old\n", ".gitignore": "build/\n*.so\n"})
    commit({"kernel.c": "new\n"})
    write({"build/kernel.o": "users\n", "kernel.so": "users\n", "../environment/project.pth": "users"})
    before = everything(project.parent)
    install = (
        f'python -c \'open("{project.parent}/environment/project.pth", "w"); open("kernel.so", "w").write("own")\''
    )
    setup = f"mkdir -p build && cp kernel.c build/kernel.o && {install}"
    assert printed("cat build/kernel.o kernel.so", old, setup=setup) == ["old", "own"]
    assert everything(project.parent) == before
    Path("kernel.so").rename("build/kernel.so")
    assert printed("cat build/kernel.so; dd if=kernel.c of=build/kernel.so status=none", "main") == ["users"]
    assert Path("build/kernel.so").read_text() == "users\n"
    with pytest.raises(ignite_bench.ConfigError, match=r"other sources than those of your kernel\.so.*--setup"):
        ignite_bench.watch("true", revisions=old)
    with pytest.raises(ignite_bench.RunError, match=r"--setup failed with exit code 7 in \w{10}.*\n  no compiler"):
        ignite_bench.watch("true", revisions=old, setup="echo no compiler; exit 7")
    with pytest.raises(ignite_bench.ConfigError, match="would change your own environment"):
        ignite_bench.watch("true", revisions=old, setup="uv pip install -e .")


def test_a_link_in_a_revision_does_not_let_it_add_to_the_users_folders(tmp_path):
    (tmp_path / "elsewhere").mkdir()
    Path("data").symlink_to(tmp_path / "elsewhere")
    old = commit({})
    Path("data").unlink()
    commit({"data/README": ""})
    write({"data/untracked.py": "", "data/untracked.bin": ""})
    assert (printed("ls data/; echo", old), list((tmp_path / "elsewhere").iterdir())) == ([], [])


def test_a_kill_leaves_the_repository_as_it_was_and_the_next_command_removes_the_checkouts(project, tmp_path):
    commit({"a": ""})
    os.mkfifo(started := tmp_path / "started")
    line = [sys.executable, "-m", "ignite_bench", "watch", f"echo > {started}; sleep 600", "--revisions=main,."]
    with subprocess.Popen(line, stderr=subprocess.DEVNULL) as process:
        started.read_text()
        process.send_signal(signal.SIGKILL)
    assert (git("status", "--porcelain"), len(git("worktree", "list").splitlines())) == ("", 1)
    assert len(list(tmp_path.glob("temporary/ignite_bench-revisions-*"))) == 1
    printed("true", "main")
    assert not list(tmp_path.glob("temporary/ignite_bench-revisions-*"))


@pytest.mark.parametrize(
    ("commands", "options", "remedy"),
    [
        (["a", "b"], {"revisions": "main,."}, "Give only one"),
        (["a"], {"revisions": "main,"}, "empty name"),
        (["a"], {"revisions": ["main"], "fail_if_slower": 5}, "needs a second side"),
        (["a"], {"revisions": "main,.", "follow": True}, "conflicts with --follow"),
        (["a"], {"revisions": "main,.", "keep_writes": True}, "whose checkouts are removed"),
        (["a"], {"setup": "make"}, "add --revisions"),
        (["a", "b"], {"allow_changes": "model"}, "applies to a gate"),
        (["a"], {"revisions": "release,."}, "Did you mean origin/release"),
    ],
)
def test_bad_options_are_refused_with_the_remedy(commands, options, remedy):
    git("update-ref", "refs/remotes/origin/release", commit({"a": ""}))
    with pytest.raises(ignite_bench.ConfigError, match=remedy):
        ignite_bench.watch(*commands, **options)


def test_the_summary_of_a_failure_holds_neither_the_scripts_output_nor_markup_and_replaces_no_other():
    commit({"a": ""})
    line = ["watch", "echo $((6 * 7000)); echo '<b>[a](b)' >/dev/null; exit 1", "--revisions=main,.", "--output=race"]
    assert main(line) == 1
    page = MarkdownIt().render(Path("race/summary.md").read_text())
    assert ("not measured" in page, "42000" in page, "<b>" in page, "<a " in page) == (True, False, False, False)
    Path("race/summary.md").write_text("mine")
    assert (main([*line, "--overwrite"]), Path("race/summary.md").read_text()) == (2, "mine")


@pytest.mark.slow
def test_one_command_gates_a_change(capsys):
    old = commit({"train.py": TRAINS, "model.py": "PAUSE = 0.01"})
    write({"model.py": "PAUSE = 0.3"})
    words = ["--revisions=main,.", "--fail_if_slower=5", "--steps=10", "--warmup_steps=1", "--repeats=3"]
    assert main(["watch", "python train.py", *words, "--output=race"]) == 3
    assert "the working tree runs at" in capsys.readouterr().out
    assert "### Training speed: failed" in Path("race/summary.md").read_text()
    assert [row.side.typical.revision for row in ignite_bench.compare("race").rows] == [
        {"commit": old, "has_changes": has_changes} for has_changes in (False, True)
    ]
    assert git("status", "--porcelain") == "M model.py"


def test_the_revision_is_that_of_the_scripts_own_repository(tmp_path):
    assert revision_of(Path()) is None
    git("init")
    assert revision_of(Path()) is None
    outer, inner = commit({"a.py": "", ".gitignore": "other/"}), commit({"b.py": ""}, "other")
    write({"untracked.py": "", "lib/site-packages/c.py": "", "other/b.py": "edited"})
    commands = ["python a.py", "python -m a", "python untracked.py", "python other/b.py", "cd other&&python -m b"]
    expected = [(outer, False), (outer, False), (outer, True), (inner, True), (inner, True)]
    assert [revision_of(script_of(each)) for each in commands] == expected
    assert revision_of(Path("lib/site-packages/c.py")) is None


def test_a_run_records_the_revision_of_its_models_code(run, monkeypatch):
    own = commit(
        {"versioned_model.py": "import small_models\ndef tiny(num_classes): return small_models.tiny(num_classes)"}
    )
    monkeypatch.syspath_prepend(Path.cwd())
    monkeypatch.chdir("..")
    run(model="versioned_model:tiny", output="result.json")
    assert ignite_bench.load("result.json").revision == {"commit": own, "has_changes": False}


def test_a_history_says_at_which_revision_the_speed_fell():
    def on(day, speed, digit):
        revision = {"commit": digit * 40, "has_changes": digit == "d"}
        return result(speed, fields={"started_at": f"2026-01-0{day}T00:00:00+00:00", "revision": revision})

    runs = [on(day + 1, *each) for day, each in enumerate(zip([100, 101, 100, 80, 81, 80], "aabccd", strict=True))]
    page = ignite_bench.compare(runs, by="date")
    assert f"revision {'c' * 10}, not {'b' * 10}" in page.verdict
    assert page.to_dicts()[1]["revisions"] == f"{'c' * 10} to {'d' * 10} with changes"
