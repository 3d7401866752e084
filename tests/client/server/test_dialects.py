"""A second dialect gets its own error bodies and key header, and changes nothing of OpenAI's."""

from deltafin.client.server import app
from deltafin.client.server.dialect import Dialect
from deltafin.client.server.errors import ApiError
from deltafin.client.server.openai.dialect import OPENAI
from support.serving import TEXT, serving

OTHER = Dialect(
    routes={"/other": OPENAI.routes[TEXT]},
    error_json=lambda error: {"fault": error.status},
    key_of=lambda headers: headers.get("x-key", ""),
    wrong_key=lambda: ApiError("Send x-key.", status=401),
)


def test_each_route_is_refused_in_its_own_dialect(tiny_granite, server_home, monkeypatch):
    monkeypatch.setattr(app, "DIALECTS", (OPENAI, OTHER))
    own, bearer = {"x-key": "secret"}, {"Authorization": "Bearer secret"}
    with serving(tiny_granite, server_home, api_key="secret") as server:

        def post(path, headers, **body):
            return server.http.post(path, json={"max_tokens": 1} | body, headers=headers).json()

        assert post("/other", own, prompt="Hi")["choices"]
        assert post("/other", bearer, prompt="Hi") == {"fault": 401}
        assert post("/other", own, prompt="") == post("/other", own) == {"fault": 400}
        assert post(TEXT, own, prompt="Hi")["error"]["code"] == "invalid_api_key"
        assert post(TEXT, bearer, prompt="")["error"]["param"] == "prompt"
