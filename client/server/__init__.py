"""An HTTP server that speaks OpenAI's API. Only `deltafin serve` imports it."""
