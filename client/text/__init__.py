"""Text to ids and back: tokenizers, chat formats and reply parsers."""
