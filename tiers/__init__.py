"""Where bytes live: the catalog, and the memory, drive and remote tiers."""
