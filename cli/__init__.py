"""The deltafin and deltafind commands: parsing and printing only."""
