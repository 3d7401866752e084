"""Settings: a flag, then a variable, then config.toml. No other module reads the environment."""

import difflib
import os
import tomllib
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import platformdirs

from deltafin.daemon import setting_parsers as parsers
from deltafin.tiers.errors import InputError, attempt, remedy_for
from deltafin.tiers.home import Home
from deltafin.tiers.installed.default_model import default_name
from deltafin.tiers.installed.names import find_model
from deltafin.tiers.names.addresses import hosted_name, is_hosted, split_hosted
from deltafin.tiers.names.origin import Hub, Origin, find_origin
from deltafin.tiers.system.files import atomic_file, decode_text

MOST_READERS = 64
_SAMPLING = "temperature", "top_p", "top_k", "min_p", "repetition_penalty"


@dataclass(frozen=True)
class Settings:
    home: Home
    model: str | None = None
    memory: int | None = None
    """The daemon's cache; None lets it follow the free memory."""
    backend: str = "auto"
    family: str = "auto"
    """`generic` takes the generic family also where there is a tuned one."""
    effort: str | None = None
    profile: bool = False
    endpoint: str = Hub.endpoint
    mirror_path: str | None = None
    """Where the endpoint has K3's files, if not where the hub has them."""
    spine: str = "auto"
    """`auto` takes another form of the spine once one is built."""
    pack: bool = True
    """Whether BF16 weights are packed, on the drives and in memory."""
    prefetch: bool = True
    trace: str = "off"
    trace_path: str | None = None
    draft: str = "auto"
    """`auto`, `off`, `ngram` or a model."""
    saved_state: int | None = None
    """The most that saved conversations take on the disk. None picks a size; 0 saves none."""
    prompt_memory: int | None = None
    """The most memory in which a long prompt's rows wait. None picks a size; 0 uses only a file."""
    gpu_memory: int | None = None
    """The most weights kept on a GPU with memory of its own. None picks a size; 0 keeps none."""
    wire: bool = True
    """Whether Metal keeps the cache wired while a model answers."""
    ops_per_buffer: int | None = None
    mb_per_buffer: int | None = None
    """With the one above, the size of MLX's command buffers. None leaves it to MLX."""
    readers: int | None = None
    """Threads that read from each drive."""
    store: str | None = None
    """The address of another host's daemon, which the model is read from."""
    listen: str | None = None
    """Where this host's daemon serves other hosts."""
    api_key: str | None = field(default=None, repr=False)
    """What the clients of `deltafin serve` must show."""
    server_max_tokens: int | None = None
    """The most tokens in one of its answers, whatever the request says."""
    host: str = "127.0.0.1"
    port: int = 8000
    """With the one above, where `deltafin serve` listens."""
    system: str | None = None
    """The system message of a new conversation."""
    temperature: float | None = None
    top_p: float | None = None
    top_k: int | None = None
    min_p: float | None = None
    repetition_penalty: float | None = None
    """With the four above, defaults for the commands and the server. The library has none."""
    warnings: tuple[str, ...] = ()
    """About whatever was set and has no effect."""
    places: Mapping[str, str] = field(default_factory=dict, compare=False)
    """For each setting that was given: the flag, variable or file that gave it."""

    @property
    def sampling(self) -> dict[str, Any]:
        """The sampling defaults that are set, as keywords of `Model.chat`."""
        return {name: value for name in _SAMPLING if (value := getattr(self, name)) is not None}

    def with_sampling(self, given: Mapping[str, Any]) -> dict[str, Any]:
        """A request's options, and the defaults that apply where it has none or None."""
        return {**given, **self._defaults_for(given)}

    def sampling_note(self, given: Mapping[str, Any]) -> str | None:
        """What to announce, if defaults make that request's tokens other than the greedy ones."""
        defaults = self._defaults_for(given)
        if defaults.get("temperature"):
            what, undo = "Sampling", "--temperature 0 is greedy"
        elif defaults.get("repetition_penalty", 1) != 1:
            what, undo = "Decoding", "--repetition-penalty 1 turns the penalty off"
        else:
            return None
        values = ", ".join(f"{name} {value:g}" for name, value in defaults.items())
        places = (self.places.get(name, name).removeprefix(f"{name} in ") for name in defaults)
        return f"{what} with {values}, from {' and '.join(dict.fromkeys(places))}; {undo}."

    def _defaults_for(self, given: Mapping[str, Any]) -> dict[str, Any]:
        own = {name: value for name, value in given.items() if value is not None}
        left_out = set(own)
        if not own.get("temperature", self.temperature):
            left_out |= {"top_p", "top_k", "min_p"}  # They only narrow a sample.
        if "repeat_penalty" in own:  # llama.cpp's name for it.
            left_out.add("repetition_penalty")
        return {name: value for name, value in self.sampling.items() if name not in left_out}

    def origin(self) -> Origin:
        """The model to run, which may be on another host."""
        if self.model and is_hosted(self.model):
            return Origin(hosted_name(*split_hosted(self.model)))
        if self.store:
            return Origin(hosted_name(self.store, self.model))
        return self.local_origin()

    def local_origin(self) -> Origin:
        """The model that was named, else the one last set up or chosen, else Granite."""
        if self.model is not None:
            return find_model(self.home, self.model)
        name = default_name(self.home)
        return Origin(name) if name else find_origin("granite")


