"""Settings: a flag, then a variable, then config.toml. No other module reads the environment."""

import difflib
import os
import re
import tomllib
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

import platformdirs

from deltafin.tiers.default import default_name
from deltafin.tiers.errors import InputError
from deltafin.tiers.home import Home
from deltafin.tiers.hosts import hosted_name, is_hosted, parse_address, split_hosted
from deltafin.tiers.names import Hub, Origin, find_origin
from deltafin.tiers.sizes import parse_size
from deltafin.tiers.text_files import decode_text

BACKENDS = ("auto", "mlx", "native")
EFFORTS = ("low", "medium", "high", "max", "off")
_SWITCHES = {"1": "on", "true": "on", "yes": "on", "0": "off", "false": "off", "no": "off"}


@dataclass(frozen=True)
class Settings:
    home: Home
    model: str | None = None
    memory: int | None = None
    """The daemon's cache; None lets it follow the free memory."""
    backend: str = "auto"
    effort: str | None = None
    profile: bool = False
    endpoint: str = Hub.endpoint
    mirror_path: str | None = None
    """Where the endpoint has K3's files, if not where the hub has them."""
    spine: str = "auto"
    """`auto` takes the int8 spine once it is built."""
    prefetch: bool = True
    trace: str = "off"
    trace_path: str | None = None
    draft: str = "auto"
    """`auto`, `off`, `ngram` or a model."""
    saved_state: int | None = None
    """The most that saved conversations take on the disk. None picks a size; 0 saves none."""
    gpu_memory: int | None = None
    """The most weights kept on a GPU with memory of its own. None picks a size; 0 keeps none."""
    store: str | None = None
    """The address of another host's daemon, which the model is read from."""
    listen: str | None = None
    """Where this host's daemon serves other hosts."""
    api_key: str | None = field(default=None, repr=False)
    """What the clients of `deltafin serve` must show."""
    server_max_tokens: int | None = None
    """The most tokens in one of its answers, whatever the request says."""
    warnings: tuple[str, ...] = ()
    """About whatever was set and has no effect."""

    def origin(self) -> Origin:
        """The model to run, which may be on another host."""
        if self.model and is_hosted(self.model):
            return Origin(hosted_name(*split_hosted(self.model)))
        if self.store:
            return Origin(hosted_name(self.store, self.model))
        return self.local_origin()

    def local_origin(self) -> Origin:
        """The model that was named, else the one last set up, else Granite."""
        if self.model is not None:
            return find_origin(self.model)
        name = default_name(self.home.models)
        return Origin(name) if name else find_origin("granite")


def _one_of(*choices: str, **synonyms: str) -> Callable[[str], str]:
    def parse(text: str) -> str:
        word = synonyms.get(text.lower(), text.lower())
        if word not in choices:
            raise InputError(f"{text!r} is not one of {', '.join((*choices, *synonyms))}.")
        return word

    return parse


def _switch(text: str) -> bool:
    return _one_of("on", "off", **_SWITCHES)(text) == "on"


def _trace(text: str) -> str:
    word = _one_of("off", "buffered", "sync", "on", **_SWITCHES)(text)
    return "buffered" if word == "on" else word


def _endpoint(text: str) -> str:
    url = text if "://" in text else f"https://{text}"
    try:
        parts = urlsplit(url)
        valid = parts.scheme in ("http", "https") and parts.hostname and parts.port != 0
    except ValueError:
        valid = False
    if not valid or " " in url:
        raise InputError(f"{text!r} is not an address like https://huggingface.co.")
    return url.rstrip("/")


def _mirror_path(text: str) -> str:
    if "://" in text or re.search(r"[\s?#]", text):
        raise InputError(f"{text!r} is not a path like /moonshotai/Kimi-K3/resolve/main/.")
    return text.strip("/")


def _trace_file(text: str) -> str:
    if not text or "\0" in text:
        raise InputError(f"{text!r} is not the name of a file.")
    if text.lower().endswith(".gz"):
        raise InputError("a trace is appended as plain text, which would damage a .gz file.")
    return os.path.abspath(os.path.expanduser(text))  # noqa: PTH100, PTH111


def _draft(text: str) -> str:
    if not text:
        raise InputError("name a model, or one of auto, off, ngram.")
    return text.lower() if text.lower() in ("auto", "off", "ngram") else text


def _size_or_off(text: str) -> int | None:
    words: dict[str, int | None] = {"auto": None, "off": 0, "false": 0, "no": 0, "0": 0}
    return words[text.lower()] if text.lower() in words else parse_size(text)


