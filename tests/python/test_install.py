"""Each way of installing, and the main job afterwards, outside the checkout."""

import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import services
from helpers import ROOT, bits_of, load_bits, make_weights, save, trained
from pages import Reader, examples_in, lines_of

pytestmark = pytest.mark.from_scratch

FROM_SOURCE, WHEEL, CMAKE = map(lines_of, examples_in("install"))
[CPP] = examples_in("cpp")
BUILD_SECONDS = 1800
IN_PYTHON = (
    "import sparsesync, helpers; worker = helpers.make_weights(1); "
    'sparsesync.Subscriber("run", worker).sync(); '
    "print(helpers.bits_of(worker) == helpers.bits_of(helpers.trained(helpers.make_weights())))"
)
# What every manylinux system has.
SYSTEM_LIBRARIES = re.compile(r"(ld-linux.*|lib(c|m|gcc_s|stdc\+\+|z|resolv|pthread|dl|rt))\.so")


@pytest.fixture(autouse=True)
def outside_the_checkout(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def reader_with_new_environment():
    subprocess.run([sys.executable, "-m", "venv", "environment"], check=True)
    return Reader(Path("environment/bin").absolute())


def assert_runs_the_main_job(reader, command):
    new = trained(make_weights())
    save(Path("old.safetensors"), make_weights())
    save(Path("new.safetensors"), new)
    steps = ["publish run old.safetensors new.safetensors", "pull run mirror", "analyze run"]
    assert "Deltas" in reader.shell("\n".join(f"{command} {step}" for step in steps))
    assert load_bits(Path("mirror")) == bits_of(new)


def test_the_wheel_runs_without_the_systems_libraries():
    reader = reader_with_new_environment()
    reader.stand_ins["make wheel"] = f"make -C '{ROOT}' wheel DIST=\"$PWD/dist\""
    reader.shell("\n".join(WHEEL), seconds=BUILD_SECONDS)
    assert_runs_the_main_job(reader, "environment/bin/sparsesync")

    [packages] = Path("environment/lib").absolute().glob("*/site-packages")
    [extension] = packages.glob("sparsesync/_core.*.so")
    linked = re.findall(r"=> (.*) \(", reader.shell(f"ldd {extension}"))
    outside = [Path(path).name for path in linked if not path.startswith(str(packages))]
    assert len(outside) < len(linked)
    assert [name for name in outside if not SYSTEM_LIBRARIES.match(name)] == []
    sources = {path.relative_to(ROOT / "python") for path in ROOT.glob("python/sparsesync/**/*.*")}
    assert [p for p in sources if p.suffix != ".pyc" and not (packages / p).exists()] == []
    assert list(packages.glob("sparsesync-*.dist-info/licenses/LICENSE"))
    assert not (packages / "include").exists()
    [licences] = packages.glob("sparsesync-*.dist-info/licenses/third-party")
    names = {one.name for one in licences.iterdir()}
    assert {"libcli11-dev", "libzstd1", "nanobind", "robin-map", "Apache-2.0"} <= names
    assert len(names) > len(list(packages.glob("sparsesync.libs/*")))


def test_one_wheel_serves_python_3_12_and_the_newest():
    Reader().shell(
        f"make -C '{ROOT}' wheel WHEEL_PYTHON=3.12 DIST=\"$PWD/dist\"", seconds=BUILD_SECONDS
    )
    [wheel] = Path("dist").glob("*-cp312-abi3-manylinux*.whl")
    conda = f"{services.program('micromamba')} create -yq --override-channels -c conda-forge"
    for name, wanted in (("oldest", "python=3.12"), ("newest", "'python>3.13' python-gil")):
        reader = Reader(Path(name, "bin").absolute())
        reader.shell(f"{conda} -p ./{name} {wanted} pip", seconds=BUILD_SECONDS)
        reader.shell(f"python -m pip install {wheel} numpy ml_dtypes", seconds=BUILD_SECONDS)
        assert_runs_the_main_job(reader, f"{name}/bin/sparsesync")
        assert reader.shell(f"PYTHONPATH='{ROOT}/tests/python' python -c '{IN_PYTHON}'") == "True\n"
        shutil.rmtree("run")


def test_the_cmake_package_builds_both_examples(tmp_path):
    reader = Reader(HOME=str(tmp_path))
    reader.stand_ins |= {"build/cpp": ROOT / "build/release", "examples/": f"{ROOT}/examples/"}
    reader.shell("cmake --build build/cpp --target sparsesync_main", seconds=BUILD_SECONDS)
    assert "holds the trainer's bits" in reader.shell("\n".join(CMAKE[1:]))
    assert_runs_the_main_job(reader, ".local/bin/sparsesync")
    for path in Path(".local").rglob("*.cmake"):
        assert str(ROOT) not in path.read_text()

    Path("page").mkdir()
    Path("page/publish_and_follow.cc").write_text(CPP)
    project = (ROOT / "examples/cmake_project/CMakeLists.txt").read_text()
    Path("page/CMakeLists.txt").write_text(project)
    reader.stand_ins |= {"examples/cmake_project": "page", "build/example": "build/page"}
    assert reader.shell("\n".join(CMAKE[2:])).endswith("\ntrue\n")

    hidden = [
        "-DCMAKE_PREFIX_PATH=" + str(tmp_path / ".local"),
        "-DCMAKE_DISABLE_FIND_PACKAGE_hwy=ON",
    ]
    assert packages_asked_for("page", *hidden) == ["libhwy-dev"]


def packages_asked_for(source, *options):
    words = ["cmake", "-S", source, "-B", "refused", *options]
    done = subprocess.run(words, capture_output=True, text=True)
    assert done.returncode != 0
    return re.search(r"apt install (.*)", done.stderr)[1].split()


def test_a_build_without_libraries_names_the_packages_that_the_docs_do():
    Path("empty").mkdir()
    options = [f"-DCMAKE_FIND_ROOT_PATH_MODE_{k}=ONLY" for k in ("LIBRARY", "INCLUDE", "PACKAGE")]
    options += [f"-DCMAKE_FIND_ROOT_PATH={Path('empty').absolute()}", "-DSPARSESYNC_PYTHON=ON"]
    options += ["-DCMAKE_DISABLE_FIND_PACKAGE_Python=ON"]
    documented = FROM_SOURCE[0].removeprefix("sudo apt install g++").split()
    assert sorted(packages_asked_for(ROOT, *options)) == sorted(documented)


def test_a_project_can_add_it_as_a_subdirectory():
    Path("outer").mkdir()
    project = (ROOT / "examples/cmake_project/CMakeLists.txt").read_text()
    project = re.sub(r"find_package\(.*", f'add_subdirectory("{ROOT}" sparsesync)', project)
    Path("outer/CMakeLists.txt").write_text(project)
    Path("outer/publish_and_follow.cc").write_text(CPP)
    Reader().shell("cmake -S outer -B build -G Ninja && cmake --install build --prefix prefix")
    Reader().shell(
        "cmake --build build -t CMakeFiles/publish_and_follow.dir/publish_and_follow.cc.o"
    )
    assert not Path("prefix").exists()


def test_pip_installs_the_last_commit_from_a_git_url():
    reader = reader_with_new_environment()
    reader.stand_ins["/path/to/checkout"] = ROOT
    reader.shell(FROM_SOURCE[2], seconds=BUILD_SECONDS)
    assert_runs_the_main_job(reader, "environment/bin/sparsesync")
    reader.shell("pip install 'sparsesync[report]'", seconds=BUILD_SECONDS)
    reader.shell("environment/bin/sparsesync analyze run --html report.html")
    assert "Deltas" in Path("report.html").read_text()


def test_cmake_alone_builds_and_installs_a_clone(tmp_path):
    steps = "\n".join([f"git clone --quiet '{ROOT}' clone", "cd clone", *CMAKE])
    output = Reader(HOME=str(tmp_path)).shell(steps, seconds=BUILD_SECONDS)
    assert "holds the trainer's bits" in output