_PARSERS: dict[str, Callable[[str], Any]] = {
    "model": str,
    "memory": parsers.size,
    "backend": parsers.one_of(*parsers.BACKENDS),
    "family": parsers.one_of("auto", "generic"),
    "effort": parsers.one_of(*parsers.EFFORTS),
    "profile": parsers.switch,
    "endpoint": parsers.endpoint,
    "mirror_path": parsers.mirror_path,
    "spine": parsers.one_of("auto", "int8", "original", bf16="original"),
    "pack": parsers.switch,
    "prefetch": parsers.switch,
    "trace": parsers.trace,
    "trace_path": parsers.trace_file,
    "draft": parsers.draft,
    "saved_state": parsers.size_or_off,
    "prompt_memory": parsers.size_or_off,
    "gpu_memory": parsers.size_or_off,
    "wire": parsers.switch,
    "ops_per_buffer": parsers.count(100_000),
    "mb_per_buffer": parsers.count(100_000),
    "readers": parsers.count(MOST_READERS),
    "store": parsers.store,
    "listen": parsers.listen,
    "api_key": parsers.api_key,
    "server_max_tokens": parsers.limit,
    "host": parsers.host,
    "port": parsers.whole_number(65_535),
    "system": parsers.message,
    "temperature": parsers.number(0, 1000),
    "top_p": parsers.number(0, 1),
    "top_k": parsers.limit,
    "min_p": parsers.number(0, 1),
    "repetition_penalty": parsers.number(0.01, 100),
}

# Other programs' variables, each with its setting and a translation of its value.
_ALIASES: dict[str, tuple[str, Callable[[str], str]]] = {
    "K3_RAM_GB": ("memory", parsers.gigabytes),
    "K3_DEV": ("backend", parsers.device),
    "K3_PROFILE": ("profile", str),
    "K3_REASONING_EFFORT": ("effort", str),
    "K3_HF_HOST": ("endpoint", str),
    "K3_HF_PATH": ("mirror_path", str),
    "K3_SPINE": ("spine", str),
    "K3_PREFETCH": ("prefetch", str),
    "K3_TRACE": ("trace", str),
    "K3_TRACE_PATH": ("trace_path", str),
    "K3_SPEC": ("draft", lambda text: "auto" if parsers.switch(text) else "off"),
    "K3_SERVER_MAX_TOKENS": ("server_max_tokens", str),
    "HF_ENDPOINT": ("endpoint", str),
}


def find_home(given: object = None) -> Home:
    root = given or os.environ.get("DELTAFIN_HOME") or platformdirs.user_data_path("deltafin")
    try:
        return Home(Path(str(root)).expanduser().resolve())
    except (OSError, RuntimeError) as error:
        raise InputError(f"{root} cannot be the home folder ({error}).") from error


def load_settings(**flags: object) -> Settings:
    """`flags` are named as the fields of `Settings`; None means not given."""
    return _settings(find_home(flags.get("home")), os.environ, flags)


def config_settings(home: Home) -> Settings:
    """What config.toml alone says."""
    return _settings(home, {}, {})


def setting_variables() -> list[str]:
    """The variables that give a setting here. A service does not see them."""
    names = (*map(_variable, _PARSERS), *_ALIASES)
    return [name for name in names if os.environ.get(name)]


def _settings(home: Home, environ: Mapping[str, str], flags: Mapping[str, object]) -> Settings:
    file = _read_config(home.config)
    if is_hosted(environ.get("DELTAFIN_PORT", "")):
        # Kubernetes sets it so in every pod, once a service is called deltafin.
        environ = {name: value for name, value in environ.items() if name != "DELTAFIN_PORT"}
    values, places = {}, {}
    for name, parse in _PARSERS.items():
        own = _variable(name)
        aliases = [(key, how) for key, (setting, how) in _ALIASES.items() if setting == name]
        sources: list[tuple[str, object, Callable[[str], str]]] = [
            (f"--{name.replace('_', '-')}", _spelled(flags.get(name)), str),
            *((key, environ.get(key) or None, how) for key, how in [(own, str), *aliases]),
            (f"{name} in {home.config}", file.get(name), str),
        ]
        for where, value, translate in sources:
            if value is not None:
                try:
                    values[name] = parse(translate(str(value).strip()))
                except InputError as error:
                    raise InputError(f"{where}: {error}") from None
                places[name] = where
                break
    warnings = _unknown(environ, file, home)
    is_off = values.get("trace", "off") == "off"
    if flags.get("trace_path") and flags.get("trace") is None and is_off:
        values["trace"] = "buffered"
    elif "trace_path" in values and "trace" not in values:
        # Traces reveal something of the prompts, so a standing path does not turn them on.
        warnings += (f"{places['trace_path']} has no effect without --trace or DELTAFIN_TRACE.",)
    return Settings(home, warnings=warnings, places=places, **values)


