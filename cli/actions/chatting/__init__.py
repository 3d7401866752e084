"""The work of `deltafin chat`, `chats` and `forget`."""
