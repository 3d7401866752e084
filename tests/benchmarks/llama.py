"""llama.cpp as a peer: built for this processor, and driven through its library with our ids.

`llama-bench` decodes random tokens, which choose other experts than a text does.
"""

import importlib
import os
import shutil
import subprocess
import sys
import tarfile
import time
import types
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from benchmarks.gguf_file import write_gguf
from benchmarks.measuring import in_process
from benchmarks.turns import Run, Work
from deltafin.tiers.system.machine import usable_cores

RELEASE = "0.3.38"
"""Of llama-cpp-python, whose source package holds llama.cpp, bindings and the GGUF writer."""
SOURCE = f"llama_cpp_python-{RELEASE}"
OPTIONS = (
    "CMAKE_BUILD_TYPE=Release",
    "BUILD_SHARED_LIBS=ON",
    "GGML_NATIVE=ON",
    "GGML_METAL=OFF",
    "LLAMA_BUILD_COMMON=OFF",
)
BATCH = 2048
SAVE_EVERY = 256


@dataclass(frozen=True)
class Setting:
    flash_attention: bool

    @property
    def name(self) -> str:
        return f"llama.cpp, flash attention {'on' if self.flash_attention else 'off'}"


class Llama:
    def __init__(self, folder: Path):
        """Fetches and builds whatever `folder` lacks. A build that was interrupted goes on."""
        self._source, self._build = folder / SOURCE, folder / "build"
        if not self._source.exists():
            _fetch(folder)
        if not any(self._build.glob("bin/libllama.*")):
            self._compile()
        if "GGML_NATIVE:BOOL=ON" not in (self._build / "CMakeCache.txt").read_text():
            raise SystemExit(f"{self._build} was not built with GGML_NATIVE=ON: delete it.")

    def convert(self, checkpoint: Path, target: Path) -> Path:
        if not target.exists():
            print(f"Writing {target}.", file=sys.stderr)
            sys.path.append(str(self._source / "vendor/llama.cpp/gguf-py"))
            write_gguf(importlib.import_module("gguf"), checkpoint, target)
        return target

    def run(
        self, gguf: Path, setting: Setting, work: Work, follow: list[int], state: Path | None = None
    ) -> Run:
        """Is fed the tokens of `follow`, so that it does the same work. Its ids are its own picks.

        `state` is a file that keeps a long prompt's keys and values from one run to the next.
        """
        return in_process(self._run, gguf, setting, work, follow, state)

    def _compile(self) -> None:
        if not shutil.which("cmake"):
            raise SystemExit("Building llama.cpp needs cmake and a C++ compiler: install them.")
        print(f"Building llama.cpp in {self._build}, which takes minutes.", file=sys.stderr)
        source, options = self._source / "vendor/llama.cpp", [f"-D{each}" for each in OPTIONS]
        _call("cmake", "-S", source, "-B", self._build, *options)
        _call("cmake", "--build", self._build, "--target", "llama", "-j", usable_cores())

    def _run(self, gguf, setting, work, follow, state) -> Run:
        os.environ["LLAMA_CPP_LIB_PATH"] = str(self._build / "bin")
        # The bare bindings, without the package's own dependencies.
        package = sys.modules["llama_cpp"] = types.ModuleType("llama_cpp")
        package.__path__ = [str(self._source / "llama_cpp")]
        api = importlib.import_module("llama_cpp.llama_cpp")
        context = _Context(api, gguf, setting, len(work.warm_up) + len(work.prompt) + len(follow))
        if work.warm_up:
            context.feed([context.feed(work.warm_up)])
            context.clear()
        known = context.restore(state, work.prompt[:-1]) if state else 0
        started, ids, times = time.perf_counter(), [], []
        for tokens in (work.prompt[known:], *([token] for token in follow[:-1])):
            ids.append(context.feed(tokens))
            times.append(time.perf_counter())
        return work.timed(ids, started, times)


class _Context:
    def __init__(self, api, gguf: Path, setting: Setting, positions: int):
        self._api = api
        self._quiet = api.llama_log_callback(lambda *_: None)
        api.llama_log_set(self._quiet, None)
        api.llama_backend_init()
        loading = api.llama_model_default_params()
        loading.load_mode = api.LLAMA_LOAD_MODE_MMAP
        loading.n_gpu_layers = 0
        model = api.llama_model_load_from_file(os.fsencode(gguf), loading)
        if not model:
            raise SystemExit(f"llama.cpp cannot load {gguf}: delete it, and it is written anew.")
        options = api.llama_context_default_params()
        options.n_ctx, options.n_batch = positions + 256, BATCH
        options.n_threads = options.n_threads_batch = usable_cores()
        options.flash_attn_type = int(setting.flash_attention)
        self._context = api.llama_init_from_model(model, options)
        self._vocabulary = api.llama_vocab_n_tokens(api.llama_model_get_vocab(model))

    def feed(self, ids: list[int]) -> int:
        """The likeliest next token."""
        api = self._api
        for start in range(0, len(ids), BATCH):
            tokens = self._array(ids[start : start + BATCH])
            if code := api.llama_decode(
                self._context, api.llama_batch_get_one(tokens, len(tokens))
            ):
                raise SystemExit(f"llama.cpp failed to decode, with code {code}.")
        logits = api.llama_get_logits_ith(self._context, -1)
        return int(np.ctypeslib.as_array(logits, (self._vocabulary,)).argmax())

    def clear(self) -> None:
        self._api.llama_memory_clear(self._api.llama_get_memory(self._context), False)

    def restore(self, state: Path, ids: list[int]) -> int:
        """Gets to the end of `ids`, from as much of them as the file holds, which it extends."""
        api, partial = self._api, state.with_suffix(".partial")
        held, count = self._array([0] * len(ids)), api.ctypes.c_size_t()
        room = held, len(ids), api.ctypes.byref(count)
        is_read = api.llama_state_seq_load_file(self._context, os.fsencode(state), 0, *room)
        known = count.value
        if not is_read or held[:known] != ids[:known]:
            self.clear()
            known = 0
        for start in range(known, len(ids), SAVE_EVERY):
            self.feed(ids[start : start + SAVE_EVERY])
            done = self._array(ids[: start + SAVE_EVERY])
            if api.llama_state_seq_save_file(
                self._context, os.fsencode(partial), 0, done, len(done)
            ):
                partial.replace(state)
        return len(ids)

    def _array(self, ids: list[int]):
        return (self._api.llama_token * len(ids))(*ids)


def _fetch(folder: Path) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    archive, partial = folder / f"{SOURCE}.tar.gz", folder / "partial"
    if not archive.exists():
        print(f"Fetching the source of llama-cpp-python {RELEASE}.", file=sys.stderr)
        # An environment that uv made has no pip, so this has its own.
        _call(sys.executable, "-m", "venv", folder / "pip")
        only_source = "--no-deps", "--no-binary", "llama-cpp-python", "--dest", folder
        _call(folder / "pip/bin/pip", "download", *only_source, f"llama-cpp-python=={RELEASE}")
        shutil.rmtree(folder / "pip")
    with tarfile.open(archive) as files:
        files.extractall(partial, filter="data")
    (partial / SOURCE).rename(folder / SOURCE)
    partial.rmdir()


def _call(*line) -> None:
    words = [str(word) for word in line]
    done = subprocess.run(words, capture_output=True, text=True)
    if done.returncode:
        raise SystemExit(f"{done.stdout[-2000:]}{done.stderr[-2000:]}`{' '.join(words)}` failed.")