def _api_key(text: str) -> str:
    if not re.fullmatch(r"[!-~]+", text):
        raise InputError("a key is one word of printable ASCII, since it travels in a header.")
    return text


def _limit(text: str) -> int | None:
    if not re.fullmatch(r"[0-9]{1,18}", text):
        raise InputError(f"{text!r} is not a whole number, or 0 for no limit.")
    return int(text) or None


def _gigabytes(text: str) -> str:
    return "auto" if re.fullmatch(r"0+\.?0*", text) else f"{text}GB"


def _device(text: str) -> str:
    if number := re.fullmatch(r"cuda:([0-9]+)", text.lower()):
        if number[1].strip("0"):
            raise InputError(f"set it to cuda, and CUDA_VISIBLE_DEVICES to {number[1]}.")
        return "mlx"
    return _one_of(*BACKENDS, cpu="native", mps="mlx", metal="mlx", cuda="mlx")(text)


_PARSERS: dict[str, Callable[[str], Any]] = {
    "model": str,
    "memory": lambda text: None if text.lower() == "auto" else parse_size(text),
    "backend": _one_of(*BACKENDS),
    "effort": _one_of(*EFFORTS),
    "profile": _switch,
    "endpoint": _endpoint,
    "mirror_path": _mirror_path,
    "spine": _one_of("auto", "int8", "original", bf16="original"),
    "prefetch": _switch,
    "trace": _trace,
    "trace_path": _trace_file,
    "draft": _draft,
    "saved_state": _size_or_off,
    "gpu_memory": _size_or_off,
    "store": lambda text: None if text.lower() in ("local", "off") else parse_address(text),
    "listen": lambda text: None if text.lower() == "off" else parse_address(text, to_listen=True),
    "api_key": _api_key,
    "server_max_tokens": _limit,
}

# Other programs' variables, each with its setting and a translation of its value.
_ALIASES: dict[str, tuple[str, Callable[[str], str]]] = {
    "K3_RAM_GB": ("memory", _gigabytes),
    "K3_DEV": ("backend", _device),
    "K3_PROFILE": ("profile", str),
    "K3_REASONING_EFFORT": ("effort", str),
    "K3_HF_HOST": ("endpoint", str),
    "K3_HF_PATH": ("mirror_path", str),
    "K3_SPINE": ("spine", str),
    "K3_PREFETCH": ("prefetch", str),
    "K3_TRACE": ("trace", str),
    "K3_TRACE_PATH": ("trace_path", str),
    "K3_SPEC": ("draft", lambda text: "auto" if _switch(text) else "off"),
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
    names = (*(f"DELTAFIN_{name.upper()}" for name in _PARSERS), *_ALIASES)
    return [name for name in names if os.environ.get(name)]


def _settings(home: Home, environ: Mapping[str, str], flags: Mapping[str, object]) -> Settings:
    file = _read_config(home.config)
    values, places = {}, {}
    for name, parse in _PARSERS.items():
        own = f"DELTAFIN_{name.upper()}"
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
    return Settings(home, warnings=warnings, **values)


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


def _spelled(flag: object) -> object:
    """A `Path` always means a folder, even one with an alias's name."""
    return flag.expanduser().absolute() if isinstance(flag, Path) else flag


def _read_config(path: Path) -> dict[str, Any]:
    try:
        table = tomllib.loads(decode_text(path.read_bytes(), str(path)))
    except (FileNotFoundError, NotADirectoryError):
        return {}
    except (OSError, ValueError, RecursionError) as error:
        raise InputError(f"Cannot read {path} ({error}): correct or remove it.") from error
    for name, value in table.items():
        if name in _PARSERS and not isinstance(value, str | int):
            raise InputError(f"{name} in {path}: write the value as one string, in quotes.")
    return table


def _unknown(environ: Mapping[str, str], file: Mapping[str, Any], home: Home) -> tuple[str, ...]:
    def warning(name: str, where: str, known: list[str]) -> str:
        close = difflib.get_close_matches(name, known, n=1, cutoff=0.8)
        hint = f" Did you mean {close[0]}?" if close else ""
        return f"{name}{where} is not a setting, and has no effect.{hint}"

    own = (f"DELTAFIN_{name.upper()}" for name in ("home", "root", *_PARSERS))
    variables = [*own, *_ALIASES]
    strays = (name for name in environ if name.startswith(("DELTAFIN_", "K3_")))
    return (
        *(warning(name, "", variables) for name in sorted(strays) if name not in variables),
        *(
            warning(name, f" in {home.config}", [*_PARSERS])
            for name in file
            if name not in _PARSERS
        ),
    )