def upstream_root() -> str | None:
    """The folder that `import` takes if it is given none."""
    return os.environ.get("DELTAFIN_ROOT") or None


def launch_variables() -> tuple[str, str | None] | None:
    """Under `mlx.launch`: this process's rank, and on the ring back end the file of addresses."""
    rank = os.environ.get("MLX_RANK")
    return (rank, os.environ.get("MLX_HOSTFILE")) if rank else None


def hub_token() -> str | None:
    """From HF_TOKEN, or the file that `hf auth login` writes."""
    from huggingface_hub import get_token  # Slow to import, and folders do not need it.

    return get_token()


def daemon_environment(home: Home) -> dict[str, str]:
    """For a daemon that a client starts: its settings come as flags, or from config.toml."""
    inherited = {
        name: value
        for name, value in os.environ.items()
        if not name.startswith("DELTAFIN_") and name not in _ALIASES
    }
    return inherited | {"DELTAFIN_HOME": str(home.root), "OPENBLAS_NUM_THREADS": "1"}


def require_true_float32() -> None:
    """On CUDA and M5-class GPUs MLX rounds float32 products by default, which changes tokens."""
    os.environ["MLX_ENABLE_TF32"] = "0"
    # CUDA graphs pay only where one repeats, and MLX raises once it has seen 800 different ones.
    os.environ.setdefault("MLX_USE_CUDA_GRAPHS", "0")
    os.environ.setdefault("MLX_ENABLE_CACHE_THRASHING_CHECK", "0")


def size_command_buffers(settings: Settings) -> None:
    """MLX reads these once, at a process's first use of the GPU."""
    for name, size in ("OPS", settings.ops_per_buffer), ("MB", settings.mb_per_buffer):
        if size:
            os.environ[f"MLX_MAX_{name}_PER_BUFFER"] = str(size)


def environment_with(home: Home, values: Mapping[str, str]) -> dict[str, str]:
    """For a child process that is to have this one's settings, but for those."""
    given = {_variable(name): value for name, value in values.items()}
    return os.environ | given | {"DELTAFIN_HOME": str(home.root)}


def save_settings(home: Home, values: Mapping[str, str]) -> list[str]:
    """Into config.toml, whose other lines stay. Gives the variables that override any of them."""
    import tomlkit  # Slow to import, and seldom needed.

    path = home.config.resolve()
    _read_config(path)
    with attempt(f"write {path}", "put the settings into it yourself."):
        text = decode_text(path.read_bytes(), str(path)) if path.exists() else ""
        document = tomlkit.parse(text)
        document.update(values)
        with atomic_file(path) as file:
            file.write(document.as_string().encode())
    names = [_variable(name) for name in values]
    names += [alias for alias, (name, _) in _ALIASES.items() if name in values]
    return [name for name in setting_variables() if name in names]


def _variable(setting: str) -> str:
    return f"DELTAFIN_{setting.upper()}"


def _spelled(flag: object) -> object:
    """A `Path` always means a folder, even one with an alias's name."""
    return flag.expanduser().absolute() if isinstance(flag, Path) else flag


def _read_config(path: Path) -> dict[str, Any]:
    try:
        # A float stays as it was written, for its setting's parser.
        table = tomllib.loads(decode_text(path.read_bytes(), str(path)), parse_float=str)
    except (FileNotFoundError, NotADirectoryError):
        return {}
    except OSError as error:
        raise InputError(f"Cannot read {path} ({error.strerror}): {remedy_for(error)}") from error
    except (ValueError, RecursionError) as error:
        raise InputError(f"Cannot read {path} ({error}): correct or remove it.") from error
    for name, value in table.items():
        if name in _PARSERS and not isinstance(value, str | int):
            raise InputError(
                f"{name} in {path}: write the value as one string, in quotes, or a number."
            )
    return table


def _unknown(environ: Mapping[str, str], file: Mapping[str, Any], home: Home) -> tuple[str, ...]:
    def warning(name: str, where: str, known: list[str]) -> str:
        close = difflib.get_close_matches(name, known, n=1, cutoff=0.8)
        hint = f" Did you mean {close[0]}?" if close else ""
        return f"{name}{where} is not a setting, and has no effect.{hint}"

    own = map(_variable, ("home", "root", *_PARSERS))
    variables = [*own, *_ALIASES]
    strays = (name for name in environ if name.startswith(("DELTAFIN_", "K3_")))
    found = [warning(name, "", variables) for name in sorted(strays) if name not in variables]
    keys = (name for name in file if name not in _PARSERS)
    return (*found, *(warning(name, f" in {home.config}", [*_PARSERS]) for name in keys))
