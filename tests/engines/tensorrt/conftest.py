"""`machine` runs a test on the stand-ins and on real hardware. `stand_in` is for staging faults."""

import shutil
import sys
import threading
from types import SimpleNamespace

import pytest

from benchmarks.gpu.stand_in import modules as engine_modules
from engines.runtime.backend import has_gpu
from tests.engines.tensorrt.fake_cuda import compile_for_host
from tests.engines.tensorrt.fake_tensorrt import FakeTensorRT, stand_in_modules
from tests.engines.tensorrt.simulator import Simulator
from tests.engines.tensorrt.tiny import tiny_bundle


@pytest.fixture(scope="session")
def host_kernels(tmp_path_factory):
    if not shutil.which("g++"):
        pytest.skip("needs g++")
    return compile_for_host(tmp_path_factory.mktemp("kernels"))


@pytest.fixture
def bundle():
    return tiny_bundle()


@pytest.fixture
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("LEAFSCOUT_CACHE_DIR", str(tmp_path / "cache"))
    return tmp_path / "cache"


@pytest.fixture
def stand_in(host_kernels, monkeypatch, cache):
    """Installs a GPU with a TensorRT release. Any fault or leak fails the test when it ends."""
    installed = []

    def install(release="rtx1.7", **hardware):
        gpu = Simulator(**hardware)
        trt = FakeTensorRT(gpu, release)
        modules = stand_in_modules(trt, host_kernels)
        for name, module in modules.items():
            monkeypatch.setitem(sys.modules, name, module)
        installed.append(gpu)
        return SimpleNamespace(gpu=gpu, trt=trt, modules=modules)

    yield install
    for gpu in installed:
        gpu.verify()
    assert not [thread for thread in threading.enumerate() if thread.name.startswith("tensorrt")]


@pytest.fixture
def hardware(cache, monkeypatch):
    """The real GPU and driver. Where TensorRT is not installed, PyTorch runs the engine's network."""
    if not has_gpu():
        pytest.skip("needs an NVIDIA GPU")
    for name, module in engine_modules().items():
        monkeypatch.setitem(sys.modules, name, module)


@pytest.fixture(params=["rtx", "jetson", pytest.param("hardware", marks=pytest.mark.gpu)])
def machine(request, cache):
    if request.param == "hardware":
        request.getfixturevalue("hardware")
    elif request.param == "jetson":
        request.getfixturevalue("stand_in")("10.3.0", name="Orin", sm=87, integrated=True)
    else:
        request.getfixturevalue("stand_in")()
    return request.param
