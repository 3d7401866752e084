"""The flags of each `deltafin` command. Each imports what it needs, so the others stay quick."""
