"""The Python that a contender runs in. A pinned release gets a virtual environment, kept for later runs."""

import subprocess
import sys
import venv

import platformdirs

# NumPy and SciPy are of that release's time.
PINNED = {"jax-0.4.31": ["jax==0.4.31", "jaxlib==0.4.31", "numpy>=2,<2.1", "scipy<1.15"]}


class Unavailable(Exception):
    """A contender cannot be installed here."""


def python_for(who):
    if who not in PINNED:
        return sys.executable
    folder = platformdirs.user_cache_path("loopgrad-benchmarks") / f"{who}-{sys.implementation.cache_tag}"
    python = folder / ("Scripts/python.exe" if sys.platform == "win32" else "bin/python")
    installed, wanted = folder / "installed.txt", "\n".join(PINNED[who])
    if not (python.exists() and installed.exists() and installed.read_text() == wanted):
        print(f"installing {who} in {folder}", file=sys.stderr)
        venv.create(folder, clear=True, symlinks=sys.platform != "win32", with_pip=True)
        install = [python, "-I", "-m", "pip", "install", "-q", "--only-binary=:all:", *PINNED[who]]
        if subprocess.run(install, stdout=2).returncode:
            raise Unavailable(f"pip could not install {who} for this Python; choose the others with --only")
        installed.write_text(wanted)
    return str(python)
