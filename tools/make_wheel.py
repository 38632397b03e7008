"""Builds a wheel for the Python that runs this, with the libraries that it uses and their licences.

Usage: make_wheel.py OBJECTS DIST. It leaves the bare wheel in OBJECTS/wheel, and needs dpkg.
"""

import importlib.metadata
import os
import re
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

from scikit_build_core.build import build_wheel

# A header of each library that is compiled in.
HEADERS = ["CLI/CLI.hpp", "boost/beast.hpp", "fmt/core.h", "hwy/highway.h", "nlohmann/json.hpp"]
PREFACE = """\
This wheel contains the libraries below, unmodified. Each has its licence in the folder beside this
file. On the distribution that built the wheel, {system}, 'apt source PACKAGE=VERSION'
fetches a library's source. The shared libraries are separate files in sparsesync.libs, and may be
replaced.

"""


def output_of(*words):
    words = list(map(str, words))
    return subprocess.run(words, stdout=subprocess.PIPE, text=True, check=True).stdout


def package_of(file):
    """dpkg may know it under /lib, or under /usr/lib."""
    pattern = "*" + str(Path(file).resolve()).removeprefix("/usr")
    return output_of("dpkg", "--search", pattern).partition(":")[0]


def bundled_libraries(wheel, extension):
    """auditwheel has put a hash into each one's name."""
    names = {re.sub(r"-[0-9a-f]{8}\.", ".", one.name) for one in wheel.glob("sparsesync.libs/*")}
    linked = [Path(one).resolve() for one in re.findall(r"=> (/\S+)", output_of("ldd", extension))]
    files = [one for one in linked if one.name in names]
    if unknown := names - {one.name for one in files}:
        sys.exit(f"The source of {sorted(unknown)} is unknown, and so is the licence.")
    return files


def add_licences(wheel, extension):
    [licences] = wheel.glob("*.dist-info/licenses")
    (folder := licences / "third-party").mkdir()
    files = [*bundled_libraries(wheel, extension), *(f"/usr/include/{one}" for one in HEADERS)]
    lines = []
    for package in sorted(set(map(package_of, files))):
        text = Path("/usr/share/doc", package, "copyright").read_bytes()
        (folder / package).write_bytes(text)
        for common in re.findall(rb"/usr/share/common-licenses/[\w.+-]*\w", text):
            if os.path.exists(common):
                shutil.copy(os.fsdecode(common), folder)
        source = "--showformat=${source:Package}=${source:Version}"
        lines.append(f"{package}: {output_of('dpkg-query', '--show', source, package)}")

    nanobind = importlib.metadata.distribution("nanobind")
    for file in nanobind.files:
        if file.name == "LICENSE" and "dist-info" in str(file):
            (folder / "nanobind").write_text(file.read_text())
        elif file.name == "robin_map.h":
            (folder / "robin-map").write_text(file.read_text().partition("*/")[0] + "*/\n")
    lines.append(f"nanobind and its robin-map: nanobind {nanobind.version}, a Python package")
    system = re.search('PRETTY_NAME="(.*)"', Path("/etc/os-release").read_text())[1]
    (licences / "THIRD-PARTY").write_text(PREFACE.format(system=system) + "\n".join(lines) + "\n")


def main(objects, dist):
    os.environ["PATH"] = f"{Path(sys.executable).parent}:{os.environ['PATH']}"
    shutil.rmtree(bare := Path(objects, "wheel"), ignore_errors=True)
    settings = {"build-dir": objects, "cmake.define.SPARSESYNC_DEVELOP": "ON"}
    built = bare / build_wheel(str(bare), settings)
    with tempfile.TemporaryDirectory() as scratch:
        output_of("auditwheel", "repair", "--wheel-dir", scratch, built)
        output_of("wheel", "unpack", "--dest", f"{scratch}/bare", built)
        output_of("wheel", "unpack", "--dest", f"{scratch}/whole", *Path(scratch).glob("*.whl"))
        [wheel] = Path(scratch).glob("whole/*")
        add_licences(wheel, *Path(scratch).glob("bare/*/sparsesync/_core*.so"))
        Path(dist).mkdir(parents=True, exist_ok=True)
        print(output_of("wheel", "pack", "--dest-dir", dist, wheel), end="")


if __name__ == "__main__":
    main(*sys.argv[1:])
