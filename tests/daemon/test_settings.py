import pytest

from deltafin.daemon.settings import load_settings
from deltafin.tiers.errors import InputError


@pytest.fixture
def config(home, monkeypatch):
    monkeypatch.delenv("HF_ENDPOINT")
    home.root.mkdir()
    return home.config


def test_a_flag_beats_a_variable_which_beats_the_file(config, monkeypatch):
    assert load_settings().memory is None
    config.write_text('memory = "1GB"')
    assert load_settings().memory == 10**9
    monkeypatch.setenv("K3_RAM_GB", "2.5")
    assert load_settings().memory == 2_500_000_000
    monkeypatch.setenv("DELTAFIN_MEMORY", "3G")
    assert load_settings().memory == 3 * 10**9
    assert load_settings(memory="4 GB").memory == 4 * 10**9
    assert load_settings(memory="auto").memory is None


@pytest.mark.parametrize(
    ("variable", "text", "setting", "value"),
    [
        ("K3_DEV", "mps", "backend", "mlx"),
        ("K3_DEV", "cpu", "backend", "native"),
        ("K3_SERVER_MAX_TOKENS", "0", "server_max_tokens", None),
        ("K3_PROFILE", "1", "profile", True),
        ("K3_REASONING_EFFORT", "Low", "effort", "low"),
        ("K3_HF_HOST", "mirror.example", "endpoint", "https://mirror.example"),
    ],
)
def test_upstreams_variables_are_aliases(config, monkeypatch, variable, text, setting, value):
    monkeypatch.setenv(variable, text)
    assert getattr(load_settings(), setting) == value


def test_another_gpu_than_the_first_is_not_taken_for_it(config, monkeypatch):
    monkeypatch.setenv("K3_DEV", "cuda:1")
    with pytest.raises(InputError, match=r"K3_DEV: .* CUDA_VISIBLE_DEVICES to 1"):
        load_settings()


def test_no_setting_is_ignored_in_silence(config, monkeypatch):
    config.write_text('memroy = "1GB"')
    monkeypatch.setenv("K3_EXPERT_PIN_GB", "3")
    variable, key = load_settings().warnings
    assert variable.startswith("K3_EXPERT_PIN_GB is not a setting")
    assert key.endswith("Did you mean memory?")


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_file_from_a_windows_editor_is_read(config, encoding):
    config.write_bytes('# café\r\nbackend = "mlx"\r\nprofile = true\r\n'.encode(encoding))
    assert (load_settings().backend, load_settings().profile) == ("mlx", True)


@pytest.mark.parametrize(
    ("text", "sentence"),
    [
        ("memory = 8GB", "Cannot read .*config.toml"),
        ('memory = "lots"', "memory in .*config.toml: 'lots' is not a size"),
        ('backend = ["mlx"]', "as one string"),
        ('endpoint = "ftp://x"', "not an address"),
        ('trace_path = ""', "not the name of a file"),
        ('trace_path = "old.jsonl.gz"', "would damage"),
        pytest.param("memory = " + "9" * 5000, "Cannot read", id="digits"),
        pytest.param("memory = " + "[" * 5000, "Cannot read", id="depth"),
    ],
)
def test_a_bad_value_is_named_with_its_place(config, text, sentence):
    config.write_text(text)
    with pytest.raises(InputError, match=sentence):
        load_settings()


def test_a_traces_path_turns_it_on_as_a_flag_and_is_otherwise_warned_of(config, monkeypatch):
    assert load_settings(trace_path="t.jsonl").trace == "buffered"
    assert load_settings(trace_path="t.jsonl", trace=False).trace == "off"
    monkeypatch.setenv("K3_TRACE_PATH", "t.jsonl")
    assert load_settings().trace == "off"
    assert load_settings().warnings[0].startswith("K3_TRACE_PATH has no effect without --trace")
    monkeypatch.setenv("K3_TRACE", "sync")
    settings = load_settings(trace_path="other.jsonl")
    assert (settings.trace, settings.warnings) == ("sync", ())


def test_floats_and_a_system_message_of_several_lines_are_read(config, monkeypatch):
    config.write_text(
        'temperature = 0.7\ntop_k = 40\nport = 0\nhost = "[::1]"\napi_key = 1.10\n'
        'system = """\nBe brief.\n  Be kind.\n"""\n'
    )
    monkeypatch.setenv("DELTAFIN_MIN_P", ".05")
    settings = load_settings()
    assert settings.sampling == {"temperature": 0.7, "top_k": 40, "min_p": 0.05}
    assert (settings.host, settings.port, settings.api_key) == ("::1", 0, "1.10")
    assert (settings.system, load_settings(system="").system) == ("Be brief.\n  Be kind.", None)


@pytest.mark.parametrize(
    "line",
    [
        "temperature = nan",
        "temperature = -0.5",
        'temperature = "0,7"',
        "top_p = 90",
        "top_k = 2.5",
        "min_p = true",
        "repetition_penalty = 0",
        "port = 65536",
        'host = "localhost:8000"',
        'system = ["a"]',
    ],
)
def test_a_bad_default_is_named_with_its_place(config, line):
    config.write_text(line)
    with pytest.raises(InputError, match=f"^{line.split()[0]} in .*config.toml: "):
        load_settings()


def test_a_requests_own_options_win_and_a_greedy_one_gets_no_narrowing(config):
    config.write_text("temperature = 0.7\ntop_p = 0.9")
    settings = load_settings()
    merged = settings.with_sampling({"top_p": 0.5, "temperature": None, "seed": 1})
    assert merged == {"temperature": 0.7, "top_p": 0.5, "seed": 1}
    assert settings.with_sampling({"temperature": 0}) == {"temperature": 0}
    assert settings.sampling_note({}).startswith(
        f"Sampling with temperature 0.7, top_p 0.9, from {config};"
    )
    assert settings.sampling_note({"temperature": 0}) is None


def test_a_default_penalty_is_announced_and_yields_to_either_spelling(config):
    config.write_text("repetition_penalty = 1.1\ntop_p = 0.9")
    settings = load_settings()
    assert settings.with_sampling({}) == {"repetition_penalty": 1.1}
    assert "repetition_penalty 1.1" in settings.sampling_note({"temperature": 0})
    assert settings.with_sampling({"repeat_penalty": 1.3}) == {"repeat_penalty": 1.3}


def test_the_port_variable_that_kubernetes_sets_is_not_a_setting(config, monkeypatch):
    monkeypatch.setenv("DELTAFIN_PORT", "tcp://10.0.0.7:8000")
    assert load_settings().port == 8000
