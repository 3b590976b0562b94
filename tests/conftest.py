import gc
import multiprocessing
import os
import signal
import sys
from types import SimpleNamespace

import pytest

# Set before any library reads them. The models are so small that one thread is fastest.
os.environ["HF_HUB_OFFLINE"] = "1"
os.environ["OMP_NUM_THREADS"] = "1"
os.environ["WSL_TENSORBOARD"] = "0"
os.environ["CUDA_VISIBLE_DEVICES"] = ""
# A shell's background job ignores SIGINT, and subprocesses would inherit that.
signal.signal(signal.SIGINT, signal.default_int_handler)
gc.set_threshold(100_000)  # As in the CLI: each full collection traverses all of torch.


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport():
    """Escape surrogates in captured output, which pytest-xdist cannot send as UTF-8."""
    report = yield
    report.sections = [
        (title, text.encode(errors="backslashreplace").decode()) for title, text in report.sections
    ]
    return report


@pytest.fixture(autouse=True)
def isolated_directories(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("WSL_CACHE_DIR", str(tmp_path / ".cache"))
    monkeypatch.delenv("WSL_DATA_DIR", raising=False)


@pytest.fixture(scope="session")
def forkserver():
    """Return a multiprocessing context whose processes start with torch already imported.

    They inherit the caller's working directory, but not its later changes to the environment.
    """
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["pytest", "wsl_core.benchmarking.workers", "wsl_core.cli"])
    return context


@pytest.fixture
def mock_hub_metadata(monkeypatch):
    """Mock the Hub's dataset metadata request, so that the Hub appears reachable."""
    info = SimpleNamespace(siblings=[])
    monkeypatch.setattr("huggingface_hub.dataset_info", lambda path, timeout: info)
    return info


@pytest.fixture
def wsl():
    """Invoke the CLI in this process, as in wsl("run --q 0.5", extra, arguments)."""
    from click.testing import CliRunner

    from wsl_core.cli import main

    return lambda command, *arguments: CliRunner().invoke(
        main, [*command.split(), *map(str, arguments)], catch_exceptions=False
    )


@pytest.fixture
def install_plugin(tmp_path, monkeypatch):
    """Return a function that adds a single-module distribution to `sys.path`, as pip would."""
    from wsl_core.plugins.registry import get_registry

    def install_plugin(source, name="external"):
        info = tmp_path / "site" / "external-2.5.dist-info"
        info.mkdir(parents=True)
        (info / "METADATA").write_text("Metadata-Version: 2.1\nName: external\nVersion: 2.5\n")
        (info / "entry_points.txt").write_text(f"[wsl]\n{name} = external\n")
        (info.parent / "external.py").write_text(
            f"from wsl_core import AlgorithmSpec, hookimpl\n{source}"
        )
        monkeypatch.syspath_prepend(info.parent)
        get_registry.cache_clear()

    yield install_plugin
    sys.modules.pop("external", None)
    get_registry.cache_clear()
